//! Clients that are not OpenSSH, set up as the manual shows, and OpenSSH in two versions.

mod settings;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use limen_e2e::{Cluster, Options, Person, Run, Sshd, binary, free_port, keygen, login, program};

use super::{noise, with_option};

const NOT_ALLOWED: &str = "policy does not let alice@example.com reach `missing`";

const WITH_ASYNCSSH: &str = "
import asyncio, asyncssh, sys
async def main(config, target, command):
    login, host = target.split('@')
    async with asyncssh.connect(host, username=login, config=config) as connection:
        ran = await connection.run(command, encoding=None)
        sys.stdout.buffer.write(ran.stdout)
        return ran.exit_status
sys.exit(asyncio.run(main(*sys.argv[1:])))
";

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// `client`, given a target and a command, works as Alice, and only with a worker that is certified for that target.
/// `refusal` and `distrust` are what it says when policy refuses, and when the worker is not so certified.
#[track_caller]
fn works_and_checks_the_worker([refusal, distrust]: [&str; 2], client: impl Fn(&Person) -> Command) {
    let other =
        "[resource.db]\nkind = 'ssh'\naddress = '127.0.0.1:1'\nlabels = { env = 'test' }\nvia = { pool = 'main' }";
    let (cluster, alice) = Cluster::with_alice(Options { policy: other.into(), ..Options::default() });
    let limen = PathBuf::from(binary("limen").get_program());
    let path = format!(
        "{}:{}:{}",
        cluster.path("bin").display(),
        limen.parent().unwrap().display(),
        env::var("PATH").unwrap()
    );
    let run = |alice: &Person, resource: &str, command: &str| {
        let mut client = client(alice);
        client.env("PATH", &path);
        client.env("LIMEN_HOME", &alice.home).env("HOME", &alice.home).args([&alice.host(resource), command]);
        client
    };

    // More than any of their windows.
    let bytes = noise(5 << 20);
    fs::write(cluster.path("file"), &bytes).unwrap();
    let command = format!("cat {}; exit 42", cluster.path("file").display());
    let ran = run(&alice, "web", &command).run();
    assert!(ran.status.code() == Some(42) && ran.stdout == bytes, "{}: {}", ran.status, ran.stderr);
    cluster.event("ssh.exec", |exec| exec["command"] == command && exec["user"] == "alice@example.com");
    run(&alice, "missing", "true").fails_with(refusal);

    // As a proxy might, this sends every session to `web`, whose certificate is a real one, whatever the client trusts.
    let copy = cluster.path("copy");
    program("cp").arg("-a").args([&alice.home, &copy]).ok();
    let misrouting = format!("#!/bin/sh\nexec {} $1 $2 {} $4 $5 web.test.limen\n", limen.display(), copy.display());
    program("install").args(["-D", "/dev/stdin"]).arg(cluster.path("bin/limen")).feed(misrouting.as_bytes()).ok();
    let pipe = format!("limen ssh-pipe --home {} -- %r %h", alice.home.display());
    let misrouted = with_option(&alice, "ProxyCommand", &pipe);
    run(&misrouted, "db", "true").fails_with(distrust);

    let stranger = format!("@cert-authority *.test.limen {}\n", keygen("ed25519", &cluster.path("other-ca")));
    fs::write(alice.home.join("clusters/test/known_hosts"), stranger).unwrap();
    run(&misrouted, "web", "true").fails_with(distrust);
    assert_eq!(cluster.sshd.logins(), 1);
}

#[test]
fn plink_works_and_checks_the_worker() {
    works_and_checks_the_worker([NOT_ALLOWED, "batch mode"], |_| program(in_repository("docs/examples/with_plink.sh")));
}

#[test]
fn paramiko_works_and_checks_the_worker() {
    works_and_checks_the_worker([NOT_ALLOWED, "is not trusted"], |_| {
        let mut python = program(in_repository("target/tools/paramiko/bin/python"));
        python.arg(in_repository("docs/examples/with_paramiko.py"));
        python
    });
}

#[test]
fn asyncssh_works_and_checks_the_worker() {
    works_and_checks_the_worker(["ConnectionLost", "HostKeyNotVerifiable"], |alice| {
        let mut python = program("/usr/bin/python3");
        python.args(["-W", "ignore", "-c", WITH_ASYNCSSH]).arg(&alice.ssh_config);
        python
    });
}

#[test]
fn the_systems_openssh_and_version_10_work_at_either_end() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let [new_ssh, new_sshd] = ["ssh", "sshd"].map(|name| in_repository("target/tools/openssh/bin").join(name));
    let new = Sshd::start_version(&new_sshd, &cluster.path("new"), free_port(), "LogLevel DEBUG1\nRekeyLimit 1M");
    new.trust(&cluster.admin(&["ca", "export", "ssh-user", "--grant", "workers"]).ok());
    cluster.apply(&[("policy/new.toml", &new.resource("new", "main"))]);

    let bytes = noise(4 << 20);
    let echo = |ssh: &Path, resource: &str| {
        let mut ssh = alice.openssh(ssh.to_str().unwrap());
        let ran = ssh.args(["-v", "-oRekeyLimit=1500K", &alice.host(resource), "cat; exit 42"]).feed(&bytes);
        assert!(ran.status.code() == Some(42) && ran.stdout == bytes, "{}: {}", ran.status, ran.stderr);
        ran.stderr
    };
    let is_new_and_post_quantum = |log: &str| {
        let wanted = ["Local version string SSH-2.0-OpenSSH_10.", "kex: algorithm: mlkem768x25519-sha256"];
        assert!(wanted.iter().all(|text| log.contains(text)), "{log}");
    };
    for resource in ["web", "new"] {
        echo(Path::new("ssh"), resource);
        is_new_and_post_quantum(&echo(&new_ssh, resource));
    }
    is_new_and_post_quantum(&new.process.log());
    assert_eq!((cluster.sshd.logins(), new.logins()), (2, 2));

    let mut in_terminal = alice.openssh(new_ssh.to_str().unwrap());
    let shown = in_terminal.args(["-tt", &alice.host("new"), "tty; id -un"]).ok();
    assert!(shown.contains("/dev/pts/") && shown.contains(&login()), "{shown}");
}
