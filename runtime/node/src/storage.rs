//! Counts who holds each layer and part, and removes those that nobody does.
//!
//! The counts live in memory: at start-up they are rebuilt from the journal, and whatever is then unheld is swept.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_backend::{Backend, Holds, PartId, Parts};
use aenv_image::{LayerId, LayerStore};
use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;

use crate::integrity::Integrity;
use crate::journal::Journal;
use crate::sync::sync_trees;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Item {
    Layer(LayerId),
    Part(PartId),
}

impl Item {
    /// No layer's id looks like a part's.
    pub fn key(&self) -> String {
        match self {
            Self::Layer(layer) => layer.as_str().to_owned(),
            Self::Part(part) => part.as_str().to_owned(),
        }
    }
}

pub fn items(holds: &Holds) -> impl Iterator<Item = Item> {
    holds
        .layers
        .iter()
        .cloned()
        .map(Item::Layer)
        .chain(holds.parts.iter().cloned().map(Item::Part))
}

#[derive(Default)]
struct Counts {
    held: HashMap<Item, usize>,
    unheld: HashSet<Item>,
    synced: HashSet<Item>,
}

/// Keeps stored things. Dropping it removes nothing until the next [`Storage::collect`].
pub struct StorageRef {
    holds: Holds,
    counts: Arc<Mutex<Counts>>,
}

impl Drop for StorageRef {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        for item in items(&self.holds) {
            match counts.held.get_mut(&item) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    counts.held.remove(&item);
                    counts.synced.remove(&item);
                    counts.unheld.insert(item);
                }
            }
        }
    }
}

pub struct Storage {
    pub integrity: Integrity,
    store: LayerStore,
    parts: Parts,
    backend: Arc<dyn Backend>,
    counts: Arc<Mutex<Counts>>,
    /// Read while things are being removed.
    removals: RwLock<()>,
}

impl Storage {
    pub fn new(
        store: LayerStore,
        parts: Parts,
        backend: Arc<dyn Backend>,
        journal: Journal,
    ) -> Self {
        let integrity = Integrity::new(store.clone(), parts.clone(), journal);
        Self {
            integrity,
            store,
            parts,
            backend,
            counts: Arc::default(),
            removals: RwLock::default(),
        }
    }

    pub fn hold(&self, holds: Holds) -> StorageRef {
        let mut counts = self.counts.lock();
        for item in items(&holds) {
            counts.unheld.remove(&item);
            *counts.held.entry(item).or_default() += 1;
        }
        StorageRef {
            holds,
            counts: self.counts.clone(),
        }
    }

    /// Holds what may be missing or on its way out. From then on, whatever of it is there stays.
    pub async fn claim(&self, holds: Holds) -> StorageRef {
        let held = self.hold(holds);
        drop(self.removals.write().await);
        held
    }

    pub fn held(&self) -> Vec<Item> {
        self.counts.lock().held.keys().cloned().collect()
    }

    /// Makes what is held safe against a power cut, and gives what is new of it a checksum meanwhile.
    pub async fn sync(&self, held: &StorageRef) -> Result<()> {
        let mut layers = Vec::new();
        let mut trees = Vec::new();
        let unsynced: Vec<_> = items(&held.holds)
            .filter(|item| !self.counts.lock().synced.contains(item))
            .collect();
        for item in &unsynced {
            match item {
                // An import syncs its own.
                Item::Layer(layer) if layer.is_shared() => {}
                Item::Layer(layer) => layers.push(layer.clone()),
                Item::Part(part) => trees.push(self.parts.path(part)),
            }
        }
        let store = self.store.clone();
        let syncing = spawn_blocking(move || sync_trees(&trees).and_then(|()| store.sync(&layers)));
        let added = self.integrity.add(&unsynced).await;
        syncing.await??;
        added?;
        self.counts.lock().synced.extend(unsynced);
        Ok(())
    }

    /// Removes what has lost its last holder.
    pub async fn collect(&self) {
        if self.counts.lock().unheld.is_empty() {
            return;
        }
        let _removing = self.removals.read().await;
        let mut layers = Vec::new();
        let mut parts = Vec::new();
        for item in self.counts.lock().unheld.drain() {
            match item {
                Item::Layer(layer) => layers.push(layer),
                Item::Part(part) => parts.push(part),
            }
        }
        let unheld = Holds { layers, parts };
        tokio::join!(self.backend.forget(&unheld), self.integrity.forget(&unheld));
        let Holds { layers, parts } = unheld;
        let store = self.store.clone();
        let folder = self.parts.clone();
        let remove = move || {
            let outcomes = layers.iter().map(|layer| store.remove(layer));
            for error in outcomes
                .chain(parts.iter().map(|part| folder.remove(part)))
                .filter_map(Result::err)
            {
                tracing::warn!(%error, "cannot remove unused files; the next start tries again");
            }
        };
        let _ = spawn_blocking(remove).await;
    }

    /// Removes everything that is not held. Only at start-up, when nothing is being made.
    pub async fn sweep(&self) -> Result<()> {
        self.store.clear_staging()?;
        drop(self.hold(Holds {
            layers: self.store.list()?,
            parts: self.parts.list()?,
        }));
        self.collect().await;
        Ok(())
    }
}
