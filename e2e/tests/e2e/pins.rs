//! Host keys that are pinned at first use belong to an address in a network, and not to a resource's name.

use limen_e2e::{Cluster, Options, Run, Signal, Sshd, free_port};

fn unpinned(sshd: &Sshd, name: &str, pool: &str) -> String {
    sshd.resource(name, pool).replace("host_keys", "# host_keys")
}

/// Another server at the same address, which trusts the workers of `grant`.
fn replace(cluster: &Cluster, mut sshd: Sshd, folder: &str, grant: &str) -> Sshd {
    sshd.process.stop(Signal::TERM);
    let successor = Sshd::start(&cluster.path(folder), sshd.port, "");
    successor.trust(&cluster.admin(&["ca", "export", "ssh-user", "--grant", grant]).ok());
    successor
}

#[test]
fn a_pin_outlives_a_rename_and_binds_no_other_network() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let host = replace(&cluster, Sshd::start(&cluster.path("none"), free_port(), ""), "host", "workers");
    cluster.apply(&[("policy/db.toml", &unpinned(&host, "db", "main"))]);
    alice.ssh("db", "true").ok();

    let impostor = replace(&cluster, host, "impostor", "workers");
    let renamed = unpinned(&impostor, "orders-db", "main");
    cluster.apply(&[("policy/db.toml", &renamed)]);
    alice.ssh("orders-db", "true").fails_with("host key");
    assert_eq!(impostor.logins(), 0);

    let grant = "[grant.elsewhere]\nkind = 'worker'\njoin = 'token'\nlabels = { pool = 'elsewhere' }\n";
    cluster.apply(&[("policy/elsewhere.toml", &(unpinned(&impostor, "far", "elsewhere") + grant))]);
    let _worker = cluster.add_worker("far", "elsewhere");
    let far = replace(&cluster, impostor, "far-host", "elsewhere");
    alice.ssh("far", "true").ok();

    let _rebuilt = replace(&cluster, far, "rebuilt", "workers");
    alice.ssh("orders-db", "true").fails_with("host key");
    cluster.admin(&["forget-host-key", "orders-db"]).ok();
    alice.ssh("orders-db", "true").ok();
    assert_eq!(Vec::from_iter(cluster.events("host_key.forget").iter().map(|it| it["resource"].clone())), ["db"]);
}
