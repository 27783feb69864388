//! What authors are told, the corners that random policies seldom reach, and the limits.

use limen_compiler::prove::widens;
use limen_compiler::{Compiled, Diagnostics};
use serde_json::json;

use crate::model::year;
use crate::{source, with_base, with_sessions};

fn codes(result: Result<Compiled, Diagnostics>) -> Vec<&'static str> {
    result.map_or_else(|errors| errors, |compiled| compiled.warnings).iter().map(|it| it.code).collect()
}

#[test]
fn a_broken_guardrail_tells_a_story() {
    let policy = r#"[resource.web]
kind = "ssh"
address = "web.internal"
host_keys = "KEY"
labels = { env = "prod", team = "payments" }
via = { pool = "main" }

[allow.on-call]
who = ["group:sre", "idp:On Call"]
kind = "ssh"
on = { team = "payments" }
as = ["deploy", "root"]

[allow.migration]
who = ["idp:Contractors", "idp:Data"]
kind = "postgres"
on = { team = "*" }
as = ["owner"]
from = 2031-03-01T00:00:00Z

[never.root-in-prod]
who = "*"
except = "group:sre"
on = { env = "prod" }
as = "root"

[never.contractors-in-databases]
who = "idp:Contractors"
kind = "postgres"
on = "*"
"#;
    let errors = with_base(policy).unwrap_err();
    insta::assert_snapshot!(errors);
    let expected = json!({
        "user": "someone@elsewhere.example", "idp_groups": ["On Call"], "kind": "ssh", "name": "web",
        "labels": {"env": "prod", "team": "payments"}, "as": "root", "at": "2031-02-28T23:59:59Z",
    });
    assert_eq!(json!(errors)["diagnostics"][0]["witness"], expected);
}

#[test]
fn idle_rules_are_shown_beside_the_cause() {
    let policy = "group.interns.members = []
allow.interns = { who = 'group:interns', kind = 'tcp', on = '*' }
allow.cache = { who = 'group:sre', kind = 'tcp', on.name = 'cache' }
allow.tcp = { who = '*@example.com', kind = 'tcp', on = '*' }
allow.temps = { who = 'idp:Temps', kind = 'postgres', on = '*', as = 'owner' }
deny.temps = { who = 'idp:Temps', kind = 'postgres', on = '*' }
allow.audit = { who = 'group:sre', kind = 'limen', as = 'auditor', until = 2030-01-01T00:00:00Z }
allow.later = { who = 'group:sre', kind = 'limen', as = 'planner', until = 2030-01-01T00:00:01Z }
never.interns = { who = 'group:interns', on = '*' }";
    let mut compiled = with_base(policy).unwrap();
    assert!(compiled.warnings.iter().all(|it| it.code != "expired"));
    compiled.warn_of_expiry(&source(policy), year(2030));
    insta::assert_snapshot!(compiled.warnings);
}

#[test]
fn an_address_can_spell_a_forbidden_login_unless_it_is_reserved() {
    let rules = "allow.own = { who = '*', kind = 'ssh', on = '*', as = '{user}' }
        never.shared = { who = '*', on = '*', as = ['root', 'shop'] }";
    let errors = with_sessions("user_domain = 'example.com'", rules).unwrap_err();
    assert_eq!(json!(errors)["diagnostics"][0]["witness"]["user"], "shop@example.com");

    let reserving = |names| with_sessions(&format!("user_domain = 'example.com'\nreserved = {names}"), rules).unwrap();
    let witness = widens(&reserving("['shop', 'wiki']").policy, &reserving("['shop']").policy, year(2030));
    let story = "`wiki@example.com` would reach a new ssh resource without labels as `wiki`, through `allow.own`";
    assert_eq!(witness.unwrap().unwrap().story(), story);
}

#[test]
fn a_policy_cannot_pass_by_naming_the_stand_ins() {
    let rules = "resource.new-resource = { kind = 'tcp', address = 'h:1', via.pool = 'main' }
        allow.all = { who = '*', kind = 'ssh', on.team = '*', as = '{user}' }
        deny.people = { who = ['someone@example.com', '*@elsewhere.example'], on = '*' }
        deny.logins = { who = '*', on = '*', as = ['someone-2', 'other'] }
        deny.labels = { who = '*', on.team = 'other' }
        deny.names = { who = '*', on.name = 'new-resource' }
        never.any = { who = '*', on = '*' }";
    assert!(codes(with_sessions("user_domain = 'example.com'", rules)).contains(&"guardrail"));
}

#[test]
fn a_breach_is_reported_beside_other_errors_unless_one_could_be_its_cause() {
    let broken = "allow.a = { who = '*', kind = 'tcp', on = '*' }\nnever.n = { who = '*', on = '*' }\n";
    let beside = |more: &str| codes(with_base(&(broken.to_owned() + more)));
    assert_eq!(beside("allow.b = { who = 'group:nobody', kind = 'tcp', on = '*' }"), ["guardrail", "undefined"]);
    assert_eq!(beside("deny.d = { who = 'group:nobody', on = '*' }"), ["undefined"]);
    assert_eq!(beside("group.g.members = 'group:g'\ndeny.d = { who = 'group:g', on = '*' }"), ["cycle"]);
}

#[test]
fn a_group_name_cannot_reach_the_terminal_through_a_story() {
    let open = with_base(r#"allow.a = { who = "idp:\u001b[2J\n::error::", kind = "tcp", on = "*" }"#).unwrap();
    let story = widens(&with_base("").unwrap().policy, &open.policy, year(2030)).unwrap().unwrap().story();
    assert!(story.contains("[2J") && !story.contains(char::is_control), "{story}");
}

/// Denies that leave nothing only because there are more pigeons than holes, which no search sees quickly.
fn pigeonholes(holes: usize) -> String {
    let mut lines = vec!["allow.all = { who = '*', kind = 'tcp', on.name.not = 'cache' }".to_owned()];
    let names: Vec<String> = (0..holes).map(|hole| format!("h{hole}")).collect();
    for one in 0..=holes {
        lines.push(format!("label.p{one}.values = {names:?}"));
        lines.push(format!("deny.p{one} = {{ who = '*', on.p{one}.not = {names:?} }}"));
        for (other, hole) in (0..one).flat_map(|other| names.iter().map(move |hole| (other, hole))) {
            let on = format!("{{ p{one} = '{hole}', p{other} = '{hole}' }}");
            lines.push(format!("deny.p{one}-p{other}-{hole} = {{ who = '*', on = {on} }}"));
        }
    }
    lines.join("\n") + "\nnever.any = { who = '*', on = '*' }"
}

#[test]
fn a_proof_that_runs_out_of_steps_fails_and_a_warning_stays_silent() {
    assert!(with_base(&pigeonholes(4)).unwrap().warnings.iter().any(|it| it.code == "shadowed"));

    let diagnostics = with_base(&pigeonholes(11)).unwrap_err();
    let [only] = diagnostics.iter().filter(|it| it.code != "unused-value").collect::<Vec<_>>()[..] else { panic!() };
    let message = "`never.any` cannot be proved: the proof takes more than 20 million steps, which is the limit";
    assert_eq!((only.code, &*only.message), ("limit", message));
}

#[test]
fn a_rule_for_each_of_many_resources_stays_within_the_budget() {
    let policy = |prefix: &str, shift: usize| {
        let mut lines = vec!["never.strangers = { who = '*', except = '*@example.com', on = '*' }".to_owned()];
        for n in 0..1000 {
            let who: Vec<String> = (0..20).map(|k| format!("u{}@example.com", (n * 7 + k * 31) % 1000)).collect();
            let (who, on) = (format!("{who:?}"), if n == 999 { n - shift } else { n });
            lines.push(format!("resource.r{n} = {{ kind = 'tcp', address = 'h{n}:1', via.pool = 'main' }}"));
            lines.push(format!("allow.{prefix}{n} = {{ who = {who}, kind = 'tcp', on.name = 'r{on}' }}"));
        }
        with_base(&lines.join("\n")).unwrap().policy
    };
    let old = policy("a", 0);
    assert_eq!(widens(&old, &policy("renamed", 0), year(2030)).unwrap(), None);
    assert_eq!(widens(&old, &policy("renamed", 1), year(2030)).unwrap().unwrap().name, "r998");
}

#[test]
fn no_own_login_spells_a_capitalised_principal() {
    let policy = "allow.u = { who = '*', kind = 'ssh', on = '*', as = '{user}' }
                  never.u = { who = '*', on = '*', as = 'Shopkeeper' }";
    let settings = crate::settings("acme", 1, &[1]) + "[sessions]\nuser_domain = 'example.com'";
    let compile = |policy: &str| {
        let files = [("limen.toml", &*settings), ("policy/all.toml", policy)];
        limen_compiler::compile(&limen_compiler::Source::from_files(files))
    };
    compile(policy).unwrap();
    assert!(compile(&policy.to_lowercase()).unwrap_err().iter().any(|it| it.code == "guardrail"));
}
