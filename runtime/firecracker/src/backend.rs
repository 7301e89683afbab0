//! The backend, and what its microVMs share.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_backend::{Backend, Cgroups, Holds, Instance, Launch, Parts};
use aenv_block::{BlockClient, DiskKind};
use aenv_image::LayerStore;
use aenv_model::BackendKind;
use aenv_net::Networks;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;

use crate::copies::Copies;
use crate::instance::MicroVm;
use crate::paused::Paused;
use crate::programs::InstalledPrograms;
use crate::volumes::VolumeServer;
use crate::{Kernel, Programs, cpu, initramfs, start};

const BLOCK_SERVER_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Config {
    /// The backend's own folder in the home.
    pub directory: PathBuf,
    pub store: LayerStore,
    pub parts: Parts,
    pub cgroups: Cgroups,
    pub block: BlockClient,
    pub networks: Networks,
    pub programs: Programs,
    pub kernel: Kernel,
    pub envd: &'static [u8],
}

pub struct MicroVms(Arc<Shared>);

pub struct Shared {
    pub store: LayerStore,
    pub parts: Parts,
    pub cgroups: Cgroups,
    pub block: BlockClient,
    pub volumes: VolumeServer,
    pub installed: InstalledPrograms,
    pub copies: Copies,
    pub paused: Paused,
    pub mount_point: PathBuf,
    pub cpu: String,
    /// These three are what new guests boot with.
    pub programs: Arc<Programs>,
    pub kernel: Kernel,
    pub initramfs: PathBuf,
    pub nesting_initramfs: PathBuf,
    /// A snapshot is in memory until it has been stored, so only a few are taken at once.
    pub snapshot_turns: Semaphore,
    runtime: String,
    tasks: Mutex<JoinSet<()>>,
}

impl Shared {
    pub fn initramfs_for(&self, machine: aenv_model::Machine) -> PathBuf {
        match machine.nesting {
            true => self.nesting_initramfs.clone(),
            false => self.initramfs.clone(),
        }
    }
}

impl MicroVms {
    pub async fn open(config: Config) -> Result<Self> {
        let Config {
            directory,
            store,
            parts,
            cgroups,
            block,
            networks,
            programs,
            kernel,
            envd,
        } = config;
        let mount_point = directory.join("jail");
        let initramfs = directory.join("initramfs");
        let nesting_initramfs = directory.join("initramfs-nesting");
        fs::create_dir_all(&mount_point).with_context(|| mount_point.display().to_string())?;
        let archive = initramfs::build(&kernel, envd, false)?;
        initramfs::store(&archive, &initramfs)?;
        initramfs::store(&initramfs::build(&kernel, envd, true)?, &nesting_initramfs)?;
        let installed = InstalledPrograms::open(directory.join("programs"))?;
        let cpu = cpu::model()?;
        // Firecracker is not part of it: a snapshot keeps its own.
        let runtime = format!(
            "firecracker on {cpu}, kernel {}, initramfs {}",
            kernel.id(),
            crate::digest(&archive)
        );
        let mut tasks = JoinSet::new();
        tasks.spawn(keep_block_server(block.clone()));
        Ok(Self(Arc::new(Shared {
            tasks: tasks.into(),
            programs: installed.install(&programs)?,
            copies: Copies::open(directory.join("copies"))?,
            paused: Paused::default(),
            volumes: VolumeServer::start(&directory.join("nfs-key"), &networks).await?,
            snapshot_turns: Semaphore::new(
                std::thread::available_parallelism().map_or(1, usize::from),
            ),
            store,
            parts,
            cgroups,
            block,
            installed,
            mount_point,
            cpu,
            kernel,
            initramfs,
            nesting_initramfs,
            runtime,
        })))
    }
}

/// While the block server is dead a Firecracker waits for its drive, and can be neither reached nor killed.
async fn keep_block_server(block: BlockClient) {
    let mut was_well = true;
    loop {
        tokio::time::sleep(BLOCK_SERVER_CHECK_INTERVAL).await;
        let revived = block.restart_if_dead().await;
        if let (Err(error), true) = (&revived, was_well) {
            tracing::warn!("microVMs' disks are waiting: {error}");
        }
        was_well = revived.is_ok();
    }
}

#[async_trait]
impl Backend for MicroVms {
    fn kind(&self) -> BackendKind {
        BackendKind::Firecracker
    }

    fn runtime(&self) -> String {
        self.0.runtime.clone()
    }

    async fn boot(&self, launch: Launch) -> Result<Box<dyn Instance>> {
        Ok(Box::new(start::boot(&self.0, &launch).await?))
    }

    async fn restore(&self, launch: Launch) -> Result<Box<dyn Instance>> {
        Ok(Box::new(start::restore(&self.0, &launch).await?))
    }

    async fn adopt(&self, launch: Launch, record: serde_json::Value) -> Result<Box<dyn Instance>> {
        Ok(Box::new(
            MicroVm::adopt(self.0.clone(), &launch, &record).await?,
        ))
    }

    async fn sweep(&self, keep: &HashSet<SandboxId>) -> Result<()> {
        self.0.volumes.all_are_adopted();
        let Shared {
            cgroups,
            block,
            installed,
            ..
        } = &*self.0;
        for name in cgroups.list() {
            if !name.parse().is_ok_and(|id| keep.contains(&id)) {
                cgroups.get(&name).destroy().await?;
            }
        }
        for disk in block.list().await? {
            if start::owner_of_drive(&disk.spec.name).is_some_and(|id| !keep.contains(&id)) {
                block.detach(&disk.spec.name).await?;
            }
        }
        installed.sweep()
    }

    async fn forget(&self, Holds { layers, .. }: &Holds) {
        self.0.paused.release(layers).await;
        layers.iter().for_each(|layer| self.0.copies.remove(layer));
        let block = &self.0.block;
        let detach = async {
            for spec in block.list().await?.into_iter().map(|disk| disk.spec) {
                if spec.kind == DiskKind::Memory
                    && spec.layers.iter().any(|layer| layers.contains(layer))
                {
                    block.detach(&spec.name).await?;
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = detach.await {
            tracing::warn!("an unused snapshot's memory stays attached: {error:#}");
        }
    }

    /// Jails end with their guests, and memory files with the block server.
    async fn shutdown(&self) -> Result<()> {
        self.0.paused.stop_reading().await;
        self.0.tasks.lock().await.shutdown().await;
        Ok(())
    }
}
