//! Signing the chain. A checkpoint is an event, so it reaches every sink in its place among the rest.

use std::time::Duration;

use jiff::Timestamp;
use limen_trail::{HEARTBEAT, Head};

use super::{Event, Outbox};
use crate::Result;
use crate::cluster::Cluster;

/// Signs the head, unless nothing has happened and there is time to do so after another `interval`.
pub(crate) async fn sign(cluster: &Cluster, interval: Duration) -> Result<()> {
    let is_due = |head: &Head, outbox: &Outbox| {
        head.seq > outbox.signed_seq || outbox.signed_at <= Timestamp::now() - HEARTBEAT.saturating_sub(interval)
    };
    let (head, outbox) = cluster.outbox().await?;
    if !is_due(&head, &outbox) {
        return Ok(());
    }
    // The head comes from the tagged root row, never from the table: so no edit to an event gets itself signed.
    let mut change = cluster.begin().await?;
    let head = change.audit_head().clone();
    if !is_due(&head, change.outbox()) {
        return Ok(());
    }
    let event = Event::new("audit.checkpoint").with("cluster", &*cluster.name).with("signature", "");
    let signature = change.live.keys.audit.signer.sign(&event.clone().into_line(head.seq + 1, &head.hash));
    let outbox = change.outbox();
    (outbox.signed_seq, outbox.signed_at) = (head.seq + 1, event.time());
    change.audit(event.with("signature", signature));
    change.commit().await
}
