//! Taking a claim or a role out of a grant that components have joined through.

use limen_e2e::{Aws, Cluster, Issuer, Options, Run, eventually, free_port};
use serde_json::json;

use super::{WITHHELD, audience, oidc_grant, through};

/// Commits `policy`, and returns the names of those that its plan would cut off.
fn planned(cluster: &Cluster, policy: &str) -> Vec<String> {
    cluster.commit(&[("policy/test.toml", policy)]);
    let plan = cluster.in_repo(&["plan", "--format", "json"]).json();
    plan["components"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_removed_claim_cuts_off_its_workers_until_they_show_one_that_the_grant_admits() {
    let issuer = Issuer::start();
    let both = oidc_grant("pods", "worker", &issuer.url);
    let cluster = Cluster::start(Options { policy: both.clone(), ..Options::default() });
    let start = |name, team: &str| {
        let jwt = issuer.token(&audience(&cluster), &json!({ "team": team }));
        let worker = cluster.spawn(name, &mut through(&cluster, "pods", Some(&jwt), cluster.worker(name)));
        cluster.awaits_worker(name);
        worker
    };
    let (mut blue, mut green) = (start("blue", "blue"), start("green", "green"));
    let id = cluster.component("green").unwrap()["id"].clone();

    assert_eq!(planned(&cluster, &both.replace("'green'", "'green', 'red'")), [""; 0]);
    cluster.apply(&[]);
    assert_eq!(planned(&cluster, &both.replace(", 'green'", "")), ["green"]);
    cluster.apply(&[]);
    assert!(!green.exit().success());
    assert!(green.log().contains("no longer admits what it joined with") && green.log().contains(WITHHELD));
    assert!(blue.is_running());

    // A revert alone brings nobody back.
    cluster.apply(&[("policy/test.toml", &both)]);
    assert_eq!(cluster.component("green").unwrap()["cut_off"], true);
    let _green = start("green", "blue");
    assert_eq!(cluster.component("green").unwrap()["id"], id);
    assert_eq!(cluster.events("component.cut_off").len(), 1);
}

#[test]
fn a_removed_role_or_another_account_cuts_off_the_proxies_that_joined_with_it() {
    let (aws, [ours, theirs]) = (Aws::start(), Aws::ACCOUNTS);
    let grant = |account, roles| {
        format!("[grant.front]\nkind = 'proxy'\njoin = 'aws-iam'\naccount = '{account}'\nroles = {roles}\n")
    };
    let control_plane = [aws.env(None), vec![("AWS_ENDPOINT_URL_STS", aws.endpoint.clone())]].concat();
    let cluster =
        Cluster::start(Options { policy: grant(ours, "['east', 'west']"), control_plane, ..Options::default() });
    let [mut east, mut west] = ["east", "west"].map(|name| {
        let mut proxy = through(&cluster, "front", None, cluster.proxy(name, free_port()));
        let proxy = cluster.spawn(name, proxy.envs(aws.env(Some(&aws.assume(&aws.role(ours, name, &[]), "i-1")))));
        eventually("the proxy", || cluster.component(name).filter(|it| it["connected"] == true));
        proxy
    });

    assert_eq!(planned(&cluster, &grant(ours, "['east', 'north']")), ["west"]);
    cluster.apply(&[]);
    assert!(!west.exit().success() && east.is_running());
    assert_eq!(planned(&cluster, &grant(theirs, "['east', 'north']")), ["east"]);
    cluster.apply(&[]);
    assert!(!east.exit().success());
}
