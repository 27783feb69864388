//! Who gains and who loses what.
//!
//! Every answer comes from the evaluator. This module only saves asking: people with the same stake are asked about
//! once, as are resources that their rules cannot tell apart, and only where something differs between the two policies.

mod difference;
mod names;
mod scopes;
mod stake;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use limen_snapshot::{Actor, OWN_LOGIN, Rule};
use rayon::prelude::*;
use roaring::MultiOps;
use serde::Serialize;

use self::difference::{Difference, Turn};
pub use self::names::Names;
use self::scopes::Scopes;
use self::stake::Stake;
use super::inventory::Inventory;
use super::people::{People, Person};
use super::raised::Raised;
use super::{Both, NO_PRINCIPAL};
use crate::explain::Positions;

/// Each of `who` gains, or loses, each of `principals` on each of `resources`.
#[derive(Debug, PartialEq, Eq, Serialize)]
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

type Stakeholder<'a> = (Stake<'a>, &'a Person);

/// For some resources: who comes by which principals, or loses them, and by which rules.
type Outcomes<'a> = BTreeMap<(Turn<'a>, BTreeSet<String>), Vec<&'a Person>>;

struct Comparison<'a> {
    scopes: Scopes<'a>,
    people: &'a People,
    at: Timestamp,
}

pub(super) fn compare<'a>(inventory: &'a Inventory, people: &'a People, at: Timestamp) -> (Vec<Access>, Raised<'a>) {
    let comparison = Comparison { scopes: Scopes::new(inventory), people, at };
    let stake = |person| Stake::of(&comparison.actors(person), &comparison.scopes, at);
    let mut everyone: Vec<_> = people.all.par_iter().map(|person| (stake(person), person)).collect();
    everyone.par_sort_by(|a, b| a.0.cmp(&b.0));
    let answers = everyone.par_chunk_by(|a, b| a.0.reach == b.0.reach).map(|alike| comparison.ask(alike));
    let (found, raised): (Vec<_>, Vec<_>) = answers.unzip();

    let mut blocks = BTreeMap::new();
    for (resources, outcomes) in Names::rank(&inventory.names, found.into_iter().flatten().collect()) {
        for (what, who) in outcomes {
            let (_, all) = blocks.entry((resources.rank, what)).or_insert_with(|| (resources.clone(), Vec::new()));
            all.extend(who.iter().map(|person| person.subject.to_string()));
        }
    }
    let block = |((_, ((change, rules), principals)), (resources, mut who)): ((_, (Turn<'_>, _)), (_, Vec<_>))| {
        let cause = |side: usize| Some(Cause::new(inventory.policies[side].rule(rules[side]?)?, side == 0));
        let rules = [1, 0].into_iter().filter_map(cause).collect();
        who.sort_unstable();
        Access { change, who, resources, principals: Vec::from_iter(principals), rules }
    };
    let mut access: Vec<_> = blocks.into_iter().map(block).collect();
    access.sort_by(|a, b| a.order().cmp(&b.order()));
    (access, raised.into_iter().fold(Raised::default(), Raised::merge))
}

impl<'a> Comparison<'a> {
    fn actors(&self, person: &Person) -> Both<Actor<'a>> {
        self.scopes.inventory.policies.each_ref().map(|policy| policy.actor(&person.identity))
    }

    /// What changes for people who have one reach, and come in order of stake.
    fn ask(&self, alike: &[Stakeholder<'a>]) -> (Vec<(Positions, Outcomes<'a>)>, Raised<'a>) {
        let inventory = self.scopes.inventory;
        let sets = alike[0].0.reach.worth_asking(&self.scopes);
        let samples: Vec<_> = sets.iter().filter_map(Positions::min).map(|first| inventory.resource(first)).collect();

        let (mut by_sets, mut raised) = (BTreeMap::<Vec<usize>, Outcomes<'a>>::new(), Raised::default());
        for cohort in alike.chunk_by(|a, b| a.0 == b.0) {
            let (actors, who) = (self.actors(cohort[0].1), cohort.iter().map(|&(_, person)| person));
            let (mut places, mut any_rose) = (BTreeMap::<_, Vec<usize>>::new(), false);
            for (nth, &sample) in samples.iter().enumerate() {
                let Difference { turns, rose } = Difference::between(&actors, sample, self.at);
                turns.into_iter().for_each(|turn| places.entry(turn).or_default().push(nth));
                if let (true, [_, Some(resource)]) = (rose, sample) {
                    let bearing = actors[1].rules().iter().filter(|rule| rule.selects(resource));
                    raised.rules.extend(bearing.map(|rule| rule.name.as_str()));
                    raised.resources |= &sets[nth] & &inventory.altered;
                    any_rose = true;
                }
            }
            for ((turn, principals), chosen) in places {
                let principals = principals.into_iter().map(|name| self.shown(name).to_owned()).collect();
                by_sets.entry(chosen).or_default().entry((turn, principals)).or_default().extend(who.clone());
            }
            raised.people.extend(who.filter(|_| any_rose).map(|person| &person.identity));
        }
        let union = |chosen: Vec<usize>| chosen.into_iter().map(|nth| &sets[nth]).union();
        (by_sets.into_iter().map(|(chosen, outcomes)| (union(chosen), outcomes)).collect(), raised)
    }

    fn shown<'p>(&self, principal: Option<&'p str>) -> &'p str {
        principal.map_or(NO_PRINCIPAL, |name| if name == self.people.unnamed { OWN_LOGIN } else { name })
    }
}

impl Access {
    fn order(&self) -> impl Ord {
        (self.change, &self.who, self.resources.rank, &self.principals, &self.rules)
    }
}

impl Cause {
    pub(super) fn new(Rule { name, file, line, .. }: &Rule, before: bool) -> Self {
        Self { name: name.clone(), file: file.clone(), line: *line, before }
    }
}
