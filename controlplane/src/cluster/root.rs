//! The root row: the lock that every write takes, the heads of the release chain and the audit chain, and the outbox.

use limen_trail::Head;
use tonic::Status;

use super::seal::Sealer;
use crate::audit::Outbox;
use crate::store::{Db, Statement, check_schema, sql};
use crate::{Result, internal};

const COLUMNS: &str =
    "epoch, state_seq, release_serial, release_digest, audit_seq, audit_hash, fleet_seq, keys_seq, outbox, tag,
     (SELECT version FROM schema_version), (SELECT newest FROM schema_version)";
type Row = (i64, i64, i64, String, i64, String, i64, i64, String, Vec<u8>, i64, String);

/// Tagged under the data key, so that an edit cannot point at another release, hide a rewritten trail, or bring back a
/// fleet token or a key.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Root {
    pub(super) epoch: u64,
    pub(super) state_seq: u64,
    pub(super) serial: u64,
    pub(super) release: String,
    pub(super) audit: Head,
    pub(super) fleet_seq: u64,
    pub(super) keys_seq: u64,
    pub(super) outbox: Outbox,
}

impl Root {
    pub(super) async fn read(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        Self::fetch(db, sealer, sql!("SELECT ").then(COLUMNS).then(" FROM cluster")).await
    }

    /// Waits for every other writer, in any process, and keeps them waiting until the transaction ends.
    pub(super) async fn lock(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        Self::fetch(db, sealer, sql!("UPDATE cluster SET epoch = epoch RETURNING ").then(COLUMNS)).await
    }

    async fn fetch(db: &mut Db, sealer: &Sealer, statement: Statement) -> Result<Self> {
        let altered = || Status::data_loss("the database's `cluster` table was altered; restore it from a backup");
        let row: Row = db.one(statement).await?.ok_or_else(altered)?;
        let (epoch, state_seq, serial, release, seq, hash, fleet_seq, keys_seq, json, tag, schema, newest) = row;
        check_schema(schema, &newest)?;
        let outbox = serde_json::from_str(&json).map_err(|_| altered())?;
        let [epoch, state_seq, serial, fleet_seq, keys_seq] =
            [epoch, state_seq, serial, fleet_seq, keys_seq].map(i64::cast_unsigned);
        let root = Self { epoch, state_seq, serial, release, audit: Head { seq, hash }, fleet_seq, keys_seq, outbox };
        if sealer.made(&tag, &["root", &root.text(), &json]) { Ok(root) } else { Err(altered()) }
    }

    pub(super) async fn write(&self, db: &mut Db, sealer: &Sealer) -> Result<()> {
        let Self { epoch, state_seq, serial, release, audit, fleet_seq, keys_seq, outbox } = self;
        let json = serde_json::to_string(outbox).map_err(internal)?;
        let update = sql!(
            "UPDATE cluster SET epoch = $1, state_seq = $2, release_serial = $3, release_digest = $4,
                 audit_seq = $5, audit_hash = $6, fleet_seq = $7, keys_seq = $8, outbox = $9, tag = $10",
            *epoch,
            *state_seq,
            *serial,
            release,
            audit.seq,
            &audit.hash,
            *fleet_seq,
            *keys_seq,
            &json,
            sealer.tag(&["root", &self.text(), &json]),
        );
        db.run(update).await.map(drop)
    }

    pub(super) fn order(&self) -> (u64, u64) {
        (self.epoch, self.state_seq)
    }

    fn text(&self) -> String {
        let Self { epoch, state_seq, serial, release, audit, fleet_seq, keys_seq, .. } = self;
        format!("{epoch} {state_seq} {serial} {release} {} {} {fleet_seq} {keys_seq}", audit.seq, audit.hash)
    }
}
