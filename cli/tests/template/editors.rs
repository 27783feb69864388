//! The schemas, through the programs that editors and commit hooks use.

use crate::Home;

const TAPLO: &str = "cd acme && taplo check --colors never";
const CHECK_JSONSCHEMA: &str = "cd acme && shopt -s globstar
    check-jsonschema --schemafile schemas/limen.schema.json limen.toml
    check-jsonschema --schemafile schemas/policy.schema.json policy/**/*.toml";

#[test]
fn taplo_and_check_jsonschema_pass_the_whole_language_and_catch_a_misspelt_key() {
    let home = Home::new();
    home.write("acme/policy/teams/all.toml", include_str!("../../../compiler/tests/compiler/everything.toml"));
    home.ok(TAPLO);
    home.ok(CHECK_JSONSCHEMA);

    for (file, right, wrong) in [
        ("acme/limen.toml", "threshold =", "treshold ="),
        ("acme/policy/access.toml", "features =", "featurs ="),
        ("acme/policy/teams/all.toml", "members =", "membres ="),
    ] {
        let clean = home.read(file);
        home.write(file, &clean.replacen(right, wrong, 1));
        for checker in [TAPLO, CHECK_JSONSCHEMA] {
            home.run(checker).failed_saying(&format!("'{}' was unexpected", wrong.trim_end_matches(" =")));
        }
        home.write(file, &clean);
    }
}
