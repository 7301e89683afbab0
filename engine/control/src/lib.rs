//! Control: projects, names, sandboxes and pools, on top of a [`Node`].
//!
//! The node says what state a sandbox is in. Control knows whose it is, and decides what happens to it next.
//!
//! The catalog is written before a change is acknowledged and read only at start: every lookup is from memory.
//! Operations run in tasks of their own, so they finish even if the caller hangs up.

#![forbid(unsafe_code)]

mod admission;
mod catalog;
mod changes;
mod disk_shares;
mod history;
mod keys;
mod launcher;
pub mod metrics;
mod model;
mod names;
mod pools;
mod projects;
mod queues;
mod remains;
mod sandbox;
mod sandboxes;
mod snapshots;
mod starts;
mod table;
mod tasks;
mod volumes;

use std::path::PathBuf;
use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{Node, NodeInfo, Traffic};
use tokio_util::sync::CancellationToken;

use crate::admission::Admission;
pub use crate::catalog::{Catalog, catalog_options};
pub use crate::changes::{Changes, Revisions, Topic};
pub use crate::disk_shares::DiskShares;
pub use crate::history::{Event, Phase};
pub use crate::keys::{ADMIN_KEY_ID, KeyInfo, Keys, same_secret};
use crate::launcher::Launcher;
pub use crate::model::*;
pub use crate::names::{BuildRequest, BuildRequests, Names, split_reference};
pub use crate::pools::{PoolStatus, Pools, SpareStatus};
pub use crate::projects::{BuildPermit, Incoming, Projects, SecretUse};
use crate::queues::Queues;
pub use crate::sandbox::*;
pub use crate::sandboxes::{Commands, Connect, Relocated, Relocation, Sandboxes, ShutDown, Visit};
pub use crate::snapshots::{Collected, Held, Holder, SnapshotRef, Snapshots};
pub use crate::starts::{MAX_FORKS, Starts, WorkOptions, WorkSandbox};
use crate::table::Table;
pub use crate::table::{Cursor, PageQuery, Tally};
use crate::tasks::Tasks;
pub use crate::volumes::{VolumeUse, Volumes};

#[derive(Clone, Default)]
pub struct Config {
    pub home: PathBuf,
    /// Refuse to run on anything but microVMs.
    pub require_vm: bool,
    /// The administrator's key, in place of the one in the home.
    pub api_key: Option<String>,
    /// Private ranges that are open to every sandbox, and so need no grant.
    pub open_ranges: Vec<ipnet::Ipv4Net>,
    /// The templates that every project has.
    pub built_in: Vec<String>,
}

/// The parts of control. Each uses only those above it here. A handle: clones share one state.
#[derive(Clone)]
pub struct Control {
    pub info: Arc<NodeInfo>,
    pub traffic: Arc<dyn Traffic>,
    pub keys: Arc<Keys>,
    pub projects: Arc<Projects>,
    pub snapshots: Arc<Snapshots>,
    pub volumes: Arc<Volumes>,
    pub names: Arc<Names>,
    pub pools: Arc<Pools>,
    pub sandboxes: Arc<Sandboxes>,
    pub starts: Arc<Starts>,
    pub disk_shares: Arc<DiskShares>,
    queues: Queues,
    tasks: Tasks,
}

impl Control {
    /// Adopts the node's sandboxes, removes what nobody owns and starts filling the pools. Nobody else may write
    /// control's tables meanwhile. The caller is to answer the requests for templates that are built on first use.
    pub async fn open(
        config: Config,
        node: Arc<dyn Node>,
        catalog: Catalog,
    ) -> Result<(Self, BuildRequests)> {
        let info = Arc::new(node.info().clone());
        if config.require_vm {
            require_vm(&info, "this server")?;
        }
        catalog.migrate("control", catalog::MIGRATIONS).await?;
        let tasks = Tasks::default();
        let keys = Keys::load(&config, catalog.clone(), tasks.clone()).await?;
        let common_grants = aenv_model::Grants {
            private_ranges: config.open_ranges.into_iter().collect(),
            dockerfiles: info.builder.is_some(),
            nesting: info.backend == aenv_model::BackendKind::Firecracker,
            ..Default::default()
        };
        let projects = Projects::load(common_grants, catalog.clone(), tasks.clone()).await?;
        // Every snapshot is held while the records are read. Those that no record names go afterwards.
        let (snapshots, found) =
            Snapshots::load(node.clone(), catalog.clone(), tasks.clone()).await?;
        let table = Arc::new(Table::new(tasks.changes.clone()));
        let volumes = Volumes::load(
            node.clone(),
            projects.clone(),
            table.clone(),
            catalog.clone(),
            tasks.clone(),
        )
        .await?;
        let (names, listeners) = Names::load(
            config.built_in,
            node.clone(),
            snapshots.clone(),
            catalog.clone(),
            tasks.clone(),
        )
        .await?;

        let launcher = Arc::new(Launcher {
            node: node.clone(),
            table,
            remains: Default::default(),
            projects: projects.clone(),
            volumes: volumes.clone(),
            tasks: tasks.clone(),
        });
        let queues = Queues::new(info.parallelism, tasks.clone());
        let pools = Pools::new(
            launcher.clone(),
            names.clone(),
            snapshots.clone(),
            queues.clone(),
        );
        let admission = Admission {
            launcher,
            names: names.clone(),
            pools: pools.clone(),
            queues: queues.clone(),
        };
        let sandboxes = Sandboxes::adopt(admission, snapshots.clone(), catalog).await?;
        found.begin_deleting(names.clone());
        pools.start(listeners.changes);
        let starts = Starts::new(sandboxes.clone());
        let disk_shares = DiskShares::new(keys.clone(), sandboxes.clone());
        let control = Self {
            info,
            traffic: node,
            keys,
            projects,
            snapshots,
            volumes,
            names,
            pools,
            sandboxes,
            starts,
            disk_shares,
            queues,
            tasks,
        };
        Ok((control, listeners.builds))
    }

    pub fn changes(&self) -> &Changes {
        &self.tasks.changes
    }

    /// Cancelled when the server begins to stop.
    pub fn stopping(&self) -> &CancellationToken {
        &self.tasks.stopping
    }
}

fn require_vm(node: &NodeInfo, who: &str) -> Result<()> {
    match node.backend {
        aenv_model::BackendKind::Firecracker => Ok(()),
        aenv_model::BackendKind::Container => Err(Error::invalid(format!(
            "{who} asks for isolation \"vm\", but this host runs containers ({}); `aenv doctor` says what it lacks",
            node.reason
        ))),
    }
}

/// `N` random bytes in hex.
fn random_hex<const N: usize>() -> String {
    hex::encode(rand::random::<[u8; N]>())
}
