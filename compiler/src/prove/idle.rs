//! Rules that could be removed without changing any decision.

use std::cell::RefCell;

use limen_snapshot::Rule;

use super::gift::Gift;
use super::search::{Budget, Verdict};
use super::{Space, Unproved, written_record};
use crate::HashSet;

/// In millions: for one rule, and for all.
const STEPS: (usize, usize) = (1, 20);

/// Why a rule does nothing, for any request at any time.
pub(crate) enum Idle<'a> {
    /// No request matches it.
    Dead,
    /// These denies, between them, match whatever it does.
    Overridden(Vec<&'a Rule>),
    /// These allows give as much wherever it is not denied.
    Redundant(Vec<&'a Rule>),
}

impl<'a> Space<'a> {
    /// Rules that can all be removed together. One whose analysis runs out of steps is left out.
    pub(crate) fn idle_rules(&self) -> Vec<(&'a Rule, Idle<'a>)> {
        let rulebook = self.policy.rulebook();
        let (mut idle, mut removed, total) = (Vec::new(), HashSet::default(), Budget::millions(STEPS.1));
        // Backwards, so that of two equal rules the one that decisions cite is kept.
        for rule in rulebook.rules.iter().chain(rulebook.guardrails.values()).rev() {
            let budget = Budget::millions(STEPS.0);
            if let Ok(Some(why)) = self.idle(rule, &removed, &budget) {
                removed.insert(rule.name.as_str());
                idle.push((rule, why));
            }
            if total.spend(budget.spent()).is_err() {
                break;
            }
        }
        idle
    }

    fn idle(&self, rule: &'a Rule, removed: &HashSet<&str>, budget: &Budget) -> Result<Option<Idle<'a>>, Unproved> {
        let matches = [self.matches(rule)];
        if !rule.is_allow() {
            let example = self.find(&[], &matches, budget, |_, _| Ok(Verdict::Found(())))?;
            return Ok(example.is_none().then_some(Idle::Dead));
        }

        let in_the_way = RefCell::new(Vec::new());
        for gift in Gift::all(rule, self.policy).chain(written_record(rule).map(Gift::Recorded)) {
            let needed = self.find(&[], &matches, budget, |request, budget| {
                let actor = request.actor(self.policy, budget)?;
                let others = actor.rules().iter().filter(|it| it.name != rule.name && request.meets(it, &actor));
                let overrides = others.clone().find(|other| !other.is_allow());
                let gives = |other: &Rule| gift.comes_with(other, self.policy);
                let covers = || others.clone().find(|other| gives(other) && !removed.contains(&*other.name));
                let Some(&other) = overrides.or_else(covers) else { return Ok(Verdict::Found(())) };
                in_the_way.borrow_mut().push(other);
                Ok(Verdict::Needs(!self.matches(other)))
            })?;
            if needed.is_some() {
                return Ok(None);
            }
        }

        let mut others: Vec<&Rule> = in_the_way.into_inner();
        others.sort_by_key(|other| &other.name);
        others.dedup_by_key(|other| &other.name);
        let (denies, allows): (Vec<_>, Vec<_>) = others.into_iter().partition(|other| !other.is_allow());
        Ok(Some(match (denies.is_empty(), allows.is_empty()) {
            (true, true) => Idle::Dead,
            (false, true) => Idle::Overridden(denies),
            (_, false) => Idle::Redundant(allows),
        }))
    }
}
