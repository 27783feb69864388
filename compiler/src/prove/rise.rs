//! Whether a change gives more features or time to a request that was already allowed.

use limen_snapshot::{Decision, Identity, Rule};

use super::gift::Gift;
use super::search::{Budget, Verdict};
use super::space::Request;
use super::{Change, Unproved};

/// In millions.
const STEPS: usize = 100;

/// A request that both policies allow, on different terms.
pub(crate) struct Shift {
    /// The `allow` that makes the difference.
    pub(crate) rule: String,
    pub(crate) who: Identity,
    /// The resource, if its labels changed.
    pub(crate) relabelled: Option<String>,
}

impl Shift {
    pub(super) fn new(rule: &Rule, Request { who, resource, was, .. }: &Request<'_>) -> Self {
        let relabelled = (resource.labels != was.labels).then(|| resource.name.clone());
        Self { rule: rule.name.clone(), who: who.clone(), relabelled }
    }
}

impl Change<'_> {
    /// One for each rule and gift that has any. No rule can have one unless what it matches or gives has changed.
    pub(crate) fn rises(&self) -> Result<Vec<Shift>, Unproved> {
        let (Self { space, old, .. }, budget) = (self, Budget::millions(STEPS));
        let is_allow = |rule: &&Rule| rule.is_allow();
        let earlier = || old.rulebook().rules.iter().filter(is_allow);

        let mut rises = Vec::new();
        for allow in space.policy.rulebook().rules.iter().filter(is_allow) {
            let changed = self.alters(allow);
            for gift in Gift::all(allow, space.policy) {
                let gave = old.rule(&allow.name).is_some_and(|was| gift.comes_with(was, old));
                if gave && !changed {
                    continue;
                }
                let without = earlier().filter(|it| it.kind == allow.kind && !gift.comes_with(it, old));
                let without: Vec<_> = without.map(|it| space.matched(it)).collect();
                let mut given = vec![space.matches(allow)];
                given.extend(gave.then(|| !space.matched(allow)));
                let judge = |request: &Request<'_>, budget: &Budget| self.rise(allow, gift, request, budget);
                rises.extend(space.find(&given, &without, &budget, judge)?.map(|(_, rise)| rise));
            }
        }
        Ok(rises)
    }

    fn rise(
        &self,
        allow: &Rule,
        gift: Gift,
        request: &Request<'_>,
        budget: &Budget,
    ) -> Result<Verdict<Shift>, Unproved> {
        let (Self { space, old, .. }, Request { was, principal, at, .. }) = (self, request);
        let actor = request.actor(old, budget)?;
        let meets = |it: &Rule| it.matches(was, *principal, actor.own_login(), *at);
        let in_the_way = match actor.decide(was, *principal, *at) {
            Decision::Allow(_) => actor.rules().iter().copied().find(|it| gift.comes_with(it, old) && meets(it)),
            Decision::Denied(by) => Some(by),
            Decision::NoRule => return Err(Unproved::Disagreement),
        };
        if let Some(rule) = in_the_way {
            return Ok(Verdict::Needs(!space.matched(rule)));
        }
        Ok(match space.allowed(&request.actor(space.policy, budget)?, request)? {
            Verdict::Needs(lesson) => Verdict::Needs(lesson),
            Verdict::Found(_) => Verdict::Found(Shift::new(allow, request)),
        })
    }
}
