//! What control may ask of a node: the [`Node`] trait and its serialisable requests.
//!
//! A node owns the sandboxes, snapshots and volumes of one host. It knows them by ids that the caller chose, and knows
//! nothing of names, projects, tokens, pools or expiry. Every operation finishes even if its future is dropped.

#![forbid(unsafe_code)]

mod error;
mod health;
mod id;
mod image;
mod published;
mod sandbox;
mod snapshot;
mod tenant;

use std::pin::Pin;

use async_trait::async_trait;
use axum::body::Body;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{broadcast, mpsc};

pub use crate::error::{Error, ErrorKind, Fault, Remedy, Result};
pub use crate::health::*;
pub use crate::id::{SandboxId, SnapshotId, VolumeId};
pub use crate::image::*;
pub use crate::published::*;
pub use crate::sandbox::*;
pub use crate::snapshot::*;
pub use crate::tenant::Tenant;

#[async_trait]
pub trait Node: Send + Sync + 'static {
    async fn info(&self) -> Result<NodeInfo>;

    /// The digest that a source stands for now. Cheap: it reads manifests, never layers.
    async fn resolve_image(&self, source: ImageSource) -> Result<String>;
    /// Turns an image into a snapshot without memory.
    async fn import_image(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage>;

    /// Starts a sandbox, and returns once the fork contract holds. On failure nothing is left.
    async fn start(&self, request: Start) -> Result<()>;
    /// Changes a running sandbox, as when a warm one is claimed. With nothing to change it costs nothing.
    async fn configure(&self, request: Configure) -> Result<()>;
    /// Takes a snapshot. The sandbox stays as it was, running or paused, whether or not that works.
    async fn capture(&self, request: Capture) -> Result<SnapshotInfo>;
    /// Captures the sandbox privately and stops it. If the capture fails it keeps running.
    async fn pause(&self, sandbox: SandboxId, memory: bool) -> Result<()>;
    async fn resume(&self, request: Resume) -> Result<()>;
    /// Replaces a running or paused sandbox's state with a snapshot's, under the same id. It runs afterwards.
    async fn rollback(&self, request: Start) -> Result<()>;
    /// Ends a sandbox in any state and forgets it. Returns once nothing of it is left.
    async fn kill(&self, sandbox: SandboxId) -> Result<()>;

    async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxStatus>;
    async fn sandboxes(&self) -> Result<Vec<SandboxStatus>>;
    /// Recent samples, oldest first, the last one fresh if the sandbox runs.
    async fn usage(&self, sandbox: SandboxId) -> Result<Vec<Usage>>;
    /// Sandboxes that stopped without being asked to. They stay listed as stopped until killed.
    fn deaths(&self) -> broadcast::Receiver<SandboxStatus>;

    async fn snapshot(&self, snapshot: SnapshotId) -> Result<SnapshotInfo>;
    async fn snapshots(&self) -> Result<Vec<SnapshotInfo>>;
    /// Forgets a snapshot. Sandboxes and snapshots that came from it are untouched.
    async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()>;

    /// Copies a snapshot to the object store, in place of any under that name. Gives the bytes that were uploaded.
    async fn publish(&self, request: Publish) -> Result<u64>;
    async fn unpublish(&self, publication: Publication) -> Result<()>;
    /// Makes a published snapshot one of this node's, and gives its notes. Absent if there is none, or no object store.
    async fn fetch_published(&self, publication: Publication, snapshot: SnapshotId) -> Result<Option<String>>;

    /// How many bytes of disk the node would have to free to have its reserve.
    async fn shortfall(&self) -> Result<u64>;
    /// Makes up for a shortfall as far as it can, from what can be fetched again.
    async fn make_room(&self) -> Result<()>;

    /// What the node does for lack of memory. Absent where it settles that by itself, and no status shows it.
    fn memory_events(&self) -> Option<mpsc::UnboundedReceiver<MemoryEvent>> {
        None
    }

    /// Whether a start or [`Self::verify`] has found the snapshot damaged.
    fn is_damaged(&self, _snapshot: &SnapshotId) -> bool {
        false
    }
    /// Reads all that is stored, and compares it with its checksums.
    async fn verify(&self) -> Result<Verified> {
        let message = "only a server on one host can be verified: a cluster's nodes check each snapshot before use";
        Err(Error::new(ErrorKind::Invalid, message))
    }

    async fn create_volume(&self, volume: VolumeId) -> Result<()>;
    async fn delete_volume(&self, volume: VolumeId) -> Result<()>;
    /// Serves E2B's volume content calls. The URI is `/file`, `/dir` or `/path` with its query.
    /// `/changed?path=/` is ours, and gives the nanoseconds since 1970 at which anything in the volume last changed.
    async fn volume_content(&self, volume: VolumeId, request: http::Request<Body>) -> Result<http::Response<Body>>;

    /// Sends one request to envd, streaming both ways. It waits out a capture, and streams survive one.
    async fn envd(&self, sandbox: SandboxId, request: http::Request<Body>) -> Result<http::Response<Body>>;
    /// Opens a TCP connection to a port of the sandbox, its loopback included.
    async fn dial(&self, sandbox: SandboxId, port: u16) -> Result<Connection>;
}

/// Lines for a person who is waiting.
pub type Progress = mpsc::UnboundedSender<String>;

pub type Connection = Pin<Box<dyn Duplex>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub backend: BackendKind,
    /// Why this backend was chosen.
    pub reason: String,
    /// Changes whenever memory captured from now on would differ: the backend, envd, the guest kernel.
    pub runtime: String,
    /// How many starts are worth running at once.
    pub parallelism: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Firecracker,
    Container,
}

impl std::fmt::Display for BackendKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Container => "container",
        })
    }
}
