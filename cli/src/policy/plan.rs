//! `limen plan`, and a plan as people read it.

use std::io::{self, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use clap::Args;
use jiff::Timestamp;
use limen_compiler::plan::{Access, Direction, Edit, NO_PRINCIPAL, Object, Plan};
use limen_compiler::{Error, compile, instant};
use limen_snapshot::Resource;

use super::release::Unverified;
use super::{Input, count, validate};
use crate::cluster::Cluster;
use crate::output::{self, Format, safe};

const CHANGES: u8 = 2;
/// The most names in one list, and the most tables of one section. JSON has them all.
const SHOWN: usize = 12;

const HEADING: Style = Style::new().bold();
const GAIN: Style = AnsiColor::Green.on_default();
const LOSS: Style = AnsiColor::Red.on_default();
const EDIT: Style = AnsiColor::Yellow.on_default();

#[derive(Args)]
pub(crate) struct PlanArgs {
    /// Compare with this commit, offline, and not with the live cluster
    #[arg(long, value_name = "REV")]
    base: Option<String>,
    /// Compare decisions at this instant, such as 2031-01-31T00:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = instant)]
    at: Option<Timestamp>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Exit 2 if there are changes
    #[arg(long)]
    detailed_exitcode: bool,
    #[command(flatten)]
    input: Input,
}

impl PlanArgs {
    pub(super) fn run(self) -> Result<ExitCode> {
        let new = self.input.compile()?;
        let at = self.at.unwrap_or_else(Timestamp::now);
        let same_cluster = |old: &str| match old == new.cluster {
            true => Ok(()),
            false => Err(Error::OtherCluster { policy: new.cluster.clone(), other: old.to_owned() }),
        };
        let plan = if let Some(base) = &self.base {
            let old = compile(&self.input.dir.repo()?.source(base)?);
            let old = old.map_err(|errors| validate::refuse(&errors, &format!("the policy at `{base}`")))?;
            same_cluster(&old.cluster)?;
            Plan::new(&old, &new, at)
        } else {
            let live = Cluster::connect().and_then(|cluster| Unverified::new(cluster.live_release(false)?)?.contents());
            let live = live.context("cannot get the live release; to plan offline, pass `--base REV`")?;
            same_cluster(&live.head().manifest().cluster)?;
            Plan::new(&live, &new, at)
        };

        match self.format {
            Format::Human => show(&plan, &mut anstream::stdout().lock())?,
            Format::Json => output::json(&plan)?,
        }
        Ok(if self.detailed_exitcode && !plan.is_empty() { CHANGES.into() } else { ExitCode::SUCCESS })
    }
}

pub(super) fn show(plan: &Plan, out: &mut impl Write) -> io::Result<()> {
    if plan.is_empty() {
        return writeln!(out, "No changes.");
    }
    let (sensitive, other): (Vec<&Object>, Vec<&Object>) = plan.objects.iter().partition(|object| object.sensitive);
    show_objects("Sensitive changes", &sensitive, out)?;
    if !plan.access.is_empty() {
        writeln!(out, "{HEADING}Access{HEADING:#}")?;
        plan.access.iter().try_for_each(|block| show_access(block, out))?;
    }
    show_objects("Tables", &other, out)?;

    let total = |direction| -> usize {
        let blocks = plan.access.iter().filter(|block| block.change == direction);
        blocks.map(|block| block.who.len() * block.resources.len() * block.principals.len()).sum()
    };
    let (gained, lost) = (count(total(Direction::Gain), "permission"), total(Direction::Lose));
    let (tables, sensitive) = (count(plan.objects.len(), "table"), sensitive.len());
    writeln!(out, "{HEADING}Plan:{HEADING:#} {gained} gained, {lost} lost; {tables} changed, {sensitive} sensitive.")
}

fn show_access(block: &Access, out: &mut impl Write) -> io::Result<()> {
    let (style, sign, verb) = match block.change {
        Direction::Gain => (GAIN, '+', "gain"),
        Direction::Lose => (LOSS, '-', "lose"),
    };
    // Cut short, a list padded with harmless names would hide a new admin.
    let is_role = block.resources.iter().any(|name| name == Resource::LIMEN);
    let who = if is_role { safe(&block.who.join(", ")) } else { list(&block.who) };
    let agreement = if block.who.len() == 1 { "s" } else { "" };
    writeln!(out, "  {style}{sign} {who} {verb}{agreement}{style:#}")?;
    writeln!(out, "      on   {}", list(&block.resources))?;
    if block.principals != [NO_PRINCIPAL] {
        writeln!(out, "      as   {}", safe(&block.principals.join(", ")))?;
    }
    for rule in &block.rules {
        let when = if rule.before { "was" } else { "by" };
        writeln!(out, "      {when:<4} {} ({}:{})", safe(&rule.name), safe(&rule.file), rule.line)?;
    }
    writeln!(out)
}

/// Cuts each section short on its own, so that a thousand new hosts cannot push a new admin out of sight.
fn show_objects(heading: &str, objects: &[&Object], out: &mut impl Write) -> io::Result<()> {
    if objects.is_empty() {
        return Ok(());
    }
    writeln!(out, "{HEADING}{heading}{HEADING:#}")?;
    for section in objects.chunk_by(|a, b| a.name.split('.').next() == b.name.split('.').next()) {
        for object in section.iter().take(SHOWN) {
            let (style, sign) = match object.change {
                Edit::Add => (GAIN, '+'),
                Edit::Remove => (LOSS, '-'),
                Edit::Edit => (EDIT, '~'),
            };
            writeln!(out, "  {style}{sign}{style:#} {}", safe(&object.name))?;
        }
        if section.len() > SHOWN {
            writeln!(out, "    and {} more; `--format json` lists them", section.len() - SHOWN)?;
        }
    }
    writeln!(out)
}

fn list(names: &[String]) -> String {
    let shown = safe(&names[..names.len().min(SHOWN)].join(", "));
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}
