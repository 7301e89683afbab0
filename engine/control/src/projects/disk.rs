//! Refusing the projects that hold more than their share of the disk. [`DiskShares`](crate::DiskShares) says which do.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Project;
use parking_lot::{Mutex, RwLock};

use super::Projects;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct DiskState {
    /// By owner.
    pub excesses: RwLock<HashMap<Project, Excess>>,
    /// The bytes so far of each owner's transfers.
    pub incoming: Mutex<HashMap<Project, u64>>,
}

#[derive(Clone)]
pub(crate) struct Excess {
    pub refusal: Error,
    /// Its sandboxes may no longer write either.
    pub is_severe: bool,
}

/// A transfer to the disk, which counts as held by its project until it is dropped.
pub struct Incoming {
    projects: Arc<Projects>,
    owner: Project,
    bytes: u64,
}

impl Incoming {
    /// Call it before each write.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.projects.check_disk_share(&self.owner)?;
        self.bytes += bytes as u64;
        let mut incoming = self.projects.disk.incoming.lock();
        *incoming.entry(self.owner.clone()).or_default() += bytes as u64;
        Ok(())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(bytes) = self.projects.disk.incoming.lock().get_mut(&self.owner) {
            *bytes -= self.bytes;
        }
    }
}

impl Projects {
    /// For a request that stores something. It is one lookup in memory.
    pub fn check_disk_share(&self, project: &Project) -> Result<()> {
        self.excess(project).map_or(Ok(()), |it| Err(it.refusal))
    }

    /// A resume is how a project rescues its files, so it is refused only once the sandbox would be paused again.
    pub(crate) fn check_may_write(&self, project: &Project) -> Result<()> {
        let severe = self.excess(project).filter(|it| it.is_severe);
        severe.map_or(Ok(()), |it| Err(it.refusal))
    }

    pub fn incoming(self: &Arc<Self>, project: &Project) -> Incoming {
        Incoming {
            projects: self.clone(),
            owner: project.owner(),
            bytes: 0,
        }
    }

    fn excess(&self, project: &Project) -> Option<Excess> {
        self.disk.excesses.read().get(&project.owner()).cloned()
    }
}
