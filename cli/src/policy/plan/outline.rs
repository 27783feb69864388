//! A plan in words, with what applying it would do to the live cluster.

use limen_compiler::plan::outline::{Entry, Findings, Outline, Section, Sign};
use limen_compiler::words::{count, list};

use super::Report;
use super::live::{Impact, RECENT_DAYS, Refusal};

pub(super) fn of(Report { plan, impact, warnings, .. }: &Report) -> Outline {
    let totals = impact.as_ref().map(|Impact { sessions, components, .. }| {
        format!("{} and {} cut off", count(sessions.len(), "session"), count(components.len(), "component"))
    });
    plan.outline(Findings { warnings: warnings.clone(), sections: impact.iter().flat_map(sections).collect(), totals })
}

fn sections(Impact { sessions, components, unserved, refused }: &Impact) -> [Section; 4] {
    let refusal = |Refusal { user, resource, principal, reason }: &Refusal| {
        let principal = principal.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
        Entry::new(Sign::Minus, format!("{user} on {resource}{principal}")).with("why", reason)
    };
    let alike = components.chunk_by(|a, b| a.reason == b.reason).map(|alike| {
        let names = list(alike.iter().map(|component| &component.name));
        Entry::new(Sign::Minus, format!("{} {names}", alike[0].kind)).with("why", &alike[0].reason)
    });
    [
        Section::first("Sessions that would end", sessions.iter().map(|it| refusal(&it.refusal).with("id", &it.id))),
        Section::first("Components that would be cut off", alike.collect::<Vec<_>>().into_iter()),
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
