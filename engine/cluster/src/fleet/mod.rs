//! Many nodes as one [`Node`](aenv_node_api::Node): where each sandbox is, and getting snapshots to where they are needed.
//!
//! Every snapshot but a fork's, and every pause, is in the object store before it is acknowledged. A running sandbox
//! has no copy, so it is never started a second time: it is lost with its node.

mod bucket;
mod calls;
mod choice;
mod drain;
mod launch;
mod member;
mod members;
mod readers;
mod record;
mod sandboxes;
mod snapshots;
mod state;
mod volumes;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_image::Bucket;
use aenv_node_api::NodeInfo;
use parking_lot::{Mutex, MutexGuard};
use sqlx::AnyPool;

pub use self::drain::Drain;
use self::launch::Launcher;
pub use self::members::Members;
use self::sandboxes::Sandboxes;
use self::snapshots::Snapshots;
use self::state::FleetState;
use self::volumes::Volumes;
use crate::database::{Query, is_outage};
use crate::protocol::NodeRecord;
use crate::remote::Leadership;
use crate::trust::Trust;

/// Control fixes its bound on starts when it opens, and nodes may join later. Each node has its own bound as well.
const LEAST_PARALLELISM: usize = 64;

pub struct Config {
    pub database: AnyPool,
    pub trust: Arc<Trust>,
    pub bucket: Bucket,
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

/// Each part uses only those above it here. A handle: clones share one state.
///
/// Locks are taken in this order: a sandbox's, the state, and then those of a member.
#[derive(Clone)]
pub struct Fleet {
    shared: Arc<Shared>,
    volumes: Volumes,
    sandboxes: Sandboxes,
    snapshots: Snapshots,
    launcher: Launcher,
    pub members: Members,
}

pub struct Shared {
    config: Config,
    info: NodeInfo,
    state: Mutex<FleetState>,
    collecting: tokio::sync::Mutex<()>,
}

impl Fleet {
    /// Returns once every node has answered under this scheduler's epoch, or has had its time.
    pub async fn open(config: Config) -> anyhow::Result<Self> {
        let info = describe(&config).await?;
        let shared = Arc::new(Shared {
            config,
            info,
            state: Mutex::default(),
            collecting: Default::default(),
        });
        let volumes = Volumes {
            shared: shared.clone(),
        };
        let sandboxes = Sandboxes::new(shared.clone());
        let snapshots = Snapshots {
            shared: shared.clone(),
            sandboxes: sandboxes.clone(),
            deletions: Default::default(),
        };
        let launcher = Launcher {
            shared: shared.clone(),
            sandboxes: sandboxes.clone(),
            snapshots: snapshots.clone(),
        };
        let members = Members {
            shared: shared.clone(),
            sandboxes: sandboxes.clone(),
            snapshots: snapshots.clone(),
        };
        let joined = members.read().await?;
        snapshots.load().await?;
        volumes.load().await?;
        sandboxes.load().await?;
        members.look_after_parked().await?;
        joined.into_iter().for_each(|member| members.follow(member));
        tokio::spawn(members.clone().keep());
        let began = std::time::Instant::now();
        while shared
            .state()
            .nodes
            .iter()
            .any(|entry| entry.is_awaited(began.elapsed() > shared.config.patience()))
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(Self {
            shared,
            volumes,
            sandboxes,
            snapshots,
            launcher,
            members,
        })
    }

    pub async fn until_writable(&self) {
        let _ = self.shared.database().acquire().await;
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, FleetState> {
        self.state.lock()
    }

    fn database(&self) -> &AnyPool {
        &self.config.database
    }

    /// Runs a statement that may run twice, as it does if an outage cuts the first attempt short.
    async fn write<'a>(&self, statement: impl Fn() -> Query<'a>) -> aenv_model::Result<()> {
        loop {
            match statement().execute(self.database()).await {
                Err(error) if is_outage(&error) => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                outcome => return outcome.map(drop).map_err(Into::into),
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
        let read = |(record, lost): &(String, bool)| {
            Some((serde_json::from_str::<NodeRecord>(record).ok()?, *lost))
        };
        let nodes: Vec<_> = rows.iter().filter_map(read).collect();
        if let Some((first, _)) = nodes.first() {
            let parallelism: usize = nodes
                .iter()
                .filter(|(_, lost)| !lost)
                .map(|(node, _)| node.info.parallelism)
                .sum();
            return Ok(NodeInfo {
                parallelism: parallelism.max(LEAST_PARALLELISM),
                ..first.info.clone()
            });
        }
        if !has_said {
            has_said = true;
            tracing::info!("waiting for the first node to join");
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
