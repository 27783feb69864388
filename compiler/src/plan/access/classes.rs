//! The resources of two policies, in classes that no rule of either can tell apart, and the classes each rule selects.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use foldhash::fast::RandomState;
use limen_snapshot::{Kind, Match, Policy, Resource, Rule, Selector};
use rayon::prelude::*;

use super::Both;

pub(super) type ClassId = usize;
/// Stands for a rule's `kind` and `on`.
pub(super) type ScopeId = usize;

pub(super) struct Class<'a> {
    pub(super) sample: Both<Option<&'a Resource>>,
    pub(super) names: Vec<&'a str>,
    /// Added, removed, or changed in a way that some rule could see.
    pub(super) altered: bool,
}

pub(super) struct Classes<'a> {
    pub(super) all: Vec<Class<'a>>,
    altered: Vec<ClassId>,
    by_label: HashMap<(&'a str, &'a str), Vec<ClassId>, RandomState>,
    scope_ids: Both<HashMap<&'a str, ScopeId, RandomState>>,
    scopes: Vec<Scope<'a>>,
}

/// The classes that a rule selects on either side, worked out when first needed.
struct Scope<'a> {
    rule: &'a Rule,
    all: OnceLock<Vec<ClassId>>,
    altered: OnceLock<Vec<ClassId>>,
}

impl<'a> Classes<'a> {
    pub(super) fn new(policies: Both<&'a Policy>) -> Self {
        let all = classify(policies);
        let mut by_label = HashMap::<_, Vec<_>, _>::default();
        for (id, class) in all.iter().enumerate() {
            for resource in class.sample.iter().flatten().take(if class.altered { 2 } else { 1 }) {
                let labels = resource.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
                labels
                    .chain([(Selector::NAME, &*resource.name)])
                    .for_each(|it| by_label.entry(it).or_default().push(id));
            }
        }

        let (mut scopes, mut known) = (Vec::new(), HashMap::new());
        let mut intern = |rule: &'a Rule| {
            *known.entry((rule.kind, &rule.on)).or_insert_with(|| {
                scopes.push(Scope { rule, all: OnceLock::new(), altered: OnceLock::new() });
                scopes.len() - 1
            })
        };
        let scope_ids = policies.map(|it| it.rulebook().rules.iter().map(|rule| (&*rule.name, intern(rule))).collect());
        Self { altered: (0..all.len()).filter(|&id| all[id].altered).collect(), all, by_label, scope_ids, scopes }
    }

    pub(super) fn scope(&self, side: usize, rule: &Rule) -> ScopeId {
        self.scope_ids[side][&*rule.name]
    }

    pub(super) fn within(&self, scope: ScopeId) -> &[ClassId] {
        let Scope { rule, all, .. } = &self.scopes[scope];
        all.get_or_init(|| self.select(rule, 0..self.all.len()))
    }

    pub(super) fn altered_within(&self, scope: ScopeId) -> &[ClassId] {
        let Scope { rule, altered, .. } = &self.scopes[scope];
        altered.get_or_init(|| {
            let selected = self.select(rule, self.altered.iter().copied());
            selected.into_iter().filter(|&id| self.all[id].altered).collect()
        })
    }

    /// Classes that the rule selects, with none of `wanted` missed. It looks wherever there are fewest to try.
    fn select(&self, rule: &Rule, wanted: impl ExactSizeIterator<Item = ClassId>) -> Vec<ClassId> {
        let labelled = rule.on.conditions().iter().filter_map(|(key, condition)| {
            let Match::AnyOf(values) = condition else { return None };
            let lists: Vec<_> = values.iter().filter_map(|value| self.by_label.get(&(&**key, &**value))).collect();
            Some((lists.iter().map(|list| list.len()).sum::<usize>(), lists))
        });
        let mut candidates: Vec<_> = match labelled.min_by_key(|&(count, _)| count) {
            Some((count, lists)) if count < wanted.len() => lists.into_iter().flatten().copied().collect(),
            _ => wanted.collect(),
        };
        candidates.retain(|&id| self.all[id].sample.iter().flatten().any(|resource| rule.selects(resource)));
        candidates
    }
}

/// All that rules can see of a resource: its kind, the labels they ask about, and its name if one lists it.
type Look<'a> = (Kind, Vec<(&'a String, &'a String)>, Option<&'a String>);

fn classify<'a>(policies: Both<&'a Policy>) -> Vec<Class<'a>> {
    let (mut keys, mut names) = (HashSet::<_, RandomState>::default(), HashSet::<_, RandomState>::default());
    for (key, condition) in policies.iter().flat_map(|it| &it.rulebook().rules).flat_map(|rule| rule.on.conditions()) {
        keys.insert(key);
        if let (Selector::NAME, Match::AnyOf(listed) | Match::NoneOf(listed)) = (key.as_str(), condition) {
            names.extend(listed);
        }
    }
    let look = |resource: &'a Resource| -> Look<'a> {
        let labels = resource.labels.iter().filter(|(key, _)| keys.contains(key)).collect();
        (resource.kind(), labels, names.get(&resource.name).copied())
    };

    let [old, new] = policies;
    let (mut earlier, mut pairs) = (old.resources().peekable(), Vec::new());
    for resource in new.resources() {
        while let Some(gone) = earlier.next_if(|&it| it.name < resource.name) {
            pairs.push((&gone.name, [Some(gone), None]));
        }
        let was = earlier.next_if(|&it| it.name == resource.name);
        pairs.push((&resource.name, [was, Some(resource)]));
    }
    pairs.extend(earlier.map(|gone| (&gone.name, [Some(gone), None])));
    let seen = pairs.into_par_iter().map(|(name, sample)| {
        let [before, after] = sample.map(|resource| resource.map(look));
        let change = (before != after).then_some(after);
        (name, sample, (before, change))
    });

    let (mut classes, mut ids) = (Vec::new(), HashMap::<_, _, RandomState>::default());
    for (name, sample, looks) in seen.collect::<Vec<_>>() {
        let altered = looks.1.is_some();
        let id = *ids.entry(looks).or_insert_with(|| {
            classes.push(Class { sample, names: Vec::new(), altered });
            classes.len() - 1
        });
        classes[id].names.push(name);
    }
    classes
}
