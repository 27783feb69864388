//! The host has the last word, and is never silent about it.

use std::fs;

use limen_e2e::{Cluster, Options, Person, Run, Signal, eventually, keygen, login};
use serde_json::Value;

const LOOPBACK: &str = "allowed_targets = ['127.0.0.1']\n";

/// The person, the audit `event` and the worker's `rejected` line all have `reason`, and a detail that names `value`.
#[track_caller]
fn all_were_told(cluster: &Cluster, terminal: &str, event: &Value, rejected: &str, (reason, value): (&str, &str)) {
    assert_eq!((&event["cause"], &event["rejection_reason"]), (&"local_policy".into(), &reason.into()));
    let detail = event["detail"].as_str().unwrap();
    assert!(detail.contains(value), "`{value}` is not in {event}");
    assert!(terminal.contains(reason) && terminal.contains(detail), "{terminal}");
    let wanted = [rejected, "rejection_reason", reason, "detail", detail];
    let has_all = |line: &str| wanted.iter().all(|text| line.contains(text));
    eventually("the worker's log line", || cluster.worker.log().lines().any(has_all).then_some(()));
}

#[track_caller]
fn is_refused(cluster: &Cluster, person: &Person, why: (&str, &str)) {
    let (logins, earlier) = (cluster.sshd.logins(), cluster.events("session.denied"));
    let terminal = person.ssh("web", "true").fails_with("the worker's local policy rejected this session");
    let denied = cluster.event("session.denied", |denied| !earlier.contains(denied));
    all_were_told(cluster, &terminal, &denied, "rejected session", why);
    assert_eq!(cluster.sshd.logins(), logins);
}

/// After `edit`, a running session ends and a new one is refused, until the file is put right.
#[track_caller]
fn shuts_out(cluster: &Cluster, person: &Person, edit: impl FnOnce(), why: (&str, &str)) {
    let mut shell = person.shell("web");
    let session = cluster.newest_session();
    edit();
    shell.ends_with(why.0);
    let end = cluster.end_of(&session);
    all_were_told(cluster, &shell.0.log(), &end, "rejected running session", why);
    is_refused(cluster, person, why);

    cluster.set_local_policy(LOOPBACK);
    person.ssh("web", "true").ok();
}

#[test]
fn a_target_must_be_in_allowed_targets() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let address = format!("127.0.0.1:{}", cluster.sshd.port);
    let why = ("target_out_of_scope", address.as_str());
    shuts_out(&cluster, &alice, || cluster.set_local_policy("allowed_targets = ['10.0.4.0/24']"), why);

    for text in ["", "allowed_targets = ['127.0.0.1:22']", "allowed_targets = ['0.0.0.0/0']"] {
        cluster.set_local_policy(text);
        is_refused(&cluster, &alice, why);
    }
    cluster.set_local_policy(&format!("\u{feff}# Saved on Windows\r\nallowed_targets = ['{address}']\r\n"));
    alice.ssh("web", "true").ok();
}

#[test]
fn a_denied_principal_cannot_log_in_whatever_git_says() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let deny = |principal: &str| cluster.set_local_policy(&format!("{LOOPBACK}denied_principals = ['{principal}']"));
    deny("someone-else");
    shuts_out(&cluster, &alice, || deny(&login()), ("principal_denied", &format!("`{}`", login())));
}

#[test]
fn a_release_must_carry_one_of_the_hosts_own_signers() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let actual = fs::read_to_string(cluster.path("signing-key.pub")).unwrap();
    let other = keygen("ed25519", &cluster.path("other-key"));
    cluster.set_local_policy(&format!("{LOOPBACK}signers = ['{other}', '{}']", actual.trim()));
    let edit = || cluster.set_local_policy(&format!("{LOOPBACK}signers = ['{other}']"));
    shuts_out(&cluster, &alice, edit, ("signer_not_allowlisted", "release 1"));
}

#[test]
fn a_file_that_is_missing_or_misspelt_refuses_everything() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let why = ("policy_unreadable", "worker.toml");
    shuts_out(&cluster, &alice, || fs::remove_file(cluster.path("worker.toml")).unwrap(), why);
    let misspelt = format!("{LOOPBACK}denied_principles = ['root']");
    shuts_out(&cluster, &alice, || cluster.set_local_policy(&misspelt), why);
    assert!(cluster.worker.log().contains("denied_principles"));

    cluster.set_local_policy(&misspelt);
    cluster.worker("second").args(["--join-token", &cluster.token("workers")]).fails_with("denied_principles");
}

#[test]
fn a_worker_with_no_local_policy_refuses_loopback() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    cluster.worker.stop(Signal::TERM);
    let mut bare = cluster.worker("bare");
    bare.env_remove("LIMEN_LOCAL_POLICY").args(["--join-token", &cluster.token("workers")]);
    cluster.worker = cluster.spawn("bare", &mut bare);
    cluster.awaits_worker("bare");
    is_refused(&cluster, &alice, ("target_out_of_scope", "is loopback"));
}
