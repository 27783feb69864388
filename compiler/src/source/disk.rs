//! Reading the working tree.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::{Entry, POLICY, SETTINGS, Source};
use crate::Error;

pub(super) fn read(dir: &Path) -> Result<Source, Error> {
    fs::read_dir(dir).map_err(Error::io(dir))?;
    let mut source = Source::default();
    for name in [SETTINGS, POLICY] {
        visit(&mut source, &dir.join(name), name)?;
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
    if !source.admit(path, entry) {
        return Ok(());
    }
    if metadata.is_file() {
        source.add(path, &fs::read(location).map_err(Error::io(location))?);
        return Ok(());
    }
    for child in fs::read_dir(location).map_err(Error::io(location))? {
        let child = child.map_err(Error::io(location))?;
        let name = child.file_name().to_string_lossy().into_owned();
        if !is_editor_litter(&name) {
            visit(source, &child.path(), &format!("{path}/{name}"))?;
        }
    }
    Ok(())
}

/// Swap, lock and backup files, which are there while someone edits. In a commit they are errors like any other.
fn is_editor_litter(name: &str) -> bool {
    name.starts_with(".#") || [".swp", ".swo", "~", "#"].iter().any(|suffix| name.ends_with(suffix))
}
