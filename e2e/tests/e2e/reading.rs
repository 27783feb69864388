//! Reading the record: what the lists and the players show, and that reading the trail is in the trail.

use limen_e2e::{ADMIN, Cluster, Options, Person, Run, Web, around, eventually, program};
use serde_json::Value;

/// What `limen ARGS` writes to a terminal.
fn on_a_terminal(person: &Person, args: &[&str]) -> String {
    let mut python = program("python3");
    python.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]);
    around(python, &person.limen(args)).ok()
}

#[test]
fn each_way_of_reading_the_trail_is_audited_and_polling_adds_nothing() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    alice.ssh("web", "true").ok();
    let session = cluster.newest_session();
    let mut follower = cluster.spawn("follower", &mut cluster.admin(&["audit", "--follow"]));
    follower.logs(r#""how":"follow""#);
    for _ in 0..5 {
        cluster.admin(&["audit", "--user", "alice@example.com", "--since", "1h"]).ok();
    }
    let web = Web::enter(&cluster.admin);
    web.get("/console/audit?type=ssh.exec").says(200, "ssh.exec");
    web.get(&format!("/console/sessions/{session}")).says(200, "Command");
    cluster.admin(&["audit", "verify"]).ok();
    follower.logs(r#""how":"verify""#);

    let events = follower.log();
    let events = events.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let reads = events.filter(|event| event["type"] == "audit.read" && event["by"] == ADMIN);
    let words =
        |read: Value| ["how", "of_user", "of_type", "of_session"].map(|key| read[key].as_str().unwrap_or("")).join(" ");
    let reads: Vec<_> = reads.map(words).collect();
    let page = format!("console   {session}");
    assert_eq!(reads, ["follow   ", "list alice@example.com  ", "console  ssh.exec ", &page, "verify   "]);
}

#[test]
fn a_terminal_is_sent_no_control_character_of_an_asciicast_and_no_raw_output() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let mut shell = alice.shell("web");
    shell.types("printf 'be\\302\\23521t\\177\\302\\234fore\\n'; exit\n");
    let session = cluster.newest_session();
    cluster.end_of(&session);
    let exact = alice.limen(&["play", &session, "--format", "asciicast"]).ok();
    let shown = on_a_terminal(&alice, &["play", &session, "--format", "asciicast"]);
    assert!(exact.contains('\u{9d}') && !shown.contains(|c: char| c.is_control() && !"\r\n".contains(c)), "{shown:?}");
    let read = |cast: &str| Vec::from_iter(cast.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(read(&shown), read(&exact));
    assert!(on_a_terminal(&alice, &["play", &session, "--format", "raw"]).contains("send it to a file or a pipe"));
}

#[test]
fn a_script_and_what_is_masked_in_it_show_in_both_players_and_in_the_lists() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    alice.ssh("web", "sh").feed(b"API_TOKEN=hunter2 true\nprintf 'name \\260\\241.txt\\n' # for the record\n").ok();
    let session = cluster.newest_session();
    cluster.end_of(&session);
    let played = cluster.play(&session);
    for shown in ["--- input ---\n", "API_TOKEN=*** true\n", "masked", "name \\xb0\\xa1.txt\n"] {
        assert!(played.contains(shown), "{played}");
    }
    assert_eq!(alice.limen(&["play", &session, "--format", "raw"]).run().stdout, b"name \xb0\xa1.txt\n");
    assert!(cluster.admin(&["sessions"]).ok().contains("left out: secret"));

    let web = Web::enter(&alice);
    web.get("/console/my-sessions").says(200, "left out: secret");
    for text in ["for+the+record", "masked"] {
        let search = format!("/console/sessions/{session}/search?viewing={session}&text={text}");
        let found = format!(r#""found":"{}""#, text.replace('+', " "));
        eventually("a hit", || web.curl(&search).ok().contains(&found).then_some(()));
    }
}
