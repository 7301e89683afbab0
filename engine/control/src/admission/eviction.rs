//! Which warm spare ends, so that a start fits a full host.
//!
//! The caller's own go first. Another project's go only while that project has more guests than the caller's, and
//! none goes unless those that may would make enough room.

use std::cmp::Reverse;

use aenv_node_api::{Remedy, SandboxId};

use crate::Control;

impl Control {
    /// Ends one spare, if that helps. False if none would.
    pub(super) async fn evict_for(&self, owner: &str, remedy: Remedy) -> bool {
        let spares = match remedy {
            Remedy::Evict | Remedy::Free { .. } => self.spares_that_give_way(owner),
            _ => return false,
        };
        if let Remedy::Free { memory_mib } = remedy
            && !self.hold_at_least(&spares, memory_mib).await
        {
            return false;
        }
        let Some(spare) = spares.iter().find(|spare| self.give_up_spare(spare)) else { return false };
        self.delay_refills();
        self.discard(spare).await;
        true
    }

    /// In the order in which they go.
    fn spares_that_give_way(&self, owner: &str) -> Vec<SandboxId> {
        let mut by_owner = self.ready_spares();
        let mut spares = by_owner.remove(owner).unwrap_or_default();
        if by_owner.is_empty() {
            return spares;
        }
        // Starts that are still in line have no guest yet.
        let guests = |owner: &str| {
            let staying = self.census(&self.inner.sandboxes.read(), owner).staying();
            staying.saturating_sub(self.inner.lines.length(owner))
        };
        let own = guests(owner);
        let mut others: Vec<_> = by_owner.into_iter().map(|(other, spares)| (guests(&other), spares)).collect();
        others.sort_by_key(|(guests, _)| Reverse(*guests));
        for (guests, theirs) in others {
            spares.extend(theirs.into_iter().take(guests.saturating_sub(own)));
        }
        spares
    }

    async fn hold_at_least(&self, spares: &[SandboxId], wanted_mib: u64) -> bool {
        let mut held_mib = 0_u64;
        for spare in spares {
            held_mib = held_mib.saturating_add(self.memory_of(spare).await);
            if held_mib >= wanted_mib {
                return true;
            }
        }
        false
    }

    /// A spare is idle, so it is measured once.
    async fn memory_of(&self, spare: &SandboxId) -> u64 {
        if let Some(mib) = self.inner.unlisted.memory_mib(spare) {
            return mib;
        }
        let samples = self.node().usage(spare.clone()).await.unwrap_or_default();
        let Some(mib) = samples.last().map(|usage| usage.memory_used.div_ceil(1 << 20)) else { return 0 };
        self.inner.unlisted.note_memory(spare, mib);
        mib
    }
}
