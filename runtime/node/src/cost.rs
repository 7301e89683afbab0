//! How much of the host's memory a start will take.

use aenv_node_api::Machine;
use anyhow::Result;
use tokio::task::spawn_blocking;
use walkdir::WalkDir;

use crate::Shared;
use crate::admission::Ticket;
use crate::snapshots::Snapshot;

/// A kernel or a set of namespaces, envd, and the programs that start them.
const EMPTY_GUEST_MIB: u64 = 64;

impl Shared {
    pub(crate) async fn reserve(&self, snapshot: &Snapshot, machine: Machine, boot: bool) -> Result<Ticket> {
        let stored_mib = if boot { 0 } else { self.memory_parts_mib(snapshot).await? };
        let cost_mib = || {
            let copied_mib = stored_mib.saturating_sub(self.backend.shared_bytes(&snapshot.manifest) >> 20);
            (EMPTY_GUEST_MIB + copied_mib).min(machine.memory_mib)
        };
        self.admission.admit(machine, cost_mib).await
    }

    /// A microVM's memory is in layers and not in parts. Its guests share those, through the page cache.
    async fn memory_parts_mib(&self, snapshot: &Snapshot) -> Result<u64> {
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
