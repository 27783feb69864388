//! Deciding, in two steps: an identity resolves to the few rules that name it, and only those meet a request.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use crate::index::{Index, Subjects};
use crate::{Effect, Features, Identity, Kind, OWN_LOGIN, Resource, Rule, Subject};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision<'a> {
    Allow(Allowed<'a>),
    /// The first matching `deny` by name.
    Denied(&'a Rule),
    NoRule,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowed<'a> {
    /// The first matching `allow` by name.
    pub rule: &'a Rule,
    /// The union over every matching `allow`.
    pub features: Features,
    /// The longest over every matching `allow`, capped by `[sessions]`.
    pub max_duration: Duration,
}

impl<'a> Decision<'a> {
    pub fn is_allowed(&self) -> bool {
        matches!(self, Self::Allow(_))
    }

    /// The rule that settled it.
    pub fn rule(&self) -> Option<&'a Rule> {
        match *self {
            Self::Allow(Allowed { rule, .. }) | Self::Denied(rule) => Some(rule),
            Self::NoRule => None,
        }
    }
}

/// An identity as one policy sees it.
#[derive(Debug, Clone)]
pub struct Actor<'a> {
    index: &'a Index,
    subjects: Subjects,
    rules: Vec<&'a Rule>,
    own_login: Option<String>,
}

impl<'a> Actor<'a> {
    /// With a resource, it lacks rules that cannot select that one, and must be asked about no other.
    pub(crate) fn new(index: &'a Index, identity: &Identity, only: Option<&Resource>) -> Self {
        let subjects = index.subjects(identity);
        let rules = index.rules(&subjects, only);
        Self { index, subjects, rules, own_login: index.rulebook.sessions.own_login(identity) }
    }

    /// Decides one request. `principal` is `None` for a `tcp` resource.
    pub fn decide(&self, resource: &Resource, principal: Option<&str>, at: Timestamp) -> Decision<'a> {
        let cap = self.index.rulebook.sessions.max_duration;
        let principal = principal.filter(|_| resource.kind() != Kind::Tcp);
        let mut allowed = None;
        for &rule in &self.rules {
            if !(rule.in_force(at) && rule.selects(resource) && rule.names(principal, self.own_login())) {
                continue;
            }
            match rule.effect {
                Effect::Deny => return Decision::Denied(rule),
                Effect::Allow { features, max_duration } => {
                    let so_far = allowed.get_or_insert(Allowed { rule, features, max_duration: Duration::ZERO });
                    so_far.features = so_far.features | features;
                    so_far.max_duration = so_far.max_duration.max(max_duration.unwrap_or(cap).min(cap));
                }
            }
        }
        allowed.map_or(Decision::NoRule, Decision::Allow)
    }

    /// Every principal that [`decide`](Self::decide) would allow. A `tcp` resource has none.
    pub fn principals(&self, resource: &Resource, at: Timestamp) -> BTreeSet<&str> {
        let allows = self.rules.iter().filter(|rule| rule.effect != Effect::Deny && rule.selects(resource));
        let named = allows.flat_map(|rule| rule.principals.iter().flatten());
        let mut principals: BTreeSet<&str> =
            named.filter_map(|name| if name == OWN_LOGIN { self.own_login() } else { Some(name) }).collect();
        principals.retain(|principal| self.decide(resource, Some(principal), at).is_allowed());
        principals
    }

    /// Whether `subject` takes in this identity, through any depth of groups.
    pub fn is(&self, subject: &Subject) -> bool {
        self.index.id(subject).is_some_and(|id| self.subjects.contains(&id))
    }

    /// The rules whose `who` takes in this identity and whose `except` does not, by name.
    pub fn rules(&self) -> &[&'a Rule] {
        &self.rules
    }

    /// What `{user}` stands for.
    pub fn own_login(&self) -> Option<&str> {
        self.own_login.as_deref()
    }
}
