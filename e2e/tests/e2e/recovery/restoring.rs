//! Losing the database, and coming back from a backup.

use std::fs;

use limen_e2e::{Cluster, Postgres, Run, Shell, Signal, Web, allow, eventually, program};
use limen_schemas::wire::Bundle;
use limen_snapshot::{read_bundle, write_bundle};
use serde_json::Value;

use super::drill::{Drill, RECOVER_FIRST, TEMPORARY};
use super::{is_told, on_host, path};

pub(super) const HEADINGS: [&str; 9] = [
    "Back up",
    "Restore",
    "Recover",
    "A fleet without a token",
    "Back up SQLite",
    "Restore SQLite",
    "Back up PostgreSQL",
    "Restore PostgreSQL",
    "Without a whole export",
];

const INVALID_TOKEN: &str = "invalid, expired, or already used join token";

#[test]
fn a_restore_of_sqlite_loses_nothing_that_was_exported() {
    loses_nothing(Drill::start("locked", None));
}

#[test]
fn a_restore_of_postgres_loses_nothing_that_was_exported() {
    let drill = Drill::start("locked", Some(Postgres::start()));
    drill.cluster.control_plane().args(["backup", &path(&drill.cluster, "no.db")]).fails_with("with `pg_dump");
    loses_nothing(drill);
}

fn loses_nothing(mut drill: Drill) {
    let cluster = &drill.cluster;
    let [alice, bob, carol, dave] =
        ["alice", "bob", "carol", "dave"].map(|it| cluster.person(&format!("{it}@example.com"), &[]));
    let [spent, unspent, old_fleet] = ["workers", "workers", "web-fleet"].map(|grant| cluster.token(grant));
    fs::write(cluster.path("web-fleet.token"), &old_fleet).unwrap();
    let mut member = drill.start_member();
    drop([cluster.add_worker("stolen", "temporary"), cluster.add_worker("retired", "temporary")]);
    cluster.admin(&["lock", "carol@example.com"]).ok();
    let mut early = alice.shell("web");
    drill.back_up();

    cluster.admin(&["lock", "bob@example.com", "--reason", "after the backup"]).ok();
    cluster.admin(&["unlock", "carol@example.com"]).ok();
    let stolen_from_carol = carol.copy_to(cluster.path("stolen-login"));
    cluster.person("carol@example.com", &[]);
    let logged_out = cluster.person("erin@example.com", &[]);
    logged_out.copy_to(cluster.path("laptop")).limen(&["logout"]).ok();
    cluster.admin(&["revoke", "stolen"]).ok();
    cluster.admin(&["token", "rotate", "web-fleet"]).ok();
    cluster.apply(&[("policy/temporary.toml", "")]);
    cluster.apply(&[("policy/temporary.toml", TEMPORARY), ("policy/dave.toml", &allow("dave", "dave@example.com"))]);
    assert!(dave.ssh("web", "echo after the backup").ok().contains("after the backup"));
    let finished = cluster.event("session.end", |end| end["user"] == "dave@example.com")["session"].clone();
    let mut late = alice.shell("web");
    let mut newcomer = cluster.spawn("newcomer", cluster.worker("newcomer").args(["--join-token", &spent]));
    cluster.awaits_worker("newcomer");
    let (trail, releases) = (drill.exported(), cluster.admin(&["releases", "--format", "json"]).json());

    drill.lose_and_restore();
    for shell in [&mut early, &mut late] {
        shell.types("echo in the out''age\n");
        shell.0.logs("in the outage");
    }
    drill.serve().fails_with(RECOVER_FIRST);
    drill.cluster.control_plane().args(["token", "--grant", "workers"]).fails_with(RECOVER_FIRST);
    let said = drill.recover();
    assert!(said.contains("release 3 is live") && said.contains("fleet `web-fleet` has no token"), "{said}");

    let cluster = &drill.cluster;
    dave.gets_in("web");
    assert!(cluster.admin(&["audit"]).ok().starts_with(&trail));
    assert_eq!(cluster.admin(&["releases", "--format", "json"]).json()[0]["commit"], releases[0]["commit"]);
    drill.moves_on();
    carol.gets_in("web");
    stolen_from_carol.limen(&["ls"]).fails_with("your login was ended by a lock");
    logged_out.limen(&["ls"]).fails_with("this login was logged out");
    bob.ssh("web", "true").fails_with("is locked: after the backup");
    assert!(cluster.play(finished.as_str().unwrap()).contains("after the backup"));
    for token in [&spent, &unspent, &old_fleet] {
        cluster.worker("thief").args(["--join-token", token]).fails_with(INVALID_TOKEN);
    }
    for name in ["stolen", "retired"] {
        cluster.worker(name).fails_with("revoked");
    }
    cluster.awaits_worker("newcomer");
    assert!(newcomer.is_running());

    assert!(!member.exit().success() && member.log().contains("holds no valid token of its fleet"));
    on_host(cluster, &drill.book, "A fleet without a token", 0).ok();
    drop(drill.start_member());

    for mut shell in [early, late] {
        shell.answers();
        shell.types("exit\n");
        assert!(shell.0.exit().success());
    }
    let ends =
        || Vec::from_iter(cluster.events("session.end").into_iter().filter(|end| end["user"] == "alice@example.com"));
    for end in eventually("both shells' ends", || Some(ends()).filter(|ends| ends.len() == 2)) {
        assert_eq!(end["cause"], "closed");
        assert!(cluster.play(end["session"].as_str().unwrap()).contains("in the outage"));
    }

    // The same backup again, which now lacks a recovery too.
    cluster.admin(&["lock", "carol@example.com"]).ok();
    drill.exported();
    drill.lose_and_restore();
    drill.recover();
    let cluster = &drill.cluster;
    alice.gets_in("web");
    drill.moves_on();
    carol.ssh("web", "true").fails_with("is locked");
    let recoveries = cluster.events("cluster.recover");
    assert!(
        recoveries.len() == 2 && recoveries[0]["epoch"].as_u64() < recoveries[1]["epoch"].as_u64(),
        "{recoveries:?}"
    );
    drill.exported();
    let of_bucket =
        eventually("the export to verify", || Some(drill.verify().run()).filter(|ran| ran.status.success()));
    for report in [cluster.admin(&["audit", "verify"]).ok(), of_bucket.ok()] {
        assert!(recoveries.iter().all(|it| report.contains(&format!("Event {} is a recovery", it["seq"]))), "{report}");
    }
    let objects = drill.minio.list("locked/limen/");
    assert!(objects.windows(2).all(|pair| pair[0] != pair[1]), "an object was written twice: {objects:?}");

    // A rotation has every component renew, which takes the key that it joined with.
    for step in ["trust", "sign"] {
        cluster.admin(&["ca", "rotate", "cluster", step, "--force"]).ok();
    }
    cluster.event("component.renew", |it| it["name"] == "newcomer");
    drill.book.assert_followed(&HEADINGS[..4]);
    drill.book.assert_followed(if drill.postgres.is_some() { &HEADINGS[6..8] } else { &HEADINGS[4..6] });
}

#[test]
fn a_recovery_without_a_whole_export_needs_the_key_and_the_operators_word() {
    let mut drill = Drill::start("plain", None);
    let cluster = &drill.cluster;
    let [bob, carol, dave] = ["bob", "carol", "dave"].map(|it| cluster.person(&format!("{it}@example.com"), &[]));
    let (fleet, alice) = (cluster.token("web-fleet"), cluster.person("alice@example.com", &[]));
    let mut early = alice.shell("web");
    let session = cluster.event("session.start", |_| true)["session"].as_str().unwrap().to_owned();
    // The backup has the start of one recording, and nothing of the other, not even its header.
    eventually("the first segment", || cluster.play(&session).contains("answer").then_some(()));
    let socket = path(cluster, "socket");
    let mut master = cluster.spawn("master", alice.openssh("ssh").args(["-MNS", &socket, &alice.host("web")]));
    eventually("the master's socket", || cluster.path("socket").exists().then_some(()));
    let headless = cluster.event("session.start", |it| it["session"] != session)["session"].clone();
    let headless = headless.as_str().unwrap();
    drill.back_up();
    let mut shared = Shell(cluster.spawn("shared", alice.openssh("ssh").args(["-ttS", &socket, &alice.host("web")])));
    on_host(cluster, &drill.book, "Back up SQLite", 0).fails_with("exists; name a new file");
    cluster.admin(&["lock", "bob@example.com"]).ok();
    drill.exported();
    let whole = drill.minio.list("plain/limen/events/");
    cluster.apply(&[("policy/dave.toml", &allow("dave", "dave@example.com"))]);
    drill.exported();
    cluster.apply(&[("policy/temporary.toml", "")]);
    cluster.admin(&["lock", "carol@example.com"]).ok();
    let mut late = alice.shell("web");
    // The worker sends a segment only once it has dropped the one before.
    for word in ["forgotten", "acknowledged"] {
        for (shell, session) in [(&mut early, &*session), (&mut shared, headless)] {
            let (head, tail) = word.split_at(3);
            shell.types(&format!("echo {head}''{tail}\n"));
            eventually(word, || cluster.play(session).contains(word).then_some(()));
        }
    }
    drill.exported();
    program("cp").args(["-r", &path(cluster, "proxy/releases"), &path(cluster, "backup/proxy-releases")]).ok();

    drill.lose_and_restore();
    let cluster = &drill.cluster;
    let recover = || on_host(cluster, &drill.book, "Recover", 0);
    let key = cluster.path("control-plane/sealing.key");
    fs::write(&key, "0".repeat(64)).unwrap();
    recover().fails_with("is not the sealing key of this database");
    fs::remove_file(&key).unwrap();
    recover().fails_with("restore the sealing key");
    on_host(cluster, &drill.book, "Restore", 0).ok();
    let said = recover().env_remove("LIMEN_AUDIT_S3_URL").fails_with("pass --accept-loss");
    assert!(said.contains("locks and revocations"), "{said}");
    recover().env("LIMEN_AUDIT_S3_URL", "s3://plain/mistyped").fails_with("holds no events");
    drill.minio.delete(&drill.minio.list("plain/limen/events/")[whole.len()]);
    recover().fails_with("is missing: the next object begins at");
    drill.serve().fails_with(RECOVER_FIRST);
    let only_the_last = ["recover", "--accept-loss", "--release", &path(cluster, "backup/proxy-releases/3.release")];
    cluster.control_plane().args(only_the_last).fails_with("cannot take release 3");
    on_host(cluster, &drill.book, "Without a whole export", 0).ok();

    drill.serve().fails_with("give --audit-s3-url a new prefix");
    drill.url = "s3://plain/second".into();
    drill.cluster.control_plane = drill.cluster.spawn("control-plane", &mut drill.serve());
    dave.gets_in("web");
    carol.gets_in("web");
    bob.ssh("web", "true").fails_with("is locked");
    late.types("true\n");
    late.ends_with("the control plane refuses its record");
    for shell in [&mut early, &mut shared] {
        shell.types("echo after the g''ap; exit\n");
        assert!(shell.0.exit().success());
    }
    master.stop(Signal::TERM);
    plays_past_its_gap(&drill.cluster, &session, "channel 0: shell");
    plays_past_its_gap(&drill.cluster, headless, "the start of the recording was lost");
    drill.cluster.worker("thief").args(["--join-token", &fleet]).fails_with(INVALID_TOKEN);
    let recovery = drill.cluster.event("cluster.recover", |_| true);
    assert_eq!(
        (&recovery["accepted_loss"], &recovery["url"], &recovery["serial"]),
        (&true.into(), &Value::Null, &3.into())
    );
    drill.exported();
    drill.cluster.admin(&["audit", "verify"]).ok();
    drill.book.assert_followed(&HEADINGS[8..]);
}

#[test]
fn a_release_of_which_only_the_manifest_was_found_holds_up_neither_the_export_nor_the_next_recovery() {
    let mut drill = Drill::with_settings("plain", None, vec![("LIMEN_COMPONENT_TTL", "1h".into())]);
    let dave = drill.cluster.person("dave@example.com", &[]);
    drop(drill.cluster.add_worker("retired", "temporary"));
    let retired_until = |cluster: &Cluster| {
        let all = cluster.admin(&["components", "--all", "--format", "json"]).json();
        all.as_array().unwrap().iter().find(|it| it["name"] == "retired").unwrap()["expires"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let known = retired_until(&drill.cluster);
    drill.back_up();
    for name in ["erin", "dave"] {
        drill.cluster.apply(&[("policy/temporary.toml", &allow(name, &format!("{name}@example.com")))]);
    }
    let folder = path(&drill.cluster, "backup/proxy-releases");
    program("cp").args(["-r", &path(&drill.cluster, "proxy/releases"), &folder]).ok();
    let second = read_bundle(&fs::read(format!("{folder}/2.release")).unwrap()).unwrap();
    fs::write(format!("{folder}/2.release"), write_bundle(&Bundle { parts: Vec::new(), ..second })).unwrap();

    drill.lose_and_restore();
    on_host(&drill.cluster, &drill.book, "Without a whole export", 0).env_remove("LIMEN_AUDIT_S3_URL").ok();
    drill.url = "s3://plain/second".into();
    drill.cluster.control_plane = drill.cluster.spawn("control-plane", &mut drill.serve());
    dave.gets_in("web");
    assert_eq!(drill.cluster.event("release.publish", |it| it["passed_over"] == true)["serial"], 2);
    // It may have renewed since the backup, and its revocation must outlast that certificate.
    assert!(retired_until(&drill.cluster) > known);
    drill.exported();

    drill.lose_and_restore();
    let ran = on_host(&drill.cluster, &drill.book, "Recover", 0).env("LIMEN_AUDIT_S3_URL", &drill.url).run();
    assert!(ran.status.success() && ran.stderr.contains("release 3 is live"), "{ran}");
    drill.cluster.control_plane = drill.cluster.spawn("control-plane", &mut drill.serve());
    dave.gets_in("web");
    assert!(retired_until(&drill.cluster) > known);
}

#[track_caller]
fn plays_past_its_gap(cluster: &Cluster, session: &str, first_marker: &str) {
    assert_eq!(cluster.end_of(session)["cause"], "closed");
    cluster.event("recording.gap", |gap| gap["session"] == session);
    let shown = cluster.play(session);
    assert!(shown.starts_with(&format!("--- {first_marker} ---")), "{shown}");
    assert!(shown.contains("after the gap") && !shown.contains("forgotten"), "{shown}");
    let cast = cluster.admin.limen(&["play", session, "--format", "asciicast"]).ok();
    assert!(cast.starts_with(r#"{"version":2,"#), "{cast}");
    assert_eq!(Web::enter(&cluster.admin).get(&format!("/console/sessions/{session}/cast")).body, cast);
}

#[test]
fn a_database_that_was_rolled_back_with_its_disk_is_given_away_by_the_data_folder_and_by_components() {
    let mut drill = Drill::start("plain", None);
    let bob = drill.cluster.person("bob@example.com", &[]);
    let [folder, snapshot] = ["control-plane", "snapshot"].map(|name| path(&drill.cluster, name));
    let roll_back = |files: &str| {
        program("sh").args(["-c", &format!("rm -f {folder}/limen.db* && cp {snapshot}/{files} {folder}")]).ok();
    };
    drill.cluster.control_plane.stop(Signal::TERM);
    program("cp").args(["-r", &folder, &snapshot]).ok();
    drill.cluster.control_plane = drill.cluster.start_control_plane();
    bob.gets_in("web");
    for _ in 0..12 {
        drill.cluster.admin(&["lock", "bob@example.com"]).ok();
    }
    is_told(&bob, "is locked");
    drill.exported();
    drill.cluster.control_plane.stop(Signal::TERM);

    roll_back("limen.db*");
    drill.serve().fails_with("older than what this control plane has served");

    roll_back("*");
    drill.cluster.token("workers");
    let unaware = drill.cluster.spawn("control-plane", drill.serve().env_remove("LIMEN_AUDIT_S3_URL"));
    drill.cluster.proxy.logs("if the database was restored, run `limen-control-plane recover`");
    drop(unaware);
    on_host(&drill.cluster, &drill.book, "Recover", 0).fails_with("served after it was restored: restore it again");

    roll_back("*");
    drill.recover();
    drill.cluster.person("alice@example.com", &[]).gets_in("web");
    drill.moves_on();
    bob.ssh("web", "true").fails_with("is locked");

    drill.cluster.admin(&["ca", "rotate", "service", "trust"]).ok();
    drill.exported();
    drill.cluster.control_plane.stop(Signal::TERM);
    roll_back("*");
    on_host(&drill.cluster, &drill.book, "Recover", 0).fails_with("and lacks its keys; restore a later backup");
    let knowingly =
        drill.cluster.control_plane().args(["recover", "--accept-loss", "--above-epoch", "9000000000000"]).run();
    assert!(knowingly.status.success() && knowingly.stderr.contains("lacks its keys"), "{knowingly}");
    drill.cluster.control_plane = drill.cluster.start_control_plane();
    drill.cluster.person("alice@example.com", &[]).gets_in("web");
    drill.cluster.event("cluster.recover", |it| it["epoch"] == 9_000_000_000_001_u64);
}
