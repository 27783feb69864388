//! Everyone whom the allows on one resource name, found without deciding anything, so that a page can ask about a few.

use jiff::Timestamp;
use limen_snapshot::{Identity, Policy, Resource, Rule, Subject};

use super::Review;
use crate::HashSet;
use crate::plan::people::{self, People};

pub struct Audience<'a> {
    /// The allows and denies in force that select the resource, by name.
    pub rules: Vec<&'a Rule>,
    policy: &'a Policy,
    people: People,
    at: Timestamp,
}

impl<'a> Audience<'a> {
    /// Among `known` people and those whom the policy names. Stand-ins such as `idp:SRE` come first, since each may be
    /// any number of people.
    pub fn new(policy: &'a Policy, resource: &Resource, known: &[Identity], at: Timestamp) -> Self {
        let book = policy.rulebook();
        let rules: Vec<_> = book.rules.iter().filter(|rule| rule.in_force(at) && rule.selects(resource)).collect();
        let allows = rules.iter().filter(|rule| rule.is_allow());
        let mut pending: Vec<&Subject> = allows.flat_map(|rule| &rule.who).collect();
        let mut named = HashSet::default();
        while let Some(subject) = pending.pop() {
            if let (true, Subject::Group(name)) = (named.insert(subject), subject) {
                pending.extend(book.groups.get(name).into_iter().flatten());
            }
        }

        let is_one = |subject: &Subject| matches!(subject, Subject::Address(_) | Subject::Bot(_));
        let mut people = people::with_known(policy, policy, known);
        people.all.retain(|person| {
            named.contains(&person.subject)
                || (is_one(&person.subject) && person.identity.subjects().iter().any(|it| named.contains(it)))
        });
        people.all.sort_by_key(|person| is_one(&person.subject));
        Self { rules, policy, people, at }
    }

    pub fn count(&self) -> usize {
        self.people.all.len()
    }

    pub fn retain(&mut self, keep: impl Fn(&Subject) -> bool) {
        self.people.all.retain(|person| keep(&person.subject));
    }

    /// A review of `count` of them, from the one at `start`.
    pub fn review(&self, start: usize, count: usize) -> Review<'a> {
        let people = self.people.all.iter().skip(start).take(count);
        let people = people.map(|person| (person.subject.clone(), person.identity.clone()));
        Review::new(self.policy, people, Some(self.people.unnamed.clone()), self.at)
    }
}
