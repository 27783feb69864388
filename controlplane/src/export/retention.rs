//! Removing old events that every sink has, from the start of the trail.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::audit::{self, Event, Outbox};
use crate::cluster::Cluster;
use crate::sessions::Recordings;
use crate::store::sql;
use crate::{Result, plainly};

/// About as many as one transaction deletes, with sessions waiting behind it.
const EVENTS_AT_ONCE: i64 = 4096;

pub(super) async fn run(cluster: Arc<Cluster>, recordings: Recordings, retention: Duration, interval: Duration) {
    loop {
        cluster.alone("retention", keep_pruning(&cluster, &recordings, retention, interval)).await;
    }
}

async fn keep_pruning(cluster: &Cluster, recordings: &Recordings, retention: Duration, interval: Duration) {
    loop {
        let cutoff = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::MIN);
        if let Err(status) = prune(cluster, cutoff).await {
            tracing::error!(error = status.message(), "cannot prune the trail");
        }
        if let Err(error) = recordings.prune(cutoff).await {
            tracing::error!(error = plainly(error).to_string(), "cannot prune the recordings");
        }
        tokio::time::sleep(interval).await;
    }
}

async fn prune(cluster: &Cluster, cutoff: Timestamp) -> Result<()> {
    while prune_some(cluster, cutoff).await? {}
    Ok(())
}

/// Says whether there may be more.
async fn prune_some(cluster: &Cluster, cutoff: Timestamp) -> Result<bool> {
    let (_, outbox) = cluster.outbox().await?;
    let (start, until) = (outbox.pruned.clone(), prunable(&outbox).min(outbox.pruned.seq + EVENTS_AT_ONCE));
    // Each event is checked first, or retention would tidy away the evidence of an edit, and obey one to a time.
    let (mut chain, mut last) = (cluster.chain_after(start.clone()), start.clone());
    'pages: while let rows = audit::rows(cluster, chain.head().seq, until + 1).await?
        && !rows.is_empty()
    {
        for row in rows {
            let before = chain.head().clone();
            let is_old = row.check(&mut chain)?.time < cutoff;
            // Only now has the event before this one been vouched for.
            last = before;
            if !is_old {
                break 'pages;
            }
        }
    }
    if last == start {
        return Ok(false);
    }
    let mut change = cluster.begin().await?;
    if change.outbox().pruned != start || prunable(change.outbox()) < last.seq {
        return Ok(false);
    }
    change.db.run(sql!("DELETE FROM audit WHERE seq > $1 AND seq <= $2", start.seq, last.seq)).await?;
    let event = Event::new("audit.prune").with("first_seq", start.seq + 1).with("last_seq", last.seq);
    change.audit(event.with("last_hash", &*last.hash));
    let more = last.seq == start.seq + EVENTS_AT_ONCE;
    change.outbox().pruned = last;
    change.commit().await.map(|()| more)
}

/// The last event that every sink has. With no sink, there is none.
fn prunable(outbox: &Outbox) -> i64 {
    outbox.sinks.values().map(|cursor| cursor.sent).min().unwrap_or(0)
}
