//! Reading the trail, and following it.

use std::time::Duration;

use limen_schemas::wire::{AuditLine, AuditTrailRequest};
use tokio::time::timeout;

use crate::Result;
use crate::api::Replies;
use crate::cluster::Cluster;
use crate::store::sql;

/// How many events one query looks at, so that a filter that matches few cannot outlast the database's deadline.
const WINDOW: i64 = 20_000;
const PAGE: u64 = 256;

/// How much of the index of times one query looks at, for the same reason.
const RECENT: i64 = 500_000;

/// News of what another process stores can be lost, and SQLite has none.
const POLL: Duration = Duration::from_secs(1);

pub(crate) async fn stream(cluster: &Cluster, filter: AuditTrailRequest, replies: Replies<AuditLine>) -> Result<()> {
    let (mut appended, mut after) = (cluster.watch_audit(), start(cluster, filter.since_ms).await?);
    loop {
        let last = cluster.audit_head().await?.seq;
        while after < last {
            let until = last.min(after + WINDOW);
            let page = page(cluster, &filter, after, until).await?;
            after = page.last().map_or(until, |(seq, _)| *seq);
            for (_, json) in page {
                replies.send(AuditLine { json }).await?;
            }
        }
        if !filter.follow {
            return Ok(());
        }
        let _ = timeout(POLL, appended.changed()).await;
    }
}

/// No event up to this one is wanted. Times are not in order, since components report some late.
async fn start(cluster: &Cluster, since_ms: Option<i64>) -> Result<i64> {
    let (head, outbox) = cluster.outbox().await?;
    let Some(since_ms) = since_ms else { return Ok(outbox.pruned.seq) };
    let select = "SELECT COUNT(*), COALESCE(MIN(seq) - 1, $2)
         FROM (SELECT seq FROM audit WHERE time_ms >= $1 ORDER BY time_ms LIMIT $3) AS recent";
    Ok(match cluster.read().await?.one::<(i64, i64)>(sql!(select, since_ms, head.seq, RECENT)).await? {
        Some((count, before)) if count < RECENT => before.min(head.seq).max(outbox.pruned.seq),
        _ => outbox.pruned.seq,
    })
}

async fn page(cluster: &Cluster, filter: &AuditTrailRequest, after: i64, until: i64) -> Result<Vec<(i64, String)>> {
    // `+ 0` and `|| ''` keep a planner from the console's indexes, with which each page would sort every match.
    let select = super::page("seq, line", PAGE, |select| {
        select
            .when("seq > ?", Some(after))
            .when(" AND seq <= ?", Some(until))
            .when(" AND time_ms + 0 >= ?", filter.since_ms)
            .when(
                " AND (user_name || '' = ? OR by_name || '' = ?)",
                filter.user.as_deref().map(str::to_ascii_lowercase),
            )
            .when(" AND type || '' = ?", filter.r#type.as_ref())
            .when(" AND session = ?", filter.session.as_ref())
    });
    cluster.read().await?.all(select).await
}
