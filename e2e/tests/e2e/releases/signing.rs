//! Signing and applying with the real commands.

use std::fs;
use std::process::Command;

use limen_e2e::{Cluster, Options, Process, Run, Signal, allow, eventually, keygen, program};

#[test]
fn two_signers_meet_a_threshold_and_an_absent_worker_follows_their_keys_through_the_chain() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let [ann, ben, cy] = [("ann", "ed25519"), ("ben", "ecdsa"), ("cy", "rsa")]
        .map(|(name, kind)| format!("{name} = '{}'\n", keygen(kind, &cluster.path(name))));
    let settings = |threshold, keys: &[&str]| {
        format!("format = 1\ncluster = 'test'\n[signing]\nthreshold = {threshold}\n[signing.keys]\n{}", keys.concat())
    };
    cluster.worker.stop(Signal::TERM);

    cluster.commit(&[("limen.toml", &settings(2, &[&ann, &ben]))]);
    signed_by(&cluster, &["signing-key", "ann"]).fails_with("2 of the new keys must sign it too");
    signed_by(&cluster, &["signing-key", "ann", "ben"]).ok();

    cluster.commit(&[("limen.toml", &settings(1, &[&cy]))]);
    signed_by(&cluster, &["ann", "ann", "cy"]).fails_with("signed by 1 of the 2 distinct signing keys");
    signed_by(&cluster, &["ann", "ben", "cy"]).ok();

    cluster.commit(&[("policy/test.toml", &allow("bob", "bob@example.com"))]);
    signed_by(&cluster, &["signing-key", "ann", "ben"]).fails_with("not one of the cluster's signing keys");
    signed_by(&cluster, &["cy"]).ok();

    cluster.worker = cluster.spawn("worker", &mut cluster.worker("worker"));
    eventually("the worker to catch up", || cluster.component("worker").filter(|worker| worker["serial"] == 4));
    cluster.awaits_worker("worker");
    cluster.person("bob@example.com", &[]).ssh("web", "true").ok();
    alice.ssh("web", "true").fails_with("policy does not let");
}

#[test]
fn a_key_held_only_by_ssh_agent_signs() {
    let cluster = Cluster::start(Options::default());
    let socket = cluster.path("agent");
    let mut agent = cluster.spawn("agent", program("ssh-agent").arg("-D").arg("-a").arg(&socket));
    eventually("the agent", || (agent.is_running() && socket.exists()).then_some(()));
    let add = |key| program("ssh-add").env("SSH_AUTH_SOCK", &socket).arg(cluster.path(key)).ok();
    let mut apply = cluster.in_repo(&["apply", "--yes"]);
    apply.env_remove("LIMEN_SIGNING_KEY").env("SSH_AUTH_SOCK", &socket);
    cluster.commit(&[]);

    keygen("ed25519", &cluster.path("unrelated"));
    add("unrelated");
    apply.fails_with("no signing key");

    add("signing-key");
    fs::remove_file(cluster.path("signing-key")).unwrap();
    assert!(apply.ok().contains("Release 2 is live"));
}

#[test]
fn of_two_applies_from_one_base_one_wins_and_the_loser_needs_to_supersede_it() {
    let cluster = Cluster::start(Options::default());
    let rivals = ["alice", "bob"].map(|name| {
        cluster.git(&["switch", "-q", "-c", name, "main"]).ok();
        cluster.commit(&[("policy/test.toml", &allow(name, &format!("{name}@example.com")))]);
        name
    });
    let racing = rivals.map(|name| cluster.spawn(name, &mut cluster.in_repo(&["apply", "--yes", "--rev", name])));
    let (won, lost): (Vec<_>, Vec<_>) = racing.into_iter().zip(rivals).map(finish).partition(|(won, ..)| *won);
    let ([_], [(_, told, loser)]) = (&won[..], &lost[..]) else { panic!("won: {won:?}; lost: {lost:?}") };
    assert!(told.contains("is stale"), "{told}");

    for older in [loser, "main"] {
        cluster.in_repo(&["apply", "--yes", "--rev", older]).fails_with("`--supersede 2`");
    }
    cluster.in_repo(&["apply", "--yes", "--rev", "main", "--supersede", "1"]).fails_with("release 2 is live, not 1");
    assert_eq!(cluster.events("release.publish").len(), 2);
    cluster.in_repo(&["apply", "--yes", "--rev", "main", "--supersede", "2"]).ok();
    let event = cluster.event("release.publish", |event| event["serial"] == 3);
    let main = cluster.git(&["rev-parse", "main"]).ok();
    assert_eq!((&event["supersedes"], &event["commit"]), (&2.into(), &main.trim().into()));
}

#[test]
fn waiting_for_a_release_names_a_worker_that_is_paused() {
    let mut cluster = Cluster::start(Options::default());
    cluster.commit(&[]);
    cluster.worker.signal(Signal::STOP);
    let told = cluster.in_repo(&["apply", "--yes", "--wait", "--wait-timeout", "2s"]).fails_with("release 2 is live");
    assert!(told.contains("`worker` (at release 1)"), "{told}");
    cluster.worker.signal(Signal::CONT);
    assert!(cluster.in_repo(&["apply", "--yes", "--wait"]).ok().contains("already live"));
}

/// Compiles, has each of `keys` sign in turn, and gives the command that applies the file.
fn signed_by(cluster: &Cluster, keys: &[&str]) -> Command {
    let file = cluster.path("next.release");
    cluster.in_repo(&["compile", "--out"]).arg(&file).ok();
    for key in keys {
        cluster.in_repo(&["sign"]).arg(&file).arg("--key").arg(cluster.path(key)).ok();
    }
    let mut apply = cluster.in_repo(&["apply", "--yes"]);
    apply.env_remove("LIMEN_SIGNING_KEY").arg(file);
    apply
}

fn finish((mut apply, name): (Process, &str)) -> (bool, String, &str) {
    (apply.exit().success(), apply.log(), name)
}
