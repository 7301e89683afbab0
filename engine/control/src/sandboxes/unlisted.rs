//! The guests that are in no list: warm spares, and the sandboxes of builds and jobs.
//!
//! Each is here from before it starts until it is gone or claimed, so that limits, volumes and grants know of it.

use std::collections::HashMap;

use aenv_node_api::SandboxId;
use parking_lot::Mutex;

use crate::{Grants, Profile};

#[derive(Default)]
pub(crate) struct Unlisted(Mutex<HashMap<SandboxId, Guest>>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Spare,
    /// A build's or a job's.
    Work,
    /// It is being killed.
    Leaving,
}

pub(crate) struct Guest {
    pub project: String,
    pub purpose: Purpose,
    pub volumes: Vec<String>,
    pub needs: Grants,
    /// A spare's, once it has been measured.
    pub memory_mib: Option<u64>,
}

impl Unlisted {
    pub(crate) fn add(&self, id: SandboxId, project: &str, purpose: Purpose, profile: &Profile) {
        let guest = Guest {
            project: project.to_owned(),
            purpose,
            volumes: profile.mounts.iter().map(|mount| mount.volume.clone()).collect(),
            needs: profile.needs.clone(),
            memory_mib: None,
        };
        self.0.lock().insert(id, guest);
    }

    /// Notes that a guest is being killed, if it has that purpose.
    pub(crate) fn dismiss(&self, id: &SandboxId, purpose: Purpose) {
        if let Some(guest) = self.0.lock().get_mut(id).filter(|guest| guest.purpose == purpose) {
            guest.purpose = Purpose::Leaving;
        }
    }

    /// Forgets a guest, if it has that purpose.
    pub(crate) fn remove(&self, id: &SandboxId, purpose: Purpose) {
        let mut guests = self.0.lock();
        if guests.get(id).is_some_and(|guest| guest.purpose == purpose) {
            guests.remove(id);
        }
    }

    pub(crate) fn select<T>(&self, pick: impl Fn(&SandboxId, &Guest) -> Option<T>) -> Vec<T> {
        self.0.lock().iter().filter_map(|(id, guest)| pick(id, guest)).collect()
    }

    pub(crate) fn memory_mib(&self, id: &SandboxId) -> Option<u64> {
        self.0.lock().get(id)?.memory_mib
    }

    pub(crate) fn note_memory(&self, id: &SandboxId, mib: u64) {
        if let Some(guest) = self.0.lock().get_mut(id) {
            guest.memory_mib = Some(mib);
        }
    }
}
