//! The contract that both backends implement, and the host plumbing that they share.
//!
//! The node drives a backend. It owns each sandbox's network and its link to envd, quiesces envd before every capture,
//! and decides when stored things go. A backend only runs guests and turns them into [`Manifest`]s.
//!
//! An error that is, or wraps, an [`aenv_model::Error`] keeps its kind on the way to the caller.

mod cgroup;
pub mod disk;
pub mod layers;
mod manifest;
mod parts;
mod process;
mod program_error;
mod spawn;
mod standstill;
mod thread;
mod unsettled;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_guest::Dial;
use aenv_model::{BackendKind, Machine};
use aenv_net::Net;
use aenv_node_api::{SandboxId, Usage, VolumeId};
use aenv_wire::init::Wake;
use anyhow::Result;
use async_trait::async_trait;
use futures::future::BoxFuture;

pub use crate::cgroup::{
    Cgroup, CgroupEntry, CgroupMemory, CgroupUsage, Cgroups, Counters, Limits,
};
pub use crate::manifest::{Filesystem, Group, Holds, Manifest, Memory, StoredService, StoredShare};
pub use crate::parts::{PartId, Parts};
pub use crate::process::{Process, ProcessId};
pub use crate::program_error::{program_error, says_disk_is_full};
pub use crate::spawn::Spawn;
pub use crate::standstill::{Arrivals, Standstill};
pub use crate::thread::on_own_thread;
pub use crate::unsettled::Unsettled;

pub const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

#[async_trait]
pub trait Backend: Send + Sync + 'static {
    fn kind(&self) -> BackendKind;
    /// Changes whenever memory captured from now on would differ.
    fn runtime(&self) -> String;

    /// Starts a guest from the manifest's files. envd need not answer yet. On failure nothing is left.
    async fn boot(&self, launch: Launch) -> Result<Box<dyn Instance>>;
    /// As `boot`, from the manifest's memory.
    async fn restore(&self, launch: Launch) -> Result<Box<dyn Instance>>;
    /// How many bytes of the memory's parts a `restore` begun now would share, and so not copy. It must be cheap.
    fn shared_bytes(&self, _manifest: &Manifest) -> u64 {
        0
    }
    /// The folder of the agents that it has booted, each named for its contents, if snapshots need them and hold none.
    fn agents(&self) -> Option<PathBuf> {
        None
    }
    /// Which of those a restore needs.
    fn agent_of(&self, _manifest: &Manifest) -> Option<String> {
        None
    }
    /// Memory is short: lets go of what is kept only to make starts quicker.
    fn release_caches(&self) {}
    /// Finds a guest that an earlier server started, by its last [`Instance::record`]. It runs afterwards, even if that
    /// server died during a capture.
    async fn adopt(&self, launch: Launch, record: serde_json::Value) -> Result<Box<dyn Instance>>;

    /// Removes whatever is left of guests other than these. Called at start-up, after adoption.
    async fn sweep(&self, keep: &HashSet<SandboxId>) -> Result<()>;
    /// These are about to be removed and no guest holds them: drops every mount, device and process kept for any.
    async fn forget(&self, unheld: &Holds);
    /// With no guest left: releases everything that the backend holds on the host.
    async fn shutdown(&self) -> Result<()>;
}

/// One running guest. Dropping it leaves the guest running.
#[async_trait]
pub trait Instance: Send + Sync + 'static {
    /// How to reach envd.
    fn dialer(&self) -> Arc<dyn Dial>;
    /// What envd must be told now. The node adds entropy and the nameservers.
    fn wake(&self) -> Wake;
    /// What [`Backend::adopt`] needs. The node stores it after the start and after each change.
    fn record(&self) -> serde_json::Value;
    /// Every layer and part that the guest stands on now: its origin's, and those that its captures made, even failed
    /// ones. The node keeps them.
    fn holds(&self) -> Holds;
    /// The block server's name for the drive that takes its writes.
    fn drive(&self) -> Option<String>;
    /// Whether it has a lock on a file of a volume, other than one that only its group shares.
    fn holds_volume_lock(&self) -> bool;
    /// Resolves with the cause when the guest ends, for whatever reason.
    fn exited(&self) -> BoxFuture<'static, String>;

    /// On an error the guest keeps running. On success with `stop` the node calls `kill` next, so the guest need not
    /// run again.
    async fn capture(
        &mut self,
        options: CaptureOptions,
        standstill: Standstill,
    ) -> Result<Manifest>;
    /// For a guest whose writes wait in the host's cache: sends them to its disk.
    async fn write_out(&self) -> Result<()> {
        Ok(())
    }
    /// Makes these the guest's volumes. The node sends envd a fresh [`Instance::wake`] afterwards.
    async fn set_mounts(&mut self, mounts: Vec<VolumeMount>) -> Result<()>;
    /// For a guest that may not name itself.
    async fn set_hostname(&self, _hostname: &str) -> Result<()> {
        Ok(())
    }
    /// For a guest that cannot measure itself.
    async fn usage(&mut self) -> Option<Usage> {
        None
    }
    /// Ends the guest, dead or alive, and returns once nothing of it is left.
    async fn kill(self: Box<Self>) -> Result<()>;
}

#[derive(Clone)]
pub struct Launch {
    pub sandbox: SandboxId,
    /// What the guest starts, or once started, from.
    pub manifest: Arc<Manifest>,
    pub machine: Machine,
    pub net: Arc<Net>,
    pub mounts: Vec<VolumeMount>,
    pub read_only: aenv_model::ReadOnly,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct VolumeMount {
    pub volume: VolumeId,
    pub directory: PathBuf,
    /// Absolute, in the guest.
    pub path: String,
    /// It is a group's: a filesystem of its own, of which other hosts may have copies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_share: bool,
    /// Its files are stored with the ids that containers have on the host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shifted: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CaptureOptions {
    pub memory: bool,
    pub stop: bool,
    /// With `stop`: there is room for a second copy of the guest, to try whether it can be restored.
    pub test_restore: bool,
    /// A template's step, whose files every sandbox of the template will share.
    pub step: bool,
    /// The guest has no process but envd, which a new one could replace.
    pub idle: bool,
    /// The last try was [`Unsettled`], so connections get time to come to rest first.
    pub settle: bool,
}

pub fn page_bytes() -> usize {
    // SAFETY: it takes no pointer, and this name is always known.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
