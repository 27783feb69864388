//! Checking the trail in the database, and the recordings that it vouches for.

use std::collections::{HashMap, HashSet};

use limen_schemas::wire::VerifyAuditReply;
use limen_trail::{Broken, Chain, Gaps, Head, Line, RECOVERY};
use tonic::{Code, Status};

use crate::Result;
use crate::cluster::Cluster;
use crate::sessions::Recordings;
use crate::store::{sql, storable};

pub(crate) struct Row(Columns);
type Columns = (i64, String, i64, String, Option<String>, Option<String>, Option<String>, String, String);

/// Follows the chain from where retention left it to the head that the root row vouches for.
pub(crate) async fn verify(cluster: &Cluster, recordings: &Recordings) -> Result<VerifyAuditReply> {
    if let Some(table) = cluster.repair_ledger().await?.first() {
        return Err(Status::data_loss(format!(
            "someone edited the database's `{table}` table. The edit had no effect, and has now been undone"
        )));
    }
    let (last, mut outbox) = cluster.outbox().await?;
    let mut chain = cluster.chain_after(outbox.pruned.clone());
    let (mut checked, mut grown, mut unended) = (0, HashSet::new(), HashMap::new());
    let mut recoveries = Vec::new();
    let mut gaps = Gaps::default();
    while chain.head().seq < last.seq {
        let rows = rows(cluster, chain.head().seq, last.seq).await?;
        (_, outbox) = cluster.outbox().await?;
        if outbox.pruned.seq > chain.head().seq {
            // Retention overtook this walk, and checked what it removed.
            chain = cluster.chain_after(outbox.pruned.clone());
            unended.clear();
            continue;
        }
        if rows.is_empty() {
            let how = format!("is missing: the trail was cut short of its {} events", last.seq);
            return Err(broken(chain.head().seq + 1, how));
        }
        for row in rows {
            let line = row.check(&mut chain)?;
            gaps.note(&line);
            match (&*line.r#type, &line.session) {
                ("session.start", Some(session)) => _ = unended.insert(session.clone(), line.seq),
                ("session.end", Some(session)) => _ = unended.remove(session),
                (RECOVERY, _) => recoveries.push(line.seq),
                _ => {}
            }
            let (Some(session), Some(segments), Some(digest)) =
                (line.session, line.recording_segments, line.recording_digest)
            else {
                continue;
            };
            let is_end = line.r#type == "session.end";
            let contents_too = is_end || grown.insert(session.clone());
            recordings.check(&session, segments, &digest, contents_too).await.map_err(|status| {
                match status.code() {
                    Code::DataLoss => broken(
                        line.seq,
                        format!("does not match the recording of session {session}: {}", status.message()),
                    ),
                    _ => status,
                }
            })?;
            checked += u64::from(is_end);
        }
    }
    if chain.head().seq == last.seq && *chain.head() != last {
        return Err(broken(last.seq, "is not the event that was written last: the trail was rewritten"));
    }
    let outside = "SELECT seq FROM audit WHERE seq <= $1
         UNION ALL SELECT seq FROM audit WHERE seq > (SELECT audit_seq FROM cluster) LIMIT 1";
    if let Some((seq,)) = cluster.read().await?.one::<(i64,)>(sql!(outside, outbox.pruned.seq)).await? {
        return Err(broken(seq, "was not written by the control plane"));
    }
    check_running(cluster, unended, last.seq).await?;
    Ok(VerifyAuditReply {
        events: chain.head().seq.cast_unsigned(),
        head: chain.head().hash.clone(),
        pruned: outbox.pruned.seq.cast_unsigned(),
        signed: chain.signed().map_or(0, |signed| signed.seq.cast_unsigned()),
        recordings: checked,
        recoveries,
        gaps: gaps.listed,
        gap_count: gaps.count,
        exported: outbox.sinks.into_iter().map(|(url, cursor)| (url, cursor.sent.cast_unsigned())).collect(),
    })
}

/// Editing or deleting a session's row would keep its end, and so its recording's digest, out of the chain.
async fn check_running(cluster: &Cluster, starts: HashMap<String, i64>, as_of: i64) -> Result<()> {
    let select = "SELECT id FROM sessions WHERE id = $1 AND ended_ms IS NULL
         UNION ALL SELECT id FROM audit WHERE session = $1 AND seq > $2 AND type = 'session.end' LIMIT 1";
    let mut starts = Vec::from_iter(starts);
    starts.sort_by_key(|(_, seq)| *seq);
    for (session, seq) in starts {
        if cluster.read().await?.one::<(String,)>(sql!(select, &session, as_of)).await?.is_none() {
            return Err(broken(seq, format!("starts session {session}, which is not running and has no end")));
        }
    }
    Ok(())
}

/// The first of the events after `after` and up to `until`.
pub(crate) async fn rows(cluster: &Cluster, after: i64, until: i64) -> Result<Vec<Row>> {
    let columns = "seq, id, time_ms, type, user_name, by_name, session, line, hash";
    let select =
        super::page(columns, 512, |select| select.when("seq > ?", Some(after)).when(" AND seq <= ?", Some(until)));
    Ok(cluster.read().await?.all(select).await?.into_iter().map(Row).collect())
}

impl Cluster {
    pub(crate) fn chain_after(&self, head: Head) -> Chain {
        Chain::after(head, self.live().keys.audit.iter().collect())
    }
}

impl Row {
    pub(super) fn text(&self) -> &str {
        &self.0.7
    }

    /// What it claims to be the hash of the event before.
    pub(super) fn prev(&self) -> Option<String> {
        serde_json::from_str::<Line>(self.text()).ok().map(|line| line.prev)
    }

    /// Takes this as the next event of `chain`.
    pub(crate) fn check(self, chain: &mut Chain) -> Result<Line> {
        let (seq, id, time_ms, kind, user, by, session, text, hash) = self.0;
        let mut head = chain.head().clone();
        head.advance(&text);
        if seq != head.seq {
            return Err(broken(head.seq, "is missing"));
        }
        if hash != head.hash {
            return Err(broken(seq, "was altered"));
        }
        let line = chain.follow(&text).map_err(|broken| Status::data_loss(broken.to_string()))?;
        // An edit to these would hide the event from a filter.
        let names = [&line.user, &line.by, &line.session].map(|name| name.as_deref().map(storable));
        if (&line.id, line.time.as_millisecond(), &line.r#type, names) != (&id, time_ms, &kind, [user, by, session]) {
            return Err(broken(seq, "was altered: its columns differ from its line"));
        }
        Ok(line)
    }
}

pub(super) fn broken(seq: i64, how: impl Into<String>) -> Status {
    Status::data_loss(Broken::at(seq, how).to_string())
}
