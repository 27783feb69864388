//! The keys of one purpose, and the row that holds them.
//!
//! A ring is sealed whole, public parts and all, to its purpose and to the root's `keys_seq`. Whatever takes a key's
//! place away raises that number and seals every ring again, so that no earlier row opens any more.

use jiff::Timestamp;
use limen_schemas::wire::{CaPhase, CaStep};
use prost::Message;
use tonic::Status;
use zeroize::{Zeroize, Zeroizing};

use super::Change;
use super::key::Key;
use super::seal::Sealer;
use crate::store::{Db, sql};
use crate::{Result, internal, people};

/// The purposes whose keys vouch for their successors, because some who trust them cannot be told in time.
const ENDORSED: [&str; 2] = ["cluster", "state"];

/// How many retired keys still lead to the present one. TLS libraries follow no more than six links.
pub(crate) const MAX_LINEAGE: usize = 4;

pub(crate) struct Ring<K> {
    pub(crate) signer: K,
    /// During a rotation: the key that will sign, or the one that did.
    pub(crate) other: Option<K>,
    pub(crate) progress: Progress,
    /// Oldest first.
    pub(crate) lineage: Vec<Link>,
}

/// How far a rotation has come.
#[derive(Clone, Copy, Message)]
pub(crate) struct Progress {
    #[prost(enumeration = "CaPhase", tag = "1")]
    phase: i32,
    #[prost(int64, tag = "2")]
    pub(crate) since_ms: i64,
    /// When the last login from before this phase expires.
    #[prost(int64, tag = "3")]
    pub(crate) logins_until_ms: i64,
}

/// One key's word for the next. It holds nothing secret.
#[derive(Clone, Message)]
pub(crate) struct Link {
    #[prost(bytes = "vec", tag = "1")]
    pub(crate) elder: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) endorsement: Vec<u8>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct Row {
    #[prost(bytes = "vec", tag = "1")]
    signer: Vec<u8>,
    /// Empty in the steady phase.
    #[prost(bytes = "vec", tag = "2")]
    other: Vec<u8>,
    #[prost(message, required, tag = "3")]
    progress: Progress,
    #[prost(message, repeated, tag = "4")]
    lineage: Vec<Link>,
}

/// The rings as of one `keys_seq`.
pub(super) struct Rings<'a> {
    pub(super) db: &'a mut Db,
    pub(super) sealer: &'a Sealer,
    pub(super) seq: u64,
}

impl<K> Ring<K> {
    /// Every key that is trusted, the signer first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &K> {
        std::iter::once(&self.signer).chain(&self.other)
    }
}

impl Rings<'_> {
    pub(super) async fn create<K: Key>(&mut self, cluster: &str, purpose: &str) -> Result<Ring<K>> {
        let progress = Progress { since_ms: Timestamp::now().as_millisecond(), ..Progress::default() };
        let signer = K::generate(cluster, purpose)?.to_vec();
        let row = Row { signer, other: Vec::new(), progress, lineage: Vec::new() };
        self.write(purpose, &row).await?;
        row.open()
    }

    pub(super) async fn find<K: Key>(&mut self, purpose: &str) -> Result<Option<Ring<K>>> {
        self.read(purpose).await?.as_ref().map(Row::open).transpose()
    }

    pub(super) async fn require<K: Key>(&mut self, purpose: &str) -> Result<Ring<K>> {
        self.find(purpose).await?.ok_or_else(|| lost(purpose))
    }

    async fn read(&mut self, purpose: &str) -> Result<Option<Row>> {
        let select = sql!("SELECT sealed FROM authorities WHERE purpose = $1", purpose);
        let Some((sealed,)) = self.db.one::<(Vec<u8>,)>(select).await? else { return Ok(None) };
        self.unseal(purpose, &sealed).map(Some).ok_or_else(|| {
            Status::data_loss(format!(
                "the `{purpose}` authority was not sealed by this cluster, or is out of date: the database was altered"
            ))
        })
    }

    fn unseal(&self, purpose: &str, sealed: &[u8]) -> Option<Row> {
        Row::decode(&self.sealer.unseal(&["ring", purpose, &self.seq.to_string()], sealed)?[..]).ok()
    }

    async fn write(&mut self, purpose: &str, row: &Row) -> Result<()> {
        let secret = Zeroizing::new(row.encode_to_vec());
        let sealed = self.sealer.seal(&["ring", purpose, &self.seq.to_string()], &secret)?;
        let upsert = "INSERT INTO authorities VALUES ($1, $2) ON CONFLICT (purpose) DO UPDATE SET sealed = $2";
        self.db.run(sql!(upsert, purpose, sealed)).await.map(drop)
    }
}

impl Change<'_> {
    pub(super) fn rings(&mut self) -> Rings<'_> {
        Rings { db: &mut self.db, sealer: &self.cluster.sealer, seq: self.keys_seq }
    }

    /// Takes a step that the ring's phase allows. With `compromised`, no former key leads to the present one any more.
    pub(crate) async fn turn<K: Key>(&mut self, purpose: &str, step: CaStep, compromised: bool) -> Result<()> {
        let mut row = self.rings().read(purpose).await?.ok_or_else(|| lost(purpose))?;
        let phase = match (step, row.progress.phase()) {
            (CaStep::Trust, CaPhase::Steady) => {
                row.other = K::generate(&self.cluster.name, purpose)?.to_vec();
                if let (Ring { signer, other: Some(next), .. }, true) = (row.open::<K>()?, ENDORSED.contains(&purpose))
                {
                    row.lineage.push(Link { elder: signer.public(), endorsement: signer.endorse(&next)? });
                }
                CaPhase::Trusting
            }
            (CaStep::Sign, CaPhase::Trusting) => row.swap(CaPhase::Signing),
            (CaStep::Undo, CaPhase::Signing) => row.swap(CaPhase::Trusting),
            (CaStep::Undo, CaPhase::Trusting) => {
                row.lineage.pop();
                row.destroy_other()
            }
            (CaStep::Retire, CaPhase::Signing) => {
                let kept = if compromised { 0 } else { MAX_LINEAGE };
                row.lineage.drain(..row.lineage.len().saturating_sub(kept));
                row.destroy_other()
            }
            _ => return Err(internal(format!("the `{purpose}` authority is out of step with its twin"))),
        };
        let logins_until_ms = people::last_expiry_ms(&mut self.db).await?;
        row.progress = Progress { phase: phase.into(), since_ms: self.now.as_millisecond(), logins_until_ms };
        self.rings().write(purpose, &row).await?;
        self.outdate_rings().await
    }

    /// Makes every earlier copy of a row useless. A row that does not open is left as it is.
    pub(crate) async fn outdate_rings(&mut self) -> Result<()> {
        let sealed = self.db.all::<(String, Vec<u8>)>(sql!("SELECT purpose, sealed FROM authorities")).await?;
        let rings = self.rings();
        let rows: Vec<_> = sealed.iter().filter_map(|(name, row)| Some((name, rings.unseal(name, row)?))).collect();
        self.keys_seq += 1;
        for (purpose, row) in rows {
            self.db.prolong();
            self.rings().write(purpose, &row).await?;
        }
        self.restate();
        Ok(())
    }
}

impl Row {
    fn open<K: Key>(&self) -> Result<Ring<K>> {
        let restore = |secret: &[u8]| K::restore(secret).ok_or_else(|| internal("cannot read a sealed key"));
        let other = Some(&self.other[..]).filter(|other| !other.is_empty()).map(restore).transpose()?;
        Ok(Ring { signer: restore(&self.signer)?, other, progress: self.progress, lineage: self.lineage.clone() })
    }

    fn swap(&mut self, phase: CaPhase) -> CaPhase {
        std::mem::swap(&mut self.signer, &mut self.other);
        phase
    }

    fn destroy_other(&mut self) -> CaPhase {
        self.other.zeroize();
        CaPhase::Steady
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        self.signer.zeroize();
        self.other.zeroize();
    }
}

fn lost(purpose: &str) -> Status {
    Status::data_loss(format!("the database has lost the `{purpose}` authority; restore it"))
}
