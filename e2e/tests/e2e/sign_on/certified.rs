//! The certified provider, and a real browser.

use std::fs;
use std::io::Write;

use limen_e2e::{Browser, Cluster, Person, Process, Provider, Run, eventually, login};
use serde_json::json;

use super::{cluster, first_contact};

/// Starts `limen login`, and takes `browser`, with no cookies, to the page that it names.
fn begin(cluster: &Cluster, person: &Person, flags: &[String], browser: &Browser) -> Process {
    let mut command = person.limen(&["login"]);
    let process = Process::start(command.env("BROWSER", "true").args(flags), &cluster.path("login.log"));
    let url = eventually("a URL", || Some(process.log().split_once(":\n\n  ")?.1.split_once('\n')?.0.to_owned()));
    browser.devtools("Network.clearBrowserCookies", json!({}));
    browser.go(&url);
    process
}

#[track_caller]
fn ends_in_a_session(mut logging_in: Process, person: &Person, name: &str) {
    assert!(logging_in.exit().success());
    assert!(logging_in.log().contains(&format!("Logged in to test as {name}@example.com until")));
    assert_eq!(person.limen(&["ssh", &format!("{}@web", login()), "echo", "in"]).ok(), "in\n");
}

#[test]
fn people_log_in_through_providers_like_okta_and_dex_with_no_restart_between() {
    let mut provider = Provider::reserve();
    let cluster = cluster([provider.variables(), vec![("LIMEN_OIDC_DEVICE_FLOW", "true".into())]].concat());
    let (person, no_browser) = (Person::at(cluster.path("home")), ["--no-browser".to_owned()]);
    person.limen(&["login"]).args(first_contact(&cluster)).fails_with("cannot use the identity provider");

    let redirects = [8351, 8352, 8353].map(|port| format!("http://127.0.0.1:{port}/callback"));
    provider.start("okta", &redirects);
    let browser = Browser::start();
    let logging_in = begin(&cluster, &person, &first_contact(&cluster), &browser);
    provider.log_in(&browser, "alice");
    browser.shows("You can close this tab");
    assert_eq!(browser.run("return location.pathname"), "/callback");
    browser.screenshot(&cluster.path("page.png"));
    assert!(fs::read(cluster.path("page.png")).unwrap().starts_with(b"\x89PNG"));
    ends_in_a_session(logging_in, &person, "alice");
    let event = cluster.event("user.login", |event| event["user"] == "alice@example.com");
    assert_eq!([&event["subject"], &event["idp_groups"]], [&json!("alice"), &json!(["SRE"])]);

    // With no device flow for this client, a remote shell takes the address that the browser ends on.
    let mut logging_in = begin(&cluster, &person, &no_browser, &browser);
    provider.log_in(&browser, "crowd");
    let address = eventually("the redirect", || Some(browser.url()).filter(|url| url.contains("/callback?")));
    write!(logging_in.child.stdin.as_ref().unwrap(), " {address}\r\n").unwrap();
    logging_in.logs("Paste that page's address");
    ends_in_a_session(logging_in, &person, "crowd");
    assert_eq!(person.limen(&["status", "--format", "json"]).json()["idp_groups"].as_array().unwrap().len(), 1000);

    // It now signs with another key.
    provider.start("dex", &redirects);
    let logging_in = begin(&cluster, &person, &no_browser, &browser);
    let code =
        eventually("a code", || Some(logging_in.log().split_once("the code ")?.1.split_once('\n')?.0.to_owned()));
    browser.types("[name=user_code]", &code);
    assert_eq!(browser.text("#code"), "Next");
    browser.click("#code");
    browser.click("#confirm");
    provider.log_in(&browser, "bob");
    ends_in_a_session(logging_in, &person, "bob");

    let mut logging_in = begin(&cluster, &person, &[], &browser);
    provider.log_in(&browser, "loner");
    logging_in.logs("the groups of loner@example.com are missing");
    assert!(!logging_in.exit().success());
    assert_eq!(person.limen(&["status", "--format", "json"]).json()["user"], "bob@example.com");
}
