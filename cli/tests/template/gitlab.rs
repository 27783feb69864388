//! The GitLab pipeline: checked against GitLab's schema, and its own scripts run as a runner would.

use serde_json::json;

use crate::forge::{BOB, Forge, TOKEN};
use crate::{Home, Ran};

const PIPELINE: &str = "acme/.gitlab-ci.yml";

fn script(home: &Home, job: &str) -> String {
    let pipeline = home.yaml(PIPELINE);
    let lines =
        [&pipeline["default"]["before_script"], &pipeline[job]["script"]].map(|lines| lines.as_array().unwrap());
    lines.into_iter().flatten().map(|line| format!("{}\n", line.as_str().unwrap())).collect()
}

fn job(forge: &Forge, name: &str, variables: &[(&str, &str)]) -> Ran {
    let home = &forge.home;
    // Without jq, the script would turn to the package manager.
    home.ok("jq --version");
    let mut shell = home.shell(&format!("cd job; set -o pipefail\n{}", script(home, name)));
    shell.env("CI_API_V4_URL", &forge.api).env("CI_PROJECT_ID", "5").env("TMPDIR", home.path(""));
    Ran::of(shell.env("TRIGGER_PAYLOAD", home.path("payload")).envs(variables.iter().copied()))
}

/// Runs the pipeline that a merge request event starts on the default branch, and returns how `comment` ended.
fn webhook(forge: &Forge, head: &str, state: &str, token: &str) -> Ran {
    let event = json!({ "iid": 7, "state": state, "target_branch": "main", "last_commit": { "id": head } });
    forge.home.write("payload", &json!({ "object_attributes": event }).to_string());
    forge.workspace(Some("acme"));
    let plan = job(forge, "plan", &[("LIMEN_URL", &forge.limen_url)]);
    assert!(plan.ok, "{}", plan.log());
    let artifact = forge.home.yaml(PIPELINE)["plan"]["artifacts"]["paths"][0].as_str().unwrap().to_owned();
    forge.home.ok(&format!("mv job done && mkdir job && {{ mv done/{artifact} job || true; }} && rm -rf done"));
    job(forge, "comment", &[("LIMEN_COMMENT_TOKEN", token)])
}

#[test]
fn the_pipeline_fits_gitlabs_schema_and_passes_shellcheck() {
    let home = Home::new();
    home.ok(&format!("check-jsonschema --builtin-schema vendor.gitlab-ci {PIPELINE}"));
    for job in ["validate", "plan", "comment"] {
        home.write("script", &script(&home, job));
        home.ok("shellcheck --shell bash script");
    }
}

#[test]
fn a_merge_requests_own_pipeline_validates_and_plans_without_a_token() {
    let forge = Forge::new();
    let base = forge.home.ok("git -C fork rev-parse HEAD");
    let validate = |limen_url: &str| {
        forge.workspace(Some("fork"));
        job(&forge, "validate", &[("LIMEN_URL", limen_url), ("CI_MERGE_REQUEST_DIFF_BASE_SHA", &base)])
    };
    forge.push(&[("policy/bob.toml", BOB)]);
    let ran = validate(&forge.limen_url);
    assert!(ran.ok && ran.out.contains("bob@example.com"), "{}", ran.log());
    validate("").failed_saying("LIMEN_URL is not set");
    forge.push(&[("policy/bob.toml", &BOB.replace("prod", "prd"))]);
    validate(&forge.limen_url).failed_saying("did you mean `prod`?");
}

#[test]
fn a_forks_merge_request_gets_one_comment_that_follows_its_commits() {
    let forge = Forge::new();
    let comment_after = |head: &str, state: &str| {
        let ran = webhook(&forge, head, state, TOKEN);
        assert!(ran.ok, "{}", ran.log());
        forge.comment()
    };

    let first =
        forge.push(&[("policy/bob.toml", BOB), ("ci/review.sh", "touch ~/ran"), ("ci/install.sh", "touch ~/ran")]);
    webhook(&forge, &first, "opened", "").failed_saying("LIMEN_COMMENT_TOKEN: is not set");
    let comment = comment_after(&first, "opened");
    assert!(comment.contains("bob@example.com") && !comment.contains("carol"), "{comment}");
    assert!(!forge.home.path("ran").exists());

    let broken = forge.push(&[("policy/bob.toml", "/merge")]);
    assert_eq!(comment_after(&broken, "closed"), comment);
    let comment = comment_after(&broken, "opened");
    assert!(comment.contains("the policy is not valid") && !comment.contains("\n/"), "{comment}");
    assert_eq!(comment_after(&first, "opened"), comment, "an old job run again leaves the comment alone");
}
