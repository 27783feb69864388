//! Which tables were added, removed or edited, and which of those deserve a second look.

use std::collections::{BTreeMap, HashSet};

use limen_snapshot::{Effect, Features, Kind, Policy, Rule, Subject};
use serde::Serialize;

use super::fields::{self, Field, Table};
use super::inventory::{Inventory, position};
use super::raised::Raised;
use super::{Both, Side, paired};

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
pub(super) fn compare(old: Side<'_>, new: Side<'_>, inventory: &Inventory, raised: &Raised<'_>) -> Vec<Object> {
    let policies = [old.policy, new.policy];
    let books = policies.map(Policy::rulebook);
    let mut objects = Objects(Vec::new());
    for (name, fields) in [
        ("signing", fields::compare([Some(&old), Some(&new)])),
        ("sessions", fields::compare(books.map(|book| Some(&book.sessions)))),
    ] {
        if !fields.is_empty() {
            objects.0.push(Object { change: Edit::Edit, name: name.to_owned(), sensitive: true, fields });
        }
    }

    objects.section("grant.", named(books.map(|book| &book.grants)), |_, _| true);
    objects.section("", paired(books.map(|book| book.guardrails.values().map(placeless))), |_, _| true);
    objects.section("label.", named(books.map(|book| &book.labels)), |_, _| false);
    let powerful: HashSet<&str> = policies.into_iter().flat_map(powerful_groups).collect();
    objects.section("group.", named(books.map(|book| &book.groups)), |name, _| {
        powerful.contains(name) || raised.through_group(name, policies)
    });
    objects.section("", paired(books.map(|book| book.rules.iter().map(placeless))), |name, pair| {
        let [old, new] = pair.each_ref().map(|rule| rule.as_ref().and_then(session_terms));
        old != new || pair.iter().flatten().any(governs_limen) || raised.rules.contains(name)
    });
    objects.section("certificate.", named(books.map(|book| &book.certificates)), |_, _| true);
    let edited = inventory.edited.iter().map(|position| (inventory.name(position), inventory.resource(position)));
    objects.section("resource.", edited, |name, pair| match pair {
        [Some(old), Some(new)] => {
            (&old.target, &old.via) != (&new.target, &new.via)
                || position(&inventory.names, name).is_some_and(|it| raised.resources.contains(it))
        }
        [old, _] => old.is_none(),
    });
    objects.section("test.", named(books.map(|book| &book.tests)), |_, _| false);

    objects.0.sort_by_key(|object| !object.sensitive);
    objects.0
}

struct Objects(Vec<Object>);

impl Objects {
    fn section<'a, T: PartialEq + Table>(
        &mut self,
        prefix: &str,
        pairs: impl Iterator<Item = (&'a str, Both<Option<T>>)>,
        sensitive: impl Fn(&str, &Both<Option<T>>) -> bool,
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

fn named<T>(sections: Both<&BTreeMap<String, T>>) -> impl Iterator<Item = (&str, Both<Option<&T>>)> {
    paired(sections.map(|section| section.iter().map(|(name, table)| (name.as_str(), table))))
}

/// Without its position: moving a rule does not edit it.
fn placeless(rule: &Rule) -> (&str, Rule) {
    (&rule.name, Rule { file: String::new(), line: 0, ..rule.clone() })
}

/// The rule's features and duration, unless they are the defaults.
fn session_terms(rule: &Rule) -> Option<Effect> {
    let plain = Effect::Allow { features: Features::default(), max_duration: None, record: None };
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
