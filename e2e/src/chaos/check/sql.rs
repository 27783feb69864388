//! What the PostgreSQL target logged, set against the trail.

use std::collections::HashMap;

use serde_json::Value;

/// How the statements begin that a worker sends for itself. The load sends none like them.
const WORKERS_OWN: [&str; 4] = [
    "set local search_path = pg_catalog;",
    "select pg_catalog.pg_backend_pid()",
    "set client_connection_check_interval",
    "select pg_terminate_backend(",
];

/// A line of the server's log: `SECONDS.MILLISECONDS LOG:  statement: select 'USER', ...`.
pub(super) struct Statement<'a> {
    pub(super) ran_ms: i64,
    pub(super) user: &'a str,
    text: &'a str,
}

/// The statements that people ran. A line that cannot be read is kept as it is.
pub(super) fn logged(log: &str) -> Vec<Result<Statement<'_>, &str>> {
    let statements = log.lines().filter_map(|line| Some((line, line.split_once(" LOG:  statement: ")?)));
    let theirs = statements.filter(|(_, (_, text))| !WORKERS_OWN.iter().any(|own| text.starts_with(own)));
    theirs.map(|(line, (time, text))| Statement::read(time, text).ok_or(line)).collect()
}

/// Each statement that ran must be in the trail, whole, under its user, and as many times as it ran.
pub(super) fn unrecorded<'a>(
    statements: &[Result<Statement, &str>],
    events: impl Iterator<Item = &'a Value>,
) -> Vec<String> {
    let mut stored = stored(events);
    let mut found = Vec::new();
    for statement in statements {
        match statement {
            Err(line) => found.push(format!("PostgreSQL ran a statement that names nobody: {line:.200}")),
            Ok(Statement { user, text, .. }) => match stored.get_mut(&(user.to_string(), text.to_string())) {
                Some(left @ 1..) => *left -= 1,
                _ => found.push(format!("PostgreSQL ran a statement of {user} that is not in the trail: {text:.200}")),
            },
        }
    }
    found
}

/// How many times the trail has each user's each text, with its parts joined.
fn stored<'a>(events: impl Iterator<Item = &'a Value>) -> HashMap<(String, String), usize> {
    let mut stored = HashMap::new();
    let mut unfinished = HashMap::<_, String>::new();
    for event in events {
        for query in event["queries"].as_array().into_iter().flatten().filter(|query| query["action"] == "query") {
            let text = unfinished.entry(event["session"].as_str()).or_default();
            text.push_str(query["text"].as_str().unwrap_or_default());
            if query["part"] == query["parts"] {
                let user = event["user"].as_str().unwrap_or_default().to_owned();
                *stored.entry((user, std::mem::take(text))).or_default() += 1;
            }
        }
    }
    stored
}

impl<'a> Statement<'a> {
    fn read(time: &str, text: &'a str) -> Option<Self> {
        let (user, _) = text.strip_prefix("select '")?.split_once('\'')?;
        Some(Self { ran_ms: time.replace('.', "").parse().ok()?, user, text })
    }
}
