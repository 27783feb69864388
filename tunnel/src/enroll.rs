//! Getting a certificate and keeping it: joining, renewing, and joining again after it has expired.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use limen_identity::tls::{self, Protocol, Roots};
use limen_identity::{Certificate, Fingerprint, JoinToken, Role, TlsKey, files, pem_certificates};
use limen_schemas::wire::enrollment_client::EnrollmentClient;
use limen_schemas::wire::join_request::Proof;
use limen_schemas::wire::{ComponentKind, JoinReply, JoinRequest, RenewRequest};
use limen_snapshot::Head;
use rustls::pki_types::CertificateDer;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::backoff::Backoff;
use crate::control::{self, UNTRUSTED};
use crate::dial::Route;
use crate::keep::Keep;
use crate::state::State;

/// All that a joiner is told about a token that does not work.
pub const INVALID_TOKEN: &str = "invalid, expired, or already used join token";

/// The flags of every component.
#[derive(Clone, clap::Args)]
pub struct MemberArgs {
    /// Holds this component's key, certificate and trust state
    #[arg(long, env = "LIMEN_DATA_DIR", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The name to join under [default: the host's name]
    #[arg(long, env = "LIMEN_NAME")]
    name: Option<String>,
    /// A join token; needed only the first time
    #[arg(long, env = "LIMEN_JOIN_TOKEN", hide_env_values = true, value_name = "TOKEN", conflicts_with = "token_file")]
    join_token: Option<String>,
    /// A file that holds the join token
    #[arg(long, env = "LIMEN_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The cluster's CA certificate, for joining with a static token
    #[arg(long, env = "LIMEN_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The SHA-256 fingerprint of that certificate, in its place
    #[arg(long, env = "LIMEN_CA_PIN", value_name = "SHA256")]
    ca_pin: Option<Fingerprint>,
}

pub(crate) struct Enroller {
    pub(crate) args: MemberArgs,
    pub(crate) role: Role,
    pub(crate) dns_names: Vec<String>,
    pub(crate) route: Route,
    pub(crate) keep: Keep,
    pub(crate) key: TlsKey,
}

impl Enroller {
    /// Joins for the first time, which pins the signers of the live release.
    pub(crate) async fn join_first(&self) -> anyhow::Result<()> {
        let unjoined = || format!("this {} has not joined a cluster; pass --join-token or --token-file", self.role);
        let token = self.token()?.with_context(unjoined)?;
        let (roots, source) = match (self.args.ca_pin, token.pin(), &self.args.ca_file) {
            (Some(pin), ..) => (Roots::Pin(pin), "--ca-pin is not this cluster's"),
            (_, Some(pin), _) => (Roots::Pin(pin), INVALID_TOKEN),
            (.., Some(file)) => {
                let cas =
                    pem_certificates(&files::read_text(file)?).with_context(|| format!("in `{}`", file.display()))?;
                (Roots::Certificates(cas), "--ca-file is not this cluster's")
            }
            _ => bail!("{INVALID_TOKEN}: it names no cluster; with a static token, pass --ca-file or --ca-pin too"),
        };
        let reply = self.join(&token, roots).await?.map_err(|status| match status.code() {
            UNTRUSTED => anyhow!("{source}: {}", status.message()),
            _ => anyhow!("{}", status.message()),
        })?;
        let anchor = reply.anchor.unwrap_or_default();
        let state = State::pinned(anchor.state.unwrap_or_default())?;
        self.keep.save_head(&Head::pinned(anchor.manifest.unwrap_or_default(), state.release().1)?).await?;
        self.keep.save_state(&state).await?;
        self.adopt(&reply.certificate).await.map(drop)
    }

    /// A successor to `current`: by renewal if the control plane allows that, and else by token.
    pub(crate) async fn replace(&self, current: &Certificate, roots: Roots) -> anyhow::Result<Certificate> {
        let expired = format!("certificate in {} expired at {}", self.args.data_dir.display(), current.expires);
        let has_expired = || current.expires <= Timestamp::now();
        let client = self.client(roots.clone(), current.der.clone())?;
        let renew = || {
            let mut client = client.clone();
            async move { control::call(client.renew(RenewRequest {})).await }
        };
        let failing = if has_expired() { &format!("{expired}; renewal") } else { "renewal" };
        let refusal = match retry(failing, renew).await {
            Ok(reply) => return self.adopt(&reply.certificate).await,
            Err(status) if !has_expired() => bail!("cannot renew the certificate: {}", status.message()),
            Err(status) => status,
        };
        let Some(token) = self.token().context(expired.clone())? else {
            bail!("{expired}, and renewal was refused ({}); pass a new --join-token or --token-file", refusal.message())
        };
        let reply = self.join(&token, roots).await?.map_err(|status| anyhow!("{expired}: {}", status.message()))?;
        self.adopt(&reply.certificate).await
    }

    async fn join(&self, token: &JoinToken, roots: Roots) -> anyhow::Result<Result<JoinReply, Status>> {
        let kind = match self.role {
            Role::Worker => ComponentKind::Worker,
            Role::Proxy => ComponentKind::Proxy,
        };
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let request = JoinRequest {
            kind: kind.into(),
            name: self.args.name.clone().unwrap_or_else(host_name),
            public_key: self.key.public().into(),
            dns_names: self.dns_names.clone(),
            version: crate::VERSION.into(),
            proof: Some(Proof::Token(token.reveal().into())),
        };
        let client = self.client(roots, self.key.self_signed()?)?;
        let join = || {
            let (mut client, request) = (client.clone(), request.clone());
            async move { control::call(client.join(request)).await }
        };
        Ok(retry("enrollment", join).await)
    }

    async fn adopt(&self, der: &[u8]) -> anyhow::Result<Certificate> {
        let certificate = Certificate::from_der(der)?;
        self.keep.save_certificate(&certificate).await?;
        tracing::info!(cluster = certificate.cluster, expires = %certificate.expires, "certified as {}", certificate.name);
        Ok(certificate)
    }

    fn client(&self, roots: Roots, shown: CertificateDer<'static>) -> anyhow::Result<EnrollmentClient<Channel>> {
        let tls = tls::client(Protocol::Control, roots, shown, &self.key)?;
        Ok(EnrollmentClient::new(control::channel(self.route.clone(), tls)))
    }

    /// Read only when it is needed, so that a spent token's file can be deleted and a new one put in its place.
    fn token(&self) -> anyhow::Result<Option<JoinToken>> {
        let Some(file) = &self.args.token_file else { return Ok(self.args.join_token.as_deref().map(JoinToken::new)) };
        let token = JoinToken::new(&files::read_text(file)?);
        ensure!(!token.reveal().is_empty(), "`{}` holds no token; did the command that wrote it fail?", file.display());
        Ok(Some(token))
    }
}

/// Calls until the control plane gives an answer that trying again would not change.
async fn retry<T, F: Future<Output = Result<T, Status>>>(what: &str, call: impl Fn() -> F) -> Result<T, Status> {
    use Code::{FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated, Unimplemented};
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    loop {
        match call().await {
            Err(status)
                if ![
                    FailedPrecondition,
                    InvalidArgument,
                    PermissionDenied,
                    Unauthenticated,
                    Unimplemented,
                    UNTRUSTED,
                ]
                .contains(&status.code()) =>
            {
                tracing::warn!(error = control::describe(&status), "{what} failed; retrying");
                backoff.wait().await;
            }
            settled => return settled,
        }
    }
}
