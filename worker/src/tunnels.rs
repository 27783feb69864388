//! Keeping tunnels open: two at least, one to every live proxy, and more to a proxy whose sessions need the room.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use limen_identity::tls::Protocol;
use limen_identity::{Certificate, Component, Name};
use limen_schemas::wire::Answer;
use limen_schemas::wire::answer::Outcome;
use limen_tunnel::dial::TlsStream;
use limen_tunnel::stream::{self, Reader, Stream};
use limen_tunnel::{Backoff, frame};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::{Worker, session};

const MIN_TUNNELS: usize = 2;
const GREETING_DEADLINE: Duration = Duration::from_secs(5);

type Connection = h2::server::Connection<TlsStream, bytes::Bytes>;

pub(crate) struct Tunnel {
    /// The id of the proxy at the far end.
    proxy: String,
    streams: TaskTracker,
}

/// A tunnel's place in [`Worker::tunnels`], given up when dropped.
struct Listed(Arc<Worker>, Arc<Tunnel>);

pub(crate) async fn maintain(worker: Arc<Worker>) {
    let (mut feed, mut open) = (worker.member.feed().clone(), worker.tunnels.subscribe());
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    loop {
        // A tunnel is of use only to a worker that can decide.
        while feed.latest().is_none() || !wants(&worker, None) {
            let lost = tokio::select! {
                () = feed.tick() => false,
                () = worker.crowded.notified() => {
                    backoff.reset();
                    false
                }
                _ = open.changed() => wants(&worker, None),
            };
            if lost {
                // A proxy that restarts loses every worker at the same instant.
                backoff.reset();
                backoff.wait().await;
            }
        }
        match dial(&worker).await {
            Ok(Some((proxy, connection))) => {
                tracing::info!(proxy = proxy.name, "tunnel open");
                let tunnel = Arc::new(Tunnel { proxy: proxy.id.clone(), streams: TaskTracker::new() });
                worker.tunnels.send_modify(|open| open.push(tunnel.clone()));
                open.mark_unchanged();
                tokio::spawn(serve(Listed(worker.clone(), tunnel), proxy, connection));
                continue;
            }
            Ok(None) => {}
            Err(error) => tracing::warn!(error = format!("{error:#}"), "tunnel failed; reconnecting"),
        }
        backoff.wait().await;
    }
}

/// Whether a tunnel to `proxy`, or with `None` to some proxy, is missing.
fn wants(worker: &Worker, proxy: Option<&String>) -> bool {
    let open = worker.tunnels.borrow();
    let state = worker.member.feed().state();
    let candidates = proxy.map_or(state.proxies(), std::slice::from_ref);
    open.len() < MIN_TUNNELS || candidates.iter().any(|proxy| lacks_room(worker, &open, proxy))
}

/// Whether the tunnels to `proxy` have less than half of one to spare between them, and there may be another.
fn lacks_room(worker: &Worker, open: &[Arc<Tunnel>], proxy: &str) -> bool {
    let loads = open.iter().filter(|tunnel| tunnel.proxy == proxy).map(|tunnel| tunnel.streams.len());
    let each = worker.seats.per_tunnel() as usize;
    let spare: usize = loads.clone().map(|load| each.saturating_sub(load)).sum();
    spare * 2 < each && loads.count() < worker.seats.max_tunnels()
}

/// A new tunnel, unless the balancer picked a proxy that has enough.
async fn dial(worker: &Worker) -> anyhow::Result<Option<(Component, Connection)>> {
    let mut tls = worker.member.route().tls(&worker.member.tls(Protocol::Tunnel)?).await?;
    let shown =
        tls.get_ref().1.peer_certificates().and_then(<[_]>::first).context("the proxy showed no certificate")?;
    let Name::Component(proxy) = Certificate::from_der(shown)?.name else { bail!("the server is not a proxy") };
    worker.member.feed().check_component(&proxy)?;
    if !wants(worker, Some(&proxy.id)) {
        return Ok(None);
    }
    let greeting = async {
        match frame::read::<Answer>(&mut tls).await?.outcome {
            Some(Outcome::Accepted(_)) => Ok(stream::acceptor(worker.seats.per_tunnel()).handshake(tls).await?),
            Some(Outcome::Refused(reason)) => bail!("the proxy refused: {reason}"),
            None => bail!("the proxy's answer is empty"),
        }
    };
    let connection = timeout(GREETING_DEADLINE, greeting).await.map_err(|_| anyhow!("the proxy did not answer"))??;
    Ok(Some((proxy, connection)))
}

async fn serve(listed: Listed, proxy: Component, mut connection: Connection) {
    let (worker, tunnel) = (listed.0.clone(), listed.1.clone());
    let Some(mut pings) = connection.ping_pong() else { return };
    let mut silent = std::pin::pin!(stream::until_silent(&mut pings));
    let mut cut_off = std::pin::pin!(worker.member.feed().clone().cut_off(&proxy));
    let mut certificate = worker.member.certificate();
    let mut listed = Some(listed);
    let error: anyhow::Error = loop {
        tokio::select! {
            accepted = connection.accept() => match accepted {
                Some(Ok((request, mut respond))) => {
                    if let Ok(writer) = respond.send_response(http::Response::new(()), false) {
                        let reader = Reader::new(request.into_body(), tunnel.streams.token());
                        let stream = Stream { reader, writer: writer.into() };
                        worker.sessions.spawn(session::serve(worker.clone(), proxy.clone(), stream));
                    }
                    if lacks_room(&worker, &worker.tunnels.borrow(), &proxy.id) {
                        worker.crowded.notify_one();
                    }
                }
                Some(Err(error)) => break error.into(),
                None => break anyhow!("the proxy closed it"),
            },
            error = &mut silent => break error.into(),
            reason = &mut cut_off => break reason.into(),
            // The proxy knows a tunnel by the certificate that opened it. This one serves on until its successors are up.
            Ok(()) = certificate.changed(), if listed.is_some() => listed = None,
            () = replaced(&worker), if listed.is_none() => return retire(connection, silent).await,
        }
    };
    tracing::warn!(proxy = proxy.name, error = format!("{error:#}"), "tunnel failed; reconnecting");
}

async fn replaced(worker: &Worker) {
    let _ = worker.tunnels.subscribe().wait_for(|open| open.len() >= MIN_TUNNELS).await;
}

/// Takes no more sessions, and closes after the last one. Each still has its own watchdog.
async fn retire(mut connection: Connection, silent: impl Future<Output = io::Error>) {
    connection.graceful_shutdown();
    let draining = async {
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            respond.send_reset(h2::Reason::REFUSED_STREAM);
        }
    };
    tokio::select! {
        () = draining => {}
        _ = silent => {}
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.tunnels.send_modify(|open| open.retain(|other| !Arc::ptr_eq(other, &self.1)));
    }
}
