//! A second account on the person's machine, which can reach every port on loopback.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use limen_e2e::{Cluster, Database, Options, Person, Process, Run, Signal, free_port, program};

use super::{Forwarded, rest};

const NOBODY: u32 = 65534;
const REFUSED: &str = "refused: it is from another user of this machine (uid 65534)";

/// Sends a word to a port or a socket, and waits for an answer or the end.
const CLIENT: &str = "
import socket, sys
to = sys.argv[1]
client = socket.socket(socket.AF_INET if to.isdigit() else socket.AF_UNIX)
client.connect(('127.0.0.1', int(to)) if to.isdigit() else to)
client.sendall(b'word')
client.shutdown(socket.SHUT_WR)
print(client.recv(99))
";

fn client(to: &str) -> Command {
    let mut python = program("/usr/bin/python3");
    python.args(["-c", CLIENT, to]);
    python
}

pub(crate) fn as_another_user(command: &mut Command) -> &mut Command {
    command.uid(NOBODY).gid(NOBODY).current_dir("/")
}

fn forward(cluster: &Cluster, person: &Person, args: &[&str]) -> Process {
    let mut forward = cluster.spawn("forward", person.limen(&["forward"]).args(args));
    forward.logs("Forwarding");
    forward
}

#[track_caller]
fn gets_through(it: &Forwarded, client: &mut Command) {
    let mut client = it.cluster.spawn("client", client);
    assert_eq!(rest(&it.accept()), b"word");
    assert!(client.exit().success());
}

#[test]
fn a_forward_serves_only_its_own_user_unless_it_is_shared() {
    let mut it = Forwarded::start();
    let port = it.forward.port.to_string();
    let mut other = it.cluster.spawn("other", as_another_user(&mut client(&port)));
    it.forward.process.logs(REFUSED);
    assert!(!other.exit().success());

    // Nor by closing at once, after which the kernel may call the socket root's.
    it.forward.process.signal(Signal::STOP);
    as_another_user(program("bash").args(["-c", &format!("echo word >/dev/tcp/127.0.0.1/{port}; sleep 0.3")])).ok();
    it.forward.process.signal(Signal::CONT);
    it.forward.process.logs_times("refused: ", 2);

    gets_through(&it, &mut client(&port));
    assert_eq!(it.cluster.events("session.start").len(), 1);

    let port = free_port().to_string();
    it.alice.limen(&["forward", "cache", "--address", "192.0.2.1"]).fails_with("pass --share too");
    let _shared = forward(&it.cluster, &it.alice, &["cache", "--port", &port, "--share"]);
    gets_through(&it, as_another_user(&mut client(&port)));
}

#[test]
fn a_socket_is_private_unless_it_is_shared_and_takes_the_place_of_nothing_that_is_in_use() {
    let it = Forwarded::start();
    let path = it.cluster.path("socket");
    let args = ["cache", "--socket", path.to_str().unwrap()];
    let mut private = forward(&it.cluster, &it.alice, &args);
    gets_through(&it, &mut client(args[2]));
    as_another_user(&mut client(args[2])).fails_with("Permission denied");
    program("chmod").arg("666").arg(&path).ok();
    as_another_user(&mut client(args[2])).run();
    private.logs(REFUSED);

    private.stop(Signal::KILL);
    let mut shared = forward(&it.cluster, &it.alice, &[&args[..], &["--share"]].concat());
    gets_through(&it, as_another_user(&mut client(args[2])));
    it.alice.limen(&["forward"]).args(args).fails_with("cannot listen on");
    assert!(shared.stop(Signal::TERM).success() && !path.exists());

    fs::write(&path, "a file").unwrap();
    it.alice.limen(&["forward"]).args(args).fails_with("cannot listen on");
    assert_eq!(fs::read_to_string(&path).unwrap(), "a file");
}

#[test]
fn another_user_reaches_a_database_neither_through_a_forward_nor_through_psqls_socket() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let database = Database::start(&cluster);
    let rule = "[allow.db]\nwho = 'alice@example.com'\nkind = 'postgres'\non = '*'\nas = 'app'\n";
    cluster.apply(&[("policy/db.toml", &(database.resource("db") + rule))]);
    let psql = |port| {
        let mut psql = Database::client("psql", port);
        psql.args(["-XAtc", "select current_user"]);
        psql
    };
    let mut forward = alice.forward("app@db");
    assert_eq!(psql(forward.port).ok(), "app\n");
    assert!(!as_another_user(&mut psql(forward.port)).run().status.success());
    forward.process.logs(REFUSED);

    let mut open = cluster.spawn("psql", &mut alice.limen(&["psql", "app@db", "-Xc", "\\echo :HOST", "-f", "-"]));
    open.logs("\n");
    as_another_user(psql(5432).env("PGHOST", open.log().trim())).fails_with("Permission denied");
    assert_eq!(cluster.events("session.start").len(), 2);
}
