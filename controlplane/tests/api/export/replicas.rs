//! Of several control planes, one at a time exports.

use std::collections::HashSet;

use limen_e2e::{Process, Signal};
use limen_schemas::wire::Cause;

use super::Export;
use super::servers::Fault;
use crate::database::Backend;
use crate::plane::{Plane, eventually, logs};
use crate::sessions::{end, segment};

/// Events to each sink, and recordings to S3.
const DUTIES: usize = 3;

impl Export {
    /// A replica that has every duty, while the first control plane waits for them.
    async fn hand_over(&mut self, name: &str) -> Process {
        self.settled().await;
        self.restart(&["DATADOG", "AUDIT_S3"], &[]).await;
        let replica = self.scene.plane.replica(name, &[]);
        logs(&replica, "took over", DUTIES).await;
        self.restart(&[], &[]).await;
        replica
    }

    /// Nothing is on its way, and no checkpoint is due.
    async fn settled(&self) {
        self.caught_up(&["s3", "datadog"]).await;
    }

    async fn has_everything_once(&self) {
        let session = self.scene.session().await;
        self.scene.ship(segment(&session, 0, vec![end(Cause::Closed)], "output")).await.unwrap();
        self.emit(100).await;
        self.has_lost_nothing().await;
        let ids = Vec::from_iter(self.datadog.events().iter().map(|event| event["id"].to_string()));
        assert_eq!(ids.len(), HashSet::<&String>::from_iter(&ids).len(), "Datadog has an event twice");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_export_is_taken_over_without_a_gap_or_a_repeat() {
    let mut export = Export::new(Plane::new(Backend::Postgres).await, "plain").await;

    let mut stopped = export.hand_over("stopped").await;
    export.has_everything_once().await;
    export.datadog.set(Fault::Slow);
    export.emit(1).await;
    export.datadog.awaits_a_victim().await;
    stopped.signal(Signal::TERM);
    logs(&stopped, "draining", 1).await;
    export.datadog.set(Fault::None);
    export.has_everything_once().await;

    let mut paused = export.hand_over("paused").await;
    export.settled().await;
    paused.signal(Signal::STOP);
    eventually(async || (export.scene.plane.log().matches("took over").count() >= DUTIES).then_some(())).await;
    export.has_everything_once().await;
    paused.signal(Signal::CONT);
    logs(&paused, "lost a duty", DUTIES).await;
    export.has_everything_once().await;
    drop(paused);

    let killed = export.hand_over("killed").await;
    export.settled().await;
    drop(killed);
    export.has_everything_once().await;
    assert!(export.verify(&export.folder, &[]).ok().contains("whole and signed, with 5 recordings"));

    let _hung = export.scene.plane.database.hang().await;
    eventually(async || export.scene.plane.log().find("cannot ask the database for the duty `events to s3://")).await;
}
