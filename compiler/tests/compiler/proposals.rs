//! The TOML that asks for access.

use std::time::Duration;

use limen_compiler::plan::{Direction, Plan};
use limen_compiler::{Proposal, instant};
use limen_snapshot::{Identity, Kind};

use crate::with_base;

fn ask(who: &str, kind: Kind, resource: &str, principal: &str, reason: &str) -> Result<String, String> {
    let (who, now) = (Identity::parse(who, Vec::new()).unwrap(), instant("2030-06-01T00:00:00.25Z").unwrap());
    let proposal = Proposal { who: &who, kind, resource, principal, reason, until: now + Duration::from_hours(8) };
    proposal.toml(now).map_err(|invalid| invalid.to_string())
}

#[test]
fn a_proposal_compiles_and_grants_one_thing_until_its_time() {
    let long = format!("{}@example.com", "long.".repeat(20));
    for (who, kind, resource, principal, reason) in [
        ("bob@example.com", Kind::Postgres, "db", "app", ""),
        ("_o'neil\\@example.com", Kind::Postgres, "db", "a\"b'c\\", "\"\"\" ''' ] [allow.x] # <b>"),
        (&long, Kind::Tcp, "cache", "-", "INC-1"),
        ("bob@example.com", Kind::Limen, "limen", "auditor", "révision"),
    ] {
        let text = ask(who, kind, resource, principal, reason).unwrap();
        let [old, new] = ["", &text].map(|text| with_base(text).unwrap_or_else(|errors| panic!("{text}{errors}")));
        let plan = |at| Plan::new(&old, &new, instant(at).unwrap());
        let [block] = &plan("2030-06-01T07:59:59Z").access[..] else { panic!("{text}") };
        assert_eq!(block.change, Direction::Gain);
        let resources = Vec::from_iter(block.resources.iter().map(String::from));
        assert_eq!([&block.who[..], &resources[..], &block.principals[..]], [[who], [resource], [principal]]);
        assert!(plan("2030-06-01T08:00:00Z").widens.is_none(), "{text}");
    }
}

#[test]
fn what_would_not_compile_or_would_grant_more_is_refused() {
    for (who, kind, resource, principal, reason, why) in [
        ("a*@example.com", Kind::Ssh, "web", "app", "", "cannot be named in a rule"),
        ("a@example.com", Kind::Ssh, "*", "app", "", "cannot name a resource"),
        ("a@example.com", Kind::Ssh, "limen", "app", "", "cannot name a resource"),
        ("a@example.com", Kind::Ssh, "web", "", "", "cannot be empty"),
        ("a@example.com", Kind::Ssh, "web", "{user}", "", "not a valid principal"),
        ("a@example.com", Kind::Kubernetes, "web", "system:masters", "", "Kubernetes' own groups"),
        ("a@example.com", Kind::Limen, "", "root", "", "not one of Limen's roles"),
        ("a@example.com", Kind::Ssh, "web", "app", "a\nb", "not a fit reason"),
    ] {
        let refusal = ask(who, kind, resource, principal, reason).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
}
