//! Whether a change allows anything that was not allowed before.

use jiff::Timestamp;
use limen_snapshot::{Decision, Policy, Rule};

use super::formula::{Formula, Var};
use super::search::{Budget, Verdict};
use super::space::{Judgement, Request};
use super::{Space, Unproved, Witness};
use crate::Error;

/// In millions.
const STEPS: usize = 100;
const SURVEY_STEPS: usize = 10;

/// A request, at `from` or later, that `new` allows and `old` does not.
///
/// Each policy sees a real resource under its own labels. Both see the same labels on one that `new` adds, and on
/// one that its vocabulary would let someone add.
pub fn widens(old: &Policy, new: &Policy, from: Timestamp) -> Result<Option<Witness>, Error> {
    Change::new(old, new, from).and_then(|change| change.widens()).map_err(Error::Widening)
}

/// Every request, from some instant on, that two policies could tell apart.
pub(crate) struct Change<'a> {
    pub(super) space: Space<'a>,
    pub(super) old: &'a Policy,
}

impl<'a> Change<'a> {
    pub(crate) fn new(old: &'a Policy, new: &'a Policy, from: Timestamp) -> Result<Self, Unproved> {
        Ok(Self { space: Space::new(new, Some(old), Some(from))?, old })
    }

    pub(crate) fn widens(&self) -> Result<Option<Witness>, Unproved> {
        let (space, budget) = (&self.space, Budget::millions(STEPS));
        let judge = |request: &Request<'_>, budget: &Budget| self.newly_allowed(request, budget);

        // Either no old `allow` matched the request, and then a changed one does...
        let gains: Vec<_> = self.allows().filter(|it| self.alters(it)).map(|allow| self.opened(allow)).collect();
        let mut found = space.witness(&[], &gains, &budget, judge)?;

        // ...or an old `deny` matched it, and does no longer.
        let allows: Vec<Formula> = self.allows().map(|allow| space.matches(allow)).collect();
        for deny in self.old_denies().filter(|it| self.alters(it)) {
            if found.as_ref().is_some_and(|witness| witness.exists) {
                break;
            }
            let mut lifted = vec![self.opened(deny)];
            lifted.extend(found.is_some().then(|| !Formula::flag(Var::Added)));
            found = space.witness(&lifted, &allows, &budget, judge)?.or(found);
        }
        Ok(found)
    }

    /// Adds to `found` the plainest request that each rule newly lets through, and one from when it starts or ends.
    pub(crate) fn survey(&self, found: &mut Vec<Witness>) -> Result<(), Unproved> {
        let (space, budget) = (&self.space, Budget::millions(SURVEY_STEPS));
        let judge = |request: &Request<'_>, budget: &Budget| self.newly_allowed(request, budget);
        let allows: Vec<Formula> = self.allows().map(|allow| space.matches(allow)).collect();
        let anything = [Formula::constant(true)];
        for rule in self.allows().chain(self.old_denies()).filter(|it| self.alters(it)) {
            let options = if rule.is_allow() { &anything[..] } else { &allows };
            let Some(plainest) = space.witness(&[self.opened(rule)], options, &budget, judge)? else { continue };
            let is_now = !plainest.timed;
            let opened = |witness| Witness { opened_by: rule.name.clone(), ..witness };
            found.push(opened(plainest));
            if is_now {
                let versions = [self.old, space.policy].map(|policy| policy.rule(&rule.name));
                // A rule that merely lapses opens nothing, so this finds only what the present does not show.
                let later = space.unlike_at_first(|at| versions.map(|it| it.is_some_and(|it| it.in_force(at))));
                found.extend(space.witness(&[later, self.opened(rule)], options, &budget, judge)?.map(opened));
            }
        }
        Ok(())
    }

    /// Formulas are compared, not text, so a change to a group, a label or `[sessions]` counts as a change to the rule.
    pub(super) fn alters(&self, rule: &Rule) -> bool {
        self.space.matches(rule) != self.space.matched(rule)
    }

    /// What an `allow` has come to match, or a `deny` has ceased to.
    fn opened(&self, rule: &Rule) -> Formula {
        let (is, was) = (self.space.matches(rule), self.space.matched(rule));
        Formula::all(if rule.is_allow() { [is, !was] } else { [was, !is] })
    }

    fn newly_allowed(&self, request: &Request<'_>, budget: &Budget) -> Judgement<'a> {
        let before = request.actor(self.old, budget)?.decide(&request.was, request.principal, request.at);
        if let Decision::Allow(by) = before {
            // What an old `deny` kept from this rule is not lost: a search starts from each such `deny`.
            return Ok(Verdict::Needs(!self.space.matched(by.rule)));
        }
        self.space.allowed(&request.actor(self.space.policy, budget)?, request)
    }

    fn allows(&self) -> impl Iterator<Item = &'a Rule> {
        self.space.policy.rulebook().rules.iter().filter(|rule| rule.is_allow())
    }

    fn old_denies(&self) -> impl Iterator<Item = &'a Rule> {
        self.old.rulebook().rules.iter().filter(|rule| !rule.is_allow())
    }
}
