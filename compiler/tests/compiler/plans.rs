//! Plans, against brute force over the model.

use std::collections::BTreeSet;

use limen_compiler::plan::{Direction, Edit, Plan};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::model::{Model, PRINCIPALS, RESOURCES, config, model, year};
use crate::with_base;

/// Takes one part from another model, so that most of the policy stays as it was.
fn edit(model: &mut Model, donor: &Model, what: u8, which: Index) {
    match what {
        0 => model.domain = donor.domain,
        1 => model.reserves_bob ^= true,
        2 => model.groups[which.index(3)] = donor.groups[which.index(3)].clone(),
        3 | 4 => model.resources[which.index(5)] = donor.resources[which.index(5)].clone(),
        5 | 6 => model.rules.push(which.get(&donor.rules).clone()),
        7 => which.get_mut(&mut model.rules).who = donor.rules[0].who.clone(),
        _ if model.rules.len() > 1 => _ = model.rules.remove(which.index(model.rules.len())),
        _ => {}
    }
}

fn brute_force(old: &Model, new: &Model, at: u32) -> BTreeSet<(Direction, String, String, String)> {
    let mut everyone: BTreeSet<String> = ["*".into(), "bot:ci".into()].into();
    for model in [old, new] {
        let in_rules = model.rules.iter().flat_map(|rule| [&rule.who, &rule.except]);
        let named = model.groups.iter().chain(in_rules).flatten().filter(|it| !it.starts_with("group:"));
        everyone.extend(named.map(|it| if it.contains('@') { it.to_lowercase() } else { (*it).to_owned() }));
        everyone.insert(format!("*@{}", model.domain));
    }
    let mut changes = BTreeSet::new();
    for who in &everyone {
        let (user, groups) = match who.as_str() {
            "*" => ("zed@elsewhere.org".to_owned(), vec![]),
            "idp:Ops" => (format!("zed@{}", new.domain), vec!["Ops"]),
            "idp:Équipe B" => (format!("zed@{}", new.domain), vec!["Équipe B"]),
            other => (other.replace('*', "zed"), vec![]),
        };
        for resource in RESOURCES {
            for principal in PRINCIPALS.into_iter().chain(["zed", "-"]) {
                let allowed = |model: &Model| {
                    model.kind_of(resource).is_some_and(|kind| (kind == "tcp") == (principal == "-"))
                        && model
                            .decide(&user, &groups, resource, Some(principal).filter(|&it| it != "-"), at)
                            .1
                            .is_some()
                };
                if allowed(old) != allowed(new) {
                    let direction = if allowed(new) { Direction::Gain } else { Direction::Lose };
                    changes.insert((direction, who.clone(), resource.to_owned(), principal.replace("zed", "{user}")));
                }
            }
        }
    }
    changes
}

proptest! {
    #![proptest_config(config(256))]

    #[test]
    fn the_blocks_are_exactly_the_decisions_that_differ(
        old in model(),
        donor in model(),
        edits in proptest::collection::vec((0..10u8, any::<Index>()), 1..4),
        at in 2029..2034u32,
    ) {
        let mut new = old.clone();
        edits.into_iter().for_each(|(what, which)| edit(&mut new, &donor, what, which));

        let mut planned = BTreeSet::new();
        for block in Plan::new(&old.compile(), &new.compile(), year(at)).access {
            prop_assert!(!block.rules.is_empty());
            for who in &block.who {
                for resource in block.resources.iter() {
                    for principal in &block.principals {
                        let change = (block.change, who.clone(), resource.to_owned(), principal.clone());
                        prop_assert!(planned.insert(change), "blocks overlap");
                    }
                }
            }
        }
        prop_assert_eq!(planned, brute_force(&old, &new, at));
    }
}

pub(crate) fn plan(old: &str, new: &str) -> Plan {
    Plan::new(&with_base(old).unwrap(), &with_base(new).unwrap(), year(2030))
}

#[test]
fn people_who_gain_different_logins_are_in_different_blocks() {
    let host = "resource.h = { kind = 'ssh', address = 'h.internal', via = '*' }\n";
    let rule =
        |name| format!("allow.{name} = {{ who = '{name}@example.com', kind = 'ssh', on = '*', as = '{name}' }}\n");
    let plan = plan(host, &format!("{host}{}{}", rule("bob"), rule("eve")));
    let [bob, eve] = plan.access.as_slice() else { panic!("{plan:?}") };
    assert_eq!([&bob.principals, &eve.principals], [&["bob"], &["eve"]]);
    assert_eq!([&bob.resources, &eve.resources].map(|names| Vec::from_iter(names.iter())), [["h"], ["h"]]);
}

#[test]
fn a_change_to_many_people_and_hosts_is_one_block_with_its_rule() {
    let host =
        |n| format!("resource.h{n} = {{ kind = 'ssh', address = 'h{n}.internal', labels.team = 't{n}', via = '*' }}\n");
    let hosts: String = (0..50).map(host).collect();
    let rule = "[allow.new]\nwho = ['group:sre', 'idp:Ops']\nkind = 'ssh'\non.team = '*'\nas = ['deploy', 'www']";
    let plan = plan(&hosts, &format!("{hosts}{rule}"));
    let [block] = plan.access.as_slice() else { panic!("{plan:?}") };
    assert_eq!((block.change, block.resources.count()), (Direction::Gain, 50));
    assert_eq!(block.who, ["alice@example.com", "idp:Ops"]);
    assert_eq!(block.principals, ["deploy", "www"]);
    assert_eq!(
        (&*block.rules[0].name, &*block.rules[0].file, block.rules[0].line),
        ("allow.new", "policy/new.toml", 51)
    );
}

#[test]
fn moving_and_reformatting_changes_nothing_and_renaming_changes_no_access() {
    let old = "group.a.members = ['x@a.com', 'y@a.com']\nallow.r = { who = 'group:a', kind = 'tcp', on = '*' }";
    let moved = "\n[allow.r]\non = '*'\nkind = 'tcp'\nwho = ['group:a']\n[group.a]\nmembers = ['Y@a.com', 'x@a.com']";
    assert!(plan(old, moved).is_empty());

    let renamed = plan(old, &old.replace("group.a", "group.b").replace("group:a", "group:b"));
    assert_eq!(renamed.access, []);
    let objects: Vec<_> = renamed.objects.iter().map(|object| (object.change, &*object.name)).collect();
    assert_eq!(objects, [(Edit::Remove, "group.a"), (Edit::Add, "group.b"), (Edit::Edit, "allow.r")]);
}

#[test]
fn sensitive_edits_are_marked() {
    let old = "
        group.inner.members = 'x@a.com'
        group.admins.members = 'group:inner'
        group.plain.members = 'y@a.com'
        grant.p = { kind = 'proxy', join = 'token', max_ttl = '5m' }
        resource.h = { kind = 'ssh', address = 'h.internal', host_keys = 'KEY', labels.env = 'dev', via = '*' }
        allow.roles = { who = 'group:admins', kind = 'limen', as = 'auditor' }
        allow.r = { who = 'z@a.com', kind = 'ssh', on = '*', as = 'www', features = 'agent', max_duration = '1h' }
        test.t = { user = 'q@a.com', deny = 'www@h' }";
    for (from, to, name, sensitive) in [
        ("x@a.com", "w@a.com", "group.inner", true),
        ("y@a.com", "w@a.com", "group.plain", false),
        (", max_ttl = '5m'", "", "grant.p", true),
        ("h.internal", "other.internal", "resource.h", true),
        ("host_keys = 'KEY', ", "", "resource.h", true),
        ("via = '*'", "via.pool = 'main'", "resource.h", true),
        ("'dev'", "'prod'", "resource.h", false),
        ("'auditor'", "'admin'", "allow.roles", true),
        (", features = 'agent'", "", "allow.r", false),
        (", max_duration = '1h'", "", "allow.r", true),
        ("z@a.com", "w@a.com", "allow.r", false),
        ("www@h", "root@h", "test.t", false),
    ] {
        let plan = plan(old, &old.replace(from, to));
        let objects: Vec<_> =
            plan.objects.iter().map(|object| (object.change, &*object.name, object.sensitive)).collect();
        assert_eq!(objects, [(Edit::Edit, name, sensitive)], "{from}");
    }
}

#[test]
fn whatever_gives_an_allowed_session_more_is_sensitive() {
    let old = "
        group.few.members = 'x@a.com'
        resource.h = { kind = 'ssh', address = 'h.internal', host_keys = 'KEY', labels.env = 'dev', via = '*' }
        allow.all = { who = '*@a.com', kind = 'ssh', on = '*', as = 'www', max_duration = '1h' }
        allow.long = { who = 'y@b.com', kind = 'ssh', on = '*', as = 'www' }
        allow.few = { who = 'group:few', kind = 'ssh', on = '*', as = 'www', features = 'agent' }
        allow.prod = { who = '*@a.com', kind = 'ssh', on.env = 'prod', as = 'www', features = 'port-forward' }";
    for (from, to, name) in [
        ("'x@a.com'", "['x@a.com', 'z@a.com']", "group.few"),
        ("'group:few'", "'*@a.com'", "allow.few"),
        ("'y@b.com'", "['y@b.com', 'z@a.com']", "allow.long"),
        ("'dev'", "'prod'", "resource.h"),
    ] {
        let new = old.replace(from, to);
        for (plan, sensitive) in [(plan(old, &new), true), (plan(&new, old), false)] {
            let objects: Vec<_> = plan.objects.iter().map(|object| (&*object.name, object.sensitive)).collect();
            assert_eq!(objects, [(name, sensitive)]);
            assert_eq!(plan.access, []);
        }
    }
}
