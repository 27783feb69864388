//! Losing every signing key, and pinning each host to new ones.

use std::fs;

use limen_e2e::{Cluster, Minio, Options, Run, Runbook, Signal, Web, allow, binary, eventually, keygen};

use super::{PAGE, in_repo, is_told, on_host, path};

pub(super) const HEADINGS: [&str; 1] = ["Every signing key is lost"];

#[test]
fn new_signing_keys_count_only_on_hosts_that_were_pinned_to_them() {
    let minio = Minio::start();
    let export =
        [("LIMEN_AUDIT_S3_URL", "s3://plain/limen".into()), ("LIMEN_AUDIT_CHECKPOINT_INTERVAL", "200ms".into())];
    let control_plane = minio.env().into_iter().chain(export).collect();
    let policy = "[grant.others]\nkind = 'worker'\njoin = 'token'\nlabels = { pool = 'other' }\n".to_owned();
    let (mut cluster, alice) = Cluster::with_alice(Options { control_plane, policy, ..Options::default() });
    let mut missed = cluster.add_worker("missed", "others");
    cluster.control_plane().args(["backup", &path(&cluster, "backup.db")]).ok();
    let local = |key: &str| format!("allowed_targets = ['127.0.0.1']\nsigners = ['{}']\n", key.trim());
    cluster.set_local_policy(&local(&fs::read_to_string(cluster.path("signing-key.pub")).unwrap()));
    alice.gets_in("web");

    fs::remove_file(cluster.path("signing-key")).unwrap();
    let new = keygen("ed25519", &cluster.path("new-key"));
    let settings = format!("format = 1\ncluster = 'test'\n[signing.keys]\nnew = '{new}'\n");
    cluster.commit(&[("limen.toml", &settings), ("policy/bob.toml", &allow("bob", "bob@example.com"))]);
    let apply = ["apply", "--yes", "--wait", "--key", &path(&cluster, "new-key")];
    cluster.in_repo(&apply).fails_with("not one of the cluster's signing keys");

    let mut book = Runbook::read(PAGE);
    book.replace("~/.ssh/limen-new", path(&cluster, "new-key"));
    book.replace("repin.release", path(&cluster, "repin.release"));
    book.replace("/var/lib/limen-", path(&cluster, "") + "/");
    let digest = in_repo(&cluster, &book, HEADINGS[0], 0).ok().lines().last().unwrap().to_owned();
    let (other, step) = ("0".repeat(64), |nth| on_host(&cluster, &book, HEADINGS[0], nth));
    let repin_worker = |digest: &str, dir: &str| {
        let mut repin = binary("limen-worker");
        repin.args(["repin", digest, "--data-dir", &path(&cluster, dir)]);
        repin
    };
    repin_worker(&digest, "repo").fails_with("is not the data folder of a proxy or worker that has joined");
    repin_worker(&other, "missed").ok();
    step(1).env("DIGEST", &digest).ok();
    step(2).env("DIGEST", &other).fails_with("not the pinned");
    let unsigned = path(&cluster, "unsigned.release");
    cluster.in_repo(&["compile", "--out", &unsigned]).ok();
    cluster.control_plane().args(["repin", &digest, "--release", &unsigned]).fails_with("the release is not signed");
    step(2).env("DIGEST", &digest).ok();
    book.assert_followed(&HEADINGS);

    missed.logs("not one of the cluster's signing keys");
    let bob = cluster.person("bob@example.com", &[]);
    is_told(&bob, "is signed by none of `signers`");
    cluster.set_local_policy(&local(&new));
    bob.gets_in("web");
    assert_eq!(cluster.component("missed").unwrap()["serial"], 1);
    repin_worker(&digest, "missed").ok();
    cluster.commit(&[]);
    cluster.in_repo(&apply).ok();
    for name in ["proxy", "worker", "missed"] {
        cluster.event("component.repin", |it| it["name"] == name && it["digest"] == *digest);
    }
    assert_eq!(cluster.event("cluster.repin", |_| true)["by"], "host");

    // The break in the chain survives a restore from before it, and the start that follows.
    let published = cluster.event("release.publish", |it| it["serial"] == 2)["seq"].as_u64();
    let last_of = |key: &str| key.strip_suffix(".jsonl.gz")?.rsplit('-').next()?.parse().ok();
    eventually("the export", || {
        minio.list("plain/limen/events/").iter().any(|key| last_of(key) > published).then_some(())
    });
    cluster.control_plane.stop(Signal::KILL);
    for journal in ["wal", "shm"] {
        let _ = fs::remove_file(cluster.path(format!("control-plane/limen.db-{journal}")));
    }
    fs::copy(cluster.path("backup.db"), cluster.path("control-plane/limen.db")).unwrap();
    cluster.control_plane().args(["recover", "--release", &path(&cluster, "proxy/releases")]).ok();
    cluster.control_plane = cluster.start_control_plane();
    bob.gets_in("web");
    let releases = cluster.admin(&["releases", "--format", "json"]).json();
    assert_eq!(Vec::from_iter(releases.as_array().unwrap().iter().map(|it| &it["repinned"])), [false, true, false]);
    assert!(cluster.admin(&["releases"]).ok().contains("new (re-pinned)"));
    let web = Web::enter(&cluster.admin);
    let page = eventually("the plan", || {
        Some(web.get("/console/releases/2").body).filter(|it| it.contains("bob@example.com"))
    });
    assert!(page.contains("re-pinned"));
}
