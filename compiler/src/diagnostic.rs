//! What the compiler tells a policy's author, for people and for programs.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

use crate::source::File;

/// A terminal is no place for more.
const MAX_RENDERED: usize = 100;

/// Errors and warnings, in order of file and place.
#[derive(Clone, Default, Serialize)]
pub struct Diagnostics {
    pub(crate) diagnostics: Vec<Diagnostic>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub code: &'static str,
    pub message: String,
    pub help: Option<String>,
    pub file: String,
    /// From 1. A problem with a whole file is at line 1, column 1.
    pub line: usize,
    /// From 1, in characters.
    pub column: usize,
    /// A request that shows the problem, such as one that breaks a guardrail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub witness: Option<serde_json::Value>,
    /// The place itself, then any others that explain it.
    #[serde(skip)]
    pub(crate) marks: Vec<Mark>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Clone)]
pub(crate) struct Mark {
    pub(crate) file: Arc<File>,
    pub(crate) span: Range<usize>,
    pub(crate) label: Option<&'static str>,
}

impl Diagnostics {
    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.diagnostics.iter()
    }

    pub fn errors(&self) -> usize {
        self.iter().filter(|diagnostic| diagnostic.severity == Severity::Error).count()
    }

    pub fn warnings(&self) -> usize {
        self.diagnostics.len() - self.errors()
    }

    /// Each with its source line underlined, in ANSI colours. `Display` is the same without them.
    pub fn styled(&self) -> String {
        self.render(&Renderer::styled())
    }

    fn render(&self, renderer: &Renderer) -> String {
        // Warnings come first so that errors end up beside the prompt, and are the first to be left out.
        let (errors, warnings): (Vec<_>, Vec<_>) = self.iter().partition(|each| each.severity == Severity::Error);
        let warnings = warnings.iter().take(MAX_RENDERED.saturating_sub(errors.len()));
        let shown = warnings.chain(errors.iter().take(MAX_RENDERED));
        let mut blocks: Vec<String> = shown.map(|diagnostic| renderer.render(&[diagnostic.group()])).collect();
        if let hidden @ 1.. = self.diagnostics.len() - blocks.len() {
            blocks.push(format!("and {hidden} more; `limen validate --format json` lists them"));
        }
        blocks.join("\n\n")
    }
}

impl Diagnostic {
    fn group(&self) -> Group<'_> {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let mut group = Group::with_title(level.primary_title(printable(&self.message)).id(self.code));
        if self.marks.is_empty() {
            group = group.element(Origin::path(printable(&self.file)));
        }
        for (nth, mark) in self.marks.iter().enumerate() {
            let kind = if nth == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
            group = group.element(mark.snippet(kind));
        }
        group.elements(self.help.iter().map(|help| Level::HELP.message(printable(help))))
    }
}

impl Mark {
    fn snippet(&self, kind: AnnotationKind) -> Snippet<'_, annotate_snippets::Annotation<'_>> {
        let text = &self.file.text;
        let start = text[..self.span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let end = text[self.span.start..].find('\n').map_or(text.len(), |newline| self.span.start + newline);
        // The renderer disarms C0 controls but not C1, which have two bytes like their stand-in.
        let line = text[start..end].replace(|c| matches!(c, '\u{80}'..='\u{9f}'), "\u{bf}");
        Snippet::source(line)
            .path(printable(&self.file.path))
            .line_start(1 + text[..start].matches('\n').count())
            .annotation(kind.span(self.span.start - start..self.span.end.min(end) - start).label(self.label))
    }
}

/// Whether `c` shows as nothing, or as an ordinary space that it is not.
pub(crate) fn is_invisible(c: char) -> bool {
    let is_format = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
    let is_blank = c.is_whitespace() || c.is_control() || is_format || c == '\u{feff}';
    is_blank && c != ' ' && c != '\t'
}

/// Escapes whatever could move a terminal's cursor or hide in plain sight.
pub(crate) fn printable(text: &str) -> String {
    let escape = |c: char| if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Renderer::plain()))
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Diagnostics {}
