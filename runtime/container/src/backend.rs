//! The backend, and what its containers share.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_backend::disk::Disks;
use aenv_backend::{Backend, Cgroups, Holds, Instance, Launch, Manifest, Parts, on_own_thread};
use aenv_block::BlockClient;
use aenv_image::LayerStore;
use aenv_model::BackendKind;
use aenv_net::Networks;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use async_trait::async_trait;
use sha2::{Digest, Sha256};

use crate::criu::{Criu, Holders};
use crate::idmap::IdMap;
use crate::instance::Container;
use crate::lowers::Lowers;
use crate::record::{self, Detail};
use crate::room::Room;
use crate::size::Sizes;
use crate::spare_disks::Spares;
use crate::stage::Stage;
use crate::start::start;

/// One container may take this share of the host's process ids.
const SHARE_OF_PIDS: u64 = 8;

pub struct Config {
    /// The backend's own folder in the home.
    pub directory: PathBuf,
    pub parts: Parts,
    pub cgroups: Cgroups,
    pub store: LayerStore,
    pub block: BlockClient,
    pub networks: Networks,
    pub criu: Criu,
    pub merge_pages: bool,
    /// The most disks that are made ahead of time.
    pub spare_disks: usize,
    pub envd: &'static [u8],
    /// The command that reaches [`container_init_main`](crate::container_init_main).
    pub helper: Vec<OsString>,
}

pub struct Containers(Arc<Shared>);

pub struct Shared {
    pub layout: Layout,
    pub stage: Stage,
    pub cgroups: Cgroups,
    pub store: LayerStore,
    pub networks: Networks,
    pub criu: Criu,
    pub holders: Arc<Holders>,
    pub idmap: Arc<IdMap>,
    pub lowers: Lowers,
    pub disks: Arc<Disks>,
    pub spares: Arc<Spares>,
    pub room: Arc<Room>,
    pub sizes: Sizes,
    pub most_processes: u64,
    pub merge_pages: bool,
    /// The name of the envd that new guests boot.
    pub envd: String,
    pub helper: Vec<OsString>,
}

/// The backend's folder.
#[derive(Clone)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn lowers(&self) -> PathBuf {
        self.0.join("images")
    }

    pub fn scratch(&self) -> PathBuf {
        self.0.join("stage")
    }

    /// A snapshot's processes map the envd that they were captured with, so each one that ever ran is kept.
    pub fn envd(&self, name: &str) -> PathBuf {
        self.0.join("envd").join(name)
    }
}

impl Containers {
    pub async fn open(config: Config) -> Result<Self> {
        if config.merge_pages {
            fs::write("/sys/kernel/mm/ksm/run", "1")
                .context("`merge-pages` needs a kernel with KSM")?;
        }
        let layout = Layout(config.directory);
        fs::create_dir_all(layout.scratch())?;
        let envd = hex::encode(&Sha256::digest(config.envd)[..12]);
        install(config.envd, &layout.envd(&envd)).context("installing envd")?;

        let mut stage = Stage {
            scratch: layout.scratch(),
            parts: config.parts,
            criu_notes: Arc::default(),
        };
        let criu = config.criu.clone();
        let bare_stage = stage.clone();
        stage.criu_notes = on_own_thread(move || criu.probe_kernel(&bare_stage))
            .await?
            .into();
        let idmap = Arc::new(IdMap::new(&config.helper)?);
        let disks = Arc::new(Disks::open(
            layout.0.join("disks"),
            config.block.clone(),
            "own-",
        )?);
        Ok(Self(Arc::new(Shared {
            lowers: Lowers::open(layout.lowers(), config.block, idmap.clone())?,
            spares: Spares::keep(disks.clone(), config.spare_disks),
            holders: Holders::new(config.criu.clone(), stage.parts.clone(), config.merge_pages),
            room: Room::watch(layout.0.clone()),
            sizes: Sizes::open(&layout.0, &config.cgroups, &config.helper),
            most_processes: fs::read_to_string("/proc/sys/kernel/pid_max")?
                .trim()
                .parse::<u64>()?
                / SHARE_OF_PIDS,
            idmap,
            disks,
            layout,
            stage,
            cgroups: config.cgroups,
            store: config.store,
            networks: config.networks,
            criu: config.criu,
            merge_pages: config.merge_pages,
            envd,
            helper: config.helper,
        })))
    }
}

fn install(binary: &[u8], path: &Path) -> Result<()> {
    if !fs::read(path).is_ok_and(|installed| installed == binary) {
        fs::create_dir_all(path.with_file_name(""))?;
        let partial = path.with_extension("partial");
        fs::write(&partial, binary)?;
        fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
        File::open(&partial)?.sync_all()?;
        fs::rename(partial, path)?;
    }
    Ok(())
}

#[async_trait]
impl Backend for Containers {
    fn kind(&self) -> BackendKind {
        BackendKind::Container
    }

    fn runtime(&self) -> String {
        format!("container, envd {}", self.0.envd)
    }

    async fn boot(&self, launch: Launch) -> Result<Box<dyn Instance>> {
        Ok(Box::new(start(&self.0, &launch, None).await?))
    }

    async fn restore(&self, launch: Launch) -> Result<Box<dyn Instance>> {
        let memory = launch
            .manifest
            .memory
            .as_ref()
            .context("the snapshot has no memory")?;
        Ok(Box::new(start(&self.0, &launch, Some(memory)).await?))
    }

    fn shared_bytes(&self, manifest: &Manifest) -> u64 {
        manifest
            .memory
            .as_ref()
            .map_or(0, |memory| self.0.holders.held_bytes(memory))
    }

    fn agents(&self) -> Option<PathBuf> {
        Some(self.0.layout.envd(""))
    }

    fn agent_of(&self, manifest: &Manifest) -> Option<String> {
        let detail: Detail = record::read(&manifest.memory.as_ref()?.detail).ok()?;
        detail.criu.map(|_| detail.envd)
    }

    fn release_caches(&self) {
        self.0.holders.trim(true);
    }

    async fn adopt(&self, launch: Launch, record: serde_json::Value) -> Result<Box<dyn Instance>> {
        Ok(Box::new(Container::adopt(&self.0, &launch, &record).await?))
    }

    async fn sweep(&self, keep: &HashSet<SandboxId>) -> Result<()> {
        for name in self.0.cgroups.list() {
            if !name.parse().is_ok_and(|id| keep.contains(&id)) {
                self.0.cgroups.get(&name).destroy().await?;
            }
        }
        self.0.disks.sweep().await
    }

    async fn forget(&self, Holds { layers, parts }: &Holds) {
        self.0.holders.forget(parts);
        self.0.spares.forget(layers).await;
        if let Err(error) = self
            .0
            .lowers
            .unmount(|top| layers.iter().any(|layer| layer.as_str() == top))
            .await
        {
            tracing::warn!("an unused image stays mounted: {error:#}");
        }
    }

    async fn shutdown(&self) -> Result<()> {
        self.0.holders.close();
        self.0.spares.close().await;
        self.0.sizes.close().await?;
        self.0.lowers.unmount(|_| true).await
    }
}
