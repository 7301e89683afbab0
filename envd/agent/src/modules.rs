//! Kernel modules from the initramfs.

use std::fs::{self, File};

use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

use crate::error::{Context, Result};

/// Loads them in the order of their names. A folder that is missing has none.
pub fn load_all(folder: &str) -> Result<()> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ko"));
    paths.sort();
    for path in paths {
        let file = File::open(&path).on("open", &path)?;
        match finit_module(file, c"", ModuleInitFlags::empty()) {
            // Loaded already, or for hardware that this machine lacks.
            Err(Errno::EEXIST | Errno::ENODEV) => {}
            other => other.on("load", &path)?,
        }
    }
    Ok(())
}
