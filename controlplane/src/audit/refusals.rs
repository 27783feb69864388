//! Auditing refusals without letting whoever is refused fill the disk.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use limen_tunnel::Budget;
use tonic::Status;

use super::Event;
use crate::cluster::Cluster;

/// Who was refused. Each has its own budget, so that a flood from strangers hides nothing that insiders try.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Stranger,
    Known,
}

/// What a stranger is told, and what only the audit trail is.
pub(crate) struct Refusal {
    pub(crate) told: Status,
    pub(crate) truth: Option<String>,
}

pub(crate) struct Refusals {
    strangers: Mutex<Budget>,
    known: Mutex<Budget>,
}

impl From<Status> for Refusal {
    fn from(told: Status) -> Self {
        Self { told, truth: None }
    }
}

impl Default for Refusals {
    fn default() -> Self {
        let budget = |burst, interval| Mutex::new(Budget::new(burst, interval, Instant::now()));
        Self { strangers: budget(100, Duration::from_secs(1)), known: budget(1000, Duration::from_millis(100)) }
    }
}

impl Cluster {
    /// The refusal stands whether or not its event can be stored.
    pub(crate) async fn refuse(&self, source: Source, event: Event) {
        if let Err(status) = self.store_refusal(source, event).await {
            tracing::error!(error = status.message(), "cannot audit a refusal");
        }
    }

    /// For a caller that can try again.
    pub(crate) async fn store_refusal(&self, source: Source, event: Event) -> crate::Result<()> {
        let budget = match source {
            Source::Stranger => &self.refusals.strangers,
            Source::Known => &self.refusals.known,
        };
        let spent = budget.lock().unwrap_or_else(PoisonError::into_inner).spend(Instant::now());
        let Some(skipped) = spent else { return Ok(()) };
        let [by, name, worker, reason] = ["by", "name", "worker", "reason"].map(|key| event.text(key));
        tracing::warn!(by, name, worker, reason, "{}", event.kind);
        let mut change = self.begin().await?;
        change.audit(event.with("skipped", Some(skipped).filter(|skipped| *skipped > 0)));
        change.commit().await
    }
}
