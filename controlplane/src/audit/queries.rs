//! The events of a PostgreSQL session. `postgres.query` is the one event that holds a list of things done.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use limen_schemas::wire::{PostgresQueries, PostgresQuery, PostgresRoles, PostgresStop};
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
    let masked = stretch.queries.iter().any(|query| query.masked);
    Ok(event
        .with("queries", queries)
        .with("truncated", truncated.then_some(true))
        .with("masked", masked.then_some(true)))
}

pub(super) fn describe_roles(reached: &PostgresRoles) -> Result<Event> {
    if reached.encoded_len() > MAX_BYTES {
        return Err(Status::invalid_argument(format!("an event may hold {MAX_BYTES} bytes of roles at most")));
    }
    Ok(Event::new("postgres.roles")
        .with("roles", reached.error.is_none().then(|| reached.roles.clone()))
        .with("error", reached.error.as_deref())
        .with("truncated", reached.truncated.then_some(true)))
}

pub(super) fn describe_stop(stop: &PostgresStop) -> Event {
    Event::new("postgres.stop").with("stopped", stop.error.is_none()).with("error", stop.error.as_deref())
}

fn entry(query: &PostgresQuery, earliest: Timestamp, now: Timestamp) -> Value {
    let time = Timestamp::from_millisecond(query.time_ms).unwrap_or(now).max(earliest).min(now);
    let texts = [
        ("time", format!("{time:.3}")),
        ("action", query.action().to_string()),
        ("name", query.name.clone()),
        ("text", query.text.clone() + &*String::from_utf8_lossy(&query.raw_text)),
        ("text_base64", BASE64_STANDARD.encode(&query.raw_text)),
    ];
    let numbers = [("part", query.part), ("parts", query.parts)];
    let marks = [("truncated", query.truncated), ("masked", query.masked)];
    let mut fields = Map::new();
    fields.extend(texts.into_iter().filter(|(_, text)| !text.is_empty()).map(field));
    fields.extend(numbers.into_iter().filter(|(_, number)| *number > 0).map(field));
    fields.extend(marks.into_iter().filter(|(_, is_set)| *is_set).map(field));
    fields.into()
}

fn field((key, value): (&str, impl Into<Value>)) -> (String, Value) {
    (key.into(), value.into())
}
