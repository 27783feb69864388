//! The cluster's authorities, sealed in the database.
//!
//! A purpose may have several keys: all are trusted, and the oldest signs. Even a certificate is kept inside the seal,
//! so that nothing public can be added or swapped by editing a row.

use jiff::Timestamp;
use limen_identity::{Authority, Fingerprint, SshAuthority, random};
use limen_schemas::wire;
use limen_trail::SigningKey;
use limen_tunnel::StateKey;
use tonic::Status;
use zeroize::Zeroizing;

use super::Change;
use super::seal::Sealer;
use crate::audit::Event;
use crate::store::{Db, sql};
use crate::{Result, internal, quoted};

/// The authorities that a cluster has one set of.
pub(crate) struct Keys {
    pub(crate) cluster: Ring<Authority>,
    pub(crate) people: Ring<Authority>,
    pub(crate) service: Ring<Authority>,
    pub(crate) ssh_people: Ring<SshAuthority>,
    pub(crate) ssh_host: Ring<SshAuthority>,
    pub(super) state: Ring<StateKey>,
    /// Signs the checkpoints of the audit trail.
    pub(crate) audit: Ring<SigningKey>,
    pub(crate) trust: wire::Trust,
}

/// The keys of one purpose.
pub(crate) struct Ring<K> {
    pub(crate) signer: K,
    others: Vec<K>,
}

pub(crate) trait Key: Sized {
    /// A new key, in the form that is sealed.
    fn generate(cluster: &str, purpose: &str) -> Result<Zeroizing<Vec<u8>>>;
    fn restore(secret: &[u8]) -> Option<Self>;
    fn public(&self) -> Vec<u8>;
}

impl Keys {
    pub(super) async fn create(db: &mut Db, sealer: &Sealer, cluster: &str) -> Result<()> {
        for purpose in ["cluster", "people", "service"] {
            add::<Authority>(db, sealer, cluster, purpose).await?;
        }
        for purpose in ["ssh-people", "ssh-host"] {
            add::<SshAuthority>(db, sealer, cluster, purpose).await?;
        }
        add::<SigningKey>(db, sealer, cluster, "audit").await?;
        add::<StateKey>(db, sealer, cluster, "state").await.map(drop)
    }

    pub(super) async fn load(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        let cluster: Ring<Authority> = Ring::require(db, sealer, "cluster").await?;
        let people: Ring<Authority> = Ring::require(db, sealer, "people").await?;
        let service = Ring::require(db, sealer, "service").await?;
        let ssh_people: Ring<SshAuthority> = Ring::require(db, sealer, "ssh-people").await?;
        let ssh_host: Ring<SshAuthority> = Ring::require(db, sealer, "ssh-host").await?;
        let state: Ring<StateKey> = Ring::require(db, sealer, "state").await?;
        let audit = Ring::require(db, sealer, "audit").await?;
        let trust = wire::Trust {
            cluster_cas: cluster.iter().map(|ca| ca.public().into()).collect(),
            people_cas: people.iter().map(|ca| ca.public().into()).collect(),
            ssh_people_cas: ssh_people.iter().map(|ca| ca.public_key().to_string()).collect(),
            ssh_host_cas: ssh_host.iter().map(|ca| ca.public_key().to_string()).collect(),
            state_keys: state.iter().map(StateKey::public).collect(),
        };
        Ok(Self { cluster, people, service, ssh_people, ssh_host, state, audit, trust })
    }
}

/// The authorities that the targets of one worker grant trust. Each is made when it is first needed.
impl Change<'_> {
    pub(crate) async fn ssh_user_ca(&mut self, grant: &str) -> Result<Ring<SshAuthority>> {
        self.grant_ca("ssh-user", grant).await
    }

    pub(crate) async fn database_ca(&mut self, grant: &str) -> Result<Ring<Authority>> {
        self.grant_ca("database", grant).await
    }

    /// So that a later grant of the same name opens none of this one's targets.
    pub(crate) async fn destroy_cas(&mut self, grant: &str) -> Result<()> {
        for purpose in ["ssh-user", "database"] {
            let delete = sql!("DELETE FROM authorities WHERE purpose = $1 RETURNING id", format!("{purpose}:{grant}"));
            for (id,) in self.db.all::<(String,)>(delete).await? {
                self.audit(Event::new("ca.destroy").with("purpose", purpose).with("grant", grant).with("key", id));
            }
        }
        Ok(())
    }

    async fn grant_ca<K: Key>(&mut self, purpose: &str, grant: &str) -> Result<Ring<K>> {
        let (sealer, scoped) = (&self.cluster.sealer, format!("{purpose}:{grant}"));
        if let Some(ring) = Ring::load(&mut self.db, sealer, &scoped).await? {
            return Ok(ring);
        }
        let id = add::<K>(&mut self.db, sealer, &self.cluster.name, &scoped).await?;
        self.audit(Event::new("ca.create").with("purpose", purpose).with("grant", grant).with("key", id));
        Ring::require(&mut self.db, sealer, &scoped).await
    }
}

/// Returns the new key's id.
async fn add<K: Key>(db: &mut Db, sealer: &Sealer, cluster: &str, purpose: &str) -> Result<String> {
    let secret = K::generate(cluster, purpose)?;
    let id =
        Fingerprint::of(&K::restore(&secret).ok_or_else(|| internal("cannot read a new key"))?.public()).to_string();
    let sealed = sealer.seal(&[purpose, &id], &secret)?;
    db.run(sql!("INSERT INTO authorities VALUES ($1, $2, $3, $4)", &id, purpose, Timestamp::now(), sealed)).await?;
    Ok(id)
}

impl<K: Key> Ring<K> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &K> {
        std::iter::once(&self.signer).chain(&self.others)
    }

    async fn require(db: &mut Db, sealer: &Sealer, purpose: &str) -> Result<Self> {
        let missing = || Status::data_loss(format!("the database has lost the `{purpose}` authority; restore it"));
        Self::load(db, sealer, purpose).await?.ok_or_else(missing)
    }

    async fn load(db: &mut Db, sealer: &Sealer, purpose: &str) -> Result<Option<Self>> {
        let select = sql!("SELECT id, sealed FROM authorities WHERE purpose = $1 ORDER BY created_ms, id", purpose);
        let mut keys = db.all::<(String, Vec<u8>)>(select).await?.into_iter().map(|(id, sealed)| {
            sealer.unseal(&[purpose, &id], &sealed).and_then(|secret| K::restore(&secret)).ok_or_else(|| {
                Status::data_loss(format!(
                    "the `{purpose}` authority {} was not sealed by this cluster: the database was altered",
                    quoted(&id)
                ))
            })
        });
        let Some(signer) = keys.next().transpose()? else { return Ok(None) };
        Ok(Some(Self { signer, others: keys.collect::<Result<_>>()? }))
    }
}

impl Ring<Authority> {
    pub(crate) fn pem(&self) -> String {
        self.iter().map(Authority::pem).collect()
    }
}

/// The certificate's length, the certificate, and the private key.
impl Key for Authority {
    fn generate(cluster: &str, purpose: &str) -> Result<Zeroizing<Vec<u8>>> {
        let ca = Self::generate(cluster, purpose, Timestamp::now()).map_err(internal)?;
        let length = u16::try_from(ca.certificate().len()).map_err(internal)?;
        Ok(Zeroizing::new([&length.to_be_bytes()[..], ca.certificate(), &ca.secret()].concat()))
    }

    fn restore(secret: &[u8]) -> Option<Self> {
        let (length, rest) = secret.split_first_chunk()?;
        let (certificate, key) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        Self::restore(certificate, key).ok()
    }

    fn public(&self) -> Vec<u8> {
        self.certificate().to_vec()
    }
}

impl Key for SshAuthority {
    fn generate(_: &str, _: &str) -> Result<Zeroizing<Vec<u8>>> {
        Self::generate().secret().map_err(internal)
    }

    fn restore(secret: &[u8]) -> Option<Self> {
        Self::restore(secret).ok()
    }

    fn public(&self) -> Vec<u8> {
        self.public_key().to_string().into_bytes()
    }
}

impl Key for StateKey {
    fn generate(_: &str, _: &str) -> Result<Zeroizing<Vec<u8>>> {
        Ok(Zeroizing::new(random::<32>().to_vec()))
    }

    fn restore(secret: &[u8]) -> Option<Self> {
        Self::from_seed(secret).ok()
    }

    fn public(&self) -> Vec<u8> {
        self.public().to_vec()
    }
}

impl Key for SigningKey {
    fn generate(_: &str, _: &str) -> Result<Zeroizing<Vec<u8>>> {
        Ok(Zeroizing::new(random::<32>().to_vec()))
    }

    fn restore(secret: &[u8]) -> Option<Self> {
        Self::from_seed(secret)
    }

    fn public(&self) -> Vec<u8> {
        self.public()
    }
}
