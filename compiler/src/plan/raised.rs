//! Sessions that were allowed before, and may now do more or last longer.
//!
//! Nobody gains a principal by that, so it is in no block of access. The tables behind it are marked as sensitive.
//!
//! Two searches find them, and neither can do without the other. Comparing decisions finds every person and resource,
//! but only today's. The prover reaches later instants, resources yet to be added and people in several groups, but
//! gives one example for each rule.

use limen_snapshot::{Identity, Policy, Subject};

use super::Both;
use super::inventory::{Inventory, position};
use crate::HashSet;
use crate::explain::Positions;
use crate::prove::Rise;

#[derive(Default)]
pub(super) struct Raised<'a> {
    /// Those whose terms rose.
    pub(super) people: Vec<&'a Identity>,
    /// The rules that bear on those sessions, as in `allow.deploy`.
    pub(super) rules: HashSet<&'a str>,
    /// The altered resources that those sessions are on.
    pub(super) resources: Positions,
}

impl<'a> Raised<'a> {
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.people.extend(other.people);
        self.rules.extend(other.rules);
        self.resources |= other.resources;
        self
    }

    pub(super) fn add(&mut self, Rise { rule, who, relabelled }: &'a Rise, inventory: &Inventory) {
        self.people.push(who);
        self.rules.insert(rule);
        self.resources.extend(relabelled.as_ref().and_then(|name| position(&inventory.names, name)));
    }

    /// Whether one of those people joined the group, or left it.
    pub(super) fn through_group(&self, name: &str, policies: Both<&Policy>) -> bool {
        let group = Subject::Group(name.to_owned());
        self.people.iter().any(|person| {
            let [was_member, is_member] = policies.map(|policy| policy.actor(person).is(&group));
            was_member != is_member
        })
    }
}
