//! Bytes arrive whole and in order, and no channel holds up another.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::net::TcpListener;
use std::process::Stdio;

use limen_e2e::{Cluster, Options, Person, Process, Run, eventually, program};

use super::{alice_with, echoes, multiplexed, noise, with_option};

const MIB: u64 = 1 << 20;

/// OpenSSH's window is 2 MiB, and there are a few pipes on the way.
const MOST_IN_FLIGHT: u64 = 4 * MIB;

/// Waits until a sender has filled its window and stands still, while each of `others` goes on moving data.
#[track_caller]
fn stalls(mut sent: impl FnMut() -> u64, others: [&Person; 2]) {
    eventually("the sender to stop", || {
        let before = sent();
        others.iter().for_each(|other| drop(echoes(other, &noise(MOST_IN_FLIGHT as usize))));
        let after = sent();
        assert!(after < MOST_IN_FLIGHT, "{after} bytes were taken from the sender, with nobody reading them");
        (before > MIB && after == before).then_some(())
    });
}

#[test]
fn a_stalled_download_stops_the_target_and_nothing_else() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (_master, shared) = multiplexed(&cluster, &alice);
    let copy = cluster.path("sent");
    let mut download = shared.ssh("web", &format!("head -c {} /dev/zero | tee {}", 32 * MIB, copy.display()));
    let mut download = Process::start_unlogged(download.stdin(Stdio::null()).stdout(Stdio::piped()));
    stalls(|| fs::metadata(&copy).map_or(0, |copy| copy.len()), [&shared, &alice]);

    let mut output = download.child.stdout.take().unwrap();
    let reader = std::thread::spawn(move || io::copy(&mut output, &mut io::sink()).unwrap());
    assert!(download.exit().success());
    assert_eq!(reader.join().unwrap(), 32 * MIB);
}

#[test]
fn a_stalled_upload_stops_the_client_and_nothing_else() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (_master, shared) = multiplexed(&cluster, &alice);
    let (gate, count) = (cluster.path("gate"), cluster.path("count"));
    program("mkfifo").arg(&gate).ok();
    // Held open, so that the command ends with the test however that ends.
    let _held = File::options().read(true).write(true).open(&gate).unwrap();
    let mut input = tempfile::tempfile().unwrap();
    input.set_len(32 * MIB).unwrap();
    let mut upload = shared.ssh("web", &format!("read go < {}; wc -c > {}", gate.display(), count.display()));
    let mut upload = Process::start_unlogged(upload.stdin(input.try_clone().unwrap()).stdout(Stdio::null()));
    stalls(|| input.stream_position().unwrap(), [&shared, &alice]);

    fs::write(&gate, "\n").unwrap();
    assert!(upload.exit().success());
    assert_eq!(fs::read_to_string(count).unwrap().trim(), (32 * MIB).to_string());
}

#[test]
fn cat_sends_128_mib_back() {
    let (_cluster, alice) = Cluster::with_alice(Options::default());
    echoes(&alice, &noise(128 << 20));
}

#[test]
fn input_written_the_instant_a_channel_opens_is_never_lost() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (_master, shared) = multiplexed(&cluster, &alice);
    std::thread::scope(|scope| {
        for (person, times) in [(&shared, 100), (&shared, 100), (&shared, 100), (&alice, 20)] {
            scope.spawn(move || (0..times).for_each(|time| drop(echoes(person, &noise(1 + time * 701)))));
        }
    });
}

#[test]
fn a_forward_to_a_server_that_never_answers_leaves_the_shell_live() {
    let (cluster, alice) = alice_with("'port-forward'");
    let (_master, shared) = multiplexed(&cluster, &alice);
    let mut shell = shared.shell("web");
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut input = tempfile::tempfile().unwrap();
    input.set_len(1024 * MIB).unwrap();
    let mut forward = shared.openssh("ssh");
    forward.args(["-W", &deaf.local_addr().unwrap().to_string(), &shared.host("web")]);
    let mut forward = Process::start_unlogged(forward.stdin(input.try_clone().unwrap()).stdout(Stdio::null()));

    eventually("the forward to fill up", || {
        let before = input.stream_position().unwrap();
        shell.answers();
        (before > MIB && input.stream_position().unwrap() == before).then_some(())
    });
    shell.answers();
    assert!(forward.is_running());
}

#[test]
fn a_flood_of_output_stops_for_ctrl_c_and_for_a_closed_pipe() {
    let (_cluster, alice) = Cluster::with_alice(Options::default());
    let mut shell = alice.shell("web");
    shell.types("yes flo''od\n");
    shell.0.logs(&"flood\r\n".repeat(10_000));
    shell.types("\x03");
    shell.answers();

    let mut yes = Process::start_unlogged(alice.ssh("web", "yes").stdin(Stdio::null()).stdout(Stdio::piped()));
    assert_eq!(program("head").arg("-1").stdin(yes.child.stdout.take().unwrap()).output().unwrap().stdout, b"y\n");
    yes.exit();
}

#[test]
fn long_copies_survive_constant_rekeying_at_the_client_the_server_and_both() {
    for (sshd, clients) in [("", &["128K"][..]), ("RekeyLimit 192K\nLogLevel DEBUG1", &["default", "128K"])] {
        let (cluster, alice) = Cluster::with_alice(Options { sshd, ..Options::default() });
        for &limit in clients {
            let alice = with_option(&with_option(&alice, "RekeyLimit", limit), "LogLevel", "DEBUG1");
            let exchanges = |log: &str| log.matches("SSH2_MSG_NEWKEYS received").count();
            let before = exchanges(&cluster.sshd.process.log());
            let at_client = exchanges(&echoes(&alice, &noise(4 << 20)));
            let at_server = exchanges(&cluster.sshd.process.log()) - before;
            assert_eq!((at_client > 2, at_server > 2), (limit != "default", !sshd.is_empty()));
        }
    }
}

#[test]
fn a_command_ends_as_it_would_with_plain_ssh() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let ran = alice.ssh("web", "printf out; printf err >&2; exit 42").run();
    assert_eq!((ran.status.code(), &ran.stdout[..], &ran.stderr[..]), (Some(42), &b"out"[..], "err"));
    assert_eq!(cluster.event("ssh.exit", |_| true)["status"], 42);
    assert_eq!(cluster.event("session.end", |_| true)["cause"], "closed");

    assert_eq!(alice.ssh("web", "kill -TERM $$").run().status.code(), Some(255));
    cluster.event("ssh.exit", |exit| exit["signal"] == "TERM");
    let mut ssh = alice.limen(&["ssh", &alice.host("web"), "exit 42"]);
    assert_eq!(ssh.env("SHELL", "/usr/sbin/nologin").run().status.code(), Some(42));
}

#[test]
fn twenty_commands_over_one_connection_each_have_their_own_events() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (_master, shared) = multiplexed(&cluster, &alice);
    for status in 0..20 {
        assert_eq!(shared.ssh("web", &format!("exit {status}")).run().status.code(), Some(status));
    }

    cluster.event("ssh.exit", |exit| exit["status"] == 19);
    let (sessions, commands, exits) = (cluster.sessions(), cluster.events("ssh.exec"), cluster.events("ssh.exit"));
    assert_eq!((sessions.len(), commands.len(), exits.len()), (1, 20, 20));
    for (status, (command, exit)) in commands.iter().zip(&exits).enumerate() {
        assert_eq!((&command["command"], &exit["status"]), (&format!("exit {status}").into(), &status.into()));
        assert_eq!((&command["session"], &command["channel"]), (&sessions[0]["id"], &exit["channel"]));
        assert_eq!(commands.iter().filter(|other| other["channel"] == command["channel"]).count(), 1);
    }
}
