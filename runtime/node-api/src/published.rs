use aenv_model::Project;
use serde::{Deserialize, Serialize};

use crate::SnapshotId;

/// What a snapshot is published as. Nodes that share an object store share these.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Publication {
    pub project: Project,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publish {
    pub snapshot: SnapshotId,
    pub publication: Publication,
    /// The caller's own, given back to whoever fetches it.
    pub notes: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FetchPublished {
    pub publication: Publication,
    pub snapshot: SnapshotId,
}
