//! The lists of sessions.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::paging::{Filter, History};
use super::{Reply, Visit};
use crate::Result;
use crate::sessions::{self, Session};

const SESSIONS: History =
    History { table: "sessions", time: "started_ms", order: ["started_ms", "id"], id: |id| Some(id.into()) };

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
    let mut rows = sessions::by_ids(&mut db, &visit.call.cluster.sealer, ids).await?;
    // An edit can put any session under this person's name.
    rows.retain(|(session, _)| !mine || session.user == visit.call.by());
    let now = Timestamp::now().as_millisecond();
    let describe = |(it, worker): (Session, String)| {
        let started = it.started.as_millisecond();
        json!({
            "kind": visit.call.live.policy().resource(&it.resource).map(|it| it.kind().to_string()),
            "id": it.id, "user": it.user, "resource": it.resource, "host": it.host, "principal": it.principal,
            "worker": worker, "started": started, "lasted": it.ended_ms.unwrap_or(now).saturating_sub(started),
            "live": it.ended_ms.is_none(), "cause": it.end_cause.as_ref().map(|cause| cause.replace('_', " ")),
            "reason": it.end_reason, "kill_reason": it.kill_reason, "omitted": it.omitted.words(),
            "altered": it.is_altered(),
        })
    };
    let sessions: Vec<Value> = rows.into_iter().map(describe).collect();
    Ok(Reply::page("sessions.html", json!({ "sessions": sessions, "links": links, "mine": mine })))
}
