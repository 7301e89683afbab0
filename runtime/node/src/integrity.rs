//! The checksums of layers and parts.
//!
//! Each gets one when it is first made durable, and is read against it before this process first uses it. From then on
//! a glance at its files is enough. What only forks and running guests hold has none: it is no older than they are.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_backend::{Holds, Parts};
use aenv_image::LayerStore;
use aenv_overlaybd::{Checksum, Layer};
use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::fingerprint::{Stamp, checksum_of_tree};
use crate::journal::{CHECKSUMS, Journal};
use crate::storage::{Item, items};

const READ_AT_ONCE: usize = 4;
const MISSING: &str = "is missing";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct StoredChecksum {
    /// Absent for the stub of a remote layer, whose chunks are checked as they are read, and for what aenv 0.1.0
    /// stored until its first use.
    checksum: Option<String>,
    /// What the last reading found wrong.
    problem: Option<String>,
}

struct Entry {
    item: Item,
    path: PathBuf,
    record: Mutex<StoredChecksum>,
    /// As of this process's last reading.
    stamp: Mutex<Option<Stamp>>,
    /// Starts that come together share one reading.
    reading: tokio::sync::Mutex<()>,
}

pub struct Fault {
    pub item: Item,
    pub path: PathBuf,
    pub problem: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.path.display(), self.problem)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// Of what has just been written.
    First,
    IfChanged,
    Always,
}

pub struct Integrity {
    store: LayerStore,
    parts: Parts,
    journal: Journal,
    entries: Mutex<HashMap<Item, Arc<Entry>>>,
    damaged: Mutex<HashSet<Item>>,
    mending: tokio::sync::Mutex<()>,
}

impl Integrity {
    pub fn new(store: LayerStore, parts: Parts, journal: Journal) -> Self {
        let mending = Default::default();
        Self {
            store,
            parts,
            journal,
            entries: Mutex::default(),
            damaged: Mutex::default(),
            mending,
        }
    }

    /// At start-up. `durable` is what snapshots and paused sandboxes hold, and `held` adds what running guests do.
    pub async fn load(&self, durable: HashSet<Item>, held: Vec<Item>) -> Result<()> {
        let mut records: HashMap<_, _> = self
            .journal
            .load::<StoredChecksum>(CHECKSUMS)
            .await?
            .into_iter()
            .collect();
        for item in held {
            let record = records.remove(&item.key());
            let Some(mut record) =
                record.or_else(|| durable.contains(&item).then(StoredChecksum::default))
            else {
                continue;
            };
            if !self.path(&item).exists() {
                record.problem = Some(MISSING.into());
            }
            if record.problem.is_some() {
                self.damaged.lock().insert(item.clone());
            }
            self.entries
                .lock()
                .insert(item.clone(), self.new_entry(item, record));
        }
        self.erase(records.into_keys().collect()).await;
        Ok(())
    }

    /// Gives a checksum to those that are new. The journal's next sync covers it.
    pub async fn add(&self, items: &[Item]) -> Result<()> {
        let mut added = Vec::new();
        for item in items {
            self.entries.lock().entry(item.clone()).or_insert_with(|| {
                let entry = self.new_entry(item.clone(), StoredChecksum::default());
                added.push(entry.clone());
                entry
            });
        }
        self.read_all(added, Reading::First).await
    }

    pub async fn forget(&self, unheld: &Holds) {
        let forget = |item: Item| {
            self.damaged.lock().remove(&item);
            self.entries.lock().remove(&item).map(|_| item.key())
        };
        let keys = items(unheld).filter_map(forget).collect();
        self.erase(keys).await;
    }

    pub fn has_damage(&self) -> bool {
        !self.damaged.lock().is_empty()
    }

    /// By what has been read so far.
    pub fn is_damaged(&self, holds: &Holds) -> bool {
        let damaged = self.damaged.lock();
        items(holds).any(|item| damaged.contains(&item))
    }

    /// Reads whatever is new to this process or has changed.
    pub async fn check(&self, holds: &Holds) -> Result<Vec<Fault>> {
        let entries = self.entries_of(holds);
        let mut stale = entries.clone();
        let glance = move || {
            stale.retain(|entry| Some(Stamp::of(&entry.path)) != *entry.stamp.lock());
            stale
        };
        self.read_all(spawn_blocking(glance).await?, Reading::IfChanged)
            .await?;
        Ok(faults(&entries))
    }

    /// Reads everything. Gives how many there were, and their faults.
    pub async fn check_everything(&self) -> Result<(usize, Vec<Fault>)> {
        let mut entries: Vec<_> = self.entries.lock().values().cloned().collect();
        self.read_all(entries.clone(), Reading::Always).await?;
        entries.retain(|entry| self.is_current(entry));
        Ok((entries.len(), faults(&entries)))
    }

    /// Runs `fetch`, which brings what is missing of `holds`, with whatever is damaged out of its way.
    pub async fn repair_with<T>(
        &self,
        holds: &Holds,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if self.check(holds).await?.is_empty() {
            return fetch.await;
        }
        let _mending = self.mending.lock().await;
        let set_aside = |fault: Fault| {
            let aside = self.store.staging_path();
            fs::rename(&fault.path, &aside)
                .ok()
                .map(|()| (fault, aside))
        };
        let damaged: Vec<_> = self
            .check(holds)
            .await?
            .into_iter()
            .filter_map(set_aside)
            .collect();
        let fetched = fetch.await;
        for (fault, aside) in damaged.iter().filter(|(fault, _)| !fault.path.exists()) {
            fs::rename(aside, &fault.path)?;
        }
        let fetched = fetched?;
        let left = self.check(holds).await?;
        if let Some(fault) = left.first() {
            bail!(
                "{fault}, even after it was fetched again: remove any file of that name in the `cache-dir`"
            );
        }
        let store = self.store.clone();
        spawn_blocking(move || {
            damaged
                .iter()
                .try_for_each(|(fault, aside)| remove_damaged_copy(&store, fault, aside))
        })
        .await??;
        Ok(fetched)
    }

    async fn read_all(&self, entries: Vec<Arc<Entry>>, reading: Reading) -> Result<()> {
        let readings = stream::iter(entries).map(|entry| self.read(entry, reading));
        readings
            .buffer_unordered(READ_AT_ONCE)
            .boxed()
            .try_collect()
            .await
    }

    async fn read(&self, entry: Arc<Entry>, reading: Reading) -> Result<()> {
        let _reading = entry.reading.lock().await;
        let before = entry.record.lock().clone();
        let store = self.store.clone();
        let examined = entry.clone();
        spawn_blocking(move || examined.examine(&store, reading)).await??;
        let after = entry.record.lock().clone();
        if after == before || !self.is_current(&entry) {
            return Ok(());
        }
        if let Some(problem) = &after.problem {
            tracing::warn!("{} {problem}", entry.path.display());
            self.damaged.lock().insert(entry.item.clone());
        } else {
            self.damaged.lock().remove(&entry.item);
        }
        // A full disk must not stop a start.
        if let Err(error) = self
            .journal
            .save(CHECKSUMS, &entry.item.key(), &after)
            .await
        {
            tracing::warn!("cannot store a checksum: {error:#}");
        }
        Ok(())
    }

    /// False once it has been removed.
    fn is_current(&self, entry: &Arc<Entry>) -> bool {
        self.entries
            .lock()
            .get(&entry.item)
            .is_some_and(|current| Arc::ptr_eq(current, entry))
    }

    async fn erase(&self, keys: Vec<String>) {
        if !keys.is_empty()
            && let Err(error) = self.journal.erase_all(CHECKSUMS, &keys).await
        {
            tracing::debug!("cannot erase checksums; the next start does: {error:#}");
        }
    }

    fn entries_of(&self, holds: &Holds) -> Vec<Arc<Entry>> {
        let entries = self.entries.lock();
        items(holds)
            .filter_map(|item| entries.get(&item).cloned())
            .collect()
    }

    fn new_entry(&self, item: Item, record: StoredChecksum) -> Arc<Entry> {
        let path = self.path(&item);
        Arc::new(Entry {
            item,
            path,
            record: record.into(),
            stamp: Mutex::default(),
            reading: Default::default(),
        })
    }

    fn path(&self, item: &Item) -> PathBuf {
        match item {
            Item::Layer(layer) => self.store.path(layer),
            Item::Part(part) => self.parts.path(part),
        }
    }
}

impl Entry {
    /// It fails only for a cause that says nothing about the files, such as a lack of descriptors.
    fn examine(&self, store: &LayerStore, reading: Reading) -> io::Result<()> {
        let stamp = Some(Stamp::of(&self.path));
        if reading != Reading::Always && stamp == *self.stamp.lock() {
            return Ok(());
        }
        let expected = self.record.lock().checksum.clone();
        let is_unknown = expected.is_none() && reading != Reading::First;
        let damaged = |problem: String| StoredChecksum {
            checksum: expected.clone(),
            problem: Some(problem),
        };
        *self.record.lock() = match self
            .measure(store, is_unknown)
            .map(|found| found.map(|it| it.to_string()))
        {
            Ok(Some(found)) if expected.as_ref().is_some_and(|expected| *expected != found) => {
                damaged("does not match its checksum".into())
            }
            Ok(checksum) => StoredChecksum {
                checksum,
                problem: None,
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => damaged(MISSING.into()),
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => damaged(format!("cannot be read: {error}")),
        };
        *self.stamp.lock() = stamp;
        Ok(())
    }

    /// A layer with no checksum to go by must at least have a whole index.
    fn measure(&self, store: &LayerStore, is_unknown: bool) -> io::Result<Option<Checksum>> {
        let Item::Layer(layer) = &self.item else {
            return checksum_of_tree(&self.path).map(Some);
        };
        let file = File::open(&self.path)?;
        if store.is_remote(layer)? {
            return Ok(None);
        }
        if is_unknown {
            Layer::open(store.open(layer)?)?;
        }
        Checksum::of_file(&file).map(Some)
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)
    )
}

fn faults(entries: &[Arc<Entry>]) -> Vec<Fault> {
    let fault = |entry: &Arc<Entry>| {
        let problem = entry.record.lock().problem.clone()?;
        Some(Fault {
            item: entry.item.clone(),
            path: entry.path.clone(),
            problem,
        })
    };
    entries.iter().filter_map(fault).collect()
}

/// Removes a damaged copy. The block server may have a layer's open, so that is first given the right bytes.
fn remove_damaged_copy(store: &LayerStore, fault: &Fault, aside: &Path) -> io::Result<()> {
    match &fault.item {
        _ if !aside.exists() => Ok(()),
        Item::Part(_) => fs::remove_dir_all(aside),
        Item::Layer(layer) => {
            if !store.is_remote(layer)? {
                io::copy(
                    &mut File::open(&fault.path)?,
                    &mut File::options().write(true).open(aside)?,
                )?;
            }
            fs::remove_file(aside)
        }
    }
}
