//! Bringing sessions back into a restored database: their rows from the exported events, and their recordings from
//! the bucket. One that is still running then goes on, past whatever of it was lost.

use jiff::Timestamp;
use limen_identity::{Fingerprint, LoginId};
use limen_trail::{Bucket, RecordingDigest, segment_key};
use serde::Deserialize;

use super::archive::Place;
use super::recordings::Segment;
use super::session::{Opening, Recorded};
use super::{Session, lease};
use crate::Result;
use crate::cluster::{Change, Cluster};
use crate::store::sql;

#[derive(Deserialize)]
pub(crate) struct Started {
    session: String,
    user: String,
    resource: String,
    host: Option<String>,
    r#as: Option<String>,
    features: Vec<String>,
    worker_id: String,
    proxy_id: String,
    #[serde(default)]
    login: u64,
}

#[derive(Deserialize)]
pub(crate) struct Ended {
    cause: String,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    omitted: Vec<String>,
    #[serde(flatten)]
    recording: Recording,
}

/// What an event says of a session's recording.
#[derive(Deserialize)]
pub(crate) struct Recording {
    session: String,
    recording_segments: Option<u64>,
    recording_bytes: Option<u64>,
    recording_digest: Option<String>,
}

pub(crate) async fn start(change: &mut Change<'_>, event: &Started, started: Timestamp) -> Result<()> {
    let Started { session: id, user, resource, host, r#as, features, worker_id, proxy_id, login } = event;
    let [id, user, resource, worker] = [id, user, resource, worker_id].map(String::clone);
    let [host, principal] = [host, r#as].map(Option::clone);
    let session = Session { id, user, resource, host, principal, worker, started, ..Session::default() };
    let login = LoginId { number: *login, issued: started };
    let opening =
        Opening { session, login, idp_groups: "[]".into(), features: features.join(" "), proxy: proxy_id.clone() };
    Session::insert(change, &[opening]).await
}

pub(crate) async fn end(change: &mut Change<'_>, ended: &Ended, time: Timestamp) -> Result<()> {
    let Ended { cause, reason, omitted, recording } = ended;
    if let Some(mut session) = Session::by_id(&mut change.db, &change.cluster.sealer, &recording.session).await? {
        session.set_end(time, cause.clone(), reason);
        omitted.iter().for_each(|word| session.omitted.add(word));
        Session::update(change, &[session]).await?;
    }
    change.ledger.kills.remove(&recording.session);
    recording.restore(change).await
}

impl Recording {
    /// The digest is the signed one, so `audit verify` finds out if the bucket gave other segments.
    pub(crate) async fn restore(&self, change: &mut Change<'_>) -> Result<()> {
        let (Some(segments), Some(bytes), Some(digest)) =
            (self.recording_segments, self.recording_bytes, self.recording_digest.clone())
        else {
            return Ok(());
        };
        write(change, &self.session, Recorded { segments, bytes, digest: RecordingDigest(digest) }).await
    }
}

async fn write(change: &mut Change<'_>, session: &str, recorded: Recorded) -> Result<()> {
    let Some(session) = Session::by_id(&mut change.db, &change.cluster.sealer, session).await? else { return Ok(()) };
    Session::update(change, &[Session { recorded, ..session }]).await
}

/// Stores the bucket's segments of `session`, from where its row stops to before `until`. Returns the recording with
/// them, and leaves the row as it is.
async fn copy(cluster: &Cluster, bucket: &Bucket, session: &str, until: u64) -> anyhow::Result<Recorded> {
    let held = Session::by_id(&mut cluster.read().await?, &cluster.sealer, session).await?;
    let mut recorded = held.unwrap_or_default().recorded;
    let wanted = recorded.segments..until;
    for index in limen_trail::segments(bucket, session).await?.into_iter().filter(|index| wanted.contains(index)) {
        let Some(frames) = bucket.read(&segment_key(session, index)).await? else { continue };
        let sha256 = Fingerprint::of(&frames);
        recorded.add(index, sha256, frames.len() as u64);
        let (mut change, segment) = (cluster.begin().await?, Segment { session: session.into(), index, sha256 });
        let list = segment.list(&change, Place::Both).then(" ON CONFLICT DO NOTHING");
        change.db.run(segment.hold(frames)).await?;
        change.db.run(list).await?;
        change.commit().await?;
    }
    Ok(recorded)
}

/// Stores the segments that an event is about to vouch for.
pub(crate) async fn fetch(cluster: &Cluster, bucket: &Bucket, session: &str, segments: u64) -> anyhow::Result<()> {
    copy(cluster, bucket, session, segments).await.map(drop)
}

/// Takes what the bucket has of each running session, though no event vouches for that yet: the worker has dropped
/// its own copy, and the session's end must agree with the bucket.
pub(crate) async fn catch_up(cluster: &Cluster, bucket: &Bucket) -> anyhow::Result<()> {
    let select = sql!("SELECT id FROM sessions WHERE ended_ms IS NULL");
    let running: Vec<(String,)> = cluster.read().await?.all(select).await?;
    for (session,) in running {
        let recorded = copy(cluster, bucket, &session, u32::MAX.into()).await?;
        let mut change = cluster.begin().await?;
        write(&mut change, &session, recorded).await?;
        change.commit().await?;
    }
    Ok(())
}

/// Gives each session that has not ended a new lease, and leave to skip once.
pub(crate) async fn resume(change: &mut Change<'_>) -> Result<()> {
    // A recovery that stopped short may have copied segments that the worker will send again.
    let unlisted = "DELETE FROM segments WHERE session IN (SELECT id FROM sessions WHERE ended_ms IS NULL)
         AND number >= (SELECT s.segments FROM sessions s WHERE s.id = segments.session)";
    change.db.run(sql!(unlisted)).await?;
    let update = sql!("UPDATE sessions SET lease_ms = $1, may_skip = 1 WHERE ended_ms IS NULL", lease(change));
    change.db.run(update).await.map(drop)
}
