//! Sessions that were allowed before, and may now do more or last longer.
//!
//! Nobody gains a principal by that, so it is in no block of access. The tables behind it are marked as sensitive.

use std::collections::HashSet;

use jiff::Timestamp;
use limen_snapshot::{Actor, Decision, Identity, Kind, Policy, Resource, Subject};

use super::access::Both;
use crate::prove::Rise;

#[derive(Default)]
pub(super) struct Raised {
    /// Those whose terms rose.
    pub(super) people: Vec<Identity>,
    /// The rules and resources that bear on those sessions, as in `allow.deploy`.
    tables: HashSet<String>,
}

impl Raised {
    /// Whether a person's terms rise on a resource. `altered` names the edited resources that it stands for.
    pub(super) fn note(
        &mut self,
        actors: &Both<Actor<'_>>,
        resource: Both<Option<&Resource>>,
        altered: &[&str],
        at: Timestamp,
    ) -> bool {
        let ([old, new], [Some(before), Some(after)]) = (actors, resource) else { return false };
        let rises = |principal| match (old.decide(before, principal, at), new.decide(after, principal, at)) {
            (Decision::Allow(old), Decision::Allow(new)) => {
                new.max_duration > old.max_duration || (old.features | new.features) != old.features
            }
            _ => false,
        };
        let rose = match after.kind() {
            Kind::Tcp => rises(None),
            _ => new.principals(after, at).into_iter().map(Some).any(rises),
        };
        if rose {
            self.tables.extend(new.rules().iter().filter(|rule| rule.selects(after)).map(|rule| rule.name.clone()));
            self.tables.extend(altered.iter().map(|name| format!("resource.{name}")));
        }
        rose
    }

    /// One that the prover found, perhaps at a later instant, on a resource yet to be added, or in several groups.
    pub(super) fn add(&mut self, Rise { rule, who, relabelled }: Rise) {
        self.tables.insert(rule);
        self.tables.extend(relabelled.map(|name| format!("resource.{name}")));
        self.people.push(who);
    }

    /// Whether an edit to `table` has a part in it.
    pub(super) fn through(&self, table: &str, policies: Both<&Policy>) -> bool {
        let Some(name) = table.strip_prefix("group.") else { return self.tables.contains(table) };
        let group = Subject::Group(name.to_owned());
        self.people.iter().any(|person| {
            let [was_member, is_member] = policies.map(|policy| policy.actor(person).is(&group));
            was_member != is_member
        })
    }
}
