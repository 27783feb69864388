//! What keeps other sites, stale links and old cookies out.

use std::fs;
use std::time::Duration;

use jiff::Timestamp;
use limen_e2e::{Cluster, Options, Page, Run, Signal, Web, eventually, program};

use super::staff;

#[test]
fn a_link_signs_a_browser_in_for_no_longer_than_policy_allows_now() {
    let cluster = Cluster::start(Options::default());
    let alice = cluster.person("alice@example.com", &["--ttl", "10h"]);
    let settings = fs::read_to_string(cluster.path("repo/limen.toml")).unwrap();
    cluster.apply(&[("limen.toml", &settings.replace("[sessions]", "[sessions]\nlogin_ttl = '2h'"))]);
    Web::enter(&alice);
    let event = cluster.event("console.login", |_| true);
    let [time, expires] = ["time", "expires"].map(|key| event[key].as_str().unwrap().parse::<Timestamp>().unwrap());
    assert!(expires <= time + Duration::from_hours(2), "{event}");
}

#[test]
fn only_the_consoles_own_forms_and_live_logins_get_through() {
    let mut cluster = Cluster::start(Options { policy: staff(), ..Options::default() });
    let (stranger, responder) = (Web::stranger(&cluster), cluster.person("responder@example.com", &[]));
    assert_eq!(stranger.get("/console").header("location"), Some("/console/"));
    stranger.get("/console/audit").says(401, "limen console");
    stranger.get("/console/sign-in").says(409, "has no single sign-on");
    stranger.get("/console/assets/..%2fmod.rs").says(404, "has no page");

    // The link opens in BROWSER, works once, and not from another site's page.
    let jar = cluster.path("jar");
    responder.limen(&["console"]).env("BROWSER", format!("curl -skL --max-redirs 1 -D {}", jar.display())).ok();
    let head = eventually("the browser", || {
        fs::read_to_string(&jar).ok().filter(|head| head.matches("\r\n\r\n").count() == 2)
    });
    assert!(head.contains("set-cookie: __Host-limen=") && head.contains("; Path=/; Secure; HttpOnly; SameSite=Lax"));
    let target = |link: &str| link.trim().strip_prefix(&stranger.origin).unwrap().to_owned();
    let link = head.lines().find_map(|line| line.strip_prefix("location: ")).unwrap();
    stranger.get(&target(link)).says(403, "was used or has expired");
    let link = target(&responder.limen(&["console", "--no-browser"]).ok());
    Page::of(stranger.curl(&link).args(["-H", "Sec-Fetch-Site: cross-site"])).says(403, "came from another page");
    let cookie = format!("__Host-limen={}", link.split_once('=').unwrap().1);
    Web { cookie, ..stranger.clone() }.get("/console/locks").says(401, "Sign in");

    let (web, other) = (Web::enter(&responder), Web::enter(&responder));
    let page = web.get("/console/locks");
    let policy = page.says(200, "Nobody is locked").header("content-security-policy").unwrap();
    assert!(
        policy.starts_with("default-src 'none'; script-src 'self'; style-src 'self';") && !policy.contains("unsafe")
    );
    assert_eq!(
        [page.header("x-frame-options"), page.header("x-content-type-options")],
        [Some("DENY"), Some("nosniff")]
    );
    let mut twice = program("curl");
    let logo = format!("{}/console/assets/logo.svg", web.origin);
    assert!(twice.args(["-sk", "-w", "%{num_connects} connects", &logo, &logo]).ok().ends_with("0 connects"));

    // Strangers share a connection to the control plane, whatever cookie they make up. Each refusal names its port.
    let mut forger = Web { cookie: "__Host-limen=made.up".into(), ..stranger.clone() }.curl("/console/enter");
    let before = cluster.events("login.refused").len();
    forger.args(["-H", "Connection: close"]).args(vec![format!("{}/console/enter", web.origin); 7]).ok();
    let refusals = cluster.events("login.refused").split_off(before);
    assert!(refusals.windows(2).any(|pair| pair[0]["peer"] == pair[1]["peer"]), "{refusals:?}");

    let (ours, token) = (&*web.origin, web.form_token());
    for (origin, token) in [(ours, ""), (ours, &other.form_token()), ("https://localhost", &token), ("", &token)] {
        let form = format!("user=bob@example.com&reason=forged&csrf={token}");
        Page::of(web.curl("/console/lock").args(["-H", &format!("Origin: {origin}"), "-d", &form]))
            .says(403, "did not come from the console");
    }
    web.get("/console/lock?user=bob@example.com&reason=forged").says(404, "has no page");
    web.post("/console/lock", &[("user", "bob@example.com"), ("reason", " ")]).says(400, "<code>reason</code>");
    web.post("/console/lock", &[("user", "bob@example.com"), ("reason", &"x".repeat(20_000))]).says(413, "16 KiB");
    assert_eq!(cluster.events("user.lock").len(), 0);

    // What would reorder a reason is spelled out, on a page and on a terminal.
    web.post("/console/lock", &[("user", "bob@example.com"), ("reason", "a\u{61c}b\u{200f}c")]).says(303, "");
    assert!(!web.get("/console/locks").says(200, "61c").body.contains(['\u{61c}', '\u{200f}']));
    assert!(cluster.admin(&["audit", "--type", "user.lock"]).ok().contains(r"a\u061cb\u200fc"));

    // A copy of the cookie is no use after signing out, or after a lock, even one that was lifted.
    other.post("/console/sign-out", &[]).says(303, "");
    other.get("/console/locks").says(401, "You were signed out");
    cluster.admin(&["lock", "responder@example.com", "--reason", "laptop stolen"]).ok();
    web.get("/console/locks").says(403, "is locked: laptop stolen");
    cluster.admin(&["unlock", "responder@example.com"]).ok();
    web.get("/console/locks").says(401, "Sign in");
    stranger.get(&link).says(403, "was used or has expired");

    // Nor is it any use once the login that asked for it has been logged out.
    let laptop = cluster.person("responder@example.com", &[]);
    let browser = Web::enter(&laptop);
    laptop.limen(&["logout"]).ok();
    browser.get("/console/locks").says(401, "Sign in");

    // It lasts no longer than the login that asked for it, and a role goes with its rule.
    let responder = cluster.person("responder@example.com", &[]);
    let (brief, web) = (Web::enter(&cluster.person("brief@example.com", &["--ttl", "8s"])), Web::enter(&responder));
    cluster.apply(&[("policy/test.toml", "")]);
    web.get("/console/locks").says(403, "lacks the Limen role");
    eventually("the login to end", || (brief.get("/console/my-sessions").status == 401).then_some(()));

    cluster.control_plane.stop(Signal::KILL);
    web.get("/console/my-sessions").says(503, "the control plane did not answer");
    cluster.control_plane = cluster.start_control_plane();
    web.get("/console/my-sessions").says(200, "No sessions yet");
}
