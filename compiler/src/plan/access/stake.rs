//! What a change could mean for one person. People with equal stakes gain and lose the same.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use foldhash::fast::RandomState;
use jiff::Timestamp;
use limen_snapshot::{Actor, Effect, Kind, OWN_LOGIN, Resource, Rule};

use super::Both;
use super::classes::{ClassId, Classes, ScopeId};

/// A decision can differ only on an altered resource, or where one side alone allows or denies the principal.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stake<'a> {
    /// What one side alone allows or denies, and where. `None` is every principal.
    unmatched: BTreeSet<(ScopeId, Option<String>)>,
    /// The person's rules that have a say in any decision that can differ, in order of name.
    rules: Both<Vec<(&'a str, ScopeId)>>,
    /// What `{user}` stands for, if that could matter.
    login: Both<Option<String>>,
}

impl<'a> Stake<'a> {
    pub(super) fn of(actors: &Both<Actor<'a>>, classes: &Classes<'_>, at: Timestamp) -> Self {
        let in_force = [0, 1].map(|side| {
            let rules = actors[side].rules().iter().filter(|rule| rule.in_force(at));
            rules.map(|&rule| (rule, classes.scope(side, rule))).collect::<Vec<_>>()
        });
        let [old, new] = [0, 1].map(|side| statements(&in_force[side], actors[side].own_login()));
        let unmatched: Vec<_> = old.symmetric_difference(&new).map(|&(scope, _, name)| (scope, name)).collect();
        let principals: BTreeSet<_> = unmatched.iter().map(|&(_, name)| name).collect();

        let mut stake = Self {
            unmatched: unmatched.iter().map(|&(scope, name)| (scope, name.map(str::to_owned))).collect(),
            rules: Both::default(),
            login: Both::default(),
        };
        for side in [0, 1] {
            let login = actors[side].own_login();
            for &(rule, scope) in &in_force[side] {
                let in_full = principals.contains(&None) || !classes.altered_within(scope).is_empty();
                let names = |&principal| rule.kind != Some(Kind::Tcp) && rule.names(principal, login);
                if in_full || principals.iter().any(names) {
                    stake.rules[side].push((&rule.name, scope));
                }
                if rule.principals.iter().any(|all| all.contains(OWN_LOGIN)) && (in_full || principals.contains(&login))
                {
                    stake.login[side] = login.map(str::to_owned);
                }
            }
        }
        stake
    }

    /// All that [`Self::worth_asking`] depends on. People who differ only in their own login share it.
    pub(super) fn reach(&self) -> impl Ord {
        (self.unmatched.iter().map(|&(scope, _)| scope).collect::<BTreeSet<_>>(), &self.rules)
    }

    /// The classes on which a decision can differ, in sets that the rules at stake cannot tell apart.
    pub(super) fn worth_asking(&self, actors: &Both<Actor<'_>>, classes: &Classes<'_>) -> Vec<Vec<ClassId>> {
        let unmatched = self.unmatched.iter().flat_map(|&(scope, _)| classes.within(scope));
        let altered = self.rules.iter().flatten().flat_map(|&(_, scope)| classes.altered_within(scope));
        let asked: BTreeSet<ClassId> = unmatched.chain(altered).copied().collect();

        let rules = [0, 1].map(|side| {
            let at_stake = |rule: &&Rule| self.rules[side].binary_search_by_key(&&*rule.name, |it| it.0).is_ok();
            actors[side].rules().iter().copied().filter(at_stake).collect::<Vec<_>>()
        });
        let mut alike = BTreeMap::<_, Vec<ClassId>>::new();
        for id in asked {
            let class = &classes.all[id];
            let treatment = |side: usize, resource: &Resource| {
                (resource.kind(), rules[side].iter().map(|rule| rule.selects(resource)).collect::<Vec<_>>())
            };
            let treatments = [0, 1].map(|side| class.sample[side].map(|resource| treatment(side, resource)));
            alike.entry((class.altered, treatments)).or_default().push(id);
        }
        alike.into_values().collect()
    }
}

/// What rules do, a principal at a time, whatever their names and whomever else they take in.
fn statements<'a>(
    rules: &[(&'a Rule, ScopeId)],
    login: Option<&'a str>,
) -> HashSet<(ScopeId, Effect, Option<&'a str>), RandomState> {
    let mut all = HashSet::with_capacity_and_hasher(2 * rules.len(), RandomState::default());
    for &(rule, scope) in rules {
        let Some(names) = &rule.principals else {
            all.insert((scope, rule.effect, None));
            continue;
        };
        let names = names.iter().filter_map(|name| if name == OWN_LOGIN { login } else { Some(name) });
        all.extend(names.map(|name| (scope, rule.effect, Some(name))));
    }
    all
}
