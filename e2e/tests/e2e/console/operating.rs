//! A responder's day, in Chromium.

use limen_e2e::{ADMIN, Browser, Cluster, Options, Run, Web, allow};

const MARKUP: &str = "<img src=x id=injected>\"'&amp;";

/// Opens the first dialog that `button` offers, and confirms it with a reason.
#[track_caller]
fn confirm(browser: &Browser, button: &str, reason: &str) {
    browser.click(button);
    browser.types(":popover-open [name=reason]", reason);
    browser.fits("dialog");
    browser.click(":popover-open [type=submit]");
}

#[track_caller]
fn shows_as_text(browser: &Browser) {
    browser.shows(MARKUP);
    assert_eq!(browser.run("return document.querySelectorAll('#injected').length"), 0);
}

#[test]
fn a_responder_kills_locks_and_revokes_and_what_people_typed_stays_text() {
    let (cluster, alice) =
        Cluster::with_alice(Options { policy: allow("bob", "bob@example.com"), ..Options::default() });
    let (bob, browser) = (cluster.person("bob@example.com", &[]), Browser::start());
    let origin = browser.enter(&cluster.admin);
    let open = |page: &str| {
        browser.go(&format!("{origin}/console/{page}"));
        browser.fits(page.split('?').next().unwrap());
    };
    open("my-sessions");
    browser.shows("No sessions yet");

    alice.ssh("web", &format!("true # {MARKUP}")).ok();
    let (mut bobs, mut alices) = (bob.shell("web"), alice.shell("web"));
    let own = Web::enter(&bob).get("/console/my-sessions?user=alice@example.com");
    assert_eq!(own.all("href=\"/console/sessions/", "\""), [cluster.sessions()[1]["id"].as_str().unwrap()]);

    open("sessions");
    browser.types("[name=user]", "Alice@example.com\n");
    browser.shows("Clear");
    assert_eq!(browser.run("return document.querySelectorAll('tbody tr').length"), 2);
    confirm(&browser, "[popovertarget^=kill]", MARKUP);
    alices.ends_with(MARKUP);
    browser.shows("The session was killed");
    shows_as_text(&browser);
    browser.fits("sessions");
    bobs.answers();

    open("locks");
    browser.click("[popovertarget=lock]");
    browser.types(":popover-open [name=user]", "bob@example.com");
    browser.types(":popover-open [name=reason]", &format!("{MARKUP}\n"));
    bobs.ends_with("bob@example.com is locked");
    shows_as_text(&browser);
    browser.fits("locks");
    confirm(&browser, "[popovertarget^=unlock]", "found it");
    browser.shows("Nobody is locked");
    cluster.person("bob@example.com", &[]).gets_in("web");

    let token = cluster.token("workers");
    open("tokens");
    assert!(browser.text("tbody").contains("single-use") && !browser.text("body").contains(&token));
    open("components");
    assert!(browser.text("tbody").contains("Release 1"));
    open("components?kind=worker&state=connected&name=ORK");
    confirm(&browser, "[popovertarget^=revoke]", "rebuilt");
    browser.shows("The component was revoked");
    open("components?state=revoked");
    assert_eq!(browser.text("tbody b"), "worker");

    let acts =
        [("session.kill", MARKUP), ("user.lock", MARKUP), ("user.unlock", "found it"), ("component.revoke", "rebuilt")];
    for (kind, reason) in acts {
        let event = cluster.event(kind, |event| event["by"] == ADMIN && event["reason"] == reason);
        assert_eq!(event["console_proxy_id"], cluster.event("proxy.enroll", |_| true)["component"]);
        assert_eq!(event["console_client"], "127.0.0.1");
    }

    // Markup in a stored name stays text too.
    Web::enter(&cluster.person("carol@example.com", &["--idp-group", MARKUP]));
    open("audit?type=console.login&user=carol@example.com");
    browser.click("summary");
    browser.shows("<img src=x id=injected>");
    assert_eq!(browser.run("return document.querySelectorAll('#injected').length"), 0);

    open("audit?type=ssh.exec&user=alice@example.com");
    browser.click("summary");
    shows_as_text(&browser);
    browser.fits("event");
    browser.types("[name=session]", &format!("{MARKUP}\n"));
    browser.shows("is not a session id");
    assert_eq!(browser.run("return document.querySelectorAll('#injected').length"), 0);
    browser.fits("error");
    open("audit?by=%22%3E%3Cimg+id%3Dinjected%3E");
    assert_eq!(browser.run("return document.querySelector('[name=by]').value"), "\"><img id=injected>");
    open("audit");
}
