//! Which worker carries a session, for whom, and for how long.

use std::fs;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use limen_e2e::{Cluster, Options, Person, Run, Signal, Sshd, allow, eventually, free_port, program, write_at_once};

/// Opens a session, and names the worker that carried it.
#[track_caller]
fn carrier(cluster: &Cluster, person: &Person, resource: &str) -> String {
    person.ssh(resource, "true").ok();
    cluster.sessions()[0]["worker"].as_str().unwrap().to_owned()
}

/// The grants, with these values of `pool` for `workers` and `others`.
fn grants(workers: &str, others: &str) -> String {
    let grant =
        |name, pool| format!("[grant.{name}]\nkind = 'worker'\njoin = 'token'\nlabels = {{ pool = '{pool}' }}\n");
    format!("[grant.proxies]\nkind = 'proxy'\njoin = 'token'\n{}{}", grant("workers", workers), grant("others", others))
}

#[test]
fn a_worker_carries_what_its_grants_labels_say_and_a_commit_relabels_it() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let sandbox = Sshd::start(&cluster.path("sandbox"), free_port(), "");
    let resource = sandbox.resource("sandbox", "dev");
    cluster.apply(&[("policy/grants.toml", &grants("main", "dev")), ("policy/sandbox.toml", &resource)]);
    let ca = |grant| cluster.admin(&["ca", "export", "ssh-user", "--grant", grant]).ok();
    let both = ca("workers") + &ca("others");
    // With both hosts trusting both grants, only routing keeps the workers apart.
    cluster.sshd.trust(&both);
    sandbox.trust(&both);
    let _other = cluster.add_worker("other", "others");
    assert_eq!([carrier(&cluster, &alice, "web"), carrier(&cluster, &alice, "sandbox")], ["worker", "other"]);

    let mut shell = alice.shell("web");
    cluster.apply(&[("policy/grants.toml", &grants("dev", "main"))]);
    shell.ends_with("may not carry `web`");
    assert_eq!([carrier(&cluster, &alice, "web"), carrier(&cluster, &alice, "sandbox")], ["other", "worker"]);
    assert_eq!(cluster.component("worker").unwrap()["labels"]["pool"], "dev");

    cluster.apply(&[("policy/grants.toml", &grants("main", "dev"))]);
    cluster.worker.stop(Signal::TERM);
    alice.ssh("web", "true").fails_with("no worker that may carry `web`");
    assert_eq!(carrier(&cluster, &alice, "sandbox"), "other");
}

#[test]
fn sessions_go_around_a_worker_that_refuses_hangs_or_dies() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let local = cluster.path("second.toml");
    fs::write(&local, "").unwrap();
    let mut second = cluster.worker("second");
    second.args(["--join-token", &cluster.token("workers"), "--local-policy"]).arg(&local);
    let mut second = cluster.spawn("second", &mut second);
    cluster.awaits_worker("second");
    eventually("the second worker to be asked", || {
        assert_eq!(carrier(&cluster, &alice, "web"), "worker");
        second.log().contains("target_out_of_scope").then_some(())
    });

    write_at_once(&local, "allowed_targets = ['127.0.0.1']");
    eventually("the second worker's turn", || (carrier(&cluster, &alice, "web") == "second").then_some(()));
    for signal in [Signal::STOP, Signal::KILL] {
        second.signal(signal);
        // Workers are tried in a random order, so nearly always some of these try the second one first.
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| alice.ssh("web", "true").ok()))));
        assert!(cluster.sessions()[..8].iter().all(|session| session["worker"] == "worker"));
    }
}

#[test]
fn with_no_worker_up_the_person_is_told_and_ls_shows_it() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let shows = |workers: &str| {
        let is_shown = |line: &str| line.starts_with("web") && line.contains(workers);
        eventually(workers, || alice.limen(&["ls"]).ok().lines().any(is_shown).then_some(()));
    };
    shows("1 up");
    cluster.worker.stop(Signal::KILL);
    shows("none up");
    alice.ssh("web", "true").fails_with("no worker that may carry `web`");
    assert_eq!(cluster.event("session.denied", |_| true)["cause"], "no_worker");

    cluster.worker = cluster.spawn("worker", &mut cluster.worker("worker"));
    shows("1 up");
    alice.ssh("web", "true").ok();
}

#[test]
fn a_missing_resource_and_a_forbidden_one_look_the_same_except_to_an_auditor() {
    let policy = allow("all", "*@example.com") + "[deny.bob]\nwho = 'bob@example.com'\non = { env = 'test' }\n";
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    for address in ["bob@example.com", "carol@example.org"] {
        let person = cluster.person(address, &[]);
        let told = |resource| person.ssh(resource, "true").fails_with("policy does not let").replace(resource, "NAME");
        assert_eq!(told("web"), told("nowhere"));
        assert_eq!(person.limen(&["ls", "--format", "json"]).json(), serde_json::json!([]));

        let detail = |resource| {
            cluster.event("session.denied", |it| it["user"] == address && it["resource"] == resource)["detail"].clone()
        };
        assert_ne!(detail("web"), detail("nowhere"));
    }
    assert!(!cluster.worker.log().contains("rejected"));
}

#[test]
fn max_duration_ends_a_session() {
    let policy = allow("alice", "alice@example.com") + "max_duration = '10s'";
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    let alice = cluster.person("alice@example.com", &[]);
    alice.shell("web").ends_with("the session reached its limit of 10s");
    assert_eq!(cluster.event("session.end", |_| true)["cause"], "max_duration");
    alice.ssh("web", "true").ok();
}

#[test]
fn a_rules_until_ends_a_session_and_no_sooner() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let mut shell = alice.shell("web");
    let seconds = UNIX_EPOCH.elapsed().unwrap().as_secs() + 8;
    let until = program("date").args(["-u", "-d", &format!("@{seconds}"), "+until = %FT%TZ"]).ok();
    cluster.apply(&[("policy/test.toml", &(allow("alice", "alice@example.com") + &until))]);

    shell.ends_with("your access by `allow.alice` expired");
    assert!(SystemTime::now() >= UNIX_EPOCH + Duration::from_secs(seconds));
    assert_eq!(cluster.event("session.end", |_| true)["cause"], "expired");
    alice.ssh("web", "true").fails_with("policy does not let");
}

#[test]
fn a_session_ends_with_the_login_that_began_it() {
    let cluster = Cluster::start(Options { policy: allow("alice", "alice@example.com"), ..Options::default() });
    let alice = cluster.person("alice@example.com", &["--ttl", "15s"]);
    alice.shell("web").ends_with("your login expired");
    assert_eq!(cluster.event("session.end", |_| true)["cause"], "login_expired");
    alice.ssh("web", "true").fails_with("expired");
}

#[test]
fn each_of_a_thousand_groups_counts() {
    let groups: Vec<_> = (1..=1000).map(|number| format!("{number:08}-7c1e-4f0a-9d52-3b6e8a41c0f7")).collect();
    let cluster =
        Cluster::start(Options { policy: allow("last", &format!("idp:{}", groups[999])), ..Options::default() });
    let flags: Vec<_> = groups.iter().flat_map(|group| ["--idp-group", group]).collect();
    let alice = cluster.person("alice@example.com", &flags);
    assert_eq!(alice.limen(&["ls", "--format", "json"]).json()[0]["name"], "web");
    let mut shell = alice.shell("web");

    cluster.apply(&[(
        "policy/deny.toml",
        &format!("[deny.middle]\nwho = 'idp:{}'\non = {{ env = 'test' }}", groups[499]),
    )]);
    shell.ends_with("policy does not let alice@example.com reach `web`");
}
