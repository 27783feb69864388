//! Fleets: the person names a host, and the worker reaches it only if it is in range and certified under that name.

use std::fs;

use limen_e2e::{Cluster, Options, Person, Run, Sshd, around, binary, certify_host, free_port, keygen, login, program};

use super::with_option;

/// The fleets `near` (127.0.0.0/29) and `far` (127.0.0.8/29). One sshd plays the hosts .1, .2, .3, .9 and .17, and has
/// a certificate for `localhost`, `*.batch.test` and all of those but .3.
struct Fleets {
    hosts: Sshd,
    cluster: Cluster,
    alice: Person,
}

impl Fleets {
    fn start() -> Self {
        let (cluster, alice) = Cluster::with_alice(Options::default());
        let (port, key) = (free_port(), cluster.path("fleet-key"));
        keygen("ed25519", &key);
        let authority = keygen("ed25519", &cluster.path("ca"));
        let certified =
            certify_host(&cluster.path("ca"), &key, "localhost,*.batch.test,127.0.0.1,127.0.0.2,127.0.0.9,127.0.0.17");
        let addresses = [2, 3, 9, 17].map(|host| format!("ListenAddress 127.0.0.{host}:{port}\n")).concat();
        let hosts = Sshd::start(&cluster.path("fleet"), port, &(certified + &addresses));
        hosts.trust(&cluster.admin(&["ca", "export", "ssh-user", "--grant", "workers"]).ok());
        let this = Self { hosts, cluster, alice };
        this.allow_targets("127.0.0.0/8");
        this.apply(&[("near", "127.0.0.0/29"), ("far", "127.0.0.8/29")], &authority);
        this
    }

    #[track_caller]
    fn apply(&self, fleets: &[(&str, &str)], authority: &str) {
        let fleet = |(name, range): &(&str, &str)| {
            format!(
                "[resource.{name}]\nkind = 'ssh'\nhosts = '{range}'\nport = {}\nhost_ca = '{authority}'\n\
                 labels = {{ env = 'test' }}\nvia = {{ pool = 'main' }}\n",
                self.hosts.port
            )
        };
        self.cluster.apply(&[("policy/fleets.toml", &fleets.iter().map(fleet).collect::<String>())]);
    }

    fn allow_targets(&self, range: &str) {
        self.cluster.set_local_policy(&format!("allowed_targets = ['{range}']"));
    }
}

#[test]
fn a_host_is_reached_by_address_or_by_name_and_the_trail_says_which() {
    let fleets = Fleets::start();
    let Fleets { hosts, cluster, alice } = &fleets;
    for (host, fleet, address) in
        [("127.0.0.2", "near", "127.0.0.2"), ("localhost", "near", "127.0.0.1"), ("127.0.0.9", "far", "127.0.0.9")]
    {
        let reached = alice.ssh(&format!("{host}.{fleet}"), "echo $SSH_CONNECTION").ok();
        assert!(reached.ends_with(&format!(" {address} {}\n", hosts.port)), "{reached}");
        let start = cluster.event("session.start", |start| start["host"] == host && start["resource"] == fleet);
        assert_eq!(start["target_address"], format!("{address}:{}", hosts.port));
        for kind in ["ssh.exec", "session.end"] {
            assert_eq!(cluster.event(kind, |event| event["session"] == start["session"])["host"], host);
        }
        assert_eq!(cluster.sessions()[0]["host"], host);
        assert!(cluster.admin(&["sessions"]).ok().contains(&format!("{host}.{fleet}")));
        limen_e2e::Web::enter(alice).get("/console/my-sessions").says(200, &format!(">{host}<"));
    }
    let reached = alice.limen(&["ssh", &format!("{}@127.0.0.2.near", login()), "echo $SSH_CONNECTION"]).ok();
    assert!(reached.contains(" 127.0.0.2 "), "{reached}");

    let mut shell = alice.shell("127.0.0.2.near");
    fleets.apply(&[("near", "127.0.0.0/31")], fs::read_to_string(cluster.path("ca.pub")).unwrap().trim());
    shell.ends_with("changed");
    alice.ssh("127.0.0.2.near", "true").fails_with("`127.0.0.2` is not one of the `hosts` of `near`");
}

#[test]
fn a_host_must_be_in_range_in_the_workers_scope_and_certified() {
    let fleets = Fleets::start();
    let Fleets { hosts, cluster, alice } = &fleets;
    for (host, fleet) in [("127.0.0.17", "near"), ("127.0.0.2", "far"), ("localhost", "far")] {
        alice
            .ssh(&format!("{host}.{fleet}"), "true")
            .fails_with(&format!("`{host}` is not one of the `hosts` of `{fleet}`"));
        let denied = cluster.event("session.denied", |denied| denied["host"] == host && denied["resource"] == fleet);
        assert_eq!(denied["cause"], "not_allowed");
    }
    // A resolver would read each as 127.0.0.1.
    for spelling in ["0x7f000001.near", "127.1.near"] {
        alice.ssh(spelling, "true").fails_with("is neither an address nor a name");
    }
    alice.ssh("near", "true").fails_with("`near` is a fleet; name one of its hosts");
    alice.ssh("127.0.0.2.web", "true").fails_with("`web` is not a fleet");
    cluster.person("bob@example.com", &[]).ssh("127.0.0.2.near", "true").fails_with("policy does not let");
    alice.ssh("127.0.0.4.near", "true").fails_with("Connection refused");
    alice.ssh("127.0.0.3.near", "true").fails_with("the certificate does not name `127.0.0.3`");

    // The worker's certificate for one host is none for the next, so a proxy cannot swap them.
    let limen = binary("limen").get_program().display().to_string();
    let pipe = format!("{limen} ssh-pipe --home {} %r 127.0.0.1.near.test.limen", alice.home.display());
    with_option(alice, "ProxyCommand", &pipe)
        .ssh("127.0.0.2.near", "true")
        .fails_with("name is not a listed principal");

    fleets.allow_targets("127.0.0.1");
    alice.ssh("127.0.0.2.near", "true").fails_with("target_out_of_scope");

    fleets.apply(&[("near", "127.0.0.0/29")], &keygen("ed25519", &cluster.path("other-ca")));
    alice.ssh("127.0.0.1.near", "true").fails_with("not a trusted authority");
    assert_eq!(hosts.logins(), 0);
}

#[test]
fn a_suffix_takes_in_the_names_below_it_but_not_another_resources_address() {
    let mut fleets = Fleets::start();
    let Fleets { hosts, cluster, .. } = &mut fleets;
    let names = "127.0.0.1 localhost\n127.0.0.17 a.batch.test a.other.test\n\
                 127.0.0.9 ranged.batch.test\n127.0.0.3 single.batch.test\n";
    fs::write(cluster.path("hosts"), names).unwrap();
    // Only this worker sees those names.
    let mut private = program("unshare");
    private.args(["--map-root-user", "--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
    private.arg(cluster.path("hosts"));
    cluster.replace_worker(&mut around(private, &cluster.worker("worker")));
    cluster.commit(&[("policy/single.toml", &hosts.resource("single", "main").replace("127.0.0.1", "127.0.0.3"))]);

    let reached = format!(" 127.0.0.17 {}\n", hosts.port);
    let authority = fs::read_to_string(cluster.path("ca.pub")).unwrap();
    fleets.apply(&[("batch", "*.batch.test"), ("far", "127.0.0.8/29")], authority.trim());
    let Fleets { hosts, cluster, alice } = &fleets;
    assert!(alice.ssh("a.batch.test.batch", "echo $SSH_CONNECTION").ok().ends_with(&reached));
    alice.ssh("a.other.test.batch", "true").fails_with("is not one of the `hosts` of `batch`");
    for (host, owner) in [("ranged.batch.test", "`far`"), ("single.batch.test", "`single`")] {
        let told = alice.ssh(&format!("{host}.batch"), "true").fails_with("to the address of another resource");
        let denied = cluster.event("session.denied", |denied| denied["host"] == host);
        assert!(denied.to_string().contains(owner) && !told.contains(owner), "{denied}");
    }
    assert_eq!(hosts.logins(), 1);
}

#[test]
fn a_host_with_the_key_or_the_name_of_another_resource_is_not_reached_through_a_fleet() {
    let Fleets { hosts, cluster, alice } = &Fleets::start();
    let public = |name: &str| fs::read_to_string(cluster.path(name)).unwrap().trim().to_owned();
    let apply = |host: &str, port: u16, trust: &str| {
        let table =
            format!("[resource.strict]\nkind = 'ssh'\naddress = '{host}:{port}'\n{trust}\nvia = {{ pool = 'main' }}\n");
        cluster.apply(&[("policy/strict.toml", &table)]);
    };
    let by_key = format!("host_keys = '{}'", public("fleet-key.pub"));
    let by_name = format!("host_ca = '{}'", public("ca.pub"));
    for (host, trust) in [("strict.test", &by_key), ("127.0.0.17", &by_name)] {
        apply(host, hosts.port, trust);
        let told = alice.ssh("127.0.0.2.near", "true").fails_with("is the host of another resource");
        assert!(!told.contains("`strict`"), "{told}");
    }
    assert_eq!(hosts.logins(), 0);

    apply("strict.test", free_port(), &by_key);
    alice.ssh("127.0.0.2.near", "true").ok();
}
