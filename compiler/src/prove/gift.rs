//! What an `allow` gives a session besides letting it in.

use std::time::Duration;

use limen_snapshot::{Effect, Features, Policy, Record, Rule};

use super::written_record;

#[derive(Clone, Copy)]
pub(super) enum Gift {
    Lasting(Duration),
    Feature(&'static str),
    /// A `record` of this or more is written, and so the default does not apply.
    Recorded(Record),
}

impl Gift {
    /// Features and time, of which a session may have more than it should.
    pub(super) fn all(allow: &Rule, policy: &Policy) -> impl Iterator<Item = Self> {
        let (features, duration) = terms(allow, policy);
        [Self::Lasting(duration)].into_iter().chain(features.names().map(Self::Feature))
    }

    pub(super) fn comes_with(self, rule: &Rule, policy: &Policy) -> bool {
        let (features, duration) = terms(rule, policy);
        match self {
            Self::Lasting(least) => duration >= least,
            Self::Feature(feature) => features.names().any(|name| name == feature),
            Self::Recorded(least) => written_record(rule) >= Some(least),
        }
    }
}

fn terms(rule: &Rule, policy: &Policy) -> (Features, Duration) {
    let Effect::Allow { features, max_duration, .. } = rule.effect else { return Default::default() };
    let cap = policy.sessions().max_duration;
    (features, max_duration.unwrap_or(cap).min(cap))
}
