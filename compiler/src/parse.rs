//! From files to typed tables: syntax, then shape. Files are independent here, so they are read in parallel.

use std::collections::{BTreeMap, HashSet, btree_map};
use std::ops::Range;
use std::sync::Arc;

use limen_schemas::policy::{Allow, Certificate, Deny, Grant, Group, Label, Never, Resource, Settings, Test};
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::syntax;
use crate::lower::Draft;
use crate::report::{At, Lines, Problem, Report};
use crate::source::{File, SETTINGS};
use crate::{Source, shape};

/// A broken line throws the parser off for those after it.
const MAX_SYNTAX_ERRORS_A_FILE: usize = 5;

/// Every table of a policy, by section and name.
#[derive(Default, Clone)]
pub(crate) struct Tables {
    pub(crate) settings: Option<(Arc<File>, Arc<Settings>)>,
    pub(crate) labels: Section<Label>,
    pub(crate) groups: Section<Group>,
    pub(crate) resources: Section<Draft>,
    pub(crate) grants: Section<Grant>,
    pub(crate) allows: Section<Allow>,
    pub(crate) denies: Section<Deny>,
    pub(crate) nevers: Section<Never>,
    pub(crate) tests: Section<Test>,
    pub(crate) certificates: Section<Certificate>,
    /// Some file could not be read, so a name that seems undefined may not be.
    pub(crate) incomplete: bool,
}

pub(crate) type Section<T> = BTreeMap<String, Table<T>>;

/// One `[section.name]`.
pub(crate) struct Table<T> {
    section: &'static str,
    name: String,
    pub(crate) file: Arc<File>,
    pub(crate) line: usize,
    /// `None` if it is too misshapen to read. Its name still counts as defined, so that one mistake gives one error.
    pub(crate) body: Option<Arc<T>>,
    /// It has an error already, so nothing may be concluded from what it says.
    pub(crate) misshapen: bool,
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), file: Arc::clone(&self.file), body: self.body.clone(), ..*self }
    }
}

impl<T> Table<T> {
    pub(crate) fn at(&self) -> At<'_> {
        At::root(&self.file).get(self.section).get(&self.name)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// As in `allow.deploy`.
    pub(crate) fn title(&self) -> String {
        format!("{}.{}", self.section, self.name)
    }
}

impl Table<Resource> {
    fn drafted(self) -> Table<Draft> {
        let body = self.body.as_ref().map(|body| Arc::new(Draft::new(&self, body)));
        let Self { section, name, file, line, misshapen, .. } = self;
        Table { section, name, file, line, body, misshapen }
    }
}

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
    let mut report = Report::default();
    let lines = Lines::new(&file.text);
    let (root, errors) = DeTable::parse_recoverable(&file.text);
    if !errors.is_empty() {
        report_syntax(file, &lines, &errors, &mut report);
        return (Tables { incomplete: true, ..Tables::default() }, report);
    }

    let toml = DeValue::Table(root.into_inner());
    let json = to_json(&toml);
    let shape = if file.path == SETTINGS { &shape::SETTINGS } else { &shape::POLICY };
    let faults = shape.check(&json, &At::root(file), &mut report);
    let misshapen = faults.iter().map(|path| &path[..path.len().min(2)]).collect();
    let mut reader = Reader { file, lines, toml, json, misshapen, report };
    let tables = if file.path == SETTINGS { reader.settings() } else { reader.policy() };
    (tables, reader.report)
}

/// The resources of a file whose syntax and shape have been reported on already.
pub(crate) fn written_resources(file: &Arc<File>) -> Section<Resource> {
    let toml = DeValue::Table(DeTable::parse_recoverable(&file.text).0.into_inner());
    let (lines, json) = (Lines::new(&file.text), to_json(&toml));
    Reader { file, lines, toml, json, misshapen: HashSet::new(), report: Report::default() }.section("resource")
}

fn report_syntax(file: &Arc<File>, lines: &Lines, errors: &[toml::de::Error], report: &mut Report) {
    let mut errors: Vec<_> = errors.iter().map(|error| (error.span().unwrap_or_default(), error.message())).collect();
    errors.sort_by_key(|(span, _)| span.start);
    errors.dedup_by_key(|(span, _)| lines.number(span.start));
    let mut repeated: Vec<String> = Vec::new();
    for (span, message) in errors.into_iter().take(MAX_SYNTAX_ERRORS_A_FILE) {
        match (message == "duplicate key").then(|| first_definition(file, span.clone())).flatten() {
            None => report.push(syntax_error(file, span, message)),
            // The keys of a repeated table repeat too.
            Some((path, _)) if repeated.iter().any(|table| path.starts_with(table)) => {}
            Some((path, first)) => {
                let problem = Problem::at_span("duplicate", file, span, &format!("`{path}` is defined twice"));
                report.push(problem.also_span(file, first, "first defined here"));
                repeated.push(path + ".");
            }
        }
    }
}

fn syntax_error(file: &Arc<File>, span: Range<usize>, message: &str) -> Problem {
    let rest_of_line = file.text.get(span.start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
    let help = syntax::help(message, rest_of_line);
    help.into_iter().fold(Problem::at_span("syntax", file, span, message), Problem::help)
}

/// The dotted path of a repeated key, and where it first appears.
///
/// The parser gives only the span of the repeat, so this renames it and sees which table the new name lands in.
fn first_definition(file: &File, repeat: Range<usize>) -> Option<(String, Range<usize>)> {
    fn find(table: &DeTable<'_>, offset: usize, name: &str) -> Option<(String, Range<usize>)> {
        table.iter().find_map(|(key, value)| {
            if key.span().start == offset {
                return Some((name.to_owned(), table.get_key_value(name)?.0.span()));
            }
            let (rest, first) = find(value.get_ref().as_table()?, offset, name)?;
            Some((format!("{}.{rest}", key.get_ref()), first))
        })
    }
    let name = file.text.get(repeat.clone())?.trim_matches(['"', '\'']);
    let renamed = format!("{}'the second'{}", &file.text[..repeat.start], &file.text[repeat.end..]);
    let found = find(DeTable::parse_recoverable(&renamed).0.get_ref(), repeat.start, name);
    found.filter(|(_, first)| first.end <= repeat.start)
}

/// TOML as JSON Schema tools see it: a date-time is a string.
fn to_json(toml: &DeValue<'_>) -> Value {
    match toml {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Datetime(instant) => instant.to_string().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok().into(),
        DeValue::Float(number) => number.as_str().parse::<f64>().ok().into(),
        DeValue::Array(items) => items.iter().map(|item| to_json(item.get_ref())).collect(),
        DeValue::Table(table) => {
            table.iter().map(|(key, value)| (key.get_ref().as_ref(), to_json(value.get_ref()))).collect()
        }
    }
}

struct Reader<'a> {
    file: &'a Arc<File>,
    lines: Lines,
    toml: DeValue<'a>,
    json: Value,
    /// The section and name of each table that the schema faulted.
    misshapen: HashSet<&'a [String]>,
    report: Report,
}

impl Reader<'_> {
    fn settings(&mut self) -> Tables {
        let json = self.json.take();
        let settings = self.read(json, !self.misshapen.is_empty(), &At::root(self.file));
        Tables { settings: settings.map(|settings| (Arc::clone(self.file), settings)), ..Tables::default() }
    }

    fn policy(&mut self) -> Tables {
        Tables {
            settings: None,
            labels: self.section("label"),
            groups: self.section("group"),
            resources: self.section("resource").into_iter().map(|(name, table)| (name, table.drafted())).collect(),
            grants: self.section("grant"),
            allows: self.section("allow"),
            denies: self.section("deny"),
            nevers: self.section("never"),
            tests: self.section("test"),
            certificates: self.section("certificate"),
            incomplete: self.misshapen.iter().any(|path| path.len() < 2),
        }
    }

    fn section<T: DeserializeOwned>(&mut self, section: &'static str) -> Section<T> {
        let Some(Value::Object(bodies)) = self.json.get_mut(section).map(Value::take) else { return Section::new() };
        let read = |(name, body): (String, Value)| {
            let header = self.toml.get(section).and_then(|tables| tables.get_ref().get(name.as_str()));
            let line = self.lines.number(header.map_or(0, |header| header.span().start));
            let misshapen = !self.misshapen.is_empty() && self.misshapen.contains(&[section.into(), name.clone()][..]);
            let body = self.read(body, misshapen, &At::root(self.file).get(section).get(&name));
            (name.clone(), Table { section, name, file: Arc::clone(self.file), line, body, misshapen })
        };
        bodies.into_iter().map(read).collect()
    }

    /// A table is never dropped in silence: if the schema found nothing to say about it, this does.
    fn read<T: DeserializeOwned>(&mut self, json: Value, reported: bool, at: &At<'_>) -> Option<T> {
        let read = serde_json::from_value(json);
        if let (Err(error), false) = (&read, reported) {
            self.report.push(Problem::new("invalid-value", at, format!("a value here cannot be used: {error}")));
        }
        read.ok()
    }
}

impl Tables {
    fn merge(&mut self, other: Self, report: &mut Report) {
        self.settings = self.settings.take().or(other.settings);
        self.incomplete |= other.incomplete;
        merge(&mut self.labels, other.labels, report);
        merge(&mut self.groups, other.groups, report);
        merge(&mut self.resources, other.resources, report);
        merge(&mut self.grants, other.grants, report);
        merge(&mut self.allows, other.allows, report);
        merge(&mut self.denies, other.denies, report);
        merge(&mut self.nevers, other.nevers, report);
        merge(&mut self.tests, other.tests, report);
        merge(&mut self.certificates, other.certificates, report);
    }
}

fn merge<T>(all: &mut Section<T>, more: Section<T>, report: &mut Report) {
    for (name, table) in more {
        match all.entry(name) {
            btree_map::Entry::Vacant(place) => _ = place.insert(table),
            btree_map::Entry::Occupied(mut first) => {
                first.get_mut().misshapen = true;
                let (first, title) = (first.get(), table.title());
                let problem = Problem::new("duplicate", &table.at(), format!("`{title}` is defined twice"));
                let help = format!("the other is at {}:{}; rename or remove one", first.file.path, first.line);
                report.push(problem.also(&first.at(), "first defined here").help(help));
            }
        }
    }
}
