//! Sandboxes started ahead of time, for pools and for `warm`.
//!
//! Each name's spares sit on a shelf. A claim resolves its name first and then takes any spare of that snapshot, so it
//! cannot get a stale one. A spare leaves its shelf once and never returns.

mod keeper;

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_node_api::SandboxId;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::sandboxes::{Launch, seconds};
use crate::{Control, DEFAULT_TAG, Definition, Error, Held, MAX_FORKS, Project, Result, Target, stopping};

/// How long a change waits for a pool's new spares before it switches without them.
const ROLL_OVER: Duration = Duration::from_secs(60);
/// How long a caller waits for a shelf that is making no progress.
const STALLED: Duration = Duration::from_secs(600);
/// The least and the most that a refill waits after a claim, so as not to compete with the claimer's first command.
const AFTER_CLAIM: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(1));
const AFTER_EVICTION: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolStatus {
    pub name: String,
    pub ready: usize,
    pub claimed: usize,
    pub warm: u32,
    pub max: Option<u32>,
    /// Why the last refill failed, until one succeeds, or the limit that keeps it from filling.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpareStatus {
    pub name: String,
    pub ready: usize,
}

#[derive(Default)]
pub(crate) struct Pools {
    shelves: Mutex<Vec<Shelf>>,
    changed: watch::Sender<()>,
    next_id: AtomicU64,
}

struct Shelf {
    id: u64,
    project: String,
    name: String,
    template_id: String,
    /// Absent for a pool whose target is yet to be built.
    held: Option<Held>,
    role: Role,
    /// How many it should have. A claim or a failure lowers it for `warm`, which is not refilled.
    wanted: usize,
    ready: VecDeque<Launch>,
    starting: usize,
    /// How long the newest spare took over its empty command, which is about what a claimer's first will need.
    rehearsal: Duration,
    not_before: Instant,
    failures: u32,
    error: Option<Error>,
    /// Present while its project's limit leaves no room for the spares that it lacks.
    capped: Option<Error>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Pool,
    /// A pool's next version, filling before the switch.
    Staged,
    Warm {
        until: Instant,
    },
}

impl Shelf {
    fn is_warm(&self) -> bool {
        matches!(self.role, Role::Warm { .. })
    }

    fn is_pool(&self, project: &str, name: &str) -> bool {
        self.role == Role::Pool && self.project == project && self.name == name
    }

    fn owner(&self) -> &str {
        Project::of(&self.project).owner()
    }

    /// False if it does not have that spare.
    fn give_up(&mut self, id: &SandboxId) -> bool {
        let Some(position) = self.ready.iter().position(|spare| spare.id == *id) else { return false };
        self.ready.remove(position);
        if self.is_warm() {
            self.wanted = self.wanted.saturating_sub(1);
        }
        true
    }

    /// Everything else about a spare can be changed when it is claimed.
    fn suits(&self, project: &str, target: &Target) -> bool {
        let own = self.held.as_ref().map(|held| &held.target);
        self.project == project
            && own.is_some_and(|own| own.snapshot == target.snapshot && own.profile.machine == target.profile.machine)
    }
}

/// By owner: first those of `.dev`, and then the last of the fullest shelves.
fn ready_spares(shelves: &[Shelf]) -> HashMap<String, Vec<SandboxId>> {
    let mut spares = Vec::new();
    for shelf in shelves {
        let is_dev = Project::of(&shelf.project).is_dev();
        spares.extend(shelf.ready.iter().enumerate().map(|(depth, spare)| ((is_dev, depth), shelf.owner(), spare)));
    }
    spares.sort_by_key(|(rank, ..)| Reverse(*rank));
    let mut by_owner = HashMap::<_, Vec<_>>::new();
    for (_, owner, spare) in spares {
        by_owner.entry(owner.to_owned()).or_default().push(spare.id.clone());
    }
    by_owner
}

impl Pools {
    /// Hears whenever a shelf changes or a guest goes.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(crate) fn notify(&self) {
        self.changed.send_replace(());
    }

    pub(crate) fn notifier(&self) -> watch::Sender<()> {
        self.changed.clone()
    }

    fn shelf(&self, project: &str, name: &str, template_id: String, held: Option<Held>, role: Role) -> Shelf {
        Shelf {
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            project: project.to_owned(),
            name: name.to_owned(),
            template_id,
            held,
            role,
            wanted: 0,
            ready: VecDeque::new(),
            starting: 0,
            rehearsal: Duration::ZERO,
            not_before: Instant::now(),
            failures: 0,
            error: None,
            capped: None,
        }
    }
}

/// Shelves that are filling for a change. Those that the change did not take over go when this is dropped.
pub(crate) struct Staged {
    control: Control,
    shelves: Vec<u64>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut shelves = self.control.inner.pools.shelves.lock();
        let unused = shelves.extract_if(.., |shelf| shelf.role == Role::Staged && self.shelves.contains(&shelf.id));
        unused.flat_map(|shelf| shelf.ready).for_each(|spare| self.control.discard_later(spare.id));
    }
}

impl Control {
    pub fn pools(&self, project: &str) -> Vec<PoolStatus> {
        let (specs, claimed) = (self.pool_specs(project, |_, _| true), self.claimed(project));
        let shelves = self.inner.pools.shelves.lock();
        let status = specs.into_iter().map(|(name, spec)| {
            let shelf = shelves.iter().find(|shelf| shelf.is_pool(project, &name));
            PoolStatus {
                ready: shelf.map_or(0, |shelf| shelf.ready.len()),
                claimed: claimed.get(&name).copied().unwrap_or(0),
                warm: spec.warm,
                max: spec.max,
                error: shelf.and_then(|shelf| shelf.error.as_ref().or(shelf.capped.as_ref())).map(Error::to_string),
                name,
            }
        });
        status.collect()
    }

    /// What `warm` has left ready.
    pub fn spares(&self, project: &str) -> Vec<SpareStatus> {
        let shelves = self.inner.pools.shelves.lock();
        let warm = shelves.iter().filter(|shelf| shelf.is_warm() && shelf.project == project && shelf.wanted > 0);
        warm.map(|shelf| SpareStatus { name: shelf.name.clone(), ready: shelf.ready.len() }).collect()
    }

    /// Waits until a pool has started as many as it lacks now, or a refill fails. Claims meanwhile do not hold it up.
    pub async fn pool_filled(&self, project: &str, name: &str) -> Result<()> {
        self.filled(|shelf| shelf.is_pool(project, name), usize::MAX).await
    }

    /// Builds a name if need be and tops its spares up to `count`. They last `ttl` seconds and are not refilled.
    /// Returns how many are ready.
    pub async fn warm(&self, project: &str, reference: &str, count: u32, ttl: u64) -> Result<usize> {
        if count > MAX_FORKS {
            return Err(Error::invalid(format!("the count must be 0 to {MAX_FORKS}, not {count}")));
        }
        let resolved = self.resolve_named(project, reference).await?;
        let target = resolved.held.target.clone();
        self.check_profile(project, &target.profile)?;
        let pools = &self.inner.pools;
        let own = |shelf: &Shelf| shelf.is_warm() && shelf.name == resolved.name && shelf.suits(project, &target);
        if count > 0 {
            let until = Instant::now() + seconds(ttl).to_std().unwrap_or_default();
            let mut shelves = pools.shelves.lock();
            let others = shelves.iter().filter(|shelf| !own(shelf) && shelf.suits(project, &target));
            let elsewhere: usize = others.map(|shelf| shelf.ready.len()).sum();
            let position = shelves.iter().position(own).unwrap_or_else(|| {
                let (template_id, held) = (resolved.template_id.clone(), Some(resolved.held.clone()));
                shelves.push(pools.shelf(project, &resolved.name, template_id, held, Role::Warm { until }));
                shelves.len() - 1
            });
            let shelf = &mut shelves[position];
            shelf.wanted = shelf.wanted.max((count as usize).saturating_sub(elsewhere));
            (shelf.role, shelf.not_before) = (Role::Warm { until }, Instant::now());
            (shelf.failures, shelf.error) = (0, None);
            pools.notify();
        }
        self.filled(|shelf| count > 0 && own(shelf), usize::MAX).await?;
        let shelves = pools.shelves.lock();
        Ok(shelves.iter().filter(|shelf| shelf.suits(project, &target)).map(|shelf| shelf.ready.len()).sum())
    }

    /// Waits until a shelf has `enough` or all that it wants, has grown by that many, is capped, or is gone.
    async fn filled(&self, which: impl Fn(&Shelf) -> bool, enough: usize) -> Result<()> {
        let mut changed = self.inner.pools.changed.subscribe();
        let (mut last, mut grown, mut deadline) = (None, 0, Instant::now() + STALLED);
        loop {
            {
                let shelves = self.inner.pools.shelves.lock();
                let Some(shelf) = shelves.iter().find(|shelf| which(shelf)) else { return Ok(()) };
                if let Some(error) = &shelf.error {
                    return Err(error.clone());
                }
                let newest = shelf.ready.back().map(|spare| spare.id.clone());
                if newest.is_some() && newest != last {
                    (last, grown, deadline) = (newest, grown + 1, Instant::now() + STALLED);
                }
                if shelf.capped.is_some() || shelf.ready.len().max(grown) >= shelf.wanted.min(enough) {
                    return Ok(());
                }
            }
            tokio::select! {
                _ = changed.changed() => {}
                () = self.stopping().cancelled() => return Err(stopping()),
                () = tokio::time::sleep_until(deadline) => {
                    return Err(Error::internal("no warm sandbox has started for ten minutes: the host is too busy"));
                }
            }
        }
    }

    /// Takes a spare of the target: one that would expire if there is one, then the named pool's, then any.
    pub(crate) fn take_spare(&self, project: &str, target: &Target, pool: Option<&str>) -> Option<Launch> {
        let mut shelves = self.inner.pools.shelves.lock();
        let stocked = shelves.iter_mut().filter(|shelf| !shelf.ready.is_empty() && shelf.suits(project, target));
        let shelf = stocked.min_by_key(|shelf| (!shelf.is_warm(), pool != Some(shelf.name.as_str())))?;
        if shelf.is_warm() {
            shelf.wanted = shelf.wanted.saturating_sub(1);
        } else if shelf.ready.len() >= shelf.wanted {
            shelf.not_before = Instant::now() + shelf.rehearsal.clamp(AFTER_CLAIM.0, AFTER_CLAIM.1);
        }
        self.inner.pools.notify();
        shelf.ready.pop_front()
    }

    /// Each owner's, in the order in which they are best given up.
    pub(crate) fn ready_spares(&self) -> HashMap<String, Vec<SandboxId>> {
        ready_spares(&self.inner.pools.shelves.lock())
    }

    /// Takes a spare off its shelf, for the caller to kill. False if it is on none.
    pub(crate) fn give_up_spare(&self, id: &SandboxId) -> bool {
        self.inner.pools.shelves.lock().iter_mut().any(|shelf| shelf.give_up(id))
    }

    /// Keeps refills from taking the room that an eviction is making.
    pub(crate) fn delay_refills(&self) {
        let until = Instant::now() + AFTER_EVICTION;
        for shelf in self.inner.pools.shelves.lock().iter_mut() {
            shelf.not_before = shelf.not_before.max(until);
        }
    }

    /// The name of a pool, or of what `warm` started, whose spares mount the volume.
    pub(crate) fn spares_mounting(&self, project: &str, volume: &str) -> Option<String> {
        let mounts = |held: &Held| held.target.profile.mounts.iter().any(|mount| mount.volume == volume);
        let shelves = self.inner.pools.shelves.lock();
        let mut stocked = shelves.iter().filter(|shelf| shelf.project == project && shelf.wanted > 0);
        stocked.find(|shelf| shelf.held.as_ref().is_some_and(mounts)).map(|shelf| shelf.name.clone())
    }

    /// Whether the sandbox was a spare.
    pub(crate) fn spare_died(&self, id: &SandboxId, cause: &str) -> bool {
        let mut shelves = self.inner.pools.shelves.lock();
        let Some(shelf) = shelves.iter_mut().find(|shelf| shelf.ready.iter().any(|spare| spare.id == *id)) else {
            return false;
        };
        shelf.ready.retain(|spare| spare.id != *id);
        // Those that die together, as with their node, are one failure.
        shelf.failures = 0;
        shelf.fail(Error::internal(format!("a warm sandbox stopped: {cause}")));
        self.discard_later(id.clone());
        self.inner.pools.notify();
        true
    }

    /// Gives each pool whose target is about to change as many new spares as it has old ones.
    pub(crate) async fn stage_pools(&self, project: &str, definitions: &[Definition]) -> Staged {
        let pools = &self.inner.pools;
        let mut waits = Vec::new();
        for definition in definitions {
            let (Some(spec), Some(target)) = (&definition.pool, &definition.target) else { continue };
            let Some(lease) = self.lease(&target.snapshot) else { continue };
            let template_id = self.template_id(project, self.entry(project, &spec.from).as_deref(), &spec.from);
            let mut shelves = pools.shelves.lock();
            let Some(old) = shelves.iter().find(|shelf| shelf.is_pool(project, &definition.name)) else { continue };
            if !old.suits(project, target) {
                let enough = old.ready.len().max(1);
                let held = Some(Held { target: target.clone(), lease });
                let shelf = pools.shelf(project, &definition.name, template_id, held, Role::Staged);
                waits.push((shelf.id, enough));
                shelves.push(Shelf { wanted: spec.warm as usize, ..shelf });
            }
        }
        pools.notify();
        let staged = Staged { control: self.clone(), shelves: waits.iter().map(|(id, _)| *id).collect() };
        // A failure shows in the pool's status. It must not keep the old version in service.
        let fills = waits.into_iter().map(|(id, enough)| self.filled(move |shelf| shelf.id == id, enough));
        let _ = tokio::time::timeout(ROLL_OVER, join_all(fills)).await;
        staged
    }

    /// Makes a project's shelves match its names, and kills the spares that no longer do.
    pub(crate) async fn sync_pools(&self, project: &str) {
        let surplus = self.restock(project);
        self.inner.pools.notify();
        join_all(surplus.iter().map(|spare| self.discard(&spare.id))).await;
    }

    fn restock(&self, project: &str) -> Vec<Launch> {
        let pools = &self.inner.pools;
        let mut shelves = pools.shelves.lock();
        let (mut current, mut surplus) = (Vec::new(), Vec::new());
        for (name, spec) in self.pool_specs(project, |_, spec| spec.warm > 0) {
            let Some((entry, held)) = self.look_up(project, &name, DEFAULT_TAG) else { continue };
            let template_id = self.template_id(project, Some(&entry), &name);
            let fits = |shelf: &Shelf| {
                let same = held.as_ref().map_or(shelf.held.is_none(), |held| shelf.suits(project, &held.target));
                same && !shelf.is_warm() && shelf.project == project && shelf.name == name
            };
            let position = shelves.iter().position(fits).unwrap_or_else(|| {
                shelves.push(pools.shelf(project, &name, String::new(), None, Role::Pool));
                shelves.len() - 1
            });
            let shelf = &mut shelves[position];
            (shelf.role, shelf.wanted, shelf.held, shelf.template_id) =
                (Role::Pool, spec.warm as usize, held, template_id);
            shelf.capped = None;
            surplus.extend(shelf.ready.drain(shelf.wanted.min(shelf.ready.len())..));
            current.push(shelf.id);
        }
        let stale = |shelf: &mut Shelf| match shelf.role {
            _ if shelf.project != project => false,
            Role::Staged => false,
            Role::Pool => !current.contains(&shelf.id),
            Role::Warm { .. } => match (self.named(project, &shelf.name), &shelf.held) {
                (Some(entry), Some(held)) => !entry.snapshots().any(|snapshot| *snapshot == held.target.snapshot),
                _ => !self.inner.builder.get().is_some_and(|builder| builder.is_builtin(&shelf.name)),
            },
        };
        surplus.extend(shelves.extract_if(.., stale).flat_map(|shelf| shelf.ready));
        surplus
    }
}
