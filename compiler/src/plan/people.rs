//! Whom a plan speaks of: everyone that either policy names, and a stand-in for each sort of unnamed person.

use std::collections::{BTreeSet, HashSet};

use limen_snapshot::{GrantKind, Identity, Policy, Subject};

/// A subject, and an identity that has nothing but that subject.
pub(super) struct Person {
    pub(super) subject: Subject,
    pub(super) identity: Identity,
}

pub(super) struct People {
    pub(super) all: Vec<Person>,
    /// The login of every stand-in. Neither policy mentions it, so only `{user}` can yield it.
    pub(super) unnamed: String,
}

pub(super) fn of(old: &Policy, new: &Policy) -> People {
    let mut subjects = BTreeSet::from([Subject::Everyone]);
    let mut taken: HashSet<&str> = HashSet::new();
    for book in [old.rulebook(), new.rulebook()] {
        let in_rules = book.rules.iter().flat_map(|rule| rule.who.iter().chain(&rule.except));
        for subject in book.groups.values().flatten().chain(in_rules) {
            if let Subject::Address(text) | Subject::Domain(text) = subject {
                taken.extend(text.split('@'));
            }
            subjects.insert(subject.clone());
        }
        let bots = book.grants.values().filter(|grant| grant.kind == GrantKind::Bot);
        subjects.extend(bots.map(|grant| Subject::Bot(grant.name.clone())));
        subjects.extend(book.sessions.user_domain.clone().map(Subject::Domain));

        let principals = book.rules.iter().flat_map(|rule| rule.principals.iter().flatten());
        taken.extend(principals.chain(&book.sessions.reserved).chain(&book.sessions.user_domain).map(String::as_str));
    }

    let unnamed = (0u64..).map(|n| format!("unnamed{n}")).find(|name| !taken.contains(&**name)).unwrap_or_default();
    let elsewhere = &unnamed;
    let home = new.sessions().user_domain.as_ref().or(old.sessions().user_domain.as_ref()).unwrap_or(elsewhere);
    let stand_in = |domain, idp_groups| Identity::Person { address: format!("{unnamed}@{domain}"), idp_groups };
    let person = |subject: Subject| {
        let identity = match &subject {
            Subject::Address(address) => Identity::Person { address: address.clone(), idp_groups: Vec::new() },
            Subject::Domain(domain) => stand_in(domain.clone(), Vec::new()),
            Subject::Idp(group) => stand_in(home.clone(), vec![group.clone()]),
            Subject::Everyone => stand_in(elsewhere.clone(), Vec::new()),
            Subject::Bot(grant) => Identity::Bot { grant: grant.clone() },
            Subject::Group(_) => return None,
        };
        Some(Person { subject, identity })
    };
    People { all: subjects.into_iter().filter_map(person).collect(), unnamed }
}
