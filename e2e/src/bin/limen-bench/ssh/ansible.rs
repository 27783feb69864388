//! One Ansible play over many resources, which all lead to the same sshd.

use std::fs;
use std::process::Stdio;

use limen_e2e::{Run, login, program};
use tempfile::TempDir;

use super::ways::{Way, Ways};
use crate::chart;
use crate::figure::{Goal, race, report, size, timed};
use crate::target::assert_audited;

const RESOURCES: usize = size(50, 3);
const ROUNDS: usize = 1;
const FORKS: &str = "10";

const TASKS: usize = 2;
const PLAY: &str = "
- hosts: all
  gather_facts: false
  vars: { ansible_python_interpreter: /usr/bin/python3 }
  tasks:
    - ping:
    - command: uptime
";

/// A name, what it is, `ssh_args` unless they are Ansible's own, and the connections to each host.
const SETTINGS: [(&str, &str, Option<&str>, usize); 2] = [
    ("shared", "a connection for each host, as is Ansible's default", None, 1),
    ("unshared", "a connection for each task", Some("-o ControlMaster=no"), TASKS),
];

pub(crate) fn measure() {
    let ways = Ways::on_loopback();
    let (cluster, names) = (&ways.cluster, Vec::from_iter((0..RESOURCES).map(|number| format!("host-{number}"))));
    let resources = String::from_iter(names.iter().map(|name| cluster.sshd.resource(name, "main")));
    cluster.apply(&[("policy/hosts.toml", &resources)]);
    let authority = |name: &String| cluster.admin(&["ca", "export", "ssh-user", "--resource", name]).ok();
    cluster.sshd.trust(&String::from_iter(names.iter().map(authority)));
    fs::write(cluster.path("play.yml"), PLAY).unwrap();

    let mut sessions = 0;
    for (name, setting, ssh_args, connections) in SETTINGS {
        let figures @ [limen, jumps, direct] =
            race(ROUNDS, [Way::Limen, Way::Jumps, Way::Direct], |&way| play(&ways, way, &names, ssh_args));
        sessions += ROUNDS * RESOURCES * connections;
        assert_audited(cluster, sessions);
        let what = format!("An Ansible play of {TASKS} tasks over {RESOURCES} resources, with {setting}");
        let measured = format!("Limen {limen:.1} s, two jumps {jumps:.1} s, direct {direct:.1} s");
        report(&what, &measured, jumps / limen, Goal::AtLeast(1.5), "times as fast as two jumps");
        chart::keep(&format!("ansible {name}"), figures);
    }
}

/// Seconds for the play, which finds no connection open and leaves none.
fn play(ways: &Ways, way: Way, names: &[String], ssh_args: Option<&str>) -> f64 {
    let [home, sockets] = [(); 2].map(|()| TempDir::new().unwrap());
    let inventory = String::from_iter(names.iter().map(|name| format!("{name}.{},", way.domain())));
    let mut ansible = program("ansible-playbook");
    ansible.env("HOME", home.path()).env("ANSIBLE_REMOTE_TEMP", home.path()).env("ANSIBLE_PIPELINING", "1");
    ansible.env("ANSIBLE_SSH_CONTROL_PATH_DIR", sockets.path()).envs(ssh_args.map(|args| ("ANSIBLE_SSH_ARGS", args)));
    ansible.env("ANSIBLE_SSH_COMMON_ARGS", format!("-F {}", ways.config(way).display()));
    ansible.args(["--forks", FORKS, "--timeout", "60", "--user", &login(), "--inventory", &inventory]);
    ansible.arg(ways.cluster.path("play.yml")).stdin(Stdio::null()).stderr(Stdio::inherit());
    let seconds = timed(|| {
        let said = String::from_utf8(ansible.output().unwrap().stdout).unwrap();
        assert_eq!(said.matches(&format!("ok={TASKS} ")).count(), names.len(), "{said}");
    });
    for socket in fs::read_dir(&sockets).unwrap() {
        program("ssh").args(["-F", "none", "-O", "exit", "-S"]).arg(socket.unwrap().path()).arg("shared").ok();
    }
    seconds
}
