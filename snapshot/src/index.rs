//! A rulebook turned around: from each subject to the groups and rules that mention it.
//!
//! Groups are not flattened, so its size is that of the rulebook and not members times rules.

use std::collections::HashSet;

use foldhash::fast::RandomState;
use hashbrown::HashMap;

use crate::sieve::{Marks, Sieve};
use crate::{GrantKind, Identity, Resource, Rule, Rulebook, Subject};

pub(crate) type SubjectId = usize;
type RuleId = usize;

/// Every subject that takes in one identity.
pub(crate) type Subjects = HashSet<SubjectId, RandomState>;

#[derive(Debug, Default)]
pub(crate) struct Index {
    pub(crate) rulebook: Rulebook,
    ids: HashMap<Subject, SubjectId, RandomState>,
    mentions: Vec<Mentions>,
    /// The `except` of each rule.
    exceptions: Vec<Vec<SubjectId>>,
}

/// The groups that list a subject, and the rules that have it in `who`.
#[derive(Debug, Default)]
struct Mentions {
    groups: Vec<SubjectId>,
    rules: Vec<(RuleId, Sieve)>,
}

impl Index {
    pub(crate) fn new(mut rulebook: Rulebook) -> Self {
        rulebook.rules.sort_by(|a, b| a.name.cmp(&b.name));
        let mut index = Self::default();
        for (name, members) in &rulebook.groups {
            let group = index.intern(&Subject::Group(name.clone()));
            members.iter().for_each(|member| index.mentions_of(member).groups.push(group));
        }
        for (id, rule) in rulebook.rules.iter().enumerate() {
            let sieve = Sieve::of(rule);
            rule.who.iter().for_each(|subject| index.mentions_of(subject).rules.push((id, sieve)));
            let except = rule.except.iter().map(|subject| index.intern(subject)).collect();
            index.exceptions.push(except);
        }
        for minter in rulebook.grants.values().flat_map(|grant| grant.join.minters()) {
            index.intern(minter);
        }
        Self { rulebook, ..index }
    }

    fn intern(&mut self, subject: &Subject) -> SubjectId {
        self.id(subject).unwrap_or_else(|| {
            self.ids.insert(subject.clone(), self.mentions.len());
            self.mentions.push(Mentions::default());
            self.mentions.len() - 1
        })
    }

    fn mentions_of(&mut self, subject: &Subject) -> &mut Mentions {
        let id = self.intern(subject);
        &mut self.mentions[id]
    }

    pub(crate) fn id(&self, subject: &Subject) -> Option<SubjectId> {
        self.ids.get(subject).copied()
    }

    pub(crate) fn subjects(&self, identity: &Identity) -> Subjects {
        const USUALLY_ENOUGH: usize = 24;
        let mut pending = Vec::with_capacity(USUALLY_ENOUGH);
        match identity {
            // A bot whose grant is gone is nobody, not even part of `*`.
            Identity::Bot { grant } if !self.declares_bot(grant) => {}
            _ => identity.each_subject(|subject| pending.extend(self.ids.get(&subject).copied())),
        }
        let mut subjects = Subjects::with_capacity_and_hasher(USUALLY_ENOUGH, RandomState::default());
        while let Some(id) = pending.pop() {
            if subjects.insert(id) {
                pending.extend(&self.mentions[id].groups);
            }
        }
        subjects
    }

    /// The rules that take in these subjects, by name. Given a resource, it leaves out most that do not select it.
    pub(crate) fn rules(&self, subjects: &Subjects, only: Option<&Resource>) -> Vec<&Rule> {
        let marks = only.map(Marks::of);
        let named = subjects.iter().flat_map(|&id| &self.mentions[id].rules);
        let sifted = named.filter(|(_, sieve)| marks.is_none_or(|marks| sieve.passes(marks)));
        let mut ids: Vec<RuleId> = sifted.map(|&(id, _)| id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids.retain(|&id| !self.exceptions[id].iter().any(|subject| subjects.contains(subject)));
        ids.into_iter().map(|id| &self.rulebook.rules[id]).collect()
    }

    fn declares_bot(&self, grant: &str) -> bool {
        self.rulebook.grants.get(grant).is_some_and(|grant| grant.kind == GrantKind::Bot)
    }
}
