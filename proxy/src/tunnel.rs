//! A worker's tunnel: admitted, held open, and dropped when the worker is revoked.

use std::net::SocketAddr;

use anyhow::{Context, anyhow, bail};
use jiff::Timestamp;
use limen_identity::{Component, Presented, Role, Verified};
use limen_schemas::wire::answer::Outcome;
use limen_schemas::wire::{Cause, Reason};
use limen_tunnel::{frame, stream};

use crate::Proxy;
use crate::port::TlsStream;
use crate::registry::Tunnel;

pub(crate) async fn serve(proxy: &Proxy, mut tls: TlsStream, peer: SocketAddr) {
    match admit(proxy, &tls) {
        Ok(worker) => {
            let name = worker.name.clone();
            let Err(error) = hold(proxy, tls, worker).await;
            tracing::info!(%peer, worker = name, reason = format!("{error:#}"), "tunnel closed");
        }
        Err(reason) => {
            tracing::warn!(%peer, reason = reason.message, "rejected tunnel");
            let _ = frame::answer(&mut tls, Outcome::Refused(reason)).await;
        }
    }
}

fn admit(proxy: &Proxy, tls: &TlsStream) -> Result<Verified<Component>, Reason> {
    let refuse = |why: String| Reason::new(Cause::BadCredential, why);
    let state = proxy.member.feed().state();
    let worker = state.trust().component(&Presented::of(tls.get_ref().1), Timestamp::now());
    let worker = worker.map_err(|error| refuse(error.to_string()))?;
    if worker.role != Role::Worker {
        return Err(refuse(format!("{} is not a worker", *worker)));
    }
    proxy.member.feed().check_component(&worker)?;
    Ok(worker)
}

async fn hold(
    proxy: &Proxy,
    mut tls: TlsStream,
    worker: Verified<Component>,
) -> anyhow::Result<std::convert::Infallible> {
    frame::answer(&mut tls, Outcome::Accepted(String::new())).await?;
    let (opener, mut connection) = stream::opener().handshake(tls).await?;
    let mut pings = connection.ping_pong().context("the connection takes no pings")?;
    let registered = async {
        // A worker that already has a tunnel here hangs up at this point.
        stream::ping(&mut pings).await?;
        let _place = proxy.registry.add(Tunnel::new(worker.clone(), opener)).map_err(|why| {
            tracing::warn!(worker = worker.name, reason = why, "rejected tunnel");
            anyhow!(why)
        })?;
        tracing::info!(worker = worker.name, grant = worker.grant, "tunnel open");
        Err(stream::until_silent(&mut pings).await.into())
    };
    tokio::select! {
        closed = connection => closed.map_err(Into::into).and_then(|()| bail!("the worker closed it")),
        silent = registered => silent,
        reason = proxy.member.feed().clone().cut_off(&worker) => {
            tracing::warn!(worker = worker.name, reason = reason.message, "rejected tunnel");
            Err(reason.into())
        }
    }
}
