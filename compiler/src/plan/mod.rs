//! What changes between two policies: for people, and table by table.

mod access;
mod fields;
mod objects;
pub mod outline;
pub(crate) mod people;
mod proof;
mod summary;
mod terms;

use std::collections::BTreeMap;

pub use access::{Access, Cause, Direction, Names};
pub use fields::Field;
use jiff::Timestamp;
use limen_snapshot::{Identity, Policy, Release, Resource};
pub use objects::{Edit, Object};
use ssh_key::PublicKey;
pub use summary::{Because, Summary};

use self::people::People;
use self::proof::Proof;
use crate::Compiled;
use crate::prove::{Unproved, Witness, anyone_could_hold};

/// What a plan or `limen check` writes for the principal of a `tcp` resource, which has none.
pub const NO_PRINCIPAL: &str = "-";

#[derive(Debug)]
pub struct Plan {
    /// Disjoint blocks whose cross products are exactly the decisions that differ.
    pub access: Vec<Access>,
    /// Sensitive ones first.
    pub objects: Vec<Object>,
    /// A request that only the new policy allows.
    pub widens: Option<Witness>,
    /// Such requests that no block shows: up to two for each rule.
    pub unseen: Vec<Witness>,
    /// Whether some rules were not searched for those.
    pub cut_short: bool,
    /// Why a widening, or a rise in features or time, may have gone unseen.
    pub unproved: Option<Unproved>,
    /// Old, then new.
    policies: [Policy; 2],
    people: People,
    at: Timestamp,
}

/// One side of a plan: a policy just compiled, or a release.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub policy: &'a Policy,
    signers: &'a BTreeMap<String, PublicKey>,
    threshold: usize,
}

impl Plan {
    /// Compares decisions at the instant `at`.
    pub fn new<'a>(old: impl Into<Side<'a>>, new: impl Into<Side<'a>>, at: Timestamp) -> Self {
        Self::with_people(old.into(), new.into(), &[], at)
    }

    /// The same, speaking also of `known` people, with the identity-provider groups that they hold.
    pub fn with_people(old: Side<'_>, new: Side<'_>, known: &[Identity], at: Timestamp) -> Self {
        let people = people::with_known(old.policy, new.policy, known);
        let ((access, mut raised), Proof { widens, rises, survey, cut_short, unproved }) = rayon::join(
            || access::compare(old.policy, new.policy, &people, at),
            || Proof::new(old.policy, new.policy, at),
        );
        rises.into_iter().for_each(|rise| raised.add(rise));
        let objects = objects::compare(old, new, &raised);
        let unseen = proof::unseen(survey, &access);
        Self {
            access,
            objects,
            widens,
            unseen,
            cut_short,
            unproved,
            policies: [old.policy.clone(), new.policy.clone()],
            people,
            at,
        }
    }

    /// Old, then new.
    pub fn policies(&self) -> [&Policy; 2] {
        self.policies.each_ref()
    }

    /// Whether anyone, in any combination of groups, is known to be able to hold a Limen role afterwards.
    pub fn leaves_someone(&self, role: &str) -> bool {
        let [_, new] = &self.policies;
        let holds = |limen, who| new.decide(who, limen, Some(role), self.at).is_allowed();
        new.resource(Resource::LIMEN).is_some_and(|limen| self.people.all.iter().any(|it| holds(limen, &it.identity)))
            || anyone_could_hold(new, role, self.at) == Ok(true)
    }

    pub fn is_empty(&self) -> bool {
        self.access.is_empty() && self.objects.is_empty() && self.widens.is_none()
    }
}

impl<'a> From<&'a Compiled> for Side<'a> {
    fn from(compiled: &'a Compiled) -> Self {
        Self { policy: &compiled.policy, signers: &compiled.signers, threshold: compiled.threshold }
    }
}

impl<'a> From<&'a Release> for Side<'a> {
    fn from(release: &'a Release) -> Self {
        let manifest = release.head().manifest();
        Self { policy: release.policy(), signers: &manifest.signers, threshold: manifest.threshold }
    }
}

/// Lines up two collections by name. Each pair has at least one side.
fn paired<'a, T>(
    old: impl IntoIterator<Item = (&'a String, T)>,
    new: impl IntoIterator<Item = (&'a String, T)>,
) -> BTreeMap<&'a str, [Option<T>; 2]> {
    let mut pairs: BTreeMap<_, _> = old.into_iter().map(|(name, old)| (name.as_str(), [Some(old), None])).collect();
    for (name, new) in new {
        pairs.entry(name).or_insert([None, None])[1] = Some(new);
    }
    pairs
}
