//! A connection that is refused or cut short is reset, never ended cleanly, and the person is told why.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use limen_e2e::{Run, Signal, eventually, free_port};

use super::{Forwarded, connect, is_reset, passes, resource, rest};

/// Closing with bytes unread is what makes a reset.
fn reset(mut socket: TcpStream, mut peer: &TcpStream) {
    peer.write_all(b"unread").unwrap();
    socket.read_exact(&mut [0]).unwrap();
    drop(socket);
}

#[test]
fn a_refusal_names_its_cause() {
    let mut it = Forwarded::start();
    let carol = it.cluster.person("carol@example.com", &[]);
    carol.limen(&["forward", "cache"]).fails_with("policy does not let you reach `cache`");
    it.alice.limen(&["forward", "missing"]).fails_with("policy does not let you reach `missing`");
    it.alice.limen(&["forward", "web"]).fails_with("`web` is of kind `ssh`");
    it.alice.limen(&["forward", "root@cache"]).fails_with("has no roles");
    it.alice.ssh("cache", "true").fails_with("limen forward cache");

    it.cluster.apply(&[("policy/down.toml", &resource("down", free_port(), "main"))]);
    let mut down = it.alice.forward("down");
    is_reset(&connect(&down));
    down.process.logs("the worker cannot reach the target: Connection refused");
    it.cluster.event("session.denied", |denied| denied["cause"] == "target_unreachable");

    it.cluster.set_local_policy("allowed_targets = ['127.0.0.1:1']");
    it.refuses("target_out_of_scope");

    it.cluster.apply(&[("policy/deny.toml", "[deny.cache]\nwho = '*'\non = { name = 'cache' }")]);
    it.refuses("policy does not let alice@example.com reach `cache`");
    it.cluster.event("session.denied", |denied| denied["cause"] == "not_allowed" && denied["resource"] == "cache");
    assert_eq!(it.listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[test]
fn a_kill_ends_one_connection_and_a_lock_ends_them_all() {
    let mut it = Forwarded::start();
    let (client, target) = it.greeted();
    let session = it.cluster.newest_session();
    let [(open, open_target), (answered, answered_target)] = [it.greeted(), it.greeted()];
    answered_target.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(&answered), b"");

    it.cluster.admin(&["kill", &session, "--reason", "wrong cache"]).ok();
    [&client, &target].into_iter().for_each(is_reset);
    it.forward.process.logs("wrong cache");
    let end = it.cluster.end_of(&session);
    assert_eq!((&end["cause"], &end["bytes_in"], &end["bytes_out"]), (&"killed".into(), &5.into(), &5.into()));
    passes(&open, &open_target, b"still here");

    it.cluster.admin(&["lock", "alice@example.com"]).ok();
    [&open, &open_target, &answered_target].into_iter().for_each(is_reset);
    let told = || it.forward.process.log().matches("alice@example.com is locked").count();
    eventually("the reason for both", || (told() == 2).then_some(()));

    it.cluster.admin(&["unlock", "alice@example.com"]).ok();
    it.cluster.person("alice@example.com", &[]).gets_in("web");
    it.greeted();
}

#[test]
fn a_break_anywhere_is_not_passed_on_as_a_clean_end() {
    let mut it = Forwarded::start();
    let (client, target) = it.greeted();
    reset(target, &client);
    is_reset(&client);
    it.forward.process.logs("the connection to the target was lost");

    let (client, target) = it.greeted();
    reset(client, &target);
    is_reset(&target);

    for signal in [Signal::INT, Signal::KILL] {
        let (client, target) = it.greeted();
        assert_eq!(it.forward.process.stop(signal).success(), signal == Signal::INT);
        [&client, &target].into_iter().for_each(is_reset);
        it.forward = it.alice.forward("cache");
    }

    let (client, target) = it.greeted();
    it.cluster.worker.stop(Signal::KILL);
    [&client, &target].into_iter().for_each(is_reset);
    it.forward.process.logs("session ended");

    let _second = it.cluster.add_worker("second", "workers");
    let (client, target) = it.greeted();
    it.cluster.proxy.stop(Signal::KILL);
    [&client, &target].into_iter().for_each(is_reset);
    it.forward.process.logs("the connection to the proxy was lost");
}

#[test]
fn what_limen_refuses_before_it_listens_is_audited_like_any_refusal() {
    let it = Forwarded::start();
    let rule = "[allow.db]\nwho = 'alice@example.com'\nkind = 'postgres'\non = '*'\nas = 'app'\n";
    it.cluster.apply(&[("policy/db.toml", &(resource("db", free_port(), "main").replace("tcp", "postgres") + rule))]);
    let is_audited = |command: &str, target: &str, cause: &str| {
        let before = it.cluster.events("session.denied").len();
        assert!(!it.alice.limen(&[command, target]).run().status.success());
        let [event] = &it.cluster.events("session.denied")[before..] else { panic!("no one event for {target}") };
        let (role, resource) = target.split_once('@').map_or((None, target), |(role, name)| (Some(role), name));
        assert_eq!([&event["user"], &event["resource"], &event["cause"]], ["alice@example.com", resource, cause]);
        assert_eq!(event["as"].as_str(), role);
    };
    for (command, target) in
        [("forward", "vault"), ("forward", "owner@db"), ("psql", "owner@db"), ("kubeconfig", "k8s")]
    {
        is_audited(command, target, "not_allowed");
    }
    // Policy allows these resources, so a slip in the command is no refusal.
    let before = it.cluster.events("session.denied").len();
    for slip in [["forward", "web"], ["forward", "db"], ["forward", "root@cache"], ["kubeconfig", "cache"]] {
        assert!(!it.alice.limen(&slip).run().status.success());
    }
    assert_eq!(it.cluster.events("session.denied").len(), before);
    it.cluster.admin(&["lock", "alice@example.com", "--reason", "left"]).ok();
    limen_e2e::eventually("the lock", || it.alice.ssh("web", "true").run().stderr.contains("is locked").then_some(()));
    is_audited("psql", "app@db", "locked");
}
