//! What `recover` does again from the export, on a PostgreSQL that two control planes share.

use std::fs;

use limen_e2e::{Person, Postgres, Run, Signal, free_port};
use serde_json::json;

use super::drill::{Drill, RECOVER_FIRST};
use super::on_host;
use crate::sign_on::mock::Mock;
use crate::sign_on::{first_contact, login};

/// All that a replay must leave exactly as it was.
const ROWS: [&str; 4] = [
    "SELECT * FROM host_keys ORDER BY 1",
    "SELECT * FROM accounts ORDER BY 1",
    "SELECT id, kill_reason FROM sessions WHERE kill_reason IS NOT NULL",
    "SELECT id, name, key_hash, key_tag, dns_names, revoked_ms IS NULL, cut_off, replaced FROM components ORDER BY 1",
];

#[test]
fn pins_accounts_kills_members_and_the_rest_of_a_rotation_are_as_they_were() {
    let mock = Mock::start();
    let mut drill = Drill::with_settings("plain", Some(Postgres::start()), mock.variables());
    let (cluster, replica_port) = (&drill.cluster, free_port());
    let mut replica = cluster.start_replica("replica", replica_port);
    fs::write(cluster.path("web-fleet.token"), cluster.token("web-fleet")).unwrap();
    drill.start_member().stop(Signal::TERM);
    let unpinned = |name| cluster.sshd.resource(name, "main").replace("host_keys", "# host_keys");
    cluster.apply(&[("policy/web.toml", &unpinned("early"))]);
    let (bob, alice) = (cluster.person("bob@example.com", &[]), Person::at(cluster.path("home")));
    bob.ssh("early", "true").ok();
    login(&alice).args(first_contact(cluster)).ok();
    rotate(&drill, "trust");
    // Rewriting its tables does not make a database a copy.
    psql(&drill, "VACUUM FULL FREEZE");
    let mut token = cluster.control_plane();
    token.args(["token", "--grant", "proxies", "--dns-name", "edge.example.com"]).ok();
    drill.back_up();

    cluster.admin(&["forget-host-key", "early"]).ok();
    cluster.apply(&[("policy/web.toml", &unpinned("web"))]);
    cluster.admin(&["users", "unbind", "alice@example.com"]).ok();
    mock.follow(json!({ "token": { "sub": "2" }, "userinfo": { "sub": "2" } }));
    login(&alice).ok();
    let mut shell = bob.shell("web");
    let session = cluster.event("session.start", |it| it["resource"] == "web")["session"].clone();
    cluster.admin(&["kill", session.as_str().unwrap(), "--reason", "after the backup"]).ok();
    shell.ends_with("after the backup");
    rotate(&drill, "sign");
    rotate(&drill, "retire");
    fs::remove_dir_all(cluster.path("member")).unwrap();
    drill.start_member().stop(Signal::TERM);
    cluster.event("component.replace", |it| it["name"] == "member");
    let mut edge = cluster.spawn("edge", cluster.proxy("edge", free_port()).args(["--join-token", token.ok().trim()]));
    edge.logs("listening");
    let (rows, ca) = (ROWS.map(|select| psql(&drill, select)), cluster.admin(&["ca", "export", "cluster"]).ok());
    assert!(rows[0].starts_with("web|") && rows[1].ends_with("|2\n") && rows[2].contains("backup"), "{rows:?}");
    let last_expiry: u64 = psql(&drill, "SELECT MAX(expires_ms) FROM components").trim().parse().unwrap();
    drill.exported();

    on_host(cluster, &drill.book, "Recover", 0).fails_with("a control plane is still running on this database");
    replica.stop(Signal::KILL);
    drill.lose_and_restore();
    drill.cluster.replica("replica", replica_port).fails_with(RECOVER_FIRST);
    drill.recover();
    let cluster = &drill.cluster;
    let _replica = cluster.start_replica("replica", replica_port);
    assert_eq!(ROWS.map(|select| psql(&drill, select)), rows);
    bob.gets_in("web");
    assert_eq!(cluster.admin(&["ca", "export", "cluster"]).ok(), ca);
    // Any may have renewed in the seconds that were lost, and a revocation must outlast that certificate.
    let forgotten = format!("SELECT name FROM components WHERE revoked_ms IS NULL AND expires_ms <= {last_expiry}");
    assert_eq!(psql(&drill, &forgotten), "");

    // The trail holds no certificate of those that joined after the backup.
    rotate(&drill, "trust");
    rotate(&drill, "sign");
    cluster.event("component.renew", |it| it["name"] == "edge");
    assert_eq!(psql(&drill, "SELECT dns_names FROM components WHERE name = 'edge'"), "edge.example.com\n");
    cluster.admin(&["ca", "rotate", "cluster", "retire", "--compromised"]).fails_with("afresh: worker `member`\n");
}

#[track_caller]
fn rotate(drill: &Drill, step: &str) {
    drill.cluster.admin(&["ca", "rotate", "cluster", step]).ok();
}

#[track_caller]
fn psql(drill: &Drill, statement: &str) -> String {
    drill.postgres.as_ref().unwrap().client("psql").args(["-XAtc", statement]).ok()
}
