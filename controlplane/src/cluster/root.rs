//! The root row: the lock that every write takes, the heads of the release chain and the audit chain, and the outbox.

use limen_trail::Head;
use tonic::Status;

use super::seal::Sealer;
use crate::audit::Outbox;
use crate::ledger::{Anchor, Ledger};
use crate::store::{Db, Statement, check_schema, sql};
use crate::{Result, internal};

const LOCK: &str = "UPDATE cluster SET epoch = epoch RETURNING ";
const COLUMNS: &str =
    "epoch, state_seq, release_serial, release_digest, audit_seq, audit_hash, fleet_seq, keys_seq, outbox, ledger,
     tag, (SELECT version FROM schema_version), (SELECT newest FROM schema_version)";
type Row = (i64, i64, i64, String, i64, String, i64, i64, String, Option<String>, Vec<u8>, i64, String);

/// Tagged under the data key, so that an edit cannot point at another release, hide a rewritten trail, lift a lock, or
/// bring back a fleet token or a key.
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
    pub(super) ledger: Anchor,
}

impl Root {
    pub(super) async fn read(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        Self::anchored(Self::fetch(db, sealer, sql!("SELECT ").then(COLUMNS).then(" FROM cluster")).await?)
    }

    /// Waits for every other writer, in any process, and keeps them waiting until the transaction ends.
    pub(super) async fn lock(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        Self::anchored(Self::fetch(db, sealer, sql!(LOCK).then(COLUMNS)).await?)
    }

    /// Finishes the migration that made the ledger, which takes the data key. It does nothing the second time.
    pub(super) async fn anchor_ledger(mut db: Db, sealer: &Sealer) -> Result<()> {
        let (mut root, false) = Self::fetch(&mut db, sealer, sql!(LOCK).then(COLUMNS)).await? else { return Ok(()) };
        root.ledger = Anchor::first(&Ledger::read_unchecked(&mut db, sealer, 0).await?, sealer);
        // The row from before is then an earlier state, which is noticed if it is ever put back.
        root.state_seq += 1;
        root.write(&mut db, sealer).await?;
        db.commit().await
    }

    fn anchored((root, is_anchored): (Self, bool)) -> Result<Self> {
        if is_anchored { Ok(root) } else { Err(altered()) }
    }

    /// Also says whether the row vouches for a ledger.
    async fn fetch(db: &mut Db, sealer: &Sealer, statement: Statement) -> Result<(Self, bool)> {
        let row: Row = db.one(statement).await?.ok_or_else(altered)?;
        let (epoch, state_seq, serial, release, seq, hash, fleet_seq, keys_seq, outbox, ledger, tag, schema, newest) =
            row;
        check_schema(schema, &newest)?;
        let [epoch, state_seq, serial, fleet_seq, keys_seq] =
            [epoch, state_seq, serial, fleet_seq, keys_seq].map(i64::cast_unsigned);
        let root = Self {
            epoch,
            state_seq,
            serial,
            release,
            audit: Head { seq, hash },
            fleet_seq,
            keys_seq,
            outbox: serde_json::from_str(&outbox).map_err(|_| altered())?,
            ledger: ledger.as_deref().map(serde_json::from_str).transpose().map_err(|_| altered())?.unwrap_or_default(),
        };
        let is_anchored = ledger.is_some();
        let tagged = Vec::from_iter(["root".to_owned(), root.text(), outbox].into_iter().chain(ledger));
        if sealer.made(&tag, &tagged) { Ok((root, is_anchored)) } else { Err(altered()) }
    }

    pub(super) async fn write(&self, db: &mut Db, sealer: &Sealer) -> Result<()> {
        let Self { epoch, state_seq, serial, release, audit, fleet_seq, keys_seq, outbox, ledger } = self;
        let outbox = serde_json::to_string(outbox).map_err(internal)?;
        let ledger = serde_json::to_string(ledger).map_err(internal)?;
        let update = sql!(
            "UPDATE cluster SET epoch = $1, state_seq = $2, release_serial = $3, release_digest = $4,
                 audit_seq = $5, audit_hash = $6, fleet_seq = $7, keys_seq = $8, outbox = $9, ledger = $10, tag = $11",
            *epoch,
            *state_seq,
            *serial,
            release,
            audit.seq,
            &audit.hash,
            *fleet_seq,
            *keys_seq,
            &outbox,
            &ledger,
            sealer.tag(&["root", &self.text(), &outbox, &ledger]),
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

fn altered() -> Status {
    Status::data_loss("the database's `cluster` table was altered; restore it from a backup")
}
