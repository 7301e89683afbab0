//! Disks that are made ahead of the starts that will need them.
//!
//! Each filesystem has as many as its largest recent burst of starts took. They are made only between bursts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_backend::Filesystem;
use aenv_image::LayerId;
use anyhow::Result;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::{Disk, Disks};

/// Starts that are closer together than this are one burst.
const LULL: Duration = Duration::from_millis(250);
/// Spares that nobody has asked for in this time are given up.
const KEPT_FOR: Duration = Duration::from_secs(120);
const DESTROYED_AT_ONCE: usize = 8;

pub struct Spares {
    disks: Arc<Disks>,
    most: usize,
    /// Absent once closed.
    shelves: Mutex<Option<HashMap<Filesystem, Shelf>>>,
    changed: Notify,
}

struct Shelf {
    ready: Vec<Disk>,
    wanted: usize,
    burst: usize,
    /// Most snapshots are a fork's or a pause's, and are asked for only once.
    is_asked_again: bool,
    last_asked: Instant,
}

enum Chore {
    Wait(Duration),
    Add(Filesystem),
}

impl Spares {
    /// Keeps at most `most` in all, until it is closed.
    pub fn keep(disks: Arc<Disks>, most: usize) -> Arc<Self> {
        let spares = Arc::new(Self { disks, most, shelves: Some(HashMap::new()).into(), changed: Notify::new() });
        tokio::spawn(spares.clone().restock());
        spares
    }

    /// Makes one if none is ready.
    pub async fn take(&self, content: &Filesystem) -> Result<Disk> {
        let spare = self.shelves.lock().as_mut().and_then(|shelves| {
            let (now, is_asked_again) = (Instant::now(), content.layers.is_empty());
            let empty = Shelf { ready: Vec::new(), wanted: 0, burst: 0, is_asked_again, last_asked: now };
            let shelf = shelves.entry(content.clone()).or_insert(empty);
            if now - shelf.last_asked > LULL {
                (shelf.burst, shelf.is_asked_again) = (0, true);
            }
            shelf.burst += 1;
            (shelf.wanted, shelf.last_asked) = (shelf.wanted.max(shelf.burst), now);
            shelf.ready.pop()
        });
        self.changed.notify_one();
        match spare {
            Some(spare) => Ok(spare),
            None => self.disks.create(content).await,
        }
    }

    pub async fn forget(&self, layers: &[LayerId]) {
        self.give_up(|content, _| content.layers.iter().any(|layer| layers.contains(layer))).await;
    }

    pub async fn close(&self) {
        let shelves = self.shelves.lock().take();
        self.changed.notify_one();
        self.destroy(shelves.into_iter().flatten().flat_map(|(_, shelf)| shelf.ready).collect()).await;
    }

    async fn give_up(&self, is_chosen: impl Fn(&Filesystem, &Shelf) -> bool) {
        let mut disks = Vec::new();
        if let Some(shelves) = self.shelves.lock().as_mut() {
            disks.extend(shelves.extract_if(|content, shelf| is_chosen(content, shelf)).flat_map(|(_, it)| it.ready));
        }
        self.destroy(disks).await;
    }

    async fn destroy(&self, disks: Vec<Disk>) {
        let destroy = async |disk| drop(self.disks.destroy(Arc::new(disk), async { Ok(()) }).await);
        stream::iter(disks).for_each_concurrent(DESTROYED_AT_ONCE, destroy).await;
    }

    async fn restock(self: Arc<Self>) {
        while let Some(chore) = self.next_chore() {
            match chore {
                Chore::Add(content) => self.add(&content).await,
                Chore::Wait(time) => drop(tokio::time::timeout(time, self.changed.notified()).await),
            }
            self.give_up(|_, shelf| shelf.last_asked.elapsed() > KEPT_FOR).await;
        }
    }

    fn next_chore(&self) -> Option<Chore> {
        let shelves = self.shelves.lock();
        let shelves = shelves.as_ref()?;
        if let Some(quiet) = shelves.values().map(|shelf| shelf.last_asked.elapsed()).min().filter(|it| *it < LULL) {
            return Some(Chore::Wait(LULL - quiet));
        }
        let has_room = shelves.values().map(|shelf| shelf.ready.len()).sum::<usize>() < self.most;
        let lacking = shelves.iter().filter(|(_, it)| has_room && it.is_asked_again && it.ready.len() < it.wanted);
        let latest = lacking.max_by_key(|(_, shelf)| shelf.last_asked);
        Some(latest.map_or(Chore::Wait(KEPT_FOR), |(content, _)| Chore::Add(content.clone())))
    }

    async fn add(&self, content: &Filesystem) {
        let mut made = None;
        if let Ok(disk) = self.disks.create(content).await {
            made = spawn_blocking(move || (disk.warm_up(), disk).1).await.ok();
        }
        if let Some(shelf) = self.shelves.lock().as_mut().and_then(|shelves| shelves.get_mut(content)) {
            match made.take() {
                Some(disk) => shelf.ready.push(disk),
                // The start that needs it will meet the same error, and report it.
                None => shelf.wanted = shelf.ready.len(),
            }
        }
        self.destroy(made.into_iter().collect()).await;
    }
}
