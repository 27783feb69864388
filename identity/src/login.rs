//! A person's logins on disk: one folder a cluster, under `LIMEN_HOME`.
//!
//! Keys are made once and outlive logins, and each file is replaced atomically. So however logins and commands race,
//! a certificate always matches its key.

use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use ssh_key::{LineEnding, PrivateKey, PublicKey};

use crate::certificate::{Certificate, pem_certificates};
use crate::files::{self, FileError};
use crate::key::{KeyError, TlsKey, generate_ssh_key};
use crate::name::ssh_host_name;

const CURRENT: &str = "current";
const PROFILE: &str = "profile.toml";
const TLS_KEY: &str = "key.pem";
const TLS_CERTIFICATE: &str = "certificate.pem";
const SSH_KEY: &str = "id_ed25519";
const SSH_CERTIFICATE: &str = "id_ed25519-cert.pub";
const KNOWN_HOSTS: &str = "known_hosts";

/// The folder that holds a person's logins.
pub struct Home(PathBuf);

/// Where a cluster is, and how to know it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Profile {
    /// `HOST:PORT`.
    pub proxy: String,
    /// PEM.
    pub cluster_cas: String,
}

/// The public halves of a login's keys, to be certified.
pub struct LoginKeys {
    /// A DER SubjectPublicKeyInfo.
    pub tls: Vec<u8>,
    pub ssh: PublicKey,
}

/// A login to one cluster, which may have expired.
pub struct Login {
    dir: PathBuf,
    pub proxy: String,
    pub cluster_cas: Vec<CertificateDer<'static>>,
    pub certificate: Certificate,
    pub key: TlsKey,
}

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error("there is no login in `{}`", .0.display())]
    None(PathBuf),
    #[error("`{}` is damaged: {}", .0.display(), .1)]
    Damaged(PathBuf, String),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Key(#[from] KeyError),
}

impl Home {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// The login to `cluster`, or else the latest.
    pub fn login(&self, cluster: Option<&str>) -> Result<Login, LoginError> {
        let read = |dir: &Path, file| match files::read_text(&dir.join(file)) {
            Err(error) if error.is_not_found() => Err(LoginError::None(dir.to_owned())),
            text => Ok(text?),
        };
        let dir = match cluster {
            Some(cluster) => self.cluster_dir(cluster),
            None => self.cluster_dir(read(&self.0, CURRENT)?.trim()),
        };
        let profile: Profile = toml::from_str(&read(&dir, PROFILE)?).map_err(damaged(dir.join(PROFILE)))?;
        let certificate = Certificate::from_pem(&read(&dir, TLS_CERTIFICATE)?);
        Ok(Login {
            proxy: profile.proxy,
            cluster_cas: pem_certificates(&profile.cluster_cas).map_err(damaged(dir.join(PROFILE)))?,
            certificate: certificate.map_err(damaged(dir.join(TLS_CERTIFICATE)))?,
            key: TlsKey::load(&dir.join(TLS_KEY))?,
            dir,
        })
    }

    /// The keys for `cluster`, made if need be.
    pub fn keys(&self, cluster: &str) -> Result<LoginKeys, LoginError> {
        let dir = self.cluster_dir(cluster);
        let path = dir.join(SSH_KEY);
        let fresh = generate_ssh_key().to_openssh(LineEnding::LF).map_err(damaged(path.clone()))?;
        files::write_once(&path, fresh.as_bytes())?;
        let ssh = PrivateKey::from_openssh(files::read(&path)?).map_err(damaged(path))?;
        Ok(LoginKeys { tls: TlsKey::load_or_create(&dir.join(TLS_KEY))?.public(), ssh: ssh.public_key().clone() })
    }

    /// Stores certificates for the keys of [`Self::keys`], and makes their cluster the current one.
    pub fn save(
        &self,
        profile: &Profile,
        tls: &Certificate,
        ssh: &ssh_key::Certificate,
        ssh_host_cas: &[String],
    ) -> Result<(), LoginError> {
        let dir = self.cluster_dir(&tls.cluster);
        let hosts = ssh_host_name(&tls.cluster, "*");
        let known_hosts: String = ssh_host_cas.iter().map(|ca| format!("@cert-authority {hosts} {ca}\n")).collect();
        let ssh = ssh.to_openssh().map_err(damaged(dir.join(SSH_CERTIFICATE)))?;
        files::write(&dir.join(KNOWN_HOSTS), known_hosts)?;
        files::write(&dir.join(SSH_CERTIFICATE), ssh + "\n")?;
        files::write(&dir.join(TLS_CERTIFICATE), tls.to_pem())?;
        files::write(&dir.join(PROFILE), toml::to_string(profile).map_err(damaged(dir.join(PROFILE)))?)?;
        Ok(files::write(&self.0.join(CURRENT), format!("{}\n", tls.cluster))?)
    }

    fn cluster_dir(&self, cluster: &str) -> PathBuf {
        self.0.join("clusters").join(cluster)
    }
}

impl Login {
    pub fn ssh_key_path(&self) -> PathBuf {
        self.dir.join(SSH_KEY)
    }

    pub fn ssh_certificate_path(&self) -> PathBuf {
        self.dir.join(SSH_CERTIFICATE)
    }

    pub fn known_hosts_path(&self) -> PathBuf {
        self.dir.join(KNOWN_HOSTS)
    }
}

fn damaged<E: ToString>(path: PathBuf) -> impl FnOnce(E) -> LoginError {
    move |cause| LoginError::Damaged(path, cause.to_string())
}
