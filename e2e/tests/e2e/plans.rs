//! A live plan, held against what the apply then does.

use std::collections::BTreeSet;
use std::fs;

use limen_e2e::{Cluster, Options, Run, allow, eventually};
use serde_json::{Value, json};

fn column(rows: &Value, key: &str) -> BTreeSet<String> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_live_plan_names_exactly_the_sessions_and_workers_that_the_apply_cuts_off() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let policy = |join: &str, bob: &str, deny: &str| {
        let grant = format!("[grant.lab]\nkind = 'worker'\njoin = '{join}'\nlabels = {{ pool = 'lab' }}\n");
        let rules = allow("alice", "alice@example.com") + &allow("ops", "idp:Ops") + &allow("bob", "bob@example.com");
        format!("{deny}\n{grant}{}{rules}{bob}", cluster.sshd.resource("rig", "lab"))
    };
    cluster.apply(&[("policy/test.toml", &policy("token", "features = 'agent'", ""))]);
    let mut lab = cluster.add_worker("lab-1", "lab");
    let ca = |resource| cluster.admin(&["ca", "export", "ssh-user", "--resource", resource]).ok();
    cluster.sshd.trust(&(ca("web") + &ca("rig")));

    let bob = cluster.person("bob@example.com", &[]);
    let carol = cluster.person("carol@example.com", &["--idp-group", "Ops", "--idp-group", "Contractors"]);
    let dave = cluster.person("dave@example.com", &["--idp-group", "Ops"]);
    let mut spared = [alice.shell("web"), dave.shell("web")];
    let doomed = [
        (alice.shell("rig"), "lab-1"),
        (bob.shell("web"), "took a feature from this session"),
        (carol.shell("web"), "policy does not let carol@example.com"),
    ];

    let deny = "deny.contractors = { who = 'idp:Contractors', on = { env = 'test' } }";
    cluster.commit(&[("policy/test.toml", &policy("fleet", "", deny))]);
    // A fresh clone of one commit is all that a live plan needs.
    let (origin, clone) = (format!("file://{}", cluster.path("repo").display()), cluster.path("clone"));
    cluster.git(&["clone", "-q", "--depth", "1", &origin]).arg(&clone).ok();
    let plan = cluster.in_repo(&["plan", "--format", "json"]).current_dir(&clone).json();
    assert_eq!(column(&plan["components"], "name"), ["lab-1".to_owned()].into());
    assert_eq!(plan["unserved"], json!(["rig"]));
    assert_eq!(column(&plan["refused"], "user"), ["carol@example.com".to_owned()].into());
    // No file names Carol: the plan knows her by the groups of her last login.
    assert_eq!(plan["access"][0]["who"], json!(["carol@example.com"]));

    let shown = cluster.in_repo(&["plan"]).ok();
    assert!(shown.contains("3 sessions and 1 component cut off"), "{shown}");
    assert!(cluster.in_repo(&["apply", "--yes", "--wait"]).ok().starts_with(&shown));
    for (mut shell, why) in doomed {
        shell.ends_with(why);
    }
    assert!(!lab.exit().success());
    spared.iter_mut().for_each(|shell| shell.answers());
    let ends = eventually("three ends", || Some(cluster.events("session.end")).filter(|ends| ends.len() >= 3));
    assert_eq!(column(&ends.into(), "session"), column(&plan["sessions"], "id"));
    assert_eq!(cluster.events("component.revoke").len(), 1);
    assert!(cluster.component("lab-1").is_none() && cluster.component("worker").is_some());

    // One bad rule in a hundred, and nothing changes.
    let many: String = (0..99).map(|n| allow(&format!("r{n}"), "eve@example.com")).collect();
    cluster.commit(&[("policy/many.toml", &(many + &allow("bad", "group:nobody")))]);
    cluster.in_repo(&["apply", "--yes"]).fails_with("the policy has 1 error");
    fs::remove_file(cluster.path("repo/policy/many.toml")).unwrap();
    assert_eq!(cluster.in_repo(&["plan", "--detailed-exitcode"]).ok(), "No changes.\n");
}

#[test]
fn a_live_plan_names_a_denied_group_that_no_login_carries() {
    let cluster = Cluster::start(Options::default());
    cluster.person("carol@example.com", &["--idp-group", "/Contractors"]);
    let warnings = |group: &str| {
        cluster.commit(&[("policy/test.toml", &format!("deny.out = {{ who = 'idp:{group}', on.env = 'test' }}"))]);
        cluster.in_repo(&["plan", "--format", "json"]).json()["warnings"].clone()
    };
    let warning =
        "no login carries `idp:Contractors`, so it matches nobody in deny.out; did you mean `idp:/Contractors`?";
    assert_eq!(warnings("Contractors"), json!([warning]));
    assert!(cluster.in_repo(&["apply", "--yes"]).ok().contains(warning));
    assert_eq!(warnings("/Contractors"), json!([]));
}
