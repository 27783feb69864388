//! Every request that one policy, or two, could tell apart; and each rule as a formula over them.

use std::borrow::Cow;
use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use limen_snapshot::{Actor, Decision, Identity, Kind, Policy, Resource, Rule};

use super::formula::{Formula, Var, set};
use super::people::People;
use super::resources::Resources;
use super::search::{self, Budget, Region, Verdict};
use super::{Unproved, Witness};
use crate::HashMap;

const MAX_MIB: usize = 512;
/// In millions. Running out costs only a witness's plainness.
const SIMPLIFYING_STEPS: usize = 2;
/// What resolving an identity costs, and then each rule that names it.
const ACTOR_STEPS: (usize, usize) = (50, 2);

pub(crate) struct Space<'a> {
    pub(super) policy: &'a Policy,
    people: People<'a>,
    resources: Resources<'a>,
    /// One from each stretch of time in which no rule starts or ends.
    instants: Vec<Timestamp>,
    /// By name: what each rule and guardrail matches, and what each rule matched before.
    formulas: [HashMap<&'a str, Formula>; 2],
}

/// A point of the space, as the evaluator takes it.
pub(super) struct Request<'s> {
    pub(super) who: Identity,
    pub(super) resource: Cow<'s, Resource>,
    /// The same resource under its old labels.
    pub(super) was: Cow<'s, Resource>,
    pub(super) principal: Option<&'s str>,
    pub(super) at: Timestamp,
}

/// A request that the policy allows by the rule found, or else what rules it out.
pub(super) type Judgement<'a> = Result<Verdict<&'a Rule>, Unproved>;

impl<'a> Space<'a> {
    /// Over all time. No group may contain itself.
    pub(crate) fn of(policy: &'a Policy) -> Result<Self, Unproved> {
        Self::new(policy, None, None)
    }

    pub(super) fn new(policy: &'a Policy, old: Option<&'a Policy>, from: Option<Timestamp>) -> Result<Self, Unproved> {
        let rulebooks: Vec<_> = [policy].into_iter().chain(old).map(Policy::rulebook).collect();
        let rules_of = |side: usize| {
            let guardrails = rulebooks[side].guardrails.values().filter(|_| old.is_none());
            rulebooks[side].rules.iter().chain(guardrails)
        };
        let rules: Vec<&Rule> = (0..rulebooks.len()).flat_map(rules_of).collect();
        let (people, resources) = (People::new(&rulebooks, &rules), Resources::new(policy, old, &rules));

        let groups: usize = rulebooks.iter().map(|rulebook| rulebook.groups.len()).sum();
        let bits = (rules.len() + groups).saturating_mul(people.len());
        if bits.saturating_add(rules.len().saturating_mul(resources.len())) / 8 > MAX_MIB << 20 {
            return Err(Unproved::Memory(MAX_MIB));
        }

        let mut instants: BTreeSet<_> = rules.iter().flat_map(|rule| [rule.from, rule.until]).flatten().collect();
        let before_all = instants.first().and_then(|first| first.checked_sub(SignedDuration::from_secs(1)).ok());
        let start = from.or(before_all).unwrap_or(Timestamp::UNIX_EPOCH);
        instants.insert(start);
        let instants: Vec<Timestamp> = instants.range(start..).copied().collect();

        let mut formulas = [HashMap::default(), HashMap::default()];
        for (side, rulebook) in rulebooks.iter().enumerate() {
            let mut reader = people.reader(rulebook);
            for rule in rules_of(side) {
                let place = |bound: Timestamp| instants.partition_point(|&instant| instant < bound);
                let in_force = rule.from.map_or(0, place)..rule.until.map_or(instants.len(), place);
                let parts = [
                    rule.principals.as_ref().map_or(Formula::constant(true), |names| reader.principals(names)),
                    resources.selected_by(rule, side),
                    reader.subjects(&rule.who),
                    !reader.subjects(&rule.except),
                    Formula::among(Var::Instant, set(instants.len(), in_force)),
                ];
                formulas[side].insert(rule.name.as_str(), Formula::all(parts));
            }
        }
        Ok(Self { policy, people, resources, instants, formulas })
    }

    /// What the policy's rule or guardrail of this one's name matches: nothing, if it has none.
    pub(super) fn matches(&self, rule: &Rule) -> Formula {
        self.formulas[0].get(&*rule.name).cloned().unwrap_or_else(|| Formula::constant(false))
    }

    /// The same for the old policy.
    pub(super) fn matched(&self, rule: &Rule) -> Formula {
        self.formulas[1].get(&*rule.name).cloned().unwrap_or_else(|| Formula::constant(false))
    }

    /// The instants at which `state` is not what it is at the first.
    pub(super) fn unlike_at_first<T: PartialEq>(&self, state: impl Fn(Timestamp) -> T) -> Formula {
        let unlike = (1..self.instants.len()).filter(|&nth| state(self.instants[nth]) != state(self.instants[0]));
        Formula::among(Var::Instant, set(self.instants.len(), unlike))
    }

    /// Asks the evaluator about a request that some `allow` is thought to match.
    pub(super) fn allowed(&self, actor: &Actor<'a>, request: &Request<'_>) -> Judgement<'a> {
        match actor.decide(&request.resource, request.principal, request.at) {
            Decision::Allow(by) => Ok(Verdict::Found(by.rule)),
            Decision::Denied(by) => Ok(Verdict::Needs(!self.matches(by))),
            Decision::NoRule => Err(Unproved::Disagreement),
        }
    }

    /// Finds a request that satisfies all of `given`, one of `options` and the judge; on a real resource if it can.
    pub(super) fn find<T>(
        &self,
        given: &[Formula],
        options: &[Formula],
        budget: &Budget,
        judge: impl Fn(&Request<'_>, &Budget) -> Result<Verdict<T>, Unproved>,
    ) -> Result<Option<(Region, T)>, Unproved> {
        let judge = |region: &Region| match self.people.contradiction(region) {
            Some(lesson) => Ok(Verdict::Needs(lesson)),
            None => judge(&self.request(region), budget),
        };
        for sort in [!Formula::flag(Var::Added), Formula::flag(Var::Added)] {
            if let Some(found) = search::find(&[given, &[sort]].concat(), options, budget, judge)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// As [`find`](Self::find), and then sheds the later instant and each group and label that it can do without.
    pub(super) fn witness(
        &self,
        given: &[Formula],
        options: &[Formula],
        budget: &Budget,
        judge: impl Fn(&Request<'_>, &Budget) -> Judgement<'a>,
    ) -> Result<Option<Witness>, Unproved> {
        let Some((mut region, mut rule)) = self.find(given, options, budget, &judge)? else { return Ok(None) };
        let (mut given, mut tried) = (given.to_vec(), BTreeSet::new());
        let exists = region.value(Var::Added) == 0;
        given.extend(exists.then(|| !Formula::flag(Var::Added)));
        let spare = Budget::millions(SIMPLIFYING_STEPS);
        let mut wishes = vec![self.people.in_no_group(), Formula::among(Var::Instant, set(self.instants.len(), [0]))];
        loop {
            let untried = || region.raised().filter(|&var| tried.insert(var)).find_map(|var| self.plain(var));
            let Some(wish) = wishes.pop().or_else(untried) else { break };
            given.push(wish);
            match self.find(&given, options, &spare, &judge) {
                Ok(Some(plainer)) => (region, rule) = plainer,
                Ok(None) => _ = given.pop(),
                Err(Unproved::Steps(_)) => break,
                Err(other) => return Err(other),
            }
        }
        // This witness stands, but the steps count against any further search.
        _ = budget.spend(spare.spent());

        let Request { who, resource, principal, at, .. } = self.request(&region);
        Ok(Some(Witness {
            user: who.to_string(),
            idp_groups: match who {
                Identity::Person { idp_groups, .. } => idp_groups,
                Identity::Bot { .. } => Vec::new(),
            },
            kind: resource.kind(),
            name: resource.name.clone(),
            labels: resource.labels.to_map(),
            principal: principal.unwrap_or("-").to_owned(),
            at,
            rule: rule.name.clone(),
            opened_by: rule.name.clone(),
            exists,
            timed: at != self.instants[0],
        }))
    }

    fn plain(&self, var: Var) -> Option<Formula> {
        match var {
            Var::Idp(_) => Some(!Formula::flag(var)),
            Var::Label(nth) => Some(self.resources.plain_label(nth)),
            _ => None,
        }
    }

    fn request(&self, region: &Region) -> Request<'_> {
        let [resource, was] = self.resources.resource(region);
        let principal = (resource.kind() != Kind::Tcp).then(|| self.people.principal(region));
        let (who, at) = (self.people.identity(region), self.instants[region.value(Var::Instant)]);
        Request { who, resource, was, principal, at }
    }
}

impl Request<'_> {
    pub(super) fn actor<'p>(&self, policy: &'p Policy, budget: &Budget) -> Result<Actor<'p>, Unproved> {
        let actor = policy.actor(&self.who);
        budget.spend(ACTOR_STEPS.0 + ACTOR_STEPS.1 * actor.rules().len())?;
        Ok(actor)
    }

    /// Whether one of the actor's rules matches, by the evaluator's own tests.
    pub(super) fn meets(&self, rule: &Rule, actor: &Actor<'_>) -> bool {
        rule.matches(&self.resource, self.principal, actor.own_login(), self.at)
    }
}
