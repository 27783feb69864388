//! Components as an admin sees them, in the API and in the console.

use jiff::Timestamp;
use limen_schemas::wire::{ComponentInfo, RolloutReply};

use super::versions::Upstream;
use super::{MEMBER, Record, SELECT, is_connected, kind_of, workloads};
use crate::Result;
use crate::api::{Call, Replies};
use crate::cluster::Live;
use crate::store::{Db, Statement, sql};

/// How many of those that a release has yet to reach are described.
const LAGGARDS: u64 = 20;

pub(crate) async fn list(call: Call, with_revoked: bool, replies: Replies<ComponentInfo>) -> Result<()> {
    let which = if with_revoked { "TRUE" } else { MEMBER };
    let narrow = |select: Statement| select.then("WHERE ").then(which).then(" ORDER BY kind, name, id");
    let components = describe(&mut call.cluster.read().await?, &call.live, narrow).await?;
    let mut admitted = workloads::admitted_by(&mut call.cluster.read().await?, &call.cluster.sealer, None).await?;
    for mut component in components {
        component.admitted_by = admitted.remove(&component.id).unwrap_or_default();
        replies.send(component).await?;
    }
    Ok(())
}

/// How far release `serial` has come, at a cost that lets `apply --wait` ask often of a large fleet.
pub(crate) async fn rollout(call: &Call, serial: u64) -> Result<RolloutReply> {
    let connected = |select: Statement| is_connected(select.then("WHERE "), Timestamp::now());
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
        let Record { component, expires_ms, report, connected, cut_off, .. } = record;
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
            cut_off,
            tunnels: if connected { report.tunnels } else { 0 },
            version: report.version,
            features: report.features,
            serial: report.serial,
            trouble: report.trouble,
            expires_ms,
            admitted_by: String::new(),
        }
    };
    Ok(Record::select(db, narrow(sql!(SELECT))).await?.into_iter().map(describe).collect())
}
