//! Without a terminal, scripts and text are kept, other input and binary are not, and the recording says which.

use std::fs;

use limen_e2e::{Cluster, Options, Run, allow, keygen};
use serde_json::json;

use super::cast::{Cast, hash, original};
use super::{multiplexed, noise};

const MIB: usize = 1 << 20;

#[test]
fn a_script_is_recorded_however_its_interpreter_is_started() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let shell = "echo $((6 * 7))\n";
    let runs = [
        (&["bash"][..], shell),
        (&[], shell),
        (&["-T"], shell),
        (&["nice bash -s"], shell),
        (&["sh -c 'cd / && bash'"], shell),
        (&["cat | sh"], shell),
        (&["env X=1 python3 -"], "print(6 * 7)\n"),
    ];
    for (arguments, script) in runs {
        let mut ssh = alice.openssh("ssh");
        let (ran, cast) = Cast::feeding(&cluster, ssh.arg(alice.host("web")).args(arguments), script.as_bytes());
        assert!(ran.ok().ends_with("42\n"));
        assert_eq!((&*cast.input(), &cast.end["omitted"]), (script, &json!(null)), "{arguments:?}");
    }
}

#[test]
fn other_input_and_binary_output_leave_a_length_and_a_hash_that_only_the_host_can_check() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let [first, second] =
        [(); 2].map(|()| Cast::feeding(&cluster, &mut alice.ssh("web", "cat > .env"), b"hunter2\n").1);
    let [own, other] = [&first, &second].map(|cast| hash(&cluster, &cast.end["session"], b"hunter2\n"));
    first.marks(&format!("left out 8 of 8 bytes of input; hash of all: {own}"));
    assert!(own != other && !first.text.contains("hunter2") && first.end["omitted"] == json!(["input"]));

    let bytes = [&noise(3 * MIB)[..], b"a line between the two\n", &[0; MIB], b"end\n"].concat();
    fs::write(cluster.path("file"), &bytes).unwrap();
    let mut cat = alice.ssh("web", &format!("cat {}", cluster.path("file").display()));
    let (ran, cast) = Cast::feeding(&cluster, &mut cat, b"");
    assert!(ran.stdout == bytes && cast.text.len() < 10_000, "{} bytes", cast.text.len());
    assert!(cast.output().contains("a line between the two\n") && cast.output().ends_with("end\n"));
    cast.marks("binary output is left out here");
    cast.marks(&format!(
        "of {} bytes of output; hash of all: {}",
        bytes.len(),
        hash(&cluster, &cast.end["session"], &bytes)
    ));
}

#[test]
fn a_rules_record_keeps_no_input_or_every_byte() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let record = |mode: &str| {
        cluster.apply(&[("policy/more.toml", &format!("{}record = '{mode}'\n", allow("more", "alice@example.com")))]);
    };
    record("output");
    let (_, cast) = Cast::feeding(&cluster, &mut alice.ssh("web", "bash"), b"echo $((6 * 7))\n");
    assert_eq!((&*cast.input(), &*cast.output()), ("", "42\n"));
    cast.marks("left out 16 of 16 bytes of input");

    record("all");
    let bytes = noise(100_000);
    let (_, cast) = Cast::feeding(&cluster, &mut alice.ssh("web", "cat"), &bytes);
    assert!(original(&cast.input()) == bytes && original(&cast.output()) == bytes);
}

#[test]
fn text_is_kept_to_64_mib_and_a_longer_script_ends_its_channel_alone() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    let (master, shared) = multiplexed(&cluster, &alice);
    let padding = format!("#{}\n", " ".repeat(1022)).repeat(64 * 1024);
    let ran = shared.ssh("web", "sh").feed(format!("{padding}touch {}\n", cluster.path("ran").display()).as_bytes());
    assert!(!ran.status.success() && ran.stderr.contains("a script of more than 64 MiB"), "{ran}");
    let flood = format!(
        "yes \"$(printf %1023s)\" | head -c {}; echo kept; head -c {} /dev/zero | tr '\\0' ' '; echo lost",
        63 * MIB,
        MIB
    );
    assert!(shared.ssh("web", &flood).ok().ends_with("lost\n") && !cluster.path("ran").exists());

    drop(master);
    let session = cluster.newest_session();
    assert_eq!(cluster.end_of(&session)["omitted"], json!(["output_limit"]));
    let text = cluster.admin.limen(&["play", &session, "--format", "asciicast"]).ok();
    assert!(text.contains("kept\\n") && !text.contains("lost\\n") && text.contains("output past 64 MiB is left out"));
}

#[test]
fn a_padded_command_is_stored_whole_or_refused() {
    let (cluster, alice) = Cluster::with_alice(Options { sshd: "AcceptEnv BASH_ENV", ..Options::default() });
    let padded = format!("{}echo hidden", " ".repeat(100_000));
    assert_eq!(alice.ssh("web", &padded).ok(), "hidden\n");
    assert!(cluster.event("ssh.exec", |_| true)["command"] == padded);

    let half = " ".repeat(70_000);
    alice.ssh("web", &half).args([&half, "echo hidden"]).fails_with("a command of more than 128 KiB");
    assert_eq!(cluster.event("ssh.refused", |_| true)["request"], "exec");

    let mut ssh = alice.openssh("ssh");
    ssh.args(["-oSetEnv=BASH_ENV=\"$(echo hidden >&2)\"", &alice.host("web"), "true"]).ok();
    assert_eq!(cluster.event("ssh.env", |it| it["name"] == "BASH_ENV")["value"], "$(echo hidden >&2)");
}

#[test]
fn secrets_are_masked_and_marked_in_commands_scripts_and_output() {
    let (cluster, alice) = Cluster::with_alice(Options::default());
    keygen("ed25519", &cluster.path("key"));
    let key = fs::read_to_string(cluster.path("key")).unwrap();
    let script = format!("cat {}\nDB_PASSWORD=hunter2hunter2 true\n", cluster.path("key").display());
    let (ran, cast) =
        Cast::feeding(&cluster, &mut alice.ssh("web", "API_TOKEN=hunter3hunter3 bash"), script.as_bytes());
    assert_eq!(ran.ok(), key);
    cast.marks("a secret is masked here");
    assert_eq!(cast.end["omitted"], json!(["secret"]));
    let exec = cluster.event("ssh.exec", |_| true);
    assert_eq!((&exec["command"], &exec["masked"]), (&json!("API_TOKEN=*** bash"), &json!(true)));

    let mut mosh = alice.openssh("ssh");
    mosh.args(["-tt", &alice.host("web"), "echo MOSH 'CONNECT' 60001 4NeCCgvZ''Fe2RnPgrcU1PQw"]);
    let written = Cast::feeding(&cluster, &mut mosh, b"").1.output() + &cast.text + &cluster.all_that_is_written();
    for secret in ["hunter2", "hunter3", "4NeCCgvZFe2RnPgrcU1PQw", key.lines().nth(3).unwrap()] {
        assert!(!written.contains(secret), "{secret}");
    }
}
