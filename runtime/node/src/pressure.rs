//! Keeps guests that grow from exhausting memory, which would have the kernel kill any one of them.
//!
//! When memory runs short, those that are growing are held still, while caches go, then spares, and then whole guests
//! are [evicted](crate::eviction).

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_backend::Cgroup;
use aenv_node_api::{SandboxId, State};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::eviction::Candidates;
use crate::guests::Guests;
use crate::sandbox::{LockedSandbox, Phase};

/// The watch assumes that one processor fills memory no faster.
const MIB_A_SECOND: f64 = 2000.0;
const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_secs(1);
/// For the kernel to free what has been let go of.
const SETTLING: Duration = Duration::from_millis(50);
const GROWTH_MIB: u64 = 2;
const AFTER_GIVING_UP: Duration = Duration::from_secs(10);

/// A frozen guest. No operation could work on it, so it is kept with its lock.
struct Frozen {
    _thaw: Thaw,
    locked: LockedSandbox,
}

struct Thaw(Vec<Cgroup>);

impl Drop for Thaw {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            let _ = cgroup.thaw();
        }
    }
}

#[derive(Default)]
pub struct FrozenGuests(Mutex<HashMap<SandboxId, Frozen>>);

impl FrozenGuests {
    /// Thaws a guest, and gives the lock on it.
    pub fn take(&self, id: &SandboxId) -> Option<LockedSandbox> {
        self.0.lock().remove(id).map(|frozen| frozen.locked)
    }

    async fn freeze_those_that_grow(&self, guests: &Guests) -> std::convert::Infallible {
        let mut first_seen_mib = HashMap::new();
        loop {
            for sandbox in guests
                .table
                .active()
                .into_iter()
                .filter(|sandbox| sandbox.state() == State::Running)
            {
                let cgroups = guests.cgroups_of(&sandbox);
                let reader = &guests.admission.memory_reader;
                let charged_mib: u64 = cgroups.iter().map(|it| reader.charged_mib(it)).sum();
                let before_mib = *first_seen_mib
                    .entry(sandbox.id.clone())
                    .or_insert(charged_mib);
                if charged_mib < before_mib + GROWTH_MIB {
                    continue;
                }
                let Some(locked) = sandbox.try_lock() else {
                    continue;
                };
                let Phase::Running(_) = locked.state.phase else {
                    continue;
                };
                let thaw = Thaw(cgroups);
                let Ok(()) = thaw.0.iter().try_for_each(Cgroup::begin_freezing) else {
                    continue;
                };
                self.0.lock().insert(
                    sandbox.id.clone(),
                    Frozen {
                        _thaw: thaw,
                        locked,
                    },
                );
            }
            sleep(SOONEST).await;
        }
    }
}

pub async fn watch_memory(guests: Arc<Guests>) {
    let rate = MIB_A_SECOND * std::thread::available_parallelism().map_or(1, usize::from) as f64;
    loop {
        if is_short_of_memory(&guests) {
            let frozen = FrozenGuests::default();
            let is_relieved = tokio::select! {
                biased;
                never = frozen.freeze_those_that_grow(&guests) => match never {},
                is_relieved = free_memory(&guests, &frozen) => is_relieved,
            };
            drop(frozen);
            if !is_relieved {
                tracing::warn!("memory is short, and no sandbox can be paused to make room");
                sleep(AFTER_GIVING_UP).await;
            }
        }
        let headroom_mib = guests.admission.headroom_mib();
        sleep(Duration::from_secs_f64(headroom_mib as f64 / rate).clamp(SOONEST, LATEST)).await;
    }
}

/// A guest that is alone can harm no other.
fn is_short_of_memory(guests: &Guests) -> bool {
    guests.admission.guests() > 1 && guests.admission.headroom_mib() == 0
}

async fn free_memory(guests: &Arc<Guests>, frozen: &FrozenGuests) -> bool {
    let mut tried = HashSet::new();
    loop {
        guests.backend.release_caches();
        sleep(SETTLING).await;
        if !is_short_of_memory(guests) {
            return true;
        }
        let has_lost_a_spare = guests.evictions.give_up_spare().await;
        if has_lost_a_spare {
            continue;
        }
        let has_evicted = guests
            .evict_one(Candidates::All, None, frozen, &mut tried)
            .await;
        if !has_evicted {
            return false;
        }
    }
}
