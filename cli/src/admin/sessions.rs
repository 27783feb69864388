//! `limen admin sessions`, and the ways to end them: `kill` and `lock`.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use limen_schemas::wire::{Kill, ListSessionsRequest, Lock, LocksRequest, SessionInfo, UnlockRequest};
use serde_json::json;

use crate::cluster::Cluster;
use crate::output::{self, Listing};

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// Only those still running
    #[arg(long)]
    active: bool,
    /// Only this user's
    #[arg(long)]
    user: Option<String>,
    /// How many at most
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    listing: Listing,
}

pub(super) fn list(cluster: &Cluster, ListArgs { active, user, limit, listing }: ListArgs) -> anyhow::Result<()> {
    let sessions =
        cluster.list(cluster.admin().list_sessions(ListSessionsRequest { active_only: active, user, limit }))?;
    if sessions.len() >= limit as usize {
        eprintln!("These are the newest {limit}; raise --limit for more.");
    }
    let to_json = |it: &SessionInfo| {
        json!({
            "id": it.id, "user": it.user, "resource": it.resource, "as": it.principal, "active": it.ended_ms.is_none(),
            "worker": it.worker, "started": output::time(it.started_ms), "ended": it.ended_ms.map(output::time),
            "cause": it.end_cause,
        })
    };
    let to_row = |it: &SessionInfo| {
        let SessionInfo { id, user, resource, principal, worker, started_ms, end_cause, .. } = it.clone();
        [
            id,
            user,
            resource,
            principal.unwrap_or_default(),
            worker,
            output::time(started_ms),
            end_cause.unwrap_or("active".into()),
        ]
    };
    let headings = ["ID", "USER", "RESOURCE", "AS", "WORKER", "STARTED", "STATUS"];
    listing.print(&sessions, to_json, headings, to_row, "No sessions.")
}

pub(super) fn kill(cluster: &Cluster, session: String, reason: String) -> anyhow::Result<()> {
    if cluster.call(cluster.admin().kill_session(Kill { session: session.clone(), reason, cause: None }))?.killed {
        output::line(format_args!("Killed the session {session}."))
    } else {
        output::line(format_args!("The session {session} had already ended."))
    }
}

pub(super) fn lock(cluster: &Cluster, user: String, duration: Option<Duration>, reason: String) -> anyhow::Result<()> {
    let until =
        duration.map(|duration| Timestamp::now().checked_add(duration)).transpose().context("--for is too long")?;
    let until_ms = until.map(Timestamp::as_millisecond);
    let is_own = crate::login::current()?.certificate.name.to_string().eq_ignore_ascii_case(&user);
    cluster.call(cluster.admin().lock_user(Lock { user: user.clone(), reason, until_ms }))?;
    if is_own {
        eprintln!(
            "warning: that is you. Another responder can lift the lock, or `limen-control-plane unlock {user}` on a \
             control plane's host"
        );
    }
    output::line(format_args!("Locked {user} until {}.", until_ms.map_or("unlocked".into(), output::time)))
}

pub(super) fn unlock(cluster: &Cluster, user: String) -> anyhow::Result<()> {
    cluster.call(cluster.admin().unlock_user(UnlockRequest { user: user.clone() }))?;
    output::line(format_args!("Unlocked {user}."))
}

pub(super) fn locks(cluster: &Cluster, listing: Listing) -> anyhow::Result<()> {
    let locks = cluster.call(cluster.admin().locks(LocksRequest {}))?.locks;
    let to_json = |it: &Lock| json!({ "user": it.user, "until": it.until_ms.map(output::time), "reason": it.reason });
    let to_row = |it: &Lock| [it.user.clone(), it.until_ms.map(output::time).unwrap_or_default(), it.reason.clone()];
    listing.print(&locks, to_json, ["USER", "UNTIL", "REASON"], to_row, "Nobody is locked.")
}
