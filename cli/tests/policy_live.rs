//! `plan`, `compile` and `apply` against the development stack.

#![cfg(test)]
#![cfg(feature = "dev")]

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

const PRELUDE: &str = r#"
    . ./env && cd policy
    limen() { "$LIMEN" "$@"; }
    commit() { git add -A && git -c user.name=t -c user.email=t@t commit -qm t; }
    allow() { echo "allow.$1 = { who = '$1@example.com', kind = 'ssh', on = '*', as = 'www' }" > policy/$1.toml && commit; }
"#;

struct Stack {
    process: Child,
    dir: tempfile::TempDir,
}

impl Stack {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = limen_e2e::free_port();
        let mut dev = Command::new(LIMEN);
        dev.args(["dev", "--port", &port.to_string(), "--dir"]).arg(dir.path().join("dev")).stdout(Stdio::null());
        let mut stack = Self { process: dev.spawn().unwrap(), dir };
        let started = Instant::now();
        while !fs::exists(stack.dir.path().join("dev/env")).unwrap() {
            assert_eq!(stack.process.try_wait().unwrap(), None, "`limen dev` stopped");
            assert!(started.elapsed() < Duration::from_secs(90), "`limen dev` did not become ready");
            std::thread::sleep(Duration::from_millis(50));
        }
        stack
    }

    /// Runs a shell line in the policy directory, as the stack's admin.
    #[track_caller]
    fn expect(&self, line: &str, code: i32, words: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{PRELUDE}{line}")]).current_dir(self.dir.path().join("dev"));
        let output = shell.env("LIMEN", LIMEN).env_remove("SSH_AUTH_SOCK").stdin(Stdio::null()).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(code) && said.contains(words), "{line}\n{}\n{said}", output.status);
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
            self.process.wait().unwrap();
        }
    }
}

#[test]
fn a_commit_goes_live_once_and_an_older_one_only_on_purpose() {
    let stack = Stack::start();
    stack.expect("limen plan --detailed-exitcode", 0, "No changes.");
    stack.expect("allow bob && limen plan --detailed-exitcode", 2, "bob@example.com gains");
    stack.expect("limen apply", 1, "pass `--yes`");
    let asked = "so it matches nobody in deny.prod-to-contractors\r\nApply this to `dev` as release 2 anyway? [y/N]";
    stack.expect("echo no | script -qec '\"$LIMEN\" apply' /dev/null", 1, asked);
    stack.expect("ssh-keygen -q -t ed25519 -N '' -f ../other && limen apply -y --key ../other", 1, "not one of the");
    stack.expect("limen apply --yes --wait", 0, "enforced by 2 connected components");
    stack.expect("limen apply --yes", 0, "already live, as release 2");

    stack.expect("limen apply --yes --rev HEAD~", 1, "does not descend from the live commit");
    stack.expect("limen apply --yes --rev HEAD~ --supersede 1", 1, "release 2 is live, not 1");
    stack.expect(
        "echo y | script -qec '\"$LIMEN\" apply --rev HEAD~ --supersede 2' /dev/null",
        0,
        "bob@example.com loses",
    );

    stack.expect(
        "limen compile --out ../a && allow carol && limen compile --out ../b && limen sign ../a --rev HEAD~",
        0,
        "release 4",
    );
    stack.expect("unset LIMEN_SIGNING_KEY && limen apply ../b --yes", 1, "not signed");
    stack.expect("limen apply ../b --yes", 0, "Release 4 is live");
    stack.expect("limen apply ../a --yes", 1, "the release is stale");

    stack.expect("rm policy/bob.toml && limen apply --yes --wait", 1, "uncommitted changes (policy/bob.toml)");
    stack.expect("limen apply --yes --wait --rev HEAD", 0, "already live");
    let nobody =
        r#"sed -i 's/"deployer", //; s/"deployer@limen", //' policy/people.toml && commit && limen apply --yes"#;
    stack.expect(nobody, 1, "no release could follow this one");
}

#[test]
fn keys_rotate_and_then_two_people_sign() {
    let stack = Stack::start();
    let rotate = r#"
        for who in ann bob; do ssh-keygen -q -t ed25519 -N '' -f ../$who; done
        printf 'format = 1\ncluster = "dev"\nsessions.user_domain = "example.com"\n[signing]\nthreshold = 2\n' > limen.toml
        for who in ann bob; do echo "keys.$who = '$(cat ../$who.pub)'" >> limen.toml; done
        commit && limen apply --yes"#;
    stack.expect(rotate, 1, "2 of the new keys must sign it too");
    stack.expect("limen apply --yes --wait --key $LIMEN_SIGNING_KEY --key ../ann --key ../bob", 0, "~ signing");

    stack.expect("allow carol && limen apply --yes", 1, "not one of the cluster's signing keys");
    stack.expect("unset LIMEN_SIGNING_KEY; limen compile --out ../r && limen sign ../r --key ../ann", 0, "1 signature");
    stack.expect("unset LIMEN_SIGNING_KEY; limen apply ../r --yes", 1, "1 of the 2");
    stack.expect(
        "unset LIMEN_SIGNING_KEY; limen sign ../r --key ../bob && limen apply ../r -y --wait",
        0,
        "Release 3 is live",
    );
}
