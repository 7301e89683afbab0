//! Admission: everything that gives a user's, a build's or a job's sandbox a guest comes through here.
//!
//! A project's `limit` and a pool's `max` are checked while the table is locked. [`Queues`] then says whose start comes
//! next. The node reserves the room, or refuses and says what could help: ending a warm spare, waiting, or nothing.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Project, Remedy};
use aenv_node_api::{Request, SandboxId, SandboxStatus};
use tokio::time::{Instant, timeout_at};

use crate::launcher::Launcher;
use crate::queues::Queues;
use crate::table::Rows;
use crate::{Error, ErrorKind, Names, PoolSpec, Pools, Result};

/// How long a caller waits for a full host. Well within the minute that the SDKs allow, and they repeat a refused call.
const PATIENCE: Duration = Duration::from_secs(10);
/// A spare that is starting ends only once it has started, and a node may fail every kill.
const DISPLACE_WITHIN: Duration = Duration::from_secs(120);

pub(crate) struct Admission {
    pub launcher: Arc<Launcher>,
    pub names: Arc<Names>,
    pub pools: Arc<Pools>,
    pub queues: Queues,
}

impl Admission {
    pub fn check_project_limit(&self, rows: &Rows, project: &Project, count: usize) -> Result<()> {
        let owner = project.owner();
        let Some(limit) = self.launcher.projects.sandbox_limit(&owner) else {
            return Ok(());
        };
        let out = rows.counts(&owner).firm_against(project);
        if out + count > limit {
            Err(over_limit("project", owner.as_str(), limit, out, count))
        } else {
            Ok(())
        }
    }

    /// Gives the pool that `count` more sandboxes of `name` count against: the one of that name, or else the first pool
    /// of it that has room.
    pub fn choose_pool(
        &self,
        rows: &Rows,
        project: &Project,
        name: &str,
        count: usize,
    ) -> Result<Option<String>> {
        self.names.first_pool(project, name, |pool, spec| {
            check_max(rows, project, pool, spec, count)
        })
    }

    /// For one more sandbox of that pool, which may have been removed.
    pub fn check_pool_max(&self, rows: &Rows, project: &Project, pool: &str) -> Result<()> {
        let entry = self.names.named(project, pool);
        let spec = entry
            .as_ref()
            .and_then(|entry| entry.definition.pool.as_ref());
        spec.map_or(Ok(()), |spec| check_max(rows, project, pool, spec, 1))
    }

    /// For a caller that is counted already: waits until the spares that it displaces are gone.
    pub async fn displace_spares(&self, project: &Project) -> Result<()> {
        let Launcher {
            table,
            projects,
            tasks,
            ..
        } = &*self.launcher;
        let owner = project.owner();
        let is_crowded = || {
            let Some(limit) = projects.sandbox_limit(&owner) else {
                return false;
            };
            let counts = table.lock().counts(&owner);
            counts.staying() + counts.leaving > limit
                && counts.spares + counts.dev_spares + counts.leaving > 0
        };
        let mut changed = tasks.room_changes();
        if is_crowded() {
            tasks.room_changed();
            let deadline = Instant::now() + DISPLACE_WITHIN;
            let stuck = |_| {
                Error::new(
                    ErrorKind::Exhausted,
                    "the project is at its limit, and its warm sandboxes do not end",
                )
            };
            while is_crowded() {
                let _ = tasks
                    .unless_stopping(timeout_at(deadline, changed.changed()))
                    .await?
                    .map_err(stuck)?;
            }
        }
        Ok(())
    }

    /// Makes a call that gives a sandbox a guest, when the project is next and as soon as the host has room.
    pub async fn admit(
        &self,
        project: &Project,
        request: impl Request<Answer = SandboxStatus> + Clone,
    ) -> Result<()> {
        let tasks = &self.launcher.tasks;
        let owner = project.owner();
        let entry = self.queues.join(&owner);
        let arrived = Instant::now();
        tasks.unless_stopping(entry.wait()).await?;
        loop {
            let refusal = match self.launcher.ask(request.clone()).await {
                Err(error)
                    if matches!(
                        error.remedy,
                        Some(Remedy::Wait | Remedy::Evict | Remedy::Free { .. })
                    ) =>
                {
                    error
                }
                outcome => {
                    entry.served(outcome.is_ok());
                    return outcome;
                }
            };
            // The time that a wide fork spends on its earlier children is no part of the wait.
            let deadline = entry.refused().max(arrived) + PATIENCE;
            let has_made_room = self.end_spare_for(&owner, refusal.remedy).await;
            if has_made_room {
                continue;
            }
            if Instant::now() >= deadline {
                return Err(refusal);
            }
            if refusal.remedy == Some(Remedy::Evict) {
                entry.end_round();
            }
            tasks.unless_stopping(entry.wait()).await?;
        }
    }

    /// Ends one spare. None ends unless those that may would make enough room.
    async fn end_spare_for(&self, owner: &Project, remedy: Option<Remedy>) -> bool {
        let wanted_mib = match remedy {
            Some(Remedy::Evict) => 0,
            Some(Remedy::Free { memory_mib }) => memory_mib,
            _ => return false,
        };
        let spares = self.spares_that_give_way(owner);
        if !self.hold_at_least(&spares, wanted_mib).await {
            return false;
        }
        self.pools.end_first_of(&spares).await
    }

    /// In the order in which they go. The caller's own go first, and another project's only while that project has more
    /// guests than the caller's.
    fn spares_that_give_way(&self, owner: &Project) -> Vec<SandboxId> {
        let mut by_owner = self.pools.ready_spares();
        let mut spares = by_owner.remove(owner).unwrap_or_default();
        // Starts that are still queued have no guest yet.
        let guests = |owner: &Project| {
            let staying = self.launcher.table.lock().counts(owner).staying();
            staying.saturating_sub(self.queues.length(owner))
        };
        let own = guests(owner);
        let mut others: Vec<_> = by_owner
            .into_iter()
            .map(|(other, spares)| (guests(&other), spares))
            .collect();
        others.sort_by_key(|(guests, _)| Reverse(*guests));
        for (guests, theirs) in others {
            spares.extend(theirs.into_iter().take(guests.saturating_sub(own)));
        }
        spares
    }

    async fn hold_at_least(&self, spares: &[SandboxId], wanted_mib: u64) -> bool {
        let mut held_mib = 0_u64;
        for spare in spares {
            if held_mib >= wanted_mib {
                break;
            }
            held_mib = held_mib.saturating_add(self.memory_of(spare).await.unwrap_or(0));
        }
        held_mib >= wanted_mib
    }

    /// A spare is idle, so it is measured once.
    async fn memory_of(&self, spare: &SandboxId) -> Option<u64> {
        let row = self.launcher.table.row(spare)?;
        if row.get().measured_mib.is_none() {
            let samples = self.launcher.measure(spare.clone()).await.ok()?.samples;
            let mib = samples.last()?.memory_used.div_ceil(1 << 20);
            self.launcher
                .table
                .lock()
                .update(&row, |sandbox| sandbox.measured_mib = Some(mib));
        }
        row.get().measured_mib
    }
}

fn check_max(
    rows: &Rows,
    project: &Project,
    pool: &str,
    spec: &PoolSpec,
    count: usize,
) -> Result<()> {
    let out = rows.claimed(project, pool);
    match spec.max.map(|max| max as usize) {
        Some(max) if out + count > max => Err(over_limit("pool", pool, max, out, count)),
        _ => Ok(()),
    }
}

/// Harbor waits for room only if the message has the words "maximum number of concurrent".
pub(crate) fn over_limit(noun: &str, name: &str, limit: usize, out: usize, count: usize) -> Error {
    let message = format!(
        "the maximum number of concurrent sandboxes of {noun} {name:?} is {limit}: {out} are running, and {count} \
         more do not fit"
    );
    Error::new(ErrorKind::Exhausted, message)
}
