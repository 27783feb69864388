//! Which worker gets which certificate, and what is said when none does.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;
use sqlx::Executor;
use tonic::Code;

use super::*;
use crate::plane::{assert_refused, eventually};

on_both_databases!(
    routing_agrees_with_a_naive_model,
    an_unrouted_certificate_says_what_each_candidate_lacks,
    jobs_follow_the_table_the_offer_and_the_worker,
    a_malformed_request_is_refused_and_an_idle_one_needs_no_lock,
);

const NAMES: &[&str] = &["pay.test", "db.pay.test", "repay.test", "*.pay.test", "a.db.pay.test", "10.0.0.1"];
const TARGETS: &[&str] = &["test", "pay.test", "DB.pay.test", "y.test", "repay.test", "10.0.0.1", "0.1"];

#[derive(Clone, Debug)]
struct Table {
    pools: Vec<&'static str>,
    names: Vec<&'static str>,
    reload: Option<&'static str>,
    acme: bool,
}

impl Table {
    fn any() -> impl Strategy<Value = Self> {
        let reload = proptest::option::of(select(&["a", "b"][..]));
        (subsequence(vec!["blue", "green"], 1..=2), subsequence(NAMES, 1..=2), reload, proptest::bool::weighted(0.25))
            .prop_map(|(pools, names, reload, acme)| Self { pools, names, reload, acme })
    }

    fn toml(&self, name: &str) -> String {
        let Self { pools, names, reload, acme } = self;
        let reload = reload.map(|command| format!("reload = '{command}'")).unwrap_or_default();
        let by_acme = "acme = { endpoint = 'https://ca.test/directory', dns_zone = 'test', dns_provider = 'rfc2136' }";
        format!(
            "[certificate.{name}]\nvia.pool = {pools:?}\ndns_names = {names:?}\nkey_path = '/{name}.key'\n\
             cert_path = '/{name}.pem'\n{reload}\n{}\n",
            if *acme { by_acme } else { "" }
        )
    }

    fn goes_to(&self, pool: &str, offer: &Offer) -> bool {
        let covered = |name: &&str| {
            let mut parents = vec![name.to_string()];
            if !name.starts_with("10.") {
                let labels: Vec<_> = name.split('.').collect();
                parents.extend((1..labels.len()).map(|from| labels[from..].join(".")));
            }
            offer.certificate_targets.iter().any(|target| parents.contains(&target.to_lowercase()))
        };
        self.pools.contains(&pool)
            && self.names.iter().all(covered)
            && self.reload.is_none_or(|command| offer.commands.contains(&command.into()))
            && (!self.acme || offer.dns_providers.contains(&"rfc2136".into()))
    }
}

async fn routing_agrees_with_a_naive_model(plane: Plane) {
    let (mut plane, mut hosts, mut runner) = (plane.serving(&[]).await, Vec::new(), TestRunner::deterministic());
    for (index, pool) in ["blue", "blue", "green"].into_iter().enumerate() {
        hosts.push((pool, Host::new(plane.enroll(pool, &format!("host{index}")).await)));
    }
    let offers = (subsequence(TARGETS, 1..=4), subsequence(vec!["a", "b"], 0..=2), subsequence(vec!["rfc2136"], 0..=1));
    let (mut routed, mut unrouted) = (0, 0);
    for round in 0..8 {
        // Every worker takes `always`, which changes each round, so no request has to wait.
        let always = Table { pools: vec!["blue", "green"], names: vec!["always"], reload: None, acme: false };
        let mut tables = vec![(format!("always{round}"), always)];
        let random = proptest::collection::vec(Table::any(), 4..=8).new_tree(&mut runner).unwrap().current();
        tables.extend(random.into_iter().enumerate().map(|(index, table)| (format!("c{index}"), table)));
        plane.apply(&with(&tables.iter().map(|(name, table)| table.toml(name)).collect::<String>())).await;

        let mut expected = BTreeSet::new();
        for (pool, host) in &mut hosts {
            let (targets, commands, providers) = offers.new_tree(&mut runner).unwrap().current();
            host.offer = offer(&[&targets[..], &["always"]].concat(), &commands, &providers);
            let own = tables.iter().filter(|(_, table)| table.goes_to(pool, &host.offer));
            expected.extend(own.map(|(name, _)| (name.clone(), host.member.id.clone(), "succeeded".to_owned())));
            let is_waiting = |job: &JobInfo| job.worker_id() == host.member.id && job.status == "pending";
            loop {
                let job = host.take().await;
                assert!(
                    expected.contains(&(job.certificate.clone(), job.worker_id.clone(), "succeeded".into())),
                    "{job:?}"
                );
                host.succeed(&job).await;
                if !plane.jobs(false).await.iter().any(is_waiting) {
                    break;
                }
            }
        }
        routed += expected.len() - hosts.len();
        for (name, _) in &tables {
            if !expected.iter().any(|(certificate, ..)| certificate == name) {
                expected.insert((name.clone(), String::new(), "unrouted".into()));
                unrouted += 1;
            }
        }
        let listed = plane.jobs(false).await.into_iter();
        let mut listed: Vec<_> =
            listed.map(|it| (it.certificate, it.worker_id.unwrap_or_default(), it.status)).collect();
        listed.sort();
        assert_eq!(listed, Vec::from_iter(expected), "round {round}: {tables:?}");
    }
    assert!(routed >= 8 && unrouted >= 8, "the cases are one-sided: {routed} routed, {unrouted} not");
}

/// Declares an offer that gets the host no job.
async fn declare(plane: &Plane, host: &Host) {
    let before = plane.events("job.offer").await.len();
    tokio::select! {
        job = host.ask() => assert_eq!(job.unwrap(), None),
        () = eventually(async || (plane.events("job.offer").await.len() > before).then_some(())) => {}
    }
}

async fn an_unrouted_certificate_says_what_each_candidate_lacks(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let acme = "acme = { endpoint = 'https://ca.test/directory', dns_zone = 'internal', dns_provider = 'rfc2136' }";
    plane.apply(&with(&format!("{ORDERS}{acme}").replace(", '10.0.0.2'", ""))).await;
    let why = async || {
        let [job] = &plane.jobs(false).await[..] else { panic!("there should be one row") };
        assert_eq!((&*job.status, job), ("unrouted", &plane.job(&job.id).await));
        job.detail().to_owned()
    };
    let elsewhere = offer(&["internal"], &["reload-db"], &["rfc2136"]);
    declare(&plane, &Host { offer: elsewhere, member: plane.enroll("green", "elsewhere").await }).await;
    assert_eq!(why().await, "no worker matches `via`; join one through the grant `blue`");

    for (name, offer) in [
        ("a", offer(&["ay.internal"], &["reload-db"], &["rfc2136"])),
        ("b", offer(&["internal"], &["reload"], &[])),
        ("c", offer(&["pay.internal"], &[], &[])),
    ] {
        declare(&plane, &Host { offer, member: plane.enroll("blue", name).await }).await;
    }
    plane.enroll("blue", "silent").await;
    let [target, others] = [
        "`orders.pay.internal` in `certificate_targets`",
        "`reload-db` in `allowed_commands`, `rfc2136` in `allowed_dns_providers`",
    ];
    let expected = format!(
        "the worker `a` lacks {target}; the worker `silent` lacks {target}, {others}; the workers `b`, `c` lack {others}"
    );
    assert_eq!(why().await, expected);
    assert_refused(plane.rerun("unrouted-orders").await, Code::FailedPrecondition, "nowhere: the worker `a` lacks");
    assert_refused(plane.rerun("unrouted-other").await, Code::NotFound, "no certificate `other` is unrouted");
    assert_refused(plane.rerun("0123").await, Code::NotFound, "there is no job `0123`");
    assert!(plane.events("job.dispatch").await.is_empty());
}

async fn jobs_follow_the_table_the_offer_and_the_worker(plane: Plane) {
    let (mut plane, mut db) = plane.with_orders(&[]).await;
    let first = db.take().await;
    db.succeed(&first).await;

    // Neither a release that leaves the table alone nor a reordered offer is a change.
    plane.apply(&with(&format!("{ORDERS}[label.other]"))).await;
    assert_eq!(plane.jobs(true).await, [JobInfo { timeline: Vec::new(), ..plane.job(&first.id).await }]);
    db.offer.certificate_targets.reverse();
    let moved = ORDERS.replace("/tls/", "/ssl/");
    let policy = with(&moved);
    let (second, _) = tokio::join!(db.take(), plane.apply(&policy));
    assert_eq!(plane.audited("job.offer", "certificate_targets").await, [json!(["10.0.0.2", "pay.internal"])]);
    let (old, new) = (plane.job(&first.id).await, plane.job(&second.id).await);
    assert_eq!((&*old.status, old.current, new.cause()), ("succeeded", false, "changed"));
    assert!(new.fingerprint.is_some() && new.fingerprint == old.fingerprint, "the host still has the old one");
    assert_refused(plane.rerun(&first.id).await, Code::FailedPrecondition, "is history");
    assert_refused(plane.rerun(&second.id).await, Code::FailedPrecondition, "is running");

    // A running job may have changed the host, so it is heard out.
    plane.apply(&with(&moved.replace("blue", "green"))).await;
    assert_eq!(plane.jobs(false).await[0].status, "running");
    db.send(step(&second, 0, JobStep::Failed)).await.unwrap();
    let ended = plane.job(&second.id).await;
    assert_eq!(steps(&ended), "queued dispatched failed cancelled");
    assert_eq!(ended.detail(), "the certificate no longer routes to the worker");

    // A worker that is away gets its job all the same, and loses it with the table or with its offer.
    plane.apply(&policy).await;
    let waiting = plane.jobs(false).await.remove(0);
    assert_eq!((&*waiting.status, waiting.worker()), ("pending", "db"));
    plane.apply(POLICY).await;
    assert_eq!(plane.jobs(false).await, []);
    assert_eq!(plane.job(&waiting.id).await.detail(), "the certificate was removed from the policy");
    plane.apply(&policy).await;
    let whole = std::mem::take(&mut db.offer);
    assert_eq!(db.ask().await.unwrap(), None);
    assert_eq!(plane.jobs(false).await[0].status, "unrouted");

    db.offer = whole;
    let last = db.take().await;
    plane.owner().admin().revoke(RevokeRequest { component: "db".into(), ..Default::default() }).await.unwrap();
    assert_refused(db.issue(&last).await, Code::PermissionDenied, "was revoked");
    eventually(async || (plane.job(&last.id).await.status == "cancelled").then_some(())).await;
    assert_eq!(plane.audited("job.cancelled", "job").await.last().unwrap(), &last.id);
    assert_eq!(plane.audited("job.offer", "commands").await.last().unwrap(), &json!([]));
}

async fn a_malformed_request_is_refused_and_an_idle_one_needs_no_lock(plane: Plane) {
    let (plane, mut db) = plane.with_orders(&[]).await;
    let request = NextJobRequest { offer: None, challenge: vec![0; 15].into() };
    assert_refused(db.client().next(request).await, Code::InvalidArgument, "challenge must be 16 bytes");
    let (good, long) = (db.offer.clone(), "a".repeat(256));
    for (bad, words) in [
        (offer(&["a"; 257], &[], &[]), "`certificate_targets` has 257 entries, over the limit of 256"),
        (offer(&[], &["\x1b[2J"], &[]), r"`\u{1b}[2J` in `allowed_commands` is not"),
        (offer(&[], &[], &[&long]), "in `allowed_dns_providers` is not 1 to 255"),
        (offer(&[""], &[], &[]), "`` in `certificate_targets` is not"),
    ] {
        db.offer = bad;
        assert_refused(db.ask().await, Code::InvalidArgument, words);
    }
    assert!(plane.events("job.offer").await.is_empty());

    db.offer = good;
    db.succeed(&db.take().await).await;
    let mut writer = plane.database.connect().await;
    writer.execute("BEGIN; UPDATE cluster SET id = 1").await.unwrap();
    // A request that wanted the lock would give up after 2.5 s.
    let answer = tokio::time::timeout(Duration::from_secs(4), db.ask()).await;
    assert!(answer.is_err(), "{answer:?}");
}
