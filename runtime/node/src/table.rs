//! The node's sandboxes by id, and the stream of their statuses.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aenv_model::Error;
use aenv_node_api::{Listeners, SandboxId, SandboxStatus};
use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc;

use crate::sandbox::{LockedSandbox, Sandbox, Setup};

#[derive(Default)]
pub struct Table {
    by_id: RwLock<HashMap<SandboxId, Arc<Sandbox>>>,
    changes: Arc<Mutex<Changes>>,
}

pub struct Changes {
    last_version: u64,
    listeners: Listeners,
    /// Those that have a guest or are evicted, so that no periodic work grows with the paused ones.
    active: HashSet<SandboxId>,
    evicted: HashSet<SandboxId>,
}

impl Default for Changes {
    /// Versions start from the clock, so that a restarted node repeats none.
    fn default() -> Self {
        Self {
            last_version: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_micros() as u64,
            listeners: Listeners::default(),
            active: HashSet::new(),
            evicted: HashSet::new(),
        }
    }
}

impl Changes {
    /// Gives a status its version, and tells the listeners.
    pub fn publish(&mut self, status: &mut SandboxStatus) {
        self.last_version += 1;
        status.version = self.last_version;
        for (set, is_member) in [
            (&mut self.active, status.is_active()),
            (&mut self.evicted, status.is_evicted),
        ] {
            if is_member {
                set.insert(status.id.clone());
            } else {
                set.remove(&status.id);
            }
        }
        self.listeners.tell(status);
    }
}

impl Table {
    pub fn listen(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.changes.lock().listeners.add()
    }

    /// Adds a sandbox that is yet to start.
    pub fn add(&self, id: SandboxId, setup: Setup) -> Result<LockedSandbox> {
        match self.by_id.write().entry(id.clone()) {
            Entry::Occupied(_) => {
                Err(Error::conflict(format!("there already is a sandbox {id}")).into())
            }
            Entry::Vacant(vacant) => {
                let locked = Sandbox::create(id, setup, self.changes.clone());
                vacant.insert(locked.sandbox.clone());
                Ok(locked)
            }
        }
    }

    pub fn remove(&self, locked: &mut LockedSandbox) {
        let id = &locked.sandbox.id;
        locked.state.is_removed = true;
        let mut by_id = self.by_id.write();
        by_id.remove(id);
        let mut changes = self.changes.lock();
        changes.active.remove(id);
        changes.evicted.remove(id);
    }

    pub fn find(&self, id: &SandboxId) -> Result<Arc<Sandbox>> {
        self.by_id
            .read()
            .get(id)
            .cloned()
            .ok_or_else(|| not_found(id))
    }

    pub async fn lock(&self, id: &SandboxId) -> Result<LockedSandbox> {
        let locked = self.find(id)?.lock().await;
        if locked.state.is_removed {
            Err(not_found(id))
        } else {
            Ok(locked)
        }
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.read().values().cloned().collect()
    }

    /// Those that have a guest, or are evicted.
    pub fn active(&self) -> Vec<Arc<Sandbox>> {
        let ids = self.changes.lock().active.clone();
        ids.iter().filter_map(|id| self.find(id).ok()).collect()
    }

    pub fn evicted(&self) -> Vec<Arc<Sandbox>> {
        let ids = self.changes.lock().evicted.clone();
        ids.iter().filter_map(|id| self.find(id).ok()).collect()
    }
}

fn not_found(id: &SandboxId) -> anyhow::Error {
    Error::not_found(format!("sandbox {id} was not found")).into()
}
