//! The GitLab pipeline: checked against GitLab's schema, and its own scripts run as a runner would.

use serde_json::json;

use crate::forge::{BOB, Forge, TOKEN, hosts};
use crate::stack::Stack;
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
    shell.env("CI_DEFAULT_BRANCH", "main");
    Ran::of(shell.env("TRIGGER_PAYLOAD", home.path("payload")).envs(variables.iter().copied()))
}

/// Runs the pipeline that a merge request event starts on the default branch, and returns how `comment` ended.
fn webhook(forge: &Forge, head: &str, state: &str, token: &str) -> Ran {
    webhook_from(forge, 6, head, state, token, &[])
}

fn webhook_from(forge: &Forge, project: u32, head: &str, state: &str, token: &str, cluster: &[(&str, &str)]) -> Ran {
    let mut event = json!({ "iid": 7, "state": state, "target_branch": "main", "last_commit": { "id": head } });
    event["source_project_id"] = project.into();
    forge.home.write("payload", &json!({ "object_attributes": event }).to_string());
    forge.workspace(Some("acme"));
    let plan = job(forge, "plan", &[cluster, &[("LIMEN_URL", &forge.limen_url)]].concat());
    assert!(plan.ok, "{}", plan.log());
    let artifact = forge.home.yaml(PIPELINE)["plan"]["artifacts"]["paths"][0].as_str().unwrap().to_owned();
    forge.home.ok(&format!("mv job done && mkdir job && {{ mv done/{artifact} job || true; }} && rm -rf done"));
    job(forge, "comment", &[("LIMEN_COMMENT_TOKEN", token)])
}

#[test]
fn the_pipeline_fits_gitlabs_schema_and_passes_shellcheck() {
    let home = Home::new();
    home.ok(&format!("check-jsonschema --builtin-schema vendor.gitlab-ci {PIPELINE}"));
    for job in ["validate", "plan", "comment", "apply", "drift"] {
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
    forge.push(&[("policy/hosts.toml", &hosts(2000))]);
    validate(&forge.limen_url).failed_saying("do not all fit");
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

#[test]
fn a_change_is_planned_live_applied_on_merge_and_watched_and_no_merge_request_can_deploy() {
    let forge = Forge::new();
    let (stack, pipeline) = (Stack::start(&forge, "gitlab.toml"), forge.home.yaml(PIPELINE));
    let token = |name: &str, source: &str, branch: &str| {
        let audience = pipeline[name]["id_tokens"]["LIMEN_JWT"]["aud"].as_str().unwrap();
        let claims = json!({
            "project_id": "5", "pipeline_source": source, "environment": pipeline[name]["environment"]["name"],
            "ref_path": format!("refs/heads/{branch}"), "ref_protected": (branch == "main").to_string(),
            "ci_config_ref_uri": format!("gitlab.com/acme/access//.gitlab-ci.yml@refs/heads/{branch}"),
        });
        stack.issuer.token(&audience.replace("$LIMEN_CA_PIN", &stack.ca_pin), &claims)
    };
    let cluster = [("LIMEN_PROXY", &*stack.proxy), ("LIMEN_CA_PIN", &stack.ca_pin), ("LIMEN_URL", &forge.limen_url)];
    forge.home.write("variable", &stack.key);
    let run = |name, source, branch| {
        forge.workspace(Some("acme"));
        let jwt = token(name, source, branch);
        let own = [("LIMEN_JWT", &*jwt), ("LIMEN_CI_KEY", "../variable")];
        job(&forge, name, &[&cluster[..], &own].concat())
    };

    let head = forge.push(&[("policy/bob.toml", BOB)]);
    for (project, visibility, logins) in [(6, "private", ""), (5, "public", ""), (5, "private", "bot:ci-planner")] {
        let jwt = token("plan", "trigger", "main");
        let variables = [&cluster[..], &[("LIMEN_JWT", &jwt), ("CI_PROJECT_VISIBILITY", visibility)]].concat();
        webhook_from(&forge, project, &head, "opened", TOKEN, &variables).passed_saying("");
        assert!(forge.comment().contains("bob@example.com") && !forge.comment().contains("no live plan"));
        assert_eq!(stack.logins(&forge), logins);
    }

    forge.merge();
    run("drift", "schedule", "main").failed_saying("the live release is from commit");
    for (source, branch, claim) in [("trigger", "main", "pipeline_source"), ("push", "mine", "ci_config_ref_uri")] {
        run("apply", source, branch).failed_saying("the grant does not admit this workload");
        assert!(stack.refusal(&forge).contains(claim), "{}", stack.refusal(&forge));
    }
    run("apply", "push", "main").passed_saying("It is enforced by 2 connected components");
    run("drift", "schedule", "main").passed_saying("is live");
}
