//! OpenSSH's ProxyCommand: a session through the proxy, on standard input and output.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use limen_identity::Home;
use limen_identity::tls::Protocol;
use limen_schemas::wire::answer::Outcome;
use limen_schemas::wire::{Answer, Cause, Open};
use limen_tunnel::dial::TlsStream;
use limen_tunnel::frame;
use limen_tunnel::stream::FRAME_BYTES;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::timeout;

use crate::{login, output};

/// Longer than the proxy takes to try its workers.
const ANSWER_DEADLINE: Duration = Duration::from_secs(20);

/// The proxy sends a frame every 15 s, however quiet the session.
const SILENCE: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long)]
    home: PathBuf,
    login: String,
    /// RESOURCE.CLUSTER.limen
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

async fn open(args: &Args) -> anyhow::Result<TlsStream> {
    let Some((resource, cluster)) = args.host.strip_suffix(".limen").and_then(|name| name.rsplit_once('.')) else {
        bail!("`{}` is not RESOURCE.CLUSTER.limen", args.host)
    };
    let (route, tls) = login::dialler(&login::load(&Home::new(&args.home), Some(cluster))?, Protocol::Session)?;
    let mut proxy = route.tls(&tls).await?;
    let asking = async {
        let open = Open { resource: resource.to_owned(), principal: Some(args.login.clone()), ..Open::default() };
        frame::write(&mut proxy, &open).await?;
        frame::read::<Answer>(&mut proxy).await
    };
    let answer = timeout(ANSWER_DEADLINE, asking).await.map_err(|_| anyhow!("the proxy did not answer"))?;
    match answer.context("the proxy hung up")?.outcome.context("the proxy's answer is empty")? {
        Outcome::Accepted(_) => Ok(proxy),
        Outcome::Refused(reason) => bail!("session refused: {reason}"),
    }
}

async fn download(proxy: &mut (impl AsyncRead + Unpin), ssh: &mut Sender) -> anyhow::Result<()> {
    let mut data = Vec::new();
    loop {
        match timeout(SILENCE, frame::read_data(proxy, &mut data)).await {
            Ok(Ok(None)) if ssh.write_all(&data).await.is_ok() => {}
            Ok(Ok(Some(reason))) if reason.cause() != Cause::Closed => bail!("session ended: {reason}"),
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(_)) | Err(_) => bail!("session ended: the connection to the proxy was lost"),
        }
    }
}

/// Never returns: the proxy has the last word, even when it has stopped reading.
async fn upload(ssh: Receiver, proxy: &mut (impl AsyncWrite + Unpin)) -> Infallible {
    let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(FRAME_BYTES, ssh), proxy).await;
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
