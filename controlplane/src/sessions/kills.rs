//! Having every component end a session.

use jiff::Timestamp;
use limen_schemas::wire::{self, Cause};

use super::Session;
use crate::audit::Event;
use crate::cluster::Change;
use crate::ledger::{Kill, Ledger};
use crate::store::{BATCH, sql};
use crate::{Result, people};

/// Kills travel in the state, which has a limit. Void logins with more sessions than this wait for the first to end.
const MAX_KILLS: u64 = 5000;

/// Kills a session on a responder's word. Says whether that is news.
pub(crate) async fn kill(mut change: Change<'_>, kill: &wire::Kill, by: &str) -> Result<bool> {
    let reason = people::reason(&kill.reason)?;
    let session = Session::by_prefix(&mut change.db, &change.cluster.sealer, &kill.session, None).await?;
    if session.ended_ms.is_some() || change.ledger.kills.get(&session.id).is_some() {
        return Ok(false);
    }
    put_kills(&mut change, std::slice::from_ref(&session.id), None, reason).await?;
    change.audit(session.attribute(Event::new("session.kill")).with("by", by).with("reason", reason));
    change.commit().await.map(|()| true)
}

/// Without a `cause`, it is a responder who kills them.
pub(crate) async fn put_kills(
    change: &mut Change<'_>,
    ids: &[String],
    cause: Option<Cause>,
    reason: &str,
) -> Result<()> {
    let (cause, killed_ms) = (cause.map(|cause| cause as i64), change.now.as_millisecond());
    for batch in ids.chunks(BATCH) {
        for id in batch {
            change.ledger.kills.put(Kill { session: id.clone(), cause, reason: reason.to_owned(), killed_ms });
        }
        change.db.prolong();
        change.db.run(sql!("UPDATE sessions SET kill_reason = $1 WHERE id IN ", reason).list(batch)).await?;
        change.restate();
    }
    Ok(())
}

pub(crate) fn room_for_kills(ledger: &Ledger) -> u64 {
    MAX_KILLS.saturating_sub(ledger.kills.len() as u64)
}

/// The kills that components may not have obeyed yet.
pub(crate) fn kills(ledger: &Ledger) -> Vec<wire::Kill> {
    let on_the_wire = |Kill { session, cause, reason, .. }: &Kill| wire::Kill {
        session: session.clone(),
        reason: reason.clone(),
        cause: cause.and_then(|cause| cause.try_into().ok()),
    };
    ledger.kills.iter().map(on_the_wire).collect()
}

/// A kill goes when the worker reports the session's end. Failing that it goes once every component has either heard
/// of it or given up all of its sessions, and never because a row says that the session has ended.
pub(crate) fn forget_old_kills(ledger: &mut Ledger, horizon: Timestamp) {
    ledger.kills.remove_where(|kill| kill.killed_ms < horizon.as_millisecond());
}
