//! Where CRIU's workers come from: a cache of holders, one for each snapshot that was restored lately.
//!
//! Nothing depends on a holder. Guests keep their pages when it ends, and the next restore loads it again.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_backend::{Cgroup, Memory, PartId, Parts, on_own_thread};
use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::holder::Holder;
use super::{Criu, Worker};
use crate::room::meminfo_bytes;
use crate::stage::{Confinement, Staged};

const MOST_HOLDERS: usize = 64;
/// After the last guest that came from it has ended.
const KEPT_FOR: Duration = Duration::from_secs(120);
/// The host is short of memory when less than one part in this many is available.
const SHORT_OF_MEMORY: u64 = 4;
const LOOK_AGAIN: Duration = Duration::from_millis(500);

pub struct Holders {
    criu: Criu,
    parts: Parts,
    merge_pages: bool,
    empty: Mutex<Option<Arc<Holder>>>,
    /// By the part that has the snapshot's images.
    entries: Mutex<HashMap<PartId, Entry>>,
}

struct Entry {
    /// Whoever comes first loads it, and the others wait. It is `None` if that failed.
    holder: Arc<OnceCell<Option<Arc<Holder>>>>,
    sharers: Sharer,
    last_used: Instant,
}

/// Kept by each guest that came from a holder, which is worth more the more of them there are.
#[derive(Clone, Default)]
pub struct Sharer(Arc<()>);

impl Entry {
    fn sharers(&self) -> usize {
        Arc::strong_count(&self.sharers.0) - 1
    }

    fn living(&self) -> Option<Arc<Holder>> {
        self.holder
            .get()?
            .clone()
            .filter(|holder| !holder.has_ended())
    }

    fn is_lost(&self) -> bool {
        self.holder.initialized() && self.living().is_none()
    }
}

impl Holders {
    pub fn new(criu: Criu, parts: Parts, merge_pages: bool) -> Arc<Self> {
        let holders = Arc::new(Self {
            criu,
            parts,
            merge_pages,
            empty: Mutex::default(),
            entries: Mutex::default(),
        });
        tokio::spawn(Self::watch(Arc::downgrade(&holders)));
        holders
    }

    /// A worker that will share this memory with every other guest that is restored from it.
    pub async fn restorer(
        &self,
        memory: &Memory,
        stage: Staged,
        cgroup: &Cgroup,
    ) -> Result<(Worker, Sharer)> {
        let (holder, sharer) = if self.criu.shares_memory() {
            self.hold(memory).await
        } else {
            Default::default()
        };
        Ok((self.worker(holder, stage, Some(cgroup)).await?, sharer))
    }

    /// A worker that can tell at a glance which pages a guest still shares with the first of these that is held.
    pub async fn dumper<'a>(
        &self,
        images: impl Iterator<Item = &'a PartId>,
        stage: Staged,
    ) -> Result<Worker> {
        self.worker(self.first_held(images), stage, None).await
    }

    /// By the holder of this memory, or by the one that it would be made from.
    pub fn held_bytes(&self, memory: &Memory) -> u64 {
        self.first_held(
            [&memory.state]
                .into_iter()
                .chain(memory.earlier.iter().rev()),
        )
        .map_or(0, |it| it.bytes)
    }

    pub fn forget(&self, parts: &[PartId]) {
        self.entries.lock().retain(|part, _| !parts.contains(part));
    }

    pub fn close(&self) {
        self.entries.lock().clear();
        self.empty.lock().take();
    }

    async fn worker(
        &self,
        holder: Option<Arc<Holder>>,
        stage: Staged,
        cgroup: Option<&Cgroup>,
    ) -> Result<Worker> {
        if !self.criu.shares_memory() {
            let confinement = Confinement {
                nesting: false,
                cgroup: cgroup.cloned(),
                merge_pages: self.merge_pages,
            };
            let criu = self.criu.clone();
            return on_own_thread(move || Worker::spawn(&criu, stage, &confinement)).await;
        }
        let namespace = stage.namespace.as_fd();
        let forked = match holder {
            Some(holder) => holder.work(namespace, cgroup).await,
            None => self.empty()?.work(namespace, cgroup).await,
        };
        let (process, socket) = match forked {
            Ok(forked) => forked,
            // The holder was killed this moment. A worker of an empty one is only slower.
            Err(_) => {
                Holder::empty(&self.criu, self.merge_pages)?
                    .work(namespace, cgroup)
                    .await?
            }
        };
        Ok(Worker::new(process, socket, stage.run))
    }

    async fn hold(&self, memory: &Memory) -> (Option<Arc<Holder>>, Sharer) {
        let (holder, sharer) = {
            let fresh = || Entry {
                holder: Arc::default(),
                sharers: Sharer::default(),
                last_used: Instant::now(),
            };
            let mut entries = self.entries.lock();
            let entry = entries.entry(memory.state.clone()).or_insert_with(fresh);
            if entry.is_lost() {
                entry.holder = Arc::default();
            }
            entry.last_used = Instant::now();
            (entry.holder.clone(), entry.sharers.clone())
        };
        let load = async || {
            let loaded = self.load(memory).await;
            loaded
                .inspect_err(|error| {
                    tracing::warn!("a sandbox gets its own copy of its memory: {error:#}")
                })
                .ok()
        };
        (holder.get_or_init(load).await.clone(), sharer)
    }

    /// What a holder keeps is charged to no guest, so it keeps no more than one may use.
    async fn load(&self, memory: &Memory) -> Result<Arc<Holder>> {
        let images = self.parts.path(&memory.state);
        let most_mib = memory.machine.memory_mib;
        if let Some(nearest) = self.first_held(memory.earlier.iter().rev())
            && let Ok(holder) = nearest.derive(&images, most_mib).await
        {
            return Ok(Arc::new(holder));
        }
        self.empty()?.derive(&images, most_mib).await.map(Arc::new)
    }

    fn first_held<'a>(&self, mut images: impl Iterator<Item = &'a PartId>) -> Option<Arc<Holder>> {
        let entries = self.entries.lock();
        images.find_map(|part| entries.get(part)?.living())
    }

    fn empty(&self) -> Result<Arc<Holder>> {
        let mut empty = self.empty.lock();
        match empty.as_ref().filter(|holder| !holder.has_ended()) {
            Some(holder) => Ok(holder.clone()),
            None => Ok(empty
                .insert(Arc::new(Holder::empty(&self.criu, self.merge_pages)?))
                .clone()),
        }
    }

    async fn watch(holders: Weak<Self>) {
        while holders
            .upgrade()
            .map(|holders| holders.trim(false))
            .is_some()
        {
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    /// Ending a holder that several guests share would free little, and the next restore would load it beside them.
    pub fn trim(&self, is_short: bool) {
        let mut entries = self.entries.lock();
        if entries.is_empty() {
            return;
        }
        let is_short = is_short
            || matches!(
                meminfo_bytes(["MemAvailable", "MemTotal"]),
                Ok([available, total]) if available < total / SHORT_OF_MEMORY
            );
        entries.retain(|_, entry| {
            if entry.sharers() > 0 {
                entry.last_used = Instant::now();
            }
            let is_spared = !is_short || entry.sharers() > 1 || !entry.holder.initialized();
            is_spared && !entry.is_lost() && entry.last_used.elapsed() < KEPT_FOR
        });
        let mut by_worth: Vec<_> = entries
            .iter()
            .map(|(part, it)| (it.sharers(), it.last_used, part.clone()))
            .collect();
        by_worth.sort();
        for (.., part) in by_worth.iter().rev().skip(MOST_HOLDERS) {
            entries.remove(part);
        }
    }
}
