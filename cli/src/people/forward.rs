//! `limen forward`: a port on loopback, where each connection becomes a session.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use limen_identity::Login;
use limen_schemas::wire::{Cause, Open, Reachable, Reason};
use limen_snapshot::Kind;
use limen_tunnel::daemon;
use limen_tunnel::dial::Route;
use limen_tunnel::pump::{self, Broken};
use rustix::net::sockopt::set_socket_linger;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connection::{self, Opener, Secure};
use super::postgres;
use crate::cluster::Cluster;
use crate::{login, output};

const MAX_CONNECTIONS: usize = 1024;

/// Connections that come this close together share one reading of the login.
const BURST: Duration = Duration::from_millis(20);

/// For the proxy's last frame, once a session has failed or finished.
const LAST_WORDS: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A TCP resource, a PostgreSQL one with its role, or a Kubernetes one for `limen kubeconfig --port`
    #[arg(value_name = "[AS@]RESOURCE")]
    target: String,
    /// The port to listen on, on 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    port: u16,
}

/// Where connections go.
pub(super) struct Forward {
    cluster: String,
    kind: Kind,
    resource: String,
    pub(super) principal: Option<String>,
    pub(super) databases: Vec<String>,
    pub(super) postgres: postgres::Sessions,
    recent: Mutex<Option<(Instant, Arc<Opener>)>>,
}

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let forward = Arc::new(Forward::find(&args.target, None)?);
    daemon::raise_file_limit();
    // A busy forward is bound by its system calls, and a second thread would only add wakeups.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (stop, listener) =
            (daemon::on_signal()?, daemon::listen((Ipv4Addr::LOCALHOST, args.port).into(), "--port")?);
        writeln!(io::stdout(), "Forwarding {} to {}", listener.local_addr()?, output::safe(&args.target))?;
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Some((client, peer)) = stop.run_until_cancelled(daemon::accept(&listener)).await {
            let (forward, place) = (forward.clone(), room.clone().try_acquire_owned());
            tokio::spawn(async move {
                let full = || format!("the forward has {MAX_CONNECTIONS} connections, which is its limit");
                let room = place.as_ref().map(drop).map_err(|_| Reason::new(Cause::Busy, full()));
                if let Err(error) = forward.serve(client, room).await {
                    output::error(&error.context(format!("connection from {peer}")));
                }
            });
        }
        Ok(())
    })
}

impl Forward {
    /// Asks the cluster first, so that a mistake shows now rather than in some other program's error. With `only`, a
    /// resource of another kind is refused, naming the command for it.
    pub(super) fn find(target: &str, only: Option<Kind>) -> anyhow::Result<Self> {
        let (principal, resource) = target.rsplit_once('@').map_or((None, target), |(role, name)| (Some(role), name));
        let Some(Reachable { kind, principals, databases, .. }) = Cluster::connect()?.reachable(resource)? else {
            bail!("policy does not let you reach `{resource}`; `limen ls` lists what it does")
        };
        let kind = match (kind.as_str(), principal) {
            ("ssh", _) => bail!("`{resource}` is of kind `ssh`; use `limen ssh LOGIN@{resource}`"),
            _ if only.is_some_and(|only| only.to_string() != kind) => {
                let command = if kind == "tcp" { "forward" } else { "kubeconfig" };
                bail!("`{resource}` is of kind `{kind}`; use `limen {command} {resource}`")
            }
            ("tcp" | "kubernetes", Some(_)) => {
                bail!("`{resource}` is of kind `{kind}`, which has no roles; name it alone")
            }
            ("tcp", None) => Kind::Tcp,
            ("kubernetes", None) => Kind::Kubernetes,
            ("postgres", role) => {
                let allowed = principals.iter().any(|allowed| Some(allowed.as_str()) == role);
                ensure!(allowed, "write ROLE@{resource}, with a role that policy gives you: {}", principals.join(", "));
                Kind::Postgres
            }
            _ => bail!("`{resource}` is of kind `{kind}`, which cannot be forwarded"),
        };
        let (cluster, principal) = (login::current()?.certificate.cluster, principal.map(str::to_owned));
        let (postgres, recent) = Default::default();
        Ok(Self { cluster, kind, resource: resource.to_owned(), principal, databases, postgres, recent })
    }

    pub(super) async fn open(&self) -> anyhow::Result<Secure> {
        self.opener()?.open().await
    }

    fn opener(&self) -> anyhow::Result<Arc<Opener>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, opener)) = recent.as_ref().filter(|(made, _)| made.elapsed() < BURST) {
            return Ok(opener.clone());
        }
        let (kind, resource, principal) = (self.kind.to_string(), self.resource.clone(), self.principal.clone());
        let opener = Opener::new(&self.login()?, Open { kind, resource, principal, ..Open::default() })?;
        Ok(recent.insert((Instant::now(), Arc::new(opener))).1.clone())
    }

    /// Read afresh for each burst of connections, so that a forward outlives the login that it began with.
    fn login(&self) -> anyhow::Result<Login> {
        login::load(&login::home()?, Some(&self.cluster))
    }

    async fn serve(&self, mut client: TcpStream, room: Result<(), Reason>) -> anyhow::Result<()> {
        if self.kind == Kind::Kubernetes {
            room?;
            return pass_on(client, login::route(&self.login()?)?).await;
        }
        let open = async {
            room?;
            self.open().await
        };
        if self.kind == Kind::Postgres {
            return self.postgres.serve(client, open).await;
        }
        // Any end but a clean one, even this program's death, is a reset: the client must not take a part for the whole.
        client.set_zero_linger()?;
        carry(open.await?, &mut client).await?;
        Ok(set_socket_linger(&client, None)?)
    }
}

/// kubectl brings its own TLS and its own token, so this lends whoever connects nothing of the login.
async fn pass_on(mut kubectl: TcpStream, route: Route) -> anyhow::Result<()> {
    let ((mut from_proxy, mut to_proxy), (mut from_kubectl, mut to_kubectl)) =
        (tokio::io::split(route.socket().await?), kubectl.split());
    // That TLS tells each end whether the other finished or was cut off.
    tokio::select! {
        _ = tokio::io::copy(&mut from_proxy, &mut to_kubectl) => Ok(()),
        _ = tokio::io::copy(&mut from_kubectl, &mut to_proxy) => Ok(()),
    }
}

async fn carry(mut session: Secure, client: &mut TcpStream) -> anyhow::Result<()> {
    let failure = match pump::both_ways(&mut session, client, |_, _| ()).await {
        Ok(()) => None,
        Err(Broken::Session(error)) => Some(error),
        // The client's own doing. Dropping the session resets the target's connection too.
        Err(Broken::Socket(_)) => return Ok(()),
    };
    // The last frame knows more than a failed write does. And hanging up before it could lose what is still unsent.
    let last = timeout(LAST_WORDS, tokio::io::copy(session.get_mut().0, &mut tokio::io::sink())).await;
    last.ok().and_then(Result::err).or(failure).map_or(Ok(()), |error| Err(connection::explain(error)))
}
