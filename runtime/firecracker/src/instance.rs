//! One running microVM.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_backend::{
    CaptureOptions, Cgroup, Holds, Instance, Launch, Manifest, Standstill, VolumeMount,
};
use aenv_guest::Dial;
use aenv_model::Machine;
use aenv_node_api::{SandboxId, Usage};
use aenv_wire::init::{Interface, NfsMount, Wake};
use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::timeout;

use crate::api::Api;
use crate::backend::Shared;
use crate::jail::Jail;
use crate::stored::{self, Record};
use crate::vsock::Vsock;
use crate::{Programs, signals};

/// A killed Firecracker ends only once its drive's cache is written out, which on a full host is never. Past this the
/// drive goes first.
const WRITING_OUT: Duration = Duration::from_secs(1);

pub struct MicroVm {
    pub(crate) shared: Arc<Shared>,
    pub(crate) machine: Machine,
    pub(crate) jail: Arc<Jail>,
    pub(crate) programs: Arc<Programs>,
    pub(crate) record: Record,
    pub(crate) origin: Arc<Manifest>,
    cgroup: Cgroup,
    sandbox: SandboxId,
    interface: Interface,
    mounts: Vec<NfsMount>,
    read_only: aenv_model::ReadOnly,
}

impl MicroVm {
    pub fn new(
        shared: Arc<Shared>,
        launch: &Launch,
        jail: Arc<Jail>,
        programs: Arc<Programs>,
        record: Record,
    ) -> Result<Self> {
        Ok(Self {
            mounts: shared.volumes.grant(&launch.sandbox, &launch.mounts)?,
            cgroup: shared.cgroups.get(launch.sandbox.as_str()),
            machine: launch.machine,
            read_only: launch.read_only.clone(),
            sandbox: launch.sandbox.clone(),
            origin: launch.manifest.clone(),
            interface: launch.net.interface(),
            shared,
            jail,
            programs,
            record,
        })
    }

    pub async fn adopt(
        shared: Arc<Shared>,
        launch: &Launch,
        record: &serde_json::Value,
    ) -> Result<Self> {
        let mut record: Record = stored::read(record)?;
        let jail = Arc::new(Jail::find(&record.process)?);
        // The drive may have been sealed since the record was saved.
        record.disk = shared
            .block
            .get(&record.drive)
            .await
            .context("its disk is gone")?
            .spec
            .layers;
        let programs = shared.installed.get(
            &record.platform.firecracker,
            &record.platform.firecracker_version,
            None,
        )?;
        shared
            .volumes
            .expect_locks(&launch.sandbox, launch.mounts.iter());
        let vm = Self::new(shared, launch, jail, programs, record)?;
        vm.undo_capture()
            .await
            .inspect_err(|_| vm.shared.volumes.revoke(&vm.sandbox))?;
        Ok(vm)
    }

    /// Undoes a capture that was not seen through.
    async fn undo_capture(&self) -> Result<()> {
        // An earlier release froze the cgroup, and may have died before it thawed it.
        self.cgroup.thaw()?;
        signals::resume(&self.jail.process)?;
        let api = Api(&self.jail);
        api.throttle_drive(false).await?;
        if api.is_paused().await? {
            self.resume_after_unfinished_capture().await?;
        }
        Ok(())
    }
}

impl Shared {
    /// Ends a guest however far it had got. One failure stops no other step.
    pub async fn destroy(
        &self,
        sandbox: &SandboxId,
        jail: Option<&Jail>,
        drive: &str,
    ) -> Result<()> {
        self.volumes.revoke(sandbox);
        let cgroup = self.cgroups.get(sandbox.as_str());
        let kill = async || match jail {
            Some(jail) => jail.process.kill().await,
            None => Ok(()),
        };
        if timeout(WRITING_OUT, kill()).await.is_err() {
            let _ = self.block.detach(drive).await;
        }
        let ended = cgroup.destroy().await.and(kill().await);
        let detached = self.block.detach(drive).await;
        ended.and(detached.map_err(Into::into))
    }
}

#[async_trait]
impl Instance for MicroVm {
    fn dialer(&self) -> Arc<dyn Dial> {
        Arc::new(Vsock(self.jail.clone()))
    }

    fn wake(&self) -> Wake {
        Wake {
            clock_nanos: SystemTime::UNIX_EPOCH
                .elapsed()
                .ok()
                .and_then(|now| now.as_nanos().try_into().ok()),
            interface: Some(self.interface.clone()),
            nfs_mounts: self.mounts.clone(),
            read_only: self.read_only.clone(),
            ..Wake::default()
        }
    }

    fn record(&self) -> serde_json::Value {
        serde_json::json!(self.record)
    }

    fn drive(&self) -> Option<String> {
        Some(self.record.drive.clone())
    }

    fn holds_volume_lock(&self) -> bool {
        self.shared.volumes.holds_lock(&self.sandbox)
    }

    fn holds(&self) -> Holds {
        let Record {
            disk,
            merged,
            memory,
            ..
        } = &self.record;
        let mut holds = self.origin.holds();
        holds.layers.extend(
            disk.iter()
                .chain(memory)
                .chain(merged.iter().flat_map(|merged| &merged.layers))
                .cloned(),
        );
        holds.layers.sort();
        holds.layers.dedup();
        holds
    }

    fn exited(&self) -> BoxFuture<'static, String> {
        let jail = self.jail.clone();
        let cgroup = self.cgroup.clone();
        Box::pin(async move {
            let cause = jail.ended().await;
            if cgroup.usage().oom_kills > 0 {
                "the host ran out of memory for it".into()
            } else {
                cause
            }
        })
    }

    async fn capture(
        &mut self,
        options: CaptureOptions,
        standstill: Standstill,
    ) -> Result<Manifest> {
        let taken = self.take(options, &standstill).await;
        if taken.is_err() {
            let _ = self.undo_capture().await;
        }
        taken
    }

    async fn set_mounts(&mut self, mounts: Vec<VolumeMount>) -> Result<()> {
        self.mounts = self.shared.volumes.grant(&self.sandbox, &mounts)?;
        Ok(())
    }

    /// envd measures the guest. This regular call only keeps room in the console for the guest's last words.
    async fn usage(&mut self) -> Option<Usage> {
        if !self.jail.has_ended() {
            self.jail.printed();
        }
        None
    }

    async fn kill(self: Box<Self>) -> Result<()> {
        self.shared
            .destroy(&self.sandbox, Some(&self.jail), &self.record.drive)
            .await
    }
}
