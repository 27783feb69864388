//! The certified provider, and a real browser.

use limen_e2e::{Browser, Cluster, Options, Page, Provider, Run, Web};
use serde_json::json;

#[test]
fn a_browser_signs_in_at_the_provider_and_a_lock_closes_its_open_page() {
    let mut provider = Provider::reserve();
    let policy = "[allow.sre]\nwho = 'idp:SRE'\nkind = 'limen'\nas = 'auditor'\n".to_owned();
    let cluster = Cluster::start(Options { policy, control_plane: provider.variables(), ..Options::default() });
    let (stranger, browser) = (Web::stranger(&cluster), Browser::start());
    let at = |target: &str| format!("{}{target}", stranger.origin);
    provider.start("okta", &[at("/console/callback")]);
    Page::of(stranger.curl("/console/sign-in").args(["-H", "Host: other.example.com"])).says(400, "is not among");

    browser.go(&at("/console/audit?type=console.login"));
    browser.fits("sign-in");
    browser.click("#sign-in");
    provider.log_in(&browser, "alice");
    assert!(browser.text("summary").contains("alice@example.com"));
    assert_eq!(
        (browser.url(), browser.run("return document.cookie")),
        (at("/console/audit?type=console.login"), json!(""))
    );
    let event = cluster.event("console.login", |_| true);
    assert_eq!([&event["subject"], &event["idp_groups"]], [&json!("alice"), &json!(["SRE"])]);

    // A login that was begun elsewhere cannot be finished here, and where it began, only once.
    browser.click("#sign-out");
    browser.shows("Sign in to test");
    let begun = stranger.get("/console/sign-in");
    browser.go(begun.header("location").unwrap());
    browser.shows("this login was not begun in this browser");
    let (elsewhere, callback) =
        (Web { cookie: begun.cookie(), ..stranger.clone() }, browser.url().replace(&at(""), ""));
    elsewhere.get("/console/callback?state=other&code=other").says(403, "of another login");
    elsewhere.get(&callback).says(303, "");
    elsewhere.get(&callback).says(403, "log in again");

    browser.devtools("Network.clearBrowserCookies", json!({}));
    browser.go(&at("/console/sign-in?next=//other.example.com/console/"));
    provider.log_in(&browser, "alice");
    assert_eq!((browser.text(".me b"), browser.url()), ("alice@example.com".into(), at("/console/")));

    cluster.admin(&["lock", "alice@example.com", "--reason", "laptop <b>stolen</b>"]).ok();
    browser.shows("alice@example.com is locked: laptop <b>stolen</b>");
    browser.fits("locked");
    browser.go(&at("/console/sign-in"));
    browser.shows("alice@example.com is locked");
    cluster.event("login.refused", |event| event["user"] == "alice@example.com");
}
