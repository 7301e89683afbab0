//! A project's `limit sandboxes`, which counts every guest that it has, and a pool's `max`.
//!
//! A place is taken under the table's lock. Spares fill what is left, and the pools' keeper ends those that a newer
//! claim has put over the limit.

use super::unlisted::Purpose;
use super::{Sandbox, Slots};
use crate::{Control, Error, ErrorKind, Project, Result, stopping};

/// The guests of a project and its `.dev`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Census {
    /// Handed out, and neither paused nor stopped.
    listed: usize,
    working: usize,
    spares: usize,
    dev_spares: usize,
    pub leaving: usize,
}

impl Census {
    pub(crate) fn staying(self) -> usize {
        self.listed + self.working + self.spares + self.dev_spares
    }

    /// Those that do not give way to a start. A project's spares never give way to its `.dev`.
    fn firm_against(self, project: Project<'_>) -> usize {
        self.listed + self.working + if project.is_dev() { self.spares } else { 0 }
    }
}

impl Control {
    pub(crate) fn census(&self, slots: &Slots, owner: &str) -> Census {
        let is_counted = |sandbox: &Sandbox| sandbox.is_live() && Project::of(&sandbox.project).owner() == owner;
        let listed = slots.values().filter(|slot| is_counted(&slot.get())).count();
        let mut census = Census { listed, ..Census::default() };
        let unlisted = self.inner.unlisted.select(|_, guest| {
            let project = Project::of(&guest.project);
            (project.owner() == owner).then_some((guest.purpose, project.is_dev()))
        });
        for guest in unlisted {
            match guest {
                (Purpose::Work, _) => census.working += 1,
                (Purpose::Spare, false) => census.spares += 1,
                (Purpose::Spare, true) => census.dev_spares += 1,
                (Purpose::Leaving, _) => census.leaving += 1,
            }
        }
        census
    }

    pub(crate) fn sandbox_limit(&self, owner: &str) -> Option<usize> {
        self.limits(owner).sandboxes.map(|limit| limit as usize)
    }

    pub(super) fn check_room(&self, slots: &Slots, project: &str, pool: Option<&str>, count: usize) -> Result<()> {
        let owner = Project::of(project).owner();
        if let Some(limit) = self.sandbox_limit(owner) {
            let out = self.census(slots, owner).firm_against(Project::of(project));
            if out + count > limit {
                return Err(over_limit("project", owner, limit, out, count));
            }
        }
        let Some(pool) = pool else { return Ok(()) };
        let Some(max) = self.named(project, pool).and_then(|entry| entry.definition.pool.as_ref()?.max) else {
            return Ok(());
        };
        let is_out = |one: &Sandbox| one.is_live() && one.project == project && one.pool.as_deref() == Some(pool);
        let out = slots.values().filter(|slot| is_out(&slot.get())).count();
        if out + count > max as usize { Err(over_limit("pool", pool, max as usize, out, count)) } else { Ok(()) }
    }

    /// Whether a build or a job may start a sandbox now. False while it should wait for others of its kind, which end
    /// by themselves.
    pub(super) fn has_room_for_work(&self, slots: &Slots, project: &str) -> Result<bool> {
        match self.check_room(slots, project, None, 1) {
            Ok(()) => Ok(true),
            Err(_) if self.census(slots, Project::of(project).owner()).working > 0 => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// For a caller that has its places: waits until the spares that they displace are gone.
    pub(super) async fn displace_spares(&self, project: &str) -> Result<()> {
        let owner = Project::of(project).owner();
        let is_crowded = || {
            let Some(limit) = self.sandbox_limit(owner) else { return false };
            let census = self.census(&self.inner.sandboxes.read(), owner);
            census.staying() + census.leaving > limit && census.spares + census.dev_spares + census.leaving > 0
        };
        let mut changed = self.inner.pools.changes();
        if is_crowded() {
            self.inner.pools.notify();
            while is_crowded() {
                let _ = self.stopping().run_until_cancelled(changed.changed()).await.ok_or_else(stopping)?;
            }
        }
        Ok(())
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
