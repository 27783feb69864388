//! The trail as an outbox: how far it has been signed, sent and pruned.

use std::collections::BTreeMap;

use jiff::Timestamp;
use limen_trail::{Batch, Head};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::cluster::Cluster;
use crate::store::sql;
use crate::{Result, quoted};

const ROWS_AT_ONCE: i64 = 256;

/// It lives in the root row, under that row's tag: a cursor that was moved or removed would have retention delete
/// events that no sink has.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outbox {
    /// The last event that retention removed.
    pub(crate) pruned: Head,
    /// The last checkpoint.
    pub(crate) signed_seq: i64,
    pub(crate) signed_at: Timestamp,
    /// By URL. A sink stays here when its flag goes, so that forgetting a flag loses nothing.
    pub(crate) sinks: BTreeMap<String, Cursor>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The sink has every event up to this one.
    pub(crate) sent: i64,
    /// The object that may have been written, and so is the only one to write next.
    pub(crate) sending: Option<Batch>,
}

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) events: usize,
    /// The first event is taken whatever its size.
    pub(crate) bytes: usize,
}

pub(crate) struct Page {
    pub(crate) events: Vec<Stored>,
    /// The page has all that the table has up to this event. Any that are missing are for `verify` to name.
    pub(crate) through: i64,
}

pub(crate) struct Stored {
    pub(crate) seq: i64,
    pub(crate) time: Timestamp,
    pub(crate) line: String,
}

impl Outbox {
    pub(crate) fn cursor(&self, url: &str) -> Result<Cursor> {
        self.sinks.get(url).copied().ok_or_else(|| {
            let known: Vec<_> = self.sinks.keys().map(|url| format!("`{url}`")).collect();
            let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
            Status::not_found(format!("{} is not among the cluster's sinks, which are: {known}", quoted(url)))
        })
    }
}

impl Cluster {
    /// Does nothing, and says so, if another process has moved the cursor meanwhile.
    pub(crate) async fn move_cursor(&self, url: &str, from: Cursor, to: Cursor) -> Result<bool> {
        let mut change = self.begin().await?;
        let Some(cursor) = change.outbox().sinks.get_mut(url).filter(|cursor| **cursor == from) else {
            return Ok(false);
        };
        *cursor = to;
        change.commit().await.map(|()| true)
    }

    /// The first of the events after `after` and up to `until`.
    pub(crate) async fn page(&self, after: i64, until: i64, limit: Limit) -> Result<Page> {
        let (mut page, mut bytes) = (Page { events: Vec::new(), through: after }, 0);
        while page.through < until && page.events.len() < limit.events {
            let end = until.min(page.through + ROWS_AT_ONCE.min((limit.events - page.events.len()) as i64));
            let select = "SELECT seq, time_ms, line FROM audit WHERE seq > $1 AND seq <= $2 ORDER BY seq";
            let rows: Vec<(i64, i64, String)> = self.read().await?.all(sql!(select, page.through, end)).await?;
            for (seq, time_ms, line) in rows {
                bytes += line.len();
                if bytes > limit.bytes && !page.events.is_empty() {
                    return Ok(Page { through: seq - 1, ..page });
                }
                page.events.push(Stored { seq, time: Timestamp::from_millisecond(time_ms).unwrap_or_default(), line });
            }
            page.through = end;
        }
        Ok(page)
    }
}
