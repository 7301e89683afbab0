//! Booting and restoring a container.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use aenv_backend::disk::Disk;
use aenv_backend::{
    Cgroup, Filesystem, Launch, Limits, Manifest, Memory, PartId, Process, on_own_thread,
};
use aenv_model::{NetworkPolicy, NetworkRules};
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::backend::Shared;
use crate::connections::network_namespace;
use crate::criu::{External, Hook, Sharer, Task};
use crate::instance::Container;
use crate::record::{self, Detail, FORMAT, Record, Volume};
use crate::stage::{self, Confinement, Root, Staged};
use crate::{dev, files, idmap, init, nesting, size};

/// What a kernel with that much memory would allow.
const PROCESSES_PER_MIB: u64 = 8;

/// A guest on its way, with all that must be cleared away if it does not get there.
struct Start<'a> {
    shared: &'a Arc<Shared>,
    launch: &'a Launch,
    sealed: Vec<Filesystem>,
    own: Filesystem,
    disk: Arc<Disk>,
    first: OnceLock<Process>,
}

/// What a boot or a restore adds to the record.
struct Begun {
    envd: String,
    volumes: Vec<Volume>,
    images: Vec<PartId>,
    sharer: Sharer,
}

pub async fn start(
    shared: &Arc<Shared>,
    launch: &Launch,
    memory: Option<&Memory>,
) -> Result<Container> {
    let start = Start::new(shared, launch).await?;
    let started = start.run(memory).await;
    if started.is_err() {
        let _ = start.destroy().await;
    }
    started
}

/// Restores a capture up to the moment at which its processes would run, and ends it there.
pub async fn test_restore(shared: &Arc<Shared>, like: &Launch, manifest: Manifest) -> Result<()> {
    let sandbox = SandboxId::random();
    let manifest = Arc::new(manifest);
    let memory = manifest
        .memory
        .as_ref()
        .context("the snapshot has no memory")?;
    let declared = NetworkRules {
        deny: vec![aenv_model::Rule::everything()],
        ..NetworkRules::default()
    };
    let net = Arc::new(
        shared
            .networks
            .acquire(
                &sandbox,
                &NetworkPolicy {
                    declared,
                    ..Default::default()
                },
            )
            .await?
            .with_membership(like.net.membership().cloned()),
    );
    let launch = Launch {
        sandbox,
        manifest: manifest.clone(),
        net,
        ..like.clone()
    };
    let tested = async {
        let start = Start::new(shared, &launch).await?;
        // The guest that was captured still has its locks on the files of volumes.
        let restored = start
            .restore(
                memory,
                Task::TestRestore {
                    locks: like.mounts.is_empty(),
                },
            )
            .await;
        restored.and(start.destroy().await)
    };
    let tested = tested.await;
    tested.and(launch.net.release().await.map_err(Into::into))
}

impl<'a> Start<'a> {
    /// The snapshot's own disk goes on being written to. One of another size becomes a layer under an empty one.
    async fn new(shared: &'a Arc<Shared>, launch: &'a Launch) -> Result<Self> {
        let mut sealed = launch.manifest.sealed.clone();
        let mib = launch.machine.disk_mib;
        sealed.extend(launch.manifest.own.clone().filter(|own| own.mib != mib));
        let own = launch.manifest.own.clone().filter(|own| own.mib == mib);
        let own = own.unwrap_or(Filesystem {
            layers: Vec::new(),
            mib,
        });
        let disk = shared.room.protect(
            shared
                .spares
                .take(&own)
                .await
                .context("making the sandbox's disk")?,
        );
        Ok(Self {
            shared,
            launch,
            sealed,
            own,
            disk,
            first: OnceLock::new(),
        })
    }

    async fn run(&self, memory: Option<&Memory>) -> Result<Container> {
        let Begun {
            envd,
            volumes,
            images,
            sharer,
        } = match memory {
            Some(memory) if record::read::<Detail>(&memory.detail)?.criu.is_some() => {
                self.restore(memory, Task::Restore).await?
            }
            idle => self.boot(idle).await?,
        };
        let process = self
            .first
            .get()
            .context("CRIU did not say which process it restored")?
            .clone();
        let record = Record {
            version: FORMAT,
            process: process.id().clone(),
            disk: self.disk.device().to_owned(),
            drive: self.disk.drive().map(str::to_owned),
            sealed: self.sealed.clone(),
            own: self.own.clone(),
            merged: None,
            images,
            envd,
            volumes,
        };
        let mut container = Container::new(
            self.shared,
            self.launch,
            process,
            self.disk.clone(),
            record,
            sharer,
        )?;
        container.mount_volumes(self.launch.mounts.clone()).await?;
        Ok(container)
    }

    async fn destroy(self) -> Result<()> {
        let cgroup = self.shared.cgroups.get(self.launch.sandbox.as_str());
        let end_guest = async {
            let destroyed = cgroup.destroy().await;
            match self.first.get() {
                Some(process) => destroyed.and(process.kill().await),
                None => destroyed,
            }
        };
        self.shared.disks.destroy(self.disk, end_guest).await
    }

    async fn create_cgroup(&self) -> Result<Cgroup> {
        let machine = self.launch.machine;
        let limits = Limits {
            cpus: machine.cpus,
            memory_bytes: machine.memory_mib << 20,
            processes: (machine.memory_mib * PROCESSES_PER_MIB).min(self.shared.most_processes),
        };
        let cgroup = self
            .shared
            .cgroups
            .create(self.launch.sandbox.as_str(), limits)?;
        self.shared.sizes.prepare(&cgroup, machine.cpus).await?;
        if machine.nesting {
            cgroup.delegate(idmap::ROOT)?;
        }
        Ok(cgroup)
    }

    async fn root(&self) -> Result<Root> {
        let Shared { lowers, stage, .. } = &**self.shared;
        let lower = lowers
            .mount(&self.launch.manifest, &self.sealed, &stage.parts)
            .await?;
        if let (true, Some(top)) = (self.own.layers.is_empty(), lower.last()) {
            // overlayfs takes the owner and mode of `/` from the upper.
            let top = top.clone();
            let tree = self.disk.tree();
            tokio::task::spawn_blocking(move || files::copy_status(&fs::metadata(top)?, &tree))
                .await??;
        }
        if self.launch.machine.nesting {
            let tree = self.disk.tree();
            let lower = lower.clone();
            tokio::task::spawn_blocking(move || nesting::prepare_disk(&tree, &lower)).await??;
        }
        Ok(Root {
            lower,
            upper: self.disk.as_fd().try_clone_to_owned()?,
        })
    }

    async fn boot(&self, idle: Option<&Memory>) -> Result<Begun> {
        let saved_dev = idle.map(|memory| self.shared.stage.parts.path(&memory.state).join("dev"));
        let shared = self.shared.clone();
        let root = self.root().await?;
        let memory_mib = self.launch.machine.memory_mib;
        let confinement = Confinement {
            cgroup: Some(self.create_cgroup().await?),
            merge_pages: shared.merge_pages,
            nesting: self.launch.machine.nesting,
        };
        let read_only = self.launch.read_only.clone();
        let (born, guest) = tokio::sync::oneshot::channel();
        let booted = on_own_thread(move || {
            shared.stage.enter(|run| {
                stage::mount_root(run, &root)?;
                shared.sizes.stage(run)?;
                if confinement.nesting {
                    size::stage_for_nesting(run)?;
                    nesting::stage(run)?;
                }
                dev::stage(
                    run,
                    &shared.layout.envd(&shared.envd),
                    memory_mib,
                    saved_dev.as_deref(),
                )
            })?;
            init::boot(&shared.helper, &confinement, &read_only, |process| {
                drop(born.send(process))
            })
        });
        let (booted, connected) = tokio::join!(booted, async { self.connect(guest.await?).await });
        booted.and(connected)?;
        Ok(Begun {
            envd: self.shared.envd.clone(),
            volumes: Vec::new(),
            images: Vec::new(),
            sharer: Sharer::default(),
        })
    }

    async fn restore(&self, memory: &Memory, task: Task) -> Result<Begun> {
        let shared = self.shared.clone();
        let mut detail: Detail = record::read(&memory.detail)?;
        let state = shared.stage.parts.path(&memory.state);

        // CRIU needs every mount that the snapshot had. One that this guest is not to have is an empty stand-in.
        let mut trees: Vec<Option<OwnedFd>> = Vec::new();
        for volume in &mut detail.volumes {
            volume.source = self
                .launch
                .mounts
                .iter()
                .find(|mount| mount.path == volume.path)
                .cloned();
            trees.push(
                volume
                    .source
                    .as_ref()
                    .map(|mount| shared.idmap.bind(mount))
                    .transpose()?,
            );
        }
        let staged = |index| format!("/run/volume{index}");
        let cgroup = self.create_cgroup().await?;
        let mut external = external_mounts(stage::DEV, stage::ENVD, (0..trees.len()).map(staged));
        external.extend(size::mounts_to_restore(&cgroup));

        let envd = shared.layout.envd(&detail.envd);
        let saved_dev = state.join("dev");
        let root = self.root().await?;
        let memory_mib = self.launch.machine.memory_mib;
        let stage = on_own_thread(move || {
            shared.stage.enter(|run| {
                stage::mount_root(run, &root)?;
                shared.sizes.stage(run)?;
                for (index, tree) in trees.iter().enumerate() {
                    let target = stage::place(run, &staged(index));
                    fs::create_dir(&target)?;
                    match tree {
                        Some(tree) => stage::attach(tree, &target)?,
                        // CRIU sets the flags that the volume had, and cannot clear any.
                        None => rustix::mount::mount(
                            "tmpfs",
                            &target,
                            "tmpfs",
                            MountFlags::NODEV,
                            c"size=4k",
                        )?,
                    }
                }
                dev::stage(run, &envd, memory_mib, Some(&saved_dev))
            })?;
            Staged::here()
        });
        let (worker, sharer) = self
            .shared
            .holders
            .restorer(memory, stage.await?, &cgroup)
            .await?;
        let delays_connections = detail.delays_connections;
        let hook = |hook| async move {
            let Hook::Namespaces { pid } = hook else {
                return Ok(());
            };
            self.connect(Process::open(pid)?).await?;
            if delays_connections {
                aenv_net::delay_new_connections(network_namespace(pid)?).await?;
            }
            Ok(())
        };
        let will_run = matches!(task, Task::Restore);
        worker
            .run(task, &state, &external, hook)
            .await
            .context("cannot restore the sandbox's processes")?;
        if let Some(first) = self.first.get().filter(|_| delays_connections && will_run) {
            aenv_net::admit_new_connections(network_namespace(first.id().pid)?).await?;
        }
        let images = memory
            .earlier
            .iter()
            .chain([&memory.state])
            .cloned()
            .collect();
        Ok(Begun {
            envd: detail.envd,
            volumes: detail.volumes,
            images,
            sharer,
        })
    }

    async fn connect(&self, first: Process) -> Result<()> {
        let namespace = network_namespace(self.first.get_or_init(|| first).id().pid)?;
        Ok(self.launch.net.attach_container(namespace.as_fd()).await?)
    }
}

/// The keys are stored in CRIU's images.
pub fn external_mounts(
    dev: &str,
    envd: &str,
    volumes: impl Iterator<Item = String>,
) -> Vec<External> {
    let fixed = [("dev", dev), ("envd", envd)].map(|(key, path)| External {
        key: key.into(),
        path: path.into(),
    });
    let volumes = volumes.enumerate().map(|(index, path)| External {
        key: format!("volume{index}"),
        path,
    });
    fixed.into_iter().chain(volumes).collect()
}
