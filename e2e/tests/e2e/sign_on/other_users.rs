//! A second account on the person's machine, which can read the browser's arguments and reach every port on loopback.

use std::fs;
use std::process::Command;

use limen_e2e::{Browser, Cluster, Options, Person, Process, Run, eventually, program};

use super::{first_contact, login, mocked};
use crate::tcp::other_users::as_another_user;

/// Starts `command` with a browser that does nothing, and returns what that was given.
fn browser_argument(cluster: &Cluster, command: &mut Command) -> (Process, String) {
    let (script, noted) = (cluster.path("browser"), cluster.path("arguments"));
    fs::write(&script, format!("echo \"$@\" >{}", noted.display())).unwrap();
    let process = cluster.spawn("limen", command.env("BROWSER", format!("sh {}", script.display())));
    (process, eventually("the browser", || Some(fs::read_to_string(&noted).ok()?.strip_suffix('\n')?.to_owned())))
}

#[track_caller]
fn answers_no_other_user(url: &str) {
    let ran = as_another_user(program("curl").args(["-sik", url])).run();
    assert!(!ran.status.success() && ran.stdout.is_empty(), "{ran}");
}

#[test]
fn another_user_cannot_take_the_consoles_ticket_and_a_real_browser_gets_it() {
    let cluster = Cluster::start(Options::default());
    let (mut console, argument) = browser_argument(&cluster, &mut cluster.admin.limen(&["console"]));
    answers_no_other_user(&argument);
    console.logs("it is from another user of this machine");
    assert!(!console.log().contains("ticket=") && cluster.events("console.login").is_empty());

    let browser = Browser::start();
    browser.go(&argument);
    assert_eq!(browser.text(".me b"), "admin@example.com");
    assert!(console.exit().success());
}

#[test]
fn another_user_can_neither_read_a_logins_address_nor_finish_it_as_someone_else() {
    let (_mock, cluster) = mocked();
    let person = Person::at(cluster.path("home"));
    let (mut waiting, argument) = browser_argument(&cluster, login(&person).args(first_contact(&cluster)));
    answers_no_other_user(&argument);

    // Even with the address, which a terminal shows to everyone when it is clicked.
    let redirect = |url: &str| program("curl").args(["-s", "--write-out", "%{redirect_url}", url]).ok();
    let callback = redirect(&redirect(&argument));
    assert!(callback.contains("/callback?") && !argument.contains("state="), "{argument} {callback}");
    answers_no_other_user(&callback);
    assert!(waiting.is_running());

    program("curl").args(["-s", &callback]).ok();
    assert!(waiting.exit().success());
}
