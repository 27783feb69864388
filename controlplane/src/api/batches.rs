//! Group commit, for the writes that come in crowds: while one transaction reaches the disk, the next gathers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::Call;
use crate::Result;
use crate::cluster::{Change, Cluster};

const MAX_WAITING: usize = 4096;

/// A transaction takes no further write after so long, or so many events, since a lock may be waiting behind it.
const GATHERING: Duration = Duration::from_millis(20);
const MAX_EVENTS: usize = 1024;

/// One call's part of a transaction that it shares.
pub(crate) trait Write: Send + 'static {
    type Done: Send;

    /// `InvalidArgument` refuses this write alone, and so must come before it has changed anything. Any other error
    /// undoes them all.
    fn apply(self, call: &Call, change: &mut Change<'_>) -> impl Future<Output = Result<Self::Done>> + Send;
}

pub(crate) struct Batches<W: Write>(mpsc::Sender<Waiting<W>>);

struct Waiting<W: Write> {
    call: Call,
    write: W,
    answer: Answer<W>,
}

type Answer<W> = oneshot::Sender<Result<<W as Write>::Done>>;

impl<W: Write> Batches<W> {
    pub(crate) fn spawn(cluster: Arc<Cluster>) -> Self {
        let (sender, mut queue) = mpsc::channel(MAX_WAITING);
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                match cluster.begin().await {
                    Ok(change) => commit(change, first, &mut queue).await,
                    // Those behind it have waited as long, and for the same database.
                    Err(status) => {
                        let behind = (0..MAX_WAITING).map_while(|_| queue.try_recv().ok());
                        for waiting in std::iter::once(first).chain(behind) {
                            let _ = waiting.answer.send(Err(status.clone()));
                        }
                    }
                }
            }
        });
        Self(sender)
    }

    /// Returns once `write` is durable.
    pub(crate) async fn submit(&self, call: Call, write: W) -> Result<W::Done> {
        let (busy, (answer, answered)) = (|| Status::unavailable("the control plane is busy"), oneshot::channel());
        self.0.try_send(Waiting { call, write, answer }).map_err(|_| busy())?;
        answered.await.map_err(|_| busy())?
    }
}

async fn commit<W: Write>(mut change: Change<'_>, first: Waiting<W>, queue: &mut mpsc::Receiver<Waiting<W>>) {
    let (began, mut next) = (Instant::now(), Some(first));
    let (mut applied, mut fate): (Vec<(Answer<W>, _)>, _) = (Vec::new(), Ok(()));
    while let Some(Waiting { call, write, answer }) = next.take() {
        let outcome = match call.check(&change.live) {
            Ok(()) if answer.is_closed() => Err(Status::cancelled("the caller has gone")),
            Ok(()) => write.apply(&call, &mut change).await.inspect_err(|status| {
                if status.code() != Code::InvalidArgument {
                    fate = Err(status.clone());
                }
            }),
            Err(refusal) => Err(refusal),
        };
        applied.push((answer, outcome));
        if fate.is_ok() && began.elapsed() < GATHERING && change.audited() < MAX_EVENTS {
            next = queue.try_recv().ok();
        }
    }
    if fate.is_ok() {
        fate = change.commit().await;
    }
    for (answer, outcome) in applied {
        let _ = answer.send(outcome.and_then(|done| fate.clone().map(|()| done)));
    }
}
