//! The hash chain: each line holds the SHA-256 of the line before, and the root row holds that of the last.

use std::collections::HashSet;

use limen_trail::Head;

use super::Event;
use crate::Result;
use crate::store::{BATCH, Db, Value, sql};

/// Stores those of `events` that the trail does not have. `db` must hold the root row, which `head` is from.
pub(crate) async fn append(db: &mut Db, head: &mut Head, events: Vec<Event>) -> Result<()> {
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

fn link(head: &mut Head, event: Event) -> [Value; 9] {
    let (id, time, kind) = (event.id.clone(), event.time, event.kind.clone());
    let [user, by, session] = ["user", "by", "session"].map(|key| Value::from(event.text(key)));
    let line = event.into_line(head.seq + 1, &head.hash);
    head.advance(&line);
    [head.seq.into(), id.into(), time.into(), kind.into(), user, by, session, line.into(), head.hash.clone().into()]
}
