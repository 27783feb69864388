//! `limen check`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use jiff::Timestamp;
use limen_compiler::instant;
use limen_compiler::plan::NO_PRINCIPAL;
use limen_snapshot::{Decision, Identity, Kind, Policy, Rule};
use serde::Deserialize;
use serde_json::json;

use super::{Input, count};
use crate::output::{self, Format, safe};

const DENIED: u8 = 2;
const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Args)]
#[command(after_help = "Exits 0 if the request is allowed, 2 if it is denied, and 1 on an error.")]
pub(crate) struct Check {
    /// An address, or bot:GRANT
    #[arg(required_unless_present = "batch")]
    user: Option<String>,
    /// What they ask for; a tcp resource takes no AS@
    #[arg(value_name = "[AS@]RESOURCE", required_unless_present = "batch")]
    target: Option<String>,
    /// One of the person's groups at the identity provider
    #[arg(long = "idp-group", value_name = "GROUP")]
    idp_groups: Vec<String>,
    /// Decide at this instant, such as 2031-01-31T00:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = instant)]
    at: Option<Timestamp>,
    /// Decide each JSON line of standard input: {"user","idp_groups","resource","as","at"}
    #[arg(long, conflicts_with_all = ["user", "target", "idp_groups", "format"])]
    batch: bool,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    input: Input,
}

impl Check {
    pub(super) fn run(self) -> Result<ExitCode> {
        let policy = self.input.compile()?.policy;
        let at = self.at.unwrap_or_else(Timestamp::now);
        let Some((user, target)) = self.user.zip(self.target) else { return batch(&policy, at) };

        let who = Identity::parse(&user, self.idp_groups)?;
        if let Identity::Bot { grant } = &who {
            ensure!(policy.grant(grant).is_some(), "the policy has no grant `{grant}`");
        }
        let (principal, name) = target.rsplit_once('@').map_or((None, &*target), |(login, name)| (Some(login), name));
        let resource = policy.resource(name).with_context(|| format!("the policy has no resource `{name}`"))?;
        match (principal, resource.kind()) {
            (None | Some(NO_PRINCIPAL), Kind::Tcp) => {}
            (Some(_), Kind::Tcp) => bail!("`{name}` is a tcp resource, which has no principal; ask for `{name}` alone"),
            (None, _) => match policy.principals(&who, resource, at).join(", ") {
                none if none.is_empty() => bail!("say as whom, as in `AS@{name}`; {who} has no principal there"),
                some => bail!("say as whom, as in `AS@{name}`; {who} may be: {some}"),
            },
            (Some(_), _) => {}
        }

        let decision = policy.decide(&who, resource, principal, at);
        match self.format {
            Format::Human => writeln!(io::stdout(), "{}", explain(decision, &who, &safe(&target)))?,
            Format::Json => output::json(&details(decision))?,
        }
        Ok(if decision.is_allowed() { ExitCode::SUCCESS } else { DENIED.into() })
    }
}

fn explain(decision: Decision<'_>, who: &Identity, target: &str) -> String {
    let cite = |rule: &Rule| format!("{} ({}:{})", rule.name, safe(&rule.file), rule.line);
    match decision {
        Decision::Allow(allowed) => {
            let features: Vec<_> = allowed.features.names().collect();
            format!(
                "allowed: {who} to {target}\n  rule          {}\n  features      {}\n  max duration  {}",
                cite(allowed.rule),
                if features.is_empty() { "none".to_owned() } else { features.join(", ") },
                humantime::format_duration(allowed.max_duration),
            )
        }
        Decision::Denied(rule) => format!("denied: {who} to {target}\n  rule  {}", cite(rule)),
        Decision::NoRule => format!("denied: {who} to {target}\n  no rule allows it"),
    }
}

fn details(decision: Decision<'_>) -> serde_json::Value {
    let rule = decision.rule();
    let mut details = json!({
        "allow": decision.is_allowed(),
        "rule": rule.map(|rule| &rule.name),
        "file": rule.map(|rule| &rule.file),
        "line": rule.map(|rule| rule.line),
    });
    if let Decision::Allow(allowed) = decision {
        details["features"] = allowed.features.names().collect();
        details["max_duration_seconds"] = allowed.max_duration.as_secs().into();
    }
    details
}

/// A misspelt `idp_groups` could lift a deny, so unknown fields are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `user`, `resource` and `as`")]
struct Request {
    user: String,
    idp_groups: Option<Vec<String>>,
    resource: String,
    #[serde(rename = "as")]
    principal: Option<String>,
    at: Option<String>,
}

/// Answers each request on a line of its own, a bad one with a refusal, so that the two streams stay in step.
fn batch(policy: &Policy, now: Timestamp) -> Result<ExitCode> {
    let mut input = BufReader::with_capacity(64 << 10, io::stdin());
    let mut output = BufWriter::new(io::stdout().lock());
    let (mut bad, mut first_error) = (0, None);
    for number in 1u64.. {
        // A program that waits for each answer before it asks again must get it.
        if input.buffer().is_empty() {
            output.flush()?;
        }
        let mut line = String::new();
        let read = input.by_ref().take(MAX_LINE_BYTES + 1).read_line(&mut line);
        if read.with_context(|| format!("cannot read line {number}"))? == 0 {
            break;
        }
        ensure!(line.len() as u64 <= MAX_LINE_BYTES, "line {number} is longer than 1 MiB, which is the limit");
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        let answer = match answer(policy, line, now) {
            Ok(decision) => json!({ "allow": decision.is_allowed(), "rule": decision.rule().map(|rule| &rule.name) }),
            Err(error) => {
                bad += 1;
                first_error.get_or_insert_with(|| format!("line {number}: {error}"));
                json!({ "allow": false, "rule": null, "error": safe(&error.to_string()) })
            }
        };
        writeln!(output, "{answer}")?;
    }
    output.flush()?;
    first_error.map_or(Ok(ExitCode::SUCCESS), |first| Err(anyhow!("could not read {}; {first}", count(bad, "request"))))
}

fn answer<'a>(policy: &'a Policy, line: &str, now: Timestamp) -> Result<Decision<'a>> {
    let request: Request = serde_json::from_str(line)?;
    let who = Identity::parse(&request.user, request.idp_groups.unwrap_or_default())?;
    let at = request.at.as_deref().map_or(Ok(now), instant)?;
    let Some(resource) = policy.resource(&request.resource) else { return Ok(Decision::NoRule) };
    ensure!(request.principal.is_some() || resource.kind() == Kind::Tcp, "missing field `as`");
    Ok(policy.decide(&who, resource, request.principal.as_deref().filter(|&name| name != NO_PRINCIPAL), at))
}
