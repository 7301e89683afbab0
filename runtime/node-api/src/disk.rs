//! How full a node's disk is, and who has filled it.

use std::collections::BTreeMap;

use aenv_model::{Error, Project};
use serde::{Deserialize, Serialize};

use crate::{SandboxId, SnapshotId, VolumeId};

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskSpace {
    pub total: u64,
    /// Above the reserve that starts need.
    pub free: u64,
}

/// Whose the snapshots and volumes are. A node knows that only of sandboxes and imports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeasureDisk {
    pub snapshots: Vec<(Project, SnapshotId)>,
    pub volumes: Vec<(Project, VolumeId)>,
    /// A disk is measured only if no more than one part in this many of it is free.
    pub free_parts: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskUse {
    pub space: DiskSpace,
    pub by_owner: BTreeMap<Project, Holdings>,
}

/// In bytes. What several of an owner's things share counts once, and what several owners share counts for each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holdings {
    /// With images, and imports that are under way.
    pub snapshots: u64,
    /// What sandboxes hold beyond the snapshots.
    pub sandboxes: u64,
    pub volumes: u64,
    /// For each sandbox that runs: the size of all that it can write to.
    pub writable: BTreeMap<SandboxId, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StopImports {
    pub tenant: Project,
    /// What each fails with.
    pub error: Error,
}

impl DiskSpace {
    pub fn has_at_most_one_part_free(self, parts: u64) -> bool {
        self.free.saturating_mul(parts) <= self.total
    }
}
