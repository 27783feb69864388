//! Access reviews of a running cluster.

use limen_e2e::{ADMIN, Cluster, Options, Run, allow};
use serde_json::json;

#[test]
fn a_live_review_lists_real_people_as_of_their_last_login() {
    let policy = allow("team", "idp:Équipe B") + &allow("carol", "Carol@Example.com");
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    let alice = cluster.person("Alice@Example.com", &["--idp-group", "Équipe B"]);
    cluster.person("bob@example.com", &["--idp-group", "Sales"]);
    cluster.commit(&[("policy/unapplied.toml", &allow("sales", "idp:Sales"))]);
    let review = |args: &[&str]| cluster.in_repo(args).args(["--live", "--format", "json"]).json();

    let rows = review(&["who", "web"]);
    let [first, second] = &rows.as_array().unwrap()[..] else { panic!("expected two people: {rows}") };
    assert_eq!((&first["who"], &first["rule"]), (&json!("alice@example.com"), &json!("allow.team")));
    assert_eq!((&first["idp_groups"], &first["chain"]), (&json!(["Équipe B"]), &json!(["idp:Équipe B"])));
    assert!(first["last_login"].as_str().unwrap().ends_with('Z'));
    assert_eq!((&second["who"], &second["last_login"]), (&json!("carol@example.com"), &json!(null)));
    assert_eq!(review(&["what", "ALICE@example.com"]), json!([first]));
    alice.ssh("web", "true").ok();

    let table = cluster.admin.limen(&["who", "--all", "--live"]).ok();
    assert!(table.contains("LAST LOGIN") && table.contains("never") && table.contains(ADMIN), "{table}");
    let sheet = cluster.admin.limen(&["who", "web", "--live", "--format", "csv"]).ok();
    assert!(sheet.contains(",last_login,idp_groups\n") && sheet.contains("Z,Équipe B\n"), "{sheet}");
    let unseen = cluster.admin.limen(&["what", "carol@example.com", "--live"]).run();
    assert!(unseen.stderr.contains("has never logged in"), "{unseen}");
    alice.limen(&["who", "web", "--live"]).fails_with("auditor");

    cluster.person("alice@example.com", &[]);
    assert_eq!(review(&["what", "alice@example.com"]), json!([]));
}
