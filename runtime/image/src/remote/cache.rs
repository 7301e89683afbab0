//! The chunks of remote layers that were read last, as the files `cache/<layer>/<number>` in the store.
//!
//! Any number of processes share it. A reader takes no lock. A writer locks the directory, and keeps a count of the bytes
//! that is never too low: when that reaches the limit it measures the cache, and removes the oldest tenth. Nothing is
//! synced, since a chunk is checked before a process first uses it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::LayerId;

const BLOCK: u64 = 4096;
/// A file's time is that of its last use, give or take this.
const TOUCH_AFTER: Duration = Duration::from_secs(1);
const COUNT: &str = "count";
const DRAFT: &str = "draft";

#[derive(Clone)]
pub struct Cache {
    store: Arc<Path>,
    pub limit: u64,
}

impl Cache {
    pub const DIRECTORIES: [&str; 2] = ["cache", "traces"];

    pub fn new(store: &Path, limit: u64) -> Self {
        Self {
            store: store.into(),
            limit,
        }
    }

    pub fn contains(&self, layer: &LayerId, chunk: usize) -> bool {
        self.path(layer, chunk).exists()
    }

    pub fn read(
        &self,
        layer: &LayerId,
        chunk: usize,
        buf: &mut [u8],
        offset: u64,
    ) -> io::Result<()> {
        let file = File::open(self.path(layer, chunk))?;
        file.read_exact_at(buf, offset)?;
        if !file
            .metadata()?
            .modified()?
            .elapsed()
            .is_ok_and(|age| age < TOUCH_AFTER)
        {
            let _ = file.set_modified(SystemTime::now());
        }
        Ok(())
    }

    /// Nothing is kept for a layer that is not in the store.
    pub fn write(&self, layer: &LayerId, chunk: usize, bytes: &[u8]) -> io::Result<()> {
        let _lock = self.lock()?;
        if !self.store.join(layer.as_str()).exists() {
            return Ok(());
        }
        // The extra block is for what its directory may grow by.
        let needed = (bytes.len() as u64).next_multiple_of(BLOCK) + BLOCK;
        let used = match self
            .count()
            .filter(|used| used.saturating_add(needed) <= self.limit)
        {
            Some(used) => used,
            None => {
                self.evict(|used| used.min((self.limit - self.limit / 10).saturating_sub(needed)))?
            }
        };
        self.set_count(used + needed)?;
        let draft = self.root().join(DRAFT);
        fs::create_dir_all(self.root().join(layer.as_str()))?;
        let written =
            fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, self.path(layer, chunk)));
        written.inspect_err(|_| _ = fs::remove_file(draft))
    }

    /// Frees up to `bytes`, but leaves `floor`.
    pub fn shrink(&self, bytes: u64, floor: u64) -> io::Result<()> {
        let _lock = self.lock()?;
        let used = self.evict(|used| used.saturating_sub(bytes).max(floor))?;
        if used == 0 {
            absent_is_fine(fs::remove_file(self.root().join(COUNT)))
        } else {
            self.set_count(used)
        }
    }

    pub fn forget(&self, layer: &LayerId) -> io::Result<()> {
        let _lock = self.lock()?;
        self.remove_chunks(layer)
    }

    fn remove_chunks(&self, layer: &LayerId) -> io::Result<()> {
        absent_is_fine(fs::remove_dir_all(self.root().join(layer.as_str())))?;
        if fs::read_dir(self.root())?
            .flatten()
            .all(|entry| entry.file_name() == COUNT)
        {
            absent_is_fine(fs::remove_file(self.root().join(COUNT)))?;
        }
        Ok(())
    }

    /// Removes a layer's file, with all that is kept about it.
    pub fn remove_layer(&self, layer: &LayerId) -> io::Result<()> {
        let lock = self.lock()?;
        self.remove_chunks(layer)?;
        absent_is_fine(fs::remove_file(self.trace_path(layer)))?;
        // A large file's blocks are freed as it is closed, which nobody need wait for.
        let path = self.store.join(layer.as_str());
        let _last_use = File::open(&path);
        absent_is_fine(fs::remove_file(path)).inspect(|()| drop(lock))
    }

    pub fn trace(&self, layer: &LayerId) -> Option<Vec<u8>> {
        fs::read(self.trace_path(layer)).ok()
    }

    pub fn set_trace(&self, layer: &LayerId, trace: &[u8]) -> io::Result<()> {
        let _lock = self.lock()?;
        if self.store.join(layer.as_str()).exists() {
            fs::write(self.trace_path(layer), trace)
        } else {
            Ok(())
        }
    }

    /// Measures the cache, and removes the oldest chunks until it takes what `goal` says. Gives what it takes then.
    fn evict(&self, goal: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let mut chunks = Vec::new();
        let mut layers = Vec::new();
        let mut used = 0;
        for layer in fs::read_dir(self.root())? {
            let layer = layer?;
            if !layer.file_type()?.is_dir() {
                continue;
            }
            for chunk in fs::read_dir(layer.path())? {
                let chunk = chunk?;
                let status = chunk.metadata()?;
                used += status.blocks() * 512;
                chunks.push((
                    status.modified()?,
                    status.blocks() * 512,
                    layers.len(),
                    chunk.file_name(),
                ));
            }
            let bytes = layer.metadata()?.blocks() * 512;
            used += bytes;
            layers.push((layer.path(), bytes));
        }
        let goal = goal(used);
        chunks.sort_unstable();
        for (_, bytes, layer, name) in chunks {
            if used <= goal {
                break;
            }
            let (directory, directory_bytes) = &layers[layer];
            fs::remove_file(directory.join(name))?;
            used -= bytes + fs::remove_dir(directory).map_or(0, |()| *directory_bytes);
        }
        Ok(used)
    }

    fn count(&self) -> Option<u64> {
        Some(u64::from_le_bytes(
            fs::read(self.root().join(COUNT)).ok()?.try_into().ok()?,
        ))
    }

    fn set_count(&self, bytes: u64) -> io::Result<()> {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.root().join(COUNT))?;
        file.write_all_at(&bytes.to_le_bytes(), 0)
    }

    fn lock(&self) -> io::Result<File> {
        File::open(self.root()).and_then(|directory| directory.lock().map(|()| directory))
    }

    fn root(&self) -> PathBuf {
        self.store.join(Self::DIRECTORIES[0])
    }

    fn path(&self, layer: &LayerId, chunk: usize) -> PathBuf {
        self.root().join(format!("{layer}/{chunk}"))
    }

    fn trace_path(&self, layer: &LayerId) -> PathBuf {
        self.store.join(Self::DIRECTORIES[1]).join(layer.as_str())
    }
}

fn absent_is_fine(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
