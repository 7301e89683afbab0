//! Admission: everything that gives a sandbox a guest comes through here.
//!
//! [`Lines`] says whose turn it is. The node then reserves the room, or refuses and says what could help: ending a warm
//! spare, waiting, or nothing.

mod eviction;
mod lines;

use std::time::Duration;

use aenv_node_api::Remedy;
use tokio::time::Instant;

pub(crate) use self::lines::Lines;
use crate::{Control, Project, Result, stopping};

/// How long a caller waits for a full host. Well within the minute that the SDKs allow, and they repeat a refused call.
const PATIENCE: Duration = Duration::from_secs(10);

impl Control {
    /// Makes a call that gives a sandbox a guest, in the project's turn and as soon as the host has room.
    pub(crate) async fn admit<F>(&self, project: &str, call: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = aenv_node_api::Result<()>>,
    {
        let owner = Project::of(project).owner();
        let (place, arrived) = (self.inner.lines.join(owner), Instant::now());
        self.stopping().run_until_cancelled(place.turn()).await.ok_or_else(stopping)?;
        loop {
            let refusal = match call().await {
                Err(error) if matches!(error.remedy, Some(Remedy::Wait | Remedy::Evict | Remedy::Free { .. })) => error,
                outcome => {
                    place.served(outcome.is_ok());
                    return Ok(outcome?);
                }
            };
            // The time that a wide fork spends on its earlier children is no part of the wait.
            let deadline = place.refused().max(arrived) + PATIENCE;
            if let Some(remedy) = refusal.remedy
                && self.evict_for(owner, remedy).await
            {
                continue;
            }
            if Instant::now() >= deadline {
                return Err(refusal.into());
            }
            if refusal.remedy == Some(Remedy::Evict) {
                place.end_round();
            }
            self.stopping().run_until_cancelled(place.turn()).await.ok_or_else(stopping)?;
        }
    }
}
