//! The cluster's CA, and all that knows the cluster by it.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use limen_e2e::{ADMIN, Cluster, Issuer, Options, Person, Run, Runbook, Signal, eventually, free_port, program};
use limen_identity::{Certificate, Fingerprint, is_issued_by, pem_certificates};
use serde_json::json;

use super::{comes_to_fail, rotate, status, step};

const ROUTINE: &str = "The cluster's CA";
const STOLEN: &str = "If the cluster's CA was stolen";

const GRANTS: &str = "
[grant.far]
kind = 'worker'
join = 'token'
labels = { pool = 'far' }

[grant.fleet]
kind = 'worker'
join = 'fleet'
labels = { pool = 'fleet' }
";

/// Joins the worker `away`, which alone carries `far`, and stops it.
fn leave_behind(cluster: &Cluster) {
    let exported = |grant| cluster.admin(&["ca", "export", "ssh-user", "--grant", grant]).ok();
    cluster.sshd.trust(&(exported("workers") + &exported("far")));
    cluster.apply(&[("policy/far.toml", &cluster.sshd.resource("far", "far"))]);
    cluster.add_worker("away", "far").stop(Signal::TERM);
    eventually("the worker to be missed", || cluster.component("away").filter(|it| it["connected"] == false));
}

fn is_certified_by(cluster: &Cluster, component: &str, ca: &[u8]) -> bool {
    let pem = fs::read_to_string(cluster.path(component).join("identity/certificate.pem")).unwrap();
    is_issued_by(&Certificate::from_pem(&pem).unwrap().der, ca)
}

/// `limen kubeconfig`, and a command that uses the file. With no such resource, a refusal shows that TLS worked.
fn kubectl(person: &Person) -> impl Fn() -> std::process::Command + use<> {
    let file = person.home.join("kubeconfig");
    fs::write(&file, person.limen(&["kubeconfig", "k8s", "--print"]).ok()).unwrap();
    move || {
        let mut kubectl = program("kubectl");
        kubectl.args(["get", "--raw", "/version", "--kubeconfig"]).arg(&file);
        kubectl
    }
}

#[test]
fn sessions_old_files_and_a_worker_that_was_away_all_outlive_two_rotations() {
    let (issuer, book) = (Issuer::start(), Runbook::read("keys.md"));
    let bot = format!("[grant.ci]\nkind = 'bot'\njoin = 'oidc'\nissuer = '{}'\nclaims.team = 'blue'\n", issuer.url);
    let (cluster, alice) = Cluster::with_alice(Options { policy: bot + GRANTS, ..Options::default() });
    let port = free_port();
    let target = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || target.incoming().flatten().for_each(|mut it| drop(it.write_all(b"hail"))));
    let tcp = format!(
        "[resource.raw]\nkind = 'tcp'\naddress = '127.0.0.1:{port}'\nvia = {{ pool = 'main' }}\n\
         [allow.raw]\nwho = 'alice@example.com'\nkind = 'tcp'\non = '*'\n"
    );
    cluster.commit(&[("policy/raw.toml", &tcp)]);
    leave_behind(&cluster);
    let (mut shell, forward, kubectl) = (alice.shell("web"), alice.forward("raw"), kubectl(&alice));
    let is_greeted = || {
        let mut greeting = [0; 4];
        let read = TcpStream::connect(("127.0.0.1", forward.port)).unwrap().read_exact(&mut greeting);
        (read.is_ok() && greeting == *b"hail").then_some(())
    };
    eventually("a forwarded connection", is_greeted);
    let tokens = [("single", cluster.token("workers")), ("member", cluster.token("fleet"))];
    let old = cluster.admin(&["ca", "export", "cluster"]).ok();
    fs::write(cluster.path("old.pem"), &old).unwrap();
    let old_pin = Fingerprint::of(&pem_certificates(&old).unwrap()[0]).to_string();
    assert!(step(&cluster, &book, "Rotating an authority", 0).ok().contains(&old_pin));

    for _ in 0..2 {
        step(&cluster, &book, ROUTINE, 0).ok();
        shell.answers();
    }
    let pem = fs::read_to_string(cluster.path("cluster-ca.pem")).unwrap();
    let [new] = &pem_certificates(&pem).unwrap()[..] else { panic!("{pem}") };
    assert_eq!(status(&cluster, "cluster")["key"], Fingerprint::of(new).to_string());
    assert_eq!(cluster.events("ca.rotate")[2]["destroyed"], old_pin);
    eventually("everyone to be under the new CA", || {
        let copied = fs::read_to_string(cluster.path("control-plane/cluster-ca.pem")).unwrap() == pem;
        (copied && ["proxy", "worker"].iter().all(|name| is_certified_by(&cluster, name, new))).then_some(())
    });

    let _away = cluster.spawn("away", &mut cluster.worker("away"));
    alice.gets_in("far");
    assert!(is_certified_by(&cluster, "away", new));
    assert_eq!(cluster.events("worker.enroll").len(), 2);

    alice.gets_in("web");
    eventually("a forwarded connection", is_greeted);
    comes_to_fail(kubectl, "policy does not let alice@example.com reach `k8s`");
    let url = format!("https://localhost:{}/ca.pem", cluster.proxy_port);
    eventually("the proxy to hand out the new CA alone", || {
        (program("curl").args(["-sS", &url, "--cacert"]).arg(cluster.path("old.pem")).ok() == pem).then_some(())
    });
    let mut login = alice.limen(&["login", "--grant", "ci", "--ca-pin", &old_pin, "--proxy"]);
    login.arg(format!("localhost:{}", cluster.proxy_port)).env("LIMEN_HOME", cluster.path("bot"));
    login.envs(issuer.job(&json!({ "team": "blue" }))).ok();
    for (name, token) in tokens {
        cluster.spawn(name, cluster.worker(name).args(["--join-token", &token])).logs("tunnel open");
    }
    shell.answers();
    book.assert_followed(&["Rotating an authority", ROUTINE]);
}

#[test]
fn retiring_a_stolen_ca_names_those_who_know_no_other_and_then_tells_them_what_to_do() {
    let book = Runbook::read("keys.md");
    let (cluster, alice) = Cluster::with_alice(Options { policy: GRANTS.into(), ..Options::default() });
    leave_behind(&cluster);
    let (mut shell, kubectl, token) = (alice.shell("web"), kubectl(&alice), cluster.token("workers"));
    cluster.token("fleet");

    step(&cluster, &book, STOLEN, 0).ok();
    cluster.person(ADMIN, &[]);
    let refusal = rotate(&cluster, "cluster retire --compromised").fails_with("nothing was changed");
    for named in ["join afresh: worker `away`\n", "`token rotate`): `fleet`", "them): `workers-", "alice@example.com"] {
        assert!(refusal.contains(named), "{named}: {refusal}");
    }
    assert_eq!(status(&cluster, "cluster")["phase"], "signing");
    cluster.admin(&["token", "rotate", "fleet"]).ok();
    let browser = limen_e2e::Web::enter(&cluster.admin);
    let forced = step(&cluster, &book, STOLEN, 1).ok();
    assert_eq!(browser.get("/console/").status, 401);
    assert!(forced.contains("worker `away`") && !forced.contains("`fleet`"), "{forced}");
    let event = cluster.events("ca.rotate").pop().unwrap();
    assert!(event["compromised"] == true && event["cut_off"][0].as_str().unwrap().ends_with("`away`"), "{event}");

    let advice = "retired as compromised";
    cluster.spawn("away", &mut cluster.worker("away")).logs(advice);
    cluster.worker("late").args(["--join-token", &token]).fails_with(advice);
    alice.limen(&["ls"]).fails_with(advice);
    comes_to_fail(|| alice.ssh("web", "true"), advice);
    comes_to_fail(kubectl, "certificate signed by unknown authority");
    shell.answers();

    fs::remove_dir_all(cluster.path("away/identity")).unwrap();
    let _away = cluster.spawn("away", cluster.worker("away").args(["--join-token", &cluster.token("far")]));
    alice.limen(&["logout", "test", "--forget"]).ok();
    let alice = cluster.person("alice@example.com", &[]);
    alice.gets_in("web");
    alice.gets_in("far");
    book.assert_followed(&[STOLEN]);
}
