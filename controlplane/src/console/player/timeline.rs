//! A session's events, as lines that a person can skim.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::cast::Millis;
use crate::Result;
use crate::sessions::Session;
use crate::store::{Db, sql};

/// A page ends with the event that takes it to this many entries, or this much text.
const PAGE: usize = 100;
const PAGE_BYTES: usize = 1 << 20;

#[derive(Serialize)]
pub(super) struct Timeline {
    entries: Vec<Entry>,
    /// The `after` of the next page.
    next: Option<i64>,
}

#[derive(Serialize)]
struct Entry {
    /// Since the session began.
    at: Millis,
    clock: String,
    time: String,
    label: &'static str,
    text: String,
    outcome: String,
    /// Whether something was refused or cut short.
    alarming: bool,
}

pub(super) async fn page(db: &mut Db, session: &Session, after: i64) -> Result<Timeline> {
    let select = "SELECT seq, line FROM audit WHERE session = $1 AND seq > $2 AND type <> 'recording.read'
         ORDER BY seq LIMIT $3";
    let (mut entries, mut last) = (Vec::<Entry>::new(), after);
    for (seq, line) in db.all::<(i64, String)>(sql!(select, &session.id, after, PAGE as u64 + 1)).await? {
        if entries.len() >= PAGE || entries.iter().map(|entry| entry.text.len()).sum::<usize>() >= PAGE_BYTES {
            return Ok(Timeline { entries, next: Some(last) });
        }
        let event: Value = serde_json::from_str(&line).unwrap_or_default();
        match event["queries"].as_array().filter(|queries| !queries.is_empty()) {
            Some(queries) => {
                entries.extend(queries.iter().map(|query| entry("postgres.query", query, session.started)))
            }
            None => entries.push(entry(event["type"].as_str().unwrap_or_default(), &event, session.started)),
        }
        last = seq;
    }
    Ok(Timeline { entries, next: None })
}

/// Only the fields named here are shown: the session's own user reads this too, and is not told a `detail`.
fn entry(kind: &str, event: &Value, started: Timestamp) -> Entry {
    let (label, text, outcome): (_, &[_], &[_]) = match kind {
        "session.start" => ("Started", &[], &[]),
        "session.end" => ("Ended", &[], &["reason"]),
        "session.kill" => ("Killed", &[], &["reason"]),
        "ssh.shell" => ("Shell", &[], &[]),
        "ssh.exec" => ("Command", &["command"], &[]),
        "ssh.subsystem" => ("Subsystem", &["command"], &[]),
        "ssh.exit" | "kubernetes.exit" => ("Exit", &[], &["status", "signal", "error"]),
        "ssh.forward" => ("Forward", &["address"], &["feature"]),
        "ssh.refused" => ("Refused", &["request", "address"], &[]),
        "sftp" => ("File", &["operation", "path", "new_path"], &[]),
        "postgres.query" => ("Query", &["text"], &["action", "name"]),
        "postgres.roles" => ("Roles", &["roles"], &["error"]),
        "postgres.stop" if event["stopped"] == true => ("Stopped", &[], &[]),
        "postgres.stop" => ("Not stopped", &[], &["error"]),
        "kubernetes.attempt" => ("Attempt", &["verb", "path", "command"], &[]),
        "kubernetes.request" => ("Request", &["verb", "path", "command"], &["status", "reason"]),
        "kubernetes.forward" => ("Forward", &["port"], &[]),
        _ => ("Event", &["type"], &[]),
    };
    let time = event["time"].as_str().unwrap_or_default();
    let at = time.parse().map_or(0, |time| since(started, time));
    let goes_on = event["truncated"] == true || event["part"] != event["parts"];
    let cut = if goes_on { "…" } else { "" };
    let alarming = matches!(kind, "session.kill" | "ssh.refused")
        || (kind == "session.end" && event["cause"] != "closed")
        || event["stopped"] == false;
    let masked = if event["masked"] == true { " (a secret is masked)" } else { "" };
    let (text, outcome) = (words(event, text) + cut, words(event, outcome) + masked);
    Entry { at, clock: clock(at), time: time.to_owned(), label, text, outcome, alarming }
}

fn words(event: &Value, keys: &[&str]) -> String {
    let values = keys.iter().filter_map(|key| event.get(key));
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    values.map(word).collect::<Vec<_>>().join(" ")
}

pub(super) fn since(started: Timestamp, time: Timestamp) -> Millis {
    (time.as_millisecond() - started.as_millisecond()).try_into().unwrap_or(0)
}

fn clock(at: Millis) -> String {
    match (at / 3_600_000, at / 60_000 % 60, at / 1000 % 60) {
        (0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
    }
}
