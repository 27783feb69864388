//! Choosing resources, or workers, by their labels.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Conditions on labels, all of which must hold. With none it is `"*"`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector(Vec<(String, Match)>);

/// A condition on one label.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Match {
    Present,
    AnyOf(BTreeSet<String>),
    /// Also holds when the label is absent.
    NoneOf(BTreeSet<String>),
}

impl Selector {
    /// The key that stands for a resource's name.
    pub const NAME: &str = "name";

    pub fn new(conditions: BTreeMap<String, Match>) -> Self {
        Self(conditions.into_iter().collect())
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// The conditions, in order of key.
    pub fn conditions(&self) -> &[(String, Match)] {
        &self.0
    }

    pub(crate) fn matches<'a>(&self, value_of: impl Fn(&str) -> Option<&'a String>) -> bool {
        self.0.iter().all(|(key, condition)| condition.holds(value_of(key).map(String::as_str)))
    }
}

impl Match {
    pub fn holds(&self, value: Option<&str>) -> bool {
        match self {
            Self::Present => value.is_some(),
            Self::AnyOf(values) => value.is_some_and(|value| values.contains(value)),
            Self::NoneOf(values) => !value.is_some_and(|value| values.contains(value)),
        }
    }
}
