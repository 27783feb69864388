//! An access review's rows. Each is printed as it is found, since there may be many millions.

use std::collections::HashMap;
use std::io::{self, Write};

use limen_compiler::explain::Entitlement;
use limen_compiler::plan::NO_PRINCIPAL;
use limen_schemas::wire::Person;
use limen_snapshot::{Allowed, Subject};
use serde_json::{Value, json};

use crate::output;

const TABLE: [&str; 7] = ["WHO", "RESOURCE", "AS", "THROUGH", "RULE", "PLACE", "UNTIL"];
const CSV: [&str; 11] =
    ["who", "resource", "kind", "as", "chain", "rule", "file", "line", "until", "features", "max_duration_seconds"];

/// Those who have logged in, by address.
pub(super) type Logins = HashMap<String, Person>;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    #[value(alias = "table")]
    Human,
    Json,
    Csv,
}

struct Row<'a> {
    found: Entitlement<'a>,
    /// Only in a live review.
    logins: Option<&'a Logins>,
}

pub(super) fn print<'a>(
    found: impl Iterator<Item = Entitlement<'a>>,
    logins: Option<&'a Logins>,
    format: Format,
    if_empty: &str,
) -> io::Result<()> {
    let mut rows = found.map(|found| Row { found, logins }).peekable();
    let live = |heading| logins.map(|_| heading);
    match format {
        Format::Human if rows.peek().is_none() => writeln!(io::stderr(), "{if_empty}"),
        Format::Human => output::table(TABLE.into_iter().chain(live("LAST LOGIN")), rows.map(|row| row.for_table())),
        Format::Json => output::json_list(rows.map(|row| row.to_json())),
        Format::Csv => {
            let headings = CSV.into_iter().chain(live("last_login")).chain(live("idp_groups"));
            output::csv(headings, rows.map(|row| row.for_csv()))
        }
    }
}

impl Row<'_> {
    fn for_table(&self) -> Vec<String> {
        let Entitlement { who, resource, principal, allowed: Allowed { rule, .. }, chain } = &self.found;
        let through: Vec<String> = chain.0.iter().filter(|subject| subject != who).map(Subject::to_string).collect();
        let mut cells = vec![
            who.to_string(),
            resource.name.clone(),
            principal.unwrap_or_default().to_owned(),
            through.join(" > "),
            rule.name.clone(),
            format!("{}:{}", rule.file, rule.line),
            rule.until.map(|until| until.to_string()).unwrap_or_default(),
        ];
        if self.logins.is_some() {
            let never = if matches!(who, Subject::Bot(_)) { "" } else { "never" };
            cells.push(self.last_login().unwrap_or_else(|| never.to_owned()));
        }
        cells
    }

    fn for_csv(&self) -> Vec<String> {
        let Entitlement { who, resource, principal, allowed, chain } = &self.found;
        let mut cells = vec![
            who.to_string(),
            resource.name.clone(),
            resource.kind().to_string(),
            principal.unwrap_or_default().to_owned(),
            chain.to_string(),
            allowed.rule.name.clone(),
            allowed.rule.file.clone(),
            allowed.rule.line.to_string(),
            allowed.rule.until.map(|until| until.to_string()).unwrap_or_default(),
            allowed.features.names().collect::<Vec<_>>().join(" "),
            allowed.max_duration.as_secs().to_string(),
        ];
        if self.logins.is_some() {
            cells.extend([self.last_login().unwrap_or_default(), self.idp_groups().join(", ")]);
        }
        cells
    }

    fn to_json(&self) -> Value {
        let Entitlement { who, resource, principal, allowed, chain } = &self.found;
        let mut row = json!({
            "who": who.to_string(),
            "resource": resource.name,
            "kind": resource.kind(),
            "as": principal.unwrap_or(NO_PRINCIPAL),
            "chain": chain,
            "rule": allowed.rule.name,
            "file": allowed.rule.file,
            "line": allowed.rule.line,
            "until": allowed.rule.until,
            "features": allowed.features.names().collect::<Value>(),
            "max_duration_seconds": allowed.max_duration.as_secs(),
        });
        if self.logins.is_some() {
            row["last_login"] = self.last_login().into();
            row["idp_groups"] = self.idp_groups().into();
        }
        row
    }

    fn person(&self) -> Option<&Person> {
        let Subject::Address(address) = self.found.who else { return None };
        self.logins?.get(address)
    }

    fn last_login(&self) -> Option<String> {
        self.person().map(|person| output::time(person.last_login_ms))
    }

    fn idp_groups(&self) -> &[String] {
        self.person().map_or(&[], |person| &person.idp_groups)
    }
}
