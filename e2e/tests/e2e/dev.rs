//! The development stack.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use limen_e2e::{Process, Run, Signal, binary, eventually, free_port, login, program};

struct Stack {
    process: Process,
    dir: PathBuf,
}

fn dev(dir: &Path, port: u16) -> Command {
    let mut command = binary("limen");
    command.args(["dev", "--port", &port.to_string(), "--dir"]).arg(dir);
    command
}

impl Stack {
    /// Waits for `env` and for nothing else, as a script would.
    fn start(dir: &Path, command: &mut Command) -> Self {
        let mut process = Process::start(command, &dir.with_extension("log"));
        eventually("the file `env`", || {
            assert!(process.is_running());
            dir.join("env").exists().then_some(())
        });
        Self { process, dir: dir.to_owned() }
    }

    /// Runs `script` in the policy repository, in a shell that has read `env`.
    fn sh(&self, script: &str) -> Command {
        let mut sh = program("sh");
        sh.env("LIMEN", binary("limen").get_program()).current_dir(self.dir.join("policy"));
        sh.arg("-ec").arg(format!(". ../env; limen() {{ \"$LIMEN\" \"$@\"; }}; {script}"));
        sh
    }

    #[track_caller]
    fn serves_a_session(&self) {
        assert_eq!(self.sh(&format!("limen ssh {}@demo echo hello", login())).ok(), "hello\n");
    }

    /// How many processes name its folder on their command line.
    fn processes(&self) -> usize {
        let lines = fs::read_dir("/proc").unwrap().flatten().flat_map(|it| fs::read(it.path().join("cmdline")));
        lines.filter(|line| String::from_utf8_lossy(line).contains(self.dir.to_str().unwrap())).count()
    }

    #[track_caller]
    fn stops_cleanly(mut self, signal: Signal) {
        assert!(self.processes() >= 5);
        assert!(self.process.stop(signal).success());
        assert!(self.processes() == 0 && !self.dir.join("env").exists());
    }
}

#[test]
fn the_stack_serves_sessions_stops_cleanly_and_resumes() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("my dev's stack");
    let mut stack = Stack::start(&dir, &mut dev(&dir, free_port()));
    stack.serves_a_session();
    stack.process.logs(&format!("limen ssh {}@demo", login()));
    assert!(fs::read_to_string(dir.join("worker.toml")).unwrap().contains("127.0.0.1"));
    assert_eq!(
        fs::read_to_string(dir.join("internal-ca.pem")).unwrap(),
        stack.sh("limen admin ca export cluster").ok()
    );
    assert_eq!(stack.sh("git status --porcelain").ok(), "");
    stack.sh("limen plan --detailed-exitcode; limen admin token create --kind worker --label pool=dev").ok();
    dev(&dir, free_port()).fails_with("a stack is already running");

    let as_bob = |groups: &str| {
        let log_in = format!(
            "export LIMEN_HOME=../../bob; LIMEN_PROXY=localhost:1 limen dev login bob@example.com --dir .. {groups}"
        );
        stack.sh(&format!("{log_in}; limen ssh {}@demo true", login()))
    };
    let rule = format!("[allow.team]\nwho = 'idp:A Team'\nkind = 'ssh'\non = {{ env = 'dev' }}\nas = '{}'\n", login());
    fs::write(dir.join("policy/policy/team.toml"), rule).unwrap();
    stack.sh("git add -A; git commit -qm 'Let the team in'; limen apply --yes --wait").ok();
    as_bob("").fails_with("policy does not let bob@example.com reach `demo`");
    as_bob("--idp-group 'A Team'").ok();
    stack.sh("limen admin lock admin@example.com").ok();
    stack.stops_cleanly(Signal::TERM);

    let stack = Stack::start(&dir, &mut dev(&dir, free_port()));
    assert!(stack.process.log().contains("Lifted the lock on admin@example.com"));
    stack.serves_a_session();
    stack.sh("limen plan --detailed-exitcode; limen admin audit verify").ok();
    assert_eq!(stack.sh("limen admin audit --type session.start").ok().lines().count(), 3);
    stack.stops_cleanly(Signal::INT);
}

#[test]
fn a_stack_that_is_killed_leaves_no_child_and_one_whose_worker_was_revoked_resumes() {
    let (root, port) = (tempfile::tempdir().unwrap(), free_port());
    let dir = root.path().join("stack");
    let mut stack = Stack::start(&dir, &mut dev(&dir, port));
    stack.sh("limen admin revoke dev-worker").ok();
    stack.process.logs("the worker stopped");
    stack.process.stop(Signal::KILL);
    eventually("its children to go", || (stack.processes() == 0).then_some(()));

    fs::remove_file(dir.join("env")).unwrap();
    dev(&dir, port).fails_with("to enroll this host again, remove");
    fs::remove_dir_all(dir.join("worker/identity")).unwrap();
    Stack::start(&dir, &mut dev(&dir, port)).serves_a_session();
}

#[test]
fn the_control_planes_variables_apply_and_no_others() {
    let root = tempfile::tempdir().unwrap();
    let (dir, nowhere) = (root.path().join("stack"), format!("http://127.0.0.1:{}", free_port()));
    let mut command = dev(&dir, free_port());
    command.env("LIMEN_COMPONENT_TTL", "1h").env("LIMEN_TOKEN_FILE", "absent").env("HTTPS_PROXY", &nowhere);
    let stack = Stack::start(&dir, command.env("LIMEN_HOME", root.path().join("elsewhere")));
    stack.sh("limen ls").env("HTTPS_PROXY", &nowhere).ok();
    stack.sh("openssl x509 -checkend 3000 -in ../worker/identity/certificate.pem").ok();
    assert!(!stack.sh("openssl x509 -checkend 3700 -in ../worker/identity/certificate.pem").run().status.success());
    assert!(!root.path().join("elsewhere").exists());

    let sshd_port = fs::read_to_string(dir.join("sshd/port")).unwrap();
    stack.stops_cleanly(Signal::TERM);
    let _squatter = TcpListener::bind(format!("127.0.0.1:{sshd_port}")).unwrap();
    dev(&dir, free_port()).fails_with(&format!("sshd needs port {sshd_port}"));
}

#[test]
fn it_refuses_a_port_in_use_and_a_folder_whose_files_it_would_replace() {
    let root = tempfile::tempdir().unwrap();
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    dev(&root.path().join("stack"), taken.local_addr().unwrap().port()).fails_with("choose another with --port");
    binary("limen").args(["dev", "login", "bob@example.com", "--dir"]).arg(root.path()).fails_with("holds no stack");
    for name in ["env", "signing-key", "policy", "worker.toml"] {
        let file = root.path().join(name);
        fs::write(&file, "mine").unwrap();
        dev(root.path(), free_port()).fails_with(&format!("has `{name}` but no stack"));
        assert_eq!(fs::read_to_string(&file).unwrap(), "mine");
        fs::remove_file(file).unwrap();
    }
}
