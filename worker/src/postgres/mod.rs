//! PostgreSQL sessions. The worker logs in for the user, and then passes messages on as they are, auditing each query
//! before the server gets it.

mod login;
mod relay;
mod server;

use std::sync::OnceLock;
use std::time::Duration;

use limen_identity::TlsKey;
use limen_postgres::{First, Startup, check_login};
use limen_schemas::wire::postgres_query::Action;
use limen_schemas::wire::start_request::Protocol;
use limen_schemas::wire::{Cause, PostgresLogin, PostgresQuery, Reason};
use limen_snapshot::{PostgresAuth, Target};
use limen_tunnel::stream::Stream;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::login::Proof;
pub(crate) use self::login::Secrets;
use self::relay::Relay;
use self::server::{Backend, Server};
use crate::session::{Session, Start, malformed, unsupported};
use crate::user_tls::{self, UserTls};

/// For the server to show its certificate and take the login.
const LOGIN_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) async fn serve(session: &Session, user: Stream, target: TcpStream) -> Reason {
    let mut user = match user_tls::accept(session, user).await {
        Ok(user) => user,
        Err(reason) => return reason,
    };
    let backend = OnceLock::new();
    let ended = tokio::select! {
        biased;
        reason = session.revoked() => Err(reason),
        ended = carry(session, &mut user, target, &backend) => ended,
    };
    let (running, reason) = match ended {
        Ok(()) => (None, Reason::new(Cause::Closed, "the connection was closed")),
        Err(reason) => (backend.get(), reason),
    };
    if reason.cause() == Cause::Closed {
        user.tls.get_mut().1.send_close_notify();
    }
    // A server notices a closed connection only when it next uses it, so a query would run on with nobody watching.
    let abandon = async {
        if let Some(backend) = running {
            backend.cancel(session).await;
        }
    };
    tokio::join!(user.close(reason), abandon).0
}

/// Succeeds if the server hung up by itself, which leaves nothing running.
async fn carry(
    session: &Session,
    user: &mut UserTls,
    tcp: TcpStream,
    backend: &OnceLock<Backend>,
) -> Result<(), Reason> {
    let (Target::Postgres { address, databases, ca, server_name, auth }, Some(role)) =
        (&session.resource().target, session.principal())
    else {
        return Err(unsupported(session.resource()));
    };
    let startup = read_startup(&mut user.tls).await?;
    let database = startup.database.as_deref().unwrap_or(role);
    check_login(role, database, databases.as_ref())?;

    let key = TlsKey::generate().map_err(malformed)?;
    let login = PostgresLogin { database: database.to_owned(), public_key: key.public().into() };
    let Start { journal, credential } = session.start(&user.user, Protocol::Postgres(login)).await?;
    journal.queries(startup.settings.iter().map(setting).collect())?;

    let (name, secrets) = (server_name.as_ref().unwrap_or(&address.host), &session.worker().postgres);
    let server = Server::new(name, ca.as_deref(), &credential.server_cas)?;
    let (proof, certified) = match auth {
        PostgresAuth::Certificate => (Proof::Certificate, Some((&credential.certificate[..], &key))),
        PostgresAuth::Password => (secrets.password(address, database, role)?, None),
        PostgresAuth::RdsIam { region } => (secrets.rds_token(name, address.port, role, region).await?, None),
    };
    let login = async { login::log_in(server.connect(tcp, certified).await?, &startup, role, database, proof).await };
    let late = |_| server::unreachable(format_args!("it did not finish a login in {} s", LOGIN_DEADLINE.as_secs()));
    let logged_in = timeout(LOGIN_DEADLINE, login).await.map_err(late)??;
    Relay { session, journal, server: &server, backend }.run(&mut user.tls, logged_in).await
}

/// The CLI answers every other kind of first packet itself.
async fn read_startup(user: &mut (impl AsyncRead + Unpin)) -> Result<Startup, Reason> {
    let length = user.read_u32().await.map_err(|error| user_tls::failure(&error))?;
    let mut packet = vec![0; First::remaining(length)?];
    user.read_exact(&mut packet).await.map_err(|error| user_tls::failure(&error))?;
    match First::parse(&packet)? {
        First::Startup(startup) => Ok(startup),
        _ => Err(Reason::new(Cause::ProtocolError, "the session does not open with a startup packet")),
    }
}

fn setting((name, value): &(String, String)) -> PostgresQuery {
    PostgresQuery { action: Action::Set.into(), name: name.clone(), text: value.clone(), ..PostgresQuery::default() }
}
