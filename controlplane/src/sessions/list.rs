//! Lists of sessions. Each row's MACs are checked, so that an edited one is never shown as true.

use std::collections::{BTreeSet, HashMap};

use limen_schemas::wire::{ListSessionsRequest, SessionInfo};

use super::session::SELECT;
use super::{PAGE, Session};
use crate::Result;
use crate::api::{Call, Replies};
use crate::cluster::Sealer;
use crate::components::Record;
use crate::store::{Db, Statement, Value, sql};

const NEWEST_FIRST: &str = " ORDER BY started_ms DESC, id DESC";

/// A session, with the name of its worker.
pub(crate) type Listed = (Session, String);

/// Newest first. A `limit` of zero means all.
pub(crate) async fn list(call: Call, request: ListSessionsRequest, replies: Replies<SessionInfo>) -> Result<()> {
    let mut left = if request.limit == 0 { u64::MAX } else { request.limit.into() };
    let mut before = (i64::MAX, String::new());
    while left > 0 {
        let select = sql!(SELECT, before.0, &before.1)
            .then("(started_ms, id) < ($1, $2)")
            .then(if request.active_only { " AND ended_ms IS NULL" } else { "" })
            .when(" AND user_name = ?", request.user.as_deref().map(str::to_ascii_lowercase))
            .then(NEWEST_FIRST)
            .when(" LIMIT ?", Some(left.min(PAGE)));
        let page = select_named(&mut call.cluster.read().await?, &call.cluster.sealer, select).await?;
        left = if (page.len() as u64) < PAGE { 0 } else { left - PAGE };
        for (session, worker) in page {
            before = (session.started.as_millisecond(), session.id.clone());
            replies.send(describe(session, worker)).await?;
        }
    }
    Ok(())
}

/// Newest first.
pub(crate) async fn by_ids(db: &mut Db, sealer: &Sealer, ids: Vec<Value>) -> Result<Vec<Listed>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    select_named(db, sealer, sql!(SELECT).then("id IN ").list(ids).then(NEWEST_FIRST)).await
}

async fn select_named(db: &mut Db, sealer: &Sealer, select: Statement) -> Result<Vec<Listed>> {
    let sessions = Session::select(db, sealer, select).await?;
    if sessions.is_empty() {
        return Ok(Vec::new());
    }
    let workers = Record::by_ids(db, sessions.iter().map(|session| &*session.worker).collect::<BTreeSet<_>>()).await?;
    let names: HashMap<_, _> = workers.iter().map(|record| (&record.component.id, &record.component.name)).collect();
    let named = |session: Session| {
        let worker = names.get(&session.worker).copied().unwrap_or(&session.worker).clone();
        (session, worker)
    };
    Ok(sessions.into_iter().map(named).collect())
}

fn describe(session: Session, worker: String) -> SessionInfo {
    SessionInfo {
        altered: session.is_altered(),
        id: session.id,
        user: session.user,
        resource: session.resource,
        host: session.host,
        principal: session.principal,
        worker,
        started_ms: session.started.as_millisecond(),
        ended_ms: session.ended_ms,
        end_cause: session.end_cause,
        end_reason: session.end_reason,
        omitted: session.omitted.words(),
    }
}
