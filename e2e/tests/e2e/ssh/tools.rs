//! The tools that ride on `ssh` work unchanged, and what they do is audited.

use std::fs;

use limen_e2e::{Cluster, Options, Run, eventually, program};

use super::{noise, ssh_command};

#[track_caller]
fn audits_command(cluster: &Cluster, start: &str, end: &str) {
    cluster.event("ssh.exec", |exec| {
        let command = exec["command"].as_str().unwrap().trim_end_matches('\'');
        command.starts_with(start) && command.ends_with(end) && exec["user"] == "alice@example.com"
    });
}

#[track_caller]
fn audits_file(cluster: &Cluster, operation: &str, name: &str) -> serde_json::Value {
    cluster.event("sftp", |it| it["operation"] == operation && it["path"] == cluster.path(name).to_str().unwrap())
}

#[test]
fn scp_and_rsync_copy_both_ways() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (original, bytes) = (cluster.path("original"), noise(5 << 20));
    fs::write(&original, &bytes).unwrap();
    let copies_both_ways = |name: &str, tool: &dyn Fn() -> std::process::Command| {
        let (there, back) = (cluster.path(name), cluster.path(format!("{name}.back")));
        let remote = format!("{}:{}", alice.host("web"), there.display());
        tool().arg(&original).arg(&remote).ok();
        tool().arg(&remote).arg(&back).ok();
        assert!(fs::read(there).unwrap() == bytes && fs::read(back).unwrap() == bytes, "{name} differs");
    };

    copies_both_ways("by-scp", &|| alice.openssh("scp"));
    audits_file(&cluster, "write", "by-scp");
    audits_file(&cluster, "read", "by-scp");

    copies_both_ways("by-old-scp", &|| {
        let mut scp = alice.openssh("scp");
        scp.arg("-O");
        scp
    });
    audits_command(&cluster, "scp -t", "by-old-scp");
    audits_command(&cluster, "scp -f", "by-old-scp");

    copies_both_ways("by-rsync", &|| {
        let mut rsync = program("rsync");
        rsync.env("RSYNC_RSH", ssh_command(&alice));
        rsync
    });
    audits_command(&cluster, "rsync --server -", "by-rsync");
    audits_command(&cluster, "rsync --server --sender", "by-rsync");
}

#[test]
fn each_sftp_operation_is_audited_and_no_content_is_recorded() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let content = "a confidential line\n".repeat(100_000);
    fs::write(cluster.path("original"), &content).unwrap();
    let batch = "cd DIR\nlcd DIR\nmkdir new\nput original new/a\nrename new/a new/b\nchmod 600 new/b\nls new\n\
                 get new/b back\nrm new/b\nrmdir new\n";
    let batch = batch.replace("DIR", cluster.path("").to_str().unwrap());
    alice.openssh("sftp").args(["-b", "-", &alice.host("web")]).feed(batch.as_bytes()).ok();
    assert!(fs::read_to_string(cluster.path("back")).unwrap() == content && !cluster.path("new").exists());

    let session = cluster.event("session.end", |_| true)["session"].clone();
    assert_eq!(cluster.event("ssh.subsystem", |_| true)["command"], "sftp");
    let operations: Vec<_> = cluster.events("sftp").iter().map(|it| it["operation"].clone()).collect();
    assert_eq!(operations, ["mkdir", "write", "rename", "setstat", "list", "read", "remove", "rmdir"]);
    assert_eq!(audits_file(&cluster, "rename", "new/a")["new_path"], cluster.path("new/b").to_str().unwrap());
    let recording = cluster.play(session.as_str().unwrap());
    assert!(recording.contains("subsystem sftp") && !recording.contains("confidential"), "{recording:.500}");
}

#[test]
fn git_pushes_and_clones() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let git = |args: &[&str]| cluster.git(args).env("GIT_SSH_COMMAND", ssh_command(&alice)).ok();
    let remote = format!("{}:{}", alice.host("web"), cluster.path("remote.git").display());
    git(&["init", "--bare", "-b", "main", "../remote.git"]);
    git(&["push", &remote, "main"]);
    git(&["clone", &remote, "../clone"]);

    assert_eq!(git(&["-C", "../clone", "rev-parse", "HEAD"]), git(&["rev-parse", "HEAD"]));
    audits_command(&cluster, "git-receive-pack", "remote.git");
    audits_command(&cluster, "git-upload-pack", "remote.git");
}

#[test]
fn pipelined_ansible_runs_a_module_on_20_hosts_at_once() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    fs::create_dir(cluster.path("arrived")).unwrap();
    let hosts = "host-[1:20] ansible_host=web.test.limen ansible_python_interpreter=/usr/bin/python3\n";
    fs::write(cluster.path("inventory"), hosts).unwrap();
    // Twenty Pythons would otherwise starve the servers of other tests.
    let mut ansible = program("nice");
    ansible.arg("ansible");
    ansible.env("HOME", &alice.home).env("ANSIBLE_REMOTE_TEMP", cluster.path("remote-temp"));
    ansible.env("ANSIBLE_PIPELINING", "1").env("ANSIBLE_SSH_ARGS", format!("-F {}", alice.ssh_config.display()));
    ansible.args(["all", "--forks", "20", "--timeout", "120", "-u", &limen_e2e::login(), "-i"]);
    // No host finishes until all have begun.
    let meet =
        "touch {{ inventory_hostname }}; for _ in $(seq 120); do [ $(ls | wc -l) = 20 ] && exit; sleep 1; done; false";
    ansible.arg(cluster.path("inventory")).args(["-m", "shell", "-a"]);
    let said = ansible.arg(format!("chdir={} {meet}", cluster.path("arrived").display())).ok();

    assert_eq!(said.matches("CHANGED | rc=0").count(), 20, "{said}");
    let is_module = |exec: &&serde_json::Value| exec["command"].as_str().unwrap().contains("python");
    eventually("20 audited modules", || {
        (cluster.events("ssh.exec").iter().filter(is_module).count() == 20).then_some(())
    });
    assert!(cluster.events("ssh.subsystem").is_empty(), "the module was copied, not piped");
}
