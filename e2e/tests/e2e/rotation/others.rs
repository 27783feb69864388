//! The authorities that people's logins and targets depend on.

use std::fs;

use limen_e2e::{ADMIN, Cluster, Database, Options, Run, Runbook, Signal, Web, eventually};
use limen_identity::{is_issued_by, pem_certificates};

use super::{comes_to_fail, rotate, status, step};

#[test]
fn earlier_logins_hold_a_rotation_back_and_if_it_is_forced_are_told_to_log_in_again() {
    const HEADING: &str = "People and SSH hosts";
    let mut book = Runbook::read("keys.md");
    let policy = limen_e2e::allow("bob", "bob@example.com");
    let (cluster, alice) = Cluster::with_alice(Options { policy, ..Options::default() });
    let (mut shell, browser) = (alice.shell("web"), Web::enter(&alice));

    step(&cluster, &book, HEADING, 0).ok();
    let bob = cluster.person("bob@example.com", &[]);
    alice.gets_in("web");
    bob.gets_in("web");
    let refusal = step(&cluster, &book, HEADING, 1).fails_with("admin@example.com, alice@example.com\n");
    assert!(refusal.contains("logins from before the last step"), "{refusal}");
    rotate(&cluster, "ssh-host sign").fails_with("alice@example.com");

    rotate(&cluster, "ssh-host sign --force").ok();
    comes_to_fail(|| alice.ssh("web", "true"), "replaced its SSH host authority; run `limen login`");
    bob.gets_in("web");

    cluster.person(ADMIN, &[]);
    book.replace("people retire", "people retire --force");
    book.replace("limen admin ca rotate ssh-host sign\n", "");
    assert_eq!(browser.get("/console/").status, 200);
    step(&cluster, &book, HEADING, 1).ok();
    assert_eq!(browser.get("/console/").status, 401);
    alice.limen(&["ls"]).fails_with("by this cluster; run `limen login`");
    comes_to_fail(|| alice.ssh("web", "true"), "by this cluster; run `limen login`");
    bob.gets_in("web");
    let alice = cluster.person("alice@example.com", &[]);
    assert_eq!(fs::read_to_string(alice.home.join("clusters/test/known_hosts")).unwrap().lines().count(), 1);
    alice.gets_in("web");
    shell.answers();
    book.assert_followed(&[HEADING]);
}

#[test]
fn targets_are_named_until_they_have_the_new_key_and_a_step_too_soon_can_be_undone() {
    const HEADING: &str = "What targets trust";
    let (book, (cluster, alice)) = (Runbook::read("keys.md"), Cluster::with_alice(Options::default()));
    let database = Database::start(&cluster);
    let rule = "[allow.db]\nwho = 'alice@example.com'\nkind = 'postgres'\non = '*'\nas = 'app'\n";
    cluster.apply(&[("policy/db.toml", &format!("{}databases = 'shop'\n{rule}", database.resource("db")))]);
    let read = |file| fs::read_to_string(cluster.path(file)).unwrap();
    let install = |keys| {
        let (ssh, pem) = (read("user-ca.pub"), read("limen-ca.pem"));
        assert_eq!([ssh.lines().count(), pem.matches("BEGIN").count()], [keys; 2]);
        cluster.sshd.trust(&ssh);
        database.write("limen-ca.pem", &pem);
        database.sql("select pg_reload_conf()");
    };
    let both_work = || {
        alice.ssh("web", "true").ok();
        let mut psql = alice.limen(&["psql", "app@db", "-XAtqc", "select current_user"]);
        eventually("PostgreSQL to let the worker in", || (psql.run().stdout == b"app\n").then_some(()));
    };
    let (mut shell, old) = (alice.shell("web"), status(&cluster, "ssh-user")["key"].clone());

    step(&cluster, &book, HEADING, 0).ok();
    both_work();
    rotate(&cluster, "ssh-user --grant workers sign").fails_with("then pass --installed): `web`");
    rotate(&cluster, "database --grant workers sign").fails_with("then pass --installed): `db`");
    rotate(&cluster, "ssh-user --grant workers sign --force").ok();
    assert!(!alice.ssh("web", "true").run().status.success());
    rotate(&cluster, "ssh-user --grant workers undo").ok();
    both_work();

    install(2);
    step(&cluster, &book, HEADING, 1).ok();
    both_work();
    step(&cluster, &book, HEADING, 2).ok();
    install(1);
    both_work();
    assert_ne!(status(&cluster, "ssh-user")["key"], old);
    shell.answers();
    book.assert_followed(&[HEADING]);
}

#[test]
fn the_service_ca_is_not_retired_until_jobs_have_reissued_its_certificates() {
    const HEADING: &str = "The service CA";
    let (mut book, mut cluster) = (Runbook::read("keys.md"), Cluster::start(Options::default()));
    let (folder, file) = (cluster.path("tls"), cluster.path("tls/cert.pem"));
    fs::create_dir(&folder).unwrap();
    let local = format!("certificate_targets = ['pay.internal']\nallowed_paths = [{folder:?}]\n");
    cluster.set_local_policy(&local);
    let table = format!(
        "[certificate.pay]\nvia = {{ pool = 'main' }}\ndns_names = ['pay.internal']\n\
         key_path = {:?}\ncert_path = {file:?}\n",
        folder.join("key.pem")
    );
    cluster.apply(&[("policy/pay.toml", &table)]);
    eventually("the first certificate", || {
        (cluster.admin(&["jobs", "--format", "json"]).json()[0]["status"] == "succeeded").then_some(())
    });

    step(&cluster, &book, HEADING, 0).ok();
    let both = pem_certificates(&fs::read_to_string(cluster.path("service-ca.pem")).unwrap()).unwrap();
    let issuers = || {
        let leaf = pem_certificates(&fs::read_to_string(&file).unwrap()).unwrap().remove(0);
        Vec::from_iter(both.iter().map(|ca| is_issued_by(&leaf, ca)))
    };
    assert_eq!(issuers(), [true, false]);
    rotate(&cluster, "service sign").fails_with("then pass --installed");
    cluster.worker.stop(Signal::TERM);
    book.replace("service retire", "service retire --wait-timeout 0s");
    step(&cluster, &book, HEADING, 1).fails_with("certificates not yet reissued: `pay` on `worker`");

    cluster.worker = cluster.spawn("worker", &mut cluster.worker("worker"));
    rotate(&cluster, "service retire --wait-timeout 2m").ok();
    assert_eq!(issuers(), [false, true]);
    assert_eq!(pem_certificates(&cluster.admin(&["ca", "export", "service"]).ok()).unwrap(), both[1..]);
    book.assert_followed(&[HEADING]);
}
