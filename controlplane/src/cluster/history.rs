//! The releases so far: what each was made from, who signed it and who published it.

use limen_schemas::wire::{ReleaseInfo, SignedManifest};
use limen_snapshot::{Digest, Head};
use prost::Message;
use ssh_key::{HashAlg, PublicKey};

use crate::api::{Call, Sink};
use crate::store::sql;
use crate::{Result, internal};

/// Newest first.
pub(crate) async fn list(call: Call, limit: u32, sink: Sink<ReleaseInfo>) -> Result<()> {
    let mut release = Stored::read(&call, call.live.manifest().serial).await?;
    for _ in 0..limit {
        let serial = release.head.manifest().serial;
        if serial == 1 {
            return sink.send(release.describe(&release.head)).await;
        }
        let previous = Stored::read(&call, serial - 1).await?;
        sink.send(release.describe(&previous.head)).await?;
        release = previous;
    }
    Ok(())
}

struct Stored {
    head: Head,
    by: String,
    published_ms: i64,
}

impl Stored {
    async fn read(call: &Call, serial: u64) -> Result<Self> {
        let select = sql!("SELECT signed_manifest, published_by, published_ms FROM releases WHERE serial = $1", serial);
        let row: Option<(Vec<u8>, _, _)> = call.cluster.read().await?.one(select).await?;
        let (signed, by, published_ms) = row.ok_or_else(|| internal(format!("release {serial} is missing")))?;
        let signed = SignedManifest::decode(&signed[..]).map_err(internal)?;
        let digest = Digest::of(&signed.manifest);
        Ok(Self { head: Head::pinned(signed, digest).map_err(internal)?, by, published_ms })
    }

    /// Keys have the names that `authority`, which said who may sign this release, gave them.
    fn describe(&self, authority: &Head) -> ReleaseInfo {
        let name = |key: &PublicKey| {
            let mut known = authority.manifest().signers.iter().chain(&self.head.manifest().signers);
            let named = known.find(|(_, signer)| signer.key_data() == key.key_data());
            named.map_or_else(|| key.fingerprint(HashAlg::Sha256).to_string(), |(name, _)| name.clone())
        };
        ReleaseInfo {
            serial: self.head.manifest().serial,
            commit: self.head.manifest().commit.clone(),
            signers: self.head.signed_by().iter().map(name).collect(),
            published_by: self.by.clone(),
            published_ms: self.published_ms,
        }
    }
}
