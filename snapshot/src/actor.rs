//! Deciding, in two steps: an identity resolves to the few rules that name it, and only those meet a request.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;

use crate::{Effect, Features, GrantKind, Identity, Kind, OWN_LOGIN, Resource, Rule, Rulebook, Subject};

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
    subjects: BTreeSet<SubjectId>,
    rules: Vec<&'a Rule>,
    own_login: Option<String>,
}

impl<'a> Actor<'a> {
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
        self.index.ids.get(subject).is_some_and(|id| self.subjects.contains(id))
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

type SubjectId = usize;
type RuleId = usize;

/// A rulebook turned around: from each subject to the groups and rules that mention it.
///
/// Groups are not flattened, so its size is that of the rulebook and not members times rules.
#[derive(Debug)]
pub(crate) struct Index {
    pub(crate) rulebook: Rulebook,
    ids: HashMap<Subject, SubjectId>,
    mentions: Vec<Mentions>,
}

#[derive(Debug, Default)]
struct Mentions {
    groups: Vec<SubjectId>,
    who: Vec<RuleId>,
    except: Vec<RuleId>,
}

impl Index {
    pub(crate) fn new(mut rulebook: Rulebook) -> Self {
        rulebook.rules.sort_by(|a, b| a.name.cmp(&b.name));
        let mut index = Self { rulebook: Rulebook::default(), ids: HashMap::new(), mentions: Vec::new() };
        for (name, members) in &rulebook.groups {
            let group = index.intern(&Subject::Group(name.clone()));
            members.iter().for_each(|member| index.mentions_of(member).groups.push(group));
        }
        for (id, rule) in rulebook.rules.iter().enumerate() {
            rule.who.iter().for_each(|subject| index.mentions_of(subject).who.push(id));
            rule.except.iter().for_each(|subject| index.mentions_of(subject).except.push(id));
        }
        for minter in rulebook.grants.values().flat_map(|grant| grant.join.minters()) {
            index.intern(minter);
        }
        Self { rulebook, ..index }
    }

    fn intern(&mut self, subject: &Subject) -> SubjectId {
        *self.ids.entry(subject.clone()).or_insert_with(|| {
            self.mentions.push(Mentions::default());
            self.mentions.len() - 1
        })
    }

    fn mentions_of(&mut self, subject: &Subject) -> &mut Mentions {
        let id = self.intern(subject);
        &mut self.mentions[id]
    }

    pub(crate) fn actor(&self, identity: &Identity) -> Actor<'_> {
        let mut pending: Vec<SubjectId> = match identity {
            // A bot whose grant is gone is nobody, not even part of `*`.
            Identity::Bot { grant } if !self.declares_bot(grant) => Vec::new(),
            _ => identity.subjects().iter().filter_map(|subject| self.ids.get(subject).copied()).collect(),
        };
        let mut subjects = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if subjects.insert(id) {
                pending.extend(&self.mentions[id].groups);
            }
        }

        let mentions = || subjects.iter().map(|&id| &self.mentions[id]);
        let who: BTreeSet<RuleId> = mentions().flat_map(|subject| &subject.who).copied().collect();
        let except: BTreeSet<RuleId> = mentions().flat_map(|subject| &subject.except).copied().collect();
        let rules = who.difference(&except).map(|&id| &self.rulebook.rules[id]).collect();
        Actor { index: self, subjects, rules, own_login: self.rulebook.sessions.own_login(identity) }
    }

    fn declares_bot(&self, grant: &str) -> bool {
        self.rulebook.grants.get(grant).is_some_and(|grant| grant.kind == GrantKind::Bot)
    }
}
