//! Sealing a cluster under AWS KMS, and moving it between keys.

use std::fs;
use std::process::Command;
use std::time::Instant;

use limen_e2e::{Aws, AwsKeys, Cluster, Options, Process, Run, Signal, free_port, login};
use serde_json::{Value, json};

const LOCAL: Option<&str> = None;

fn keys_allowing(aws: &Aws, role: &str, actions: &[&str]) -> AwsKeys {
    aws.assume(&aws.role(Aws::ACCOUNTS[0], role, actions), "test")
}

/// `limen-control-plane`, with `key` in place of the cluster's first.
fn under(cluster: &Cluster, key: Option<&str>) -> Command {
    let mut command = cluster.control_plane();
    command.env_remove("LIMEN_KMS_KEY").args(key.iter().flat_map(|key| ["--kms-key", key]));
    command
}

fn serve(cluster: &Cluster, key: Option<&str>) -> Command {
    let mut command = under(cluster, key);
    command.args(["--listen", &format!("127.0.0.1:{}", cluster.control_port)]);
    command
}

fn reseal(cluster: &Cluster, from: Option<&str>, to: Option<&str>) -> Command {
    let mut command = under(cluster, from);
    command.arg("reseal").arg(to.map_or("--to-local-key".into(), |key| format!("--to-kms-key={key}")));
    command
}

fn opens(cluster: &Cluster, key: Option<&str>) -> bool {
    under(cluster, key).args(["token", "--grant", "workers"]).run().status.success()
}

#[test]
fn a_cluster_under_kms_keeps_no_key_on_disk_and_starts_only_with_its_own() {
    let aws = Aws::start();
    let (key, other) = (aws.kms_key(), aws.kms_key());
    let keys = keys_allowing(&aws, "limen", &["kms:Encrypt", "kms:Decrypt"]);
    let control_plane = [aws.env(Some(&keys)), vec![("LIMEN_KMS_KEY", key.clone())]].concat();
    let (mut cluster, alice) = Cluster::with_alice(Options { control_plane, ..Options::default() });
    assert_eq!(alice.limen(&["ssh", &format!("{}@web", login()), "echo hello"]).ok(), "hello\n");
    assert!(!cluster.path("control-plane/sealing.key").exists());
    cluster.control_plane.stop(Signal::TERM);

    let start = || serve(&cluster, Some(&key));
    serve(&cluster, LOCAL).fails_with(&format!("sealed under KMS; pass `--kms-key {key}`"));
    serve(&cluster, Some(&other)).fails_with(&format!("is the wrong key: the cluster is sealed under `{key}`"));
    serve(&cluster, Some("alias/limen")).fails_with("expected a key's ARN");
    start().env_remove("AWS_ACCESS_KEY_ID").fails_with("found no AWS credentials");
    let refused = start().env("AWS_SECRET_ACCESS_KEY", "wrong").fails_with("check this host's AWS credentials");
    assert!(!refused.contains(keys.session_token.as_ref().unwrap()), "{refused}");
    start().envs(aws.env(Some(&keys_allowing(&aws, "other", &[])))).fails_with("`kms:Decrypt`");
    start().env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", free_port())).fails_with("KMS cannot be reached");
    aws.kms("DisableKey", &json!({ "KeyId": key }));
    start().fails_with("it is disabled");
    aws.kms("EnableKey", &json!({ "KeyId": key }));

    // Only starting needs KMS.
    let mut restarted = cluster.spawn("restarted", &mut start());
    restarted.logs("listening");
    drop(aws);
    cluster.admin(&["token", "create", "--kind", "worker", "--grant", "workers"]).ok();
}

#[test]
fn under_kms_the_backup_of_the_database_is_all_that_a_restore_needs() {
    let aws = Aws::start();
    let keys = keys_allowing(&aws, "limen", &["kms:Encrypt", "kms:Decrypt"]);
    let control_plane = [aws.env(Some(&keys)), vec![("LIMEN_KMS_KEY", aws.kms_key())]].concat();
    let (mut cluster, alice) = Cluster::with_alice(Options { control_plane, ..Options::default() });
    let (backup, data) = (cluster.path("backup.db"), cluster.path("control-plane"));
    cluster.control_plane().arg("backup").arg(&backup).ok();

    cluster.control_plane.stop(Signal::KILL);
    fs::remove_dir_all(&data).unwrap();
    limen_identity::files::create_dir(&data).unwrap();
    fs::rename(backup, data.join("limen.db")).unwrap();
    cluster.control_plane().args(["recover", "--accept-loss"]).ok();
    cluster.control_plane = cluster.start_control_plane();
    alice.gets_in("web");
    assert!(!data.join("sealing.key").exists());
}

#[test]
fn a_running_cluster_moves_between_keys_and_each_move_retires_the_old_key() {
    let aws = Aws::start();
    let keys = [aws.kms_key(), aws.kms_key()];
    let [first, second] = keys.each_ref().map(|key| Some(&**key));
    let control_plane = aws.env(Some(&keys_allowing(&aws, "limen", &["kms:Encrypt", "kms:Decrypt"])));
    let policy = "[grant.fleet]\nkind = 'worker'\njoin = 'fleet'\nlabels = { pool = 'fleet' }\n".into();
    let (mut cluster, alice) = Cluster::with_alice(Options { policy, control_plane, ..Options::default() });
    let fleet_token = cluster.admin(&["token", "create", "--kind", "worker", "--grant", "fleet"]).ok();
    let file = cluster.path("control-plane/sealing.key");
    let (old_key, unspent) = (fs::read(&file).unwrap(), cluster.token("workers"));

    under(&cluster, first).args(["token", "--grant", "workers"]).fails_with("sealed under a local key, not KMS");
    reseal(&cluster, LOCAL, LOCAL).fails_with("already sealed under");
    reseal(&cluster, LOCAL, Some(&keys[0].replace("key/", "key/0"))).fails_with("it does not exist");
    let write_only = aws.env(Some(&keys_allowing(&aws, "write-only", &["kms:Encrypt"])));
    reseal(&cluster, LOCAL, first).envs(write_only).fails_with("`kms:Decrypt`");

    reseal(&cluster, LOCAL, first).ok();
    assert!(!file.exists());
    reseal(&cluster, first, second).ok();
    assert!(!opens(&cluster, first));

    // As after a kill between the commit and the removal.
    fs::write(&file, &old_key).unwrap();
    let warned = under(&cluster, second).args(["token", "--grant", "workers"]).run();
    assert!(warned.status.success() && warned.stderr.contains("is not in use"), "{warned}");
    reseal(&cluster, second, LOCAL).fails_with("move it away");
    fs::remove_file(&file).unwrap();

    reseal(&cluster, second, LOCAL).ok();
    let new_key = fs::read(&file).unwrap();
    fs::write(&file, &old_key).unwrap();
    under(&cluster, LOCAL).args(["token", "--grant", "workers"]).fails_with("is not the sealing key of this database");
    fs::write(&file, new_key).unwrap();

    let moves: Vec<Value> = cluster.events("cluster.reseal").iter().map(|it| json!([it["from"], it["to"]])).collect();
    assert_eq!(moves, [json!(["local", first]), json!([first, second]), json!([second, "local"])]);
    assert_eq!(alice.limen(&["ssh", &format!("{}@web", login()), "echo hello"]).ok(), "hello\n");

    cluster.control_plane.stop(Signal::TERM);
    cluster.control_plane = cluster.start_control_plane();
    let _late = cluster.spawn("late", cluster.worker("late").args(["--join-token", &unspent]));
    cluster.awaits_worker("late");
    assert_eq!(cluster.admin(&["token", "reveal", "fleet", "--yes"]).ok(), fleet_token);

    a_kill_at_any_moment_leaves_one_key_that_opens(&cluster, first);
}

fn a_kill_at_any_moment_leaves_one_key_that_opens(cluster: &Cluster, kms: Option<&str>) {
    let (before, started) = (cluster.events("cluster.reseal").len(), Instant::now());
    reseal(cluster, LOCAL, kms).ok();
    let (whole, mut keys, mut moves) = (started.elapsed(), [kms, LOCAL], 1);
    for tenths in 3..13 {
        if keys[0] == kms {
            let _ = fs::remove_file(cluster.path("control-plane/sealing.key"));
        }
        let moving = Process::start(&mut reseal(cluster, keys[0], keys[1]), &cluster.path("reseal.log"));
        // This waits for nothing: it picks the moment.
        std::thread::sleep(whole * tenths / 10);
        drop(moving);
        let [old, new] = keys.map(|key| opens(cluster, key));
        assert_ne!(old, new, "after {tenths} tenths of a move");
        if new {
            keys.reverse();
            moves += 1;
        }
    }
    assert_eq!(cluster.events("cluster.reseal").len(), before + moves);
    cluster.admin(&["audit", "verify"]).ok();
}
