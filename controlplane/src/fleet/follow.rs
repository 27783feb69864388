//! The stream that each component keeps open: its reports come up, and states and answers go down.

use std::sync::Arc;

use jiff::Timestamp;
use limen_identity::{Component, Role, random_id};
use limen_schemas::wire::{HeldToken, NewToken, Report, Update};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Code, Response, Status, Streaming};

use super::Record;
use super::shared::members;
use crate::api::{Call, RECHECK, Sink, Stream};
use crate::cluster::Cluster;
use crate::store::sql;
use crate::{Result, sessions};

/// Reports that share one commit, and that may wait for one. A lock queues behind one such commit at most.
const BEATS_A_COMMIT: usize = 64;
const BEATS_WAITING: usize = 4096;

/// How much of a report is kept.
const MAX_TEXT_BYTES: usize = 1024;
const MAX_FEATURES: usize = 64;

#[derive(Clone)]
pub(crate) struct Followers {
    beats: mpsc::Sender<Beat>,
    streams: TaskTracker,
    stop: CancellationToken,
}

/// News of one stream.
struct Beat {
    component: Component,
    stream: String,
    /// None once the stream has closed.
    report: Option<Report>,
    stored: oneshot::Sender<()>,
}

/// A report that the database has taken.
struct Answered {
    beat: u64,
    token_hash: String,
}

struct Follower {
    call: Call,
    component: Component,
    stream: String,
    beats: mpsc::Sender<Beat>,
}

impl Followers {
    pub(crate) fn spawn(cluster: Arc<Cluster>, stop: CancellationToken) -> Self {
        let (beats, mut waiting) = mpsc::channel::<Beat>(BEATS_WAITING);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while waiting.recv_many(&mut batch, BEATS_A_COMMIT).await > 0 {
                let outcome = store(&cluster, &batch).await;
                for beat in batch.drain(..).filter(|_| outcome.is_ok()) {
                    let _ = beat.stored.send(());
                }
            }
        });
        Self { beats, streams: TaskTracker::new(), stop }
    }

    pub(crate) fn follow(&self, call: Call, reports: Streaming<Report>) -> Result<Response<Stream<Update>>> {
        let (component, stop) = (call.component()?.clone(), self.stop.clone());
        let follower = Follower { call, component, stream: random_id::<8>(), beats: self.beats.clone() };
        let (sink, updates) = Sink::new();
        self.streams.spawn(async move {
            // The halves run side by side, so that a lock is pushed even while a report waits for the database.
            let (confirmed, answers) = mpsc::channel(1);
            let outcome = tokio::select! {
                biased;
                outcome = follower.push(answers, &sink) => outcome,
                outcome = follower.listen(reports, confirmed) => outcome,
                () = sink.closed() => Ok(()),
                () = stop.cancelled() => Err(Status::unavailable("the control plane is stopping")),
            };
            tokio::join!(sink.finish(outcome), follower.tell(None));
        });
        Ok(updates)
    }

    /// Returns once every stream has ended, and the database knows.
    pub(crate) async fn parted(&self) {
        self.streams.close();
        self.streams.wait().await;
    }
}

impl Follower {
    async fn push(&self, mut answers: mpsc::Receiver<Answered>, sink: &Sink<Update>) -> Result<()> {
        let (mut lives, opened) = (self.call.cluster.watch(), Timestamp::now());
        let (mut sent, mut answer) = (None, 0);
        let (mut held, mut sent_token) = (String::new(), None);
        loop {
            // Read after the report was stored, so an answer never vouches for a state older than the database's.
            let live = lives.borrow_and_update().clone();
            let (standing, now) = (self.call.check(&live), Timestamp::now());
            let order = Some(live.state.order());
            let state = (std::mem::replace(&mut sent, order) != order).then(|| live.state.signed().clone());
            let fleet = live.fleets.get(&self.component.grant).filter(|_| standing.is_ok());
            let token = (fleet.and_then(|fleet| fleet.successor(&held, opened, now)))
                .filter(|token| std::mem::replace(&mut sent_token, token.number()) != token.number())
                .map(|token| NewToken { token: token.reveal().to_owned() });
            if state.is_some() || token.is_some() || answer != 0 {
                sink.send(Update { answers: answer, state, token, time_ms: now.as_millisecond() }).await?;
            }
            if let Err(refusal) = standing {
                return Err(self.explain(refusal).await?);
            }
            answer = tokio::select! {
                Some(Answered { beat, token_hash }) = answers.recv() => {
                    held = token_hash;
                    beat
                }
                _ = lives.changed() => 0,
                () = sleep(RECHECK) => 0,
            };
        }
    }

    /// A member that only lacks a valid token must not take it that it was revoked for good.
    async fn explain(&self, refusal: Status) -> Result<Status> {
        if refusal.code() != Code::PermissionDenied
            || !self.call.cluster.live().fleets.contains_key(&self.component.grant)
        {
            return Ok(refusal);
        }
        let record = Record::of(&mut self.call.cluster.read().await?, &self.component).await?;
        let why = members::why_cut_off(&self.component);
        Ok(if record.is_revoked_for_good() { refusal } else { Status::failed_precondition(why) })
    }

    async fn listen(&self, mut reports: Streaming<Report>, confirmed: mpsc::Sender<Answered>) -> Result<()> {
        // Its code is not passed on, since some codes are fatal to a component.
        let unreadable = |status: Status| Status::aborted(format!("cannot read a report: {}", status.message()));
        while let Some(report) = reports.message().await.map_err(unreadable)? {
            let token_hash = report.token.as_ref().map(|held| held.hash.clone()).unwrap_or_default();
            let answered = Answered { beat: report.beat, token_hash };
            if self.tell(Some(report)).await {
                let _ = confirmed.send(answered).await;
            }
        }
        Ok(())
    }

    /// Says whether the database took it.
    async fn tell(&self, report: Option<Report>) -> bool {
        let (stored, outcome) = oneshot::channel();
        let beat = Beat { component: self.component.clone(), stream: self.stream.clone(), report, stored };
        self.beats.send(beat).await.is_ok() && outcome.await.is_ok()
    }
}

async fn store(cluster: &Cluster, beats: &[Beat]) -> Result<()> {
    let mut change = cluster.begin().await?;
    for Beat { component, stream, report, .. } in beats {
        let Some(report) = report else {
            let close =
                sql!("UPDATE components SET stream = NULL WHERE id = $1 AND stream = $2", &component.id, stream);
            change.db.run(close).await?;
            continue;
        };
        let number = match &report.token {
            Some(held) => members::check(&mut change, component, held).await?,
            None => None,
        };
        let update = "UPDATE components SET stream = $2, report = $3, seen_ms = $4";
        let update = sql!(update, &component.id, stream, summary(report).encode_to_vec(), change.now);
        change.db.run(update.when(", token_number = ?", number).then(" WHERE id = $1")).await?;
        sessions::renew(&mut change, &component.id, &report.sessions).await?;
    }
    if beats.iter().any(|beat| beat.component.role == Role::Proxy) {
        change.restate_if_outdated().await?;
    }
    change.commit().await
}

/// What is worth keeping of a report, in text that is safe to print.
fn summary(report: &Report) -> Report {
    let clean = |text: &String| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(char::is_control, " ");
    Report {
        version: clean(&report.version),
        features: report.features.iter().take(MAX_FEATURES).map(clean).collect(),
        trouble: clean(&report.trouble),
        sessions: Vec::new(),
        token: report.token.as_ref().map(|held| HeldToken { hash: String::new(), unsaved: clean(&held.unsaved) }),
        ..*report
    }
}
