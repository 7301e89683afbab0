//! How many builds the host runs at once. Each project has one turn of its own, so no other's builds keep it waiting.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::{Project};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) struct BuildTurns {
    own: Mutex<HashMap<String, Arc<Semaphore>>>,
    shared: Arc<Semaphore>,
}

impl BuildTurns {
    /// One project alone gets `width` turns.
    pub fn new(width: usize) -> Self {
        Self { own: Mutex::default(), shared: Arc::new(Semaphore::new(width.saturating_sub(1))) }
    }

    pub async fn take(&self, project: &str) -> Option<OwnedSemaphorePermit> {
        let owner = Project::of(project).owner().to_owned();
        let own = self.own.lock().entry(owner).or_insert_with(|| Arc::new(Semaphore::new(1))).clone();
        tokio::select! {
            biased;
            turn = own.acquire_owned() => turn.ok(),
            turn = self.shared.clone().acquire_owned() => turn.ok(),
        }
    }
}
