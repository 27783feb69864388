//! The S3 sink. Each object is written once, so its bounds are committed before it is sent.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use limen_trail::{Batch, Bucket, gzip};
use tokio::task::spawn_blocking;

use super::Sink;
use crate::audit::{Cursor, Limit};
use crate::cluster::Cluster;
use crate::sessions::Recordings;
use crate::{Result, plainly};

const OBJECT: Limit = Limit { events: 4096, bytes: 16 << 20 };

pub(super) struct S3 {
    pub(super) bucket: Bucket,
    pub(super) recordings: Recordings,
}

impl Sink for S3 {
    const KIND: &str = "s3";

    fn url(&self) -> String {
        self.bucket.url().to_string()
    }

    async fn send(&mut self, cluster: &Cluster) -> anyhow::Result<bool> {
        let url = self.url();
        let cursor = next(cluster, &url).await.map_err(plainly)?;
        // Before the batch, so that the bucket has every recording that its events vouch for.
        self.recordings.export(&self.bucket).await?;
        let Some(batch) = cursor.sending else { return Ok(false) };
        let page = cluster.page(cursor.sent, batch.last, OBJECT).await.map_err(plainly)?;
        let text: String = page.events.iter().flat_map(|event| [&*event.line, "\n"]).collect();
        let (object, text) = spawn_blocking(|| (gzip(&text), text)).await?;
        // Not the compressed bytes, which another version may have written differently.
        let same = |there: &[u8]| Batch::unpack(there).is_some_and(|there| there == text);
        self.bucket.create(&batch.key(), object?.into(), same).await?;
        cluster.move_cursor(&url, cursor, Cursor { sent: batch.last, sending: None }).await.map_err(plainly)?;
        Ok(true)
    }
}

/// The cursor, with a batch to send if there is one. A batch never goes past the last checkpoint, so an export that
/// has caught up is signed to its end.
async fn next(cluster: &Cluster, url: &str) -> Result<Cursor> {
    let (_, outbox) = cluster.outbox().await?;
    let cursor = outbox.cursor(url)?;
    if cursor.sending.is_some() || cursor.sent >= outbox.signed_seq {
        return Ok(cursor);
    }
    let page = cluster.page(cursor.sent, outbox.signed_seq, OBJECT).await?;
    let day_of = |time| TimeZone::UTC.to_datetime(time).date();
    let day = day_of(page.events.first().map_or_else(Timestamp::now, |event| event.time));
    let last = page.events.iter().find(|event| day_of(event.time) > day).map_or(page.through, |event| event.seq - 1);
    let fixed = Cursor { sending: Some(Batch { first: cursor.sent + 1, last, day }), ..cursor };
    Ok(if cluster.move_cursor(url, cursor, fixed).await? { fixed } else { cursor })
}
