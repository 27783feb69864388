//! SSH through Limen, beside two OpenSSH jumps and the direct path to the same sshd.

mod delay;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use limen_e2e::{Cluster, Options, Person, Process, Run, Signal, Sshd, eventually, free_port, keygen, login, program};

use crate::figure::{Goal, median, race, report, seconds};

const CONNECTIONS: usize = 41;
const COPIES: usize = 5;
const COPY_MIB: u64 = 512;
const LOCKS: usize = 21;
const INTERRUPTS: usize = 5;
const FAR_COPY_MIB: u64 = 128;
const ROUND_TRIP: Duration = Duration::from_millis(100);

/// The three ways to the target.
struct Paths {
    cluster: Cluster,
    alice: Person,
    _jumps: [Sshd; 2],
}

pub(crate) fn measure() {
    let mut paths = Paths::new();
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

    let slowest = (0..INTERRUPTS).map(|_| paths.interrupt()).fold(0.0, f64::max);
    report(
        "From Ctrl-C during `yes` to the next command's output",
        "in a terminal",
        slowest,
        Goal::AtMost(1000.0),
        "ms at worst",
    );
    paths.stall();

    // The figures are those of sessions that were audited and recorded.
    let sessions = CONNECTIONS + 2 * COPIES + LOCKS + INTERRUPTS + 1;
    eventually("the end of every session", || (paths.cluster.events("session.end").len() == sessions).then_some(()));
    std::thread::sleep(Duration::from_secs(15));
    let [fresh, used] = [fresh_kib, paths.cluster.worker.rss_kib()].map(|kib| kib as f64 / 1024.0);
    let measured = format!("{fresh:.1} MiB after joining, {used:.1} MiB after all the sessions above");
    report("An idle worker's resident memory", &measured, fresh.max(used), Goal::AtMost(20.0), "MiB");

    paths.far_copy();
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

    fn limen(&self, options: &[&str]) -> Command {
        let mut ssh = self.alice.openssh("ssh");
        ssh.args(options).arg(self.alice.host("web"));
        ssh
    }

    fn openssh(&self, args: &[&str]) -> Command {
        let mut ssh = program("ssh");
        ssh.arg("-F").arg(self.cluster.path("ssh_config")).args(args);
        ssh
    }

    /// The median of `sample` through Limen, through two jumps and direct.
    fn race(&self, rounds: usize, sample: impl Fn(Command) -> f64) -> [f64; 3] {
        let paths: [&dyn Fn() -> Command; 3] =
            [&|| self.limen(&[]), &|| self.openssh(&["-J", "jump-1,jump-2", "sshd"]), &|| self.openssh(&["sshd"])];
        race(rounds, paths, |ssh| sample(ssh()))
    }

    fn copy(&self, what: &str, copying: impl Fn(&mut Command) -> &mut Command) {
        let [limen, jumps, direct] = self.race(COPIES, |mut ssh| COPY_MIB as f64 / seconds(copying(&mut ssh)));
        let measured = format!("Limen {limen:.0} MiB/s, two jumps {jumps:.0} MiB/s, direct {direct:.0} MiB/s");
        report(what, &measured, limen / jumps, Goal::AtLeast(1.0), "times as fast as two jumps");
    }

    /// Moves both the user and the worker away from the proxy, each by half of the round trip.
    fn far_copy(&mut self) {
        let far_proxy = format!("localhost:{}", delay::relay(self.cluster.proxy_port, ROUND_TRIP / 2));
        self.cluster.worker.stop(Signal::TERM);
        self.cluster.worker =
            self.cluster.spawn("worker", self.cluster.worker("worker").args(["--proxy-addr", &far_proxy]));
        self.cluster.worker.logs("tunnel open");
        self.alice = self.cluster.person("alice@example.com", &["--proxy", &far_proxy]);
        eventually("a session through the far worker", || {
            self.limen(&[]).arg("true").run().status.success().then_some(())
        });
        let port = self.cluster.sshd.port;
        let (far_sshd, alias) =
            (format!("-p{}", delay::relay(port, ROUND_TRIP)), format!("-oHostKeyAlias=[127.0.0.1]:{port}"));
        let download = format!("head -c {FAR_COPY_MIB}M /dev/zero");
        let [limen, direct] = [self.limen(&[]), self.openssh(&[&far_sshd, &alias, "sshd"])]
            .map(|mut ssh| FAR_COPY_MIB as f64 / seconds(ssh.arg(&download).stdin(Stdio::null())));
        let measured = format!("Limen {limen:.1} MiB/s, direct {direct:.1} MiB/s");
        report("Bulk copy down, 100 ms away", &measured, limen / direct, Goal::AtLeast(0.8), "times as fast as direct");
    }

    /// What an endless download that nobody reads costs the worker and the proxy.
    fn stall(&self) {
        let resident = || (self.cluster.worker.rss_kib() + self.cluster.proxy.rss_kib()) as f64 / 1024.0;
        let _download = Process::start_unlogged(self.limen(&["-n"]).arg("cat /dev/zero").stdout(Stdio::piped()));
        let [early, late] = [1, 5].map(|seconds| {
            std::thread::sleep(Duration::from_secs(seconds));
            resident()
        });
        let measured = format!("{early:.1} MiB after 1 s, {late:.1} MiB after 6 s");
        report(
            "The worker and the proxy under a stalled download",
            &measured,
            late - early,
            Goal::AtMost(1.0),
            "MiB of growth",
        );
    }

    /// Milliseconds until a flooded terminal answers again.
    fn interrupt(&self) -> f64 {
        let mut ssh = Process::start_unlogged(self.limen(&["-tt", "-q"]).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (mut keys, mut screen) = (ssh.child.stdin.take().unwrap(), ssh.child.stdout.take().unwrap());
        keys.write_all(b"yes\n").unwrap();
        std::io::copy(&mut (&mut screen).take(4 << 20), &mut std::io::sink()).unwrap();
        let started = Instant::now();
        keys.write_all(b"\x03printf '\\1'\n").unwrap();
        BufReader::new(&mut screen).skip_until(1).unwrap();
        assert!(ssh.is_running());
        1000.0 * started.elapsed().as_secs_f64()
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
