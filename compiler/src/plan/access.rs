//! Who gains and who loses what.
//!
//! Every answer comes from the evaluator. This module only saves asking: people with the same rules are asked about
//! once, as are resources that no rule can tell apart, and only where something differs between the two policies.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::Timestamp;
use limen_snapshot::{Actor, Effect, Kind, Match, OWN_LOGIN, Policy, Resource, Rule, Selector};
use serde::Serialize;

use super::terms::Raised;
use super::{NO_PRINCIPAL, paired, people};

/// Each of `who` gains, or loses, each of `principals` on each of `resources`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Access {
    pub change: Direction,
    pub who: Vec<String>,
    pub resources: Vec<String>,
    #[serde(rename = "as")]
    pub principals: Vec<String>,
    /// The rules that decide these requests: the new policy's, then the old one's.
    pub rules: Vec<Cause>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Gain,
    Lose,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Cause {
    pub name: String,
    pub file: String,
    pub line: u32,
    /// It decided before the change, so `file` and `line` are in the old policy.
    pub before: bool,
}

/// Old, then new.
pub(super) type Both<T> = [T; 2];
type ClassId = usize;

pub(super) fn compare(old: &Policy, new: &Policy, at: Timestamp) -> (Vec<Access>, Raised) {
    let people = people::of(old, new);
    let classes = resource_classes(old, new);
    let mut reach = Reach { classes: &classes, all: HashMap::new(), altered: HashMap::new() };

    let mut cohorts = BTreeMap::<_, (Both<Actor<'_>>, Vec<&people::Person>)>::new();
    for person in &people.all {
        let actors = [old, new].map(|policy| policy.actor(&person.identity));
        let standing = actors.each_ref().map(|actor| {
            let uses_login = actor.rules().iter().any(|rule| rule.principals.iter().any(|all| all.contains(OWN_LOGIN)));
            let rules: Vec<&str> = actor.rules().iter().map(|rule| rule.name.as_str()).collect();
            (rules, actor.own_login().filter(|_| uses_login).map(str::to_owned))
        });
        cohorts.entry(standing).or_insert((actors, Vec::new())).1.push(person);
    }

    let mut blocks = BTreeMap::<_, Vec<&people::Person>>::new();
    let mut raised = Raised::default();
    for (actors, who) in cohorts.values() {
        let mut places = BTreeMap::<_, Vec<ClassId>>::new();
        let mut rose = false;
        for class in reach.worth_asking(actors, at) {
            let Class { sample, names, altered } = &classes[class];
            rose |= raised.note(actors, *sample, if *altered { names } else { &[] }, at);
            for (why, principals) in differences(actors, *sample, at) {
                let shown = principals.into_iter().map(|name| if name == people.unnamed { OWN_LOGIN } else { name });
                places.entry((why, shown.collect::<BTreeSet<_>>())).or_default().push(class);
            }
        }
        places.into_iter().for_each(|place| blocks.entry(place).or_default().extend(who));
        if rose {
            raised.people.extend(who.iter().map(|person| person.identity.clone()));
        }
    }

    let mut access = Vec::new();
    for ((((change, rules), principals), within), who) in blocks {
        let resources = sorted(within.into_iter().flat_map(|class| classes[class].names.iter().copied()));
        let who = sorted(who.iter().map(|person| &person.subject));
        access.push(Access { change, who, resources, principals: sorted(principals), rules });
    }
    access.sort();
    (access, raised)
}

fn sorted(names: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    names.into_iter().map(|name| name.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The principals that one person gains or loses on one resource, by direction and cause.
fn differences<'a>(
    actors: &'a Both<Actor<'_>>,
    resource: Both<Option<&Resource>>,
    at: Timestamp,
) -> BTreeMap<(Direction, Vec<Cause>), Vec<&'a str>> {
    let [old, new] = [0, 1].map(|side| match resource[side] {
        Some(tcp) if tcp.kind() == Kind::Tcp && actors[side].decide(tcp, None, at).is_allowed() => {
            [NO_PRINCIPAL].into()
        }
        Some(resource) => actors[side].principals(resource, at),
        None => BTreeSet::new(),
    });
    let mut found = BTreeMap::<_, Vec<&str>>::new();
    for &principal in old.symmetric_difference(&new) {
        let cause = |side: usize| {
            // A resource that changed kind has no request of this shape on the other side.
            let resource = resource[side].filter(|it| (it.kind() == Kind::Tcp) == (principal == NO_PRINCIPAL))?;
            let Rule { name, file, line, .. } = actors[side].decide(resource, Some(principal), at).rule()?;
            Some(Cause { name: name.clone(), file: file.clone(), line: *line, before: side == 0 })
        };
        let direction = if new.contains(principal) { Direction::Gain } else { Direction::Lose };
        found.entry((direction, [1, 0].into_iter().filter_map(cause).collect())).or_default().push(principal);
    }
    found
}

/// Resources that every rule of both policies treats alike.
struct Class<'a> {
    sample: Both<Option<&'a Resource>>,
    names: Vec<&'a str>,
    /// Added, removed, or changed in a way that some rule could see.
    altered: bool,
}

fn resource_classes<'a>(old: &'a Policy, new: &'a Policy) -> Vec<Class<'a>> {
    let (mut keys, mut names) = (HashSet::new(), HashSet::new());
    for (key, condition) in [old, new].iter().flat_map(|it| &it.rulebook().rules).flat_map(|rule| rule.on.conditions())
    {
        keys.insert(key);
        if let (Selector::NAME, Match::AnyOf(listed) | Match::NoneOf(listed)) = (key.as_str(), condition) {
            names.extend(listed);
        }
    }
    let visible = |resource: &'a Resource| {
        let labels: Vec<_> = resource.labels.iter().filter(|(key, _)| keys.contains(key)).collect();
        (resource.kind(), labels, names.get(&resource.name).copied())
    };

    let by_name = |policy: &'a Policy| policy.resources().map(|resource| (&resource.name, resource));
    let mut classes = HashMap::new();
    for (name, sample) in paired(by_name(old), by_name(new)) {
        let looks = sample.map(|resource| resource.map(visible));
        let altered = looks[0] != looks[1];
        classes.entry(looks).or_insert(Class { sample, names: Vec::new(), altered }).names.push(name);
    }
    classes.into_values().collect()
}

/// What a rule does to whoever it takes in, without its name or its audience.
type Meaning<'a> = (Effect, Option<Kind>, &'a Selector, &'a Option<BTreeSet<String>>);

/// The classes that each selector takes in, worked out when first needed.
struct Reach<'a> {
    classes: &'a [Class<'a>],
    all: HashMap<(Option<Kind>, &'a Selector), Vec<ClassId>>,
    altered: HashMap<(Option<Kind>, &'a Selector), Vec<ClassId>>,
}

impl<'a> Reach<'a> {
    /// A decision can differ only under a rule that the person has on one side alone, or on an altered resource.
    fn worth_asking(&mut self, actors: &Both<Actor<'a>>, at: Timestamp) -> BTreeSet<ClassId> {
        let [old, new] = actors.each_ref().map(|actor| {
            let in_force = actor.rules().iter().copied().filter(|rule| rule.in_force(at));
            let keyed = in_force.map(|rule| ((rule.effect, rule.kind, &rule.on, &rule.principals), rule));
            keyed.collect::<HashMap<Meaning<'a>, &'a Rule>>()
        });
        let same_login = actors[0].own_login() == actors[1].own_login();

        let mut classes = BTreeSet::new();
        for (meaning, rule) in old.iter().chain(&new) {
            let unchanged = same_login && old.contains_key(meaning) && new.contains_key(meaning);
            let cache = if unchanged { &mut self.altered } else { &mut self.all };
            let selected = cache.entry((rule.kind, &rule.on)).or_insert_with(|| {
                let eligible = self.classes.iter().enumerate().filter(|(_, class)| class.altered || !unchanged);
                let selected = eligible.filter(|(_, class)| class.sample.iter().flatten().any(|it| rule.selects(it)));
                selected.map(|(id, _)| id).collect()
            });
            classes.extend(selected.iter());
        }
        classes
    }
}
