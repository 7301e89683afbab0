//! Pausing guests for lack of memory, and waking them when they are used or there is room.
//!
//! Unlike a pause that was asked for, an eviction leaves the link as a capture does: requests wait, and streams go on
//! afterwards. So a build, a job or a command only takes longer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use aenv_node_api::{BackendKind, MemoryEvent, Resume, SandboxId, State};
use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;

use crate::Shared;
use crate::pressure::Brakes;
use crate::sandbox::{Phase, Sandbox, Turn};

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

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Eviction {
    #[default]
    None,
    /// Where nobody listens for events, its status goes on saying that it runs.
    Out { since: Instant, is_shown: bool },
    /// Woken by the node, which a caller that resumes it may not have heard yet.
    Back,
}

/// The requests to one sandbox.
pub struct Traffic {
    open: AtomicUsize,
    last: Mutex<Instant>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { open: AtomicUsize::new(0), last: Mutex::new(Instant::now()) }
    }
}

impl Traffic {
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
        self.0.traffic.touch();
        self.0.traffic.open.fetch_sub(1, Ordering::Release);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Candidates {
    Idle,
    All,
}

#[derive(Default)]
pub struct Evictions {
    listener: Mutex<Option<mpsc::UnboundedSender<MemoryEvent>>>,
    changed: Notify,
    /// Room is made for one at a time.
    waking: tokio::sync::Mutex<()>,
}

impl Evictions {
    pub fn listen(&self) -> mpsc::UnboundedReceiver<MemoryEvent> {
        let (sender, events) = mpsc::unbounded_channel();
        *self.listener.lock() = Some(sender);
        events
    }

    fn send(&self, event: MemoryEvent) {
        if let Some(listener) = &*self.listener.lock() {
            let _ = listener.send(event);
        }
    }

    fn has_listener_stopped(&self) -> bool {
        self.listener.lock().as_ref().is_some_and(|listener| listener.is_closed())
    }
}

impl Sandbox {
    pub fn evicted_for(&self) -> Option<Duration> {
        match *self.eviction.lock() {
            Eviction::Out { since, .. } => Some(since.elapsed()),
            Eviction::None | Eviction::Back => None,
        }
    }

    pub fn is_evicted(&self) -> bool {
        self.evicted_for().is_some()
    }
}

impl Shared {
    pub(crate) fn begin_use(&self, id: &SandboxId) -> Result<Use> {
        let sandbox = self.find(id)?;
        sandbox.traffic.open.fetch_add(1, Ordering::AcqRel);
        if sandbox.is_evicted() {
            self.evictions.changed.notify_one();
        }
        Ok(Use(sandbox))
    }

    /// Whether one was killed.
    pub(crate) async fn give_up_spare(&self) -> bool {
        let (reply, answer) = oneshot::channel();
        self.evictions.send(MemoryEvent::Short(reply));
        matches!(timeout(ANSWER_TIMEOUT, answer).await, Ok(Ok(true)))
    }

    /// The sandboxes that may be evicted, the first to go last.
    ///
    /// The owner that holds the most gives way first. To make room for one owner's sandbox, no owner gives way that
    /// holds less than it would.
    fn eviction_order(&self, candidates: Candidates, for_owner: Option<(&str, u64)>) -> Vec<Arc<Sandbox>> {
        let mut running = self.all();
        running.retain(|sandbox| sandbox.status.lock().state == State::Running && !sandbox.is_evicted());
        let measure = |sandbox: Arc<Sandbox>| {
            let size_mib = self.admission.gauge.size_mib(&self.host.cgroups.get(sandbox.id.as_str()));
            (sandbox, size_mib)
        };
        let mut sized: Vec<_> = running.into_iter().map(measure).collect();
        let mut held_mib = HashMap::<String, u64>::new();
        for (sandbox, size_mib) in &sized {
            *held_mib.entry(sandbox.owner.clone()).or_default() += size_mib;
        }
        if let Some((owner, wanted_mib)) = for_owner {
            let least_mib = held_mib.get(owner).unwrap_or(&0) + wanted_mib;
            sized.retain(|(sandbox, _)| sandbox.owner == owner || held_mib[&sandbox.owner] >= least_mib);
        }
        sized.retain(|(sandbox, _)| candidates == Candidates::All || sandbox.traffic.is_idle());
        sized.sort_by_cached_key(|(sandbox, size_mib)| {
            let weight = if sandbox.traffic.is_idle() { IDLE_WEIGHT } else { 1 };
            (held_mib[&sandbox.owner], size_mib * weight)
        });
        sized.into_iter().map(|(sandbox, _)| sandbox).collect()
    }

    /// Tries none twice. Says whether one was paused.
    pub(crate) async fn evict_one(
        self: &Arc<Self>,
        candidates: Candidates,
        for_owner: Option<(&str, u64)>,
        brakes: &Brakes,
        tried: &mut HashSet<SandboxId>,
    ) -> bool {
        let mut running = self.eviction_order(candidates, for_owner);
        running.retain(|sandbox| !tried.contains(&sandbox.id));
        while let Some(sandbox) = running.pop() {
            let Some(turn) = brakes.take(&sandbox.id).or_else(|| sandbox.try_turn()) else { continue };
            tried.insert(sandbox.id.clone());
            // In a task of its own, so that a stop of the server does not cut it short.
            match self.operations.spawn(self.clone().evict(turn)).await {
                Ok(Ok(())) => return true,
                Ok(Err(error)) => tracing::warn!(sandbox = %sandbox.id, "cannot pause it to free memory: {error:#}"),
                Err(_) => {}
            }
        }
        false
    }

    async fn evict(self: Arc<Self>, mut turn: Turn) -> Result<()> {
        let sandbox = turn.sandbox.clone();
        // Its agent has to run for the pause to begin, and so does whatever is growing. A microVM writes its own
        // snapshot, so it cannot be slowed.
        let cgroup = self.host.cgroups.get(sandbox.id.as_str());
        let is_slowed = self.info.backend == BackendKind::Container && cgroup.slow_down().is_ok();
        let paused = self.save_and_stop(&mut turn, true, false).await;
        if is_slowed {
            let _ = cgroup.speed_up(turn.life.setup.machine.cpus);
        }
        let paused = paused?;
        let is_shown = self.evictions.listener.lock().is_some();
        *sandbox.eviction.lock() = Eviction::Out { since: Instant::now(), is_shown };
        if let Err(error) = self.end_guest(&mut turn, paused).await {
            tracing::warn!(sandbox = %sandbox.id, "cannot clear away a paused guest: {error:#}");
        }
        drop(turn);
        tracing::warn!(sandbox = %sandbox.id, "memory is short: a sandbox was paused until it is used or there is room");
        self.backend.release_caches();
        self.evictions.send(MemoryEvent::Moved(sandbox.id.clone()));
        self.evictions.changed.notify_one();
        self.storage.collect().await;
        Ok(())
    }

    /// For a caller that needs the guest. Spares and idle guests make room for it.
    pub(crate) async fn wake_if_evicted(self: &Arc<Self>, turn: &mut Turn) -> Result<()> {
        let Some(waited) = turn.sandbox.evicted_for() else { return Ok(()) };
        let _waking = self.evictions.waking.lock().await;
        let is_overdue = waited > PATIENCE && turn.sandbox.traffic.is_open();
        let (brakes, mut tried) = (Brakes::default(), HashSet::new());
        let wanted_mib = match &turn.life.phase {
            Phase::Paused { snapshot, .. } => self.memory_parts_mib(snapshot).await?,
            _ => 0,
        };
        let owner = turn.sandbox.owner.clone();
        while !self.has_memory_to_wake(turn).await? {
            // One that has waited long takes turns with anybody, or it might never run again.
            let has_made_room = self.give_up_spare().await
                || self.evict_one(Candidates::Idle, Some((&owner, wanted_mib)), &brakes, &mut tried).await
                || is_overdue && self.evict_one(Candidates::All, None, &brakes, &mut tried).await;
            if !has_made_room {
                break;
            }
        }
        self.wake_evicted(turn).await
    }

    async fn has_memory_to_wake(&self, turn: &Turn) -> Result<bool> {
        let Phase::Paused { snapshot, .. } = &turn.life.phase else { return Ok(true) };
        self.has_memory_for(snapshot, turn.life.setup.machine).await
    }

    async fn wake_evicted(self: &Arc<Self>, turn: &mut Turn) -> Result<()> {
        let sandbox = turn.sandbox.clone();
        self.resume_paused(turn, Resume { sandbox: sandbox.id.clone(), boot: false, machine: None }).await?;
        *sandbox.eviction.lock() = Eviction::Back;
        sandbox.traffic.touch();
        turn.show(State::Running);
        self.evictions.send(MemoryEvent::Moved(sandbox.id.clone()));
        Ok(())
    }

    /// Wakes those that requests wait for, and the others as room comes.
    pub(crate) async fn watch_evicted(self: Arc<Self>) {
        while !self.evictions.has_listener_stopped() {
            let mut evicted = self.all();
            evicted.retain(|sandbox| sandbox.is_evicted());
            if evicted.is_empty() {
                self.evictions.changed.notified().await;
                continue;
            }
            evicted.sort_by_cached_key(|it| std::cmp::Reverse((it.traffic.is_open(), it.evicted_for())));
            for sandbox in evicted {
                let _ = self.operations.spawn(self.clone().try_to_wake(sandbox)).await;
            }
            let _ = timeout(LOOK_AGAIN, self.evictions.changed.notified()).await;
        }
    }

    async fn try_to_wake(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let Some(mut turn) = sandbox.try_turn() else { return };
        let has_rested = sandbox.evicted_for().is_some_and(|paused_for| paused_for > REST);
        let woken = if sandbox.traffic.is_open() {
            self.wake_if_evicted(&mut turn).await
        } else if has_rested && self.has_memory_to_wake(&turn).await.unwrap_or(false) {
            self.wake_evicted(&mut turn).await
        } else {
            return;
        };
        // After a lack of room it is tried again. After anything else it is paused like any other.
        if let Err(error) = woken
            && !sandbox.is_evicted()
        {
            tracing::warn!(sandbox = %sandbox.id, "cannot wake it: {error:#}");
        }
        drop(turn);
        self.storage.collect().await;
    }
}
