//! `limen-worker check`, which needs no cluster.

use std::fs;

use limen_e2e::{Run, binary};
use serde_json::{Value, json};

use super::allowing;

#[test]
fn check_says_what_the_file_permits_and_what_this_host_lacks() {
    let host = tempfile::tempdir().unwrap();
    let [file, tls, reload, secret] = ["worker.toml", "tls", "reload", "tsig"].map(|name| host.path().join(name));
    let rest = format!(
        "allowed_dns_providers = ['rfc2136']\nallowed_commands.reload = [{reload:?}, 'a b']\n\
         [rfc2136]\nserver = 'ns.pay.internal'\nkey_name = 'limen'\nsecret_file = {secret:?}\n"
    );
    fs::write(&file, allowing(&tls) + &rest).and_then(|()| fs::write(&secret, "hunter2!")).unwrap();
    let check = || {
        let mut check = binary("limen-worker");
        check.args(["check", "--local-policy"]).arg(&file);
        check
    };

    let ran = check().args(["--format", "json"]).run();
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    assert!(ran.status.code() == Some(1) && !ran.to_string().contains("hunter2"), "{ran}");
    assert_eq!(report["permits"]["certificate_targets"], json!(["pay.internal"]));
    assert_eq!(report["permits"]["allowed_commands"], json!({ "reload": [reload, "a b"] }));
    let problems = report["problems"].as_array().unwrap();
    let expected =
        [("allowed_paths", "does not exist"), ("allowed_commands", "cannot run"), ("allowed_dns_providers", "base64")];
    assert_eq!(problems.len(), expected.len(), "{report}");
    for (problem, (key, why)) in problems.iter().zip(expected) {
        assert!(problem["key"] == key && problem["message"].as_str().unwrap().contains(why), "{problem}");
    }

    fs::create_dir(&tls).and_then(|()| fs::write(&secret, "aHVudGVyMg==\n")).unwrap();
    std::os::unix::fs::symlink("/bin/true", &reload).unwrap();
    let shown = check().ok();
    for line in ["Certificates for        pay.internal\n", "ACME servers            none\n", "\"a b\"]\n"] {
        assert!(shown.contains(line), "{shown}");
    }

    fs::write(&file, "\nallowed_paths = ['tls']").unwrap();
    assert!(check().fails_with("`tls` must be absolute").contains("line 2"));
}
