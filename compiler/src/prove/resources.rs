//! Every resource that exists, in classes that no rule tells apart, and every one that could be added.

use std::borrow::Cow;
use std::collections::BTreeSet;

use fixedbitset::FixedBitSet;
use limen_snapshot::{Address, HostTrust, Kind, Label, Match, Policy, PostgresAuth, Resource, Rule, Selector, Target};

use super::formula::{Formula, Values, Var, fresh, set};
use super::search::Region;
use crate::HashMap;

const ADDABLE_KINDS: [Kind; 4] = [Kind::Ssh, Kind::Postgres, Kind::Kubernetes, Kind::Tcp];

pub(super) struct Resources<'a> {
    /// One of each class: as it is, and as it was.
    classes: Vec<[&'a Resource; 2]>,
    facts: Values<Fact<'a>>,
    /// For each side and fact, the classes of which it is true.
    holders: [Vec<Holders>; 2],
    /// In order of key.
    vocabulary: Vec<Choices<'a>>,
    new_name: String,
}

/// Something that a rule asks about a resource.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fact<'a> {
    Kind(Kind),
    Has(&'a str),
    Is(&'a str, &'a str),
}

/// Whichever is smaller, since most facts hold of one class or of very many.
enum Holders {
    Few(Vec<usize>),
    Many(FixedBitSet),
}

/// What one label could be on a new resource. `None` is to leave it out.
struct Choices<'a> {
    key: &'a str,
    values: Values<Option<Cow<'a, str>>>,
}

impl<'a> Resources<'a> {
    /// `rules` are those of both policies.
    pub(super) fn new(policy: &'a Policy, before: Option<&'a Policy>, rules: &[&'a Rule]) -> Self {
        let mut facts = Values::new(ADDABLE_KINDS.into_iter().chain([Kind::Limen]).map(Fact::Kind));
        let mut mentioned = HashMap::<&str, BTreeSet<&str>>::default();
        for (key, condition) in rules.iter().flat_map(|rule| rule.on.conditions()) {
            facts_of(key, condition).for_each(|fact| _ = facts.add(fact));
            mentioned.entry(key).or_default().extend(condition.listed());
        }

        let (mut classes, mut signatures) = (Vec::new(), Values::new([]));
        let mut earlier = before.into_iter().flat_map(Policy::resources).peekable();
        let sides = if before.is_some() { 2 } else { 1 };
        let mut signature = Vec::new();
        for resource in policy.resources() {
            while earlier.next_if(|was| was.name < resource.name).is_some() {}
            // One that is new, or new in all but name, is put to the old rules as it is.
            let was = earlier.next_if(|was| was.name == resource.name && was.kind() == resource.kind());
            let views = [resource, was.unwrap_or(resource)];
            signature.clear();
            for (side, view) in views.iter().enumerate().take(sides) {
                let labels = view.labels.iter();
                let asked = labels.chain([(Selector::NAME, &*view.name)]).filter(|it| mentioned.contains_key(it.0));
                let all = asked.flat_map(|(key, value)| [Fact::Has(key), Fact::Is(key, value)]);
                let known = all.chain([Fact::Kind(view.kind())]).filter_map(|fact| facts.numbers.get(&fact));
                signature.extend(known.map(|&fact| (side, fact)));
            }
            if !signatures.numbers.contains_key(&signature) {
                signatures.add(signature.clone());
                classes.push(views);
            }
        }

        let mut holders = [(); 2].map(|()| vec![Vec::new(); facts.list.len()]);
        for (class, signature) in signatures.list.iter().enumerate() {
            signature.iter().for_each(|&(side, fact)| holders[side][fact].push(class));
        }
        let pack = |few: Vec<usize>| match few.len() > classes.len() / 64 {
            true => Holders::Many(set(classes.len(), few)),
            false => Holders::Few(few),
        };
        let holders = holders.map(|side| side.into_iter().map(pack).collect());

        let labels = policy.rulebook().labels.iter();
        let vocabulary = labels.map(|(key, label)| Choices::new(key, label, mentioned.remove(&**key))).collect();
        let is_taken = |name: &str| before.into_iter().chain([policy]).any(|it| it.resource(name).is_some());
        Self { classes, facts, holders, vocabulary, new_name: fresh("new-resource", is_taken) }
    }

    pub(super) fn len(&self) -> usize {
        self.classes.len()
    }

    /// The resources that a rule selects. `side` is 0 for a rule of the policy, and 1 for one from before.
    pub(super) fn selected_by(&self, rule: &'a Rule, side: usize) -> Formula {
        let admits = |kind: Kind| match kind {
            _ if rule.kind.is_some_and(|only| only != kind) => false,
            Kind::Tcp => rule.principals.is_none(),
            Kind::Limen => rule.on.is_everything(),
            Kind::Ssh | Kind::Postgres | Kind::Kubernetes => true,
        };
        let kinds = ADDABLE_KINDS.into_iter().chain([Kind::Limen]).filter(|&kind| admits(kind));
        let mut existing = self.holding_any(kinds.map(Fact::Kind), side);
        let kinds = set(ADDABLE_KINDS.len(), (0..ADDABLE_KINDS.len()).filter(|&nth| admits(ADDABLE_KINDS[nth])));
        let mut added = vec![Formula::flag(Var::Added), Formula::among(Var::Kind, kinds)];

        for (key, condition) in rule.on.conditions() {
            let holders = self.holding_any(facts_of(key, condition), side);
            match condition {
                Match::Present | Match::AnyOf(_) => existing.intersect_with(&holders),
                Match::NoneOf(_) => existing.difference_with(&holders),
            }
            added.push(self.when_added(key, condition));
        }
        let existing = Formula::all([!Formula::flag(Var::Added), Formula::among(Var::Resource, existing)]);
        Formula::any([existing, Formula::all(added)])
    }

    fn holding_any(&self, facts: impl Iterator<Item = Fact<'a>>, side: usize) -> FixedBitSet {
        let mut classes = set(self.len(), []);
        for &fact in facts.filter_map(|fact| self.facts.numbers.get(&fact)) {
            match &self.holders[side][fact] {
                Holders::Few(few) => classes.extend(few.iter().copied()),
                Holders::Many(many) => classes.union_with(many),
            }
        }
        classes
    }

    fn when_added(&self, key: &str, condition: &'a Match) -> Formula {
        let Ok(nth) = self.vocabulary.binary_search_by_key(&key, |label| label.key) else {
            // The name, or a label that only the old policy declares.
            return Formula::constant(condition.holds((key == Selector::NAME).then_some(&self.new_name)));
        };
        let (var, choices) = (Var::Label(nth), &self.vocabulary[nth].values);
        let is_listed = || choices.among(var, condition.listed().map(|value| Some(value.into())));
        match condition {
            Match::Present => !choices.among(var, [None]),
            Match::AnyOf(_) => is_listed(),
            Match::NoneOf(_) => !is_listed(),
        }
    }

    /// That a new resource's label is as plain as the vocabulary lets it be.
    pub(super) fn plain_label(&self, nth: usize) -> Formula {
        Formula::among(Var::Label(nth), set(self.vocabulary[nth].values.list.len(), [0]))
    }

    /// The resource at the region's plainest point: as it is, and as it was.
    pub(super) fn resource(&self, region: &Region) -> [Cow<'a, Resource>; 2] {
        if region.value(Var::Added) == 0 {
            return self.classes[region.value(Var::Resource)].map(Cow::Borrowed);
        }
        let labels = self.vocabulary.iter().enumerate().filter_map(|(nth, Choices { key, values })| {
            Some((key, values.list[region.value(Var::Label(nth))].as_ref()?))
        });
        let address = Address { host: String::new(), port: 0 };
        let target = match ADDABLE_KINDS[region.value(Var::Kind)] {
            Kind::Ssh => Target::Ssh { address, host_trust: HostTrust::FirstUse },
            Kind::Postgres => {
                let auth = PostgresAuth::Certificate;
                Target::Postgres { address, databases: None, ca: None, server_name: None, auth }
            }
            Kind::Kubernetes => Target::Kubernetes,
            Kind::Tcp => Target::Tcp { address },
            Kind::Limen => Target::Limen,
        };
        let labels = labels.collect();
        let added = Resource { name: self.new_name.clone(), labels, via: Selector::default(), target };
        [added.clone(), added].map(Cow::Owned)
    }
}

impl<'a> Choices<'a> {
    /// The values that rules mention, and one for all the others if the vocabulary has any.
    fn new(key: &'a str, label: &'a Label, mentioned: Option<BTreeSet<&'a str>>) -> Self {
        let mut mentioned = mentioned.unwrap_or_default();
        let other = match &label.values {
            None => Some(Cow::Owned(fresh("other", |value| mentioned.contains(value)))),
            Some(permitted) => {
                mentioned.retain(|&value| permitted.contains(value));
                permitted.iter().find(|value| !mentioned.contains(value.as_str())).map(Cow::from)
            }
        };
        let present = other.into_iter().chain(mentioned.into_iter().map(Cow::from)).map(Some);
        Self { key, values: Values::new((!label.required).then_some(None).into_iter().chain(present)) }
    }
}

/// The facts of which a condition wants one to be true; or, for `not`, none.
fn facts_of<'a>(key: &'a str, condition: &'a Match) -> impl Iterator<Item = Fact<'a>> {
    let present = (*condition == Match::Present).then_some(Fact::Has(key));
    condition.listed().map(move |value| Fact::Is(key, value)).chain(present)
}
