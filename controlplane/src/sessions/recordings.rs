//! Recordings on local disk: a folder a session and a file a segment, each written once and never changed.

use std::fs::File;
use std::path::PathBuf;

use limen_identity::files::{self, FileError};
use limen_schemas::wire::RecordingChunk;
use prost::bytes::Bytes;
use tokio::task::spawn_blocking;
use tonic::{Code, Response, Status};

use super::Session;
use crate::api::{Call, Sink, Stream, require_role};
use crate::audit::Event;
use crate::{Result, internal};

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Recordings(PathBuf);

impl Recordings {
    pub(crate) fn open(dir: PathBuf) -> Result<Self, FileError> {
        files::create_dir(&dir).map(|()| Self(dir))
    }

    /// Returns once `frames` would survive a crash.
    pub(super) async fn store(&self, session: &Session, index: u64, frames: Bytes) -> Result<()> {
        if frames.is_empty() {
            return Ok(());
        }
        if !are_whole(&frames) {
            return Err(Status::invalid_argument("a segment's recording must be whole zstd frames"));
        }
        let (root, path, first) = (self.0.clone(), self.path(session, index), session.recorded_bytes == 0);
        let write = move || {
            files::write_once(&path, frames)?;
            if first {
                File::open(&root).and_then(|root| root.sync_all()).map_err(FileError::at("write", &root))?;
            }
            Ok(())
        };
        spawn_blocking(write).await.map_err(internal)?.map_err(unavailable)
    }

    /// The session whose id starts with `prefix`, once the caller is known to be its user or an auditor, and their
    /// reading is audited. For another's session, `call` is from then on good only while they are an auditor.
    pub(crate) async fn admit(call: &mut Call, prefix: &str) -> Result<Session> {
        let (by, auditor) = (call.by(), require_role(&call.live, call.user()?, &["auditor"]));
        let only_of = auditor.is_err().then_some(by.as_str());
        let session = match (Session::by_prefix(&mut call.cluster.read().await?, prefix, only_of).await, auditor) {
            // Whether somebody else has such a session is not theirs to know.
            (Err(status), Err(refusal)) if status.code() == Code::NotFound => return Err(refusal),
            (found, _) => found?,
        };
        if session.user != by {
            call.require(&["auditor"])?;
        }
        let mut change = call.begin().await?;
        change.audit(session.tag(Event::new("recording.read")).with("by", by));
        change.commit().await.map(|()| session)
    }

    /// Whole zstd frames, or nothing if the segment held only events. `index` is below `session.segments`.
    pub(crate) async fn segment(&self, session: &Session, index: u64) -> Result<Bytes> {
        let path = self.path(session, index);
        match spawn_blocking(move || files::read(&path)).await.map_err(internal)? {
            Err(error) if error.is_not_found() => Ok(Bytes::new()),
            frames => frames.map(Bytes::from).map_err(unavailable),
        }
    }

    /// Streams as much as has been shipped of the session whose id starts with `prefix`.
    pub(crate) async fn play(&self, mut call: Call, prefix: &str) -> Result<Response<Stream<RecordingChunk>>> {
        let session = Self::admit(&mut call, prefix).await?;
        Ok(call.stream(|_, sink| self.clone().send(session, sink)))
    }

    async fn send(self, session: Session, sink: Sink<RecordingChunk>) -> Result<()> {
        let mut sent = 0;
        for index in 0..session.segments {
            let frames = self.segment(&session, index).await?;
            sent += frames.len() as u64;
            for chunk in frames.chunks(CHUNK_BYTES) {
                sink.send(RecordingChunk { zstd: frames.slice_ref(chunk) }).await?;
            }
        }
        if sent != session.recorded_bytes {
            let stored = session.recorded_bytes;
            return Err(Status::data_loss(format!(
                "the recording is damaged: {stored} bytes were stored, and {sent} are there"
            )));
        }
        Ok(())
    }

    fn path(&self, session: &Session, index: u64) -> PathBuf {
        self.0.join(&session.id).join(format!("{index:010}.zst"))
    }
}

/// A frame that was cut short would make all that follows it unreadable.
fn are_whole(mut frames: &[u8]) -> bool {
    while let Some(rest) = zstd::zstd_safe::find_frame_compressed_size(frames).ok().and_then(|size| frames.get(size..))
    {
        if rest.is_empty() {
            return true;
        }
        frames = rest;
    }
    false
}

fn unavailable(error: FileError) -> Status {
    tracing::error!(%error, "the recordings' disk failed");
    Status::unavailable("the control plane cannot use its recordings folder; its log has the cause")
}
