//! `limen-worker daemon`. systemd's own tools read the unit, and a script stands in for `systemctl`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::Command;

use limen_e2e::{Cluster, Middlebox, Options, Run, Signal, binary, program, variables};
use tempfile::TempDir;

const SYSTEMCTL: &str = r#"#!/bin/sh
[ ! -e "$0.down" ] || { echo "System has not been booted with systemd" >&2; exit 1; }
[ "$1" = show ] || echo "$*" >> "$0.calls"
"#;

/// Everything that systemd would expand or split on.
const ODD: &str = r#"a b %h $HOME ${X} "q" 's' \n; #é"#;

/// A folder for units, which is also the working folder and the whole of PATH.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        // Written by a child: a descriptor that another test's fork inherited would make the script busy.
        program("install")
            .args(["-m", "755", "/dev/stdin"])
            .arg(host.path("systemctl"))
            .feed(SYSTEMCTL.as_bytes())
            .ok();
        fs::create_dir(host.path("units")).unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn daemon(&self, action: &str) -> Command {
        let mut command = binary("limen-worker");
        command.env("PATH", self.0.path()).current_dir(&self.0).args(["daemon", action, "--unit-dir", "units"]);
        command.env("LIMEN_PROXY_ADDR", "localhost:1").env("LIMEN_DATA_DIR", "data");
        command
    }

    fn unit(&self) -> PathBuf {
        self.path("units/limen-worker.service")
    }

    /// What `systemctl` was told since the last look.
    fn calls(&self) -> String {
        let calls = fs::read_to_string(self.path("systemctl.calls")).unwrap_or_default();
        self.write("systemctl.calls", "");
        calls.replace(" limen-worker.service", "").trim().replace('\n', ", ")
    }

    /// The values of a setting, as systemd understood them. It must have no complaint about the unit.
    fn setting(&self, name: &str) -> Vec<String> {
        let verify = || {
            let mut command = program("systemd-analyze");
            command.env("XDG_RUNTIME_DIR", self.0.path()).arg("verify").arg(self.unit());
            command
        };
        let checked = verify().run();
        assert!(checked.status.success() && !checked.stderr.contains("limen-worker"), "{checked}");
        let (dump, name) = (verify().env("SYSTEMD_LOG_LEVEL", "debug").ok(), format!("{name}: "));
        dump.lines().filter_map(|line| line.trim_start().strip_prefix(&name)).map(Into::into).collect()
    }

    /// The unit's commands, one after the other, outside its sandbox.
    fn service(&self) -> Command {
        let lines = self.setting("Command Line");
        let (start, before) = lines.split_last().unwrap();
        let script = format!("{} && exec {start}", before.join(" && "));
        // systemd halves these only as it runs a command, when it also expands any that is single.
        assert!(!script.replace(r"\$\$", "").contains('$'), "{script}");
        let mut command = program("sh");
        command.current_dir("/").args(["-c", &script.replace(r"\$\$", r"\$")]);
        command
    }

    /// Fails if systemd rates the exposure above `tenths`, out of 100.
    fn exposes_at_most(&self, tenths: u32) {
        let mut rate = program("systemd-analyze");
        rate.args(["security", "--offline=true", &format!("--threshold={tenths}")]).arg(self.unit()).ok();
    }
}

#[test]
fn the_unit_runs_a_worker_with_odd_paths_and_never_holds_its_token() {
    let (cluster, host) = (Cluster::start(Options::default()), Host::new());
    let (token, policy) = (cluster.token("workers"), format!("{ODD}.toml"));
    host.write(&policy, "allowed_targets = ['127.0.0.1']\n");
    fs::create_dir(host.path(ODD)).unwrap();
    let enable = || {
        let mut command = host.daemon("enable");
        command.env("LIMEN_PROXY_ADDR", format!("localhost:{}", cluster.proxy_port));
        command.args(["--name", "unit", "--data-dir", ODD, "--local-policy", &policy]);
        command
    };
    let ran = enable().env("LIMEN_JOIN_TOKEN", &token).run();
    let unit = fs::read_to_string(host.unit()).unwrap_or_else(|_| panic!("{ran}"));
    assert_eq!(host.calls(), "daemon-reload, enable, reset-failed, restart");
    assert!(!unit.contains(&token) && !ran.to_string().contains(&token), "{unit}");
    let (data, kept) = (host.path(ODD), host.path(&format!("{ODD}.token/token")));
    assert_eq!(kept.metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(host.setting("ReadWritePaths"), [format!("-{0} -{0}.token", data.display())]);
    host.exposes_at_most(25);

    fs::remove_dir(&data).unwrap();
    let mut worker = cluster.spawn("unit", &mut host.service());
    cluster.awaits_worker("unit");
    assert!(data.join("identity").is_dir());
    assert!(worker.stop(Signal::TERM).success());

    // Again, with the first token or with none: no restart, and a rotated token stays.
    fs::write(&kept, "rotated").unwrap();
    for flags in [&["--join-token", &token][..], &[]] {
        enable().args(flags).ok();
        assert_eq!(host.calls(), "daemon-reload, enable, reset-failed, start");
        assert_eq!([host.unit(), kept.clone()].map(|path| fs::read_to_string(path).unwrap()), [&unit, "rotated"]);
    }
    enable().args(["--join-token", "another"]).ok();
    assert!(host.calls().ends_with(", restart"));
    assert_eq!(fs::read_to_string(&kept).unwrap(), "another\n");

    // The worker can write this folder, and so could point its token at one that it cannot.
    host.write("elsewhere/file", "");
    fs::remove_file(&kept).unwrap();
    symlink(host.path("elsewhere/file"), &kept).unwrap();
    for flags in [&["--join-token", "a third"][..], &[]] {
        enable().args(flags).fails_with("is a link in a folder that the worker can write");
    }
    assert_eq!(fs::read_to_string(host.unit()).unwrap(), unit);

    for calls in ["disable --now, daemon-reload", ""] {
        host.daemon("disable").ok();
        assert_eq!(host.calls(), calls);
    }
    assert!(!host.unit().exists() && kept.exists() && data.exists());
}

#[test]
fn the_sandbox_lets_the_worker_write_its_token_and_what_the_local_policy_allows() {
    let host = Host::new();
    host.write("etc/token", "secret");
    host.write("etc/tsig", "c2VjcmV0");
    let dns = format!("rfc2136 = {{ server = 'ns', key_name = 'k', secret_file = {:?} }}", host.path("etc/tsig"));
    let jobs = "allowed_paths = ['/srv/tls']\n[allowed_commands]\nreload = ['/bin/true']";
    host.write("etc/local.toml", &format!("{dns}\n{jobs}\n"));
    let flags = ["--token-file", "units/../etc/token", "--local-policy", "etc/local.toml"];
    let printed = host.daemon("enable").args(flags).arg("--print").run();
    assert!(printed.stderr.contains("which the worker can write; move it out"), "{printed}");
    assert!(!host.unit().exists() && !host.path("data").exists() && host.calls().is_empty());

    // The folder's owner is the service's account.
    fs::create_dir(host.path("data")).unwrap();
    if rustix::process::geteuid().is_root() {
        chown(host.path("data"), Some(4242), None).unwrap();
    }
    host.daemon("enable").args(flags).ok();
    assert_eq!(host.setting("User"), [host.path("data").metadata().unwrap().uid().to_string()]);
    let root = host.0.path().display();
    assert_eq!(host.setting("ReadWritePaths"), [format!("-{root}/data -{root}/etc -/srv/tls")]);
    assert_eq!(host.setting("ReadOnlyPaths"), [format!("-{root}/etc/tsig -{root}/etc/local.toml")]);
    assert_eq!(host.setting("CapabilityBoundingSet"), ["cap_chown cap_dac_override cap_fowner cap_kill"]);
    host.exposes_at_most(35);
    assert_eq!(host.daemon("enable").args(flags).arg("--print").ok(), fs::read_to_string(host.unit()).unwrap());
}

#[test]
fn what_cannot_become_a_safe_unit_is_refused_and_changes_nothing() {
    let host = Host::new();
    host.write("relative.toml", "allowed_paths = ['tls']");
    host.write("real/token", "secret");
    host.write("nested.toml", &format!("allowed_paths = ['{0}/real', '{0}/real/link']", host.0.path().display()));
    symlink(host.path("units"), host.path("real/link")).unwrap();
    symlink(host.path("real/token"), host.path("units/token")).unwrap();
    for (flags, why) in [
        (["--token-file", "units/token"], "units/token` is a link"),
        (["--local-policy", "nested.toml"], "real/link` is a link"),
        (["--data-dir", "/etc/sudoers.d"], "would be able to write all of `/etc/sudoers.d`"),
        (["--data-dir", "a\nExecStart=x"], "has a control character"),
        (["--name", "a\nUser=x"], "cannot use --name"),
        (["--data-dir", "/etc"], "would be able to write all of `/etc`"),
        (["--token-file", "/etc/passwd"], "give the token file a folder of its own"),
        (["--token-file", "missing"], "cannot use --token-file"),
        (["--join-token", " "], "it is empty"),
        (["--pgpass", "missing"], "cannot use --pgpass"),
        (["--local-policy", "relative.toml"], "must be absolute"),
    ] {
        host.daemon("enable").args(flags).fails_with(why);
    }
    host.daemon("enable").env("PATH", host.path("units")).fails_with("systemd is not running here");
    host.write("systemctl.down", "");
    host.daemon("enable").fails_with("has not been booted with systemd");
    fs::remove_file(host.path("systemctl.down")).unwrap();

    host.write("units/limen-worker.service", "[Service]\n");
    for action in ["enable", "disable"] {
        host.daemon(action).fails_with("was not written by this command");
    }

    fs::remove_file(host.unit()).unwrap();
    fs::set_permissions(host.path("units"), PermissionsExt::from_mode(0o555)).unwrap();
    let mut enable = host.daemon("enable");
    if rustix::process::geteuid().is_root() {
        let plain = std::mem::replace(&mut enable, program("/usr/bin/setpriv"));
        enable.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(plain.get_program()).args(plain.get_args());
        enable.envs(variables(&plain)).current_dir(&host.0);
    }
    enable.fails_with("run this as root");
    assert!(!host.unit().exists() && !host.path("data").exists() && host.calls().is_empty());
}

#[test]
fn the_unit_reaches_a_proxy_behind_a_balancer_that_ends_tls() {
    let (cluster, host) = (Cluster::start(Options::default()), Host::new());
    let nginx = Middlebox::nginx(&cluster);
    fs::copy(cluster.path("nginx-ca.pem"), host.path("ca.pem")).unwrap();
    let mut enable = host.daemon("enable");
    enable.args(["--name", "unit", "--proxy-addr", &format!("wss://{}", nginx.address())]);
    enable.args(["--balancer-ca-file", "ca.pem", "--join-token", &cluster.token("workers")]).ok();
    let _worker = cluster.spawn("unit", &mut host.service());
    cluster.awaits_worker("unit");
}
