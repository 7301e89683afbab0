//! Merging several layers into one. The kernel does the merging: entries are read from a mounted view of the stack.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::copy::{Copier, OPAQUE, REDIRECT, copy_attributes, has_attribute, names, whiteout};

/// Writes at `to` one layer that does what `layers`, the top ones of `view`, do.
pub fn flatten(view: &Path, layers: &[PathBuf], to: &Path) -> Result<()> {
    directory(&mut Copier::default(), view, layers, to)
}

fn directory(copier: &mut Copier, view: &Path, layers: &[PathBuf], to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    let mut touched = BTreeSet::new();
    for layer in layers {
        touched.extend(names(layer)?);
    }
    for name in touched {
        let (source, target) = (view.join(&name), to.join(&name));
        let status = match fs::symlink_metadata(&source) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                whiteout(&target)?;
                continue;
            }
            status => status?,
        };
        if !status.is_dir() {
            copier.leaf(&source, &status, &target)?;
            continue;
        }
        let (mut below, mut replaced) = (Vec::new(), false);
        for path in layers.iter().map(|layer| layer.join(&name)) {
            let Ok(status) = fs::symlink_metadata(&path) else { continue };
            replaced |= !status.is_dir() || has_attribute(&path, OPAQUE)? || has_attribute(&path, REDIRECT)?;
            below.push(path);
        }
        if replaced {
            copier.tree(&source, &target)?;
            xattr::set(&target, OPAQUE, b"y")?;
        } else {
            directory(copier, &source, &below, &target)?;
        }
    }
    copy_attributes(view, &fs::metadata(view)?, to)
}
