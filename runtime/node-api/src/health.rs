//! What a node finds wrong with what it stores.

use serde::{Deserialize, Serialize};

use crate::{SandboxId, SnapshotId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    /// How many layers and parts were read.
    pub checked: usize,
    pub damage: Vec<Damage>,
}

/// A layer or a part that is not as it was stored, and what stands on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Damage {
    pub path: String,
    /// What follows the path in a sentence.
    pub problem: String,
    pub snapshots: Vec<SnapshotId>,
    pub sandboxes: Vec<SandboxId>,
}
