//! The service-account tokens of a real API server.

use limen_e2e::{Cluster, Kubernetes, Options, Run};

use super::{WITHHELD, audience, is_refused, through};

#[test]
fn a_pod_joins_with_its_token_and_once_revoked_gains_nothing_by_a_new_key() {
    let kubernetes = Kubernetes::start();
    let jwks = kubernetes.kubectl(&["get", "--raw", "/openid/v1/jwks"]).ok();
    let policy = format!(
        "[grant.pods]\nkind = 'worker'\njoin = 'oidc'\nissuer = 'https://localhost'\njwks = '{}'\n\
         claims = {{ 'kubernetes.io/namespace' = 'limen', 'kubernetes.io/serviceaccount/name' = 'limen-worker' }}\n",
        jwks.trim()
    );
    let cluster = Cluster::start(Options { policy, ..Options::default() });
    kubernetes.kubectl(&["create", "serviceaccount", "limen-worker"]).ok();
    let spec = r#"--overrides={"spec":{"serviceAccountName":"limen-worker"}}"#;
    kubernetes.kubectl(&["label", "namespace", "limen", "pod-security.kubernetes.io/enforce-"]).ok();
    for (namespace, pod) in [("limen", "first"), ("limen", "second"), ("default", "first")] {
        kubernetes.kubectl(&["run", pod, "-n", namespace, "--image=localhost/none", spec]).ok();
    }
    let ours = format!("--audience={}", audience(&cluster));
    let worker = |name, namespace, flags: &[&str]| {
        let jwt = kubernetes.kubectl(&["create", "token", "limen-worker", "-n", namespace]).args(flags).ok();
        through(&cluster, "pods", Some(&jwt), cluster.worker(name))
    };
    let (pod, [first, second]) =
        ("--bound-object-kind=Pod", ["--bound-object-name=first", "--bound-object-name=second"]);
    let refused = |mut worker, told, truth| is_refused(&cluster, &mut worker, "enroll.refused", told, truth);

    refused(worker("a", "limen", &[&ours]), "not bound to a pod", "not bound to a pod");
    refused(worker("a", "limen", &[pod, first]), "audience must be", "audience must be");
    refused(worker("a", "default", &[&ours, pod, first]), WITHHELD, "is `default`, not `limen`");

    let mut joined = cluster.spawn("a", &mut worker("a", "limen", &[&ours, pod, first]));
    cluster.awaits_worker("a");
    let event = cluster.event("worker.enroll", |event| event["name"] == "a");
    assert_eq!([&event["token_type"], &event["claims"]["kubernetes.io/pod/name"]], ["oidc", "first"]);

    cluster.admin(&["revoke", "a"]).ok();
    assert!(!joined.exit().success());
    refused(worker("b", "limen", &[&ours, pod, first]), "which was revoked", "which was revoked");
    let _replacement = cluster.spawn("b", &mut worker("b", "limen", &[&ours, pod, second]));
    cluster.awaits_worker("b");
}
