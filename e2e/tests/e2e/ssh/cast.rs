//! A recording as a reader of asciicast sees it.

use std::process::Command;

use limen_e2e::{Cluster, Ran, Run};
use serde_json::Value;

/// A recording that is valid asciicast v2.
pub(crate) struct Cast {
    pub(crate) text: String,
    pub(crate) header: Value,
    /// Its session's `session.end`.
    pub(crate) end: Value,
    events: Vec<(f64, char, String)>,
}

impl Cast {
    /// Waits for the session to end.
    #[track_caller]
    pub(crate) fn of(cluster: &Cluster, session: &str) -> Self {
        let end = cluster.end_of(session);
        let text = cluster.admin.limen(&["play", session, "--format", "asciicast"]).ok();
        let (header, events) = text.split_once('\n').unwrap();
        let header: Value = serde_json::from_str(header).unwrap();
        let events: Vec<(f64, char, String)> = events.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(header["version"] == 2 && header["width"].is_u64() && header["height"].is_u64(), "{header}");
        assert!(events.is_sorted_by_key(|(at, ..)| *at) && events.iter().all(|(_, code, _)| "oimr".contains(*code)));
        Self { text, header, end, events }
    }

    /// Runs a command that opens one session.
    #[track_caller]
    pub(crate) fn feeding(cluster: &Cluster, command: &mut Command, input: &[u8]) -> (Ran, Self) {
        let ran = command.feed(input);
        (ran, Self::of(cluster, &cluster.newest_session()))
    }

    pub(crate) fn all(&self, code: char) -> Vec<&str> {
        self.events.iter().filter(|event| event.1 == code).map(|event| event.2.as_str()).collect()
    }

    pub(crate) fn input(&self) -> String {
        self.all('i').concat()
    }

    pub(crate) fn output(&self) -> String {
        self.all('o').concat()
    }

    /// The first marker that has `text`.
    #[track_caller]
    pub(crate) fn marks(&self, text: &str) -> &str {
        let marks = self.all('m');
        marks.iter().find(|mark| mark.contains(text)).unwrap_or_else(|| panic!("no `{text}` in {marks:?}"))
    }
}

/// The bytes that a recording's text stands for, as the manual says to get them.
pub(crate) fn original(text: &str) -> Vec<u8> {
    let bytes = |it: char| if it >= '\u{10ff80}' { vec![it as u8] } else { it.to_string().into_bytes() };
    text.chars().flat_map(bytes).collect()
}

/// The hash that `session` would have recorded for `bytes`.
#[track_caller]
pub(crate) fn hash(cluster: &Cluster, session: &Value, bytes: &[u8]) -> String {
    std::fs::write(cluster.path("candidate"), bytes).unwrap();
    let mut hash = cluster.control_plane();
    hash.args(["hash", session.as_str().unwrap()]).arg(cluster.path("candidate")).ok().trim().to_owned()
}
