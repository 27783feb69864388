//! What changes between two policies: for people, and table by table.

mod access;
mod objects;
mod people;
mod terms;

use std::collections::BTreeMap;

pub use access::{Access, Cause, Direction};
use jiff::Timestamp;
use limen_snapshot::{Policy, Release};
pub use objects::{Edit, Object};
use serde::Serialize;
use ssh_key::PublicKey;

use crate::Compiled;

/// What a plan or `limen check` writes for the principal of a `tcp` resource, which has none.
pub const NO_PRINCIPAL: &str = "-";

#[derive(Debug, Serialize)]
pub struct Plan {
    /// The version of this document's shape.
    format: u32,
    /// Disjoint blocks whose cross products are exactly the decisions that differ.
    pub access: Vec<Access>,
    pub objects: Vec<Object>,
}

/// One side of a plan: a policy just compiled, or a release.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    policy: &'a Policy,
    signers: &'a BTreeMap<String, PublicKey>,
    threshold: usize,
}

impl Plan {
    /// Compares decisions at the instant `at`.
    pub fn new<'a>(old: impl Into<Side<'a>>, new: impl Into<Side<'a>>, at: Timestamp) -> Self {
        let (old, new) = (old.into(), new.into());
        let (access, raised) = access::compare(old.policy, new.policy, at);
        Self { format: 1, access, objects: objects::compare(old, new, &raised) }
    }

    pub fn is_empty(&self) -> bool {
        self.access.is_empty() && self.objects.is_empty()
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
