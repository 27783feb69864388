//! Starting: flags, files, and a database that cannot be trusted.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use limen_compiler::release;
use limen_schemas::wire::StatusRequest;
use limen_snapshot::write_bundle;
use prost::Message;

use crate::plane::{POLICY, Plane, assert_fails, eventually, source};

on_both_databases!(
    a_cluster_has_one_first_release,
    the_sealing_key_must_be_the_right_one,
    no_edit_adds_an_authority_or_swaps_the_releases,
    a_second_server_follows_the_first,
    bad_flags_are_named_and_secrets_are_not,
);

async fn a_cluster_has_one_first_release(mut plane: Plane) {
    assert_fails(plane.start(&[]).await, "`limen compile --first");
    let other = source("acme", &plane.signers, &POLICY.replace("alice", "bob"));
    for (file, release) in [
        ("unsigned", release(&other, None, &[]).unwrap()),
        ("other", release(&other, None, &plane.signers.each_ref()).unwrap()),
        ("second", plane.compile(POLICY)),
    ] {
        fs::write(plane.path(file), write_bundle(&release)).unwrap();
    }
    assert_fails(plane.start(&["--first-release", "unsigned"]).await, "is not signed");
    assert_fails(plane.start(&["--first-release", "second"]).await, "is not a first release");

    let mut plane = plane.serving(&[]).await;
    plane.apply(POLICY).await;
    for entry in fs::read_dir(plane.path("data")).unwrap().flatten() {
        // A temporary file may be gone already.
        let Ok(about) = entry.metadata() else { continue };
        assert_eq!(about.permissions().mode() & 0o077, 0, "{:?}", entry.file_name());
    }
    assert_fails(plane.start(&["--first-release", "other"]).await, "is not the first release of `acme`");
    let elsewhere = ["--first-release", "first.release", "--database-url", "sqlite:empty.db"];
    assert_fails(plane.start(&elsewhere).await, "a cluster that this database does not hold");
    plane.start(&["--first-release", "first.release"]).await.unwrap();
    let status = eventually(async || plane.owner().access().status(StatusRequest {}).await.ok()).await;
    assert_eq!(status.into_inner().serial, 2);

    plane.database.edit("UPDATE schema_version SET version = version + 1").await;
    assert_fails(plane.start(&[]).await, "from a newer version of Limen");
}

async fn the_sealing_key_must_be_the_right_one(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let path = plane.path("data/sealing.key");
    let key = fs::read_to_string(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_fails(plane.start(&["--first-release", "first.release"]).await, "restore the sealing key");
    assert!(!path.exists());
    fs::write(&path, "0".repeat(64)).unwrap();
    assert_fails(plane.start(&[]).await, "is not the sealing key of this database");
    fs::write(&path, key.replace('\n', "\r\n")).unwrap();
    plane.start(&[]).await.unwrap();
}

async fn no_edit_adds_an_authority_or_swaps_the_releases(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let fork = plane.compile(&POLICY.replace("alice@example.com", "*")).manifest.unwrap();
    plane.apply(POLICY).await;
    let tables = ["cluster", "authorities", "releases", "parts"];
    plane
        .database
        .edit(&tables.map(|table| format!("CREATE TABLE old_{table} AS SELECT * FROM {table};")).concat())
        .await;
    let restore =
        tables.map(|table| format!("DELETE FROM {table}; INSERT INTO {table} SELECT * FROM old_{table};")).concat();

    // Validly signed, by keys that may since have been retired, but never published.
    let forge = sqlx::query("UPDATE releases SET signed_manifest = $1 WHERE serial = 2").bind(fork.encode_to_vec());
    forge.execute(&mut plane.database.connect().await).await.unwrap();
    assert_fails(plane.start(&[]).await, "release 2 is not the one that was published");
    for (edit, finding) in [
        ("DELETE FROM releases WHERE serial = 2", "release 2 is missing"),
        (
            "UPDATE releases SET signed_manifest = (SELECT signed_manifest FROM old_releases WHERE serial = 2)",
            "not the pinned",
        ),
        ("UPDATE parts SET zstd = (SELECT zstd FROM old_parts LIMIT 1)", "does not match its digest"),
        ("UPDATE cluster SET release_serial = 1, release_digest = first_release", "`cluster` table was altered"),
        ("UPDATE cluster SET first_release = release_digest", "`cluster` table was altered"),
        (
            "UPDATE authorities SET sealed = (SELECT sealed FROM old_authorities WHERE purpose = 'service')",
            "was not sealed by this cluster",
        ),
        ("UPDATE cluster SET keys_seq = 1", "`cluster` table was altered"),
        ("DELETE FROM authorities WHERE purpose = 'ssh-host'", "has lost the `ssh-host` authority"),
    ] {
        plane.database.edit(&format!("{restore} {edit}")).await;
        assert_fails(plane.start(&[]).await, finding);
    }
    plane.database.edit(&restore).await;
    plane.start(&[]).await.unwrap();
}

async fn a_second_server_follows_the_first(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let _first = plane.set_aside();
    plane.start(&[]).await.unwrap();
    let mut following = plane.enroll("blue", "w").await.follow().await;
    plane.apply(&POLICY.replace("alice", "bob")).await;
    following.until(|state| state.release_serial == 2).await;
}

async fn bad_flags_are_named_and_secrets_are_not(mut plane: Plane) {
    for (flags, words) in [
        (["--static-join-token", "hunter2"], "takes `worker:TOKEN` or `proxy:TOKEN`"),
        (["--static-join-token", "--hunter2:x"], "takes `worker:TOKEN` or `proxy:TOKEN`"),
        (["--static-join-token", "worker:"], "is empty"),
        (["--static-join-token", "worker:hunter2"], "could be guessed; make one with `openssl rand -hex 32`"),
        (["--static-join-token", "proxy:abcabcabcabcabcabcabc"], "could be guessed"),
        (["--static-join-token-file", "worker:absent"], "cannot read `absent`"),
        (["--database-url", "postgres://limen:hunter2@127.0.0.1:1/limen"], "cannot open the database"),
        (["--database-url", "postgres://limen:hunter2/@127.0.0.1:1/limen"], "the database URL is malformed"),
        (["--database-url", "hunter2:x"], "must start with `postgres://`"),
        (["--component-ttl", "25h"], "from 1s to 24h"),
        (["--proxy-dns-name", "a b"], "`a b` is not a DNS name"),
    ] {
        assert_fails(plane.start(&flags).await, words);
        assert!(!plane.log().contains("hunter2"), "{}", plane.log());
    }
    assert!(!plane.run(&["--help"]).await.unwrap().contains(crate::database::PASSWORD));

    let plane = plane.serving(&[]).await;
    let log_in =
        async |who, ttl| plane.run(&["identity", who, "--ttl", ttl, "--out", "home", "--proxy", "localhost:1"]).await;
    assert_fails(log_in("alice@example.com", "13h").await, "policy's `login_ttl`, 12h");
    assert_fails(log_in("alice", "1h").await, "is not an address");
    assert_fails(log_in("bot:ci", "1h").await, "is a bot");
}
