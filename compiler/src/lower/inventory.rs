//! All the resources, which are most of a large policy.
//!
//! Each is lowered while its file is being parsed, and only the result is kept. That leaves one question for later,
//! whether it keeps to the label vocabulary. A resource with any fault is read again, to say what and where it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use limen_schemas::policy as written;
use limen_snapshot::{Kind, Label, Match, Resource};
use rayon::prelude::*;

use super::{Lower, Lowered};
use crate::parse::{self, Table, Tables};
use crate::report::Report;

/// A resource as far as its own table can tell.
pub(crate) struct Draft {
    pub(super) kind: Kind,
    /// `None` if it has a fault.
    resource: Option<Arc<Resource>>,
}

impl Draft {
    pub(crate) fn new(table: &Table<written::Resource>, body: &written::Resource) -> Self {
        let (unknown, mut report) = (Tables { incomplete: true, ..Tables::default() }, Report::default());
        let resource = Lower::new(&unknown, &mut report).resource(table, body);
        Self { kind: body.kind, resource: resource.filter(|_| report.errors_raised() == 0).map(Arc::new) }
    }
}

impl Lower<'_> {
    pub(super) fn resources(&mut self, labels: &BTreeMap<String, Label>) -> Lowered<Arc<Resource>> {
        let tables = self.tables;
        let required: Vec<_> = labels.iter().filter(|(_, label)| label.required).map(|(key, _)| key).collect();
        let faultless = |table: &Table<Draft>| {
            let resource = table.body.as_ref()?.resource.as_ref().filter(|_| !table.misshapen)?;
            let complete = required.iter().all(|&key| resource.labels.contains_key(key));
            (complete && keeps_to(labels, resource)).then(|| (resource.name.clone(), Arc::clone(resource)))
        };
        let all: Vec<_> = tables.resources.values().collect();
        let sound: Vec<_> = all.par_iter().filter_map(|table| faultless(table)).collect();
        let mut sound = BTreeMap::from_iter(sound);

        if sound.len() < all.len() {
            let mut doubtful: Vec<_> = all.iter().filter(|table| !sound.contains_key(table.name())).collect();
            doubtful.sort_by_key(|table| &table.file.path);
            for neighbours in doubtful.chunk_by(|a, b| a.file.path == b.file.path) {
                let mut in_file = parse::written_resources(&neighbours[0].file);
                let reread = neighbours.iter().filter_map(|table| {
                    let (name, mut written) = in_file.remove_entry(table.name())?;
                    written.misshapen = table.misshapen;
                    Some((name, written))
                });
                let reread = reread.collect();
                let mut lower = Lower::new(tables, self.report);
                let lowered = lower.section(&reread, Lower::resource).sound;
                lower.check_required_labels(&reread, &required);
                sound.extend(lowered.into_iter().map(|(name, resource)| (name, Arc::new(resource))));
            }
        }
        Lowered { whole: sound.len() == all.len() && !tables.incomplete, sound }
    }
}

/// Whether every key in its `labels` and `via` is declared, and every value permitted.
fn keeps_to(vocabulary: &BTreeMap<String, Label>, resource: &Resource) -> bool {
    let permits = |key, value| {
        vocabulary.get(key).is_some_and(|label| label.values.as_ref().is_none_or(|values| values.contains(value)))
    };
    resource.labels.iter().all(|(key, value)| permits(key, value))
        && resource.via.conditions().iter().all(|(key, condition)| match condition {
            Match::Present => vocabulary.contains_key(key),
            Match::AnyOf(values) | Match::NoneOf(values) => values.iter().all(|value| permits(key, value)),
        })
}
