//! Today's code opens what each earlier version left in `fixtures/`.

mod clusters;
mod files;
mod wire;

use std::fs;
use std::path::{Path, PathBuf};

/// `part` of each version's folder.
fn versions(part: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")).unwrap();
    let folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty(), "run `ci/fixtures`");
    folders.iter().map(|folder| folder.join(part)).collect()
}

#[track_caller]
fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap()
}

/// When a cluster was stopped.
fn made(fixture: &Path) -> jiff::Timestamp {
    read(fixture.join("made")).trim().parse().unwrap()
}
