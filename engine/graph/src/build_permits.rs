//! How many builds the host runs at once. Each project has one permit of its own, so no other's builds keep it waiting.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Project;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) struct BuildPermits {
    own: Mutex<HashMap<Project, Arc<Semaphore>>>,
    shared: Arc<Semaphore>,
}

impl BuildPermits {
    /// One project alone gets `width` permits.
    pub fn new(width: usize) -> Self {
        Self {
            own: Mutex::default(),
            shared: Arc::new(Semaphore::new(width.saturating_sub(1))),
        }
    }

    pub async fn take(&self, project: &Project) -> Option<OwnedSemaphorePermit> {
        let owner = project.owner();
        let own = self
            .own
            .lock()
            .entry(owner)
            .or_insert_with(|| Arc::new(Semaphore::new(1)))
            .clone();
        tokio::select! {
            biased;
            permit = own.acquire_owned() => permit.ok(),
            permit = self.shared.clone().acquire_owned() => permit.ok(),
        }
    }
}
