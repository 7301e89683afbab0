//! The local node: the lifecycle of the sandboxes on one host.
//!
//! The journal names every sandbox and snapshot that was acknowledged. Whatever else a crash leaves on the host has no
//! owner, and the next start removes it.

#![forbid(unsafe_code)]

mod admission;
mod agents;
mod archive;
mod calls;
mod capture;
mod cost;
mod error;
mod eviction;
mod exported;
mod fingerprint;
mod home;
mod host;
mod integrity;
mod journal;
mod launch;
mod memory;
mod pressure;
mod published;
mod recovery;
mod room;
mod sandbox;
mod snapshots;
mod storage;
mod sync;
mod verify;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_backend::Backend;
pub use aenv_backend::Platform;
use aenv_image::{Images, ImagesConfig};
use aenv_node_api::{NodeInfo, SandboxId, SandboxStatus, SnapshotId};
pub use aenv_volume::VolumeSize;
use aenv_volume::Volumes;
use anyhow::Result;
use parking_lot::RwLock;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Admission;
pub use crate::admission::Capacity;
use crate::eviction::Evictions;
pub use crate::exported::Exported;
pub use crate::host::{Host, Layout};
use crate::journal::Journal;
pub use crate::journal::read_manifests;
use crate::memory::Gauge;
use crate::sandbox::Sandbox;
use crate::snapshots::Snapshot;
use crate::storage::Storage;

/// How long a stop waits for the operations in flight.
const DRAIN: Duration = Duration::from_secs(60);

/// How many starts are worth running at once. A start also waits, on the kernel's locks and on its helpers.
pub fn parallelism() -> usize {
    2 * std::thread::available_parallelism().map_or(1, usize::from)
}

pub struct Config {
    /// Why this backend was chosen.
    pub reason: String,
    pub images: ImagesConfig,
    /// How long envd may stay silent before its sandbox counts as hung.
    pub hang_timeout: Duration,
    pub capacity: Capacity,
    /// The free disk below which it counts as short. By default a twentieth of the disk, up to 10 GiB.
    pub min_free_bytes: Option<u64>,
    pub volume_size: VolumeSize,
}

/// A handle: clones share one state.
#[derive(Clone)]
pub struct LocalNode(Arc<Shared>);

struct Shared {
    host: Host,
    backend: Arc<dyn Backend>,
    info: NodeInfo,
    platform: Platform,
    admission: Admission,
    evictions: Evictions,
    journal: Journal,
    storage: Storage,
    images: Images,
    volumes: Volumes,
    sandboxes: RwLock<HashMap<SandboxId, Arc<Sandbox>>>,
    snapshots: RwLock<HashMap<SnapshotId, Arc<Snapshot>>>,
    deaths: broadcast::Sender<SandboxStatus>,
    hang_timeout: Duration,
    min_free_bytes: Option<u64>,
    operations: TaskTracker,
    stopping: CancellationToken,
}

impl LocalNode {
    /// Adopts the guests that an earlier server left running, and removes what nobody owns.
    pub async fn open(config: Config, host: Host, backend: Arc<dyn Backend>) -> Result<Self> {
        let layout = Layout(host.home.clone());
        let platform = Platform::of_host(backend.kind())?;
        let journal = Journal::open(&layout.journal()).await?;
        let shared = Arc::new(Shared {
            info: NodeInfo {
                backend: backend.kind(),
                reason: config.reason,
                runtime: format!("{}, for {}", backend.runtime(), platform.label()),
                parallelism: parallelism(),
            },
            platform,
            admission: Admission::new(config.capacity, &host.home, Gauge::new(&host.cgroups)),
            evictions: Evictions::default(),
            storage: Storage::new(host.store.clone(), host.parts.clone(), backend.clone(), journal.clone()),
            journal,
            images: Images::new(host.store.clone(), config.images)?,
            volumes: Volumes::open(layout.volumes(), config.volume_size)?,
            sandboxes: RwLock::default(),
            snapshots: RwLock::default(),
            deaths: broadcast::channel(1024).0,
            hang_timeout: config.hang_timeout,
            min_free_bytes: config.min_free_bytes,
            operations: TaskTracker::new(),
            stopping: CancellationToken::new(),
            host,
            backend,
        });
        shared.recover().await?;
        shared.volumes.mount_all().await;
        if let Some((bucket, folder)) = shared.images.bucket().cloned().zip(shared.backend.agents()) {
            std::thread::spawn(move || {
                if let Err(error) = agents::upload_earlier(&bucket, &folder) {
                    tracing::warn!(%error, "cannot put earlier releases' envd in the object store");
                }
            });
        }
        layout.note_backend(shared.info.backend);
        tokio::spawn(shared.stopping.clone().run_until_cancelled_owned(shared.clone().patrol()));
        tokio::spawn(shared.stopping.clone().run_until_cancelled_owned(shared.clone().watch_memory()));
        tokio::spawn(shared.stopping.clone().run_until_cancelled_owned(shared.clone().watch_evicted()));
        Ok(Self(shared))
    }

    /// Finishes the operations in flight. Unless a guest still runs, it also releases all that the home holds on the host.
    pub async fn close(&self) -> Result<()> {
        let shared = &self.0;
        shared.stopping.cancel();
        shared.operations.close();
        let drained = tokio::time::timeout(DRAIN, shared.operations.wait()).await.is_ok();
        if drained && !shared.all().iter().any(|sandbox| sandbox.is_running()) {
            shared.backend.shutdown().await?;
            let unmounted = shared.volumes.unmount_all().await;
            shared.host.release().await?;
            unmounted?;
        }
        shared.journal.close().await;
        Ok(())
    }
}
