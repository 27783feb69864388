//! How the evaluator's answers differ, for one person on one resource.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use limen_snapshot::{Actor, Allowed, Decision, Kind, Resource};

use super::Direction;
use crate::plan::Both;

/// Which way a decision went, and the name of the rule that made it on each side.
pub(super) type Turn<'a> = (Direction, Both<Option<&'a str>>);

#[derive(Default)]
pub(super) struct Difference<'a, 'p> {
    /// The principals gained or lost. A `tcp` resource's is `None`.
    pub(super) turns: BTreeMap<Turn<'a>, BTreeSet<Option<&'p str>>>,
    /// Whether a session that both sides allow may now do more, or last longer.
    pub(super) rose: bool,
}

impl<'a, 'p> Difference<'a, 'p> {
    pub(super) fn between(actors: &'p Both<Actor<'a>>, resource: Both<Option<&Resource>>, at: Timestamp) -> Self {
        let offers = [0, 1].map(|side| {
            BTreeMap::from_iter(resource[side].into_iter().flat_map(|resource| actors[side].offers(resource, at)))
        });
        let decide = |side: usize, principal: Option<&'p str>| match (offers[side].get(&principal), resource[side]) {
            (Some(&decision), _) => decision,
            // No allow offers it, but a deny may be worth citing.
            (None, Some(it)) if (it.kind() == Kind::Tcp) == principal.is_none() => {
                actors[side].decide(it, principal, at)
            }
            // A resource that is gone, or changed kind, has no request of this shape.
            (None, _) => Decision::NoRule,
        };

        let mut difference = Self::default();
        let only_new = offers[1].keys().filter(|principal| !offers[0].contains_key(*principal));
        for &principal in offers[0].keys().chain(only_new) {
            let decisions = [0, 1].map(|side| decide(side, principal));
            let direction = match decisions {
                [Decision::Allow(old), Decision::Allow(new)] => {
                    difference.rose |= gives_more(new, old);
                    continue;
                }
                [Decision::Allow(_), _] => Direction::Lose,
                [_, Decision::Allow(_)] => Direction::Gain,
                _ => continue,
            };
            let rules = decisions.map(|decision| decision.rule().map(|rule| rule.name.as_str()));
            difference.turns.entry((direction, rules)).or_default().insert(principal);
        }
        difference
    }
}

fn gives_more(new: Allowed<'_>, old: Allowed<'_>) -> bool {
    new.max_duration > old.max_duration || (old.features | new.features) != old.features
}
