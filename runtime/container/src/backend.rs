//! Starting containers, and what they share.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use aenv_backend::{Backend, Cgroup, Cgroups, Holds, Instance, Launch, Limits, Memory, Parts, Process, on_own_thread};
use aenv_block::BlockClient;
use aenv_node_api::{BackendKind, SandboxId};
use anyhow::{Context, Result};
use async_trait::async_trait;
use rustix::mount::MountFlags;
use sha2::{Digest, Sha256};

use crate::criu::{self, Criu, External, Hook, Task};
use crate::disk::{Disk, Disks};
use crate::idmap::IdMap;
use crate::images::ImageMounts;
use crate::instance::{Container, Detail, Record, Volume};
use crate::room::Room;
use crate::spares::Spares;
use crate::stage::{self, Confinement, Root, Stage};
use crate::{dev, files, init};

/// What a kernel with that much memory would allow.
const PROCESSES_PER_MIB: u64 = 8;
/// One container may take this share of the host's process ids.
const SHARE_OF_PIDS: u64 = 8;

pub struct Config {
    /// The backend's own folder in the home.
    pub directory: PathBuf,
    pub parts: Parts,
    pub cgroups: Cgroups,
    pub block: BlockClient,
    pub criu: PathBuf,
    pub merge_pages: bool,
    /// The most empty disks of one size that are made ahead of time.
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
    pub criu: PathBuf,
    pub criu_version: String,
    pub idmap: Arc<IdMap>,
    pub images: ImageMounts,
    disks: Arc<Spares>,
    pub room: Arc<Room>,
    most_processes: u64,
    merge_pages: bool,
    /// The name of the envd that new guests boot.
    envd: String,
    helper: Vec<OsString>,
}

/// The backend's folder.
#[derive(Clone)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn images(&self) -> PathBuf {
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

impl Shared {
    fn confinement(&self, cgroup: &Cgroup) -> Confinement {
        Confinement { cgroup: Some(cgroup.clone()), merge_pages: self.merge_pages }
    }
}

impl Containers {
    pub async fn open(config: Config) -> Result<Self> {
        let criu_version = criu::check_criu(&config.criu)?;
        if config.merge_pages {
            fs::write("/sys/kernel/mm/ksm/run", "1").context("`merge-pages` needs a kernel with KSM")?;
        }
        let layout = Layout(config.directory);
        fs::create_dir_all(layout.scratch())?;
        let envd = hex::encode(&Sha256::digest(config.envd)[..12]);
        install(config.envd, &layout.envd(&envd)).context("installing envd")?;

        let mut stage = Stage { scratch: layout.scratch(), parts: config.parts, criu_notes: Arc::default() };
        let (criu, bare_stage) = (config.criu.clone(), stage.clone());
        stage.criu_notes = on_own_thread(move || criu::probe_kernel(&criu, &bare_stage)).await?.into();
        Ok(Self(Arc::new(Shared {
            images: ImageMounts::open(layout.images(), config.block)?,
            disks: Spares::keep(Disks::open(layout.0.join("disks"))?, config.spare_disks),
            room: Room::watch(layout.0.clone()),
            most_processes: fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse::<u64>()? / SHARE_OF_PIDS,
            idmap: Arc::new(IdMap::new(&config.helper)?),
            layout,
            stage,
            cgroups: config.cgroups,
            criu: config.criu,
            criu_version,
            merge_pages: config.merge_pages,
            envd,
            helper: config.helper,
        })))
    }

    async fn start(&self, launch: Launch, memory: Option<&Memory>) -> Result<Box<dyn Instance>> {
        let shared = &self.0;
        let image = shared.images.mount(&launch.manifest.disk, &shared.idmap).await?;
        let top =
            launch.manifest.files.last().map_or_else(|| image.clone(), |part| files::tree(&shared.stage.parts, part));
        let (maker, disk_mib) = (shared.clone(), launch.machine.disk_mib);
        let disk = tokio::task::spawn_blocking(move || {
            let disk = maker.disks.take(disk_mib).context("making the sandbox's disk")?;
            // overlayfs takes the owner and mode of `/` from the upper.
            files::copy_status(&fs::metadata(top)?, &disk.tree()).map(|()| disk)
        });
        let limits = Limits {
            cpus: launch.machine.cpus,
            memory_bytes: launch.machine.memory_mib << 20,
            processes: (launch.machine.memory_mib * PROCESSES_PER_MIB).min(shared.most_processes),
        };
        let cgroup = shared.cgroups.create(launch.sandbox.as_str(), limits)?;
        let first = OnceLock::new();
        let started = async {
            let disk = disk.await??;
            let upper = Some(disk.as_fd().try_clone_to_owned()?);
            let root = Root { image, lower: launch.manifest.files.clone(), upper };
            let (envd, volumes) = match memory {
                Some(memory) => self.restore_guest(&launch, memory, root, &cgroup, &first).await?,
                None => self.boot_guest(&launch, root, &cgroup, &first).await?,
            };
            let process = first.get().context("CRIU did not say which process it restored")?.clone();
            let record = Record::new(process.id().clone(), disk.device().to_owned(), envd, volumes);
            let mut container = Container::new(shared.clone(), &launch, process, disk, record)?;
            container.set_mounts(launch.mounts.clone()).await?;
            anyhow::Ok(container)
        }
        .await;
        if started.is_err() {
            let _ = cgroup.destroy().await;
            if let Some(process) = first.get() {
                let _ = process.kill().await;
            }
        }
        Ok(Box::new(started?))
    }

    async fn boot_guest(
        &self,
        launch: &Launch,
        root: Root,
        cgroup: &Cgroup,
        first: &OnceLock<Process>,
    ) -> Result<(String, Vec<Volume>)> {
        let (shared, memory_mib) = (self.0.clone(), launch.machine.memory_mib);
        let confinement = shared.confinement(cgroup);
        let process = on_own_thread(move || {
            shared.stage.enter(|run| {
                shared.stage.mount_root(run, &root)?;
                dev::stage(run, &shared.layout.envd(&shared.envd), memory_mib, None)
            })?;
            init::boot(&shared.helper, &confinement)
        })
        .await?;
        connect(launch, first.get_or_init(|| process)).await?;
        Ok((self.0.envd.clone(), Vec::new()))
    }

    async fn restore_guest(
        &self,
        launch: &Launch,
        memory: &Memory,
        root: Root,
        cgroup: &Cgroup,
        first: &OnceLock<Process>,
    ) -> Result<(String, Vec<Volume>)> {
        let shared = self.0.clone();
        let mut detail = Detail::read(&memory.detail)?;
        let state = shared.stage.parts.path(&memory.state);

        // CRIU needs every mount that the snapshot had. One that this guest is not to have is an empty stand-in.
        let mut trees: Vec<Option<OwnedFd>> = Vec::new();
        for volume in &mut detail.volumes {
            volume.source = launch.mounts.iter().find(|mount| mount.path == volume.path).cloned();
            trees.push(volume.source.as_ref().map(|mount| shared.idmap.bind(&mount.directory)).transpose()?);
        }
        let staged = |index| format!("/run/volume{index}");
        let external = external_mounts(stage::DEV, stage::ENVD, (0..trees.len()).map(staged));

        let (envd, saved_dev) = (shared.layout.envd(&detail.envd), state.join("dev"));
        let (confinement, memory_mib) = (shared.confinement(cgroup), launch.machine.memory_mib);
        let criu = on_own_thread(move || {
            shared.stage.enter(|run| {
                shared.stage.mount_root(run, &root)?;
                for (index, tree) in trees.iter().enumerate() {
                    let target = stage::place(run, &staged(index));
                    fs::create_dir(&target)?;
                    match tree {
                        Some(tree) => stage::attach(tree, &target)?,
                        // CRIU sets the flags that the volume had, and cannot clear any.
                        None => rustix::mount::mount("tmpfs", &target, "tmpfs", MountFlags::NODEV, c"size=4k")?,
                    }
                }
                dev::stage(run, &envd, memory_mib, Some(&saved_dev))
            })?;
            Criu::spawn(&shared.criu, &confinement)
        })
        .await?;
        let hook = |hook| async move {
            let Hook::Namespaces { pid } = hook else { return Ok(()) };
            let process = Process::open(pid)?;
            connect(launch, first.get_or_init(|| process)).await
        };
        criu.run(Task::Restore, &state, &external, hook).await.context("cannot restore the sandbox's processes")?;
        Ok((detail.envd, detail.volumes))
    }
}

/// The keys are stored in CRIU's images.
pub fn external_mounts(dev: &str, envd: &str, volumes: impl Iterator<Item = String>) -> Vec<External> {
    let fixed = [("dev", dev), ("envd", envd)].map(|(key, path)| External { key: key.into(), path: path.into() });
    let volumes = volumes.enumerate().map(|(index, path)| External { key: format!("volume{index}"), path });
    fixed.into_iter().chain(volumes).collect()
}

async fn connect(launch: &Launch, guest: &Process) -> Result<()> {
    let namespace = File::open(format!("/proc/{}/ns/net", guest.id().pid))?;
    Ok(launch.net.attach_container(namespace.as_fd()).await?)
}

fn install(binary: &[u8], path: &Path) -> Result<()> {
    if !path.exists() {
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
        self.start(launch, None).await
    }

    async fn restore(&self, launch: Launch) -> Result<Box<dyn Instance>> {
        let manifest = launch.manifest.clone();
        self.start(launch, Some(manifest.memory.as_ref().context("the snapshot has no memory")?)).await
    }

    async fn adopt(&self, launch: Launch, record: serde_json::Value) -> Result<Box<dyn Instance>> {
        let record = Record::read(record)?;
        let (process, disk) = (Process::find(&record.process)?, Disk::mount(record.disk.clone())?);
        disk.refuse_new_data(false)?;
        let container = Container::new(self.0.clone(), &launch, process, disk, record)?;
        container.revive()?;
        Ok(Box::new(container))
    }

    async fn sweep(&self, keep: &HashSet<SandboxId>) -> Result<()> {
        for name in self.0.cgroups.list() {
            if !name.parse().is_ok_and(|id| keep.contains(&id)) {
                self.0.cgroups.get(&name).destroy().await?;
            }
        }
        Ok(())
    }

    async fn forget(&self, Holds { layers, .. }: &Holds) {
        if let Err(error) = self.0.images.unmount(|top| layers.iter().any(|layer| layer.as_str() == top)).await {
            tracing::warn!("an unused image stays mounted: {error:#}");
        }
    }

    async fn shutdown(&self) -> Result<()> {
        let disks = self.0.disks.clone();
        tokio::task::spawn_blocking(move || disks.close()).await?;
        self.0.images.unmount(|_| true).await
    }
}
