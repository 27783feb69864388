//! Which tables were added, removed or edited, and which of those deserve a second look.

use std::collections::{BTreeMap, HashSet};

use limen_snapshot::{Effect, Features, Kind, Policy, Resource, Rule, Subject};
use serde::Serialize;

use super::fields::{self, Field, Table};
use super::terms::Raised;
use super::{Side, paired};

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Object {
    pub change: Edit,
    /// As in `allow.deploy`, or `signing` or `sessions`.
    pub name: String,
    /// It bears on who controls the cluster, where a name leads, or what a session may do.
    pub sensitive: bool,
    pub fields: Vec<Field>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Edit {
    Add,
    Remove,
    Edit,
}

/// Sensitive changes come first.
pub(super) fn compare(old: Side<'_>, new: Side<'_>, raised: &Raised) -> Vec<Object> {
    let (before, after) = (old.policy.rulebook(), new.policy.rulebook());
    let mut objects = Objects(Vec::new());
    for (name, fields) in [
        ("signing", fields::compare([Some(&old), Some(&new)])),
        ("sessions", fields::compare([Some(&before.sessions), Some(&after.sessions)])),
    ] {
        if !fields.is_empty() {
            objects.0.push(Object { change: Edit::Edit, name: name.to_owned(), sensitive: true, fields });
        }
    }

    let powerful: HashSet<&str> = [old.policy, new.policy].into_iter().flat_map(powerful_groups).collect();
    objects.section("grant.", paired(&before.grants, &after.grants), |_, _| true);
    objects
        .section("", paired(placeless(before.guardrails.values()), placeless(after.guardrails.values())), |_, _| true);
    objects.section("label.", paired(&before.labels, &after.labels), |_, _| false);
    objects.section("group.", paired(&before.groups, &after.groups), |name, _| powerful.contains(name));
    objects.section("", paired(placeless(&before.rules), placeless(&after.rules)), |_, pair| {
        let [old, new] = pair.each_ref().map(|rule| rule.as_ref().and_then(session_terms));
        old != new || pair.iter().flatten().any(governs_limen)
    });
    objects.section("certificate.", paired(&before.certificates, &after.certificates), |_, _| true);
    objects.section("resource.", changed_resources(old.policy, new.policy), |_, pair| match pair {
        [Some(old), Some(new)] => (&old.target, &old.via) != (&new.target, &new.via),
        [old, _] => old.is_none(),
    });
    objects.section("test.", paired(&before.tests, &after.tests), |_, _| false);

    for object in objects.0.iter_mut().filter(|object| !object.sensitive) {
        object.sensitive = raised.through(&object.name, [old.policy, new.policy]);
    }
    objects.0.sort_by_key(|object| !object.sensitive);
    objects.0
}

struct Objects(Vec<Object>);

impl Objects {
    fn section<T: PartialEq + Table>(
        &mut self,
        prefix: &str,
        pairs: BTreeMap<&str, [Option<T>; 2]>,
        sensitive: impl Fn(&str, &[Option<T>; 2]) -> bool,
    ) {
        for (name, pair) in pairs {
            let change = match &pair {
                [old, new] if old == new => continue,
                [None, _] => Edit::Add,
                [_, None] => Edit::Remove,
                _ => Edit::Edit,
            };
            let (sensitive, fields) = (sensitive(name, &pair), fields::compare(pair.each_ref().map(Option::as_ref)));
            self.0.push(Object { change, name: format!("{prefix}{name}"), sensitive, fields });
        }
    }
}

/// Most of a large inventory is unchanged, and is left out before it is paired.
fn changed_resources<'a>(old: &'a Policy, new: &'a Policy) -> BTreeMap<&'a str, [Option<&'a Resource>; 2]> {
    let [old, new] = [(old, new), (new, old)].map(|(this, other)| {
        let mut others = other.resources().peekable();
        let changed = this.resources().filter(move |&resource| {
            while others.next_if(|it| it.name < resource.name).is_some() {}
            !others.peek().is_some_and(|&it| std::ptr::eq(it, resource) || it == resource)
        });
        changed.map(|resource| (&resource.name, resource))
    });
    paired(old, new)
}

/// Without their positions: moving a rule does not edit it.
fn placeless<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> impl Iterator<Item = (&'a String, Rule)> {
    rules.into_iter().map(|rule| (&rule.name, Rule { file: String::new(), line: 0, ..rule.clone() }))
}

/// The rule's features and duration, unless they are the defaults.
fn session_terms(rule: &Rule) -> Option<Effect> {
    let plain = Effect::Allow { features: Features::default(), max_duration: None };
    Some(rule.effect).filter(|&effect| effect != Effect::Deny && effect != plain)
}

fn governs_limen(rule: &Rule) -> bool {
    rule.kind.is_none_or(|kind| kind == Kind::Limen) && rule.on.is_everything()
}

/// The groups through which someone could get a Limen role, mint tokens, or leave a guardrail's reach.
fn powerful_groups(policy: &Policy) -> HashSet<&str> {
    let book = policy.rulebook();
    let rules = book.rules.iter().filter(|rule| governs_limen(rule)).chain(book.guardrails.values());
    let named = rules.flat_map(|rule| rule.who.iter().chain(&rule.except));
    let mut pending: Vec<&Subject> = named.chain(policy.grants().flat_map(|grant| grant.join.minters())).collect();
    let mut groups = HashSet::new();
    while let Some(subject) = pending.pop() {
        if let Subject::Group(name) = subject
            && groups.insert(name.as_str())
        {
            pending.extend(book.groups.get(name).into_iter().flatten());
        }
    }
    groups
}
