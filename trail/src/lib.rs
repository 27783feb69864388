//! The audit trail as anyone may check it, with no control plane. `docs/audit.md` and `docs/export.md` define it.
//!
//! A [`Chain`] follows lines, and the checkpoints among them that a [`SigningKey`] signed. A [`Bucket`] holds them in
//! [`Batch`]es, beside the recordings that they vouch for, and [`verify`] checks all that it holds.

mod batch;
mod bucket;
mod chain;
mod key;
mod recording;
mod verify;

pub use batch::{Batch, gzip};
pub use bucket::{Bucket, BucketUrl};
pub use chain::{Broken, CHECKPOINT, Chain, Checkpoint, HEARTBEAT, Head, Line};
pub use key::{PublicKeys, SigningKey};
pub use recording::{RecordingDigest, segment_key};
pub use verify::{Verified, verify};
