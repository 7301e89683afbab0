//! Has each container see its own processors and memory, and not the host's.
//!
//! Programs ask in three ways. `sched_getaffinity` gives the container's cpuset. `/sys/fs/cgroup` is its own cgroup.
//! A few files of `/proc` and `/sys` are covered with ones that a FUSE server writes from that cgroup.

mod balance;
mod figures;
mod fuse;
mod helper;
mod mounts;
mod processors;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use aenv_backend::{Cgroup, Cgroups};
use anyhow::{Context, Result};
use parking_lot::Mutex;

use self::helper::Helper;
pub use self::helper::{VERB, serve};
pub use self::mounts::{
    mounts_to_boot, mounts_to_dump, mounts_to_restore, stage_for_nesting, stage_stand_ins,
};
use self::processors::Placer;

pub struct Sizes {
    helper: Arc<Helper>,
    /// Absent on a host without cpusets.
    placer: Option<Mutex<Placer>>,
}

impl Sizes {
    /// `directory` is the backend's folder, and `command` reaches [`container_init_main`](crate::container_init_main).
    pub fn open(directory: &Path, cgroups: &Cgroups, command: &[OsString]) -> Self {
        let placer = cgroups.enable_cpusets().and_then(|()| Placer::new()).inspect_err(|error| {
            tracing::warn!("`nproc` will count the host's processors, since cpusets cannot be used: {error:#}");
        });
        Self {
            helper: Helper::watch(directory, cgroups, command),
            placer: placer.ok().map(Mutex::new),
        }
    }

    /// Comes before the cgroup's first process, and before [`Sizes::stage`].
    pub async fn prepare(&self, cgroup: &Cgroup, cpus: u32) -> Result<()> {
        self.helper
            .start()
            .await
            .context("cannot serve the sandbox's /proc/meminfo")?;
        let Some(placer) = &self.placer else {
            return Ok(());
        };
        let processors = placer.lock().choose(cpus as usize);
        cgroup.add_cpuset(&processors)
    }

    /// Puts on the stage what [`mounts_to_boot`] and [`mounts_to_restore`] name there.
    pub fn stage(&self, run: &Path) -> Result<()> {
        mounts::stage(run, self.helper.mount_point())
    }

    /// With no guest left.
    pub async fn close(&self) -> Result<()> {
        self.helper.stop().await
    }
}
