//! The two sides of a plan share work, which must not show in either's result.

use limen_compiler::{Source, compile, compile_both};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
const HOSTS: &str = "
    grant.w = { kind = 'worker', join = 'token', labels.pool = 'a' }
    resource.h = { kind = 'tcp', address = 'h.internal:1', labels.env = 'dev', via.pool = ['a', 'b'] }";
const LABELS: &str = "label.env.values = ['dev']\nlabel.pool.values = ['a', 'b']";

fn source(labels: &str, hosts: &str) -> Source {
    let settings = format!("format = 1\ncluster = 'acme'\nsigning.keys.ci = '{KEY}'");
    Source::from_files([("limen.toml", &*settings), ("policy/labels.toml", labels), ("policy/hosts.toml", hosts)])
}

#[test]
fn an_unchanged_file_is_held_to_each_sides_own_labels() {
    for (labels, error) in [
        (LABELS.replace("'dev'", "'prod'"), "`dev` is not one of the values of label `env`"),
        (LABELS.replace("'b'", "'c'"), "`b` is not one of the values of label `pool`"),
        (LABELS.replace("label.env", "label.stage"), "there is no label `env`"),
        (format!("{LABELS}\nlabel.team.required = true"), "lacks the required label `team`"),
    ] {
        let changed = source(&labels, HOSTS);
        let [old, new] = compile_both([&source(LABELS, HOSTS), &changed]);
        let errors = new.unwrap_err().to_string();
        assert!(old.is_ok() && errors.contains(error), "{errors}");
        assert_eq!(errors, compile(&changed).unwrap_err().to_string());
    }
}

#[test]
fn a_changed_file_is_read_again() {
    let sides = compile_both([&source(LABELS, HOSTS), &source(LABELS, &HOSTS.replace("resource.h", "resource.g"))]);
    assert_eq!(sides.map(|side| side.unwrap().policy.resource("h").is_some()), [true, false]);
}

#[test]
fn only_the_new_sides_tests_are_run() {
    let failing = source(&format!("{LABELS}\ntest.t = {{ user = 'ann@example.com', allow = 'h' }}"), HOSTS);
    assert_eq!(compile_both([&failing, &failing]).map(|side| side.is_ok()), [true, false]);
}

#[test]
fn only_the_new_sides_guardrails_are_proved() {
    let rules = "allow.all = { who = '*', kind = 'tcp', on = '*' }\nnever.any = { who = '*', on = '*' }";
    let broken = source(&format!("{LABELS}\n{rules}"), HOSTS);
    let [old, new] = compile_both([&broken, &broken]);
    assert!(old.is_ok() && new.unwrap_err().to_string().contains("`never.any` is broken"));
}
