//! Whether a change records less of a request that both policies allow.

use std::collections::BTreeMap;

use limen_snapshot::{Decision, Effect, Policy, Record, Rule};

use super::formula::Formula;
use super::search::{Budget, Verdict};
use super::space::Request;
use super::{Change, Shift, Unproved};

/// In millions.
const STEPS: usize = 100;

/// The rule's `record`, if it is an `allow` that writes one.
pub(crate) fn written_record(rule: &Rule) -> Option<Record> {
    match rule.effect {
        Effect::Allow { record, .. } => record,
        Effect::Deny => None,
    }
}

impl Change<'_> {
    /// Finds examples for each changed rule that writes a `record`. No other rule can lower what is recorded.
    pub(crate) fn records_less(&self) -> Result<Vec<Shift>, Unproved> {
        let Self { space, old } = self;
        let policies = [*old, space.policy];
        let budget = Budget::millions(STEPS);
        let rules = policies.iter().flat_map(|policy| &policy.rulebook().rules);
        let writing = rules.filter(|rule| written_record(rule).is_some());
        let mut changed: BTreeMap<_, _> = writing.map(|rule| (&rule.name, rule)).collect();
        changed.retain(|name, rule| {
            let [was, is] = policies.map(|policy| policy.rule(name).and_then(written_record));
            was != is || self.alters(rule)
        });

        let mut shifts = Vec::new();
        for level in [Record::Scripts, Record::All] {
            let was_kept = records_at_least(level, old, |rule| space.matched(rule));
            let is_kept = records_at_least(level, space.policy, |rule| space.matches(rule));
            for rule in changed.values() {
                let given = [was_kept.clone(), !is_kept.clone()];
                let judge = |request: &Request<'_>, budget: &Budget| self.allowed_by_both(rule, request, budget);
                let found = space.find(&given, &[space.matched(rule), space.matches(rule)], &budget, judge)?;
                shifts.extend(found.map(|(_, shift)| shift));
            }
        }
        Ok(shifts)
    }

    fn allowed_by_both(&self, rule: &Rule, request: &Request<'_>, budget: &Budget) -> Result<Verdict<Shift>, Unproved> {
        let Self { space, old } = self;
        let before = request.actor(old, budget)?.decide(&request.was, request.principal, request.at);
        let after = request.actor(space.policy, budget)?.decide(&request.resource, request.principal, request.at);
        Ok(match (before, after) {
            (Decision::Allow(_), Decision::Allow(_)) => Verdict::Found(Shift::new(rule, request)),
            (Decision::Denied(by), _) => Verdict::Needs(!space.matched(by)),
            (_, Decision::Denied(by)) => Verdict::Needs(!space.matches(by)),
            (Decision::NoRule, _) => Verdict::Needs(Formula::any(allows(old).map(|it| space.matched(it)))),
            (_, Decision::NoRule) => Verdict::Needs(Formula::any(allows(space.policy).map(|it| space.matches(it)))),
        })
    }
}

/// The requests of which `policy` would record `level` or more. The default counts only where no rule writes anything.
fn records_at_least(level: Record, policy: &Policy, matches: impl Fn(&Rule) -> Formula) -> Formula {
    let writes =
        |least: Record| Formula::any(allows(policy).filter(|rule| written_record(rule) >= Some(least)).map(&matches));
    let by_default = Formula::all([Formula::constant(Record::default() >= level), !writes(Record::Output)]);
    Formula::any([writes(level), by_default])
}

fn allows(policy: &Policy) -> impl Iterator<Item = &Rule> {
    policy.rulebook().rules.iter().filter(|rule| rule.is_allow())
}
