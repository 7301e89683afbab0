//! The local node: the lifecycle of the sandboxes on one host.
//!
//! The journal names every sandbox and snapshot that was acknowledged. Whatever else a crash leaves on the host has no
//! owner, and the next start removes it.

#![forbid(unsafe_code)]

mod admission;
mod agents;
mod archive;
mod assemble;
mod bucket;
mod calls;
mod capture;
mod cost;
mod error;
mod eviction;
mod export;
mod fingerprint;
mod guest;
mod guests;
mod holdings;
mod home;
mod host;
mod imports;
mod integrity;
mod journal;
mod launch;
mod links;
mod member;
mod memory;
mod moves;
mod pressure;
mod published;
mod recovery;
mod room;
mod sampling;
mod sandbox;
mod shares;
mod snapshots;
mod storage;
mod sync;
mod table;
mod take;
mod upstream;
mod verify;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use aenv_backend::Backend;
use aenv_image::{Images, ImagesConfig};
use aenv_model::Platform;
use aenv_node_api::NodeInfo;
use aenv_volume::Volumes;
pub use aenv_volume::{SharedVolumes, VolumeSize};
use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Admission;
pub use crate::admission::Capacity;
pub use crate::bucket::{ROOTS, collect_bucket};
use crate::eviction::Evictions;
use crate::guests::Guests;
pub use crate::host::{Host, Layout};
use crate::journal::Journal;
pub use crate::journal::read_manifests;
use crate::memory::MemoryReader;
pub use crate::moves::Exported;
use crate::shares::Shares;
use crate::snapshots::Snapshots;
use crate::table::Table;
use crate::volumes::AllVolumes;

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
    pub shared_volumes: Option<SharedVolumes>,
}

/// A handle: clones share one state.
#[derive(Clone)]
pub struct LocalNode(Arc<Shared>);

struct Shared {
    info: NodeInfo,
    guests: Arc<Guests>,
    snapshots: Arc<Snapshots>,
    min_free_bytes: Option<u64>,
    stopping: CancellationToken,
}

impl LocalNode {
    /// Adopts the guests that an earlier server left running, and removes what nobody owns.
    pub async fn open(config: Config, host: Host, backend: Arc<dyn Backend>) -> Result<Self> {
        let layout = Layout(host.home.clone());
        let cpuinfo =
            std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
        let platform = Platform::read(&cpuinfo, aenv_backend::page_bytes(), backend.kind());
        let info = NodeInfo {
            backend: backend.kind(),
            reason: config.reason,
            runtime: format!("{}, for {}", backend.runtime(), platform.label()),
            parallelism: parallelism(),
            builder: (!config.images.has_host_builder()).then(imports::builder_machine),
        };
        let journal = Journal::open(&layout.journal()).await?;
        let images = Images::new(host.store.clone(), config.images)?;
        let snapshots = Arc::new(Snapshots::new(
            host.clone(),
            backend.clone(),
            platform,
            images,
            journal.clone(),
        ));
        let guests = Arc::new(Guests {
            admission: Admission::new(
                config.capacity,
                &host.home,
                MemoryReader::new(&host.cgroups),
            ),
            evictions: Evictions::default(),
            snapshots: snapshots.clone(),
            volumes: AllVolumes {
                own: Volumes::open(layout.volumes(), config.volume_size)?,
                shared: config.shared_volumes,
            },
            shares: Arc::new(Shares::open(
                layout.shares(),
                host.block.clone(),
                host.store.clone(),
            )?),
            table: Table::default(),
            operations: TaskTracker::new(),
            journal,
            host,
            backend,
        });
        recovery::recover(&guests).await?;
        guests.volumes.own.mount_all().await;
        layout.note_backend(info.backend);
        if let Some((bucket, folder)) = snapshots
            .images
            .bucket()
            .cloned()
            .zip(guests.backend.agents())
        {
            std::thread::spawn(move || {
                if let Err(error) = agents::upload_earlier(&bucket, &folder) {
                    tracing::warn!(%error, "cannot put earlier releases' envd in the object store");
                }
            });
        }
        let stopping = CancellationToken::new();
        upstream::listen(&guests, &stopping).await?;
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(sampling::sample_forever(
                    guests.clone(),
                    config.hang_timeout,
                )),
        );
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(pressure::watch_memory(guests.clone())),
        );
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(guests.clone().watch_evicted()),
        );
        Ok(Self(Arc::new(Shared {
            info,
            guests,
            snapshots,
            min_free_bytes: config.min_free_bytes,
            stopping,
        })))
    }

    /// Finishes the operations in flight. Unless a guest still runs, it also releases all that the home holds on the host.
    pub async fn close(&self) -> Result<()> {
        let guests = &self.0.guests;
        self.0.stopping.cancel();
        guests.operations.close();
        let drained = tokio::time::timeout(DRAIN, guests.operations.wait())
            .await
            .is_ok();
        if drained
            && !guests
                .table
                .active()
                .iter()
                .any(|sandbox| sandbox.has_guest())
        {
            guests.backend.shutdown().await?;
            let unmounted = guests.volumes.own.unmount_all().await;
            guests.host.release().await?;
            unmounted?;
        }
        guests.journal.close().await;
        Ok(())
    }
}
