//! Slips in TOML syntax, and the limits on a policy's size that take no parsing to refuse.

use limen_compiler::{Source, compile};

use crate::with_base;

#[test]
fn a_slip_in_syntax_gets_a_next_step() {
    for (text, help) in [
        ("group.g.members = [bob@example.com]", "put it in quotes"),
        ("group.g.members = \"bob@example.com\n", "close the quote"),
        ("[group.g]\nmembers = ['bob@example.com'\n\n[group.h]", "close the list above"),
        ("[group.g]\rmembers = []\r", "LF or CRLF"),
        ("<<<<<<< HEAD\n[group.g]\n=======\n[group.h]\n>>>>>>> main\n", "merge conflict"),
    ] {
        let diagnostics = with_base(text).unwrap_err();
        assert!(diagnostics.to_string().contains(help), "{diagnostics}");
    }
}

#[test]
fn reading_stops_at_the_limit_on_all_files_together() {
    // Not being text, these are counted but never copied.
    let largest = vec![0xff; 16 << 20];
    let refusal = |files: usize| {
        let source = Source::from_files((0..files).map(|n| (format!("policy/{n}.toml"), &largest)));
        let diagnostics = compile(&source).unwrap_err();
        diagnostics.iter().find(|it| it.code == "limit").map(|it| format!("{}: {}", it.file, it.message))
    };
    assert_eq!(refusal(16), None);
    assert_eq!(refusal(1000).unwrap(), "policy/16.toml: the policy is larger than 256 MiB in all, which is the limit");
}

#[test]
fn folders_nested_too_deep_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(dir.path().join("policy").join("a/".repeat(64))).unwrap();
    let diagnostics = compile(&Source::working_tree(dir.path()).unwrap()).unwrap_err();
    assert!(diagnostics.to_string().contains("nested more than 64 deep"), "{diagnostics}");
}
