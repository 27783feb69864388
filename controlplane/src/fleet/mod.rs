//! Proxies and workers: who has joined, who is connected, and who was cut off.

mod enroll;
mod follow;
pub(crate) mod join;
mod presence;
pub(crate) mod roll;
pub(crate) mod shared;
pub(crate) mod tokens;
mod versions;
mod workers;

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Role};
use limen_schemas::wire::{Cause, ComponentInfo, ComponentKind, Reason, Report, RevokeRequest, RolloutReply};
use prost::Message;
use rustls::pki_types::ServerName;
use tonic::Status;

pub(crate) use self::enroll::{Enroller, JoinSettings, holder, renewer};
pub(crate) use self::follow::Followers;
use self::versions::Upstream;
pub(crate) use self::workers::Workers;
use crate::api::{Call, Sink};
use crate::audit::Event;
use crate::cluster::{Change, Live};
use crate::store::{Db, Statement, sql};
use crate::{Result, people, quoted, sessions};

/// Three heartbeats. It covers a control plane that died without noting that its streams had closed.
pub(crate) const RECENT: Duration = Duration::from_secs(15);

/// How long a component that can no longer renew may still join again as itself, and how many are forgotten at once.
const REMEMBERED: Duration = Duration::from_hours(30 * 24);
const FORGOTTEN_AT_ONCE: u64 = 1000;

/// How many of those that a release has yet to reach are described.
const LAGGARDS: u64 = 20;

const MAX_DNS_NAMES: usize = 32;

const SELECT: &str = "SELECT id, name, kind, grant_name, dns_names, expires_ms, revoked_ms, report, seen_ms, stream,
     lapsed, token_number FROM components ";
type Row = (String, String, String, String, String, i64, Option<i64>, Option<Vec<u8>>, i64, Option<String>, i64, i64);

/// What the database knows of a component.
pub(crate) struct Record {
    pub(crate) component: Component,
    pub(crate) revoked_at: Option<Timestamp>,
    dns_names: Vec<String>,
    expires_ms: i64,
    report: Report,
    connected: bool,
    /// It joined or reported moments ago, so if it is not connected it may be on its way back.
    recent: bool,
    /// It is revoked only until it shows a valid token of its fleet.
    lapsed: bool,
    token_number: u64,
}

impl Record {
    pub(crate) async fn by_id(db: &mut Db, id: &str) -> Result<Option<Self>> {
        Ok(Self::select(db, sql!(SELECT).when("WHERE id = ?", Some(id))).await?.pop())
    }

    pub(crate) async fn by_ids(db: &mut Db, ids: impl IntoIterator<Item = &str>) -> Result<Vec<Self>> {
        Self::select(db, sql!(SELECT).then("WHERE id IN ").list(ids)).await
    }

    /// A component that the database has lost could be neither listed nor revoked, so its certificate is not enough.
    pub(crate) async fn of(db: &mut Db, component: &Component) -> Result<Self> {
        Self::by_id(db, &component.id).await?.ok_or_else(|| unknown(component))
    }

    /// Whether its certificate names `host`.
    pub(crate) fn has_name(&self, host: &str) -> bool {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        self.dns_names.iter().any(|name| name == host || parent.is_some_and(|it| name.strip_prefix("*.") == Some(it)))
    }

    fn is_revoked_for_good(&self) -> bool {
        self.revoked_at.is_some() && !self.lapsed
    }

    async fn select(db: &mut Db, statement: Statement) -> Result<Vec<Self>> {
        let recently = (Timestamp::now() - RECENT).as_millisecond();
        let record = |row: Row| {
            let (id, name, kind, grant, dns_names, expires_ms, revoked_ms, report, seen_ms, stream, lapsed, number) =
                row;
            Some(Self {
                component: Component { role: role_named(&kind)?, id, name, grant },
                revoked_at: revoked_ms.map(|ms| Timestamp::from_millisecond(ms).unwrap_or_default()),
                dns_names: words(&dns_names),
                expires_ms,
                report: Report::decode(&report.unwrap_or_default()[..]).unwrap_or_default(),
                connected: stream.is_some() && seen_ms > recently && revoked_ms.is_none(),
                recent: seen_ms > recently && revoked_ms.is_none(),
                lapsed: lapsed != 0,
                token_number: number.unsigned_abs(),
            })
        };
        Ok(db.all(statement).await?.into_iter().filter_map(record).collect())
    }
}

pub(crate) async fn list(call: Call, with_revoked: bool, sink: Sink<ComponentInfo>) -> Result<()> {
    let which = if with_revoked { "" } else { "WHERE revoked_ms IS NULL OR lapsed = 1 " };
    let narrow = |select: Statement| select.then(which).then("ORDER BY kind, name, id");
    let components = describe(&mut call.cluster.read().await?, &call.live, narrow).await?;
    for component in components {
        sink.send(component).await?;
    }
    Ok(())
}

/// How far release `serial` has come, at a cost that lets `apply --wait` ask often of a large fleet.
pub(crate) async fn rollout(call: &Call, serial: u64) -> Result<RolloutReply> {
    let connected = |select: Statement| {
        select.when("WHERE stream IS NOT NULL AND revoked_ms IS NULL AND seen_ms > ?", Some(Timestamp::now() - RECENT))
    };
    let count = sql!("SELECT COUNT(*), COUNT(*) FILTER (WHERE release_serial < $1) FROM components ", serial);
    let mut db = call.cluster.read().await?;
    let (all, behind) = db.one::<(i64, i64)>(connected(count)).await?.unwrap_or_default();
    let narrow = |select| {
        connected(select).when(" AND release_serial < ?", Some(serial)).when(" ORDER BY name LIMIT ?", Some(LAGGARDS))
    };
    let laggards = describe(&mut db, &call.live, narrow).await?;
    Ok(RolloutReply { connected: all.unsigned_abs(), behind: behind.unsigned_abs(), laggards })
}

/// The components that `narrow` leaves, by adding to a query of them all.
pub(crate) async fn describe(
    db: &mut Db,
    live: &Live,
    narrow: impl FnOnce(Statement) -> Statement,
) -> Result<Vec<ComponentInfo>> {
    let upstream = Upstream::load(db).await?;
    let describe = |record: Record| {
        let revoked = record.is_revoked_for_good();
        let Record { component, expires_ms, report, connected, lapsed, .. } = record;
        let grant = live.policy().grant(&component.grant).filter(|_| !revoked);
        ComponentInfo {
            kind: kind_of(component.role).into(),
            warning: upstream.warning(component.role, &report.version),
            labels: grant.map(|grant| grant.labels.clone()).unwrap_or_default(),
            id: component.id,
            name: component.name,
            grant: component.grant,
            connected,
            revoked,
            lapsed,
            tunnels: if connected { report.tunnels } else { 0 },
            version: report.version,
            features: report.features,
            serial: report.serial,
            trouble: report.trouble,
            expires_ms,
        }
    };
    Ok(Record::select(db, narrow(sql!(SELECT))).await?.into_iter().map(describe).collect())
}

/// Revoking twice changes nothing.
pub(crate) async fn revoke(mut change: Change<'_>, request: &RevokeRequest, by: &str) -> Result<()> {
    let (wanted, reason) = (&request.component, people::reason(&request.reason)?);
    // A component picks its own name, and must not be able to hide another by taking its id for one.
    let found = match Record::by_id(&mut change.db, wanted).await? {
        Some(record) => vec![record],
        None => Record::select(&mut change.db, sql!(SELECT).when("WHERE name = ?", Some(wanted))).await?,
    };
    let standing: Vec<_> = found.iter().filter(|record| !record.is_revoked_for_good()).map(|r| &r.component).collect();
    match standing[..] {
        [] if found.is_empty() => {
            Err(Status::not_found(format!("there is no component {}; see `limen admin components`", quoted(wanted))))
        }
        [] => Ok(()),
        [component] => {
            cut_off(&mut change, component, by, reason).await?;
            change.commit().await
        }
        _ => {
            let ids: Vec<_> = standing.iter().take(10).map(|component| component.id.as_str()).collect();
            let (count, name, ids) = (standing.len(), quoted(wanted), ids.join(", "));
            Err(Status::failed_precondition(format!("{count} components are named {name}; give an id: {ids}")))
        }
    }
}

/// Revokes all that joined through `grant`, and all that still could.
pub(crate) async fn retire(change: &mut Change<'_>, grant: &str, by: &str, reason: &str) -> Result<()> {
    let select = sql!(SELECT).when("WHERE grant_name = ? AND (revoked_ms IS NULL OR lapsed = 1)", Some(grant));
    for record in Record::select(&mut change.db, select).await? {
        change.db.prolong();
        cut_off(change, &record.component, by, reason).await?;
    }
    tokens::revoke_all(change, grant, by, reason).await
}

async fn cut_off(change: &mut Change<'_>, component: &Component, by: &str, reason: &str) -> Result<()> {
    change
        .db
        .run(sql!("UPDATE components SET revoked_ms = $2, lapsed = 0 WHERE id = $1", &component.id, change.now))
        .await?;
    if component.role == Role::Proxy {
        // It may have kept any cookie or ticket that it saw, and those work through every proxy.
        change.db.run(sql!("UPDATE console_logins SET locked = 1")).await?;
    }
    change.audit(Event::new("component.revoke").with("by", by).about(component).with("reason", reason));
    change.restate();
    let why = Reason::new(Cause::ComponentRevoked, format!("{component} was revoked")).with_detail(reason);
    sessions::end_all(change, &component.id, &why).await
}

/// Deletes those that are long gone, and says whether there were any. A revocation stays, since it holds against a key,
/// a name or a workload.
pub(crate) async fn forget(change: &mut Change<'_>) -> Result<bool> {
    let delete = "DELETE FROM components WHERE id IN (SELECT id FROM components
         WHERE grant_name = $1 AND expires_ms < $2 AND (revoked_ms IS NULL OR lapsed = 1 OR replaced = 1) LIMIT $3)";
    let (live, mut forgotten) = (change.live.clone(), 0);
    for grant in live.policy().grants() {
        let kept = grant.renew_grace.max(live.lease()).saturating_add(REMEMBERED);
        let horizon = change.now.checked_sub(kept).unwrap_or(Timestamp::MIN);
        change.db.prolong();
        forgotten += change.db.run(sql!(delete, &grant.name, horizon, FORGOTTEN_AT_ONCE - forgotten)).await?;
    }
    Ok(forgotten > 0)
}

/// The revoked components whose certificates lasted beyond `horizon`.
pub(crate) async fn revoked(db: &mut Db, horizon: Timestamp) -> Result<Vec<String>> {
    ids(db, sql!("SELECT id FROM components WHERE revoked_ms IS NOT NULL AND expires_ms > $1", horizon)).await
}

pub(crate) async fn proxies(db: &mut Db, now: Timestamp) -> Result<Vec<String>> {
    ids(db, connected("SELECT id", Role::Proxy, now)).await
}

/// `HOST:PORT` of the proxy that reported last.
pub(crate) async fn last_proxy(db: &mut Db) -> Result<Option<String>> {
    let select = sql!(SELECT).then("WHERE kind = 'proxy' AND revoked_ms IS NULL ORDER BY seen_ms DESC");
    Ok(Record::select(db, select).await?.into_iter().find_map(|proxy| {
        let host = proxy.dns_names.into_iter().find(|name| !name.starts_with('*'))?;
        let port = u16::try_from(proxy.report.port).ok().filter(|port| *port != 0)?;
        Some(limen_snapshot::Address { host, port }.to_string())
    }))
}

pub(crate) fn connected(select: &'static str, role: Role, now: Timestamp) -> Statement {
    sql!(select, role.to_string(), now - RECENT)
        .then(" FROM components WHERE kind = $1 AND stream IS NOT NULL AND seen_ms > $2 AND revoked_ms IS NULL")
}

pub(crate) fn unknown(component: &Component) -> Status {
    Status::unauthenticated(format!(
        "the control plane does not know {component}; remove `identity` from its data folder and join again"
    ))
}

async fn ids(db: &mut Db, select: Statement) -> Result<Vec<String>> {
    let mut ids: Vec<_> = db.all(select).await?.into_iter().map(|(id,): (String,)| id).collect();
    ids.sort_unstable();
    Ok(ids)
}

/// Checks names and addresses for a proxy's certificate, and puts them in lower case.
pub(crate) fn dns_names(names: &[String]) -> Result<Vec<String>> {
    if names.len() > MAX_DNS_NAMES {
        return Err(Status::invalid_argument(format!("a proxy may have {MAX_DNS_NAMES} DNS names at most")));
    }
    let check = |name: &String| match ServerName::try_from(name.strip_prefix("*.").unwrap_or(name)) {
        Ok(_) => Ok(name.to_ascii_lowercase()),
        Err(_) => Err(Status::invalid_argument(format!("{} is not a DNS name or an IP address", quoted(name)))),
    };
    names.iter().map(check).collect()
}

/// A list of DNS names as a column holds it.
fn words(column: &str) -> Vec<String> {
    column.split_whitespace().map(str::to_owned).collect()
}

pub(crate) fn role_named(kind: &str) -> Option<Role> {
    [Role::Worker, Role::Proxy].into_iter().find(|role| role.to_string() == kind)
}

fn kind_of(role: Role) -> ComponentKind {
    match role {
        Role::Worker => ComponentKind::Worker,
        Role::Proxy => ComponentKind::Proxy,
    }
}
