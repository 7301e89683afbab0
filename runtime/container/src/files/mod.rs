//! A container's files: a writable overlayfs upper, and the layers that captures make of it.
//!
//! Each is a part whose `fs` is the tree. A guest that stops hands over its upper as it is. One that keeps running has
//! the changes since its last capture copied out.

mod changes;
mod copy;
mod flatten;

use std::fs;
use std::path::{Path, PathBuf};

use aenv_backend::{PartId, Parts};
use anyhow::Result;

pub use self::changes::{Baseline, copy_changes, mapped_for_writing};
pub use self::copy::Copier;
pub use self::flatten::flatten;

pub fn tree(parts: &Parts, part: &PartId) -> PathBuf {
    parts.path(part).join("fs")
}

/// overlayfs takes the owner and mode of `/` from the upper, so it copies those of the top layer.
pub fn create_upper(parts: &Parts, top_layer: &Path) -> Result<PartId> {
    let (part, directory) = parts.create()?;
    let made = (|| {
        fs::create_dir(directory.join("work"))?;
        fs::create_dir(directory.join("fs"))?;
        copy::copy_status(&fs::metadata(top_layer)?, &directory.join("fs"))
    })();
    if made.is_err() {
        let _ = parts.remove(&part);
    }
    made.map(|()| part)
}

/// Bytes on disk. The guest may be running, so this is a walk that opens nothing and gives up on what moves.
pub fn size(root: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let (mut pending, mut bytes) = (vec![root.to_owned()], 0);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(status) = entry.metadata() else { continue };
            bytes += status.blocks() * 512;
            if status.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    bytes
}

#[cfg(test)]
mod tests;
