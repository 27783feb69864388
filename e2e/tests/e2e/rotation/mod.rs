//! Replacing each authority, by the commands in `docs/keys.md`.

mod cluster;
mod others;

use std::process::Command;

use limen_e2e::{Cluster, Run, Runbook, eventually};
use serde_json::Value;

/// One of the page's blocks, as the admin.
fn step(cluster: &Cluster, book: &Runbook, heading: &str, nth: usize) -> Command {
    let mut step = book.step(heading, nth);
    step.env("LIMEN_HOME", &cluster.admin.home).current_dir(cluster.path(""));
    step
}

fn rotate(cluster: &Cluster, words: &str) -> Command {
    let mut command = cluster.admin(&["ca", "rotate"]);
    command.args(words.split(' '));
    command
}

fn status(cluster: &Cluster, authority: &str) -> Value {
    let all = cluster.admin(&["ca", "status", "--format", "json"]).json();
    all.as_array().unwrap().iter().find(|it| it["authority"] == authority).unwrap().clone()
}

#[track_caller]
fn comes_to_fail(command: impl Fn() -> Command, text: &str) {
    eventually(&format!("a failure with `{text}`"), || {
        Some(command().run()).filter(|ran| !ran.status.success() && ran.stderr.contains(text))
    });
}
