//! The commands that people and admins type.

mod host;

use limen_e2e::{Cluster, Options, Run, allow};

#[test]
fn a_commit_grants_a_recorded_session_and_a_revert_cuts_it() {
    let cluster = Cluster::start(Options::default());
    let alice = cluster.person("alice@example.com", &[]);
    alice.ssh("web", "true").fails_with("policy does not let alice@example.com reach `web`");

    cluster.apply(&[("policy/alice.toml", &allow("alice", "alice@example.com"))]);
    let commit = cluster.git(&["rev-parse", "HEAD"]).ok();
    let mut shell = alice.shell("web");
    shell.types("echo on the re''cord\n");
    shell.0.logs("on the record");

    cluster.git(&["revert", "--no-edit", "HEAD"]).ok();
    cluster.in_repo(&["apply", "--yes"]).ok();
    shell.ends_with("policy does not let alice@example.com reach `web`");

    let start = cluster.event("session.start", |_| true);
    assert_eq!((&start["commit"], &start["rule"]), (&commit.trim().into(), &"allow.alice".into()));
    assert_eq!(cluster.event("session.end", |end| end["session"] == start["session"])["cause"], "not_allowed");
    assert!(cluster.play(start["session"].as_str().unwrap()).contains("on the record"));
    cluster.admin(&["audit", "verify"]).ok();
    let misspelt = cluster.admin(&["audit", "--type", "sesion.start"]).run();
    assert!(misspelt.stdout.is_empty() && misspelt.stderr.starts_with("No event matches."), "{misspelt}");
}
