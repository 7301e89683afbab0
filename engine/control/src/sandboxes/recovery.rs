//! Keeping the records true to the node: at start, when a sandbox dies, and when the server stops.

use std::collections::HashMap;
use std::time::Duration;

use aenv_node_api::{SandboxId, SandboxStatus, State};
use chrono::Utc;
use futures::{StreamExt, stream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use super::lifecycle::KILLS_AT_ONCE;
use super::{Sandbox, Slot, Turn};
use crate::{Control, ErrorKind, Result, catalog, metrics};

/// How long a stop waits for the operations in flight.
const DRAIN: Duration = Duration::from_secs(60);

/// What a shutdown did with the running sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parked {
    pub paused: usize,
    /// A line for each one that lost something.
    pub warnings: Vec<String>,
}

impl Sandbox {
    fn follow(&mut self, status: &SandboxStatus) {
        let state = match status.state {
            State::Paused | State::Stopped => status.state,
            _ => State::Running,
        };
        if state != self.state {
            self.halted_at = (state != State::Running).then(Utc::now);
            // Nobody was told of a pause that has no record, so the sandbox must still answer.
            self.parked = state == State::Paused;
            self.state = state;
        }
        self.profile.machine = status.machine;
        self.has_memory = state != State::Paused || status.has_memory;
        self.cause = status.cause.clone();
    }
}

impl Control {
    /// Stops control and leaves the sandboxes running, for the next server to adopt. Spares and builds are killed.
    pub async fn stop(&self) {
        self.drain().await;
        self.kill_unrecorded().await;
        if let Err(error) = self.sync_catalog().await {
            tracing::warn!("{error}");
        }
    }

    /// Stops control and pauses every running sandbox, so that no process is left and nothing is lost.
    /// Under the next server each wakes on first use.
    pub async fn shutdown(&self) -> Parked {
        self.stop().await;
        let parks = stream::iter(self.slots()).map(|slot| {
            let this = self.clone();
            async move { this.park(slot.turn().await).await }
        });
        let outcomes: Vec<_> = parks.buffer_unordered(self.node_info().parallelism.max(1)).collect().await;
        let paused = outcomes.iter().map(|outcome| outcome.paused).sum();
        Parked { paused, warnings: outcomes.into_iter().flat_map(|outcome| outcome.warnings).collect() }
    }

    async fn drain(&self) {
        self.stopping().cancel();
        self.inner.operations.close();
        if tokio::time::timeout(DRAIN, self.inner.operations.wait()).await.is_err() {
            tracing::warn!("stopping with {} operations unfinished", self.inner.operations.len());
        }
    }

    async fn park(&self, turn: Turn) -> Parked {
        let sandbox = turn.get();
        let id = &sandbox.id;
        let warn = |paused, warning| Parked { paused, warnings: vec![warning] };
        match sandbox.state {
            State::Paused => Parked::default(),
            State::Stopped => match self.destroy(&turn).await {
                Ok(()) => Parked::default(),
                Err(error) => warn(0, format!("sandbox {id} could not be deleted: {error}")),
            },
            _ => {
                let Err(cause) = self.suspend(&turn, true, true).await else {
                    return Parked { paused: 1, warnings: Vec::new() };
                };
                match self.suspend(&turn, false, true).await {
                    Ok(()) => warn(1, format!("sandbox {id} kept its files but not its processes: {cause}")),
                    Err(error) => warn(0, format!("sandbox {id} could not be paused and was left as it is: {error}")),
                }
            }
        }
    }

    pub(crate) async fn adopt_sandboxes(&self) -> Result<()> {
        let statuses = self.node().sandboxes().await?;
        let statuses: HashMap<_, _> = statuses.iter().map(|status| (&status.id, status)).collect();
        for (_, mut sandbox) in catalog::load::<Sandbox>(self.database(), "SELECT id, record FROM sandboxes").await? {
            match statuses.get(&sandbox.id) {
                Some(status) => {
                    sandbox.follow(status);
                    self.inner.sandboxes.0.write().insert(sandbox.id.clone(), Slot::new(sandbox));
                }
                None => self.erase(&sandbox.id).await?,
            }
        }
        self.kill_unrecorded().await;
        Ok(())
    }

    async fn kill_unrecorded(&self) {
        let statuses = self.node().sandboxes().await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot list the node's sandboxes");
            Vec::new()
        });
        let strays: Vec<_> =
            statuses.into_iter().map(|status| status.id).filter(|id| self.slot(id).is_none()).collect();
        stream::iter(strays).for_each_concurrent(KILLS_AT_ONCE, |id| async move { self.discard(&id).await }).await;
    }

    pub(crate) async fn watch_deaths(self, mut deaths: Receiver<SandboxStatus>) {
        loop {
            let dead = match deaths.recv().await {
                Ok(status) => vec![status],
                Err(RecvError::Lagged(_)) => self.node().sandboxes().await.unwrap_or_default(),
                Err(RecvError::Closed) => return,
            };
            for status in dead.into_iter().filter(|status| status.state == State::Stopped) {
                self.note_death(status.id, status.cause.unwrap_or_else(|| "no cause is known".into()));
            }
        }
    }

    fn note_death(&self, id: SandboxId, cause: String) {
        metrics::sandbox_died();
        // In this order, because a claim moves a sandbox from the shelves to the table.
        if self.spare_died(&id, &cause) {
            return;
        }
        let Some(slot) = self.slot(&id) else { return };
        let this = self.clone();
        self.inner.operations.spawn(async move { this.observe(&slot.turn().await).await });
    }

    /// Takes the node's word for the sandbox's state.
    pub(super) async fn observe(&self, turn: &Turn) {
        let sandbox = turn.get();
        if sandbox.state == State::Stopped {
            return;
        }
        match self.node().sandbox(sandbox.id.clone()).await {
            Ok(status) => turn.update(|sandbox| sandbox.follow(&status)),
            Err(error) if error.kind == ErrorKind::NotFound => turn.update(|sandbox| {
                (sandbox.state, sandbox.halted_at) = (State::Stopped, Some(Utc::now()));
                sandbox.cause = Some(error.message);
            }),
            Err(error) => tracing::warn!(sandbox = %sandbox.id, %error, "cannot ask the node about a sandbox"),
        }
        self.inner.pools.notify();
    }
}
