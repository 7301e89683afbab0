//! What control may ask of a node: the [`Node`] trait and its serialisable [`Call`]s.
//!
//! A node owns the sandboxes, snapshots and volumes of one host, and alone decides what state a sandbox is in. It knows
//! them by ids that the caller chose, and knows nothing of names, tokens, pools or expiry. Every operation finishes even
//! if its future is dropped.

#![forbid(unsafe_code)]

mod call;
mod disk;
mod health;
mod id;
mod image;
mod listeners;
mod locks;
mod published;
mod route;
mod sandbox;
mod snapshot;
mod tenant;

use std::pin::Pin;

use aenv_model::{BackendKind, Result};
use async_trait::async_trait;
use axum::body::Body;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

pub use crate::call::*;
pub use crate::disk::*;
pub use crate::health::*;
pub use crate::id::{SandboxId, SnapshotId, VolumeId};
pub use crate::image::*;
pub use crate::listeners::Listeners;
pub use crate::locks::{Lock, Locks};
pub use crate::published::*;
pub use crate::route::{Route, RouteHeader};
pub use crate::sandbox::*;
pub use crate::snapshot::*;
pub use crate::tenant::Tenant;

#[async_trait]
pub trait Node: Traffic + Health {
    fn info(&self) -> &NodeInfo;

    async fn call(&self, call: Call) -> Result<Answer>;

    /// Every new status from now on, in order. A sandbox that is killed or fails to start gets no last one.
    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus>;

    /// Turns an image into a snapshot without memory.
    async fn import_image(&self, request: ImportImage, progress: Progress)
    -> Result<ImportedImage>;

    /// Serves E2B's volume content calls. The URI is `/file`, `/dir` or `/path` with its query.
    /// `/changed?path=/` is ours, and gives the nanoseconds since 1970 at which anything in the volume last changed.
    async fn volume_content(
        &self,
        volume: VolumeId,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>>;
}

impl dyn Node {
    pub async fn ask<R: Request>(&self, request: R) -> Result<R::Answer> {
        R::read(self.call(request.into()).await?)
    }
}

/// The ways into a sandbox.
#[async_trait]
pub trait Traffic: Send + Sync + 'static {
    /// Sends one request to envd, streaming both ways. It waits out a capture, and streams survive one. In a group,
    /// the header `aenv-service` says whose envd.
    async fn envd(
        &self,
        sandbox: SandboxId,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>>;
    /// Opens a TCP connection to a port of the sandbox, its loopback included, or of that service of its group.
    async fn dial(
        &self,
        sandbox: SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> Result<Connection>;
}

/// What a node in the same process can tell at once. A cluster's nodes settle these by themselves.
pub trait Health: Send + Sync + 'static {
    /// Each asks for a spare to be killed, and is told whether there was one.
    fn memory_shortages(&self) -> Option<mpsc::UnboundedReceiver<oneshot::Sender<bool>>> {
        None
    }

    /// Whether a start or [`Verify`] has found the snapshot damaged.
    fn is_damaged(&self, _snapshot: &SnapshotId) -> bool {
        false
    }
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
    /// Changes whenever memory captured from now on would differ: the backend, envd, the guest kernel, the platform.
    pub runtime: String,
    /// How many starts are worth running at once.
    pub parallelism: usize,
    /// The sandbox that builds a Dockerfile. Absent where the host has a builder of its own.
    #[serde(default)]
    pub builder: Option<aenv_model::Machine>,
}
