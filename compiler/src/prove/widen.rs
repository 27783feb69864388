//! Whether a change allows anything that was not allowed before.

use jiff::Timestamp;
use limen_snapshot::{Decision, Effect, Policy, Rule};

use super::formula::{Formula, Var};
use super::search::{Budget, Verdict};
use super::space::Request;
use super::{Space, Unproved, Witness};
use crate::Error;

/// In millions.
const STEPS: usize = 100;

/// A request, at `from` or later, that `new` allows and `old` does not.
///
/// Each policy sees a real resource under its own labels. Both see the same labels on one that `new` adds, and on
/// one that its vocabulary would let someone add.
pub fn widens(old: &Policy, new: &Policy, from: Timestamp) -> Result<Option<Witness>, Error> {
    search(old, new, from).map_err(Error::Widening)
}

fn search(old: &Policy, new: &Policy, from: Timestamp) -> Result<Option<Witness>, Unproved> {
    let (space, budget) = (Space::new(new, Some(old), Some(from))?, Budget::millions(STEPS));
    let judge = |request: &Request<'_>, budget: &Budget| {
        if let Decision::Allow(by) = request.actor(old, budget)?.decide(&request.was, request.principal, request.at) {
            // What an old `deny` kept from this rule is not lost: the second search starts from each such `deny`.
            return Ok(Verdict::Needs(!space.matched(by.rule)));
        }
        space.allowed(&request.actor(new, budget)?, request)
    };
    // Formulas are compared, not text, so a change to a group, a label or `[sessions]` counts as a change to the rule.
    let changed = |rule: &&Rule| space.matches(rule) != space.matched(rule);
    let is_deny = |rule: &&Rule| rule.effect == Effect::Deny;
    let allows = new.rulebook().rules.iter().filter(|rule| !is_deny(rule));

    // Either no old `allow` matched the request, and then a changed one does...
    let gains = allows.clone().filter(changed).map(|allow| Formula::all([space.matches(allow), !space.matched(allow)]));
    let mut found = space.witness(&[], &gains.collect::<Vec<_>>(), &budget, judge)?;

    // ...or an old `deny` matched it, and does no longer.
    let allows: Vec<Formula> = allows.map(|allow| space.matches(allow)).collect();
    for deny in old.rulebook().rules.iter().filter(is_deny).filter(changed) {
        if found.as_ref().is_some_and(|witness| witness.exists) {
            break;
        }
        let mut lifted = vec![space.matched(deny), !space.matches(deny)];
        lifted.extend(found.is_some().then(|| !Formula::flag(Var::Added)));
        found = space.witness(&lifted, &allows, &budget, judge)?.or(found);
    }
    Ok(found)
}
