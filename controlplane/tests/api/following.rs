//! States, heartbeats, and what happens to them without a database.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::Home;
use limen_schemas::wire::*;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Code::{InvalidArgument, NotFound, PermissionDenied, Unauthenticated, Unavailable};

use crate::client::collect;
use crate::plane::{OWNER, POLICY, Plane, assert_fails, assert_refused};

on_both_databases!(
    locks_are_pushed_whichever_process_changes_them,
    a_component_is_connected_while_it_reports,
    a_new_release_brings_its_manifest_once,
    each_of_a_crowd_of_calls_is_judged_by_its_own_components_row,
    the_state_sheds_what_can_no_longer_matter,
    a_hanging_database_stops_everything_until_it_is_back,
);

fn lock(user: &str) -> Lock {
    Lock { user: user.into(), ..Default::default() }
}

async fn locks_are_pushed_whichever_process_changes_them(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let (mut following, mut admin) = (plane.enroll("blue", "w").await.follow().await, plane.owner().admin());
    for (bad, words) in [
        (lock("not an address"), "is not an address"),
        (Lock { reason: "\x1b[2J".into(), ..lock("bot:ci") }, "no control characters"),
        (Lock { reason: "x".repeat(257), ..lock("bot:ci") }, "256 bytes at most"),
        (Lock { until_ms: Some(1), ..lock("bot:ci") }, "must end in the future"),
    ] {
        assert_refused(admin.lock_user(bad).await, InvalidArgument, words);
    }
    assert_refused(admin.unlock_user(UnlockRequest { user: "bot:ci".into() }).await, NotFound, "bot:ci is not locked");

    admin.lock_user(lock(&OWNER.to_uppercase())).await.unwrap();
    following.until(|state| state.locks == [lock(OWNER)]).await;
    assert_refused(admin.unlock_user(UnlockRequest { user: OWNER.into() }).await, PermissionDenied, "is locked");
    assert_fails(plane.run(&["identity", OWNER, "--out", "home", "--proxy", "localhost:1"]).await, "is locked");

    plane.run(&["unlock", OWNER]).await.unwrap();
    following.report(Report::default()).await;
    assert_eq!(following.state.locks, [], "an answer vouches for the database's state");
    assert_refused(admin.locks(LocksRequest {}).await, Unauthenticated, "ended by a lock");
    let unlocks = AuditTrailRequest { r#type: Some("user.unlock".into()), ..Default::default() };
    let trail =
        collect(plane.log_in("auditor@example.com", &[]).await.admin().audit_trail(unlocks).await).await.unwrap();
    assert!(matches!(&trail[..], [unlock] if unlock.json.contains(r#""by":"host""#)), "{trail:?}");
}

async fn a_component_is_connected_while_it_reports(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let (worker, proxy) = (plane.enroll("blue", "w").await, plane.enroll("edge", "p").await);
    let log_in = ["identity", "alice@example.com", "--out", "home"];
    assert_fails(plane.run(&log_in).await, "pass --proxy HOST:PORT");
    let (mut following, mut edge) = (worker.follow().await, proxy.follow().await);
    edge.report(Report { port: 3443, tunnels: 2, ..Default::default() }).await;
    following.until(|state| state.proxies == [&*proxy.id]).await;
    plane.run(&log_in).await.unwrap();
    assert_eq!(Home::new(plane.path("home")).login(None).unwrap().proxy, "edge.example.com:3443");

    following.report(Report { tunnels: 2, serial: 1, trouble: "a\x1bb".into(), ..Default::default() }).await;
    drop(edge);
    following.until(|state| state.proxies.is_empty()).await;
    let listed = collect(plane.owner().admin().components(ComponentsRequest::default()).await).await.unwrap();
    let seen: Vec<_> = listed.iter().map(|c| (&*c.name, c.connected, c.tunnels, &*c.trouble)).collect();
    assert_eq!(seen, [("p", false, 0, ""), ("w", true, 2, "a b")]);
    assert_eq!(listed[1].labels["pool"], "blue");
    for (serial, behind, laggards) in [(1, 0, vec![]), (2, 1, vec![listed[1].clone()])] {
        let rollout = plane.owner().admin().rollout(RolloutRequest { serial }).await.unwrap().into_inner();
        assert_eq!(rollout, RolloutReply { connected: 1, behind, laggards });
    }

    let alice = plane.log_in("alice@example.com", &[]).await;
    let reachable = collect(alice.access().resources(ResourcesRequest::default()).await).await.unwrap();
    let seen: Vec<_> = reachable.iter().map(|r| (&*r.name, &*r.principals[0], r.workers)).collect();
    assert_eq!(seen, [("orders", "deploy", 1), ("vault", "deploy", 0), ("web", "deploy", 1)]);

    plane.database.edit("DELETE FROM components WHERE kind = 'proxy'").await;
    let unknown = proxy.client.component().follow(tokio_stream::empty()).await;
    assert_refused(unknown, Unauthenticated, "does not know proxy `p`");
}

async fn a_new_release_brings_its_manifest_once(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let mut following = plane.enroll("blue", "w").await.follow().await;
    let release = plane.apply(&format!("{POLICY}\n[group.new]\nmembers = ['bob@example.com']\n")).await;
    assert_eq!(following.next().await.unwrap().manifest, release.manifest);
    plane.owner().admin().lock_user(lock("bob@example.com")).await.unwrap();
    let locked = following.next().await.unwrap();
    assert!(locked.state.is_some() && locked.manifest.is_none());
}

async fn each_of_a_crowd_of_calls_is_judged_by_its_own_components_row(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let mut members = Vec::new();
    for (name, code) in [("good", None), ("revoked", Some(PermissionDenied)), ("unknown", Some(Unauthenticated))] {
        members.push((plane.enroll("blue", name).await.client.component(), code));
    }
    plane.database.edit("UPDATE components SET revoked_ms = 1, expires_ms = 1 WHERE name = 'revoked'").await;
    plane.database.edit("DELETE FROM components WHERE name = 'unknown'").await;
    let mut calls = JoinSet::new();
    for (mut client, code) in members.into_iter().cycle().take(30) {
        calls.spawn(async move {
            let refusal = client.manifests(ManifestsRequest::default()).await.err();
            assert_eq!(refusal.map(|status| status.code()), code);
        });
    }
    calls.join_all().await;
}

async fn the_state_sheds_what_can_no_longer_matter(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let (mut following, gone) = (plane.enroll("blue", "w").await.follow().await, plane.enroll("blue", "gone").await);
    let (mut cut, mut admin) = (gone.follow().await, plane.owner().admin());
    admin.lock_user(lock("alice@example.com")).await.unwrap();
    let soon = (Timestamp::now() + Duration::from_secs(3)).as_millisecond();
    admin.lock_user(Lock { until_ms: Some(soon), ..lock("bot:ci") }).await.unwrap();
    admin.revoke(RevokeRequest { component: "gone".into(), reason: "sold".into() }).await.unwrap();
    assert_refused(cut.end().await, PermissionDenied, "worker `gone` was revoked");
    assert_eq!(cut.state.revoked, [&*gone.id], "the state that revokes it comes first");
    following.until(|state| state.revoked.len() == 1 && state.locks == [lock("alice@example.com")]).await;

    // It is time that makes them leave the state, and never what a row says of the time.
    let age = "UPDATE locks SET logins_expire_ms = 1; UPDATE components SET expires_ms = 1 WHERE name = 'gone'";
    plane.database.edit(age).await;
    plane.apply(POLICY).await;
    following.until(|state| state.release_serial == 2).await;
    assert_eq!((following.state.revoked.len(), following.state.locks.len()), (1, 1));
    assert_eq!(admin.locks(LocksRequest {}).await.unwrap().into_inner().locks, [lock("alice@example.com")]);
    assert_refused(gone.client.enrollment().renew(RenewRequest {}).await, PermissionDenied, "was revoked");
}

async fn a_hanging_database_stops_everything_until_it_is_back(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let (mut following, token) = (plane.enroll("blue", "w").await.follow().await, plane.token("blue").await);
    let (joiner, mut admin) = (plane.joiner(ComponentKind::Worker, "new"), plane.owner().admin());

    let outage = plane.database.hang().await;
    following.reports.send(Report { beat: 1, ..Default::default() }).await.unwrap();
    let (locked, joined, answer) = tokio::join!(
        admin.lock_user(lock("alice@example.com")),
        joiner.join(&token),
        timeout(Duration::from_secs(3), following.next())
    );
    assert_refused(locked, Unavailable, "database is unavailable");
    assert_refused(joined, Unavailable, "database is unavailable");
    assert!(answer.is_err(), "a heartbeat was answered: {answer:?}");

    plane.database.recover(outage).await;
    crate::plane::eventually(async || joiner.join(&token).await.ok()).await;
    following.report(Report::default()).await;
    assert_eq!(following.state.locks, []);
    admin.verify_audit(VerifyAuditRequest {}).await.unwrap();
    assert!(!plane.log().contains(crate::database::PASSWORD));
}
