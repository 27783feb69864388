//! Starting a daemon: in any order, again, and on a data folder that is not as it was left.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use limen_e2e::{Cluster, Options, Run, Signal, binary, eventually, free_port};

use super::gives_up;

#[track_caller]
fn assert_private(path: &Path) {
    let about = match fs::metadata(path) {
        // A segment that was shipped since its folder was listed.
        Err(error) if error.kind() == ErrorKind::NotFound && path.iter().any(|part| part == "spool") => return,
        about => about.unwrap(),
    };
    let mode = about.permissions().mode() & 0o777;
    assert_eq!(mode, if about.is_dir() { 0o700 } else { 0o600 }, "{} has mode {mode:o}", path.display());
    fs::read_dir(path).into_iter().flatten().for_each(|entry| assert_private(&entry.unwrap().path()));
}

#[test]
fn daemons_that_start_in_the_wrong_order_wait_for_each_other() {
    let mut cluster = Cluster::start(Options::default());
    let (for_worker, for_proxy, port) = (cluster.token("workers"), cluster.token("proxies"), free_port());
    cluster.control_plane.stop(Signal::TERM);

    let mut worker = cluster.worker("early");
    worker.args(["--join-token", &for_worker, "--proxy-addr", &format!("localhost:{port}")]);
    let mut impatient = cluster.spawn("early", &mut worker);
    impatient.logs("enrollment failed; retrying");
    assert!(impatient.stop(Signal::TERM).success());

    let mut early = cluster.spawn("early", &mut worker);
    let mut edge = cluster.spawn("edge", cluster.proxy("edge", port).args(["--join-token", &for_proxy]));
    for daemon in [&mut early, &mut edge] {
        daemon.logs("enrollment failed; retrying");
        daemon.logs("Unavailable");
    }
    cluster.control_plane = cluster.start_control_plane();
    early.logs("tunnel open");
}

#[test]
fn daemons_restart_without_a_token_from_private_folders_of_their_own() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let _shell = alice.shell("web");
    for folder in ["worker", "proxy", "alice@example.com/clusters"] {
        assert_private(&cluster.path(folder));
    }
    assert_eq!(fs::metadata(cluster.path("control-plane")).unwrap().permissions().mode() & 0o777, 0o700);
    gives_up(&mut cluster.worker("worker"), "another process is using");
    gives_up(&mut cluster.proxy("proxy", free_port()), "another process is using");
    gives_up(&mut cluster.proxy("second", cluster.proxy_port), "choose another with --listen");

    cluster.worker.stop(Signal::KILL);
    cluster.proxy.stop(Signal::KILL);
    gives_up(&mut cluster.worker("proxy"), "give this worker its own --data-dir");
    cluster.proxy = cluster.spawn("proxy", &mut cluster.proxy("proxy", cluster.proxy_port));
    // As a unit file would: it still names the token's file, which has been deleted.
    cluster.worker = cluster.spawn("worker", cluster.worker("worker").arg("--token-file").arg(cluster.path("gone")));
    cluster.proxy.logs("tunnel open");
    alice.ssh("web", "true").ok();
    assert_eq!((cluster.events("worker.enroll").len(), cluster.events("proxy.enroll").len()), (1, 1));
}

#[test]
fn missing_or_damaged_trust_state_stops_the_daemon_even_with_a_token() {
    let mut cluster = Cluster::start(Options::default());
    let token = cluster.token("workers");
    cluster.worker.stop(Signal::TERM);
    let identity = cluster.path("worker/identity");
    let refuses = || gives_up(cluster.worker("worker").args(["--join-token", &token]), identity.to_str().unwrap());
    for file in ["state", "manifest", "key.pem", "certificate.pem"].map(|name| identity.join(name)) {
        let whole = fs::read(&file).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 3] ^= 0x80;
        for damaged in [&[][..], &whole[..whole.len() / 2], &flipped] {
            fs::write(&file, damaged).unwrap();
            refuses();
        }
        // Without a certificate it is a join that was cut short, which a token may finish.
        if !file.ends_with("certificate.pem") {
            fs::remove_file(&file).unwrap();
            refuses();
        }
        fs::write(&file, whole).unwrap();
    }
    let key = fs::read(identity.join("key.pem")).unwrap();
    fs::copy(cluster.path("proxy/identity/key.pem"), identity.join("key.pem")).unwrap();
    refuses();
    fs::write(identity.join("key.pem"), key).unwrap();
    cluster.spawn("worker", &mut cluster.worker("worker")).logs("tunnel open");
}

#[test]
fn both_ends_say_why_a_tunnel_is_down() {
    let mut cluster = Cluster::start(Options::default());
    let logged = |log: String, words: [&str; 2]| {
        log.lines().any(|line| words.iter().all(|word| line.contains(word))).then_some(())
    };
    cluster.proxy.stop(Signal::KILL);
    eventually("the worker's reason", || logged(cluster.worker.log(), ["tunnel failed; reconnecting", "cannot reach"]));
    cluster.proxy = cluster.spawn("proxy", &mut cluster.proxy("proxy", cluster.proxy_port));
    cluster.proxy.logs("tunnel open");

    // Stopped, so that it cannot hear the news and hang up first.
    cluster.worker.signal(Signal::STOP);
    cluster.admin(&["revoke", "worker"]).ok();
    eventually("the proxy's reason", || logged(cluster.proxy.log(), ["rejected tunnel", "revoked"]));
    cluster.worker.signal(Signal::CONT);
    assert_eq!(cluster.worker.exit().code(), Some(1));
    gives_up(&mut cluster.worker("worker"), "to enroll this host again, remove");
}

#[test]
fn bad_usage_exits_1_and_names_the_mistake() {
    for name in ["limen", "limen-control-plane", "limen-proxy", "limen-worker"] {
        gives_up(binary(name).arg("--no-such-flag"), "--no-such-flag");
        assert!(binary(name).arg("--help").ok().contains("Usage:"));
    }
    gives_up(&mut binary("limen-control-plane"), "--data-dir");
    gives_up(&mut binary("limen-proxy"), "--control-plane-addr");
    gives_up(&mut binary("limen-worker"), "--proxy-addr");

    let (dir, nowhere) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", free_port()));
    fs::write(dir.path().join("blank"), "\n").unwrap();
    for (flags, why) in [
        (&[][..], "has not joined a cluster; pass --join-token or --token-file"),
        (&["--token-file", "absent"], "cannot read `absent`"),
        (&["--token-file", "blank"], "`blank` holds no token"),
        (&["--token-file", "blank", "--join-token", "static"], "cannot be used with"),
        (&["--join-token", "static", "--ca-file", "blank"], "no PEM certificate"),
        (&["--ca-pin", "abc"], "64 hex digits"),
        (&["--proxy-addr", "https://localhost"], "is not HOST:PORT"),
    ] {
        let mut worker = binary("limen-worker");
        worker.current_dir(&dir).env("LIMEN_PROXY_ADDR", &nowhere).args(["--data-dir", "data"]);
        gives_up(worker.args(flags), why);
    }
}
