//! Collecting problems while compiling.
//!
//! A problem is raised at a path of keys, such as `allow.deploy.who[2]`. Only at the end, and only in files that
//! have a problem, are paths turned into spans, so a correct policy pays nothing for good messages.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use crate::diagnostic::{Mark, Position};
use crate::source::File;
use crate::{Diagnostic, Diagnostics, Severity};

/// Of each severity.
const MAX_PROBLEMS: usize = 1000;
const MAX_MESSAGE_CHARS: usize = 500;
/// Keeps many misspellings in a large policy from costing their product.
const MAX_COMPARISONS: usize = 1_000_000;

/// More steps than the language has: `allow.NAME.on.KEY.not[N]` is six.
const MAX_STEPS: usize = 8;

/// A place in a file. One is made for every value that is read, so it allocates nothing.
#[derive(Debug, Clone)]
pub(crate) struct At<'a> {
    pub(crate) file: &'a Arc<File>,
    steps: [Step<'a>; MAX_STEPS],
    depth: usize,
    on_key: bool,
}

#[derive(Debug, Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Item(usize),
}

impl<'a> At<'a> {
    pub(crate) fn root(file: &'a Arc<File>) -> Self {
        Self { file, steps: [Step::Item(0); MAX_STEPS], depth: 0, on_key: false }
    }

    /// The value under `key`; or, if there is none, the table that lacks it.
    pub(crate) fn get(&self, key: &'a str) -> Self {
        self.then(Step::Key(key))
    }

    /// The key itself.
    pub(crate) fn key(&self, key: &'a str) -> Self {
        Self { on_key: true, ..self.get(key) }
    }

    pub(crate) fn item(&self, nth: usize) -> Self {
        self.then(Step::Item(nth))
    }

    fn then(&self, step: Step<'a>) -> Self {
        let mut next = Self { on_key: false, ..*self };
        if let Some(free) = next.steps.get_mut(self.depth) {
            (*free, next.depth) = (step, self.depth + 1);
        }
        next
    }

    fn place(&self) -> Place {
        let step = |step: &Step<'_>| match *step {
            Step::Key(key) => key.to_owned(),
            Step::Item(nth) => nth.to_string(),
        };
        Place::Path { steps: self.steps[..self.depth].iter().map(step).collect(), on_key: self.on_key }
    }
}

#[derive(Debug, Clone)]
enum Place {
    Span(Range<usize>),
    Path { steps: Vec<String>, on_key: bool },
}

/// A diagnostic that has yet to be located.
#[derive(Debug, Clone)]
pub(crate) struct Problem {
    diagnostic: Diagnostic,
    places: Vec<(Arc<File>, Place, Option<&'static str>)>,
    /// Where later problems would only repeat this one.
    explains: Vec<Vec<String>>,
}

impl Problem {
    pub(crate) fn new(code: &'static str, at: &At<'_>, message: impl Into<String>) -> Self {
        let places = vec![(Arc::clone(at.file), at.place(), None)];
        Self { places, ..Self::in_file(code, &at.file.path, message) }
    }

    pub(crate) fn at_span(code: &'static str, file: &Arc<File>, span: Range<usize>, message: &str) -> Self {
        Self { places: vec![(Arc::clone(file), Place::Span(span), None)], ..Self::in_file(code, &file.path, message) }
    }

    pub(crate) fn in_file(code: &'static str, path: &str, message: impl Into<String>) -> Self {
        let (severity, message, file) = (Severity::Error, shortened(message.into()), path.to_owned());
        let diagnostic = Diagnostic {
            severity,
            code,
            message,
            help: None,
            file,
            line: 1,
            column: 1,
            witness: None,
            marks: Vec::new(),
        };
        Self { diagnostic, places: Vec::new(), explains: Vec::new() }
    }

    pub(crate) fn file(&self) -> &str {
        &self.diagnostic.file
    }

    pub(crate) fn warning(mut self) -> Self {
        self.diagnostic.severity = Severity::Warning;
        self
    }

    pub(crate) fn help(mut self, help: impl Into<String>) -> Self {
        self.diagnostic.help = Some(shortened(help.into()));
        self
    }

    pub(crate) fn witness(mut self, witness: serde_json::Value) -> Self {
        self.diagnostic.witness = Some(witness);
        self
    }

    /// Offers a near miss in place of the help so far.
    pub(crate) fn did_you_mean(self, near_miss: Option<&str>) -> Self {
        match near_miss {
            Some(word) => self.help(format!("did you mean `{word}`?")),
            None => self,
        }
    }

    pub(crate) fn also(mut self, at: &At<'_>, label: &'static str) -> Self {
        self.places.push((Arc::clone(at.file), at.place(), Some(label)));
        self
    }

    pub(crate) fn also_span(mut self, file: &Arc<File>, span: Range<usize>, label: &'static str) -> Self {
        self.places.push((Arc::clone(file), Place::Span(span), Some(label)));
        self
    }

    /// Silences later problems at `at`, as when a key is missing only because it is misspelt.
    pub(crate) fn explains(mut self, at: &At<'_>) -> Self {
        if let Place::Path { steps, .. } = at.place() {
            self.explains.push(steps);
        }
        self
    }
}

/// Words in backticks, with commas between.
pub(crate) fn quoted(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().take(30).map(|word| format!("`{}`", word.as_ref())).collect::<Vec<_>>().join(", ")
}

fn shortened(text: String) -> String {
    match text.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

#[derive(Debug, Default, Clone)]
pub(crate) struct Report {
    problems: Vec<Problem>,
    explained: HashSet<(String, Vec<String>)>,
    errors: usize,
    warnings: usize,
    /// Errors raised, whether or not they were kept.
    raised: usize,
    comparisons: usize,
}

impl Report {
    pub(crate) fn push(&mut self, problem: Problem) {
        let is_error = problem.diagnostic.severity == Severity::Error;
        self.raised += usize::from(is_error);
        let file = &problem.diagnostic.file;
        if let Some((_, Place::Path { steps, .. }, _)) = problem.places.first()
            && self.explained.contains(&(file.clone(), steps.clone()))
        {
            return;
        }
        let count = if is_error { &mut self.errors } else { &mut self.warnings };
        *count += 1;
        if *count <= MAX_PROBLEMS {
            self.explained.extend(problem.explains.iter().map(|steps| (file.clone(), steps.clone())));
            self.problems.push(problem);
        }
    }

    /// Takes in the problems of a report that was filled on another thread.
    pub(crate) fn absorb(&mut self, other: Self) {
        other.problems.into_iter().for_each(|problem| self.push(problem));
        self.errors += other.errors.saturating_sub(MAX_PROBLEMS);
    }

    /// Grows with every error, so that comparing it before and after a step shows whether the step failed.
    pub(crate) fn errors_raised(&self) -> usize {
        self.raised
    }

    /// The candidate that `word` most likely misspells.
    pub(crate) fn near_miss<'c>(&mut self, word: &str, among: impl IntoIterator<Item = &'c str>) -> Option<&'c str> {
        let word = word.trim().to_lowercase();
        let tolerance = (word.len() / 3).clamp(1, 3);
        let candidates = among.into_iter().take(MAX_COMPARISONS - self.comparisons).inspect(|_| self.comparisons += 1);
        let plausible = candidates.filter(|candidate| candidate.len().abs_diff(word.len()) <= tolerance);
        let (distance, best) = plausible.map(|candidate| (strsim::osa_distance(&word, candidate), candidate)).min()?;
        (distance <= tolerance).then_some(best)
    }

    pub(crate) fn finish(self) -> Diagnostics {
        let files: HashMap<&str, &File> =
            self.problems.iter().flat_map(|problem| &problem.places).map(|(file, ..)| (&*file.path, &**file)).collect();
        let maps: HashMap<&str, SourceMap<'_>> =
            files.into_iter().map(|(path, file)| (path, SourceMap::new(file))).collect();

        let mut diagnostics = Vec::new();
        for problem in &self.problems {
            let mut diagnostic = problem.diagnostic.clone();
            for (file, place, label) in &problem.places {
                let map = &maps[&*file.path];
                let span = map.span(place);
                let (start, end) = (map.position(span.start), map.position(span.end));
                if diagnostic.marks.is_empty() {
                    (diagnostic.line, diagnostic.column) = (start.line, start.column);
                }
                diagnostic.marks.push(Mark { file: Arc::clone(file), span, start, end, label: *label });
            }
            diagnostics.push(diagnostic);
        }
        diagnostics.sort_by(|a, b| (&a.file, a.line, a.column).cmp(&(&b.file, b.line, b.column)));
        if self.errors > MAX_PROBLEMS {
            let message = format!("stopped after {MAX_PROBLEMS} errors; fix these to see the rest");
            diagnostics.push(Problem::in_file("limit", crate::source::SETTINGS, message).diagnostic);
        }
        Diagnostics { diagnostics }
    }
}

/// Finds line numbers without counting from the top each time.
pub(crate) struct Lines(Vec<usize>);

impl Lines {
    pub(crate) fn new(text: &str) -> Self {
        Self(std::iter::once(0).chain(text.match_indices('\n').map(|(newline, _)| newline + 1)).collect())
    }

    pub(crate) fn number(&self, offset: usize) -> usize {
        self.0.partition_point(|&start| start <= offset)
    }
}

struct SourceMap<'a> {
    text: &'a str,
    lines: Lines,
    root: DeValue<'a>,
}

impl<'a> SourceMap<'a> {
    fn new(file: &'a File) -> Self {
        let root = DeValue::Table(DeTable::parse_recoverable(&file.text).0.into_inner());
        Self { text: &file.text, lines: Lines::new(&file.text), root }
    }

    fn span(&self, place: &Place) -> Range<usize> {
        let span = match place {
            Place::Span(span) => span.clone(),
            Place::Path { steps, on_key } => self.follow(steps, *on_key),
        };
        self.text.floor_char_boundary(span.start)..self.text.ceil_char_boundary(span.end.max(span.start))
    }

    /// Goes as far along the path as the file does.
    fn follow(&self, steps: &[String], on_key: bool) -> Range<usize> {
        let (mut node, mut span) = (&self.root, 0..0);
        for (depth, step) in steps.iter().enumerate() {
            let child = match node {
                DeValue::Table(table) => match table.get_key_value(step.as_str()) {
                    Some((key, _)) if on_key && depth + 1 == steps.len() => return key.span(),
                    found => found.map(|(_, value)| value),
                },
                DeValue::Array(items) => step.parse().ok().and_then(|nth: usize| items.get(nth)),
                _ => None,
            };
            let Some(child) = child else { break };
            (node, span) = (child.get_ref(), child.span());
        }
        span
    }

    fn position(&self, offset: usize) -> Position {
        let line = self.lines.number(offset);
        Position { line, column: 1 + self.text[self.lines.0[line - 1]..offset].chars().count() }
    }
}
