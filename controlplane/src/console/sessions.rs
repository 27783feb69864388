//! The lists of sessions.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::paging::{Filter, History};
use super::{Reply, Visit};
use crate::Result;
use crate::store::sql;

const SESSIONS: History =
    History { table: "sessions", time: "started_ms", order: ["started_ms", "id"], id: |id| Some(id.into()) };

type Row = (String, String, String, Option<String>, String, i64, Option<i64>, Option<String>, Option<String>);

pub(super) async fn mine(visit: Visit) -> Result<Reply> {
    list(&visit, Some(visit.call.by()), true).await
}

pub(super) async fn all(visit: Visit) -> Result<Reply> {
    list(&visit, visit.query("user").map(str::to_ascii_lowercase), false).await
}

async fn list(visit: &Visit, user: Option<String>, mine: bool) -> Result<Reply> {
    let state = |wanted, condition| (visit.query("state") == Some(wanted)).then_some((condition, None));
    let filters = [
        user.map(|user| ("user_name = ?", Some(user))),
        visit.query("resource").map(|resource| ("resource = ?", Some(resource.to_owned()))),
        state("live", "ended_ms IS NULL"),
        state("ended", "ended_ms IS NOT NULL"),
    ];
    let (filters, mut db): (Vec<Filter>, _) =
        (filters.into_iter().flatten().collect(), visit.call.cluster.read().await?);
    let (ids, links) = SESSIONS.page(&mut db, visit, &filters).await?;
    let select = "SELECT s.id, s.user_name, s.resource, s.principal, COALESCE(c.name, s.worker), s.started_ms,
             s.ended_ms, s.end_cause, s.kill_reason
         FROM sessions s LEFT JOIN components c ON c.id = s.worker WHERE s.id IN ";
    let rows: Vec<Row> = match ids.is_empty() {
        true => Vec::new(),
        false => db.all(sql!(select).list(ids).then(" ORDER BY s.started_ms DESC, s.id DESC")).await?,
    };
    let now = Timestamp::now().as_millisecond();
    let describe = |(id, user, resource, principal, worker, started, ended, cause, kill_reason): Row| {
        json!({
            "kind": visit.call.live.policy().resource(&resource).map(|it| it.kind().to_string()),
            "id": id, "user": user, "resource": resource, "principal": principal, "worker": worker,
            "started": started, "lasted": ended.unwrap_or(now) - started, "live": ended.is_none(),
            "cause": cause.map(|cause| cause.replace('_', " ")), "kill_reason": kill_reason,
        })
    };
    let sessions: Vec<Value> = rows.into_iter().map(describe).collect();
    Ok(Reply::page("sessions.html", json!({ "sessions": sessions, "links": links, "mine": mine })))
}
