//! Who gains and who loses what.
//!
//! Every answer comes from the evaluator. This module only saves asking: people with the same stake are asked about
//! once, as are resources that no rule can tell apart, and only where something differs between the two policies.

mod classes;
mod names;
mod stake;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use limen_snapshot::{Actor, Kind, OWN_LOGIN, Policy, Resource, Rule};
use rayon::prelude::*;
use serde::Serialize;

use self::classes::{ClassId, Classes};
pub use self::names::Names;
use self::stake::Stake;
use super::terms::Raised;
use super::{NO_PRINCIPAL, people};

/// Each of `who` gains, or loses, each of `principals` on each of `resources`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Access {
    pub change: Direction,
    pub who: Vec<String>,
    pub resources: Names,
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

pub(super) fn compare(old: &Policy, new: &Policy, people: &people::People, at: Timestamp) -> (Vec<Access>, Raised) {
    let classes = Classes::new([old, new]);
    let actors = |person: &people::Person| [old, new].map(|policy| policy.actor(&person.identity));
    let stakes: Vec<_> = people.all.par_iter().map(|person| Stake::of(&actors(person), &classes, at)).collect();
    let mut cohorts = BTreeMap::<Stake<'_>, Vec<&people::Person>>::new();
    stakes.into_iter().zip(&people.all).for_each(|(stake, person)| cohorts.entry(stake).or_default().push(person));
    let mut by_reach = BTreeMap::<_, Vec<_>>::new();
    cohorts.iter().for_each(|cohort| by_reach.entry(cohort.0.reach()).or_default().push(cohort));

    let mut blocks = BTreeMap::<_, Vec<&people::Person>>::new();
    let mut raised = Raised::default();
    let names = |ids: &[ClassId]| ids.iter().flat_map(|&id| &classes.all[id].names).copied().collect::<Vec<_>>();
    let mut lists = BTreeMap::<Vec<ClassId>, Names>::new();
    for cohorts in by_reach.into_values() {
        let (stake, who) = cohorts[0];
        let sets = stake.worth_asking(&actors(who[0]), &classes);
        let altered = |alike: &Vec<ClassId>| names(if classes.all[alike[0]].altered { alike } else { &[] });
        let altered: Vec<_> = sets.iter().map(altered).collect();
        let mut unions = BTreeMap::<Vec<usize>, Names>::new();
        let mut union = |chosen: &Vec<usize>| {
            let mut within: Vec<_> = chosen.iter().flat_map(|&set| &sets[set]).copied().collect();
            within.sort_unstable();
            lists.entry(within).or_insert_with_key(|within| Names(sorted(names(within)).into())).clone()
        };
        for (_, who) in cohorts {
            let actors = &actors(who[0]);
            let mut places = BTreeMap::<_, Vec<usize>>::new();
            let mut rose = false;
            for (set, alike) in sets.iter().enumerate() {
                let sample = classes.all[alike[0]].sample;
                rose |= raised.note(actors, sample, &altered[set], at);
                for (why, principals) in differences(actors, sample, at) {
                    let shown =
                        principals.into_iter().map(|name| if name == people.unnamed { OWN_LOGIN } else { name });
                    places.entry((why, sorted(shown))).or_default().push(set);
                }
            }
            for (what, chosen) in places {
                let resources = unions.entry(chosen).or_insert_with_key(&mut union).clone();
                blocks.entry((what, resources)).or_default().extend(who);
            }
            if rose {
                raised.people.extend(who.iter().map(|person| person.identity.clone()));
            }
        }
    }

    let mut access = Vec::new();
    for ((((change, rules), principals), resources), who) in blocks {
        let who = sorted(who.iter().map(|person| &person.subject));
        access.push(Access { change, who, resources, principals, rules });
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
