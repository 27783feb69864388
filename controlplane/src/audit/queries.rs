//! `postgres.query`, the one event that holds a list of things done.

use jiff::Timestamp;
use limen_schemas::wire::{PostgresQueries, PostgresQuery};
use prost::Message;
use serde_json::{Map, Value};
use tonic::Status;

use super::Event;
use crate::Result;

/// More than a worker puts in one event, and little enough for any reader of the trail.
const MAX_QUERIES: usize = 1024;
const MAX_BYTES: usize = 64 << 10;

pub(super) fn describe(stretch: &PostgresQueries, earliest: Timestamp) -> Result<Event> {
    if stretch.queries.len() > MAX_QUERIES || stretch.encoded_len() > MAX_BYTES {
        let message = format!("an event may hold {MAX_QUERIES} queries and {MAX_BYTES} bytes at most");
        return Err(Status::invalid_argument(message));
    }
    let event = Event::new("postgres.query");
    let queries: Vec<_> = stretch.queries.iter().map(|query| entry(query, earliest, event.time())).collect();
    let truncated = stretch.queries.iter().any(|query| query.truncated);
    Ok(event.with("queries", queries).with("truncated", truncated.then_some(true)))
}

fn entry(query: &PostgresQuery, earliest: Timestamp, now: Timestamp) -> Value {
    let time = Timestamp::from_millisecond(query.time_ms).unwrap_or(now).max(earliest).min(now);
    let texts = [
        ("time", format!("{time:.3}")),
        ("action", query.action().to_string()),
        ("name", query.name.clone()),
        ("text", query.text.clone()),
    ];
    let texts = texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key.into(), text.into()));
    texts.chain(query.truncated.then(|| ("truncated".into(), true.into()))).collect::<Map<_, _>>().into()
}
