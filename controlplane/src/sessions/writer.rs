//! Group commit for sessions' starts and segments: while one transaction reaches the disk, the next gathers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use limen_schemas::wire::start_reply::Outcome;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::batch::Batch;
use super::ship::Shipment;
use super::start::Start;
use crate::Result;
use crate::api::Call;
use crate::cluster::{Change, Cluster};

/// Of each kind.
const MAX_WAITING: usize = 4096;

/// What one transaction takes of each kind, since a lock may be waiting behind it.
const MAX_WRITES: usize = 64;
const MAX_EVENTS: usize = 1024;

/// The pause after a commit that was shared, unless more is already waiting than the last could take. A commit costs
/// as much as ten writes, so a crowd is served faster for it; a lone session never waits.
const GATHERING: Duration = Duration::from_millis(3);

/// One call's part of a transaction that it shares.
pub(super) trait Write {
    type Done;

    /// How many events it stores, or about.
    fn events(&self) -> usize;

    /// `InvalidArgument`, `NotFound` and `FailedPrecondition` refuse this write alone, and so must come before it has
    /// changed anything. Any other error undoes them all.
    async fn apply(&mut self, call: &Call, batch: &mut Batch<'_>) -> Result<Self::Done>;
}

/// Each kind has its own queue, so that no start waits for a backlog of segments.
pub(crate) struct Writer {
    starts: mpsc::Sender<Waiting<Start>>,
    shipments: mpsc::Sender<Waiting<Shipment>>,
}

struct Waiting<W: Write> {
    call: Call,
    write: W,
    outcome: Result<W::Done>,
    answer: oneshot::Sender<Result<W::Done>>,
}

struct Queue<W: Write> {
    waiting: mpsc::Receiver<Waiting<W>>,
    /// Those of the present transaction.
    taken: Vec<Waiting<W>>,
}

impl Writer {
    pub(crate) fn spawn(cluster: Arc<Cluster>) -> Self {
        let ((starts, start_queue), (shipments, shipment_queue)) = (Queue::new(), Queue::new());
        tokio::spawn(run(cluster, start_queue, shipment_queue));
        Self { starts, shipments }
    }

    /// Returns once the start, or its refusal, is durable.
    pub(crate) async fn start(&self, call: Call, start: Start) -> Result<Outcome> {
        submit(&self.starts, call, start).await
    }

    /// Returns once the segment is durable.
    pub(crate) async fn ship(&self, call: Call, shipment: Shipment) -> Result<()> {
        submit(&self.shipments, call, shipment).await
    }
}

async fn submit<W: Write>(queue: &mpsc::Sender<Waiting<W>>, call: Call, write: W) -> Result<W::Done> {
    let (busy, (answer, answered)) = (|| Status::unavailable("the control plane is busy"), oneshot::channel());
    queue.try_send(Waiting { call, write, outcome: Err(Status::cancelled("")), answer }).map_err(|_| busy())?;
    answered.await.map_err(|_| busy())?
}

async fn run(cluster: Arc<Cluster>, mut starts: Queue<Start>, mut shipments: Queue<Shipment>) {
    loop {
        tokio::select! {
            Some(start) = starts.waiting.recv() => starts.taken.push(start),
            Some(shipment) = shipments.waiting.recv() => shipments.taken.push(shipment),
            else => return,
        }
        let begun = cluster.begin().await;
        // If it failed, all that wait have waited as long, and for the same database.
        let (writes, events) = if begun.is_ok() { (MAX_WRITES, MAX_EVENTS) } else { (MAX_WAITING, usize::MAX) };
        let has_room = starts.take(writes, events) & shipments.take(writes, events);
        let is_shared = starts.taken.len() + shipments.taken.len() > 1;
        let fate = async { write(begun?, &mut starts, &mut shipments).await }.await;
        starts.answer(&fate);
        shipments.answer(&fate);
        if is_shared && has_room {
            tokio::time::sleep(GATHERING).await;
        }
    }
}

async fn write(change: Change<'_>, starts: &mut Queue<Start>, shipments: &mut Queue<Shipment>) -> Result<()> {
    let (mut components, mut sessions) = (BTreeSet::new(), BTreeSet::new());
    for Waiting { call, write: start, .. } in &starts.taken {
        components.extend([&*call.component()?.id, start.proxy()]);
        sessions.insert(start.session());
    }
    for Waiting { call, write: shipment, .. } in &shipments.taken {
        components.insert(&call.component()?.id);
        sessions.insert(shipment.session());
    }
    let mut batch = Batch::read(change, components, sessions).await?;
    starts.apply(&mut batch).await?;
    shipments.apply(&mut batch).await?;
    batch.commit().await
}

impl<W: Write> Queue<W> {
    fn new() -> (mpsc::Sender<Waiting<W>>, Self) {
        let (sender, waiting) = mpsc::channel(MAX_WAITING);
        (sender, Self { waiting, taken: Vec::new() })
    }

    /// Says whether there was room for all that waited.
    fn take(&mut self, max_writes: usize, max_events: usize) -> bool {
        let mut events: usize = self.taken.iter().map(|waiting| waiting.write.events()).sum();
        while self.taken.len() < max_writes && events < max_events {
            let Ok(next) = self.waiting.try_recv() else { return true };
            events += next.write.events();
            self.taken.push(next);
        }
        false
    }

    async fn apply(&mut self, batch: &mut Batch<'_>) -> Result<()> {
        for Waiting { call, write, outcome, .. } in self.taken.iter_mut().filter(|it| !it.answer.is_closed()) {
            if let Err(refusal) = call.confirm(&batch.change.live, batch.component(&call.component()?.id)) {
                *outcome = Err(refusal);
                continue;
            }
            batch.change.db.prolong();
            *outcome = write.apply(call, batch).await;
            if let Err(status) = outcome
                && !matches!(status.code(), Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition)
            {
                return Err(status.clone());
            }
        }
        Ok(())
    }

    fn answer(&mut self, fate: &Result<()>) {
        for Waiting { outcome, answer, .. } in self.taken.drain(..) {
            let _ = answer.send(fate.clone().and(outcome));
        }
    }
}
