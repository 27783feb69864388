//! The accounts that `{user}` never becomes.

use limen_compiler::Compiled;
use limen_compiler::plan::Plan;
use limen_compiler::plan::outline::Findings;
use limen_snapshot::{Identity, Policy, Requirement, Resource, Rulebook, Sessions};

use crate::model::year;
use crate::with_sessions;

const OWN: &str = "allow.own = { who = ['*@a.com', 'git@a.com'], kind = 'postgres', on = '*', as = '{user}' }";

fn compiled(more: &str) -> Compiled {
    with_sessions(&format!("user_domain = 'a.com'\n{more}"), OWN).unwrap()
}

fn has_own_login(policy: &Policy, name: &str) -> bool {
    let who = Identity::parse(&format!("{name}@a.com"), Vec::new()).unwrap();
    policy.decide(&who, policy.resource("db").unwrap(), Some(name), year(2030)).is_allowed()
}

#[test]
fn the_usual_accounts_are_reserved_in_the_release_and_require_nothing_new() {
    let policy = compiled("").policy;
    for name in ["backup", "git", "deploy", "daemon", "www-data", "azureuser", "rds_superuser"] {
        assert!(!has_own_login(&policy, name) && policy.sessions().reserved.contains(name), "{name}");
    }
    assert!(has_own_login(&policy, "alice"));
    assert!(Requirement::of(&policy).is_empty());
}

#[test]
fn a_real_person_may_have_a_usual_name_but_never_roots() {
    let freed = compiled("unreserved = 'Rocky'");
    assert!(has_own_login(&freed.policy, "rocky") && !has_own_login(&freed.policy, "git"));
    let plan = Plan::new(&compiled(""), &freed, year(2030));
    assert!(plan.objects[0].sensitive && plan.widens.is_some());

    for (keys, words) in [
        ("unreserved = 'root'", "`root` is not one of the usual accounts"),
        ("unreserved = 'git'\nreserved = 'git'", "`git` is also in `reserved`"),
    ] {
        let errors = with_sessions(&format!("user_domain = 'a.com'\n{keys}"), OWN).unwrap_err().to_string();
        assert!(errors.contains(words), "{errors}");
    }
}

#[test]
fn a_stored_release_keeps_its_meaning_and_the_next_plan_says_what_changes_in_a_line() {
    let (new, mut stored) = (compiled(""), compiled(""));
    let sessions = Sessions { reserved: Default::default(), ..new.policy.sessions().clone() };
    let resources = new.policy.resources().filter(|resource| resource.name != Resource::LIMEN).cloned();
    stored.policy = Policy::new(Rulebook { sessions, ..new.policy.rulebook().clone() }, resources);
    assert!(has_own_login(&stored.policy, "git"));

    let outline = Plan::new(&stored, &new, year(2030)).outline(Findings::default());
    assert_eq!(outline.totals.unwrap(), "0 permissions gained, 1 lost; 1 table changed, 0 sensitive.");
    let [access, tables] = &outline.sections[..] else { panic!("expected two sections") };
    assert_eq!(access.entries[0].head, "git@a.com loses");
    let line = &tables.entries[0].details[0].text;
    assert!(line.starts_with("adds the usual accounts, which Limen reserves by default") && line.len() < 120, "{line}");
}
