//! Kernel modules from the initramfs.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

use crate::error::{Context, Result};

/// Open files, which stay loadable after the initramfs has been emptied.
#[derive(Default)]
pub struct Modules(Vec<(PathBuf, File)>);

impl Modules {
    /// A folder that is missing has none.
    pub fn open(folder: &str) -> Result<Self> {
        let mut paths: Vec<_> = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "ko"));
        paths.sort();
        let open = |path: PathBuf| File::open(&path).on("open", &path).map(|file| (path, file));
        paths.into_iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// Loads them in the order of their names, and closes them.
    pub fn load(&mut self) -> Result<()> {
        for (path, file) in &self.0 {
            match finit_module(file, c"", ModuleInitFlags::empty()) {
                // Loaded already, or for hardware that this machine lacks.
                Err(Errno::EEXIST | Errno::ENODEV) => {}
                other => other.on("load", path)?,
            }
        }
        self.0.clear();
        Ok(())
    }
}
