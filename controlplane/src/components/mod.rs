//! Proxies and workers: who has joined, who is connected, and who was cut off.

mod enroll;
pub(crate) mod fleets;
mod follow;
mod join;
mod listing;
mod membership;
mod presence;
mod revocation;
pub(crate) mod standing;
pub(crate) mod tokens;
mod versions;
mod workers;
pub(crate) mod workloads;

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Role};
use limen_schemas::wire::{ComponentKind, Report};
use prost::Message;
use rustls::pki_types::ServerName;
use tonic::Status;

pub(crate) use self::enroll::{Enroller, JoinSettings, holder, renewer};
pub(crate) use self::follow::Followers;
pub(crate) use self::listing::{describe, list, rollout};
pub(crate) use self::revocation::{
    Severance, assume_renewals, forget, put_revocation, readmit, retire, revoke, revoked,
};
pub(crate) use self::workers::Workers;
use crate::store::{Db, Statement, sql};
use crate::{Result, quoted};

/// Three heartbeats. It covers a control plane that died without noting that its streams had closed.
pub(crate) const RECENT: Duration = Duration::from_secs(15);

const MAX_DNS_NAMES: usize = 32;

/// The condition for one that is not revoked, or only until it joins again with a proof that its grant takes.
pub(crate) const MEMBER: &str = "(revoked_ms IS NULL OR cut_off = 1)";

const SELECT: &str = "SELECT id, name, kind, grant_name, dns_names, expires_ms, revoked_ms, report, seen_ms, stream,
     cut_off, token_number FROM components ";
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
    /// It is revoked only until it joins again with a proof that its grant takes.
    cut_off: bool,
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
        self.revoked_at.is_some() && !self.cut_off
    }

    async fn select(db: &mut Db, statement: Statement) -> Result<Vec<Self>> {
        let recently = (Timestamp::now() - RECENT).as_millisecond();
        let record = |row: Row| {
            let (id, name, kind, grant, dns_names, expires_ms, revoked_ms, report, seen_ms, stream, cut_off, number) =
                row;
            Some(Self {
                component: Component { role: role_named(&kind)?, id, name, grant },
                revoked_at: revoked_ms.map(|ms| Timestamp::from_millisecond(ms).unwrap_or_default()),
                dns_names: words(&dns_names),
                expires_ms,
                report: Report::decode(&report.unwrap_or_default()[..]).unwrap_or_default(),
                connected: stream.is_some() && seen_ms > recently && revoked_ms.is_none(),
                recent: seen_ms > recently && revoked_ms.is_none(),
                cut_off: cut_off != 0,
                token_number: number.unsigned_abs(),
            })
        };
        Ok(db.all(statement).await?.into_iter().filter_map(record).collect())
    }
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
    is_connected(sql!(select, role.to_string()).then(" FROM components WHERE kind = $1 AND "), now)
}

/// Adds the condition for one that is connected.
pub(crate) fn is_connected(statement: Statement, now: Timestamp) -> Statement {
    statement.when("(stream IS NOT NULL AND seen_ms > ? AND revoked_ms IS NULL)", Some(now - RECENT))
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
