//! A list of resources that many blocks share.

use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::Arc;

use serde::Serialize;

/// Sorted names. Giving everyone their own login makes a block for each person, all with the same long list, so it is
/// neither copied nor read through to compare it with itself.
#[derive(Debug, Clone, Serialize)]
pub struct Names(pub(super) Arc<[String]>);

impl Deref for Names {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

impl Ord for Names {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for Names {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Names {}
