//! Two control planes on one PostgreSQL, and two proxies behind HAProxy.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use limen_e2e::{
    Cluster, Link, Middlebox, Options, Person, Postgres, Process, Run, Signal, Web, allow, eventually, free_port,
};
use tempfile::TempDir;

/// Also what a proxy thinks of a control plane of which it has said nothing.
const READY: &str = "ready again";

const FLEET: &str = "[grant.fleet]\nkind = 'worker'\njoin = 'fleet'\nlabels = { pool = 'fleet' }\n";

/// The cluster's own control plane and proxy are the first of each pair.
struct Pairs {
    cluster: Cluster,
    alice: Person,
    replica: Process,
    replica_port: u16,
    second: Process,
    second_port: u16,
    _haproxy: Middlebox,
    postgres: Postgres,
}

#[derive(Clone, Copy, PartialEq)]
enum Wiring {
    /// Each proxy knows only its own control plane, so that a test knows which one did what.
    Apart,
    Crossed,
}

impl Pairs {
    fn start(wiring: Wiring) -> Self {
        let (postgres, [replica_port, second_port, front]) = (Postgres::start(), [(); 3].map(|()| free_port()));
        let mut cluster = Cluster::start(Options {
            policy: allow("alice", "alice@example.com") + FLEET,
            control_plane: vec![("LIMEN_DATABASE_URL", postgres.url())],
            replica_ports: if wiring == Wiring::Crossed { vec![replica_port] } else { Vec::new() },
            ..Options::default()
        });
        // Before there is a second proxy, in search of which it would keep opening tunnels to the first.
        cluster.worker.stop(Signal::TERM);
        let replica = cluster.start_replica("replica", replica_port);
        let mut second = cluster.proxy("second", second_port);
        if wiring == Wiring::Apart {
            second.env("LIMEN_CONTROL_PLANE_ADDR", format!("127.0.0.1:{replica_port}"));
        }
        let mut second = cluster.spawn("second", second.args(["--join-token", &cluster.token("proxies")]));
        second.logs("listening");

        let config = format!(
            "global\n maxconn 256\nlisten limen\n mode tcp\n timeout connect 10s\n timeout client 10m\n \
             timeout server 10m\n bind 127.0.0.1:{front}\n server a 127.0.0.1:{}\n server b 127.0.0.1:{second_port}\n",
            cluster.proxy_port
        );
        let haproxy = Middlebox::haproxy(&cluster.path("haproxy.conf"), &config, front);

        let (front, before) = (format!("localhost:{front}"), cluster.proxy.log().matches("tunnel open").count());
        cluster.worker = cluster.spawn("worker", cluster.worker("worker").args(["--proxy-addr", &front]));
        second.logs("tunnel open");
        cluster.proxy.logs_times("tunnel open", before + 1);
        let alice = cluster.person("alice@example.com", &["--proxy", &front]);
        Self { cluster, alice, replica, replica_port, second, second_port, _haproxy: haproxy, postgres }
    }

    fn port(&self, which: usize) -> u16 {
        [self.cluster.control_port, self.replica_port][which]
    }

    fn control_plane(&mut self, which: usize) -> &mut Process {
        if which == 0 { &mut self.cluster.control_plane } else { &mut self.replica }
    }

    fn start_again(&mut self, which: usize) {
        *self.control_plane(which) = match which {
            0 => self.cluster.start_control_plane(),
            _ => self.cluster.start_replica("replica", self.replica_port),
        };
        self.proxies_say(which, READY);
    }

    /// Waits until `verdict` is the last that each proxy has logged of a control plane.
    #[track_caller]
    fn proxies_say(&self, which: usize, verdict: &str) {
        let address = format!("address=\"127.0.0.1:{}\"", self.port(which));
        for proxy in [&self.cluster.proxy, &self.second] {
            let last = || proxy.log().lines().rfind(|line| line.contains(&address)).map(str::to_owned);
            eventually(verdict, || last().unwrap_or(READY.into()).find(verdict));
        }
    }

    /// With no second try, and often enough to pass through each proxy.
    #[track_caller]
    fn serves(&self) {
        for _ in 0..2 {
            self.alice.ssh("web", "true").ok();
            self.cluster.admin(&["locks"]).ok();
        }
    }

    /// Whatever was in flight when something failed.
    #[track_caller]
    fn has_one_end_for_each_start(&self) {
        let sessions = |kind| {
            let mut ids = Vec::from_iter(self.cluster.events(kind).iter().map(|event| event["session"].to_string()));
            ids.sort();
            ids
        };
        let starts = sessions("session.start");
        eventually("one end for each start", || (sessions("session.end") == starts).then_some(()));
        assert!(starts.is_sorted_by(|a, b| a < b), "a session started twice");
        assert!(self.cluster.sshd.logins() <= starts.len());
        self.cluster.admin(&["audit", "verify"]).ok();
    }
}

/// Runs `fault` while `person` starts one session after another. Returns what they were told of those that failed.
fn under_load(person: &Person, fault: impl FnOnce()) -> Vec<String> {
    let (done, tried) = (AtomicBool::new(false), AtomicUsize::new(0));
    let one_more = || {
        let before = tried.load(SeqCst);
        eventually("another session", || (tried.load(SeqCst) > before).then_some(()));
    };
    std::thread::scope(|scope| {
        let sessions = scope.spawn(|| {
            let runs = std::iter::from_fn(|| (!done.load(SeqCst)).then(|| person.ssh("web", "echo output").run()));
            let counted = runs.take(1000).inspect(|_| _ = tried.fetch_add(1, SeqCst));
            counted.filter(|ran| !ran.status.success()).map(|ran| ran.stderr).collect()
        });
        one_more();
        fault();
        one_more();
        done.store(true, SeqCst);
        sessions.join().unwrap()
    })
}

/// Returns the folder of a certificate job whose reload has begun, and ends only when the file `go` appears there.
fn start_job(cluster: &Cluster) -> TempDir {
    let tls = TempDir::new().unwrap();
    let folder = tls.path().display();
    let wait = format!("cd {folder}; touch began; while [ -e began -a ! -e go ]; do sleep 0.2; done");
    let local = format!(
        "allowed_targets = ['127.0.0.1']\ncertificate_targets = ['pay.internal']\nallowed_paths = ['{folder}']\n\
         command_timeout = '5m'\n[allowed_commands]\nwait = ['/bin/sh', '-c', '{wait}']\n"
    );
    cluster.set_local_policy(&local);
    let table = format!(
        "[certificate.api]\nvia = {{ pool = 'main' }}\ndns_names = ['api.pay.internal']\nreload = 'wait'\n\
         key_path = '{folder}/key.pem'\ncert_path = '{folder}/cert.pem'\n"
    );
    cluster.apply(&[("policy/api.toml", &table)]);
    eventually("the reload to begin", || tls.path().join("began").exists().then_some(()));
    tls
}

#[test]
fn what_is_done_through_one_control_plane_holds_at_the_other() {
    let Pairs { cluster, second_port, .. } = &Pairs::start(Wiring::Apart);
    let there = format!("localhost:{second_port}");
    let token = cluster.token("fleet");
    let _members =
        [("here", format!("localhost:{}", cluster.proxy_port)), ("there", there.clone())].map(|(name, proxy)| {
            let member =
                cluster.spawn(name, cluster.worker(name).args(["--join-token", &token, "--proxy-addr", &proxy]));
            cluster.awaits_worker(name);
            member
        });
    let report = cluster.admin(&["token", "rotate", "fleet"]).ok();
    assert_eq!(report.matches("rotated in memory only").count(), 2, "{report}");

    cluster.apply(&[("policy/bob.toml", &allow("bob", "bob@example.com"))]);
    for name in ["proxy", "second", "worker", "here", "there"] {
        assert_eq!(cluster.component(name).unwrap()["serial"], 2, "{name}");
    }
    let bob = cluster.person("bob@example.com", &["--proxy", &there]);
    let mut shell = bob.shell("web");
    shell.types("echo on the re''cord\n");
    shell.0.logs("on the record");
    let web = Web::enter(&bob);
    let elsewhere = Web { origin: format!("https://localhost:{}", cluster.proxy_port), ..web.clone() };
    elsewhere.get("/console/").says(200, "bob@example.com");

    let auditor = cluster.person(limen_e2e::ADMIN, &["--proxy", &there]);
    let mut following = cluster.spawn("following", &mut auditor.limen(&["admin", "audit", "--follow"]));
    following.logs("session.start");
    let admin = cluster.person(limen_e2e::ADMIN, &[]);
    admin.limen(&["admin", "lock", "bob@example.com"]).ok();
    shell.ends_with("is locked");
    following.logs("user.lock");
    assert_ne!(web.get("/console/").status, 200);

    let session = cluster.event("session.end", |_| true)["session"].as_str().unwrap().to_owned();
    for proxy in [&there, &format!("localhost:{}", cluster.proxy_port)] {
        let admin = cluster.person(limen_e2e::ADMIN, &["--proxy", proxy]);
        assert!(admin.limen(&["play", &session]).ok().contains("on the record"));
    }
}

/// Each fault strikes one and then the other, which by then has every connection.
#[test]
fn a_control_plane_can_stop_or_die_without_ending_a_session_or_a_job() {
    let mut pairs = Pairs::start(Wiring::Crossed);
    let (alice, mut shell) = (pairs.cluster.person("alice@example.com", &[]), pairs.alice.shell("web"));
    pairs.proxies_say(1, READY);
    let tls = start_job(&pairs.cluster);
    for signal in [Signal::TERM, Signal::KILL] {
        for which in [0, 1] {
            let failures = under_load(&alice, || {
                assert_eq!(pairs.control_plane(which).stop(signal).success(), signal == Signal::TERM);
            });
            assert_eq!(failures, [""; 0]);
            pairs.proxies_say(which, "passing over");
            shell.answers();
            pairs.start_again(which);
        }
    }
    fs::write(tls.path().join("go"), "").unwrap();
    pairs.cluster.event("job.succeeded", |_| true);
    assert_eq!(["job.dispatch", "job.issue"].map(|kind| pairs.cluster.events(kind).len()), [1, 1]);

    pairs.cluster.admin(&["lock", "alice@example.com"]).ok();
    shell.ends_with("is locked");
    pairs.has_one_end_for_each_start();
}

#[test]
fn a_control_plane_that_hangs_or_loses_the_database_is_passed_over() {
    let mut pairs = Pairs::start(Wiring::Crossed);
    let mut shell = pairs.alice.shell("web");
    let link = Link::to(&[pairs.postgres.port]);
    pairs.replica.stop(Signal::TERM);
    pairs.proxies_say(1, "passing over");
    let mut replica = pairs.cluster.replica("replica", pairs.replica_port);
    replica.env("LIMEN_DATABASE_URL", format!("postgres://limen@127.0.0.1:{}/postgres", link.port));
    pairs.replica = pairs.cluster.spawn("replica", &mut replica);
    pairs.proxies_say(1, READY);

    pairs.cluster.control_plane.signal(Signal::STOP);
    pairs.proxies_say(0, "moving connections");
    pairs.serves();
    pairs.cluster.apply(&[]);
    pairs.cluster.control_plane.signal(Signal::CONT);
    pairs.proxies_say(0, READY);

    drop(link);
    pairs.proxies_say(1, "moving connections");
    pairs.serves();
    shell.answers();
    pairs.cluster.admin(&["lock", "alice@example.com"]).ok();
    shell.ends_with("is locked");
    pairs.has_one_end_for_each_start();
}
