//! What the other roles say to a node.
//!
//! | Under `/v1` | Takes | Gives |
//! |---|---|---|
//! | `call` | an [`Order`] | its answer, as JSON |
//! | `import` | a line with an `ImportImage`, then the file that its source names | a line for each [`Importing`] |
//! | `envd/{sandbox}/…`, `volume/{volume}/…` | any request | its response |
//! | `dial/{sandbox}/{port}` | an upgrade | the connection |
//! | `database` | nothing | whether the node reaches the database. Other nodes ask this |
//! | `blob` | a [`BlobRead`] | the bytes. Other nodes ask this |
//!
//! A cluster is upgraded one role at a time, so each build must understand the one before it, and be understood by it.
//! Give a new field a default, and send a new order only where its refusal does no harm.

use aenv_image::Wanted;
use aenv_model::{Platform, Result};
use aenv_node::Exported;
use aenv_node_api::*;
use serde::{Deserialize, Serialize};

pub const PREFIX: &str = "/v1/";
pub const SECRET: &str = "aenv-cluster-secret";
/// On a node's request to a gateway.
pub const JOIN_TOKEN: &str = "aenv-cluster-join-token";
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
        /// Where to read `published` from, nearest first, before the object store. With none, others may read from it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        neighbours: Option<Vec<NodeAt>>,
    },
    /// Answers with a [`Report`] at once if there is urgent news since that one, or else after a short while.
    Watch {
        since: Option<u64>,
    },
    Transfer(Transfer),
}

/// What only a node of a cluster is asked.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant)]
pub enum Transfer {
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
    /// Lets go, in the object store, of what the node no longer has.
    ReleaseHolds,
    CreateSharedVolume(VolumeId),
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
            neighbours: None,
        }
    }
}

impl From<Transfer> for Order {
    fn from(transfer: Transfer) -> Self {
        Self::Transfer(transfer)
    }
}

/// How one node reaches another.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeAt {
    pub epoch: i64,
    pub address: String,
}

#[derive(Serialize, Deserialize)]
pub struct BlobRead {
    pub wanted: Wanted,
    /// Whom to ask in turn, if the node lacks the bytes.
    pub neighbours: Vec<NodeAt>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub id: u64,
    /// The report that this one amends. Without one, `changed` has every sandbox.
    pub since: Option<u64>,
    pub changed: Vec<SandboxStatus>,
    pub gone: Vec<SandboxId>,
    pub disks: Vec<DiskSpace>,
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
    /// Equal on nodes that see the same shared volumes.
    #[serde(default)]
    pub shared_volumes: Option<String>,
    /// Why the object store does not let it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bucket_refusal: Option<String>,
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

/// How the names under which a cluster's nodes hold things in the object store begin. A home's id follows.
pub fn holders_prefix(trust: &crate::trust::Trust) -> String {
    format!("node-{}-", trust.label())
}
