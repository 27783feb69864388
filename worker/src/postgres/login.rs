//! Logging in to a server. Each kind of proof answers one kind of request, so a server cannot pick a weaker one.

use std::fmt::Display;
use std::path::PathBuf;

use aws_lc_rs::digest;
use bytes::Buf;
use jiff::Timestamp;
use limen_identity::files::{self, FileError};
use limen_outside::{Aws, Http};
use limen_postgres::{Messages, Startup, message, notice, password_for};
use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::Address;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::OnceCell;
use x509_parser::oid_registry as oid;

use super::server::{Tls, broken, reported, untrusted};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Where the worker finds proofs of its own.
pub(crate) struct Secrets {
    pgpass: Option<PathBuf>,
    aws: OnceCell<Aws>,
}

pub(super) enum Proof {
    /// Already shown in the handshake.
    Certificate,
    Password(String),
    RdsToken(String),
}

/// A connection to a server.
pub(super) struct Connection {
    pub(super) tls: Tls,
    pub(super) messages: Messages,
    /// What a client must hear first, in place of the login that it had no part in.
    pub(super) greeting: Vec<u8>,
    /// The body of the server's NegotiateProtocolVersion.
    negotiated: Vec<u8>,
}

impl Secrets {
    pub(crate) fn open(pgpass: Option<PathBuf>) -> Result<Self, FileError> {
        pgpass.as_deref().map(files::read_text).transpose()?;
        Ok(Self { pgpass, aws: OnceCell::new() })
    }

    /// Read afresh, so that a password can change under a running worker.
    pub(super) fn password(&self, address: &Address, database: &str, role: &str) -> Result<Proof, Reason> {
        let file = self.pgpass.as_ref().ok_or_else(|| cannot("it was started without `--pgpass`"))?;
        let file = files::read_text(file).map_err(|error| cannot("its `--pgpass` is unreadable").with_detail(error))?;
        let password = password_for(&file, [&address.host, &address.port.to_string(), database, role]);
        let missing = || cannot(format_args!("its `--pgpass` has no line for `{role}` and this database"));
        password.map(Proof::Password).ok_or_else(|| missing().with_detail(address))
    }

    pub(super) async fn rds_token(&self, host: &str, port: u16, role: &str, region: &str) -> Result<Proof, Reason> {
        let token = async {
            let aws = self.aws.get_or_try_init(async || Http::new(None).map(Aws::from_env)).await?;
            aws.rds_token(&format!("{host}:{port}"), role, region, Timestamp::now()).await
        };
        let failed = |error| cannot("it has no AWS credentials for RDS").with_detail(format_args!("{error:#}"));
        token.await.map(Proof::RdsToken).map_err(failed)
    }
}

pub(super) async fn log_in(
    tls: Tls,
    startup: &Startup,
    role: &str,
    database: &str,
    proof: Proof,
) -> Result<Connection, Reason> {
    let mut server = Connection { tls, messages: Messages::from_server(), greeting: vec![], negotiated: vec![] };
    match (server.exchange(&startup.rebuild(role, database)).await?, proof) {
        ((OK, _), _) => {}
        ((CLEARTEXT, _), Proof::RdsToken(token)) => drop(server.answer(&[token.as_bytes(), b"\0"].concat(), OK).await?),
        ((SASL, offered), Proof::Password(password)) => server.scram(&offered, &password).await?,
        (_, Proof::Certificate) => return Err(cannot("the server wants a password; use `cert` in its pg_hba.conf")),
        (_, Proof::Password(_)) => return Err(cannot("it proves a password only by `scram-sha-256`; see pg_hba.conf")),
        (_, Proof::RdsToken(_)) => return Err(cannot("the server wants no IAM token; grant the role `rds_iam`")),
    }
    server.greeting.extend(startup.negotiation(&server.negotiated).unwrap_or_default());
    server.greeting.extend(message(b'R', &OK.to_be_bytes()));
    if let Some(asked) = startup.user.as_ref().filter(|asked| *asked != role) {
        server.greeting.extend(notice(&format!("this connection's role is `{role}`, not `{asked}`")));
    }
    Ok(server)
}

impl Connection {
    async fn scram(&mut self, offered: &[u8], password: &str) -> Result<(), Reason> {
        let binds = offered.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        let (mechanism, binding) = match self.end_point() {
            Some(hash) if binds => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
            // Saying that we could have bound lets a server notice that its offer was removed on the way.
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        let unproved =
            |error: std::io::Error| untrusted("it did not prove that it knows the password").with_detail(error);
        let mut scram = ScramSha256::new(password.as_bytes(), binding);
        let length = (scram.message().len() as u32).to_be_bytes();
        let first = [mechanism.as_bytes(), b"\0", &length, scram.message()].concat();
        let challenge = self.answer(&first, SASL_CONTINUE).await?;
        let stretching = tokio::task::spawn_blocking(move || scram.update(&challenge).map(|()| scram));
        let mut scram = stretching.await.unwrap_or_else(|panic| Err(panic.into())).map_err(unproved)?;
        let signature = self.answer(scram.message(), SASL_FINAL).await?;
        scram.finish(&signature).map_err(unproved)?;
        expect(OK, self.exchange(&[]).await?).map(drop)
    }

    /// The hash of the server's certificate as RFC 5929 has it, for the signatures where that is plain.
    fn end_point(&self) -> Option<Vec<u8>> {
        let der = self.tls.get_ref().1.peer_certificates()?.first()?;
        let signed = x509_parser::parse_x509_certificate(der).ok()?.1.signature_algorithm.algorithm;
        let hashes = [
            ([oid::OID_PKCS1_SHA256WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA256], &digest::SHA256),
            ([oid::OID_PKCS1_SHA384WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA384], &digest::SHA384),
            ([oid::OID_PKCS1_SHA512WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA512], &digest::SHA512),
        ];
        let (_, hash) = hashes.into_iter().find(|(signatures, _)| signatures.contains(&signed))?;
        Some(digest::digest(hash, der).as_ref().to_vec())
    }

    async fn answer(&mut self, body: &[u8], next: u32) -> Result<Vec<u8>, Reason> {
        expect(next, self.exchange(&message(b'p', body)).await?)
    }

    /// Sends `bytes`, and returns the code and the data of the next request for authentication.
    async fn exchange(&mut self, bytes: &[u8]) -> Result<(u32, Vec<u8>), Reason> {
        // A server that has hung up said why first, and reading finds that.
        let _ = self.tls.write_all(bytes).await.and(self.tls.flush().await);
        loop {
            let head = self.messages.head()?.map(|head| (head.tag, head.body.to_vec()));
            drop(self.messages.take());
            match head {
                Some((b'R', body)) if let Ok(code) = (&body[..]).try_get_u32() => return Ok((code, body[4..].into())),
                Some((b'E', body)) => return Err(reported(&body)),
                Some((b'v', body)) => self.negotiated = body,
                Some((b'N', _)) => {}
                Some(_) => return Err(out_of_turn()),
                None if self.tls.read_buf(self.messages.space()).await.map_err(broken)? > 0 => {}
                None => return Err(broken(std::io::ErrorKind::UnexpectedEof.into())),
            }
        }
    }
}

fn expect(wanted: u32, (code, data): (u32, Vec<u8>)) -> Result<Vec<u8>, Reason> {
    if code == wanted { Ok(data) } else { Err(out_of_turn()) }
}

fn out_of_turn() -> Reason {
    Reason::new(Cause::ProtocolError, "the server sent a message that has no place in a login")
}

fn cannot(why: impl Display) -> Reason {
    Reason::new(Cause::TargetRefused, format!("the worker cannot log in: {why}"))
}
