//! Many nodes as one [`Node`](aenv_node_api::Node): where each sandbox is, and getting snapshots to where they are needed.
//!
//! Every snapshot but a fork's, and every pause, is in the object store before it is acknowledged. A running sandbox
//! has no copy, so it is never started a second time: it is lost with its node.

mod calls;
mod drain;
mod launch;
mod members;
mod parts;
mod sandboxes;
mod snapshots;
mod volumes;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_node_api::{NodeInfo, SandboxId, SandboxStatus, SnapshotId, VolumeId};
use http::HeaderValue;
use parking_lot::Mutex;
use sqlx::AnyPool;
use tokio::sync::broadcast;

use self::members::{Member, Seat};
use self::sandboxes::Placed;
use self::snapshots::Stored;
use crate::database::{Query, is_outage};
use crate::locks::Locks;
use crate::placement::Placement;
use crate::protocol::NodeRecord;
use crate::remote::Leadership;

/// Control fixes its bound on starts when it opens, and nodes may join later. Each node has its own bound as well.
const LEAST_PARALLELISM: usize = 64;

pub struct Config {
    pub database: AnyPool,
    pub secret: HeaderValue,
    pub leadership: Leadership,
    pub lease: Duration,
    pub object_store: String,
    /// A folder for temporary files.
    pub scratch: PathBuf,
}

impl Config {
    /// Long enough for a dead node's lease to end, and for that to be noticed.
    fn patience(&self) -> Duration {
        self.lease + Duration::from_secs(3)
    }
}

/// A handle: clones share one state.
#[derive(Clone)]
pub struct Fleet(Arc<Shared>);

struct Shared {
    config: Config,
    info: NodeInfo,
    books: Mutex<Books>,
    /// Held by whatever changes where a sandbox is, or whether it runs.
    turns: Locks,
    /// Read from when parts in the object store are counted on until the books say so. Written to delete some.
    parts: tokio::sync::RwLock<()>,
    deaths: broadcast::Sender<SandboxStatus>,
}

#[derive(Default)]
struct Books {
    placement: Placement,
    /// By [`NodeIndex`](crate::placement::NodeIndex).
    seats: Vec<Seat>,
    /// Why Kubernetes wants nothing new on a node, by name.
    barred: HashMap<String, &'static str>,
    sandboxes: HashMap<SandboxId, Placed>,
    snapshots: HashMap<SnapshotId, Arc<Stored>>,
    /// The name of each one's node.
    volumes: HashMap<VolumeId, String>,
}

impl Fleet {
    /// Returns once every node has answered under this scheduler's epoch, or has had its time.
    pub async fn open(config: Config) -> anyhow::Result<Self> {
        let info = describe(&config).await?;
        let (books, turns, parts) = Default::default();
        let fleet = Self(Arc::new(Shared { config, info, books, turns, parts, deaths: broadcast::channel(4096).0 }));
        let members = fleet.read_members().await?;
        fleet.load_snapshots().await?;
        fleet.load_volumes().await?;
        fleet.load_sandboxes().await?;
        members.into_iter().for_each(|member| fleet.follow(member));
        tokio::spawn(fleet.clone().keep_members());
        let began = std::time::Instant::now();
        while fleet.books().seats.iter().any(|seat| seat.is_awaited(began.elapsed() > fleet.0.config.patience())) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(fleet)
    }

    fn books(&self) -> parking_lot::MutexGuard<'_, Books> {
        self.0.books.lock()
    }

    fn database(&self) -> &AnyPool {
        &self.0.config.database
    }

    pub async fn until_writable(&self) {
        let _ = self.database().acquire().await;
    }

    /// Runs a statement that may run twice, as it does if an outage cuts the first attempt short.
    async fn write<'a>(&self, statement: impl Fn() -> Query<'a>) -> aenv_model::Result<()> {
        loop {
            match statement().execute(self.database()).await {
                Err(error) if is_outage(&error) => tokio::time::sleep(Duration::from_millis(250)).await,
                outcome => return outcome.map(drop).map_err(catalog),
            }
        }
    }
}

/// The backend is that of the oldest member, so a new cluster waits for its first node.
async fn describe(config: &Config) -> anyhow::Result<NodeInfo> {
    let mut has_said = false;
    loop {
        let query = sqlx::query_as("SELECT record, lost FROM cluster_nodes ORDER BY lost, epoch");
        let rows: Vec<(String, bool)> = query.fetch_all(&config.database).await?;
        let read = |(record, lost): &(String, bool)| Some((serde_json::from_str::<NodeRecord>(record).ok()?, *lost));
        let nodes: Vec<_> = rows.iter().filter_map(read).collect();
        if let Some((first, _)) = nodes.first() {
            let parallelism: usize =
                nodes.iter().filter(|(_, lost)| !lost).map(|(node, _)| node.info.parallelism).sum();
            return Ok(NodeInfo { parallelism: parallelism.max(LEAST_PARALLELISM), ..first.info.clone() });
        }
        if !std::mem::replace(&mut has_said, true) {
            tracing::info!("waiting for the first node to join");
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

fn catalog(error: impl Into<aenv_model::Error>) -> aenv_model::Error {
    crate::internal(error.into())
}
