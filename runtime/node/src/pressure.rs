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

use crate::Shared;
use crate::eviction::Candidates;
use crate::sandbox::Turn;

/// The watch assumes that one processor fills memory no faster.
const MIB_A_SECOND: f64 = 2000.0;
const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_secs(1);
/// For the kernel to free what has been let go of.
const SETTLING: Duration = Duration::from_millis(50);
const GROWTH_MIB: u64 = 2;
const AFTER_GIVING_UP: Duration = Duration::from_secs(10);

/// A frozen guest. No operation could work on it, so it is kept with its turn.
struct Frozen {
    _thaw: Thaw,
    turn: Turn,
}

struct Thaw(Cgroup);

impl Drop for Thaw {
    fn drop(&mut self) {
        let _ = self.0.thaw();
    }
}

#[derive(Default)]
pub struct Brakes(Mutex<HashMap<SandboxId, Frozen>>);

impl Brakes {
    /// Thaws a guest, and gives the turn at it.
    pub fn take(&self, id: &SandboxId) -> Option<Turn> {
        self.0.lock().remove(id).map(|frozen| frozen.turn)
    }
}

impl Shared {
    pub(crate) async fn watch_memory(self: Arc<Self>) {
        let rate = MIB_A_SECOND * std::thread::available_parallelism().map_or(1, usize::from) as f64;
        loop {
            if self.is_short_of_memory() {
                let brakes = Brakes::default();
                let is_relieved = tokio::select! {
                    biased;
                    never = self.freeze_those_that_grow(&brakes) => match never {},
                    is_relieved = self.relieve(&brakes) => is_relieved,
                };
                drop(brakes);
                if !is_relieved {
                    tracing::warn!("memory is short, and no sandbox can be paused to make room");
                    sleep(AFTER_GIVING_UP).await;
                }
            }
            let headroom_mib = self.admission.headroom_mib();
            sleep(Duration::from_secs_f64(headroom_mib as f64 / rate).clamp(SOONEST, LATEST)).await;
        }
    }

    /// A guest that is alone can harm no other.
    fn is_short_of_memory(&self) -> bool {
        self.admission.guests() > 1 && self.admission.headroom_mib() == 0
    }

    async fn relieve(self: &Arc<Self>, brakes: &Brakes) -> bool {
        let mut tried = HashSet::new();
        loop {
            self.backend.release_caches();
            sleep(SETTLING).await;
            if !self.is_short_of_memory() {
                return true;
            }
            if !self.give_up_spare().await && !self.evict_one(Candidates::All, None, brakes, &mut tried).await {
                return false;
            }
        }
    }

    async fn freeze_those_that_grow(&self, brakes: &Brakes) -> std::convert::Infallible {
        let mut first_seen_mib = HashMap::new();
        loop {
            for sandbox in self.all().into_iter().filter(|sandbox| sandbox.status.lock().state == State::Running) {
                let cgroup = self.host.cgroups.get(sandbox.id.as_str());
                let charged_mib = self.admission.gauge.charged_mib(&cgroup);
                if charged_mib >= *first_seen_mib.entry(sandbox.id.clone()).or_insert(charged_mib) + GROWTH_MIB
                    && let Some(mut turn) = sandbox.try_turn()
                    && turn.guest().is_ok()
                    && cgroup.begin_freezing().is_ok()
                {
                    brakes.0.lock().insert(sandbox.id.clone(), Frozen { _thaw: Thaw(cgroup), turn });
                }
            }
            sleep(SOONEST).await;
        }
    }
}
