//! A plan in words, most important first, and not yet fit for any medium.

use limen_compiler::plan::{Direction, Plan};
use limen_compiler::prove::Witness;
use limen_snapshot::Resource;

use super::live::{Impact, RECENT_DAYS, Refusal};
use super::{Report, access, tables};

/// The most names in one list.
const NAMED: usize = 8;
/// The most entries in a section that is not sensitive.
const ENTRIES: usize = 200;
/// The most examples of widening under one heading.
const EXAMPLES: usize = 20;

/// Only entries may hold text that came from a policy or a cluster.
pub(super) struct Outline {
    pub(super) sections: Vec<Section>,
    /// `None` if nothing changes.
    pub(super) totals: Option<String>,
}

pub(super) struct Section {
    pub(super) title: String,
    pub(super) entries: Vec<Entry>,
    /// How many more there are.
    pub(super) omitted: usize,
}

pub(super) struct Entry {
    pub(super) sign: Sign,
    pub(super) head: String,
    pub(super) details: Vec<(String, String)>,
}

#[derive(Clone, Copy)]
pub(super) enum Sign {
    Plus,
    Minus,
    Edit,
    Alert,
}

pub(super) fn of(report: &Report) -> Outline {
    let blocks = access::merged(&report.plan.access);
    let (roles, others): (Vec<_>, Vec<_>) =
        blocks.iter().partition(|block| block.resources.binary_search_by_key(&Resource::LIMEN, String::as_str).is_ok());

    let mut sections = vec![
        Section::whole("Warnings", report.warnings.iter().map(|warning| Entry::new(Sign::Alert, warning))),
        Section::whole("Sensitive changes", tables::entries(&report.objects(true))),
        Section::whole("Limen roles", roles.into_iter().map(|block| access::role_entry(&report.plan, block))),
    ];
    let [latent, in_groups, example] = widening(&report.plan);
    let access = Section::first("Access", others.into_iter().map(|block| access::entry(&report.plan, block)));
    sections.extend([latent, in_groups, access, example]);
    sections.extend(report.impact.iter().flat_map(impact));
    sections.push(Section::first("Tables", tables::entries(&report.objects(false)).into_iter()));
    sections.retain(|section| !section.entries.is_empty());
    Outline { sections, totals: (!report.plan.is_empty()).then(|| totals(report)) }
}

fn widening(plan: &Plan) -> [Section; 3] {
    let (latent, now): (Vec<_>, Vec<_>) = plan.unseen.iter().partition(|witness| witness.is_latent());
    let (in_groups, mut others): (Vec<_>, Vec<_>) = now.into_iter().partition(|it| !it.idp_groups.is_empty());
    others.extend(plan.widens.iter().filter(|witness| !plan.unseen.contains(witness)));
    let section = |title, witnesses: Vec<&Witness>| {
        let shown = witnesses.iter().take(EXAMPLES).map(|witness| access::example(plan, witness));
        let more = witnesses.get(EXAMPLES..).filter(|rest| !rest.is_empty()).map(|rest| {
            let rules: Vec<_> = rest.iter().map(|witness| &witness.rule).collect();
            Entry::new(Sign::Plus, format!("and {} more, through {}", number(rest.len()), list(&rules)))
        });
        Section::whole(title, shown.chain(more))
    };
    [
        section("The rules widen, though no host or person hits that yet", latent),
        section("The rules widen for people in these groups", in_groups),
        section("An example of what is newly possible", others),
    ]
}

fn impact(Impact { sessions, components, unserved, refused }: &Impact) -> [Section; 4] {
    let refusal = |Refusal { user, resource, principal, reason }: &Refusal| {
        let principal = principal.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
        Entry::new(Sign::Minus, format!("{user} on {resource}{principal}")).with("why", reason)
    };
    let alike = components.chunk_by(|a, b| a.reason == b.reason).map(|alike| {
        let names: Vec<_> = alike.iter().map(|component| &component.name).collect();
        Entry::new(Sign::Minus, format!("{} {}", alike[0].kind, list(&names))).with("why", &alike[0].reason)
    });
    [
        Section::first("Sessions that would end", sessions.iter().map(|it| refusal(&it.refusal).with("id", &it.id))),
        Section::first("Components that would be cut off for good", alike.collect::<Vec<_>>().into_iter()),
        Section::whole(
            "Resources left with no connected worker",
            (!unserved.is_empty()).then(|| Entry::new(Sign::Alert, list(unserved))),
        ),
        Section::first(
            &format!("Access used in the last {RECENT_DAYS} days that would be refused"),
            refused.iter().map(|it| refusal(&it.refusal).with("used", &it.last_used)),
        ),
    ]
}

fn totals(report: &Report) -> String {
    let gained = count(report.permissions(Direction::Gain), "permission");
    let lost = number(report.permissions(Direction::Lose));
    let (tables, sensitive) = (count(report.plan.objects.len(), "table"), number(report.objects(true).len()));
    let mut totals = format!("{gained} gained, {lost} lost; {tables} changed, {sensitive} sensitive");
    if report.plan.widens.is_some() {
        totals += "; the rules widen";
    }
    if let Some(Impact { sessions, components, .. }) = &report.impact {
        totals +=
            &format!("; {} and {} cut off", count(sessions.len(), "session"), count(components.len(), "component"));
    }
    totals + "."
}

impl Section {
    fn whole(title: &str, entries: impl IntoIterator<Item = Entry>) -> Self {
        Self { title: title.to_owned(), entries: entries.into_iter().collect(), omitted: 0 }
    }

    fn first(title: &str, entries: impl ExactSizeIterator<Item = Entry>) -> Self {
        Self { omitted: entries.len().saturating_sub(ENTRIES), ..Self::whole(title, entries.take(ENTRIES)) }
    }
}

impl Entry {
    pub(super) fn new(sign: Sign, head: impl Into<String>) -> Self {
        Self { sign, head: head.into(), details: Vec::new() }
    }

    pub(super) fn with(mut self, label: &str, text: impl Into<String>) -> Self {
        self.details.push((label.to_owned(), text.into()));
        self
    }
}

/// `a, b, c`, or the first few `and 4,997 more`.
pub(super) fn list(names: &[impl AsRef<str>]) -> String {
    let shown = if names.len() > NAMED { NAMED / 2 } else { names.len() };
    let text = names[..shown].iter().map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if shown < names.len() { format!("{text} and {} more", number(names.len() - shown)) } else { text }
}

/// `1 rule`, `2,000 rules`.
pub(super) fn count(n: usize, noun: &str) -> String {
    format!("{} {noun}{}", number(n), if n == 1 { "" } else { "s" })
}

pub(super) fn number(n: usize) -> String {
    indicatif::HumanCount(n as u64).to_string()
}
