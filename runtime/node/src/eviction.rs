//! Pausing guests for lack of memory, and waking them when they are used or there is room.
//!
//! Unlike a pause that was asked for, an eviction leaves the link as a capture does: requests wait, and streams go on
//! afterwards. So a build, a job or a command only takes longer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use aenv_model::{BackendKind, Project};
use aenv_node_api::{Resume, SandboxId, State};
use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;

use crate::guests::Guests;
use crate::member::Member;
use crate::pressure::FrozenGuests;
use crate::sandbox::{LockedSandbox, Phase, Sandbox};

/// A guest counts as used for this long after its last request.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// Pausing a guest that is in use costs somebody time, so an idle one goes first even if it is this much smaller.
const IDLE_WEIGHT: u64 = 4;
/// After this, one that is waited for takes the place even of one that is in use.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long one that nobody waits for stays paused at least.
const REST: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The requests to one sandbox.
pub struct Requests {
    open: AtomicUsize,
    last: Mutex<Instant>,
}

impl Default for Requests {
    fn default() -> Self {
        Self {
            open: AtomicUsize::new(0),
            last: Mutex::new(Instant::now()),
        }
    }
}

impl Requests {
    fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire) > 0
    }

    fn is_idle(&self) -> bool {
        !self.is_open() && self.last.lock().elapsed() > IDLE_AFTER
    }

    fn touch(&self) {
        *self.last.lock() = Instant::now();
    }
}

/// A request that has not ended.
pub struct Use(pub Arc<Sandbox>);

impl Drop for Use {
    fn drop(&mut self) {
        self.0.requests.touch();
        self.0.requests.open.fetch_sub(1, Ordering::Release);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Candidates {
    Idle,
    All,
}

#[derive(Default)]
pub struct Evictions {
    /// Whoever has spares to give up.
    listener: Mutex<Option<mpsc::UnboundedSender<oneshot::Sender<bool>>>>,
    changed: Notify,
    /// Room is made for one at a time.
    waking: tokio::sync::Mutex<()>,
}

impl Evictions {
    pub fn listen(&self) -> mpsc::UnboundedReceiver<oneshot::Sender<bool>> {
        let (sender, shortages) = mpsc::unbounded_channel();
        *self.listener.lock() = Some(sender);
        shortages
    }

    /// Whether one was killed.
    pub async fn give_up_spare(&self) -> bool {
        let Some(listener) = self.listener.lock().clone() else {
            return false;
        };
        let (reply, answer) = oneshot::channel();
        let _ = listener.send(reply);
        matches!(timeout(ANSWER_TIMEOUT, answer).await, Ok(Ok(true)))
    }

    fn has_listener_stopped(&self) -> bool {
        self.listener
            .lock()
            .as_ref()
            .is_some_and(|listener| listener.is_closed())
    }
}

impl Guests {
    pub fn begin_use(&self, id: &SandboxId) -> Result<Use> {
        let sandbox = self.table.find(id)?;
        sandbox.requests.open.fetch_add(1, Ordering::AcqRel);
        if sandbox.is_evicted() {
            self.evictions.changed.notify_one();
        }
        Ok(Use(sandbox))
    }

    /// The sandboxes that may be evicted, the first to go last.
    ///
    /// The owner that holds the most gives way first. To make room for one owner's sandbox, no owner gives way that
    /// holds less than it would.
    fn eviction_order(
        &self,
        candidates: Candidates,
        for_owner: Option<(&Project, u64)>,
    ) -> Vec<Arc<Sandbox>> {
        let mut running = self.table.active();
        running.retain(|sandbox| sandbox.state() == State::Running);
        let measure = |sandbox: Arc<Sandbox>| {
            let size_mib = self.size_mib(&sandbox);
            (sandbox, size_mib)
        };
        let mut sized: Vec<_> = running.into_iter().map(measure).collect();
        let mut held_mib = HashMap::<Project, u64>::new();
        for (sandbox, size_mib) in &sized {
            *held_mib.entry(sandbox.owner.clone()).or_default() += size_mib;
        }
        if let Some((owner, wanted_mib)) = for_owner {
            let least_mib = held_mib.get(owner).unwrap_or(&0) + wanted_mib;
            sized.retain(|(sandbox, _)| {
                sandbox.owner == *owner || held_mib[&sandbox.owner] >= least_mib
            });
        }
        sized.retain(|(sandbox, _)| candidates == Candidates::All || sandbox.requests.is_idle());
        sized.sort_by_cached_key(|(sandbox, size_mib)| {
            let weight = if sandbox.requests.is_idle() {
                IDLE_WEIGHT
            } else {
                1
            };
            (held_mib[&sandbox.owner], size_mib * weight)
        });
        sized.into_iter().map(|(sandbox, _)| sandbox).collect()
    }

    /// Tries none twice. Says whether one was paused.
    pub async fn evict_one(
        self: &Arc<Self>,
        candidates: Candidates,
        for_owner: Option<(&Project, u64)>,
        frozen: &FrozenGuests,
        tried: &mut HashSet<SandboxId>,
    ) -> bool {
        let mut running = self.eviction_order(candidates, for_owner);
        running.retain(|sandbox| !tried.contains(&sandbox.id));
        while let Some(sandbox) = running.pop() {
            let locked = frozen.take(&sandbox.id).or_else(|| sandbox.try_lock());
            let Some(locked) = locked else { continue };
            tried.insert(sandbox.id.clone());
            // In a task of its own, so that a stop of the server does not cut it short.
            match self.operations.spawn(self.clone().evict(locked)).await {
                Ok(Ok(())) => return true,
                Ok(Err(error)) => {
                    tracing::warn!(sandbox = %sandbox.id, "cannot pause it to free memory: {error:#}")
                }
                Err(_) => {}
            }
        }
        false
    }

    async fn evict(self: Arc<Self>, mut locked: LockedSandbox) -> Result<()> {
        let sandbox = locked.sandbox.clone();
        // Its agent has to run for the pause to begin, and so does whatever is growing. A microVM writes its own
        // snapshot, so it cannot be slowed.
        let mut slowed = Vec::new();
        if self.backend.kind() == BackendKind::Container {
            for Member { launch, .. } in &locked.guest()?.members {
                let cgroup = self.host.cgroups.get(launch.sandbox.as_str());
                let slowing = cgroup.slow_down();
                slowed.extend(slowing.map(|()| (cgroup, launch.machine.cpus)));
            }
        }
        let paused = self.save_and_stop(&mut locked, true, false, true).await;
        for (cgroup, cpus) in slowed {
            let _ = cgroup.speed_up(cpus);
        }
        let paused = paused?;
        *sandbox.evicted_at.lock() = Some(Instant::now());
        if let Err(error) = locked.end_guest(paused).await {
            tracing::warn!(sandbox = %sandbox.id, "cannot clear away a paused guest: {error:#}");
        }
        drop(locked);
        tracing::warn!(sandbox = %sandbox.id, "memory is short: a sandbox was paused until it is used or there is room");
        self.backend.release_caches();
        self.evictions.changed.notify_one();
        self.snapshots.storage.collect().await;
        Ok(())
    }

    /// For a caller that needs the guest. Spares and idle guests make room for it.
    pub async fn wake_if_evicted(self: &Arc<Self>, locked: &mut LockedSandbox) -> Result<()> {
        let Some(waited) = locked.sandbox.evicted_for() else {
            return Ok(());
        };
        let _waking = self.evictions.waking.lock().await;
        let is_overdue = waited > PATIENCE && locked.sandbox.requests.is_open();
        let frozen = FrozenGuests::default();
        let mut tried = HashSet::new();
        let wanted_mib = match &locked.state.phase {
            Phase::Paused { snapshot, .. } => self.snapshots.memory_parts_mib(snapshot).await?,
            _ => 0,
        };
        let owner = locked.sandbox.owner.clone();
        while !self.has_memory_to_wake(locked).await? {
            // One that has waited long takes turns with anybody, or it might never run again.
            let mut has_made_room = self.evictions.give_up_spare().await;
            if !has_made_room {
                has_made_room = self
                    .evict_one(
                        Candidates::Idle,
                        Some((&owner, wanted_mib)),
                        &frozen,
                        &mut tried,
                    )
                    .await;
            }
            if !has_made_room && is_overdue {
                has_made_room = self
                    .evict_one(Candidates::All, None, &frozen, &mut tried)
                    .await;
            }
            if !has_made_room {
                break;
            }
        }
        self.wake_evicted(locked).await
    }

    async fn has_memory_to_wake(&self, locked: &LockedSandbox) -> Result<bool> {
        let Phase::Paused { snapshot, .. } = &locked.state.phase else {
            return Ok(true);
        };
        self.has_memory_for(snapshot, locked.state.setup.machine)
            .await
    }

    async fn wake_evicted(self: &Arc<Self>, locked: &mut LockedSandbox) -> Result<()> {
        let sandbox = locked.sandbox.clone();
        self.resume_paused(
            locked,
            Resume {
                sandbox: sandbox.id.clone(),
                boot: false,
                machine: None,
            },
        )
        .await?;
        sandbox.requests.touch();
        locked.publish_status();
        Ok(())
    }

    /// Wakes those that requests wait for, and the others as room comes.
    pub async fn watch_evicted(self: Arc<Self>) {
        while !self.evictions.has_listener_stopped() {
            let mut evicted = self.table.evicted();
            if evicted.is_empty() {
                self.evictions.changed.notified().await;
                continue;
            }
            evicted.sort_by_cached_key(|it| {
                std::cmp::Reverse((it.requests.is_open(), it.evicted_for()))
            });
            for sandbox in evicted {
                let _ = self
                    .operations
                    .spawn(self.clone().try_to_wake(sandbox))
                    .await;
            }
            let _ = timeout(LOOK_AGAIN, self.evictions.changed.notified()).await;
        }
    }

    async fn try_to_wake(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let Some(mut locked) = sandbox.try_lock() else {
            return;
        };
        let has_rested = sandbox
            .evicted_for()
            .is_some_and(|paused_for| paused_for > REST);
        let woken = if sandbox.requests.is_open() {
            self.wake_if_evicted(&mut locked).await
        } else if has_rested && self.has_memory_to_wake(&locked).await.unwrap_or(false) {
            self.wake_evicted(&mut locked).await
        } else {
            return;
        };
        // After a lack of room it is tried again. After anything else it is paused like any other.
        if let Err(error) = woken
            && !sandbox.is_evicted()
        {
            tracing::warn!(sandbox = %sandbox.id, "cannot wake it: {error:#}");
        }
        drop(locked);
        self.snapshots.storage.collect().await;
    }
}
