//! The data key, from which the [`Sealer`] is made, as the database keeps it: wrapped under the sealing key.
//!
//! The sealing key is a file or is in KMS. Changing it rewrites one row, and what is sealed or tagged stays as it is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use limen_identity::files::{self, FileError};
use limen_identity::random_id;
use zeroize::Zeroizing;

use super::kms::KmsKey;
use super::seal::Sealer;
use super::{Cluster, NO_CLUSTER};
use crate::args::Storage;
use crate::audit::{Event, HOST};
use crate::store::{Db, sql};

const FILE: &str = "sealing.key";
const CONTEXT: &[&str] = &["data key"];

pub(super) struct Envelope {
    /// A KMS key's ARN, or a file's fingerprint. It only tells a wrong key from an altered row, and chooses nothing.
    pub(super) key_id: String,
    pub(super) wrapped: Vec<u8>,
}

/// What someone who can read and edit the database lacks.
pub(super) enum SealingKey {
    File(PathBuf),
    Kms(KmsKey),
}

impl Envelope {
    pub(super) async fn read(db: &mut Db) -> Result<Self> {
        let row = db.one(sql!("SELECT sealing_key_id, data_key FROM cluster")).await?;
        row.map(|(key_id, wrapped)| Self { key_id, wrapped }).context(NO_CLUSTER)
    }
}

impl SealingKey {
    pub(super) fn new(dir: &Path, kms: Option<&KmsKey>) -> Self {
        kms.map_or_else(|| Self::File(dir.join(FILE)), |key| Self::Kms(key.clone()))
    }

    /// Makes the file if there is none.
    pub(super) async fn wrap(&self, cluster: &str, data_key: &[u8]) -> Result<Envelope> {
        let envelope = match self {
            Self::Kms(key) => Envelope { key_id: key.to_string(), wrapped: key.encrypt(cluster, data_key).await? },
            Self::File(path) => {
                files::write_once(path, Zeroizing::new(random_id::<32>() + "\n").as_bytes())?;
                let key = read_key(path, cluster)?;
                Envelope { key_id: key.id().into(), wrapped: key.seal(CONTEXT, data_key)? }
            }
        };
        // A role that may encrypt but not decrypt would otherwise lock the cluster away.
        ensure!(*self.open(cluster, &envelope).await? == data_key, "`{self}` does not open what it has just sealed");
        Ok(envelope)
    }

    pub(super) async fn open(&self, cluster: &str, envelope: &Envelope) -> Result<Zeroizing<Vec<u8>>> {
        match (self, envelope.key_id.parse::<KmsKey>().ok()) {
            (Self::Kms(given), Some(sealed)) if given.is_same_as(&sealed) => {
                given.decrypt(cluster, &envelope.wrapped).await
            }
            (Self::Kms(given), Some(sealed)) => {
                bail!("`{given}` is the wrong key: the cluster is sealed under `{sealed}`; pass that as --kms-key")
            }
            (Self::Kms(given), None) => bail!(
                "the cluster is sealed under a local key, not KMS; leave --kms-key out, \
                 or first run `limen-control-plane reseal --to-kms-key {given}` without it"
            ),
            (Self::File(_), Some(sealed)) => bail!("the cluster is sealed under KMS; pass `--kms-key {sealed}`"),
            (Self::File(path), None) => {
                let key = read_key(path, cluster)?;
                ensure!(
                    key.id() == envelope.key_id,
                    "`{self}` is not the sealing key of this database; restore the one that it was last sealed under"
                );
                let altered = "the database's `cluster` table was altered; restore it from a backup";
                key.unseal(CONTEXT, &envelope.wrapped).context(altered)
            }
        }
    }

    /// A move to KMS that is killed just after it commits leaves the file behind.
    pub(super) fn warn_of_leftover(&self, dir: &Path) {
        let file = dir.join(FILE);
        if matches!(self, Self::Kms(_)) && file.exists() {
            tracing::warn!("`{}` is not in use, but may open older backups; remove it from this host", file.display());
        }
    }

    fn audited_name(&self) -> String {
        match self {
            Self::File(_) => "local".into(),
            Self::Kms(key) => key.to_string(),
        }
    }
}

impl Cluster {
    /// Moves to the KMS key `to`, or to a new file. Whenever this is killed, one of the two keys opens the database.
    pub(crate) async fn reseal(&self, storage: &Storage, to: Option<&KmsKey>) -> Result<()> {
        let dir = storage.dir()?;
        let (old, new) = (SealingKey::new(dir, storage.kms_key.as_ref()), SealingKey::new(dir, to));
        if let SealingKey::File(path) = &new {
            ensure!(matches!(old, SealingKey::Kms(_)), "the cluster is already sealed under `{old}`");
            // Using it would revive a retired key, and replacing it could destroy another cluster's.
            ensure!(!path.exists(), "`{new}` exists and does not open this database; move it away, and run this again");
        }
        let found = Envelope::read(&mut self.read().await?).await?;
        let Envelope { key_id, wrapped } = new.wrap(&self.name, &old.open(&self.name, &found).await?).await?;

        let mut change = self.begin().await?;
        let swap = "UPDATE cluster SET sealing_key_id = $1, data_key = $2 WHERE data_key = $3";
        let swapped = change.db.run(sql!(swap, key_id, wrapped, found.wrapped)).await?;
        ensure!(swapped == 1, "another process has just resealed the cluster");
        let event = Event::new("cluster.reseal").with("by", HOST);
        change.audit(event.with("from", old.audited_name()).with("to", new.audited_name()));
        change.commit().await?;

        eprintln!("the cluster is now sealed under `{new}`");
        if let SealingKey::File(path) = &old {
            std::fs::remove_file(path).map_err(FileError::at("remove", path))?;
        }
        match to {
            Some(key) => eprintln!("from now on, pass `--kms-key {key}`"),
            None => eprintln!("back that file up, copy it to any other control plane, and leave --kms-key out"),
        }
        eprintln!("take a new backup of the database: earlier ones open only with the old key");
        Ok(())
    }
}

fn read_key(path: &Path, cluster: &str) -> Result<Sealer> {
    let text = files::read_text(path)
        .context("the cluster's keys are sealed, so restore the sealing key, or copy it from another control plane")?;
    let mut secret = Zeroizing::new([0; 32]);
    hex::decode_to_slice(Zeroizing::new(text).trim(), &mut *secret)
        .map_err(|_| anyhow!("`{}` is not a sealing key, which is 64 hex digits; restore it", path.display()))?;
    Sealer::new(&*secret, cluster, "")
}

impl std::fmt::Display for SealingKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Kms(key) => key.fmt(f),
        }
    }
}
