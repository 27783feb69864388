//! The worker logs in only to the host that policy names, and the person hears what is wrong with it.

use std::fs;
use std::net::TcpListener;

use limen_e2e::{Cluster, Options, Run, Signal, Sshd, certify_host, free_port, keygen, program};

/// Makes `web` whatever listens on `port`, trusted by the keys in `trust`.
#[track_caller]
fn point_web_at(cluster: &Cluster, port: u16, trust: &str) {
    let web = format!(
        "[resource.web]\nkind = 'ssh'\naddress = '127.0.0.1:{port}'\n{trust}\n\
         labels = {{ env = 'test' }}\nvia = {{ pool = 'main' }}\n"
    );
    cluster.apply(&[("policy/web.toml", &web)]);
}

/// Replaces the cluster's sshd with one from the folder `name`, on the same port.
fn rebuild(cluster: &mut Cluster, name: &str, settings: &str) {
    cluster.sshd.process.stop(Signal::TERM);
    cluster.sshd = Sshd::start(&cluster.path(name), cluster.sshd.port, settings);
    cluster.sshd.trust(&cluster.admin(&["ca", "export", "ssh-user", "--resource", "web"]).ok());
}

#[test]
fn a_host_whose_key_is_not_in_git_sees_no_login() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    alice.ssh("web", "true").ok();
    let old = cluster.sshd.host_key.clone();

    rebuild(&mut cluster, "rebuilt", "LogLevel DEBUG1");
    let told = alice.ssh("web", "true").fails_with("the host key of `web` is not trusted");
    assert!(told.contains("update its `host_keys`"), "{told}");
    cluster.event("session.end", |end| end["cause"] == "target_untrusted");
    assert!(!cluster.sshd.process.log().contains("userauth-request"));

    point_web_at(&cluster, cluster.sshd.port, &format!("host_keys = ['{old}', '{}']", cluster.sshd.host_key));
    alice.ssh("web", "true").ok();
    assert!(cluster.sshd.process.log().contains("userauth-request"));
}

#[test]
fn a_host_with_rsa_and_ecdsa_keys_shows_the_one_that_git_trusts() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let keys = ["ecdsa", "rsa"].map(|kind| keygen(kind, &cluster.path(kind)));
    // Each key is also the authority that certifies the other.
    let pairs = [("ecdsa", "rsa"), ("rsa", "ecdsa")];
    let certified = pairs.map(|(ca, key)| certify_host(&cluster.path(ca), &cluster.path(key), "127.0.0.1"));
    rebuild(&mut cluster, "rebuilt", &certified.concat());
    for key in &keys {
        point_web_at(&cluster, cluster.sshd.port, &format!("host_keys = '{key}'"));
        alice.ssh("web", "true").ok();
    }
    for (authority, certified) in keys.iter().zip(&certified) {
        rebuild(&mut cluster, "rebuilt", certified);
        point_web_at(&cluster, cluster.sshd.port, &format!("host_ca = '{authority}'"));
        alice.ssh("web", "true").ok();
    }
}

#[test]
fn a_key_pinned_at_first_use_binds_every_worker_until_it_is_forgotten() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    point_web_at(&cluster, cluster.sshd.port, "");
    alice.ssh("web", "true").ok();
    alice.ssh("web", "true").ok();
    let old = cluster.sshd.host_key.clone();

    rebuild(&mut cluster, "rebuilt", "");
    alice.ssh("web", "true").fails_with("the host key of `web` is not trusted");
    cluster.worker.stop(Signal::TERM);
    let _second = cluster.add_worker("second", "workers");
    alice.ssh("web", "true").fails_with("limen admin forget-host-key web");
    assert_eq!(cluster.sshd.logins(), 0);

    alice.limen(&["admin", "forget-host-key", "web"]).fails_with("admin");
    cluster.admin(&["forget-host-key", "web"]).ok();
    assert_eq!(cluster.event("host_key.forget", |_| true)["public_key"], old);
    alice.ssh("web", "true").ok();
    let pins: Vec<_> = cluster.events("host_key.pin").iter().map(|pin| pin["public_key"].clone()).collect();
    assert_eq!(pins, [old, cluster.sshd.host_key.clone()]);
}

#[test]
fn host_ca_trusts_only_its_own_certificate_for_that_address() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    keygen("ed25519", &cluster.path("other-ca"));
    point_web_at(&cluster, cluster.sshd.port, &format!("host_ca = '{}'", keygen("ed25519", &cluster.path("ca"))));
    alice.ssh("web", "true").fails_with("came without a certificate");

    let mut certified = |ca: &str, name: &str, validity: &str| {
        let mut sign = program("ssh-keygen");
        sign.args(["-h", "-I", "web", "-n", name, "-V", validity, "-s"]).arg(cluster.path(ca));
        sign.arg(cluster.path("sshd/host-key.pub")).ok();
        let settings = format!("HostCertificate {}", cluster.path("sshd/host-key-cert.pub").display());
        rebuild(&mut cluster, "sshd", &settings);
        alice.ssh("web", "true")
    };
    certified("other-ca", "127.0.0.1", "-1h:+1h").fails_with("not a trusted authority");
    certified("ca", "db.example.com", "-1h:+1h").fails_with("does not name `127.0.0.1`");
    certified("ca", "127.0.0.1", "-2h:-1h").fails_with("the certificate expired");
    certified("ca", "127.0.0.1", "-1h:+1h").ok();
}

#[test]
fn a_target_that_refuses_is_down_or_hangs_is_named_as_the_trouble() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    fs::remove_file(cluster.path("sshd/user-ca.pub")).unwrap();
    alice
        .ssh("web", "true")
        .fails_with("`TrustedUserCAKeys` holds what `limen admin ca export ssh-user --resource NAME` prints");
    cluster.event("session.end", |end| end["cause"] == "target_refused");

    cluster.sshd.process.stop(Signal::TERM);
    alice.ssh("web", "true").fails_with("the worker cannot reach the target: Connection refused");
    cluster.event("session.denied", |denied| denied["cause"] == "target_unreachable");

    let (port, keys) = (free_port(), format!("host_keys = '{}'", cluster.sshd.host_key));
    let _silent = TcpListener::bind(("127.0.0.1", port)).unwrap();
    point_web_at(&cluster, port, &keys);
    alice.ssh("web", "true").fails_with("the target did not answer");
    cluster.event("session.end", |end| end["cause"] == "target_unreachable");
}
