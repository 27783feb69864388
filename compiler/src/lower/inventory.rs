//! All the resources, which are most of a large policy.
//!
//! Each is lowered while its file is being parsed, and only the result is kept. That leaves one question for later,
//! whether it keeps to the label vocabulary. A resource with any fault is read again, to say what and where it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use limen_schemas::policy as written;
use limen_snapshot::{Kind, Label, Resource};
use rayon::iter::Either;
use rayon::prelude::*;

use super::Lower;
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
    /// Those that have no error, in order of name.
    pub(super) fn resources(&mut self, labels: &BTreeMap<String, Label>) -> Vec<Arc<Resource>> {
        let required: Vec<_> = labels.iter().filter(|(_, label)| label.required).map(|(key, _)| key).collect();
        let faultless = |table: &Table<Draft>| {
            let resource = table.body.as_ref()?.resource.as_ref().filter(|_| !table.misshapen)?;
            let complete = required.iter().all(|key| resource.labels.get(key).is_some());
            (complete && keeps_to(labels, resource)).then(|| Arc::clone(resource))
        };
        let all: Vec<_> = self.tables.resources.values().collect();
        let (mut sound, mut doubtful): (Vec<_>, Vec<_>) =
            all.into_par_iter().partition_map(|table| faultless(table).map_or(Either::Right(table), Either::Left));

        doubtful.sort_by_key(|table| &table.file.path);
        for neighbours in doubtful.chunk_by(|a, b| a.file.path == b.file.path) {
            sound.extend(self.reread(neighbours, &required));
        }
        if !doubtful.is_empty() {
            sound.sort_by(|a, b| a.name.cmp(&b.name));
        }
        sound
    }

    /// Reports the faults of some resources of one file, and returns any that turn out to have none.
    fn reread(&mut self, tables: &[&Table<Draft>], required: &[&String]) -> Vec<Arc<Resource>> {
        let mut in_file = parse::written_resources(&tables[0].file);
        let reread = tables.iter().filter_map(|table| {
            let (name, mut written) = in_file.remove_entry(table.name())?;
            written.misshapen = table.misshapen;
            Some((name, written))
        });
        let reread = reread.collect();
        let mut lower = Lower::new(self.tables, self.report);
        let lowered = lower.section(&reread, Lower::resource).sound;
        lower.check_required_labels(&reread, required);
        lowered.into_values().map(Arc::new).collect()
    }
}

/// Whether every key in its `labels` and `via` is declared, and every value permitted.
fn keeps_to(vocabulary: &BTreeMap<String, Label>, resource: &Resource) -> bool {
    let permits = |key: &str, value: &str| {
        vocabulary.get(key).is_some_and(|label| label.values.as_ref().is_none_or(|values| values.contains(value)))
    };
    let mut via = resource.via.conditions();
    resource.labels.iter().all(|(key, value)| permits(key, value))
        && via.all(|(key, it)| vocabulary.contains_key(key) && it.listed().all(|value| permits(key, value)))
}
