//! Rotating authorities: the order of the steps, other replicas, and edits to the database.

use limen_identity::{Fingerprint, is_issued_by, pem_certificates};
use limen_schemas::wire::CaStep::{Retire, Sign, Trust, Undo};
use limen_schemas::wire::{
    CaStep, ComponentKind, ExportCaRequest, RenewRequest, Report, RotateCaReply, RotateCaRequest, StatusRequest,
};
use tonic::{Code, Status};

use crate::client::Client;
use crate::plane::{OWNER, POLICY, Plane, assert_fails, assert_refused, eventually};

on_both_databases!(
    steps_come_in_order_and_wait_for_components_and_logins,
    no_edit_brings_back_a_key_that_was_retired_or_destroyed,
    a_retired_ca_is_good_for_one_renewal_by_the_key_that_joined,
    a_replica_stops_serving_a_database_that_a_newer_one_has_migrated,
);

fn request(name: &str, step: CaStep) -> RotateCaRequest {
    let (purpose, grant) = name.split_once(':').map_or((name, None), |(purpose, grant)| (purpose, Some(grant.into())));
    RotateCaRequest { purpose: purpose.into(), grant, step: step.into(), installed: true, ..Default::default() }
}

async fn take(admin: &Client, request: RotateCaRequest) -> Result<RotateCaReply, Status> {
    Ok(admin.admin().rotate_ca(request).await?.into_inner())
}

async fn rotate(admin: &Client, name: &str) {
    for step in [Trust, Sign, Retire] {
        take(admin, request(name, step)).await.unwrap();
    }
}

async fn export(admin: &Client, purpose: &str, grant: Option<&str>) -> Result<String, Status> {
    let request = ExportCaRequest { purpose: purpose.into(), grant: grant.map(Into::into), resource: None };
    Ok(admin.admin().export_ca(request).await?.into_inner().text)
}

async fn steps_come_in_order_and_wait_for_components_and_logins(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let ask = async |name, step| take(plane.owner(), request(name, step)).await;
    assert_refused(ask("people", Retire).await, Code::FailedPrecondition, "its next step is `trust`, not `retire`");
    assert_refused(ask("people", Undo).await, Code::FailedPrecondition, "phase `steady`");
    assert_refused(ask("ssh-user", Trust).await, Code::InvalidArgument, "or `database` with it");
    assert_refused(ask("ssh-user:edge", Trust).await, Code::NotFound, "no worker grant `edge`");
    assert_refused(ask("ssh-user:blue", Trust).await, Code::FailedPrecondition, "never been used or exported");
    let misplaced = RotateCaRequest { compromised: true, ..request("cluster", Trust) };
    assert_refused(take(plane.owner(), misplaced).await, Code::InvalidArgument, "is for `cluster retire`");

    let mut following = plane.enroll("blue", "slow").await.follow().await;
    following.report(Report::default()).await;
    let before = following.state.trust.clone();
    ask("cluster", Trust).await.unwrap();
    following.until(|state| state.trust != before).await;
    ask("cluster", Undo).await.unwrap();
    following.until(|state| state.trust == before).await;

    ask("people", Trust).await.unwrap();
    following.report(Report::default()).await;
    assert_refused(ask("people", Sign).await, Code::Aborted, "caught up with the last step: worker `slow`");
    for step in [Sign, Retire] {
        following.report(Report::default()).await;
        let trust = Fingerprint::of(&prost::Message::encode_to_vec(following.state.trust.as_ref().unwrap()));
        following.report(Report { trust: trust.to_string(), ..Report::default() }).await;
        match step {
            Sign => drop(ask("people", Sign).await.unwrap()),
            _ => assert_refused(ask("people", Retire).await, Code::FailedPrecondition, OWNER),
        }
    }
    assert_refused(ask("people", Undo).await, Code::FailedPrecondition, "its next step is `retire`");

    // As when every login has expired.
    plane.database.edit("UPDATE cluster SET logins_expire_ms = 1; UPDATE components SET seen_ms = 0").await;
    rotate(plane.owner(), "ssh-host").await;
    let steps = ["trust", "undo", "trust", "sign", "trust", "sign", "retire"];
    assert_eq!(plane.audited("ca.rotate", "step").await, steps);
}

async fn no_edit_brings_back_a_key_that_was_retired_or_destroyed(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let copy = "DROP TABLE IF EXISTS earlier; CREATE TABLE earlier AS SELECT * FROM authorities";
    let put_back = |name: &str| {
        format!(
            "DELETE FROM authorities WHERE purpose = '{name}';
             INSERT INTO authorities SELECT * FROM earlier WHERE purpose = '{name}'"
        )
    };
    let old = export(plane.owner(), "ssh-user", Some("blue")).await.unwrap();
    plane.database.edit(copy).await;
    rotate(plane.owner(), "ssh-user:blue").await;
    assert_ne!(export(plane.owner(), "ssh-user", Some("blue")).await.unwrap(), old);
    plane.database.edit(&put_back("ssh-user:blue")).await;
    assert_refused(export(plane.owner(), "ssh-user", Some("blue")).await, Code::DataLoss, "database was altered");

    export(plane.owner(), "database", Some("blue")).await.unwrap();
    plane.database.edit(copy).await;
    plane.apply(&POLICY.replace("grant.blue", "grant.azure")).await;
    plane.apply(POLICY).await;
    plane.database.edit(&put_back("database:blue")).await;
    assert_refused(export(plane.owner(), "database", Some("blue")).await, Code::DataLoss, "database was altered");

    plane.database.edit(copy).await;
    rotate(plane.owner(), "service").await;
    plane.database.edit(&put_back("service")).await;
    assert_fails(plane.start(&[]).await, "the `service` authority was not sealed by this cluster, or is out of date");
    plane.database.edit("UPDATE cluster SET keys_seq = keys_seq - 3").await;
    assert_fails(plane.start(&[]).await, "`cluster` table was altered");
}

async fn a_retired_ca_is_good_for_one_renewal_by_the_key_that_joined(plane: Plane) {
    let mut plane = plane.serving(&["--component-ttl", "1s"]).await;
    let expiring = plane.enroll("green", "expired").await;
    let expires = expiring.certificate.expires;
    let (first, _server) = (plane.owner().clone(), plane.set_aside());
    plane.start(&[]).await.unwrap();
    let joiner = plane.joiner(ComponentKind::Worker, "away");
    let away = joiner.join(&plane.token("blue").await).await.unwrap();
    let other = plane.enroll("blue", "other").await;
    let renew = async |client: &Client| client.enrollment().renew(RenewRequest {}).await;

    // On the first server, while all but one of the components call the second.
    rotate(&first, "cluster").await;
    let pem = export(&first, "cluster", None).await.unwrap();
    let new = pem_certificates(&pem).unwrap().remove(0);
    let refused = away.client.component().manifests(limen_schemas::wire::ManifestsRequest::default()).await;
    assert_refused(refused, Code::Unauthenticated, "not issued for this purpose");
    eventually(async || (jiff::Timestamp::now() > expires).then_some(())).await;
    for member in [&away, &expiring] {
        assert!(is_issued_by(&renew(&member.client).await.unwrap().into_inner().certificate, &new));
    }
    // The second server now shows a certificate that a client can check with the new CA alone.
    eventually(async || (std::fs::read_to_string(plane.path("data/cluster-ca.pem")).unwrap() == pem).then_some(()))
        .await;
    plane.log_in(OWNER, &["--idp-group", "Owners"]).await.access().status(StatusRequest {}).await.unwrap();

    // To the control plane, a certificate forged with a stolen CA looks like this.
    let swap =
        "UPDATE components SET key_tag = (SELECT key_tag FROM components WHERE name = 'away') WHERE name = 'other'";
    plane.database.edit(swap).await;
    assert_refused(renew(&other.client).await, Code::Unauthenticated, "not the key that worker `other` joined with");

    for _ in 0..3 {
        rotate(&first, "cluster").await;
    }
    for step in [Trust, Sign] {
        take(&first, request("cluster", step)).await.unwrap();
    }
    let fifth = take(&first, request("cluster", Retire)).await;
    assert_refused(fifth, Code::FailedPrecondition, "would have to join afresh: worker `other`");
    take(&first, RotateCaRequest { force: true, ..request("cluster", Retire) }).await.unwrap();
    let known_by_new = Client::new(&plane, away.certificate.der.clone(), &joiner.key);
    eventually(async || renew(&known_by_new).await.err().filter(|it| it.message().contains("join again"))).await;
}

async fn a_replica_stops_serving_a_database_that_a_newer_one_has_migrated(plane: Plane) {
    let plane = plane.serving(&[]).await;
    plane.database.edit("UPDATE schema_version SET version = version + 1, newest = '99.0.0'").await;
    let status = plane.owner().access().status(StatusRequest {}).await;
    assert_refused(status, Code::Unavailable, "the database is from a newer version of Limen");
    assert!(plane.log().contains("upgrade limen-control-plane"));
}
