//! Ruling out most rules for a resource without reading them.
//!
//! Each label value and name sets one of 64 bits. Two may share a bit, so a sieve passes some resources that its rule
//! does not select, and the rule itself always has the last word. It never stops one that the rule selects.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use crate::{Kind, Match, Resource, Rule};

/// A resource's kind, and the bits of its name and label values.
#[derive(Clone, Copy)]
pub(crate) struct Marks {
    kind: Kind,
    bits: u64,
}

/// A rule's kind, and for its narrowest conditions the bits of the values that they accept.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sieve {
    kind: Option<Kind>,
    any_of: [u64; 2],
}

impl Marks {
    pub(crate) fn of(resource: &Resource) -> Self {
        Self { kind: resource.kind(), bits: bit(&resource.name) | bits(resource.labels.values()) }
    }
}

impl Sieve {
    pub(crate) fn of(rule: &Rule) -> Self {
        // Every resource has a name, and so a bit for these to meet.
        let mut any_of = vec![u64::MAX; 2];
        any_of.extend(rule.on.conditions().iter().filter_map(|(_, condition)| match condition {
            Match::AnyOf(values) => Some(bits(values)),
            Match::Present | Match::NoneOf(_) => None,
        }));
        any_of.sort_by_key(|bits| bits.count_ones());
        Self { kind: rule.kind, any_of: [any_of[0], any_of[1]] }
    }

    pub(crate) fn passes(&self, marks: Marks) -> bool {
        self.kind.is_none_or(|kind| kind == marks.kind) && self.any_of.iter().all(|bits| bits & marks.bits != 0)
    }
}

fn bits<'a>(values: impl IntoIterator<Item = &'a String>) -> u64 {
    values.into_iter().fold(0, |bits, value| bits | bit(value))
}

fn bit(value: impl Hash) -> u64 {
    1 << (FixedState::default().hash_one(value) % 64)
}
