//! A limit on how fast someone who is refused can grow the audit trail.

use std::time::{Duration, Instant};

/// Allows `burst` events at once, and then one each `interval`.
pub struct Budget {
    burst: u32,
    interval: Duration,
    /// When all that was spent will have been earned back.
    whole_at: Instant,
    skipped: u64,
}

impl Budget {
    pub fn new(burst: u32, interval: Duration, now: Instant) -> Self {
        Self { burst, interval, whole_at: now, skipped: 0 }
    }

    /// If there is room for an event, how many found none since the last.
    pub fn spend(&mut self, now: Instant) -> Option<u64> {
        let whole_at = self.whole_at.max(now) + self.interval;
        if whole_at > now + self.interval * self.burst {
            self.skipped += 1;
            return None;
        }
        self.whole_at = whole_at;
        Some(std::mem::take(&mut self.skipped))
    }

    /// Whether a new one would do just the same.
    pub(crate) fn is_whole(&self, now: Instant) -> bool {
        self.skipped == 0 && self.whole_at <= now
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
