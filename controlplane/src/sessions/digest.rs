//! A recording's digest so far, which the session's row holds until an event puts it into the chain.

use limen_identity::Fingerprint;
use limen_trail::RecordingDigest;

use super::ALTERED;
use crate::Result;
use crate::audit::Event;
use crate::cluster::Sealer;
use crate::store::{Db, Statement, sql};

#[derive(Default)]
pub(super) struct Recorded {
    pub(super) segments: u64,
    pub(super) bytes: u64,
    pub(super) digest: RecordingDigest,
}

/// A segment that is not empty.
pub(super) struct Filed {
    pub(super) bytes: u64,
    pub(super) sha256: Fingerprint,
    /// Stores its frames, if that is still to do.
    pub(super) pending: Option<Statement>,
}

impl Recorded {
    pub(super) async fn of(db: &mut Db, sealer: &Sealer, session: &str) -> Result<Self> {
        let select = "SELECT segments, recorded_bytes, recording_digest, recording_tag FROM sessions WHERE id = $1";
        let Some((segments, bytes, digest, tag)) = db.one::<(i64, i64, String, String)>(sql!(select, session)).await?
        else {
            return Ok(Self::default());
        };
        let found =
            Self { segments: segments.cast_unsigned(), bytes: bytes.cast_unsigned(), digest: RecordingDigest(digest) };
        let genuine = sealer.made(&hex::decode(tag).unwrap_or_default(), &["recording", session, &found.text()]);
        Ok(if genuine { found } else { Self { digest: RecordingDigest(ALTERED.into()), ..found } })
    }

    /// With one more segment.
    pub(super) fn then(mut self, filed: Option<&Filed>) -> Self {
        if let Some(&Filed { bytes, sha256, .. }) = filed {
            self.digest.add(self.segments, sha256);
            self.bytes += bytes;
        }
        Self { segments: self.segments + 1, ..self }
    }

    /// Without this, whoever can edit the database could have their own recording signed.
    pub(super) fn tag(&self, sealer: &Sealer, session: &str) -> String {
        hex::encode(sealer.tag(&["recording", session, &self.text()]))
    }

    pub(super) fn describe(&self, event: Event) -> Event {
        if self.digest == RecordingDigest::default() {
            return event;
        }
        let event = event.with("recording_segments", self.segments).with("recording_bytes", self.bytes);
        event.with("recording_digest", &*self.digest.0)
    }

    fn text(&self) -> String {
        format!("{} {} {}", self.segments, self.bytes, self.digest.0)
    }
}
