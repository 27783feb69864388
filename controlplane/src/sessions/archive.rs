//! Copying recordings to S3, a segment at a time while their sessions run, and removing the database's copies that are old.

use anyhow::{Context, bail};
use jiff::Timestamp;
use limen_trail::{Bucket, segment_key};
use tokio::task::JoinSet;
use tonic::Status;

use super::Recordings;
use super::recordings::{Row, Segment};
use crate::Result;
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::{BATCH, Statement, sql};

const UPLOADS_AT_ONCE: usize = 64;
const UPLOADS_A_ROUND: usize = 1024;
const ROWS_AT_ONCE: u64 = 4096;

/// About as much as one transaction deletes, with sessions waiting behind it.
const PRUNED_BYTES_AT_ONCE: usize = 8 << 20;

/// Where a segment is: the `place` of its row. That is only a hint, since nothing is removed on its word.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Database = 0,
    Both = 1,
    Bucket = 2,
    /// It could not be sent, through no fault of the bucket's. No event waits for it.
    Aside = 3,
}

/// A segment's session and number, and where it now is.
type Moved = (String, i64, Place);

impl Recordings {
    /// Uploads the oldest of the segments that the bucket lacks. Says whether there may be more.
    pub(crate) async fn export(&self, bucket: &Bucket) -> anyhow::Result<bool> {
        let select = oldest(Place::Database, Timestamp::MAX, UPLOADS_A_ROUND);
        let rows: Vec<Row> = self.cluster.read().await?.all(select).await?;
        let (more, mut rows) = (rows.len() == UPLOADS_A_ROUND, rows.into_iter());
        let (mut uploads, mut moved, mut outcome) = (JoinSet::new(), Vec::new(), anyhow::Ok(more));
        loop {
            while outcome.is_ok()
                && uploads.len() < UPLOADS_AT_ONCE
                && let Some(row) = rows.next()
            {
                uploads.spawn(self.clone().upload(bucket.clone(), row));
            }
            let Some(uploaded) = uploads.join_next().await else { break };
            match uploaded? {
                Ok(segment) => moved.push(segment),
                Err(error) => outcome = Err(error),
            }
        }
        if !moved.is_empty() {
            note(self.cluster.begin().await?, bucket, &moved).await?;
        }
        outcome
    }

    /// Whether a segment of one of `sessions` is waiting its turn to be uploaded.
    pub(crate) async fn any_queued(&self, sessions: &[&str]) -> Result<bool> {
        for some in sessions.chunks(BATCH) {
            let select = sql!("SELECT number FROM segments WHERE place = 0 AND session IN ").list(some.to_vec());
            if self.cluster.read().await?.one::<(i64,)>(select.then(" LIMIT 1")).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Makes `bucket` the one that places refer to. If another was, whatever the database still has is to be sent again.
    pub(crate) async fn export_to(&self, bucket: &Bucket) -> Result<()> {
        let url = Some(bucket.url().to_string());
        let mut change = self.cluster.begin().await?;
        if change.outbox().recordings_url == url {
            return Ok(());
        }
        // Meanwhile no process may note a place, and after a crash the next starts over.
        change.outbox().recordings_url = None;
        change.commit().await?;
        self.requeue(Place::Both).await?;
        let mut change = self.cluster.begin().await?;
        change.outbox().recordings_url = url;
        change.commit().await
    }

    /// A row or an object may have been put right since.
    pub(crate) async fn retry_those_aside(&self) -> Result<()> {
        self.requeue(Place::Aside).await
    }

    async fn requeue(&self, from: Place) -> Result<()> {
        let update = "UPDATE segments SET place = 0
             WHERE (session, number) IN (SELECT session, number FROM segments WHERE place = $1 LIMIT $2)";
        loop {
            let mut change = self.cluster.begin().await?;
            if change.db.run(sql!(update, from as i64, ROWS_AT_ONCE)).await? == 0 {
                return Ok(());
            }
            change.commit().await?;
        }
    }

    /// How many segments the bucket lacks, if there is one.
    pub(crate) async fn unexported(&self) -> Result<Option<i64>> {
        if self.bucket.is_none() {
            return Ok(None);
        }
        let select = sql!("SELECT COUNT(*) FROM segments WHERE place IN (0, 3)");
        Ok(self.cluster.read().await?.one::<(i64,)>(select).await?.map(|(count,)| count))
    }

    /// Removes the database's copies from before `cutoff`, each only when the bucket has just shown its own.
    pub(crate) async fn prune(&self, cutoff: Timestamp) -> anyhow::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        while let segments = self.select(oldest(Place::Both, cutoff, BATCH)).await?
            && !segments.is_empty()
        {
            let (mut moved, mut count, mut bytes) = (Vec::new(), 0_usize, 0);
            for segment in segments {
                let key = segment_key(&segment.session, segment.index);
                let place = match bucket.read(&key).await? {
                    None => Place::Database,
                    Some(copy) if segment.is(&copy) => {
                        (count, bytes) = (count + 1, bytes + copy.len());
                        Place::Bucket
                    }
                    Some(_) => bail!("`{}/{key}` is not the segment that was recorded", bucket.url()),
                };
                moved.push((segment.session, segment.index.cast_signed(), place));
                if bytes >= PRUNED_BYTES_AT_ONCE {
                    break;
                }
            }
            let mut change = self.cluster.begin().await?;
            if count > 0 {
                change.audit(Event::new("recording.prune").with("segments", count).with("bytes", bytes));
            }
            note(change, bucket, &moved).await?;
        }
        Ok(())
    }

    /// Fails only if the bucket or the database does. One segment's own trouble must not hold up the rest, or any event.
    async fn upload(self, bucket: Bucket, row: Row) -> anyhow::Result<Moved> {
        let (session, number) = (row.0.clone(), row.1);
        let place = match Segment::parse(row, &self.cluster.sealer) {
            Some(segment) => self.put(&bucket, &segment).await?,
            None => Err("its row was altered"),
        };
        let place = place.unwrap_or_else(|cause| {
            tracing::error!(?session, number, cause, "a segment of a recording cannot be exported, and is set aside");
            Place::Aside
        });
        Ok((session, number, place))
    }

    async fn put(
        &self,
        bucket: &Bucket,
        segment: &Segment,
    ) -> anyhow::Result<std::result::Result<Place, &'static str>> {
        let key = segment_key(&segment.session, segment.index);
        let stored = async {
            let _turn = self.export_reads.take().await?;
            self.stored(segment).await
        };
        let Some(frames) = stored.await? else {
            let there = bucket.read(&key).await?.filter(|there| segment.is(there));
            return Ok(there.map(|_| Place::Bucket).ok_or("the database's copy is missing or altered"));
        };
        let mut same = true;
        let compare = |there: &[u8]| {
            same = segment.is(there);
            same
        };
        match bucket.create(&key, frames, compare).await {
            Err(_) if !same => Ok(Err("its key exists with other contents")),
            created => created.map(|()| Ok(Place::Both)).context("cannot export a recording"),
        }
    }
}

fn oldest(place: Place, until: Timestamp, count: usize) -> Statement {
    sql!(Segment::SELECT, place as i64, until, count as u64)
        .then("place = $1 AND stored_ms <= $2 ORDER BY stored_ms LIMIT $3")
}

async fn note(mut change: Change<'_>, bucket: &Bucket, moved: &[Moved]) -> Result<()> {
    if change.outbox().recordings_url != Some(bucket.url().to_string()) {
        let message = "another control plane has since started with another bucket; give all the same --audit-s3-url";
        return Err(Status::failed_precondition(message));
    }
    for (session, number, place) in moved {
        let update = "UPDATE segments SET place = $3 WHERE session = $1 AND number = $2";
        // Another process may have sent what this one could not.
        let unless_sent = if matches!(place, Place::Aside) { " AND place = 0" } else { "" };
        change.db.run(sql!(update, session, *number, *place as i64).then(unless_sent)).await?;
        if matches!(place, Place::Bucket) {
            change.db.run(sql!("DELETE FROM frames WHERE session = $1 AND number = $2", session, *number)).await?;
        }
        change.db.prolong();
    }
    change.commit().await
}
