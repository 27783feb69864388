//! Where `limen forward` listens, and whom it serves there.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use limen_tunnel::daemon;
use rustix::net::sockopt::set_socket_linger;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use crate::local_user::{PeerCheck, check_uid};

/// Between failures to accept, such as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct ListenArgs {
    /// The port to listen on [default: any that is free]
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The address to listen on; one that is not loopback needs --share
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// Listen on this Unix socket, and on no port
    #[arg(long, value_name = "PATH", conflicts_with_all = ["port", "address"])]
    socket: Option<PathBuf>,
    /// Serve whoever can connect, not only your own user. All that they do is done, and audited, as you
    #[arg(long)]
    share: bool,
}

pub(super) enum Listener {
    /// With no check if it is shared.
    Tcp(TcpListener, Option<PeerCheck>),
    Unix {
        listener: UnixListener,
        path: PathBuf,
        is_shared: bool,
    },
}

pub(super) type Client = Either<TcpStream, UnixStream>;

impl ListenArgs {
    pub(super) fn listen(&self) -> anyhow::Result<Listener> {
        let Self { port, address, share, .. } = *self;
        if let Some(path) = &self.socket {
            let listener = bind(path, share).with_context(|| format!("cannot listen on `{}`", path.display()))?;
            return Ok(Listener::Unix { listener, path: path.clone(), is_shared: share });
        }
        ensure!(
            share || address.to_canonical().is_loopback(),
            "whoever can reach {address} would connect as you; if that is what you want, pass --share too"
        );
        let check = (!share).then(PeerCheck::new).transpose();
        let check = check.context("cannot keep other users out; pass --socket PATH, or --share to let them in")?;
        Ok(Listener::Tcp(daemon::listen((address, port).into(), "--port")?, check))
    }
}

impl Listener {
    pub(super) fn address(&self) -> io::Result<String> {
        match self {
            Self::Tcp(listener, _) => Ok(listener.local_addr()?.to_string()),
            Self::Unix { path, .. } => Ok(path.display().to_string()),
        }
    }

    /// Where the next connection is from, and the connection unless it is refused. Nothing of a refused one is read.
    pub(super) async fn accept(&mut self) -> (String, anyhow::Result<Client>) {
        let (peer, client, verdict) = match self {
            Self::Tcp(listener, check) => {
                let (client, peer) = daemon::accept(listener).await;
                let verdict = check.as_mut().map_or(Ok(()), |check| check.check(&client));
                (peer.to_string(), Either::Left(client), verdict)
            }
            Self::Unix { listener, path, is_shared } => {
                let client = loop {
                    match listener.accept().await {
                        Ok((client, _)) => break client,
                        Err(_) => tokio::time::sleep(PAUSE).await,
                    }
                };
                // The socket's mode keeps others out too, but only from a moment after it was bound.
                let check = || check_uid(client.peer_cred()?.uid());
                let verdict = if *is_shared { Ok(()) } else { check() };
                (path.display().to_string(), Either::Right(client), verdict)
            }
        };
        let Err(why) = verdict else { return (peer, Ok(client)) };
        let _ = reset_on_close(&client, true);
        (peer, Err(anyhow::anyhow!("refused: {why:#}; only with --share does a forward serve others")))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix { path, .. } = self {
            let _ = fs::remove_file(path);
        }
    }
}

/// A Unix socket has no reset, and only ever closes.
pub(super) fn reset_on_close(client: &Client, resets: bool) -> io::Result<()> {
    match client {
        Either::Left(tcp) => Ok(set_socket_linger(tcp, resets.then_some(Duration::ZERO))?),
        Either::Right(_) => Ok(()),
    }
}

/// Takes the place of a socket that a killed forward left behind, and of nothing else.
fn bind(path: &Path, is_shared: bool) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    let connect = || std::os::unix::net::UnixStream::connect(path);
    if is_socket && connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(if is_shared { 0o666 } else { 0o600 }))?;
    Ok(listener)
}
