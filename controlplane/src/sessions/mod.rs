//! Sessions, from their start to their one end.

mod archive;
mod credential;
mod digest;
pub(crate) mod hosts;
mod recordings;
pub(crate) mod revive;
mod ship;
mod start;

use jiff::Timestamp;
use limen_schemas::wire::{Cause, Kill, ListSessionsRequest, Reason, SessionInfo};
use limen_tunnel::is_session_id;
use tonic::Status;

use self::digest::Recorded;
pub(crate) use self::recordings::Recordings;
pub(crate) use self::ship::{Shipment, ship};
pub(crate) use self::start::Start;
use crate::api::{Call, Sink};
use crate::audit::Event;
use crate::cluster::{Change, Sealer};
use crate::store::{BATCH, Db, Statement, sql, storable};
use crate::{Result, people, quoted};

const MIN_PREFIX: usize = 8;
const PAGE: u64 = 512;

const SELECT: &str =
    "SELECT id, user_name, resource, principal, worker, started_ms, segments, recorded_bytes, tag FROM sessions WHERE ";
type Row = (String, String, String, Option<String>, String, i64, i64, i64, String);

/// What stands for a session's user, resource or digest once its row is edited. No address, bot or recording has it.
const ALTERED: &str = "altered";

/// A session that started.
pub(crate) struct Session {
    /// Always 32 hex digits, and so fit for a path.
    pub(crate) id: String,
    pub(crate) user: String,
    pub(crate) resource: String,
    pub(crate) principal: Option<String>,
    /// Its id.
    worker: String,
    pub(crate) started: Timestamp,
    pub(crate) segments: u64,
    pub(crate) recorded_bytes: u64,
}

impl Session {
    async fn by_id(db: &mut Db, sealer: &Sealer, id: &str) -> Result<Option<Self>> {
        Ok(Self::select(db, sealer, sql!(SELECT).when("id = ?", Some(id))).await?.pop())
    }

    /// The one session, of `user` if given, whose id starts with `prefix`.
    pub(crate) async fn by_prefix(db: &mut Db, sealer: &Sealer, prefix: &str, user: Option<&str>) -> Result<Self> {
        let (lowest, highest) = (format!("{prefix:0<32}"), format!("{prefix:f<32}"));
        if prefix.len() < MIN_PREFIX || !is_session_id(&lowest) {
            let message =
                format!("{} is not a session id, or its first {MIN_PREFIX} or more hex digits", quoted(prefix));
            return Err(Status::invalid_argument(message));
        }
        let select = sql!(SELECT, lowest, highest).then("id BETWEEN $1 AND $2").when(" AND user_name = ?", user);
        let mut found = Self::select(db, sealer, select.then(" LIMIT 2")).await?;
        match found.pop() {
            None => Err(Status::not_found(format!("there is no session `{prefix}`; see `limen admin sessions`"))),
            Some(session) if found.is_empty() => Ok(session),
            Some(_) => {
                Err(Status::invalid_argument(format!("several sessions start with `{prefix}`; give more of the id")))
            }
        }
    }

    /// An edited row is nobody's. It can still be recorded, killed and ended, or an edit would be a way to stop those.
    async fn select(db: &mut Db, sealer: &Sealer, statement: Statement) -> Result<Vec<Self>> {
        let session = |(id, user, resource, principal, worker, started_ms, segments, bytes, tag): Row| {
            let started = Timestamp::from_millisecond(started_ms).unwrap_or_default();
            let (segments, recorded_bytes) = (segments.cast_unsigned(), bytes.cast_unsigned());
            let found = Self { id, user, resource, principal, worker, started, segments, recorded_bytes };
            if sealer.made(&hex::decode(tag).unwrap_or_default(), &found.facts().each_ref().map(String::as_str)) {
                found
            } else {
                Self { user: ALTERED.into(), resource: ALTERED.into(), principal: None, ..found }
            }
        };
        Ok(db.all(statement).await?.into_iter().map(session).filter(|session| is_session_id(&session.id)).collect())
    }

    /// What the row's MAC covers.
    fn facts(&self) -> [String; 7] {
        let principal = self.principal.as_ref().map(|name| format!("as {name}")).unwrap_or_default();
        let started = self.started.as_millisecond().to_string();
        ["session", &*self.id, &*self.user, &*self.resource, &*principal, &*self.worker, &*started].map(storable)
    }

    /// Says whose an event is. That is never taken from whoever reported it.
    fn tag(&self, event: Event) -> Event {
        event
            .with("session", &*self.id)
            .with("user", &*self.user)
            .with("resource", &*self.resource)
            .with("as", self.principal.as_deref())
    }

    /// Ends the session with `event`, unless it has ended.
    async fn end(&self, change: &mut Change<'_>, cause: Cause, event: Event) -> Result<()> {
        let update = "UPDATE sessions SET ended_ms = $2, end_cause = $3 WHERE id = $1 AND ended_ms IS NULL";
        if change.db.run(sql!(update, &self.id, event.time(), cause.to_string())).await? == 1 {
            let recorded = Recorded::of(&mut change.db, &change.cluster.sealer, &self.id).await?;
            change.audit(recorded.describe(self.tag(event)));
        }
        Ok(())
    }
}

/// Has every component end a session. Says whether that is news.
pub(crate) async fn kill(mut change: Change<'_>, kill: &Kill, by: &str) -> Result<bool> {
    let reason = people::reason(&kill.reason)?;
    let session = Session::by_prefix(&mut change.db, &change.cluster.sealer, &kill.session, None).await?;
    let update = "UPDATE sessions SET kill_reason = $2 WHERE id = $1 AND kill_reason IS NULL AND ended_ms IS NULL";
    if change.db.run(sql!(update, &session.id, reason)).await? == 0 {
        return Ok(false);
    }
    change.audit(session.tag(Event::new("session.kill")).with("by", by).with("reason", reason));
    change.restate();
    change.commit().await.map(|()| true)
}

/// The kills of sessions that have yet to end.
pub(crate) async fn kills(db: &mut Db) -> Result<Vec<Kill>> {
    let select =
        sql!("SELECT id, kill_reason FROM sessions WHERE ended_ms IS NULL AND kill_reason IS NOT NULL ORDER BY id");
    Ok(db.all(select).await?.into_iter().map(|(session, reason)| Kill { session, reason }).collect())
}

/// Renews the leases of those of `sessions` that are `worker`'s.
pub(crate) async fn renew(change: &mut Change<'_>, worker: &str, sessions: &[String]) -> Result<()> {
    for batch in sessions.chunks(BATCH) {
        let update = "UPDATE sessions SET lease_ms = $1 WHERE worker = $2 AND ended_ms IS NULL AND id IN ";
        change.db.run(sql!(update, lease(change), worker).list(batch)).await?;
    }
    Ok(())
}

fn lease(change: &Change<'_>) -> Timestamp {
    change.now.checked_add(change.live.lease()).unwrap_or(Timestamp::MAX)
}

/// Ends some of the sessions whose leases have run out. Says whether there were any.
pub(crate) async fn reap(change: &mut Change<'_>) -> Result<bool> {
    let reason = Reason::new(Cause::Interrupted, "the worker was lost").with_detail("the session's lease ran out");
    let select = sql!(SELECT, change.now, PAGE).then("ended_ms IS NULL AND lease_ms < $1 LIMIT $2");
    end_each(change, select, &reason).await
}

pub(crate) async fn end_all(change: &mut Change<'_>, worker: &str, reason: &Reason) -> Result<()> {
    end_each(change, sql!(SELECT, worker).then("ended_ms IS NULL AND worker = $1"), reason).await.map(drop)
}

async fn end_each(change: &mut Change<'_>, select: Statement, reason: &Reason) -> Result<bool> {
    let sessions = Session::select(&mut change.db, &change.cluster.sealer, select).await?;
    for session in &sessions {
        change.db.prolong();
        session.end(change, reason.cause(), Event::new("session.end").because(reason)).await?;
    }
    Ok(!sessions.is_empty())
}

/// Newest first. A `limit` of zero means all.
pub(crate) async fn list(call: Call, request: ListSessionsRequest, sink: Sink<SessionInfo>) -> Result<()> {
    let mut left = if request.limit == 0 { u64::MAX } else { request.limit.into() };
    let mut before = (i64::MAX, String::new());
    while left > 0 {
        let select = "SELECT s.id, s.user_name, s.resource, s.principal, COALESCE(c.name, s.worker), s.started_ms,
                 s.ended_ms, s.end_cause
             FROM sessions s LEFT JOIN components c ON c.id = s.worker WHERE (s.started_ms, s.id) < ($1, $2)";
        let select = sql!(select, before.0, &before.1)
            .then(if request.active_only { " AND s.ended_ms IS NULL" } else { "" })
            .when(" AND s.user_name = ?", request.user.as_deref().map(str::to_ascii_lowercase))
            .when(" ORDER BY s.started_ms DESC, s.id DESC LIMIT ?", Some(left.min(PAGE)));
        let page = call.cluster.read().await?.all(select).await?;
        left = if (page.len() as u64) < PAGE { 0 } else { left - PAGE };
        for (id, user, resource, principal, worker, started_ms, ended_ms, end) in page {
            let info = SessionInfo { id, user, resource, principal, worker, started_ms, ended_ms, end };
            before = (info.started_ms, info.id.clone());
            sink.send(info).await?;
        }
    }
    Ok(())
}

fn check_id(session: &str) -> Result<()> {
    if is_session_id(session) {
        Ok(())
    } else {
        Err(Status::invalid_argument(format!("session id {} is not 32 hex digits", quoted(session))))
    }
}
