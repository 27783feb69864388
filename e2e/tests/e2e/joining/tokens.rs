//! Making tokens, and spending them.

use std::fs;

use limen_e2e::{ADMIN, Cluster, Options, Process, Run, eventually, free_port, program};
use serde_json::Value;

use super::{INVALID, gives_up};

/// Neither a log nor the audit trail nor the control plane's database may hold any of `tokens`.
#[track_caller]
fn assert_kept_secret(cluster: &Cluster, tokens: &[&str], also_said: &str) {
    let said = cluster.all_that_is_written() + also_said;
    for token in tokens {
        assert!(!said.contains(token.trim().rsplit('.').next().unwrap()), "`{token}` was given away");
    }
}

fn listed(cluster: &Cluster) -> Vec<Value> {
    serde_json::from_value(cluster.admin(&["token", "list", "--format", "json"]).json()).unwrap()
}

#[test]
fn a_token_joins_one_worker_however_it_was_saved_and_is_never_shown() {
    let control_plane = vec![("LIMEN_LOG_LEVEL", "trace".into())];
    let cluster = Cluster::start(Options { control_plane, ..Options::default() });
    for (name, before, after) in [("unix", "", "\n"), ("crlf", "", "\r\n"), ("bom", "\u{feff}", "\r\n")] {
        let (token, file) = (cluster.token("workers"), cluster.path(format!("{name}.token")));
        fs::write(&file, format!("{before}{token}{after}")).unwrap();
        let _worker = cluster.spawn(name, cluster.worker(name).arg("--log-level=trace").arg("--token-file").arg(file));
        cluster.awaits_worker(name);
        let event = cluster.event("worker.enroll", |event| event.to_string().contains(&format!("\"{name}\"")));
        assert_eq!(event["token_type"], "single-use");
        assert_kept_secret(&cluster, &[&token], "");
    }

    let token = cluster.token("workers");
    let _worker = cluster.spawn("variable", cluster.worker("variable").env("LIMEN_JOIN_TOKEN", &token));
    cluster.awaits_worker("variable");
    let line = cluster.component("variable").unwrap();
    assert_eq!(
        (&line["kind"], &line["tunnels"], &line["labels"]["pool"]),
        (&"worker".into(), &2.into(), &"main".into())
    );
    let help = cluster.worker("variable").env("LIMEN_JOIN_TOKEN", &token).arg("--help").ok();
    assert_kept_secret(&cluster, &[&token], &help);
}

#[test]
fn every_bad_token_gets_the_same_words_and_only_the_audit_trail_says_why() {
    let (cluster, other) = (Cluster::start(Options::default()), Cluster::start(Options::default()));
    let revoked = cluster.token("workers");
    cluster.admin(&["token", "revoke", listed(&cluster)[0]["name"].as_str().unwrap()]).ok();
    let expired = cluster.admin(&["token", "create", "--kind", "worker", "--ttl", "1s"]).ok();
    eventually("the token to expire", || listed(&cluster).is_empty().then_some(()));
    let spent = cluster.token("workers");
    let _first = cluster.spawn("first", cluster.worker("first").args(["--join-token", &spent]));
    cluster.awaits_worker("first");
    let (for_proxy, for_worker, foreign) = (cluster.token("proxies"), cluster.token("workers"), other.token("workers"));

    let mut said = String::new();
    for (token, truth) in [
        (&*spent, Some("was already used")),
        (&expired, Some("has expired")),
        (&revoked, Some("was revoked")),
        (&for_proxy, Some("is for a proxy")),
        (&for_worker[..for_worker.len() - 1], Some("is unknown")),
        // These are never sent, since nothing shows the server to be the control plane that they are for.
        (&foreign, None),
        ("gar\u{1b}bage", None),
    ] {
        said += &gives_up(cluster.worker("late").args(["--join-token", token]), INVALID);
        if let Some(truth) = truth {
            assert!(!said.contains(truth), "{said}");
            cluster.event("enroll.refused", |event| event["reason"].as_str().unwrap().contains(truth));
        }
    }
    said += &gives_up(cluster.proxy("late-proxy", free_port()).args(["--join-token", &for_worker]), INVALID);
    assert_eq!(cluster.events("worker.enroll").len(), 2);
    assert_kept_secret(&cluster, &[&spent, &expired, &revoked, &for_proxy, &for_worker, &foreign], &said);

    // Refusals spoil neither the data folder nor a token that was only in the wrong hands.
    let _late = cluster.spawn("late", cluster.worker("late").args(["--join-token", &for_worker]));
    cluster.awaits_worker("late");
}

#[test]
fn of_fifty_workers_that_race_for_a_token_exactly_one_joins() {
    let cluster = Cluster::start(Options::default());
    let token = cluster.token("workers");
    let start = |name: String| cluster.spawn(&name, cluster.worker(&name).args(["--join-token", &token]));
    let mut racers: Vec<Process> = (0..50).map(|n| start(format!("racer-{n}"))).collect();
    eventually("all but one to give up", || {
        racers.retain_mut(|racer| {
            let lost = !racer.is_running();
            assert!(!lost || racer.exit().code() == Some(1) && racer.log().contains(INVALID));
            !lost
        });
        (racers.len() <= 1).then_some(())
    });
    racers.first_mut().expect("a winner").logs("tunnel open");
    assert_eq!(cluster.events("worker.enroll").iter().filter(|it| it.to_string().contains("racer-")).count(), 1);
}

#[test]
fn a_static_token_joins_many_of_its_own_kind_once_they_know_the_cluster() {
    let (workers, proxies) = ("workers-0123456789abcdef", "proxies-0123456789abcdef");
    let control_plane = vec![("LIMEN_STATIC_JOIN_TOKEN", format!("worker:{workers},proxy:{proxies}"))];
    let cluster = Cluster::start(Options { control_plane, ..Options::default() });
    let ca = cluster.path("ca.pem");
    fs::write(&ca, format!("\u{feff}{}", cluster.admin(&["ca", "export", "cluster"]).ok().replace('\n', "\r\n")))
        .unwrap();
    let mut openssl = program("openssl");
    let pin = openssl.args(["x509", "-noout", "-fingerprint", "-sha256", "-in"]).arg(&ca).ok();
    let pin = pin.trim().split_once('=').unwrap().1;
    let worker = |name, token| {
        let mut worker = cluster.worker(name);
        worker.env("LIMEN_JOIN_TOKEN", token);
        worker
    };

    let mut said = gives_up(worker("one", workers).args(["--ca-pin", pin]), "the live policy has none");
    let grants = "[grant.any-worker]\nkind = 'worker'\njoin = 'static'\nlabels = { pool = 'main' }\n\
                  [grant.any-proxy]\nkind = 'proxy'\njoin = 'static'\n";
    cluster.apply(&[("policy/static.toml", grants)]);
    said += &gives_up(&mut worker("one", workers), "pass --ca-file or --ca-pin");
    said += &gives_up(worker("one", workers).args(["--ca-pin", &"0".repeat(64)]), "--ca-pin is not this cluster's");
    let not_the_ca = cluster.path("worker/identity/certificate.pem");
    said += &gives_up(worker("one", workers).arg("--ca-file").arg(not_the_ca), "--ca-file is not this cluster's");
    said += &gives_up(worker("one", proxies).args(["--ca-pin", pin]), INVALID);
    said += &gives_up(worker("one", "a-guess").args(["--ca-pin", pin]), INVALID);

    let _one = cluster.spawn("one", worker("one", workers).args(["--ca-pin", pin]));
    let _two = cluster.spawn("two", worker("two", workers).env("LIMEN_CA_FILE", &ca));
    cluster.awaits_worker("one");
    cluster.awaits_worker("two");
    let mut proxy = cluster.proxy("edge", free_port());
    cluster.spawn("edge", proxy.args(["--join-token", proxies, "--ca-file"]).arg(&ca)).logs("listening");
    let statics = |kind| cluster.events(kind).iter().filter(|event| event["token_type"] == "static").count();
    assert_eq!((statics("worker.enroll"), statics("proxy.enroll")), (2, 1));
    assert_kept_secret(&cluster, &[workers, proxies], &said);
}

#[test]
fn a_proxy_gets_only_the_names_that_its_token_allows_and_workers_check_them() {
    let cluster = Cluster::start(Options::default());
    let token = cluster.admin(&["token", "create", "--kind", "proxy", "--dns-name", "edge.example.com"]).ok();
    let port = free_port();
    let proxy = |names| {
        let mut proxy = cluster.proxy("edge", port);
        proxy.args(["--join-token", &token, "--dns-name", names]);
        proxy
    };
    gives_up(&mut proxy("localhost,bank.example.com"), "DNS name bank.example.com is not allowed by this join token");
    let mut edge = cluster.spawn("edge", &mut proxy("edge.example.com"));
    edge.logs("listening");

    let mut worker = cluster.worker("far");
    worker.args(["--proxy-addr", &format!("127.0.0.1:{port}"), "--join-token", &cluster.token("workers")]);
    let mut misled = cluster.spawn("far", &mut worker);
    misled.logs("tunnel failed; reconnecting");
    misled.logs("cannot trust 127.0.0.1");
    assert!(!misled.log().contains("tunnel open"));
    drop(misled);
    let _far = cluster.spawn("far", worker.args(["--proxy-name", "edge.example.com"]));
    cluster.awaits_worker("far");
}

#[test]
fn policy_says_who_may_mint_which_token_and_for_how_long() {
    let policy = "[grant.pay]\nkind = 'worker'\njoin = 'token'\nlabels = { pool = 'pay' }\n\
                  minters = ['idp:SRE']\nmax_ttl = '20m'\n";
    let cluster = Cluster::start(Options { policy: policy.into(), ..Options::default() });
    let (sre, bob) =
        (cluster.person("sre@example.com", &["--idp-group", "SRE"]), cluster.person("bob@example.com", &[]));
    let create = |flags: &[&'static str]| [&["admin", "token", "create", "--kind", "worker"], flags].concat();

    let token = sre.limen(&create(&["--label", "pool=pay"])).ok();
    assert!(token.starts_with("limen1.") && token.lines().count() == 1, "{token}");
    gives_up(&mut sre.limen(&create(&["--label", "pool=main"])), "not among the `minters` of grant `workers`");
    gives_up(&mut bob.limen(&create(&["--label", "pool=pay"])), "lacks the Limen role `admin`");
    gives_up(&mut sre.limen(&create(&["--grant", "pay", "--ttl", "21m"])), "`max_ttl` of grant `pay`, 20m");
    gives_up(&mut cluster.admin.limen(&create(&[])), "several grants fit");

    let table = cluster.admin(&["token", "list"]).ok();
    assert!(table.contains("EXPIRES") && !table.contains(token.trim()), "{table}");
    let [line] = &listed(&cluster)[..] else { panic!("{table}") };
    assert_eq!((&line["grant"], &line["created_by"]), (&"pay".into(), &"sre@example.com".into()));
    let revoke = ["admin", "token", "revoke", line["name"].as_str().unwrap()];
    gives_up(&mut bob.limen(&revoke), "`admin`");
    cluster.admin.limen(&revoke).ok();
    gives_up(&mut cluster.admin.limen(&revoke), "no usable token has that name");
    assert_eq!(cluster.event("token.revoke", |_| true)["by"], ADMIN);

    let mut uncovered = cluster.admin.limen(&create(&["--label", "pool=new"]));
    let error = gives_up(&mut uncovered, "no grant in the live policy covers this token");
    cluster.apply(&[("policy/new.toml", &error[error.find("[grant.").unwrap()..])]);
    let _new = cluster.spawn("new", cluster.worker("new").args(["--join-token", &uncovered.ok()]));
    cluster.awaits_worker("new");
    assert_eq!(cluster.component("new").unwrap()["labels"]["pool"], "new");
}
