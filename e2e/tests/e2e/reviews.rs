//! Access reviews of a running cluster.

use std::time::Duration;

use jiff::Timestamp;
use limen_e2e::{ADMIN, Cluster, Options, Run, Web, allow};
use serde_json::json;

#[test]
fn a_live_review_lists_real_people_with_every_valid_login() {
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
    assert!(
        sheet.contains(",last_login,idp_groups,earlier_login_until,record\n")
            && sheet.contains("Z,Équipe B,,scripts\n"),
        "{sheet}"
    );
    let unseen = cluster.admin.limen(&["what", "carol@example.com", "--live"]).run();
    assert!(unseen.stderr.contains("has never logged in"), "{unseen}");
    alice.limen(&["who", "web", "--live"]).fails_with("auditor");

    // Her first login still works, and so it still counts.
    cluster.person("alice@example.com", &[]);
    alice.ssh("web", "true").ok();
    let row = review(&["who", "web"])[0].clone();
    assert_eq!([&row["who"], &row["idp_groups"][0]], ["alice@example.com", "Équipe B"]);
    assert_eq!(review(&["what", "alice@example.com"]), json!([row]));
    let page = Web::enter(&cluster.admin).get("/console/resources/web");
    page.says(200, "by an earlier login that is still valid").says(200, "records scripts");
    let expired = row["earlier_login_until"].as_str().unwrap().parse::<Timestamp>().unwrap() + Duration::from_secs(1);
    assert_eq!(review(&["what", "alice@example.com", "--at", &expired.to_string()]), json!([]));

    cluster.commit(&[("policy/test.toml", "")]);
    assert_eq!(cluster.in_repo(&["plan", "--format", "json"]).json()["refused"][0]["user"], "alice@example.com");
}
