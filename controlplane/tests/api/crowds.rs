//! Starts and segments share transactions, and each is still decided and answered alone.

use limen_schemas::wire::start_reply::Outcome;
use limen_schemas::wire::*;
use tokio::task::JoinSet;
use tonic::Code::{PermissionDenied, Unauthenticated};

use crate::plane::{Plane, assert_refused};
use crate::sessions::{ALICE, Scene, end, exec, play, segment};

on_both_databases!(
    in_a_crowd_of_starts_each_gets_its_own_answer,
    in_a_crowd_of_segments_each_is_stored_once_or_refused_alone,
    a_workers_row_is_read_for_each_start_and_segment,
);

async fn in_a_crowd_of_starts_each_gets_its_own_answer(plane: Plane) {
    let scene = Scene::new(plane).await;
    let (twice, mut crowd) = (scene.request(), JoinSet::new());
    let user_certificate = scene.plane.ssh_certificate(ALICE);
    let keyless = start_request::Protocol::Ssh(SshLogin { user_certificate, public_key: "junk".into() });
    for number in 0..16 {
        let request = match number % 4 {
            0 => StartRequest { session: twice.session.clone(), ..scene.request() },
            1 => StartRequest { protocol: Some(keyless.clone()), ..scene.request() },
            _ => scene.request(),
        };
        let mut sessions = scene.worker.client.sessions();
        crowd.spawn(async move {
            match sessions.start(request).await.map(|reply| reply.into_inner().outcome.unwrap()) {
                Ok(Outcome::Refused(reason)) => reason.cause().to_string(),
                Ok(_) => "started".into(),
                Err(status) => format!("{:?}", status.code()),
            }
        });
    }
    let answers = crowd.join_all().await;
    let count = |answer| answers.iter().filter(|given| *given == answer).count();
    assert_eq!(["started", "protocol_error", "InvalidArgument"].map(count), [9, 3, 4], "{answers:?}");
    assert_eq!((scene.plane.events("session.start").await.len(), scene.ends().await.len()), (9, 9));
}

async fn in_a_crowd_of_segments_each_is_stored_once_or_refused_alone(plane: Plane) {
    let scene = Scene::new(plane).await;
    let (mut ids, mut crowd) = (Vec::new(), JoinSet::new());
    for _ in 0..8 {
        ids.push(scene.session().await);
    }
    for id in &ids {
        let last = segment(id, 0, vec![exec("ls"), end(Cause::Closed)], id);
        let unknown = segment(&"0".repeat(32), 0, vec![], "x");
        let early = segment(id, 5, vec![], "x");
        for segment in [last.clone(), unknown, early, last] {
            let mut sessions = scene.worker.client.sessions();
            crowd.spawn(async move {
                sessions.ship(segment).await.map_or_else(|it| format!("{:?}", it.code()), |_| "Ok".into())
            });
        }
        let (mut sessions, request) = (scene.worker.client.sessions(), scene.request());
        crowd.spawn(async move { sessions.start(request).await.map(|_| "started".into()).unwrap() });
    }
    let answers = crowd.join_all().await;
    let count = |answer| answers.iter().filter(|given| *given == answer).count();
    assert_eq!(["Ok", "NotFound", "FailedPrecondition", "started"].map(count), [16, 8, 8, 8], "{answers:?}");
    for id in &ids {
        assert_eq!(scene.story(id).await, ["session.start", "ssh.exec", "session.end"]);
        assert_eq!(play(scene.plane.owner(), id).await.unwrap(), *id);
    }
    assert_eq!(scene.ends().await.iter().filter(|end| *end == "active").count(), 8);
    scene.plane.owner().admin().verify_audit(VerifyAuditRequest {}).await.unwrap();
}

/// No new state tells of these edits, so the gate lets the calls through.
async fn a_workers_row_is_read_for_each_start_and_segment(plane: Plane) {
    let scene = Scene::new(plane).await;
    let id = scene.session().await;
    for (edit, code, words) in [
        ("UPDATE components SET revoked_ms = 1, expires_ms = 1", PermissionDenied, "was revoked"),
        ("DELETE FROM components", Unauthenticated, "does not know worker `w`"),
    ] {
        scene.plane.database.edit(edit).await;
        assert_refused(scene.start(scene.request()).await, code, words);
        assert_refused(scene.ship(segment(&id, 0, vec![exec("ls")], "")).await, code, words);
    }
    assert_eq!((scene.story(&id).await.len(), scene.ends().await.len()), (1, 1));
}
