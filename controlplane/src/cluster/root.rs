//! The root row: the lock that every write takes, and the heads of the release chain and the audit chain.

use tonic::Status;

use super::seal::Sealer;
use crate::Result;
use crate::audit::ChainHead;
use crate::store::{Db, Statement, sql};

const COLUMNS: &str = "epoch, state_seq, release_serial, release_digest, audit_seq, audit_hash, tag";

/// Tagged under the data key, so that an edit can neither point at another release nor hide a rewritten trail.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Root {
    pub(super) epoch: u64,
    pub(super) state_seq: u64,
    pub(super) serial: u64,
    pub(super) release: String,
    pub(super) audit: ChainHead,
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
        let row: (i64, i64, i64, String, i64, String, Vec<u8>) = db.one(statement).await?.ok_or_else(altered)?;
        let (epoch, state_seq, serial, release, seq, hash, tag) = row;
        let [epoch, state_seq, serial] = [epoch, state_seq, serial].map(i64::cast_unsigned);
        let root = Self { epoch, state_seq, serial, release, audit: ChainHead { seq, hash } };
        if sealer.made(&tag, &["root", &root.text()]) { Ok(root) } else { Err(altered()) }
    }

    pub(super) async fn write(&self, db: &mut Db, sealer: &Sealer) -> Result<()> {
        let Self { epoch, state_seq, serial, release, audit } = self;
        let update = sql!(
            "UPDATE cluster SET epoch = $1, state_seq = $2, release_serial = $3, release_digest = $4,
                 audit_seq = $5, audit_hash = $6, tag = $7",
            *epoch,
            *state_seq,
            *serial,
            release,
            audit.seq,
            &audit.hash,
            sealer.tag(&["root", &self.text()]),
        );
        db.run(update).await.map(drop)
    }

    pub(super) fn order(&self) -> (u64, u64) {
        (self.epoch, self.state_seq)
    }

    fn text(&self) -> String {
        let Self { epoch, state_seq, serial, release, audit } = self;
        format!("{epoch} {state_seq} {serial} {release} {} {}", audit.seq, audit.hash)
    }
}
