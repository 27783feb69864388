//! Copying recordings to S3, a segment at a time while their sessions run, and removing local copies that are old.

use anyhow::bail;
use jiff::Timestamp;
use limen_identity::files::FileError;
use limen_trail::{Bucket, segment_key};
use tokio::task::JoinSet;

use super::Recordings;
use super::recordings::Segment;
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::{BATCH, sql};
use crate::{Result, plainly};

const UPLOADS_AT_ONCE: usize = 16;

/// Where a segment is: the `place` of its row. That is only a hint, since nothing is removed on its word.
#[derive(Clone, Copy)]
enum Place {
    Disk = 0,
    Both = 1,
    Bucket = 2,
    Lost = 3,
}

impl Recordings {
    /// Uploads every segment that was stored before now.
    pub(crate) async fn export(&self, bucket: &Bucket) -> anyhow::Result<()> {
        let began = Timestamp::now();
        while let segments = self.oldest(Place::Disk, began, UPLOADS_AT_ONCE).await.map_err(plainly)?
            && !segments.is_empty()
        {
            let uploads = segments.into_iter().map(|segment| self.clone().upload(bucket.clone(), segment));
            let (mut moved, mut outcome) = (Vec::new(), Ok(()));
            for uploaded in uploads.collect::<JoinSet<_>>().join_all().await {
                outcome = outcome.and(uploaded.map(|uploaded| moved.push(uploaded)));
            }
            if !moved.is_empty() {
                async { note(self.cluster.begin().await?, &moved).await }.await.map_err(plainly)?;
            }
            outcome?;
        }
        Ok(())
    }

    /// For a bucket that is new: whatever is still on disk is to be sent there.
    pub(crate) async fn export_afresh(&self) -> Result<()> {
        let update = "UPDATE segments SET place = 0
             WHERE (session, number) IN (SELECT session, number FROM segments WHERE place IN (1, 3) LIMIT 4096)";
        loop {
            let mut change = self.cluster.begin().await?;
            if change.db.run(sql!(update)).await? == 0 {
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

    /// Removes the local copies from before `cutoff`, each only when the bucket has just shown its own.
    pub(crate) async fn prune(&self, cutoff: Timestamp) -> anyhow::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        while let segments = self.oldest(Place::Both, cutoff, BATCH).await.map_err(plainly)?
            && !segments.is_empty()
        {
            let (mut moved, mut paths, mut bytes) = (Vec::new(), Vec::new(), 0);
            for segment in segments {
                let key = segment_key(&segment.session, segment.index);
                match bucket.read(&key).await? {
                    None => moved.push((segment, Place::Disk)),
                    Some(copy) if segment.is(&copy) => {
                        bytes += copy.len();
                        paths.push(self.path(&segment.session, segment.index));
                        moved.push((segment, Place::Bucket));
                    }
                    Some(_) => bail!("`{}/{key}` is not the segment that was recorded", bucket.url()),
                }
            }
            let mut change = self.cluster.begin().await.map_err(plainly)?;
            if !paths.is_empty() {
                change.audit(Event::new("recording.prune").with("segments", paths.len()).with("bytes", bytes));
            }
            note(change, &moved).await.map_err(plainly)?;
            for path in paths {
                match tokio::fs::remove_file(&path).await.map_err(FileError::at("remove", &path)) {
                    Err(error) if !error.is_not_found() => return Err(error.into()),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    async fn upload(self, bucket: Bucket, segment: Segment) -> anyhow::Result<(Segment, Place)> {
        let key = segment_key(&segment.session, segment.index);
        if let Some(frames) = self.on_disk(&segment).await.map_err(plainly)? {
            bucket.create(&key, frames, |there| segment.is(there)).await?;
            return Ok((segment, Place::Both));
        }
        if bucket.read(&key).await?.is_some_and(|there| segment.is(&there)) {
            return Ok((segment, Place::Bucket));
        }
        // Waiting would not bring it back, and would hold up every later event.
        tracing::error!(key, "a segment of a recording was lost or altered before it was exported");
        Ok((segment, Place::Lost))
    }

    async fn oldest(&self, place: Place, until: Timestamp, count: usize) -> Result<Vec<Segment>> {
        let select = "place = $1 AND stored_ms <= $2 ORDER BY stored_ms LIMIT $3";
        self.select(sql!(Segment::SELECT, place as i64, until, count as u64).then(select)).await
    }
}

async fn note(mut change: Change<'_>, moved: &[(Segment, Place)]) -> Result<()> {
    for (segment, place) in moved {
        let update = "UPDATE segments SET place = $3 WHERE session = $1 AND number = $2";
        change.db.run(sql!(update, &segment.session, segment.index, *place as i64)).await?;
    }
    change.commit().await
}
