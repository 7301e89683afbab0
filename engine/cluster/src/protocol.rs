//! What the scheduler and the gateways say to a node.
//!
//! | Under `/v1` | Takes | Gives |
//! |---|---|---|
//! | `call` | an [`Order`] | its answer, as JSON |
//! | `import` | a line with an `ImportImage`, then the file that its source names | a line for each [`Importing`] |
//! | `envd/{sandbox}/…`, `volume/{volume}/…` | any request | its response |
//! | `dial/{sandbox}/{port}` | an upgrade | the connection |
//! | `database` | nothing | whether the node reaches the database. Other nodes ask this |

use aenv_model::{Platform, Result};
use aenv_node::Exported;
use aenv_node_api::*;
use serde::{Deserialize, Serialize};

pub const PREFIX: &str = "/v1/";
pub const SECRET: &str = "aenv-cluster-secret";
/// The lease that the caller believes the node to hold.
pub const NODE_EPOCH: &str = "aenv-cluster-node-epoch";
/// The caller's own lease. A gateway has none, and may only reach into sandboxes.
pub const SCHEDULER_EPOCH: &str = "aenv-cluster-scheduler-epoch";
/// Makes a scheduler's `/health` fail unless it leads.
pub const LEADER_ONLY: &str = "aenv-cluster-leader-only";
/// Marks a response as the node's own [`Error`](aenv_model::Error). With the status 503, nothing was done.
pub const REFUSAL: &str = "aenv-cluster-refusal";
/// Marks the refusal of a scheduler that has a successor.
pub const REPLACED: &str = "aenv-cluster-replaced";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant)]
pub enum Order {
    /// Answers with an [`Answer`]. If the node lacks the call's snapshot, it first loads `published`.
    Node {
        call: Call,
        published: Option<Exported>,
    },
    /// Answers with a [`Report`] once its count of changes is not this one, or after a short while.
    Watch {
        changes: Option<u64>,
    },
    CapturePaused {
        request: Capture,
        paused: Exported,
    },
    /// With the files of each service, in order.
    Assemble {
        request: Assemble,
        files: Vec<Exported>,
    },
    ExportSnapshot(SnapshotId),
    ExportPaused(SandboxId),
    /// Answers with those of these keys in the object store that name a layer which the node has.
    LayersAmong(Vec<String>),
    /// Replaces any sandbox of that id.
    ImportPaused {
        sandbox: SandboxId,
        paused: Exported,
    },
}

impl Order {
    pub fn node(request: impl Into<Call>, published: Option<Exported>) -> Self {
        Self::Node {
            call: request.into(),
            published,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// How often a sandbox has stopped, been evicted or ceased to be.
    pub changes: u64,
    pub sandboxes: Vec<SandboxStatus>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Importing {
    Line(String),
    Done(Box<Result<ImportedImage>>),
}

/// What a node says of itself in its row.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeRecord {
    pub info: NodeInfo,
    pub memory_mib: u64,
    pub object_store: String,
    /// Absent for a node of aenv 0.1.0.
    pub platform: Option<Platform>,
}

/// The file or folder that a source is read from.
pub fn path_of(source: &mut ImageSource) -> Option<&mut std::path::PathBuf> {
    match source {
        ImageSource::Registry { .. } | ImageSource::Debian { .. } => None,
        ImageSource::ForTenant { source, .. } => path_of(source),
        ImageSource::OciLayout {
            directory: path, ..
        }
        | ImageSource::OciArchive { file: path }
        | ImageSource::DockerArchive { file: path }
        | ImageSource::Dockerfile { context: path, .. } => Some(path),
    }
}
