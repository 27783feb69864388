//! What the prover adds to a plan: answers about every request, where the blocks speak of one instant and real hosts.

use jiff::Timestamp;
use limen_snapshot::Policy;

use crate::prove::{Change, Rise, Unproved, Witness};

#[derive(Default)]
pub(super) struct Proof {
    pub(super) widens: Option<Witness>,
    pub(super) rises: Vec<Rise>,
    /// Why the rest is incomplete, if it is.
    pub(super) unproved: Option<Unproved>,
}

impl Proof {
    pub(super) fn new(old: &Policy, new: &Policy, from: Timestamp) -> Self {
        let mut proof = Self::default();
        proof.unproved = Change::new(old, new, from).and_then(|change| proof.ask(&change)).err();
        proof
    }

    fn ask(&mut self, change: &Change<'_>) -> Result<(), Unproved> {
        self.widens = change.widens()?;
        self.rises = change.rises()?;
        Ok(())
    }
}
