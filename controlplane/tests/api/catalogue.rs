//! `docs/audit.md` lists every type of event with its fields. Here that list meets the code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use serde_json::Value;

type Names = BTreeSet<String>;

const MANUAL: &str = include_str!("../../../docs/audit.md");
const PROTO: &str = concat!(
    include_str!("../../../schemas/proto/event.proto"),
    include_str!("../../../schemas/proto/event_kubernetes.proto"),
    include_str!("../../../schemas/proto/event_postgres.proto"),
    include_str!("../../../schemas/proto/event_ssh.proto"),
);

/// Any event may have these.
const COMMON: [&str; 11] = [
    "seq",
    "id",
    "time",
    "type",
    "prev",
    "truncated",
    "reporter",
    "reporter_id",
    "skipped",
    "console_proxy_id",
    "console_client",
];

/// What the manual's shorthands stand for.
const SESSION: [&str; 5] = ["session", "user", "resource", "host", "as"];
const COMPONENT: [&str; 4] = ["component", "name", "kind", "grant"];
const JOB: [&str; 5] = ["job", "certificate", "attempt", "worker", "worker_id"];

/// From the last column of each table of types, leaving out what is in parentheses.
static DOCUMENTED: LazyLock<BTreeMap<String, Names>> = LazyLock::new(|| {
    let (mut types, mut section, mut header) = (BTreeMap::<_, Names>::new(), "", "");
    for line in MANUAL.lines() {
        section = line.strip_prefix("## ").unwrap_or(section);
        header = if line.starts_with("| ") && !line.starts_with("| `") { line } else { header };
        let cells: Vec<_> = line.split(" | ").collect();
        let ([kinds, _, fields], true) = (&cells[..], line.starts_with("| `") && header.starts_with("| Type")) else {
            continue;
        };
        let mut names: Names = fields.split(['(', ')']).step_by(2).flat_map(|text| between(text, '`')).collect();
        names.extend(SESSION.iter().filter(|_| section == "Sessions").map(ToString::to_string));
        names.extend(COMPONENT.iter().filter(|_| fields.contains("he component")).map(ToString::to_string));
        names.extend(JOB.iter().filter(|_| fields.contains("The job")).map(ToString::to_string));
        between(kinds, '`').for_each(|kind| types.entry(kind).or_default().extend(names.clone()));
    }
    types
});

/// Every event that any test here reads goes through this.
#[track_caller]
pub(crate) fn assert_documented(event: &Value) {
    let fields = event.as_object().unwrap().keys().map(String::as_str);
    assert_listed(event["type"].as_str().unwrap(), fields);
}

#[track_caller]
fn assert_listed<'a>(kind: &str, fields: impl Iterator<Item = &'a str>) {
    let listed = DOCUMENTED.get(kind).unwrap_or_else(|| panic!("docs/audit.md lacks the type `{kind}`"));
    for field in fields {
        assert!(listed.contains(field) || COMMON.contains(&field), "docs/audit.md lacks `{field}` in `{kind}`");
    }
}

fn between(text: &str, quote: char) -> impl Iterator<Item = String> {
    text.split(quote).skip(1).step_by(2).map(str::to_owned)
}

/// The string that follows each `call`, where one does, and the text after it.
fn arguments<'a>(code: &'a str, call: &str) -> Vec<(&'a str, &'a str)> {
    code.split(call).skip(1).filter_map(|rest| rest.trim_start().strip_prefix('"')?.split_once('"')).collect()
}

/// The fields that `code` adds to events.
fn added(code: &str) -> impl Iterator<Item = &str> {
    [".with(", ".with_time(", ".only("].into_iter().flat_map(|call| arguments(code, call)).map(|(field, _)| field)
}

/// The control plane's files that deal in events, without their unit tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return path.read_dir().unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let code = text
        .split("#[cfg(test)]")
        .next()
        .filter(|code| ["Event", ".event(", ".audit(", "Read::new("].iter().any(|it| code.contains(it)));
    code.unwrap_or_default().to_owned()
}

#[test]
fn the_manual_and_the_code_have_the_same_events() {
    let code = code(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut types = Names::from(["worker.enroll".into(), "proxy.enroll".into()]);
    assert!(code.contains(r#"Event::new(format!("{}.enroll""#));
    let mut fields: Names = added(&code).map(str::to_owned).collect();

    // What a function adds to an event that it makes is listed for that type.
    for (kind, rest) in ["Event::new(", ".event(", ".describe("].iter().flat_map(|call| arguments(&code, call)) {
        let ends = ["\n}\n", "\n    }\n", "Event::new(", ".event("].map(|end| rest.find(end).unwrap_or(rest.len()));
        assert_listed(kind, added(&rest[..ends.into_iter().min().unwrap()]));
        types.insert(kind.into());
    }
    // An event that is a message of the protocol has exactly that message's fields.
    for (kind, _) in arguments(&code, "Self::of(") {
        let variant = PROTO.split_once(&format!(" {} = ", kind.replace('.', "_"))).unwrap().0;
        let message = PROTO.split_once(&format!("message {} {{", variant.rsplit(' ').next().unwrap())).unwrap().1;
        let lines = message.split('}').next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
        let names = lines.filter_map(|line| line.split_once(" = ")?.0.rsplit(' ').next());
        let names: Names = names.chain(SESSION).filter(|name| !COMMON.contains(name)).map(str::to_owned).collect();
        assert_listed(kind, names.iter().map(String::as_str));
        assert!(names.is_superset(&DOCUMENTED[kind]), "`{kind}` has only {names:?}");
        fields.extend(names);
        types.insert(kind.into());
    }
    assert_eq!(types, DOCUMENTED.keys().cloned().collect());
    let listed: Names = DOCUMENTED.values().flatten().cloned().collect();
    let unmatched =
        Vec::from_iter(fields.symmetric_difference(&listed).filter(|name| !COMMON.contains(&name.as_str())));
    assert!(unmatched.is_empty(), "only one of docs/audit.md and the code has {unmatched:?}");
}
