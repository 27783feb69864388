//! Logins that expire, and commands that race with new ones.

use std::process::Command;
use std::thread;

use limen_e2e::{Cluster, Person, Run, binary, eventually, free_port, program};
use serde_json::json;

use super::{CURL, login, mocked};

const PLUGIN: &str = r#""$LIMEN" kube-token --home "$LIMEN_HOME" --cluster test kube"#;

fn expired(cluster: &Cluster) -> Person {
    let alice = cluster.person("alice@example.com", &["--ttl", "1s"]);
    eventually("the login to expire", || alice.limen(&["clusters"]).ok().contains("expired").then_some(()));
    alice
}

fn shell(person: &Person, name: &str) -> Command {
    let mut command = program(name);
    command.env("LIMEN", binary("limen").get_program()).env("LIMEN_HOME", &person.home).current_dir(&person.home);
    command.env("BROWSER", CURL).env("LIMEN_CALLBACK_PORT", free_port().to_string()).env("SHELL", "/bin/sh");
    command
}

/// What `script` shows in a terminal.
fn in_terminal(person: &Person, script: &str) -> String {
    shell(person, "script").args(["-qec", script, "/dev/null"]).ok()
}

#[test]
fn an_expired_login_brings_one_prompt_in_a_terminal_and_none_elsewhere() {
    let (mock, cluster) = mocked();
    let alice = expired(&cluster);
    let thirty = format!("for n in $(seq 30); do {PLUGIN} >token-$n </dev/null & done; wait; cat token-*");

    let ran = shell(&alice, "sh").args(["-c", &thirty]).run();
    assert_eq!(ran.stderr.matches("; run `limen login test`").count(), 30, "{ran}");
    alice.ssh("web", "true").fails_with("; run `limen login test`");
    assert!(in_terminal(&alice, r#""$LIMEN" status; true"#).contains("your login expired"));
    assert_eq!(mock.prompts(), 0);

    let shown = in_terminal(&alice, &thirty);
    assert_eq!((shown.matches("ExecCredential").count(), mock.prompts()), (30, 1), "{shown}");
    assert!(std::fs::read_to_string(alice.home.join("token-1")).unwrap().starts_with('{'));

    let ssh = format!("ssh -F ssh_config {} echo in''side </dev/null | cat", alice.host("web"));
    let shown = in_terminal(&expired(&cluster), &ssh);
    assert!(shown.contains("inside") && mock.prompts() == 2, "{shown}");

    // The browser comes only once both others are waiting, and then the person says no.
    mock.follow(json!({ "redirect": { "error": "access_denied" } }));
    let script = format!("for n in 1 2 3; do BROWSER=true {PLUGIN} & done; wait");
    let (alice, log) = (expired(&cluster), cluster.path("terminal.log"));
    let mut terminal = limen_e2e::Process::start(shell(&alice, "script").args(["-qec", &script, "/dev/null"]), &log);
    let url = eventually("one prompt and two waiters", || {
        let log = Some(terminal.log()).filter(|log| log.matches("Waiting for the login").count() == 2)?;
        Some(log[log.find("http://")?..].split_once('\r')?.0.to_owned())
    });
    program("curl").args(["-sL", &url]).ok();
    terminal.exit();
    assert_eq!((terminal.log().matches("your login expired").count(), mock.prompts()), (3, 3));
}

#[test]
fn commands_work_while_logins_race_them() {
    let (_mock, cluster) = mocked();
    let alice = cluster.person("alice@example.com", &["--idp-group", "SRE"]);
    thread::scope(|scope| {
        let logins = [(); 3].map(|()| scope.spawn(|| (0..3).for_each(|_| drop(login(&alice).ok()))));
        loop {
            let is_last = logins.iter().all(|logins| logins.is_finished());
            assert_eq!(alice.ssh("web", "echo in").ok(), "in\n");
            if is_last {
                break;
            }
        }
    });
    assert_eq!(cluster.events("user.login").iter().filter(|event| event["subject"] == "1").count(), 9);
}
