//! What a session's record leaves out, as words that go wherever the session is shown.

use std::collections::BTreeSet;

/// The spool or a restore lost part of the record.
pub(super) const GAP: &str = "gap";
/// A secret was masked in an event.
pub(super) const SECRET: &str = "secret";

/// A worker chooses its words, and a later version may have new ones.
const MAX_WORDS: usize = 32;
const MAX_WORD_BYTES: usize = 32;

#[derive(Clone, Default)]
pub(crate) struct Omitted(BTreeSet<String>);

impl Omitted {
    pub(super) fn from_column(column: &str) -> Self {
        Self(column.split_whitespace().map(str::to_owned).collect())
    }

    pub(super) fn column(&self) -> String {
        self.words().join(" ")
    }

    pub(super) fn add(&mut self, word: &str) {
        let is_word = word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        if is_word && (1..=MAX_WORD_BYTES).contains(&word.len()) && (self.0.len() < MAX_WORDS || word == GAP) {
            self.0.insert(word.to_owned());
        }
    }

    pub(crate) fn words(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }
}
