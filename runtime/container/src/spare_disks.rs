//! Disks that are made ahead of the starts that will need them.
//!
//! Each filesystem has as many as its largest recent burst of starts took. They are made only between bursts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_backend::Filesystem;
use aenv_backend::disk::{Disk, Disks};
use aenv_image::LayerId;
use anyhow::Result;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

/// Starts that are closer together than this are one burst.
const QUIET_TIME: Duration = Duration::from_millis(250);
/// Spares that nobody has asked for in this time are given up.
const KEPT_FOR: Duration = Duration::from_secs(120);
const DESTROYED_AT_ONCE: usize = 8;

pub struct Spares {
    disks: Arc<Disks>,
    most: usize,
    /// Absent once closed.
    sets: Mutex<Option<HashMap<Filesystem, SpareSet>>>,
    changed: Notify,
}

struct SpareSet {
    ready: Vec<Disk>,
    wanted: usize,
    burst: usize,
    /// Most snapshots are a fork's or a pause's, and are asked for only once.
    is_asked_again: bool,
    last_asked: Instant,
}

enum NextStep {
    Wait(Duration),
    Add(Filesystem),
}

impl Spares {
    /// Keeps at most `most` in all, until it is closed.
    pub fn keep(disks: Arc<Disks>, most: usize) -> Arc<Self> {
        let spares = Arc::new(Self {
            disks,
            most,
            sets: Some(HashMap::new()).into(),
            changed: Notify::new(),
        });
        tokio::spawn(spares.clone().refill());
        spares
    }

    /// Makes one if none is ready.
    pub async fn take(&self, content: &Filesystem) -> Result<Disk> {
        let spare = self.sets.lock().as_mut().and_then(|sets| {
            let now = Instant::now();
            let is_asked_again = content.layers.is_empty();
            let empty = SpareSet {
                ready: Vec::new(),
                wanted: 0,
                burst: 0,
                is_asked_again,
                last_asked: now,
            };
            let set = sets.entry(content.clone()).or_insert(empty);
            if now - set.last_asked > QUIET_TIME {
                set.burst = 0;
                set.is_asked_again = true;
            }
            set.burst += 1;
            set.wanted = set.wanted.max(set.burst);
            set.last_asked = now;
            set.ready.pop()
        });
        self.changed.notify_one();
        match spare {
            Some(spare) => Ok(spare),
            None => self.disks.create(content).await,
        }
    }

    pub async fn forget(&self, layers: &[LayerId]) {
        self.give_up(|content, _| content.layers.iter().any(|layer| layers.contains(layer)))
            .await;
    }

    pub async fn close(&self) {
        let sets = self.sets.lock().take();
        self.changed.notify_one();
        self.destroy(
            sets.into_iter()
                .flatten()
                .flat_map(|(_, set)| set.ready)
                .collect(),
        )
        .await;
    }

    async fn give_up(&self, is_chosen: impl Fn(&Filesystem, &SpareSet) -> bool) {
        let mut disks = Vec::new();
        if let Some(sets) = self.sets.lock().as_mut() {
            disks.extend(
                sets.extract_if(|content, set| is_chosen(content, set))
                    .flat_map(|(_, it)| it.ready),
            );
        }
        self.destroy(disks).await;
    }

    async fn destroy(&self, disks: Vec<Disk>) {
        let destroy = async |disk| drop(self.disks.destroy(Arc::new(disk), async { Ok(()) }).await);
        stream::iter(disks)
            .for_each_concurrent(DESTROYED_AT_ONCE, destroy)
            .await;
    }

    async fn refill(self: Arc<Self>) {
        while let Some(chore) = self.next_step() {
            match chore {
                NextStep::Add(content) => self.add(&content).await,
                NextStep::Wait(time) => {
                    drop(tokio::time::timeout(time, self.changed.notified()).await)
                }
            }
            self.give_up(|_, set| set.last_asked.elapsed() > KEPT_FOR)
                .await;
        }
    }

    fn next_step(&self) -> Option<NextStep> {
        let sets = self.sets.lock();
        let sets = sets.as_ref()?;
        if let Some(quiet) = sets
            .values()
            .map(|set| set.last_asked.elapsed())
            .min()
            .filter(|it| *it < QUIET_TIME)
        {
            return Some(NextStep::Wait(QUIET_TIME - quiet));
        }
        let has_room = sets.values().map(|set| set.ready.len()).sum::<usize>() < self.most;
        let lacking = sets
            .iter()
            .filter(|(_, it)| has_room && it.is_asked_again && it.ready.len() < it.wanted);
        let latest = lacking.max_by_key(|(_, set)| set.last_asked);
        Some(latest.map_or(NextStep::Wait(KEPT_FOR), |(content, _)| {
            NextStep::Add(content.clone())
        }))
    }

    async fn add(&self, content: &Filesystem) {
        let mut made = None;
        if let Ok(disk) = self.disks.create(content).await {
            made = spawn_blocking(move || (disk.warm_up(), disk).1).await.ok();
        }
        if let Some(set) = self
            .sets
            .lock()
            .as_mut()
            .and_then(|sets| sets.get_mut(content))
        {
            match made.take() {
                Some(disk) => set.ready.push(disk),
                // The start that needs it will meet the same error, and report it.
                None => set.wanted = set.ready.len(),
            }
        }
        self.destroy(made.into_iter().collect()).await;
    }
}
