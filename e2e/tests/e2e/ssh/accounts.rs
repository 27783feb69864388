//! What takes a target with accounts of its own, and so root: signals for root and for others, sudo, and Ansible.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use limen_e2e::{Cluster, Options, Person, Run, Shell, Sshd, eventually, free_port, program};
use serde_json::json;
use tempfile::TempDir;

use super::cast::Cast;

const ALICE: &str = "alice@example.com";
const PASSWORD: &str = "correct-horse-battery";

/// The resources `old` and `new`: the system's sshd and OpenSSH 10, which both know `root` and `deploy`. Only they see
/// those accounts, and that `deploy` may use sudo with a password.
struct Hosts {
    _servers: [Sshd; 2],
    cluster: Cluster,
    alice: Person,
    home: TempDir,
}

impl Hosts {
    fn start() -> Self {
        let (cluster, alice) = Cluster::with_alice(Options::default());
        let home = tempfile::tempdir().unwrap();
        let at = home.path().display();
        let write = |name: &str, mode, text: &str| {
            fs::write(home.path().join(name), text).unwrap();
            fs::set_permissions(home.path().join(name), Permissions::from_mode(mode)).unwrap();
        };
        fs::set_permissions(home.path(), Permissions::from_mode(0o777)).unwrap();
        let hashed = program("openssl").args(["passwd", "-6", PASSWORD]).ok();
        write(
            "passwd",
            0o644,
            &format!("{}deploy:x:4242:4242::{at}:/bin/bash\n", fs::read_to_string("/etc/passwd").unwrap()),
        );
        write("shadow", 0o600, &format!("root:*:1::::::\ndeploy:{}:1::::::\n", hashed.trim()));
        write("sudoers", 0o440, "Defaults timestamp_timeout=0, !fqdn\ndeploy ALL=(ALL) ALL\n");

        let versions = [
            ("old", PathBuf::from("/usr/sbin/sshd")),
            ("new", Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tools/openssh/bin/sshd")),
        ];
        let servers = versions.map(|(name, sshd)| {
            let mounts = format!("for f in passwd shadow sudoers; do mount --bind {at}/$f /etc/$f || exit; done");
            write(
                name,
                0o755,
                &format!(
                    "#!/bin/sh\nexec unshare --mount sh -c '{mounts}; exec \"$0\" \"$@\"' {} \"$@\"\n",
                    sshd.display()
                ),
            );
            let server =
                Sshd::start_version(&home.path().join(name), &home.path().join(format!("{name}.d")), free_port(), "");
            fs::set_permissions(home.path().join(format!("{name}.d/home")), Permissions::from_mode(0o777)).unwrap();
            server.trust(&cluster.admin(&["ca", "export", "ssh-user", "--grant", "workers"]).ok());
            server
        });
        let rule = format!("[allow.deploy]\nwho = '{ALICE}'\nkind = 'ssh'\non = {{ env = 'test' }}\nas = 'deploy'\n");
        let policy = rule + &servers[0].resource("old", "main") + &servers[1].resource("new", "main");
        cluster.apply(&[("policy/hosts.toml", &policy)]);
        Self { _servers: servers, cluster, alice, home }
    }

    fn ssh(&self, flag: &str, target: &str, command: &str) -> Command {
        let mut ssh = self.alice.openssh("ssh");
        ssh.args([flag, &format!("{target}.test.limen"), command]);
        ssh
    }
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(Path::new("/proc").join(pid).join("stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_lock_stops_a_script_and_its_children_for_any_login_on_either_sshd() {
    let hosts = Hosts::start();
    let targets = ["root@old", "deploy@old", "root@new", "deploy@new"];
    let mut jobs = Vec::new();
    for (target, flag) in targets.into_iter().flat_map(|target| ["-T", "-tt"].map(|flag| (target, flag))) {
        let name = format!("{target}{flag}");
        let mut shell = Shell(hosts.cluster.spawn(&name, &mut hosts.ssh(flag, target, "bash")));
        // Without a terminal, it ignores every signal that it can. In one, the child is a job of its own.
        let traps = if flag == "-T" { "trap '' HUP TERM INT PIPE;" } else { "" };
        shell.types(&format!("{traps} sleep 120 & echo pid''s: $$ $! e''nd; wait\n"));
        shell.0.logs(" end");
        let log = shell.0.log();
        let pids = Vec::from_iter(log.split_once("pids: ").unwrap().1.split(' ').take(2).map(str::to_owned));
        assert!(pids.iter().all(|pid| is_running(pid)), "{log}");
        jobs.push((name, shell, pids));
    }

    hosts.cluster.admin(&["lock", ALICE]).ok();
    for (name, mut shell, pids) in jobs {
        shell.ends_with("is locked");
        eventually(&format!("{name} to stop"), || (!pids.iter().any(|pid| is_running(pid))).then_some(()));
    }
    for session in hosts.cluster.sessions() {
        let end = hosts.cluster.end_of(session["id"].as_str().unwrap());
        let has_exit = hosts.cluster.events("ssh.exit").iter().any(|exit| exit["session"] == end["session"]);
        assert_eq!(end["unfinished_channels"], if has_exit { json!(null) } else { json!([0]) });
    }
}

#[test]
fn a_program_that_cannot_be_stopped_is_named_in_the_sessions_end() {
    // sshd signals no forced command.
    let settings = "ForceCommand echo started; exec cat";
    let hosts = Hosts::start();
    let forced =
        Sshd::start_version(&hosts.home.path().join("new"), &hosts.home.path().join("forced"), free_port(), settings);
    forced.trust(&hosts.cluster.admin(&["ca", "export", "ssh-user", "--grant", "workers"]).ok());
    hosts.cluster.apply(&[("policy/forced.toml", &forced.resource("forced", "main"))]);
    let mut job = hosts.cluster.spawn("job", &mut hosts.ssh("-T", "root@forced", "true"));
    job.logs("started");
    let session = hosts.cluster.newest_session();
    hosts.cluster.admin(&["kill", &session]).ok();
    assert_eq!(hosts.cluster.end_of(&session)["unfinished_channels"], json!([0]));
}

#[test]
fn a_script_for_sudo_is_recorded_without_the_password_ahead_of_it() {
    let hosts = Hosts::start();
    let mut ssh = hosts.ssh("-T", "deploy@old", "sudo -S bash -s");
    let (ran, cast) = Cast::feeding(&hosts.cluster, &mut ssh, format!("{PASSWORD}\nid -u\n").as_bytes());
    assert_eq!((&*ran.ok(), &*cast.input()), ("0\n", "id -u\n"));
    assert_eq!(cast.end["omitted"], json!(["password"]));
}

#[test]
fn ansible_leaves_its_modules_names_and_neither_a_become_password_nor_a_vault_value() {
    const VAULTED: &str = "plum-orchard-seventeen";
    let Hosts { cluster, alice, home, .. } = &Hosts::start();
    let ansible = |tool: &str| {
        let mut ansible = program(tool);
        ansible.current_dir(cluster.path("")).env("HOME", &alice.home).env("ANSIBLE_VAULT_PASSWORD_FILE", "vault-key");
        ansible.env("ANSIBLE_SSH_ARGS", format!("-F {}", alice.ssh_config.display())).env("ANSIBLE_TIMEOUT", "120");
        ansible
    };
    fs::write(cluster.path("vault-key"), "key").unwrap();
    let variables = format!(
        "ansible_become_password: {PASSWORD}\nansible_python_interpreter: /usr/bin/python3\nvalue: {VAULTED}\n"
    );
    fs::write(cluster.path("vault.yml"), variables).unwrap();
    ansible("ansible-vault").args(["encrypt", "vault.yml"]).ok();

    for pipelining in ["1", "0"] {
        let file = home.path().join(format!("written-{pipelining}"));
        let mut task = ansible("ansible");
        task.env("ANSIBLE_PIPELINING", pipelining).args(["all", "-i", "old.test.limen,", "-u", "deploy", "--become"]);
        task.args(["-e", "@vault.yml", "-m", "lineinfile", "-a"]);
        task.arg(format!("path={} create=true line={{{{ value }}}}", file.display())).ok();
        assert_eq!(fs::read_to_string(file).unwrap().trim(), VAULTED);
    }

    let recordings = cluster.sessions().into_iter().map(|it| Cast::of(cluster, it["id"].as_str().unwrap()).text);
    let written = String::from_iter(recordings) + &cluster.all_that_is_written();
    assert!(!written.contains(PASSWORD) && !written.contains(VAULTED));
    let modules = Vec::from_iter(cluster.events("ansible.module").iter().map(|it| it["module"].clone()));
    assert_eq!(modules, ["ansible.modules.lineinfile", "lineinfile"]);
}
