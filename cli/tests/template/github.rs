//! The GitHub Actions workflow: linted, and its own steps run as a runner would.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::forge::{BOB, Forge, TOKEN};
use crate::{Home, Ran};

const WORKFLOW: &str = "acme/.github/workflows/review.yml";

/// Runs the workflow for one commit of the pull request, and returns how its `plan` job ended.
fn workflow(forge: &Forge, head: &str, limen_url: &str) -> Ran {
    let mut context = BTreeMap::from([
        ("github.event.pull_request.base.ref", "main"),
        ("github.event.pull_request.head.sha", head),
        ("github.event.pull_request.number", "7"),
        ("vars.LIMEN_URL", limen_url),
    ]);
    let plan = job(forge, "plan", &context);
    let output = forge.home.read("output");
    if let Some(comment) = output.strip_prefix("comment=") {
        assert_eq!(output.lines().count(), 1);
        context.extend([("needs.plan.outputs.comment", comment.trim_end()), ("github.token", TOKEN)]);
        let posted = job(forge, "comment", &context);
        assert!(posted.ok, "{}", posted.log());
    }
    plan
}

/// Runs a job's steps until one fails, and returns the last that ran.
fn job(forge: &Forge, name: &str, context: &BTreeMap<&str, &str>) -> Ran {
    let (home, workflow) = (&forge.home, forge.home.yaml(WORKFLOW));
    ["output", "path", "summary"].iter().for_each(|file| home.write(file, ""));
    forge.workspace(None);
    let mut last = None;
    for step in workflow["jobs"][name]["steps"].as_array().unwrap() {
        let Some(script) = step["run"].as_str() else {
            // With no options, this checks out one commit of the default branch.
            assert!(step["uses"].as_str().unwrap().starts_with("actions/checkout@") && step["with"].is_null());
            forge.workspace(Some("acme"));
            continue;
        };
        let added: String = home.read("path").lines().map(|folder| format!("{folder}:")).collect();
        let options = if step["shell"] == "bash" { "set -o pipefail" } else { "" };
        let mut shell = home.shell(&format!("cd job; PATH={added}$PATH; {options}\n{script}"));
        for (key, value) in [&workflow["env"], &step["env"]].into_iter().filter_map(Value::as_object).flatten() {
            shell.env(key, context[value.as_str().unwrap().trim_matches(['$', '{', '}', ' '])]);
        }
        shell.env("GITHUB_API_URL", &forge.api).env("GITHUB_REPOSITORY", "acme/access");
        shell.env("GITHUB_OUTPUT", home.path("output")).env("GITHUB_PATH", home.path("path"));
        shell.env("GITHUB_STEP_SUMMARY", home.path("summary")).env("RUNNER_TEMP", home.path("temp"));
        if !last.insert(Ran::of(&mut shell)).ok {
            break;
        }
    }
    last.unwrap()
}

#[test]
fn actionlint_and_shellcheck_find_nothing() {
    let home = Home::new();
    home.ok("cd acme && shellcheck ci/*.sh && actionlint");
    // actionlint is silent if it cannot run shellcheck.
    home.write(WORKFLOW, &home.read(WORKFLOW).replace("\"$GITHUB_PATH\"", "$GITHUB_PATH"));
    home.run("cd acme && actionlint").failed_saying("SC2086");
}

#[test]
fn only_the_job_without_a_checkout_can_write_and_no_script_holds_an_expression() {
    let workflow = Home::new().yaml(WORKFLOW);
    let jobs = &workflow["jobs"];
    assert_eq!(workflow["permissions"], json!({}));
    assert_eq!(jobs["plan"]["permissions"], json!({ "contents": "read" }));
    assert_eq!(jobs["comment"]["permissions"], json!({ "pull-requests": "write" }));
    let steps = |job: &str| jobs[job]["steps"].as_array().unwrap();
    assert!(steps("comment").iter().all(|step| step["uses"].is_null()));
    assert!(steps("plan").iter().chain(steps("comment")).all(|step| !step["run"].to_string().contains("${{")));
}

#[test]
fn a_forks_pull_request_gets_one_comment_that_follows_its_commits() {
    let forge = Forge::new();
    let run = |head: &str| workflow(&forge, head, &forge.limen_url);

    let first =
        forge.push(&[("policy/bob.toml", BOB), ("ci/review.sh", "touch ~/ran"), ("ci/install.sh", "touch ~/ran")]);
    let ran = run(&first);
    assert!(ran.ok, "{}", ran.log());
    let comment = forge.comment();
    assert!(comment.contains("bob@example.com") && comment.contains(&first), "{comment}");
    assert!(!comment.contains("carol"), "what `main` gained meanwhile is not this pull request's doing");
    assert!(!forge.home.path("ran").exists());

    let broken = forge.push(&[("policy/bob.toml", &BOB.replace("'prod'", "'prd' # ``` @everyone"))]);
    run(&broken).failed_saying("::error file=policy/bob.toml,line=4,");
    let comment = forge.comment();
    assert!(comment.contains("the policy is not valid") && comment.contains("did you mean `prod`?"), "{comment}");
    assert!(comment.lines().find(|line| line.contains("@everyone")).unwrap().starts_with("    "));

    assert!(run(&first).ok);
    assert_eq!(forge.comment(), comment, "an old job run again leaves the comment alone");

    run(&forge.push(&[("policy/carol.toml", "# Hers too.")])).failed_saying("does not merge cleanly");
    assert!(forge.comment().contains("does not merge cleanly"));
}

#[test]
fn limen_comes_from_one_variable_which_can_pin_it() {
    let forge = Forge::new();
    let (head, url) = (forge.push(&[("policy/bob.toml", BOB)]), &forge.limen_url);
    workflow(&forge, &head, "").failed_saying("LIMEN_URL is not set");
    workflow(&forge, &head, &forge.api).failed_saying("\"http\"");
    workflow(&forge, &head, &format!("{url}#sha256={}", "0".repeat(64))).failed_saying("does not match");
    let digest = forge.home.ok("sha256sum download | cut -d' ' -f1");
    assert!(workflow(&forge, &head, &format!("{url}#sha256={digest}")).ok);
}

#[test]
fn a_pull_request_can_mend_a_main_that_breaks_its_guardrails() {
    let forge = Forge::new();
    forge.home.write("acme/policy/bob.toml", &BOB.replace("deploy", "root"));
    forge.home.ok("cd acme && git add -A && git commit -qm Root && git -C ../fork pull -q");
    forge.home.run("limen validate -C acme").failed_saying("root-login-in-prod");

    let ran = workflow(&forge, &forge.push(&[("policy/bob.toml", BOB)]), &forge.limen_url);
    assert!(ran.ok, "{}", ran.log());
    assert!(forge.comment().contains("bob@example.com loses"), "{}", forge.comment());
}
