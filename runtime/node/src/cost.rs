//! How much of the host's memory a start will take.

use aenv_node_api::Machine;
use anyhow::Result;
use tokio::task::spawn_blocking;
use walkdir::WalkDir;

use crate::Shared;
use crate::admission::{Demand, Ticket};
use crate::snapshots::Snapshot;

/// A kernel or a set of namespaces, envd, and the programs that start them.
const EMPTY_GUEST_MIB: u64 = 64;

impl Shared {
    pub(crate) async fn reserve(
        &self,
        snapshot: &Snapshot,
        machine: Machine,
        boot: bool,
        evicted: bool,
    ) -> Result<Ticket> {
        let stored_mib = if boot { 0 } else { self.memory_parts_mib(snapshot).await? };
        self.admission.admit(|| self.demand(snapshot, machine, stored_mib, evicted)).await
    }

    /// For a guest that was evicted.
    pub(crate) async fn has_memory_for(&self, snapshot: &Snapshot, machine: Machine) -> Result<bool> {
        let stored_mib = self.memory_parts_mib(snapshot).await?;
        self.admission.has_memory_for(self.demand(snapshot, machine, stored_mib, true))
    }

    fn demand(&self, snapshot: &Snapshot, machine: Machine, stored_mib: u64, was_evicted: bool) -> Demand {
        let copied_mib = stored_mib.saturating_sub(self.backend.shared_bytes(&snapshot.manifest) >> 20);
        let cost_mib = (EMPTY_GUEST_MIB + copied_mib).min(machine.memory_mib);
        Demand { declared_mib: machine.memory_mib, cost_mib, was_evicted }
    }

    /// A microVM's memory is in layers and not in parts. Its guests share those, through the page cache.
    pub(crate) async fn memory_parts_mib(&self, snapshot: &Snapshot) -> Result<u64> {
        let measure = || {
            let parts = snapshot.manifest.memory.iter().flat_map(|it| it.earlier.iter().chain([&it.state]));
            let paths: Vec<_> = parts.map(|part| self.host.parts.path(part)).collect();
            spawn_blocking(move || {
                let files = paths.into_iter().flat_map(WalkDir::new).flatten().filter_map(|file| file.metadata().ok());
                files.map(|file| file.len()).sum::<u64>() >> 20
            })
        };
        Ok(*snapshot.memory_parts_mib.get_or_try_init(measure).await?)
    }
}
