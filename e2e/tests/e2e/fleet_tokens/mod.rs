//! Fleet tokens: rotating them, cutting off those left behind, and coming back.

mod faults;
mod rotation;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use limen_e2e::{Cluster, Options, Process, Run, eventually};
use serde_json::Value;

/// The grant `fleet`, with `more` of its keys.
fn options(more: &str) -> Options {
    let policy = format!("[grant.fleet]\nkind = 'worker'\njoin = 'fleet'\nlabels = {{ pool = 'fleet' }}\n{more}\n");
    Options { policy, ..Options::default() }
}

fn create(cluster: &Cluster, flags: &[&str]) -> String {
    cluster.admin(&["token", "create", "--kind", "worker", "--label", "pool=fleet"]).args(flags).ok().trim().to_owned()
}

fn rotate(cluster: &Cluster, flags: &[&str]) -> Command {
    cluster.admin(&[&["token", "rotate", "fleet"], flags].concat())
}

fn reveal(cluster: &Cluster) -> String {
    cluster.admin(&["token", "reveal", "fleet", "--json"]).json()["token"].as_str().unwrap().to_owned()
}

fn file(cluster: &Cluster, name: &str) -> PathBuf {
    cluster.path(format!("{name}.token"))
}

fn saved(cluster: &Cluster, name: &str) -> String {
    fs::read_to_string(file(cluster, name)).unwrap().trim().to_owned()
}

/// A worker that reads `NAME.token`.
fn worker(cluster: &Cluster, name: &str) -> Command {
    let mut command = cluster.worker(name);
    command.args(["--log-level", "trace", "--token-file"]).arg(file(cluster, name));
    command
}

/// Starts that worker, and waits until it serves.
fn start(cluster: &Cluster, name: &str) -> Process {
    let mut process = cluster.spawn(name, &mut worker(cluster, name));
    process.logs("tunnel open");
    cluster.awaits_worker(name);
    process
}

fn start_with(cluster: &Cluster, name: &str, token: &str) -> Process {
    fs::write(file(cluster, name), format!("{token}\n")).unwrap();
    start(cluster, name)
}

fn kill(cluster: &Cluster, name: &str, worker: Process) {
    drop(worker);
    eventually("the worker to be missed", || cluster.component(name).filter(|it| it["connected"] == false));
}

fn id(cluster: &Cluster, name: &str) -> Value {
    cluster.component(name).unwrap()["id"].clone()
}

/// No log, audit event or database page has any of `tokens`.
fn assert_secret(cluster: &Cluster, tokens: &[&str]) {
    let written = cluster.all_that_is_written();
    for secret in tokens.iter().map(|token| token.split('.').nth(2).unwrap()) {
        assert!(!written.contains(secret));
    }
}
