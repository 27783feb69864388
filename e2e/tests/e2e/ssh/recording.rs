//! What a session showed is recorded and what was typed is not. A session that cannot be recorded ends.

use std::fs;

use limen_e2e::{Cluster, Options, Run, Shell, Signal, eventually, program};
use serde_json::Value;

/// A recording that is valid asciicast v2.
struct Cast {
    header: Value,
    events: Vec<(f64, char, String)>,
}

impl Cast {
    #[track_caller]
    fn of(cluster: &Cluster, session: &str) -> Self {
        let text = cluster.admin.limen(&["play", session, "--format", "asciicast"]).ok();
        let (header, events) = text.split_once('\n').unwrap();
        let header: Value = serde_json::from_str(header).unwrap();
        let events: Vec<(f64, char, String)> = events.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(header["version"] == 2 && header["width"].is_u64() && header["height"].is_u64(), "{header}");
        assert!(events.is_sorted_by_key(|(at, ..)| *at) && events.iter().all(|(_, code, _)| "omr".contains(*code)));
        Self { header, events }
    }

    fn all(&self, code: char) -> Vec<&str> {
        self.events.iter().filter(|event| event.1 == code).map(|event| event.2.as_str()).collect()
    }

    fn output(&self) -> String {
        self.all('o').concat()
    }
}

/// Has the shell print `text`, in a way that the echo of the command does not.
#[track_caller]
fn prints(shell: &mut Shell, text: &str) {
    shell.types(&format!("echo {}\n", text.replace(' ', "' '")));
    shell.0.logs(text);
}

#[test]
fn a_terminal_is_recorded_as_it_runs_with_its_size_and_without_keystrokes() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (name, config) = (cluster.path("tty"), alice.ssh_config.display());
    let ssh = format!("tty > {}; stty cols 100 rows 30; exec ssh -F {config} {}", name.display(), alice.host("web"));
    let mut shell = Shell(cluster.spawn("terminal", program("script").args(["-qefc", &ssh, "/dev/null"])));
    shell.answers();
    let session = cluster.newest_session();

    shell.types("bash -c 'read -s -p Pass\"\"word: word; echo \"length ${#word}\"'\n");
    shell.0.logs("Password:");
    shell.types("hunter2hunter2\n");
    shell.0.logs("length 14");
    let play = || cluster.play(&session);
    eventually("the running session's recording", || play().contains("length 14").then_some(()));

    program("stty").args(["-F", fs::read_to_string(name).unwrap().trim(), "cols", "132"]).ok();
    shell.types("until stty size | grep ' 132'; do sleep 0.1; done; printf '\\033[1mbold\\033[0m\\n'; exit\n");
    assert!(shell.0.exit().success());
    cluster.end_of(&session);

    let cast = Cast::of(&cluster, &session);
    assert_eq!((&cast.header["width"], &cast.header["height"]), (&100.into(), &30.into()));
    assert_eq!(cast.all('r'), ["132x30"]);
    assert!(cast.output().contains("\x1b[1mbold") && shell.0.log().contains(&cast.output()));
    assert!(play().contains("bold\n") && !play().contains('\x1b'));
    assert_eq!(cluster.event("ssh.shell", |_| true)["terminal"], true);
    for record in [cast.output(), cluster.admin(&["audit"]).ok(), cluster.worker.log()] {
        assert!(!record.contains("hunter2"), "{record}");
    }
}

#[test]
fn output_is_recorded_to_its_last_byte_but_cut_at_1_mib_without_a_terminal() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let record = |terminal: &str, command: &str| {
        let shown = alice.openssh("ssh").args([terminal, &alice.host("web"), command]).ok();
        let session = cluster.newest_session();
        cluster.end_of(&session);
        (shown, Cast::of(&cluster, &session))
    };
    for terminal in ["-T", "-tt"] {
        assert_eq!(record(terminal, "printf 'gone at once é'").1.output(), "gone at once é");
    }

    // Long enough that some packet ends within a character.
    let (shown, cast) = record("-tt", "seq -f '%g €€€€€€€€€€€€' 50000");
    assert!(shown.len() > 2 << 20 && cast.output() == shown);

    let (shown, cast) = record("-T", "seq 400000");
    assert!(shown.ends_with("\n400000\n") && cast.output() == shown[..1 << 20]);
    assert!(cast.all('m').last().unwrap().ends_with("output past 1 MiB is not recorded"));
}

#[test]
fn a_killed_worker_ships_the_recording_after_a_restart_even_if_nothing_could_be_shipped_before() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    for is_paused in [false, true] {
        alice.gets_in("web");
        let mut shell = alice.shell("web");
        let session = cluster.newest_session();
        if is_paused {
            cluster.control_plane.signal(Signal::STOP);
        }
        prints(&mut shell, "last words");
        cluster.worker.stop(Signal::KILL);
        shell.ends_with("session ended");

        cluster.worker = cluster.spawn("worker", &mut cluster.worker("worker"));
        cluster.control_plane.signal(Signal::CONT);
        assert_eq!(cluster.end_of(&session)["cause"], "interrupted");
        let spooled = cluster.path("worker/spool").join(&session);
        eventually("an empty spool", || (!spooled.exists()).then_some(()));
        assert!(Cast::of(&cluster, &session).output().contains("last words"));
        let listed = &cluster.sessions()[0];
        assert_eq!((&listed["active"], &listed["cause"]), (&false.into(), &"interrupted".into()));
    }
    cluster.admin(&["audit", "verify"]).ok();
}

#[test]
fn a_full_spool_ends_the_session_and_refuses_new_ones_until_it_is_shipped() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    cluster.worker.stop(Signal::TERM);
    cluster.worker = cluster.spawn("worker", cluster.worker("worker").args(["--spool-mib", "1"]));
    alice.gets_in("web");
    let mut shell = alice.shell("web");
    let session = cluster.newest_session();

    cluster.control_plane.signal(Signal::STOP);
    shell.types("seq -f 'line %.0f.' 1000000\n");
    shell.ends_with("the worker's spool is full");
    alice.ssh("web", "true").fails_with("the worker's spool is full");

    cluster.control_plane.signal(Signal::CONT);
    assert_eq!(cluster.end_of(&session)["cause"], "not_recorded");
    cluster.event("session.denied", |denied| denied["cause"] == "not_recorded");
    let shown = shell.0.log();
    let last_seen = shown.lines().rfind(|line| line.starts_with("line ") && line.ends_with('.')).unwrap();
    assert!(Cast::of(&cluster, &session).output().contains(last_seen), "`{last_seen}` was shown but not recorded");
    alice.gets_in("web");
}
