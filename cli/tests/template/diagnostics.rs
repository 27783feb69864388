//! `limen validate` in each of its formats.

use serde_json::Value;

use crate::Home;

const MISTAKES: &str = r#"[group.on-call]
members = ["idp:SRE"]

[deny.interns]
who = ["idp:Élèves", "group:web-taem"]
on = { env = "Prod" }
untill = 2031-01-01T00:00:00Z

[resource.web-2]
kind = "ssh"
address = "192.0.2.12"
via = { pool = "main" }
"#;

/// A policy in `infra/access/` of a larger repository.
fn in_a_subfolder() -> Home {
    let home = Home::new();
    home.ok("rm -rf acme/.git && git init -q mono && mkdir mono/infra && mv acme mono/infra/access");
    home
}

#[test]
fn every_format_shows_every_mistake() {
    let home = in_a_subfolder();
    home.write("mono/infra/access/policy/web team.toml", MISTAKES);
    for format in ["human", "json", "github", "sarif"] {
        let ran = home.run(&format!("cd mono/infra && limen validate -C access --format {format}"));
        assert!(!ran.ok);
        insta::assert_snapshot!(format, ran.log().replace(env!("CARGO_PKG_VERSION"), "VERSION"));
    }
}

#[test]
fn a_broken_guardrail_carries_the_same_request_in_json_and_sarif() {
    let home = Home::new();
    home.write("acme/policy/bob.toml", &crate::forge::BOB.replace("deploy", "root"));
    let [json, sarif]: [Value; 2] = ["json", "sarif"].map(|format| {
        serde_json::from_str(&home.run(&format!("limen validate -C acme --format {format}")).out).unwrap()
    });
    let witness = &json["diagnostics"][0]["witness"];
    assert_eq!(witness["user"], "bob@example.com");
    assert_eq!(sarif["runs"][0]["results"][0]["properties"]["witness"], *witness);
}

#[test]
fn a_warning_fails_no_format_and_a_folder_need_not_be_a_repository() {
    let home = Home::new();
    home.ok("rm -rf acme/.git");
    let sarif: Value = serde_json::from_str(&home.ok("limen validate -C acme --format sarif")).unwrap();
    assert_eq!(sarif["runs"][0]["results"], serde_json::json!([]));

    home.write("acme/policy/new.toml", &MISTAKES[MISTAKES.find("[resource").unwrap()..]);
    assert!(home.ok("limen validate -C acme --format github").starts_with("::warning file=policy/new.toml,line=1,"));
    for format in ["json", "sarif"] {
        assert!(home.ok(&format!("limen validate -C acme --format {format}")).contains("\"warning\""));
    }
}

#[test]
fn a_rule_whose_time_is_over_is_a_warning() {
    let home = Home::new();
    home.write("acme/policy/bob.toml", &format!("{}until = 2020-01-01T00:00:00Z", crate::forge::BOB));
    let log = home.ok("limen validate -C acme --format github");
    assert!(log.starts_with("::warning file=policy/bob.toml,line=6,") && log.contains("title=expired"), "{log}");
}

#[test]
fn no_file_name_or_policy_text_becomes_a_command_a_link_or_an_escape() {
    let home = Home::new();
    let name = "policy/a,line=9::b%0A\n::error::c ##[error]\u{1b}[2J.toml";
    let key =
        "\"\\n::error::d\\r::error::e%0A ##[error] #\u{200b}#[error] \\u001b[2J\u{9b}2J\u{202e}\u{2028} [f](g) {0}\"";
    home.write(&format!("acme/{name}"), &format!("group.on-call.members = []\n{key} = 1\n"));
    home.write("acme/policy/syntax.toml", "::error::h\r::error::i\n  ##[error]\u{1b}[2J\n");
    let log = |format| home.run(&format!("limen validate -C acme --format {format}")).log();

    for format in ["human", "json", "github", "sarif"] {
        let log = log(format);
        let ascii: String = log.chars().filter(char::is_ascii).collect();
        assert!(log.contains("unknown key") && !ascii.contains("##["), "{log}");
        assert!(!log.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'), "{log:?}");
        assert!(log.lines().all(|line| !line.trim_start().starts_with("::error::")), "{log}");
    }

    let json: Value = serde_json::from_str(&log("json")).unwrap();
    assert_eq!(json["diagnostics"][0]["file"], name);
    let github = log("github");
    assert_eq!(github.lines().count(), json["diagnostics"].as_array().unwrap().len() + 1, "{github}");
    assert!(github.starts_with(r"::error file=policy/a%2Cline=9%3A%3Ab%250A\n%3A%3Aerror%3A%3Ac "), "{github}");
    assert!(github.contains("::error::e%250A"), "{github}");
    let sarif = log("sarif");
    assert!(sarif.contains("[f] (g) {{0}}") && sarif.contains("policy/a%2Cline%3D9%3A%3Ab%250A%0A%3A"), "{sarif}");
}

#[test]
fn a_mistake_far_along_a_generated_line_is_located_without_quoting_the_line() {
    let home = Home::new();
    let members = "'ann@example.com',".repeat(10_000);
    home.write("acme/policy/new.toml", &format!("group.all.members = ['nobody',{members}'nobody else']"));
    let ran = home.run("limen validate -C acme");
    ran.failed_saying("policy/new.toml:1:22");
    ran.failed_saying("policy/new.toml:1:180031");
    assert!(ran.err.len() < 2000, "{}", ran.err);
}
