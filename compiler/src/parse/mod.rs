//! From files to typed tables: syntax, then shape. Files are independent here, so they are read in parallel.

mod as_json;
mod shape;
mod syntax;
mod tables;

use std::collections::HashSet;
use std::sync::Arc;

use limen_schemas::policy::Resource;
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

pub(crate) use self::tables::{Section, Table, Tables};
use crate::Source;
use crate::report::{At, Lines, Problem, Report};
use crate::source::{File, SETTINGS};

/// What one file holds, which depends on its path and its text alone.
pub(crate) type Parsed = (Tables, Report);

/// Parses each file that `known` has no answer for.
pub(crate) fn files(source: &Source, known: impl Fn(&File) -> Option<Parsed> + Sync) -> Vec<Parsed> {
    let files = if source.over_limit { &[][..] } else { &source.files };
    files.par_iter().map(|file| known(file).unwrap_or_else(|| parse_file(file))).collect()
}

/// Puts the files of a source together.
pub(crate) fn gather(source: &Source, parsed: Vec<Parsed>, report: &mut Report) -> Tables {
    let mut tables = Tables { incomplete: !source.problems.is_empty(), ..Tables::default() };
    source.problems.iter().for_each(|problem| report.push(problem.clone()));
    if source.over_limit {
        return tables;
    }
    if source.problems.is_empty() && !source.files.iter().any(|file| file.path == SETTINGS) {
        let problem = Problem::in_file("missing-file", SETTINGS, "there is no `limen.toml` here");
        report.push(
            problem.help("run this in a policy directory, name one with `-C DIR`, or make one with `limen init`"),
        );
    } else if source.problems.is_empty() && source.files.len() == 1 {
        let problem = Problem::in_file("no-policy", SETTINGS, "there is no `*.toml` file under `policy/`");
        report.push(problem.warning().help("this policy allows nothing, not even applying the next one"));
    }

    for (found, problems) in parsed {
        report.absorb(problems);
        tables.merge(found, report);
    }
    tables
}

fn parse_file(file: &Arc<File>) -> Parsed {
    let (mut report, lines) = (Report::default(), Lines::new(&file.text));
    let (root, errors) = document(file);
    if !errors.is_empty() {
        syntax::report(file, &lines, &errors, &mut report);
        return (Tables { incomplete: true, ..Tables::default() }, report);
    }

    let shape = if file.path == SETTINGS { &shape::SETTINGS } else { &shape::POLICY };
    let faults = shape.check(&root, &At::root(file), &mut report);
    let misshapen = faults.iter().map(|path| &path[..path.len().min(2)]).collect();
    let mut reader = Reader { file, lines, misshapen, report };
    let tables = if file.path == SETTINGS { reader.settings(root) } else { reader.policy(root) };
    (tables, reader.report)
}

/// The resources of a file whose syntax and shape have been reported on already.
pub(crate) fn written_resources(file: &Arc<File>) -> Section<Resource> {
    let mut reader =
        Reader { file, lines: Lines::new(&file.text), misshapen: HashSet::new(), report: Report::default() };
    reader.section(&mut document(file).0, "resource")
}

fn document(file: &File) -> (DeValue<'_>, Vec<toml::de::Error>) {
    let (root, errors) = DeTable::parse_recoverable(&file.text);
    let mut root = DeValue::Table(root.into_inner());
    as_json::quote_instants(&mut root);
    (root, errors)
}

struct Reader<'a> {
    file: &'a Arc<File>,
    lines: Lines,
    /// The section and name of each table that the schema faulted.
    misshapen: HashSet<&'a [String]>,
    report: Report,
}

impl Reader<'_> {
    fn settings(&mut self, root: DeValue<'_>) -> Tables {
        let settings = self.read(Spanned::new(0..0, root), !self.misshapen.is_empty(), &At::root(self.file));
        Tables { settings: settings.map(|settings| (Arc::clone(self.file), settings)), ..Tables::default() }
    }

    fn policy(&mut self, mut root: DeValue<'_>) -> Tables {
        let root = &mut root;
        Tables {
            settings: None,
            labels: self.section(root, "label"),
            groups: self.section(root, "group"),
            resources: self
                .section(root, "resource")
                .into_iter()
                .map(|(name, table)| (name, table.drafted()))
                .collect(),
            grants: self.section(root, "grant"),
            allows: self.section(root, "allow"),
            denies: self.section(root, "deny"),
            nevers: self.section(root, "never"),
            tests: self.section(root, "test"),
            certificates: self.section(root, "certificate"),
            incomplete: self.misshapen.iter().any(|path| path.len() < 2),
        }
    }

    fn section<T: DeserializeOwned>(&mut self, root: &mut DeValue<'_>, section: &'static str) -> Section<T> {
        let DeValue::Table(root) = root else { return Section::new() };
        let Some(DeValue::Table(bodies)) = root.remove(section).map(Spanned::into_inner) else { return Section::new() };
        let tables = bodies.into_iter().map(|(name, body)| {
            let (name, line) = (SmolStr::new(name.get_ref()), self.lines.number(body.span().start));
            let misshapen =
                !self.misshapen.is_empty() && self.misshapen.contains(&[section.into(), name.to_string()][..]);
            let body = self.read(body, misshapen, &At::root(self.file).get(section).get(&name));
            (name.clone(), Table { section, name, file: Arc::clone(self.file), line, body, misshapen })
        });
        tables.collect()
    }

    /// A table is never dropped in silence: if the schema found nothing to say about it, this does.
    fn read<T: DeserializeOwned>(&mut self, body: Spanned<DeValue<'_>>, reported: bool, at: &At<'_>) -> Option<T> {
        let read = T::deserialize(ValueDeserializer::from(body));
        if let (Err(error), false) = (&read, reported) {
            let message = format!("a value here cannot be used: {}", error.message());
            self.report.push(Problem::new("invalid-value", at, message));
        }
        read.ok()
    }
}
