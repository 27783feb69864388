//! The hash chain: each line holds the SHA-256 of the line before, and the root row holds that of the last.

use std::collections::HashSet;

use jiff::Timestamp;
use limen_identity::Fingerprint;
use limen_schemas::wire::VerifyAuditReply;
use serde::Deserialize;
use tonic::Status;

use super::Event;
use crate::Result;
use crate::cluster::Cluster;
use crate::store::{BATCH, Db, Value, sql, storable};

/// The last event of a trail.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ChainHead {
    pub(crate) seq: i64,
    pub(crate) hash: String,
}

impl ChainHead {
    pub(crate) fn empty() -> Self {
        Self { seq: 0, hash: "0".repeat(64) }
    }

    fn advance(&mut self, line: &str) {
        *self = Self { seq: self.seq + 1, hash: Fingerprint::of(line.as_bytes()).to_string() };
    }
}

/// Stores those of `events` that the trail does not have. `db` must hold the root row, which `head` is from.
pub(crate) async fn append(db: &mut Db, head: &mut ChainHead, events: Vec<Event>) -> Result<()> {
    let mut events = events.into_iter().peekable();
    while events.peek().is_some() {
        let batch: Vec<Event> = events.by_ref().take(BATCH).collect();
        let mut stored = HashSet::new();
        if batch.iter().any(|event| event.reported) {
            let select = sql!("SELECT id FROM audit WHERE id IN ").list(batch.iter().map(|event| &event.id));
            stored.extend(db.all::<(String,)>(select).await?.into_iter().map(|(id,)| id));
        }
        let fresh = batch.into_iter().filter(|event| stored.insert(event.id.clone()));
        let rows: Vec<_> = fresh.map(|event| link(head, event)).collect();
        if !rows.is_empty() {
            db.run(sql!("INSERT INTO audit VALUES ").rows(rows)).await?;
        }
        db.prolong();
    }
    Ok(())
}

fn link(head: &mut ChainHead, event: Event) -> [Value; 9] {
    let (id, time, kind) = (event.id.clone(), event.time, event.kind.clone());
    let [user, by, session] = ["user", "by", "session"].map(|key| Value::from(event.text(key)));
    let line = event.into_line(head.seq + 1, &head.hash);
    head.advance(&line);
    [head.seq.into(), id.into(), time.into(), kind.into(), user, by, session, line.into(), head.hash.clone().into()]
}

type Row = (i64, String, i64, String, Option<String>, Option<String>, Option<String>, String, String);

#[derive(Deserialize)]
struct Line {
    seq: i64,
    id: String,
    time: Timestamp,
    r#type: String,
    user: Option<String>,
    by: Option<String>,
    session: Option<String>,
    prev: String,
}

/// Follows the chain from its start to the head that the root row vouches for.
pub(crate) async fn verify(cluster: &Cluster) -> Result<VerifyAuditReply> {
    let (last, mut head) = (cluster.audit_head().await?, ChainHead::empty());
    while head.seq < last.seq {
        let select = "SELECT seq, id, time_ms, type, user_name, by_name, session, line, hash FROM audit
             WHERE seq > $1 AND seq <= $2 ORDER BY seq LIMIT 512";
        let page: Vec<Row> = cluster.read().await?.all(sql!(select, head.seq, last.seq)).await?;
        if page.is_empty() {
            return Err(broken(
                head.seq + 1,
                &format!("is missing: the trail was cut short of its {} events", last.seq),
            ));
        }
        page.into_iter().try_for_each(|row| check(&mut head, row))?;
    }
    if head != last {
        return Err(broken(last.seq, "is not the event that was written last: the trail was rewritten"));
    }
    let outside = sql!("SELECT seq FROM audit WHERE seq < 1 OR seq > (SELECT audit_seq FROM cluster) LIMIT 1");
    match cluster.read().await?.one::<(i64,)>(outside).await? {
        Some((seq,)) => Err(broken(seq, "was not written by the control plane")),
        None => Ok(VerifyAuditReply { events: head.seq.cast_unsigned(), head: head.hash, ..Default::default() }),
    }
}

fn check(head: &mut ChainHead, (seq, id, time_ms, kind, user, by, session, text, hash): Row) -> Result<()> {
    let previous = head.hash.clone();
    head.advance(&text);
    if seq != head.seq {
        return Err(broken(head.seq, "is missing"));
    }
    let line = serde_json::from_str::<Line>(&text).ok().filter(|_| head.hash == hash);
    let line = line.ok_or_else(|| broken(seq, "was altered"))?;
    if line.seq != seq {
        return Err(broken(seq, &format!("is out of order: it was written as event {}", line.seq)));
    }
    if line.prev != previous {
        return Err(broken(seq, "does not follow the event before it: one of them was altered"));
    }
    // An edit to these would hide the event from a filter.
    let names = [line.user, line.by, line.session].map(|name| name.as_deref().map(storable));
    if (line.id, line.time.as_millisecond(), line.r#type, names) != (id, time_ms, kind, [user, by, session]) {
        return Err(broken(seq, "was altered: its columns differ from its line"));
    }
    Ok(())
}

fn broken(seq: i64, how: &str) -> Status {
    Status::data_loss(format!("the audit trail is broken: event {seq} {how}"))
}
