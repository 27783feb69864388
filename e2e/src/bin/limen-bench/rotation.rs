//! Rotating the token of a large fleet.

use std::fs;
use std::time::Instant;

use limen_e2e::{Cluster, Options, Run};

use crate::figure::{Goal, median, report, size, worst};
use crate::swarm::Swarm;

const WORKERS: usize = size(1000, 20);
const ROTATIONS: usize = size(5, 2);

pub(crate) fn measure() {
    let policy = "[grant.fleet]\nkind = 'worker'\njoin = 'fleet'\nlabels = { pool = 'fleet' }\n".to_owned();
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    let swarm = Swarm::start(&cluster, "fleet", WORKERS);
    let times: Vec<_> = (0..ROTATIONS).map(|_| rotate(&cluster, &swarm)).collect();
    let slowest = worst(times.clone());
    let measured = format!("{:.2} s at the median of {ROTATIONS}, for the whole command", median(times));
    report(
        &format!("A rotation reaches {WORKERS} connected workers"),
        &measured,
        slowest,
        Goal::AtMost(5.0),
        "s at worst",
    );
}

/// Seconds until the command has reported that every worker saved the new token.
fn rotate(cluster: &Cluster, swarm: &Swarm) -> f64 {
    let started = Instant::now();
    let report = cluster.admin(&["token", "rotate", "fleet", "--format", "json"]).json();
    let seconds = started.elapsed().as_secs_f64();
    let rotated = report["members"].as_array().unwrap().iter().filter(|member| member["status"] == "rotated");
    assert_eq!(rotated.count(), WORKERS, "after {seconds:.1} s");
    for file in &swarm.token_files {
        assert!(report["token"] == fs::read_to_string(file).unwrap().trim(), "`{}` is behind", file.display());
    }
    seconds
}
