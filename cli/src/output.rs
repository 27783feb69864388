//! Printing results: tables for people, JSON for programs, and no one's text as a terminal's commands.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use serde_json::Value;

const BOLD: Style = Style::new().bold();
const ERROR: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    #[value(alias = "table")]
    Human,
    Json,
}

/// The `--format` of a command that lists things.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Listing {
    #[arg(long, value_enum, default_value_t)]
    pub(crate) format: Format,
}

impl Listing {
    /// Prints `items` as a JSON list, or as a table under `headings`. With no item, a person is told `if_empty`.
    pub(crate) fn print<T, const N: usize>(
        self,
        items: &[T],
        to_json: impl Fn(&T) -> Value,
        headings: [&str; N],
        to_row: impl Fn(&T) -> [String; N],
        if_empty: &str,
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Json => json(&items.iter().map(to_json).collect::<Value>()),
            Format::Human if items.is_empty() => Ok(writeln!(io::stderr(), "{if_empty}")?),
            Format::Human => Ok(table(headings, items.iter().map(to_row))?),
        }
    }
}

/// `text` with whatever would steer a terminal, or reorder a line, spelled out as a JSON escape.
pub(crate) fn safe(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { shown.push_str(&format!("\\u{:04x}", u32::from(c))) } else { shown.push(c) }
    }
    shown
}

/// [`safe`], keeping line breaks.
pub(crate) fn safe_lines(text: &str) -> String {
    text.lines().map(safe).collect::<Vec<_>>().join("\n")
}

/// `text` as one word of a POSIX shell.
pub(crate) fn shell_word(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub(crate) fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", safe_lines(&serde_json::to_string_pretty(value)?))?)
}

pub(crate) fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> io::Result<()> {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { safe(&text) };
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows.map(|row| row.map(cell))).collect();
    let widths: [_; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max());
    let mut out = anstream::stdout().lock();
    for (index, row) in rows.iter().enumerate() {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.unwrap_or(0))).collect();
        let style = if index == 0 { BOLD } else { Style::new() };
        writeln!(out, "{style}{}{style:#}", line.trim_end())?;
    }
    Ok(())
}

pub(crate) fn error(error: &anyhow::Error) {
    anstream::eprintln!("{ERROR}error:{ERROR:#} {}", safe_lines(&format!("{error:#}")));
}

/// An instant from the wire, in RFC 3339 to the second.
pub(crate) fn time(ms: i64) -> String {
    Timestamp::from_millisecond(ms).map(|at| format!("{at:.0}")).unwrap_or_default()
}

pub(crate) fn labels(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// Parses an argument that [`labels`] could have printed.
pub(crate) fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_json_steers_no_terminal_and_means_the_same() {
        let value = Value::from("\u{1b}[2J \u{9b}0m \u{202e}gpj.exe é");
        let shown = safe(&value.to_string());
        assert_eq!(shown, r#""\u001b[2J \u009b0m \u202egpj.exe é""#);
        assert_eq!(serde_json::from_str::<Value>(&shown).unwrap(), value);
    }
}
