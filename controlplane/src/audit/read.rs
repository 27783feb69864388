//! Reading the trail, and following it.

use std::time::Duration;

use limen_schemas::wire::{AuditLine, AuditTrailRequest};
use tokio::time::timeout;

use crate::Result;
use crate::api::Sink;
use crate::cluster::Cluster;
use crate::store::sql;

/// How many events one query looks at, so that a filter that matches few cannot outlast the database's deadline.
const WINDOW: i64 = 20_000;
const PAGE: usize = 256;

/// Events that another process stores come with no notice.
const POLL: Duration = Duration::from_secs(1);

pub(crate) async fn stream(cluster: &Cluster, filter: AuditTrailRequest, sink: Sink<AuditLine>) -> Result<()> {
    let (mut appended, mut after) = (cluster.watch_audit(), 0);
    loop {
        let last = cluster.audit_head().await?.seq;
        while after < last {
            let until = last.min(after + WINDOW);
            let page = page(cluster, &filter, after, until).await?;
            after = page.get(PAGE - 1).map_or(until, |(seq, _)| *seq);
            for (_, json) in page {
                sink.send(AuditLine { json }).await?;
            }
        }
        if !filter.follow {
            return Ok(());
        }
        let _ = timeout(POLL, appended.changed()).await;
    }
}

async fn page(cluster: &Cluster, filter: &AuditTrailRequest, after: i64, until: i64) -> Result<Vec<(i64, String)>> {
    // `+ 0` and `|| ''` keep a planner from the console's indexes, with which each page would sort every match.
    let select = sql!("SELECT seq, line FROM audit WHERE seq > $1 AND seq <= $2", after, until)
        .when(" AND time_ms + 0 >= ?", filter.since_ms)
        .when(" AND (user_name || '' = ? OR by_name || '' = ?)", filter.user.as_deref().map(str::to_ascii_lowercase))
        .when(" AND type || '' = ?", filter.r#type.as_ref())
        .when(" AND session = ?", filter.session.as_ref())
        .when(" ORDER BY seq LIMIT ?", Some(PAGE as u64));
    cluster.read().await?.all(select).await
}
