//! Sandboxes started ahead of time, for pools and for `warm`.
//!
//! A claim resolves its name first and then takes any spare of that snapshot, so it cannot get a stale one.

mod keeper;
mod sets;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Project;
use aenv_node_api::SandboxId;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::sets::{Purpose, SetId, Sets, SpareSet};
use crate::admission::over_limit;
use crate::launcher::Launcher;
use crate::queues::Queues;
use crate::sandbox::seconds;
use crate::table::{Row, Rows};
use crate::{DEFAULT_TAG, Definition, Error, Held, MAX_FORKS, Names, Result, Snapshots, Target};

/// How long a change waits for a pool's new spares before it switches without them.
const ROLL_OVER: Duration = Duration::from_secs(60);
/// How long a caller waits for a set that is making no progress.
const STALLED: Duration = Duration::from_secs(600);
/// The least and the most that a refill waits after a claim, so as not to compete with the claimer's first command.
const AFTER_CLAIM: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(1));
const AFTER_GIVING_WAY: Duration = Duration::from_secs(1);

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

pub struct Pools {
    launcher: Arc<Launcher>,
    names: Arc<Names>,
    snapshots: Arc<Snapshots>,
    queues: Queues,
    sets: Mutex<Sets>,
    /// Keeps refills from taking the room that a spare has just given up.
    no_refill_before: Mutex<Instant>,
}

impl Pools {
    pub(crate) fn new(
        launcher: Arc<Launcher>,
        names: Arc<Names>,
        snapshots: Arc<Snapshots>,
        queues: Queues,
    ) -> Arc<Self> {
        let no_refill_before = Mutex::new(Instant::now());
        Arc::new(Self {
            launcher,
            names,
            snapshots,
            queues,
            sets: Mutex::default(),
            no_refill_before,
        })
    }

    pub fn statuses(&self, project: &Project) -> Vec<PoolStatus> {
        let specs = self.names.pools(project);
        let rows = self.launcher.table.lock();
        let sets = self.sets.lock();
        let statuses = specs.into_iter().map(|(name, spec)| {
            let set = sets.pool(project, &name).map(|(_, set)| set);
            let error =
                set.and_then(|set| set.error.clone().or_else(|| self.limit_reached(&rows, set)));
            PoolStatus {
                ready: set.map_or(0, |set| set.ready().len()),
                claimed: rows.claimed(project, &name),
                warm: spec.warm,
                max: spec.max,
                error: error.map(|error| error.message),
                name,
            }
        });
        statuses.collect()
    }

    /// What `warm` has left ready.
    pub fn spares(&self, project: &Project) -> Vec<SpareStatus> {
        let sets = self.sets.lock();
        let warm = sets
            .all()
            .filter(|set| set.is_warm() && set.project == *project && set.wanted > 0);
        let mut spares: Vec<_> = warm
            .map(|set| SpareStatus {
                name: set.name.clone(),
                ready: set.ready().len(),
            })
            .collect();
        spares.sort_by(|a, b| a.name.cmp(&b.name));
        spares
    }

    /// Adds or replaces names in one transaction. Their snapshots must be held.
    ///
    /// A pool whose target changes first gets warm sandboxes of the new one, so that it is never empty. Once this
    /// returns, no claim gets the old one.
    pub async fn define(
        self: &Arc<Self>,
        project: &Project,
        definitions: Vec<(Definition, Option<Target>)>,
        adopt: bool,
    ) -> Result<()> {
        let targets = definitions.iter().filter_map(|(_, target)| target.as_ref());
        let references: Vec<_> = targets
            .filter_map(|target| self.snapshots.reference(&target.snapshot))
            .collect();
        let this = self.clone();
        let project = project.clone();
        let define = async move {
            let _references = references;
            this.names
                .check_definitions(&project, &definitions, adopt)?;
            let next_versions = this.add_next_versions(&project, &definitions);
            // A failure shows in the pool's status. It must not keep the old version in service.
            let fills = next_versions
                .iter()
                .map(|(id, enough)| this.until_filled(*id, *enough));
            let _ = tokio::time::timeout(ROLL_OVER, join_all(fills)).await;
            let defined = this.names.define(&project, definitions, adopt).await;
            let mut rows = this.launcher.table.lock();
            let mut sets = this.sets.lock();
            for (id, _) in next_versions {
                if sets
                    .get(id)
                    .is_some_and(|set| set.purpose == Purpose::NextVersion)
                {
                    this.discard_later(&mut rows, sets.remove(id));
                }
            }
            defined
        };
        self.launcher.tasks.finish(define).await
    }

    /// Waits until a pool has started as many as it lacks now, or a refill fails. Claims meanwhile do not hold it up.
    pub async fn filled(&self, project: &Project, name: &str) -> Result<()> {
        let current = || self.sets.lock().pool(project, name).map(|(id, _)| id);
        while let Some(id) = current() {
            self.until_filled(id, usize::MAX).await?;
            // The build of a lazy target replaces the set.
            if current() == Some(id) {
                break;
            }
        }
        Ok(())
    }

    /// Builds a name if need be and tops its spares up to `count`. They last `ttl` seconds and are not refilled.
    /// Returns how many are ready.
    pub async fn warm(
        &self,
        project: &Project,
        reference: &str,
        count: u32,
        ttl: u64,
    ) -> Result<usize> {
        if count > MAX_FORKS {
            return Err(Error::invalid(format!(
                "the count must be 0 to {MAX_FORKS}, not {count}"
            )));
        }
        let resolved = self.names.resolve_named(project, reference).await?;
        let target = resolved.held.target.clone();
        self.launcher.check_profile(project, &target.profile)?;
        if count > 0 {
            let purpose = Purpose::Warm {
                until: Instant::now() + seconds(ttl).to_std().unwrap_or_default(),
            };
            let id = {
                let mut rows = self.launcher.table.lock();
                let mut sets = self.sets.lock();
                let own = sets
                    .named(project, &resolved.name)
                    .into_iter()
                    .find(|(_, it)| it.is_warm() && it.suits(&target));
                let id = own
                    .map(|(id, _)| id)
                    .unwrap_or_else(|| sets.add(project, &resolved.name, purpose));
                let others = sets
                    .suiting(project, &target)
                    .filter(|(other, _)| *other != id);
                let elsewhere: usize = others.map(|(_, set)| set.ready().len()).sum();
                sets.edit(id, |set| {
                    let wanted = set.wanted.max((count as usize).saturating_sub(elsewhere));
                    self.aim(
                        set,
                        purpose,
                        wanted,
                        resolved.template_id,
                        Some(resolved.held),
                    );
                    set.no_refill_before = None;
                    set.failures = 0;
                    set.error = None;
                });
                // The name may have changed since it was resolved.
                self.discard_later(
                    &mut rows,
                    self.follow_name(&mut sets, project, &resolved.name),
                );
                id
            };
            self.launcher.tasks.room_changed();
            self.until_filled(id, usize::MAX).await?;
        }
        Ok(self
            .sets
            .lock()
            .suiting(project, &target)
            .map(|(_, set)| set.ready().len())
            .sum())
    }

    /// Takes a spare of the target: one that would expire if there is one, then the named pool's, then any.
    pub(crate) fn claim(
        &self,
        rows: &Rows,
        project: &Project,
        target: &Target,
        pool: Option<&str>,
    ) -> Option<Arc<Row>> {
        let mut sets = self.sets.lock();
        let first = sets.suiting(project, target).next()?;
        let named = pool.and_then(|pool| sets.pool(project, pool));
        let named = named
            .filter(|(_, set)| !first.1.is_warm() && !set.ready().is_empty() && set.suits(target));
        let (id, set) = named.unwrap_or(first);
        let spare = set.ready().front()?.clone();
        if !set.is_warm() && set.ready().len() >= set.wanted {
            let until = Instant::now() + set.first_command.clamp(AFTER_CLAIM.0, AFTER_CLAIM.1);
            sets.edit(id, |set| set.no_refill_before = Some(until));
        }
        sets.take_spare(&spare);
        self.launcher.tasks.room_changed();
        rows.row(&spare)
    }

    /// Each owner's, in the order in which they are best given up: first those of `.dev`, and then the last of the
    /// fullest sets.
    pub(crate) fn ready_spares(&self) -> HashMap<Project, Vec<SandboxId>> {
        let sets = self.sets.lock();
        let in_order = |owner: &Project| {
            let mut spares = Vec::new();
            for set in sets.fullest(owner) {
                spares.extend(
                    set.ready()
                        .iter()
                        .enumerate()
                        .map(|(depth, spare)| ((set.project.is_dev(), depth), spare)),
                );
            }
            spares.sort_by_key(|(rank, _)| Reverse(*rank));
            spares.into_iter().map(|(_, spare)| spare.clone()).collect()
        };
        sets.owners_with_spares()
            .into_iter()
            .map(|owner| (owner.clone(), in_order(&owner)))
            .collect()
    }

    /// Makes room by ending the first of these that is still a spare. False if none is.
    pub(crate) async fn end_first_of(&self, spares: &[SandboxId]) -> bool {
        let Some(row) = spares.iter().find_map(|spare| self.withdraw(spare)) else {
            return false;
        };
        *self.no_refill_before.lock() = Instant::now() + AFTER_GIVING_WAY;
        let _ = self.launcher.discard(&row).await;
        true
    }

    /// Takes a spare out of its set, for the caller to discard. Absent if it is in none.
    pub(crate) fn withdraw(&self, spare: &SandboxId) -> Option<Arc<Row>> {
        let mut rows = self.launcher.table.lock();
        self.sets.lock().take_spare(spare)?;
        let row = rows.row(spare)?;
        rows.update(&row, |sandbox| sandbox.end(None));
        Some(row)
    }

    /// Drops a spare that can no longer be handed out. False if the sandbox is no ready spare.
    pub(crate) fn spare_stopped(&self, spare: &SandboxId, cause: &str) -> bool {
        let mut rows = self.launcher.table.lock();
        let mut sets = self.sets.lock();
        let Some(id) = sets.take_spare(spare) else {
            return false;
        };
        sets.edit(id, |set| {
            // Those that stop together, as with their node, are one failure.
            set.failures = 0;
            set.fail(Error::internal(format!("a warm sandbox stopped: {cause}")));
        });
        self.discard_later(&mut rows, vec![spare.clone()]);
        true
    }

    /// Waits until a set has `enough` or all that it wants, has grown by that many, is at its limit, or is gone.
    async fn until_filled(&self, id: SetId, enough: usize) -> Result<()> {
        let tasks = &self.launcher.tasks;
        let mut changed = tasks.room_changes();
        let mut newest = None;
        let mut grown = 0;
        let mut deadline = Instant::now() + STALLED;
        loop {
            {
                let rows = self.launcher.table.lock();
                let mut sets = self.sets.lock();
                let Some(set) = sets.get(id) else {
                    return Ok(());
                };
                if let Some(error) = &set.error {
                    return Err(error.clone());
                }
                if set
                    .ready()
                    .back()
                    .is_some_and(|last| Some(last) != newest.as_ref())
                {
                    newest = set.ready().back().cloned();
                    grown += 1;
                    deadline = Instant::now() + STALLED;
                }
                match self.limit_reached(&rows, set) {
                    Some(error) if set.is_warm() => {
                        sets.edit(id, |set| set.fail(error.clone()));
                        return Err(error);
                    }
                    Some(_) => return Ok(()),
                    None if set.ready().len().max(grown) >= set.wanted.min(enough) => return Ok(()),
                    None => {}
                }
            }
            let stalled = |_| {
                Error::internal("no warm sandbox has started for ten minutes: the host is too busy")
            };
            let _ = tasks
                .unless_stopping(tokio::time::timeout_at(deadline, changed.changed()))
                .await?
                .map_err(stalled)?;
        }
    }

    /// Present while its project's limit leaves no room for the spares that it lacks.
    fn limit_reached(&self, rows: &Rows, set: &SpareSet) -> Option<Error> {
        let owner = set.project.owner();
        let limit = self.launcher.projects.sandbox_limit(&owner)?;
        let staying = rows.counts(&owner).staying();
        let is_reached = staying >= limit && set.lacks() && set.held.is_some() && set.starting == 0;
        is_reached.then(|| {
            over_limit(
                "project",
                owner.as_str(),
                limit,
                staying,
                set.wanted - set.ready().len(),
            )
        })
    }

    /// For each pool whose target is about to change. Gives the sets, each with as many spares as the old one has.
    fn add_next_versions(
        &self,
        project: &Project,
        definitions: &[(Definition, Option<Target>)],
    ) -> Vec<(SetId, usize)> {
        let mut added = Vec::new();
        for (definition, target) in definitions {
            let (Some(spec), Some(target)) = (&definition.pool, target) else {
                continue;
            };
            let Some(reference) = self.snapshots.reference(&target.snapshot) else {
                continue;
            };
            let mut sets = self.sets.lock();
            let Some((_, old)) = sets
                .pool(project, &definition.name)
                .filter(|(_, old)| !old.suits(target))
            else {
                continue;
            };
            let enough = old.ready().len().max(1);
            let template_id = self.names.template_id(project, &spec.from);
            let held = Some(Held {
                target: target.clone(),
                reference,
            });
            let id = sets.add(project, &definition.name, Purpose::NextVersion);
            sets.edit(id, |set| {
                self.aim(
                    set,
                    Purpose::NextVersion,
                    spec.warm as usize,
                    template_id,
                    held,
                )
            });
            added.push((id, enough));
            self.launcher.tasks.room_changed();
        }
        added
    }

    /// Makes the sets of a name match what it stands for now. Gives the spares that no longer do.
    fn follow_name(&self, sets: &mut Sets, project: &Project, name: &str) -> Vec<SandboxId> {
        let (entry, held) = self.names.look_up(project, name, DEFAULT_TAG).unzip();
        let held = held.flatten();
        let warm = entry
            .as_ref()
            .and_then(|entry| entry.definition.pool.as_ref())
            .map_or(0, |spec| spec.warm as usize);
        let mut current = None;
        let mut stale = Vec::new();
        for (id, set) in sets.named(project, name) {
            let is_same = held
                .as_ref()
                .map_or(set.held.is_none(), |held| set.suits(&held.target));
            let is_version = |held: &Held| {
                entry
                    .iter()
                    .flat_map(|it| it.snapshots())
                    .any(|it| it == held.reference.id())
            };
            match set.purpose {
                Purpose::Warm { .. } if set.held.as_ref().is_some_and(is_version) => {}
                Purpose::Warm { .. } if entry.is_none() && self.names.is_built_in(name) => {}
                Purpose::Pool | Purpose::NextVersion
                    if is_same && warm > 0 && current.is_none() =>
                {
                    current = Some(id)
                }
                Purpose::NextVersion => {}
                Purpose::Pool | Purpose::Warm { .. } => stale.push(id),
            }
        }
        let mut surplus: Vec<_> = stale.into_iter().flat_map(|id| sets.remove(id)).collect();
        if warm > 0 {
            let id = current.unwrap_or_else(|| sets.add(project, name, Purpose::Pool));
            let template_id = self.names.template_id(project, name);
            let beyond = sets.edit(id, |set| {
                self.aim(set, Purpose::Pool, warm, template_id, held);
                set.ready().iter().skip(warm).cloned().collect::<Vec<_>>()
            });
            for spare in beyond.into_iter().flatten() {
                sets.take_spare(&spare);
                surplus.push(spare);
            }
        }
        surplus
    }

    fn aim(
        &self,
        set: &mut SpareSet,
        purpose: Purpose,
        wanted: usize,
        template_id: String,
        held: Option<Held>,
    ) {
        let mounts = held
            .as_ref()
            .map(|held| &held.target.profile.mounts)
            .filter(|mounts| !mounts.is_empty());
        let by = || {
            format!(
                "the warm sandboxes of {:?}: remove that name first",
                set.name
            )
        };
        set.volumes = mounts.map(|mounts| self.launcher.volumes.keep(&set.project, mounts, by()));
        set.purpose = purpose;
        set.wanted = wanted;
        set.template_id = template_id;
        set.held = held;
    }

    /// For spares that are in no set any more.
    fn discard_later(&self, rows: &mut Rows, spares: Vec<SandboxId>) {
        for row in end_all(rows, spares) {
            self.launcher.discard_later(row);
        }
    }
}

fn end_all(rows: &mut Rows, spares: Vec<SandboxId>) -> Vec<Arc<Row>> {
    let ended: Vec<_> = spares.iter().filter_map(|spare| rows.row(spare)).collect();
    for row in &ended {
        rows.update(row, |sandbox| sandbox.end(None));
    }
    ended
}
