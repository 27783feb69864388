//! Reading the working tree.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::{Entry, Source, is_root};
use crate::Error;

pub(super) fn read(dir: &Path) -> Result<Source, Error> {
    let mut source = Source::default();
    for child in fs::read_dir(dir).map_err(Error::io(dir))? {
        let child = child.map_err(Error::io(dir))?;
        let name = child.file_name().to_string_lossy().into_owned();
        if is_root(&name) {
            visit(&mut source, &child.path(), &name)?;
        }
    }
    Ok(source)
}

fn visit(source: &mut Source, location: &Path, path: &str) -> Result<(), Error> {
    let metadata = match fs::symlink_metadata(location) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.map_err(Error::io(location))?,
    };
    let entry = match metadata.file_type() {
        kind if kind.is_symlink() => Entry::Symlink,
        kind if kind.is_dir() && location.join(".git").exists() => Entry::Submodule,
        kind if kind.is_dir() => Entry::Folder,
        kind if kind.is_file() => Entry::File { bytes: metadata.len() },
        // Git cannot hold a pipe or a device, and reading one might never end.
        _ => return Ok(()),
    };
    if is_editor_litter(path, &entry) || !source.admit(path, entry) {
        return Ok(());
    }
    if metadata.is_file() {
        source.add(path, &fs::read(location).map_err(Error::io(location))?);
        return Ok(());
    }
    for child in fs::read_dir(location).map_err(Error::io(location))? {
        let child = child.map_err(Error::io(location))?;
        visit(source, &child.path(), &format!("{path}/{}", child.file_name().to_string_lossy()))?;
    }
    Ok(())
}

/// Swap, lock and backup files, which are there while someone edits.
///
/// Never anything that a commit would compile: a plan of the working tree would not show what gets released.
fn is_editor_litter(path: &str, entry: &Entry) -> bool {
    match entry {
        Entry::Symlink => path.rsplit('/').next().is_some_and(|name| name.starts_with(".#")),
        Entry::File { .. } => [".swp", ".swo", "~", "#"].iter().any(|suffix| path.ends_with(suffix)),
        Entry::Folder | Entry::Submodule => false,
    }
}
