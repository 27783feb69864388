//! Seeing that a server has taken the new certificate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use limen_identity::Fingerprint;
use limen_postgres::First;
use limen_schemas::policy::StartTls;
use limen_snapshot::Verify;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::local::is_own;

/// How long a reload may take to show.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(3);

const MAX_ADDRESSES: usize = 3;

pub(super) struct Probe {
    verify: Verify,
    addresses: Vec<SocketAddr>,
    server_name: ServerName<'static>,
    connector: TlsConnector,
}

impl Probe {
    /// `addresses` are those of the host that the local policy permits.
    pub(super) fn new(verify: &Verify, names: &[String], mut addresses: Vec<SocketAddr>) -> Result<Self> {
        addresses.truncate(MAX_ADDRESSES);
        // A server with several certificates picks by the name asked for, which must be one of this one's.
        let host = &verify.address.host;
        let name = names.first().filter(|_| !is_own(names, host)).unwrap_or(host).replace('*', "limen");
        let provider = aws_lc_rs::default_provider();
        let verifier = Arc::new(HoldsItsKey(provider.signature_verification_algorithms));
        let config = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let mut config = config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        // A resumed session would show the certificate of the first try for ever.
        config.resumption = Resumption::disabled();
        Ok(Self {
            verify: verify.clone(),
            addresses,
            server_name: name.try_into()?,
            connector: Arc::new(config).into(),
        })
    }

    /// Returns the address that serves `deployed`.
    pub(super) async fn expect(&self, deployed: Fingerprint) -> Result<SocketAddr> {
        let (started, target) = (Instant::now(), &self.verify.address);
        let (mut other, mut failure) = (None, anyhow!("it has no address"));
        while started.elapsed() < PATIENCE {
            for &address in &self.addresses {
                match timeout(HANDSHAKE_DEADLINE, self.served_at(address)).await {
                    Ok(Ok(served)) if served == deployed => return Ok(address),
                    Ok(Ok(served)) => other = Some(served),
                    Ok(Err(error)) => failure = error,
                    Err(_) => failure = anyhow!("it did not answer"),
                }
            }
            sleep(PAUSE).await;
        }
        Err(match other {
            Some(served) => anyhow!(
                "fingerprint mismatch: `{target}` serves SHA-256 {served}, but {deployed} was deployed; \
                 check that the server reads these files, and that `reload` reaches it"
            ),
            None => failure.context(format!("cannot verify at `{target}`")),
        })
    }

    async fn served_at(&self, address: SocketAddr) -> Result<Fingerprint> {
        let mut tcp = TcpStream::connect(address).await?;
        if let Some(StartTls::Postgres) = self.verify.starttls {
            tcp.write_all(&First::SSL_REQUEST).await?;
            ensure!(tcp.read_u8().await? == b'S', "it is not PostgreSQL with `ssl = on`");
        }
        let mut tls = self.connector.connect(self.server_name.clone(), tcp).await.context("TLS failed")?;
        let served = tls.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|leaf| Fingerprint::of(leaf));
        let _ = tls.shutdown().await;
        served.context("it showed no certificate")
    }
}

/// Takes any certificate whose key signed the handshake. Nothing is sent over such a connection.
#[derive(Debug)]
struct HoldsItsKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for HoldsItsKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, signer, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, signer, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
