//! A session's page: its player, its events, and who may watch.

use std::fs;

use limen_e2e::{Browser, Cluster, Options, Page, Person, Run, Web, allow, eventually, program};
use serde_json::{Value, json};

use super::staff;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
/// WebDriver's codes for keys.
const ENTER: &str = "\u{e007}";
const END: &str = "\u{e010}";
const HOME: &str = "\u{e011}";

fn cluster() -> (Cluster, Person) {
    let policy = staff() + &allow("alice", "alice@example.com");
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    let alice = cluster.person("alice@example.com", &[]);
    (cluster, alice)
}

/// Waits until the terminal has `shown` and lacks `hidden`.
#[track_caller]
fn screen_has(browser: &Browser, shown: &str, hidden: &str) {
    let fits = |screen: &str| screen.contains(shown) && !screen.contains(hidden);
    eventually(&format!("`{shown}` without `{hidden}` on the screen"), || fits(&browser.text("#rows")).then_some(()));
}

#[track_caller]
fn player_is(browser: &Browser, state: &str) {
    browser.awaits(&format!("document.getElementById('player').dataset.state == '{state}'"));
}

#[test]
fn a_session_is_followed_live_then_played_sought_and_searched_until_a_lock() {
    let (cluster, alice) = cluster();
    let mut shell = alice.shell("web");
    let session = cluster.newest_session();
    let browser = Browser::start();
    let page = format!("{}/console/sessions/{session}", browser.enter(&cluster.person("auditor@example.com", &[])));

    browser.go(&page);
    screen_has(&browser, "answer-", "Deployed");
    shell.types(&format!("printf '\\033[1;32mDep\\033[0;31mloyed\\033[m %s 漢字\\n' '{MARKUP}'\n"));
    screen_has(&browser, &format!("Deployed {MARKUP} 漢字"), "finished");
    let colour = "return getComputedStyle([...rows.querySelectorAll('span')].find(it => it.innerText == 'Dep')).color";
    assert_eq!(browser.run(colour), "rgb(124, 207, 138)");
    assert_eq!(browser.run("return document.querySelectorAll('main img').length"), 0);
    browser.fits("session-live");
    shell.types("printf '\\033[2J\\033[H'; echo fini''shed; exit\n");
    screen_has(&browser, "finished", "Deployed");
    browser.shows("The session has ended");
    assert_eq!(cluster.events("recording.read").len(), 1);

    // It plays by itself from the start, and stops at the end.
    browser.go(&page);
    player_is(&browser, "paused");
    screen_has(&browser, "finished", "Deployed");
    browser.types("#wanted", &format!("deployed <img{ENTER}"));
    browser.shows("1 line matches.");
    assert!(browser.text("#hits").ends_with(&format!("Deployed {MARKUP} 漢字")));
    browser.click("#hits button");
    screen_has(&browser, "Deployed", "finished");
    browser.fits("session");
    browser.types("#screen", END);
    screen_has(&browser, "finished", "Deployed");
    browser.click("#events button");
    screen_has(&browser, "", "finished");
    browser.click("#speed option[value='4']");
    browser.types("#screen", " ");
    screen_has(&browser, "finished", "Deployed");
    player_is(&browser, "paused");
    browser.types("#seek", HOME);
    screen_has(&browser, "", "finished");
    let readers: Vec<_> = cluster.events("recording.read").iter().map(|read| read["by"].clone()).collect();
    assert_eq!(readers, ["auditor@example.com"; 2]);

    cluster.admin(&["lock", "auditor@example.com"]).ok();
    browser.awaits("!document.getElementById('player')");
}

#[test]
fn the_player_skips_idle_time_unless_told_not_to() {
    /// Each look at the clock finds it 100 ms on, and notes where the player is.
    const CLOCK: &str = "window.places = [0]; let now = 0;
        performance.now = () => { places.push(Number(document.getElementById('seek').value)); return now += 100 }";
    let (cluster, alice) = cluster();
    alice.openssh("ssh").args(["-tt", &alice.host("web"), "sleep 4; echo awake"]).ok();
    let session = cluster.event("session.end", |_| true)["session"].as_str().unwrap().to_owned();
    let browser = Browser::start();
    let origin = browser.enter(&alice);
    let longest_step = || {
        screen_has(&browser, "awake", "asleep");
        player_is(&browser, "paused");
        browser.run("return Math.max(...places.slice(1).map((it, nth) => it - places[nth]))").as_u64().unwrap()
    };

    browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({ "source": CLOCK }));
    browser.go(&format!("{origin}/console/sessions/{session}"));
    assert!(longest_step() > 1000);
    browser.click("#skip");
    browser.run("document.getElementById('toggle').click(); places = [0]");
    assert!(longest_step() < 1000);
}

#[test]
fn a_recording_is_for_its_user_and_auditors_and_plays_in_asciinema() {
    let (cluster, alice) = cluster();
    let command = format!("printf '\\033[1mbo%s\\033[m é\\n' ld # {MARKUP}");
    alice.openssh("ssh").args(["-tt", &alice.host("web"), &command]).ok();
    let session = cluster.event("session.end", |_| true)["session"].as_str().unwrap().to_owned();
    let (web, path) = (Web::enter(&alice), format!("/console/sessions/{session}"));
    let frames = format!("{path}/frames?from=999999&viewing={:032}", 1);

    let page = web.get(&path);
    page.says(200, "<b>allow.alice</b>").says(200, "&lt;img src=x").says(200, ">Exit<");
    for target in [frames.clone(), format!("{path}/cast"), format!("{path}/search?viewing={:032}&text=x", 1)] {
        Page::of(web.curl(&target).args(["-H", "Sec-Fetch-Site: cross-site"])).says(403, "from another site");
    }
    assert!(!page.body.contains(MARKUP) && cluster.events("recording.read").is_empty());
    let stretch: Value = serde_json::from_str(&web.get(&frames).body).unwrap();
    assert_eq!(stretch["frames"][0]["rows"][0][1][0], json!(["bold", 4, null, null, "bold"]));
    web.get(&frames).says(200, "bold");
    assert_eq!(cluster.events("recording.read").len(), 1);
    assert!(cluster.events("recording.read")[0]["console_proxy_id"].is_string());

    // Knowing a viewing's id neither admits nor spares the audit.
    Web::enter(&cluster.person("responder@example.com", &[])).get(&frames).says(403, "auditor");
    Web::enter(&cluster.admin).get(&frames).says(200, "bold");
    assert_eq!(cluster.events("recording.read").len(), 2);
    web.get(&format!("{path}/frames")).says(400, "must be 32 hex digits");
    web.get(&frames.replace("from=999999", "from=-1")).says(400, "must be a whole number");
    let search = |query: &str| web.get(&format!("{path}/search?viewing={:032}&{query}", 1));
    search(&format!("text={}", "x".repeat(201))).says(400, "1 to 200 characters");
    search("text=bold&page=3").says(409, "start it again");

    let cast = alice.limen(&["play", &session, "--format", "asciicast"]).ok();
    assert_eq!(web.get(&format!("{path}/cast")).body, cast);
    assert_eq!(cluster.events("recording.read").len(), 4);
    fs::write(cluster.path("session.cast"), cast).unwrap();
    let in_terminal = |command: String| {
        let mut script = program("script");
        script.env("HOME", cluster.path("")).env("LIMEN_HOME", &alice.home).env("LC_ALL", "C.UTF-8");
        script.args(["-qefc", &command, "/dev/null"]).ok()
    };
    let played = in_terminal(format!("asciinema play {} </dev/null", cluster.path("session.cast").display()));
    assert!(played.contains("\x1b[1mbold\x1b[m é"), "{played:?}");
    let limen = alice.limen(&[]).get_program().display().to_string();
    assert!(in_terminal(format!("{limen} play {session} --speed 1.5 --idle-limit 0s")).contains("\x1b[1mbold"));
    alice.limen(&["play", &session, "--speed", "0"]).fails_with("from 0.01 to 1000");

    cluster.admin(&["lock", "alice@example.com"]).ok();
    assert!([401, 403].contains(&web.get(&frames).status));
}

#[test]
fn a_long_timeline_is_paged_and_a_responder_may_kill_from_it() {
    let (cluster, alice) = cluster();
    let (socket, host) = (format!("ControlPath={}", cluster.path("master").display()), alice.host("web"));
    let mut master = cluster.spawn("master", alice.openssh("ssh").args(["-o", &socket, "-M", "-N", &host]));
    eventually("the ControlMaster", || cluster.path("master").exists().then_some(()));
    for number in 0..51 {
        alice.openssh("ssh").args(["-o", &socket, &host, &format!("true {number}")]).ok();
    }
    eventually("every exit", || (cluster.events("ssh.exit").len() == 51).then_some(()));
    let session = cluster.newest_session();
    let (web, path) = (Web::enter(&cluster.admin), format!("/console/sessions/{session}"));

    let (first, commands) = (web.get(&path), |page: &limen_e2e::Page| page.all("<code>true ", "<"));
    let second = web.get(&format!("{path}?after={}", first.all("?after=", "#")[0]));
    let expected: Vec<_> = (0..51).map(|number| number.to_string()).collect();
    assert_eq!([commands(&first), commands(&second)].concat(), expected);
    assert!(!second.body.contains("rel=\"next\""));

    let kill = format!("name=\"session\" value=\"{session}\"");
    assert!(first.body.contains(&kill) && !Web::enter(&alice).get(&path).body.contains(&kill));
    web.post("/console/kill", &[("session", &session), ("reason", "a drill")]);
    master.exit();
    cluster.event("session.end", |_| true);
    assert!(!web.get(&path).says(200, "a drill").body.contains(&kill));
}
