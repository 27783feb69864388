//! What a change could mean for one person. People with equal stakes gain and lose the same.

use std::collections::BTreeSet;

use jiff::Timestamp;
use limen_snapshot::{Actor, Effect, Kind, OWN_LOGIN, Rule, Subject};
use roaring::MultiOps;

use super::scopes::{ScopeId, Scopes};
use crate::HashSet;
use crate::explain::Positions;
use crate::plan::Both;

/// A decision can differ only on an altered resource, or where one side alone allows or denies the principal.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stake<'a> {
    pub(super) reach: Reach<'a>,
    /// What one side alone allows or denies, and where. `None` is every principal.
    unmatched: BTreeSet<(ScopeId, Option<String>)>,
    /// What `{user}` stands for, if that could matter.
    login: Both<Option<String>>,
    /// One login may make up for what another loses, so a person with several shares their stake with nobody.
    only_of: Option<Subject>,
}

/// Where a stake lies. People who differ only in their own login share it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reach<'a> {
    unmatched: BTreeSet<ScopeId>,
    /// The person's rules that have a say in any decision that can differ, in order of name.
    rules: Both<Vec<(ScopeId, &'a str)>>,
}

impl<'a> Stake<'a> {
    pub(super) fn of(who: &Subject, logins: &[Both<Actor<'a>>], scopes: &Scopes<'_>, at: Timestamp) -> Self {
        let mut stake = Self { only_of: (logins.len() > 1).then(|| who.clone()), ..Self::default() };
        logins.iter().for_each(|actors| stake.add(actors, scopes, at));
        stake
    }

    fn add(&mut self, actors: &Both<Actor<'a>>, scopes: &Scopes<'_>, at: Timestamp) {
        let in_force = [0, 1].map(|side| {
            let rules = actors[side].rules().iter().filter(|rule| rule.in_force(at));
            rules.map(|&rule| (rule, scopes.id(side, rule))).collect::<Vec<_>>()
        });
        let [old, new] = [0, 1].map(|side| statements(&in_force[side], actors[side].own_login()));

        let mut principals = BTreeSet::new();
        for &(scope, _, principal) in old.symmetric_difference(&new) {
            self.reach.unmatched.insert(scope);
            self.unmatched.insert((scope, principal.map(str::to_owned)));
            principals.insert(principal);
        }
        for side in [0, 1] {
            let login = actors[side].own_login();
            for &(rule, scope) in &in_force[side] {
                let in_full = self.only_of.is_some() || principals.contains(&None) || !scopes.altered(scope).is_empty();
                let names = |&principal| rule.kind != Some(Kind::Tcp) && rule.names(principal, login);
                if in_full || principals.iter().any(names) {
                    self.reach.rules[side].push((scope, &rule.name));
                }
                if (in_full || principals.contains(&login)) && rule.principals.iter().any(|all| all.contains(OWN_LOGIN))
                {
                    self.login[side] = login.map(str::to_owned);
                }
            }
        }
    }
}

impl Reach<'_> {
    /// The resources on which a decision can differ, in sets that the rules at stake cannot tell apart.
    pub(super) fn worth_asking(&self, scopes: &Scopes<'_>) -> Vec<Positions> {
        let unmatched = self.unmatched.iter().flat_map(|&scope| scopes.selected(scope));
        let altered = self.rules.iter().flatten().map(|&(scope, _)| scopes.altered(scope));
        let asked = unmatched.chain(altered).union();

        let mut sets: Vec<_> = scopes.inventory.sorts.iter().map(|sort| sort & &asked).collect();
        sets.retain(|set| !set.is_empty());
        for side in [0, 1] {
            self.rules[side].iter().for_each(|&(scope, _)| split(&mut sets, &scopes.selected(scope)[side]));
        }
        sets
    }
}

/// Leaves each set wholly inside `by`, or wholly outside it.
fn split(sets: &mut Vec<Positions>, by: &Positions) {
    for nth in 0..sets.len() {
        if !sets[nth].is_disjoint(by) && !sets[nth].is_subset(by) {
            let inside = &sets[nth] & by;
            sets[nth] -= &inside;
            sets.push(inside);
        }
    }
}

/// What rules do, a principal at a time, whatever their names and whomever else they take in.
fn statements<'a>(
    rules: &[(&'a Rule, ScopeId)],
    login: Option<&'a str>,
) -> HashSet<(ScopeId, Effect, Option<&'a str>)> {
    let mut all = HashSet::with_capacity_and_hasher(2 * rules.len(), <_>::default());
    for &(rule, scope) in rules {
        all.extend(rule.listed(login).map(|principal| (scope, rule.effect, principal)));
    }
    all
}
