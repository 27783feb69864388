//! Auditing refusals without letting whoever is refused fill the disk.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Event;
use crate::cluster::Cluster;

/// Who was refused. Each has its own budget, so that a flood from strangers hides nothing that insiders try.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Stranger,
    Known,
}

pub(crate) struct Refusals {
    strangers: Mutex<Budget>,
    known: Mutex<Budget>,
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
        let budget = match source {
            Source::Stranger => &self.refusals.strangers,
            Source::Known => &self.refusals.known,
        };
        let spent = budget.lock().unwrap_or_else(PoisonError::into_inner).spend(Instant::now());
        let Some(skipped) = spent else { return };
        let [by, name, reason] = ["by", "name", "reason"].map(|key| event.text(key));
        tracing::warn!(by, name, reason, "{}", event.kind);
        let store = async {
            let mut change = self.begin().await?;
            change.audit(event.with("skipped", Some(skipped).filter(|skipped| *skipped > 0)));
            change.commit().await
        };
        if let Err(status) = store.await {
            tracing::error!(error = status.message(), "cannot audit a refusal");
        }
    }
}

/// Allows `burst` events at once, and then one each `interval`.
struct Budget {
    burst: u32,
    interval: Duration,
    /// When all that was spent will have been earned back.
    whole_at: Instant,
    skipped: u64,
}

impl Budget {
    fn new(burst: u32, interval: Duration, now: Instant) -> Self {
        Self { burst, interval, whole_at: now, skipped: 0 }
    }

    /// If there is room for an event, how many found none since the last.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        let whole_at = self.whole_at.max(now) + self.interval;
        if whole_at > now + self.interval * self.burst {
            self.skipped += 1;
            return None;
        }
        self.whole_at = whole_at;
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_and_the_next_event_counts_what_was_skipped() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut budget = Budget::new(3, second, start);
        assert_eq!([(); 5].map(|()| budget.spend(start)), [Some(0), Some(0), Some(0), None, None]);
        assert_eq!([(); 2].map(|()| budget.spend(start + second)), [Some(2), None]);
    }
}
