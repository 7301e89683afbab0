//! How much of the host's memory a start will take.

use aenv_model::Machine;
use anyhow::Result;

use crate::admission::{Demand, Reservation};
use crate::guests::Guests;
use crate::snapshots::Snapshot;

/// A kernel or a set of namespaces, envd, and the programs that start them.
const EMPTY_GUEST_MIB: u64 = 64;

impl Guests {
    pub async fn reserve(
        &self,
        snapshot: &Snapshot,
        machine: Machine,
        boot: bool,
        evicted: bool,
    ) -> Result<Reservation> {
        let stored_mib = if boot {
            0
        } else {
            self.snapshots.memory_parts_mib(snapshot).await?
        };
        self.admission
            .admit(|| self.demand(snapshot, machine, stored_mib, evicted))
            .await
    }

    /// For a guest that was evicted.
    pub async fn has_memory_for(&self, snapshot: &Snapshot, machine: Machine) -> Result<bool> {
        let stored_mib = self.snapshots.memory_parts_mib(snapshot).await?;
        self.admission
            .has_memory_for(self.demand(snapshot, machine, stored_mib, true))
    }

    fn demand(
        &self,
        snapshot: &Snapshot,
        machine: Machine,
        stored_mib: u64,
        was_evicted: bool,
    ) -> Demand {
        let copied_mib =
            stored_mib.saturating_sub(self.backend.shared_bytes(&snapshot.manifest) >> 20);
        let cost_mib = (EMPTY_GUEST_MIB + copied_mib).min(machine.memory_mib);
        Demand {
            declared_mib: machine.memory_mib,
            cost_mib,
            was_evicted,
        }
    }
}
