//! A container's files: the layers that captures make of its overlayfs upper.
//!
//! Each is a part whose `fs` is the tree, and holds the changes since the capture before.

mod changes;
mod copy;
mod flatten;

use std::path::PathBuf;

use aenv_backend::{PartId, Parts};

pub use self::changes::{Baseline, copy_changes, mapped_for_writing};
pub use self::copy::{Copier, copy_status};
pub use self::flatten::flatten;

pub fn tree(parts: &Parts, part: &PartId) -> PathBuf {
    parts.path(part).join("fs")
}

#[cfg(test)]
mod tests;
