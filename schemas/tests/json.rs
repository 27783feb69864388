//! The checked-in JSON Schemas, and the policy template's copies, are the ones that the types generate.

use std::path::Path;

use limen_schemas::policy::{PolicyFile, Settings, schema_of};

#[test]
fn checked_in_schemas_match_the_types() {
    let schemas = [("limen.schema.json", schema_of::<Settings>()), ("policy.schema.json", schema_of::<PolicyFile>())];
    for folder in ["json", "../policy-repo-template/schemas"] {
        for (file, generated) in &schemas {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).join(file);
            if std::env::var_os("UPDATE_SCHEMAS").is_some() {
                std::fs::write(&path, generated).unwrap();
            }
            let checked_in = std::fs::read_to_string(&path).unwrap();
            assert!(checked_in == *generated, "{folder}/{file} is out of date; run this test with UPDATE_SCHEMAS=1");
        }
    }
}
