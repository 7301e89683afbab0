//! Making way for files that are to replace others.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::children;

/// Deletes the plain files at or under `path`, and the folders that this leaves empty. Only those of the root filesystem
/// go, since a volume is other sandboxes' too.
pub fn clear(path: &Path) -> io::Result<()> {
    let top = match fs::canonicalize(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(());
        }
        top => top?,
    };
    let root = fs::metadata("/")?.dev();
    if fs::metadata(top.parent().unwrap_or(&top))?.dev() != root {
        return Ok(());
    }
    // A link that was named must still lead somewhere.
    let is_named_by_link = path.is_symlink();
    let mut folders = Vec::new();
    let mut pending = vec![top];
    while let Some(path) = pending.pop() {
        let metadata = path.symlink_metadata()?;
        if metadata.is_dir() && metadata.dev() == root {
            pending.extend(children(&path)?);
            folders.push(path);
        } else if metadata.is_file() {
            match fs::remove_file(path) {
                // It is a mount of its own.
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                removed => removed?,
            }
        }
    }
    for folder in folders.iter().skip(is_named_by_link.into()).rev() {
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}
