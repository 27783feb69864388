//! OpenSSH's ProxyCommand: a session through the proxy, on standard input and output.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use limen_identity::Home;
use limen_schemas::wire::Open;
use limen_snapshot::Kind;
use limen_tunnel::Intake;
use limen_tunnel::stream::FRAME_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::connection::{self, Connection};
use super::entropy;
use crate::{login, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long)]
    home: PathBuf,
    login: String,
    /// [HOST.]RESOURCE.CLUSTER.limen
    host: String,
}

pub(super) fn run(args: &Args) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(carry(args))) else {
        return ExitCode::SUCCESS;
    };
    // ssh may have the terminal in raw mode, with the cursor after a prompt.
    let (before, after) = if io::stderr().is_terminal() { ("\r\x1b[K", "\r") } else { ("", "") };
    eprintln!("{before}limen: {}{after}", output::safe(&format!("{error:#}")));
    ExitCode::FAILURE
}

async fn carry(args: &Args) -> anyhow::Result<()> {
    let (mut from_proxy, mut to_proxy) = tokio::io::split(open(args).await?);
    // tokio's own stdin and stdout go through a thread pool.
    let from_ssh = Receiver::from_owned_fd_unchecked(unblocked(io::stdin())?)?;
    let mut to_ssh = Sender::from_owned_fd_unchecked(unblocked(io::stdout())?)?;
    tokio::select! {
        ended = download(&mut from_proxy, &mut to_ssh) => ended,
        never = upload(from_ssh, &mut to_proxy) => match never {},
    }
}

async fn open(args: &Args) -> anyhow::Result<Connection> {
    let name = args.host.strip_suffix(".limen").and_then(|name| name.rsplit_once('.'));
    let (name, cluster) = name.with_context(|| format!("`{}` is not RESOURCE.CLUSTER.limen", args.host))?;
    let (host, resource) = name.rsplit_once('.').map_or((None, name), |(host, fleet)| (Some(host.to_owned()), fleet));
    let (kind, principal) = (Kind::Ssh.to_string(), Some(args.login.clone()));
    let login = login::load(&Home::new(&args.home), Some(cluster))?;
    let host_cas = login.ssh_host_cas()?;
    let open = Open { kind, resource: resource.to_owned(), host, principal, host_cas, ..Open::default() };
    connection::open_on(entropy::provider(), &login, &open).await
}

async fn download(proxy: &mut (impl AsyncRead + Unpin), ssh: &mut Sender) -> anyhow::Result<()> {
    let mut intake = Intake::default();
    loop {
        let batch = intake.next(proxy).await.map_err(connection::explain)?;
        if batch.is_empty() || ssh.write_all(&batch).await.is_err() {
            return Ok(());
        }
    }
}

/// Never returns: the proxy has the last word, even when it has stopped reading.
async fn upload(mut ssh: Receiver, proxy: &mut (impl AsyncWrite + Unpin)) -> Infallible {
    let mut data = vec![0; FRAME_BYTES];
    while let Ok(length @ 1..) = ssh.read(&mut data).await {
        // Without the flush, what met a full socket would wait in TLS until ssh had more to say.
        if proxy.write_all(&data[..length]).await.is_err() || proxy.flush().await.is_err() {
            break;
        }
    }
    let _ = proxy.shutdown().await;
    std::future::pending().await
}

fn unblocked(stream: impl AsFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&stream, true)?;
    // Fewer, larger handovers to and from ssh. Some versions use a socket, which has no such setting.
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(&stream, 4 * FRAME_BYTES);
    stream.as_fd().try_clone_to_owned()
}
