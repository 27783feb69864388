//! A policy's resources by kind, name and label, so that a search or a page of them reads none but those it shows.

use std::collections::{BTreeMap, HashMap};

use fixedbitset::FixedBitSet;
use foldhash::fast::RandomState;
use jiff::Timestamp;
use limen_snapshot::{Actor, Effect, Kind, Match, OWN_LOGIN, Policy, Resource, Rule, Selector};

type Positions<K> = HashMap<K, Vec<usize>, RandomState>;

/// It leaves out the built-in `limen` unless that kind is asked for.
pub struct Catalog {
    /// In the order of [`Policy::resources`], which every position refers to.
    names: Vec<String>,
    kinds: HashMap<Kind, FixedBitSet>,
    labels: HashMap<String, Positions<String>, RandomState>,
}

/// Some of the resources of the policy that a catalog was made from.
#[derive(Clone)]
pub struct Selection(FixedBitSet);

impl Catalog {
    pub fn new(policy: &Policy) -> Self {
        let mut catalog = Self { names: Vec::new(), kinds: HashMap::new(), labels: HashMap::default() };
        let size = policy.resources().len();
        for (position, resource) in policy.resources().enumerate() {
            catalog.names.push(resource.name.clone());
            catalog.kinds.entry(resource.kind()).or_insert_with(|| FixedBitSet::with_capacity(size)).insert(position);
            for (key, value) in &resource.labels {
                let values = catalog.labels.entry(key.clone()).or_default();
                values.entry(value.clone()).or_default().push(position);
            }
        }
        catalog
    }

    /// The resources of `kind`, or of any kind, that `on` selects.
    pub fn select(&self, kind: Option<Kind>, on: &Selector) -> Selection {
        let mut found = self.set([]);
        let kinds = self.kinds.iter().filter(|&(&it, _)| kind.map_or(it != Kind::Limen, |kind| it == kind));
        kinds.for_each(|(_, resources)| found.union_with(resources));
        for (key, condition) in on.conditions() {
            match condition {
                Match::Present if key == Selector::NAME => {}
                Match::Present => found.intersect_with(&self.with_any(key, self.values(key))),
                Match::AnyOf(values) => found.intersect_with(&self.with_any(key, values)),
                Match::NoneOf(values) => found.difference_with(&self.with_any(key, values)),
            }
        }
        Selection(found)
    }

    /// The resources that have `text` in their name, or in the value of a label.
    pub fn mentioning(&self, text: &str) -> Selection {
        let named = self.names.iter().enumerate().filter(|(_, name)| name.contains(text)).map(|(position, _)| position);
        let values = self.labels.values().flatten().filter(|(value, _)| value.contains(text));
        Selection(self.set(named.chain(values.flat_map(|(_, positions)| positions).copied())))
    }

    /// Where to look for what `actor` can reach. Whoever shows one of them still asks the evaluator about it.
    pub fn within_reach(&self, actor: &Actor<'_>, at: Timestamp) -> Selection {
        let rules = actor.rules().iter().filter(|rule| rule.in_force(at) && rule.kind != Some(Kind::Limen));
        let (denies, allows): (Vec<&Rule>, Vec<&Rule>) = rules.partition(|rule| rule.effect == Effect::Deny);
        let mut by_principal = BTreeMap::new();
        for allow in allows {
            let selected = self.select(allow.kind, &allow.on).0;
            for principal in offered(allow, actor) {
                by_principal.entry(principal).or_insert_with(|| self.set([])).union_with(&selected);
            }
        }
        for deny in denies {
            let selected = self.select(deny.kind, &deny.on).0;
            let named = by_principal.iter_mut().filter(|(principal, _)| deny.names(**principal, actor.own_login()));
            named.for_each(|(_, resources)| resources.difference_with(&selected));
        }
        let mut found = self.set([]);
        by_principal.values().for_each(|resources| found.union_with(resources));
        Selection(found)
    }

    fn values(&self, key: &str) -> impl Iterator<Item = &String> {
        self.labels.get(key).into_iter().flat_map(HashMap::keys)
    }

    fn with_any<'a>(&self, key: &str, values: impl IntoIterator<Item = &'a String>) -> FixedBitSet {
        if key == Selector::NAME {
            return self.set(values.into_iter().filter_map(|name| self.names.binary_search(name).ok()));
        }
        self.set(values.into_iter().filter_map(|value| self.labels.get(key)?.get(value)).flatten().copied())
    }

    fn set(&self, positions: impl IntoIterator<Item = usize>) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.names.len());
        set.extend(positions);
        set
    }
}

impl Selection {
    pub fn count(&self) -> usize {
        self.0.count_ones(..)
    }

    /// Keeps those that are also in `other`.
    pub fn narrow(&mut self, other: &Self) {
        self.0.intersect_with(&other.0);
    }

    /// In order of name.
    pub fn resources<'a>(&self, policy: &'a Policy) -> impl Iterator<Item = &'a Resource> {
        policy.resources().enumerate().filter(|(position, _)| self.0.contains(*position)).map(|(_, resource)| resource)
    }
}

/// The principals that an allow offers to `actor`. One of kind `tcp` offers just `None`.
pub(super) fn offered<'a>(allow: &'a Rule, actor: &'a Actor<'_>) -> impl Iterator<Item = Option<&'a str>> {
    let named = allow.principals.iter().flatten();
    let named = named.filter_map(|name| if name == OWN_LOGIN { actor.own_login() } else { Some(name) });
    named.map(Some).chain(allow.principals.is_none().then_some(None))
}
