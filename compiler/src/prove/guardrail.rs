//! Whether any request that a `never` matches could be allowed.

use std::cell::LazyCell;

use limen_snapshot::{Policy, Resource, Rule, Rulebook};

use super::search::{Budget, Verdict};
use super::{Space, Unproved, Witness};

/// In millions, for each guardrail.
const STEPS: usize = 20;

impl Space<'_> {
    /// A request that breaks the guardrail, or `None` if it is proved.
    pub(crate) fn breach(&self, guardrail: &Rule) -> Result<Option<Witness>, Unproved> {
        let rulebook = self.policy.rulebook();
        let allows = || rulebook.rules.iter().filter(|rule| rule.is_allow());
        let options: Vec<_> = allows().map(|allow| self.matches(allow)).collect();
        // The evaluator knows no guardrails, so it replays this one as the only rule of a policy.
        let as_a_deny = LazyCell::new(|| {
            let (groups, grants) = (rulebook.groups.clone(), rulebook.grants.clone());
            let alone = Rulebook { groups, grants, rules: vec![guardrail.clone()], ..Rulebook::default() };
            Policy::new(alone, Vec::<Resource>::new())
        });

        let witness =
            self.witness(&[self.matches(guardrail)], &options, &Budget::millions(STEPS), |request, budget| {
                let verdict = self.allowed(&request.actor(self.policy, budget)?, request)?;
                let replay = || as_a_deny.decide(&request.who, &request.resource, request.principal, request.at);
                match verdict {
                    Verdict::Found(_) if replay().rule().is_none() => Err(Unproved::Disagreement),
                    _ => Ok(verdict),
                }
            })?;
        Ok(witness.map(|witness| {
            let expires = allows().any(|allow| allow.name == witness.rule && allow.until.is_some());
            Witness { timed: witness.timed || expires, ..witness }
        }))
    }
}
