//! Access reviews: every request that some set of people would be allowed, one resource at a time.
//!
//! Only those whom an allow on the resource takes in are asked about, so the work follows the size of the answer.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use limen_snapshot::{Actor, Allowed, Decision, Identity, OWN_LOGIN, Policy, Resource, Rule, Subject};

use super::chain::{Chain, Groups, Memberships};
use crate::plan::people;

pub struct Review<'a> {
    people: Vec<Reviewed<'a>>,
    /// Each allow in force that takes in anybody, and their positions in `people`.
    audiences: Vec<(&'a Rule, Vec<usize>)>,
    /// The login that stand-ins have, which is shown as `{user}`.
    unnamed: Option<String>,
    at: Timestamp,
}

/// One request that is allowed.
#[derive(Debug)]
pub struct Entitlement<'a> {
    pub who: &'a Subject,
    pub resource: &'a Resource,
    /// `None` for a `tcp` resource.
    pub principal: Option<&'a str>,
    pub allowed: Allowed<'a>,
    /// How `who` comes to be in the rule.
    pub chain: Chain,
}

/// One request that an allow offers, and the rule that settles it: that allow, another, or a deny.
#[derive(Debug)]
pub struct Verdict<'a> {
    /// `None` for a `tcp` resource.
    pub principal: Option<&'a str>,
    pub rule: &'a Rule,
    /// How the person comes to be in the rule.
    pub chain: Chain,
}

struct Reviewed<'a> {
    subject: Subject,
    actor: Actor<'a>,
    memberships: Memberships,
}

impl Verdict<'_> {
    pub fn is_allowed(&self) -> bool {
        self.rule.is_allow()
    }
}

impl<'a> Review<'a> {
    /// Of the subjects that a plan ranges over: those the policy names, and a stand-in for each sort of unnamed person.
    pub fn of_subjects(policy: &'a Policy, at: Timestamp) -> Self {
        let people::People { all, unnamed, .. } = people::of(policy, policy);
        Self::new(policy, all.into_iter().map(|person| (person.subject, person.identity)), Some(unnamed), at)
    }

    /// Of `known` people, with the addresses and bots that the policy names and that are not among them.
    pub fn of_people(policy: &'a Policy, known: impl IntoIterator<Item = Identity>, at: Timestamp) -> Self {
        let named = people::of(policy, policy).all.into_iter();
        let named = named.filter(|person| matches!(person.subject, Subject::Address(_) | Subject::Bot(_)));
        let mut people: BTreeMap<_, _> = named.map(|person| (person.subject, person.identity)).collect();
        people.extend(known.into_iter().map(by_name));
        Self::new(policy, people, None, at)
    }

    pub fn of_one(policy: &'a Policy, who: Identity, at: Timestamp) -> Self {
        Self::new(policy, [by_name(who)], None, at)
    }

    pub(super) fn new(
        policy: &'a Policy,
        people: impl IntoIterator<Item = (Subject, Identity)>,
        unnamed: Option<String>,
        at: Timestamp,
    ) -> Self {
        let groups = Groups::new(policy);
        let resolve = |(subject, identity)| {
            let actor = policy.actor(&identity);
            Reviewed { subject, memberships: groups.of(&identity, &actor), actor }
        };
        let people: Vec<_> = people.into_iter().map(resolve).collect();

        let mut audiences = BTreeMap::new();
        for (position, person) in people.iter().enumerate() {
            for &rule in person.actor.rules().iter().filter(|rule| rule.is_allow() && rule.in_force(at)) {
                audiences.entry(&rule.name).or_insert((rule, Vec::new())).1.push(position);
            }
        }
        Self { people, audiences: audiences.into_values().collect(), unnamed, at }
    }

    /// Everything allowed on `resource`, by person and then by principal.
    pub fn on(&'a self, resource: &'a Resource) -> impl Iterator<Item = Entitlement<'a>> {
        let selecting = self.audiences.iter().filter(|(rule, _)| rule.selects(resource));
        let candidates: BTreeSet<usize> = selecting.flat_map(|(_, audience)| audience).copied().collect();
        candidates.into_iter().flat_map(move |position| self.entitlements(&self.people[position], resource))
    }

    /// For each person, all that their allows offer on `resource`, whether or not a deny then takes it away.
    pub fn verdicts(&'a self, resource: &'a Resource) -> impl Iterator<Item = (&'a Subject, Vec<Verdict<'a>>)> {
        self.people.iter().map(move |Reviewed { subject, actor, memberships }| {
            let verdict = |(principal, decision): (_, Decision<'a>)| {
                let rule = decision.rule()?;
                let chain = memberships.chain_to(&rule.who).unwrap_or_default();
                Some(Verdict { principal: self.shown(principal), rule, chain })
            };
            (subject, actor.offers(resource, self.at).filter_map(verdict).collect())
        })
    }

    fn shown(&self, principal: Option<&'a str>) -> Option<&'a str> {
        principal.map(|name| if Some(name) == self.unnamed.as_deref() { OWN_LOGIN } else { name })
    }

    fn entitlements(
        &'a self,
        person: &'a Reviewed<'a>,
        resource: &'a Resource,
    ) -> impl Iterator<Item = Entitlement<'a>> {
        person.actor.offers(resource, self.at).filter_map(move |(principal, decision)| {
            let Decision::Allow(allowed) = decision else { return None };
            let chain = person.memberships.chain_to(&allowed.rule.who).unwrap_or_default();
            Some(Entitlement { who: &person.subject, resource, principal: self.shown(principal), allowed, chain })
        })
    }
}

fn by_name(identity: Identity) -> (Subject, Identity) {
    let subject = match &identity {
        Identity::Person { address, .. } => Subject::Address(address.to_ascii_lowercase()),
        Identity::Bot { grant } => Subject::Bot(grant.clone()),
    };
    (subject, identity)
}
