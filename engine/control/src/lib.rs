//! Control: projects, names, sandboxes and pools, on top of a [`Node`].
//!
//! The catalog is written before a change is acknowledged and read only at start: every lookup is from memory.
//! Operations run in tasks of their own, so they finish even if the caller hangs up.

#![forbid(unsafe_code)]

mod admission;
mod catalog;
mod damage;
mod durable;
mod error;
mod grants;
mod holds;
mod keys;
pub mod metrics;
mod model;
mod names;
mod pools;
mod pressure;
mod project;
mod projects;
mod sandboxes;
mod volumes;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use aenv_node_api::{BackendKind, Node, NodeInfo};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

pub use crate::catalog::{catalog_options, migrate};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::grants::Grants;
pub use crate::holds::{Collected, Held, Lease};
pub use crate::keys::{ADMIN_KEY_ID, KeyInfo, Principal, same_secret};
pub use crate::model::*;
pub use crate::names::{Builder, split_reference};
pub use crate::pools::{PoolStatus, SpareStatus};
pub use crate::project::Project;
pub use crate::projects::BuildSlot;
pub use crate::sandboxes::*;
pub use crate::volumes::VolumeUse;

#[derive(Clone)]
pub struct Config {
    pub home: PathBuf,
    /// Refuse to run on anything but microVMs.
    pub require_vm: bool,
    /// The administrator's key, in place of the one in the home.
    pub api_key: Option<String>,
    /// Private ranges that are open to every sandbox, and so need no grant.
    pub open_ranges: Vec<ipnet::Ipv4Net>,
}

/// A handle: clones share one state.
#[derive(Clone)]
pub struct Control {
    inner: Arc<Inner>,
}

struct Inner {
    home: PathBuf,
    node: Arc<dyn Node>,
    node_info: NodeInfo,
    database: sqlx::AnyPool,
    builder: OnceLock<Arc<dyn Builder>>,
    keys: keys::Keys,
    projects: projects::Projects,
    granted: grants::Granted,
    logins: grants::Logins,
    holds: holds::Holds,
    names: names::Names,
    volumes: volumes::Volumes,
    sandboxes: sandboxes::Table,
    unlisted: sandboxes::Unlisted,
    departed: sandboxes::Departed,
    pools: pools::Pools,
    lines: admission::Lines,
    operations: TaskTracker,
    stopping: CancellationToken,
}

impl Control {
    /// Opens the catalog, adopts the node's sandboxes, removes what nobody owns and starts filling the pools.
    pub async fn open(config: Config, node: Arc<dyn Node>) -> Result<Self> {
        let database = catalog::open(&config.home).await?;
        Self::open_with(config, node, database).await
    }

    /// As [`Self::open`], with a catalog that is not the home's. Nobody else may write to it meanwhile.
    pub async fn open_with(config: Config, node: Arc<dyn Node>, database: sqlx::AnyPool) -> Result<Self> {
        let node_info = node.info().await?;
        if config.require_vm {
            require_vm(&node_info, "this server")?;
        }
        catalog::migrate(&database, "control", catalog::MIGRATIONS).await?;
        let (holds, unheld) = holds::Holds::new();
        let pools = pools::Pools::default();
        let inner = Inner {
            keys: keys::Keys::load(&database, &config).await?,
            projects: projects::Projects::load(&database).await?,
            granted: grants::Granted::load(&database, config.open_ranges).await?,
            logins: grants::Logins::load(&database).await?,
            volumes: volumes::Volumes::load(&database).await?,
            lines: admission::Lines::new(node_info.parallelism, pools.notifier()),
            home: config.home,
            node,
            node_info,
            database,
            holds,
            builder: OnceLock::new(),
            names: names::Names::default(),
            sandboxes: sandboxes::Table::default(),
            unlisted: sandboxes::Unlisted::default(),
            departed: Default::default(),
            pools,
            operations: TaskTracker::new(),
            stopping: CancellationToken::new(),
        };
        let control = Self { inner: Arc::new(inner) };

        // Every snapshot is leased while the records are read. Those that no record claims go when this is dropped.
        let found = control.lease_all_snapshots().await?;
        control.load_holds().await?;
        control.load_names().await?;
        let deaths = control.node().deaths();
        control.adopt_sandboxes().await?;
        drop(found);

        control.in_background(control.clone().delete_unheld(unheld));
        control.in_background(control.clone().watch_deaths(deaths));
        control.in_background(control.clone().watch_clock());
        control.in_background(control.clone().keep_pools());
        control.in_background(control.clone().watch_disk());
        control.in_background(control.clone().watch_memory());
        Ok(control)
    }

    /// Only the first builder is kept.
    pub fn install_builder(&self, builder: Arc<dyn Builder>) {
        self.inner.builder.get_or_init(|| builder);
    }

    pub fn node(&self) -> &Arc<dyn Node> {
        &self.inner.node
    }

    pub fn node_info(&self) -> &NodeInfo {
        &self.inner.node_info
    }

    pub fn home(&self) -> &Path {
        &self.inner.home
    }

    /// The pool has one connection, so calling `Control` while holding a transaction would wait on itself.
    pub fn database(&self) -> &sqlx::AnyPool {
        &self.inner.database
    }

    /// Brings another component's tables up to date. Migration `n` is `migrations[n - 1]`.
    pub async fn migrate(&self, component: &'static str, migrations: &[&'static str]) -> Result<()> {
        catalog::migrate(self.database(), component, migrations).await
    }

    /// Cancelled when the server begins to stop.
    pub fn stopping(&self) -> &CancellationToken {
        &self.inner.stopping
    }

    pub fn check_isolation(&self, profile: &Profile) -> Result<()> {
        if profile.require_vm { require_vm(self.node_info(), "the template") } else { Ok(()) }
    }

    /// Runs an operation to its end, whether or not the caller waits for it.
    async fn detach<T: Send + 'static>(
        &self,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        // Taken before the check, so that a stop either waits for the operation or refuses it.
        let _counted = self.inner.operations.token();
        if self.stopping().is_cancelled() {
            return Err(stopping());
        }
        let outcome = self.inner.operations.spawn(operation.in_current_span()).await;
        outcome.map_err(|error| Error::internal(format!("the operation was cut short: {error}")))?
    }

    fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.inner.operations.spawn(self.stopping().clone().run_until_cancelled_owned(work));
    }
}

fn require_vm(node: &NodeInfo, who: &str) -> Result<()> {
    match node.backend {
        BackendKind::Firecracker => Ok(()),
        BackendKind::Container => Err(Error::invalid(format!(
            "{who} asks for isolation \"vm\", but this host runs containers ({}); `aenv doctor` says what it lacks",
            node.reason
        ))),
    }
}

fn stopping() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is stopping")
}

/// `N` random bytes in hex.
fn random_hex<const N: usize>() -> String {
    hex::encode(rand::random::<[u8; N]>())
}
