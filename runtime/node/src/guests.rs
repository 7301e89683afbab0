//! What the operations on sandboxes share, and the ends of sandboxes: a kill, and a guest that stops by itself.

use std::sync::Arc;

use aenv_backend::{Backend, Cgroup};
use aenv_guest::Detach;
use aenv_node_api::SandboxId;
use anyhow::Result;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::admission::Admission;
use crate::eviction::Evictions;
use crate::host::Host;
use crate::journal::{Journal, SANDBOXES};
use crate::sandbox::{LockedSandbox, Phase, Sandbox, StoredSandbox};
use crate::shares::Shares;
use crate::snapshots::Snapshots;
use crate::table::Table;
use crate::volumes::AllVolumes;

pub struct Guests {
    pub host: Host,
    pub backend: Arc<dyn Backend>,
    pub admission: Admission,
    pub evictions: Evictions,
    pub journal: Journal,
    pub snapshots: Arc<Snapshots>,
    pub volumes: AllVolumes,
    pub shares: Arc<Shares>,
    pub table: Table,
    pub operations: TaskTracker,
}

impl Guests {
    pub async fn save(&self, locked: &LockedSandbox) -> Result<()> {
        let record = StoredSandbox {
            setup: locked.state.setup.clone(),
            phase: locked.state.phase.stored(),
        };
        self.journal
            .save(SANDBOXES, locked.sandbox.id.as_str(), &record)
            .await
    }

    /// Those of its members.
    pub fn cgroups_of(&self, sandbox: &Sandbox) -> Vec<Cgroup> {
        let ids = sandbox.member_ids().into_iter();
        ids.map(|id| self.host.cgroups.get(id.as_str())).collect()
    }

    /// How much of the host's memory it uses.
    pub fn size_mib(&self, sandbox: &Sandbox) -> u64 {
        let reader = &self.admission.memory_reader;
        let cgroups = self.cgroups_of(sandbox);
        cgroups.iter().map(|cgroup| reader.size_mib(cgroup)).sum()
    }

    pub async fn kill(&self, id: &SandboxId) -> Result<()> {
        // This cuts short an `on-fork` command that holds the lock.
        self.table.find(id)?.links.detach(Detach::Gone);
        let mut locked = self.table.lock(id).await?;
        // A full disk can fail the journal, and killing is how room is made. Start-up finds that the guest has gone.
        let (left, erased) = tokio::join!(
            locked.leave(Phase::Stopped("it was killed".into())),
            self.journal.erase(SANDBOXES, id.as_str())
        );
        if let Err(error) = erased {
            tracing::warn!(sandbox = %id, "{error:#}");
        }
        self.table.remove(&mut locked);
        left
    }

    /// Whoever ends the guest on purpose aborts this watch first.
    pub fn watch(self: &Arc<Self>, locked: &mut LockedSandbox) {
        let guests = self.clone();
        let sandbox = locked.sandbox.clone();
        let Ok(guest) = locked.guest() else { return };
        let exited = guest.exited();
        let watcher = tokio::spawn(async move {
            let cause = exited.await;
            // Clearing the guest away aborts this task, so another does it.
            guests.stop_later(sandbox.lock().await, cause);
        });
        guest.watcher = Some(AbortOnDropHandle::new(watcher));
    }

    pub fn stop_later(self: &Arc<Self>, mut locked: LockedSandbox, cause: String) {
        let guests = self.clone();
        self.operations.spawn(async move {
            guests.stop(&mut locked, cause).await;
            drop(locked);
            guests.snapshots.storage.collect().await;
        });
    }

    /// Clears away a guest that ended or hung unasked, and keeps the cause.
    pub async fn stop(&self, locked: &mut LockedSandbox, cause: String) {
        if locked.guest().is_err() {
            return;
        }
        let id = locked.sandbox.id.clone();
        tracing::warn!(sandbox = %id, "a sandbox stopped: {cause}");
        let left = locked.leave(Phase::Stopped(cause)).await;
        let saved = self.save(locked).await;
        if let Err(error) = left.and(saved) {
            tracing::warn!(sandbox = %id, "cannot clear away a sandbox: {error:#}");
        }
    }
}
