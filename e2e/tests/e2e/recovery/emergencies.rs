//! The git host is down, or the control plane was and nobody can log in.

use std::fs;
use std::process::Command;

use limen_e2e::{ADMIN, Cluster, Options, Run, Runbook, Signal, allow, program, variables};

use super::{PAGE, in_repo, on_host, path};

pub(super) const HEADINGS: [&str; 3] = ["The git host is down", "The way back", "The control plane is down"];

const STALE: &str = "does not descend from the live commit";
const DRIFT: &str = "the live release is from commit";

#[test]
fn an_emergency_apply_holds_against_ci_until_it_is_merged_or_superseded() {
    // The template's own scripts, but for the bot's login.
    let script =
        |name| (format!("ci/{name}"), fs::read_to_string(format!("../policy-repo-template/ci/{name}")).unwrap());
    let files = vec![script("apply.sh"), script("drift.sh"), ("ci/as-bot.sh".into(), r#""${@:2}""#.into())];
    let cluster = Cluster::start(Options { files, ..Options::default() });
    let (bob, key) = (cluster.person("bob@example.com", &[]), fs::read(cluster.path("signing-key")).unwrap());
    let mut book = Runbook::read(PAGE);
    book.replace("~/.ssh/limen-spare", path(&cluster, "signing-key"));
    let host = path(&cluster, "host");
    cluster.git(&["clone", "-q", ".", &host]).ok();
    cluster.git(&["remote", "add", "origin", &host]).ok();
    cluster.git(&["fetch", "-q"]).ok();
    cluster.git(&["branch", "--set-upstream-to", "origin/main"]).ok();
    let on_git_host = |args: &[&str]| program("git").current_dir(&host).args(args).ok();
    let ci = |script: &str| {
        let (mut bash, step) = (Command::new("bash"), in_repo(&cluster, &book, HEADINGS[1], 0));
        bash.env_clear().envs(variables(&step));
        bash.current_dir(&host).arg(format!("ci/{script}"));
        bash
    };
    let emergency = |policy: &str| {
        fs::rename(&host, cluster.path("down")).unwrap();
        in_repo(&cluster, &book, HEADINGS[0], 0).ok();
        fs::write(cluster.path("repo/policy/test.toml"), policy).unwrap();
        in_repo(&cluster, &book, HEADINGS[0], 1).ok();
        fs::rename(cluster.path("down"), &host).unwrap();
        on_git_host(&["commit", "-q", "--allow-empty", "-m", "Merged meanwhile"]);
        ci("drift.sh").fails_with(DRIFT);
        let applied = ci("apply.sh").feed(&key);
        assert!(!applied.status.success() && applied.stderr.contains(STALE), "{applied}");
    };

    emergency(&allow("bob", "bob@example.com"));
    bob.ssh("web", "true").ok();
    in_repo(&cluster, &book, HEADINGS[1], 0).ok();
    on_git_host(&["merge", "-q", "--no-ff", "--no-edit", "emergency"]);
    ci("apply.sh").feed(&key).ok();
    ci("drift.sh").ok();
    bob.ssh("web", "true").ok();

    cluster.git(&["fetch", "-q"]).ok();
    cluster.git(&["branch", "-m", "emergency", "merged"]).ok();
    emergency("");
    bob.ssh("web", "true").fails_with("policy does not let");
    in_repo(&cluster, &book, HEADINGS[1], 1).ok();
    cluster.event("release.publish", |it| it["supersedes"] == 4);
    ci("drift.sh").ok();
    bob.ssh("web", "true").ok();
    on_git_host(&["commit", "-q", "--allow-empty", "-m", "The next merge"]);
    ci("apply.sh").feed(&key).ok();
    book.assert_followed(&HEADINGS[..2]);
}

#[test]
fn the_control_planes_host_is_a_way_in_when_no_admin_and_no_proxy_is_left() {
    let (mut cluster, alice) = Cluster::with_alice(Options::default());
    let (book, mut shell) = (Runbook::read(PAGE), alice.shell("web"));
    let locked = cluster.admin(&["lock", ADMIN]).run();
    assert!(locked.status.success() && locked.stderr.contains("that is you"), "{locked}");
    cluster.control_plane.stop(Signal::KILL);
    alice.ssh("web", "true").fails_with("control plane");
    shell.answers();

    cluster.control_plane = cluster.start_control_plane();
    alice.gets_in("web");
    cluster.admin(&["components"]).fails_with("locked");
    assert!(on_host(&cluster, &book, HEADINGS[2], 0).ok().contains(ADMIN));
    cluster.admin(&["components"]).env("LIMEN_HOME", cluster.path("break-glass")).ok();
    cluster.person(ADMIN, &[]);
    assert_eq!(cluster.event("user.unlock", |_| true)["by"], "host");

    cluster.proxy.stop(Signal::KILL);
    let token = on_host(&cluster, &book, HEADINGS[2], 1).ok();
    cluster.proxy =
        cluster.spawn("second", cluster.proxy("second", cluster.proxy_port).args(["--join-token", token.trim()]));
    alice.gets_in("web");
    book.assert_followed(&HEADINGS[2..]);
}
