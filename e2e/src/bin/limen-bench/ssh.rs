//! SSH through Limen, beside two OpenSSH jumps and the direct path to the same sshd.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use limen_e2e::{Cluster, Options, Person, Run, Sshd, eventually, free_port, keygen, login, program};

use crate::figure::{Goal, median, report, seconds};

const CONNECTIONS: usize = 41;
const COPIES: usize = 5;
const COPY_MIB: u64 = 512;
const LOCKS: usize = 21;

/// The three ways to the target.
struct Paths {
    cluster: Cluster,
    alice: Person,
    _jumps: [Sshd; 2],
}

pub(crate) fn measure() {
    let paths = Paths::new();
    println!("{}", program("ssh").arg("-V").run().stderr);
    std::thread::sleep(Duration::from_secs(6));
    let fresh_kib = paths.cluster.worker.rss_kib();

    let [limen, jumps, direct] =
        paths.race(CONNECTIONS, |mut ssh| 1000.0 * seconds(ssh.arg("true").stdin(Stdio::null())));
    let measured = format!("Limen {limen:.1} ms, two jumps {jumps:.1} ms, direct {direct:.1} ms");
    report("ssh host true", &measured, jumps / limen, Goal::AtLeast(3.0), "times as fast as two jumps");

    let file = paths.cluster.path("bulk");
    File::create(&file).and_then(|file| file.set_len(COPY_MIB << 20)).unwrap();
    paths.copy("Bulk copy up", |ssh| ssh.arg("cat >/dev/null").stdin(File::open(&file).unwrap()));
    paths.copy("Bulk copy down", |ssh| ssh.arg("cat").arg(&file).stdin(Stdio::null()));

    let locks: Vec<_> = (0..LOCKS).map(|_| paths.lock()).collect();
    let slowest = locks.iter().copied().fold(0.0, f64::max);
    let measured = format!("median {:.1} ms of {LOCKS}", median(locks));
    report(
        "From starting `limen admin lock` to the exit of ssh",
        &measured,
        slowest,
        Goal::AtMost(100.0),
        "ms at worst",
    );

    // The figures are those of sessions that were audited and recorded.
    let sessions = CONNECTIONS + 2 * COPIES + LOCKS;
    eventually("the end of every session", || (paths.cluster.events("session.end").len() == sessions).then_some(()));
    std::thread::sleep(Duration::from_secs(15));
    let [fresh, used] = [fresh_kib, paths.cluster.worker.rss_kib()].map(|kib| kib as f64 / 1024.0);
    let measured = format!("{fresh:.1} MiB after joining, {used:.1} MiB after all the sessions above");
    report("An idle worker's resident memory", &measured, fresh.max(used), Goal::AtMost(20.0), "MiB");
}

impl Paths {
    fn new() -> Self {
        let (cluster, alice) = Cluster::with_alice(Options::default());
        let jumps = ["jump-1", "jump-2"].map(|name| Sshd::start(&cluster.path(name), free_port(), ""));
        let key = keygen("ed25519", &cluster.path("key"));
        let (mut config, mut known_hosts) = (String::new(), String::new());
        for (name, sshd) in [("jump-1", &jumps[0]), ("jump-2", &jumps[1]), ("sshd", &cluster.sshd)] {
            fs::write(cluster.path(name).join("authorized_keys"), &key).unwrap();
            config += &format!("Host {name}\nPort {}\n", sshd.port);
            known_hosts += &format!("[127.0.0.1]:{} {}\n", sshd.port, sshd.host_key);
        }
        config += &format!(
            "Host *\nHostName 127.0.0.1\nUser {}\nIdentityFile {:?}\nIdentitiesOnly yes\nUserKnownHostsFile {:?}\n\
             UpdateHostKeys no\nPreferredAuthentications publickey\nCiphers aes128-gcm@openssh.com\nKexAlgorithms curve25519-sha256\n",
            login(),
            cluster.path("key"),
            cluster.path("known_hosts"),
        );
        fs::write(cluster.path("known_hosts"), known_hosts).unwrap();
        fs::write(cluster.path("ssh_config"), config).unwrap();
        Self { cluster, alice, _jumps: jumps }
    }

    /// The median of `sample` through Limen, through two jumps and direct. They take turns, and so share any noise.
    fn race(&self, rounds: usize, sample: impl Fn(Command) -> f64) -> [f64; 3] {
        let openssh = |args: &[&str]| {
            let mut ssh = program("ssh");
            ssh.arg("-F").arg(self.cluster.path("ssh_config")).args(args);
            ssh
        };
        let mut samples = [const { Vec::new() }; 3];
        for _ in 0..rounds {
            let mut limen = self.alice.openssh("ssh");
            limen.arg(self.alice.host("web"));
            let paths = [limen, openssh(&["-J", "jump-1,jump-2", "sshd"]), openssh(&["sshd"])];
            samples.iter_mut().zip(paths).for_each(|(samples, ssh)| samples.push(sample(ssh)));
        }
        samples.map(median)
    }

    fn copy(&self, what: &str, copying: impl Fn(&mut Command) -> &mut Command) {
        let [limen, jumps, direct] = self.race(COPIES, |mut ssh| COPY_MIB as f64 / seconds(copying(&mut ssh)));
        let measured = format!("Limen {limen:.0} MiB/s, two jumps {jumps:.0} MiB/s, direct {direct:.0} MiB/s");
        report(what, &measured, limen / jumps, Goal::AtLeast(1.0), "times as fast as two jumps");
    }

    /// Milliseconds until a locked person's shell is gone.
    fn lock(&self) -> f64 {
        let mut shell = self.alice.shell("web");
        let started = Instant::now();
        let mut lock = self.cluster.admin(&["lock", "alice@example.com"]).stdout(Stdio::null()).spawn().unwrap();
        // Waiting on the child closes its input, which must not be what ends the shell.
        let _input = shell.0.child.stdin.take();
        shell.0.child.wait().unwrap();
        let elapsed = started.elapsed();
        assert!(lock.wait().unwrap().success());
        shell.ends_with("locked");
        self.cluster.admin(&["unlock", "alice@example.com"]).ok();
        std::thread::sleep(Duration::from_millis(200));
        1000.0 * elapsed.as_secs_f64()
    }
}
