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
        let manifest = &snapshot.manifest;
        let others = manifest.other_services();
        let sizes = others.iter().map(|other| other.machine.memory_mib);
        let guests = manifest.of_each_guest();
        let shared_bytes: u64 = guests.map(|it| self.backend.shared_bytes(it)).sum();
        let copied_mib = stored_mib.saturating_sub(shared_bytes >> 20);
        let empty_mib = EMPTY_GUEST_MIB * (1 + others.len() as u64);
        let most_mib = machine.memory_mib + sizes.clone().sum::<u64>();
        Demand {
            declared_mib: sizes.fold(machine.memory_mib, u64::max),
            cost_mib: (empty_mib + copied_mib).min(most_mib),
            other_services: others.len() as u64,
            was_evicted,
        }
    }
}
