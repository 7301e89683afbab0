//! Booting and restoring a microVM.

use std::path::PathBuf;
use std::sync::Arc;

use aenv_backend::{Launch, Memory, layers};
use aenv_block::{DiskKind, DiskSpec};
use aenv_image::LayerId;
use aenv_model::Machine;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};

use crate::api::Api;
use crate::backend::Shared;
use crate::instance::MicroVm;
use crate::jail::{self, Content, Jail, Plan, file};
use crate::stored::{self, Detail, FORMAT, Platform, Record};
use crate::{Programs, blocking, invalid, machine};

enum Origin<'a> {
    Kernel,
    Snapshot(&'a Memory),
}

struct Start<'a> {
    shared: &'a Arc<Shared>,
    launch: &'a Launch,
    origin: Origin<'a>,
    platform: Platform,
    programs: Arc<Programs>,
}

pub async fn boot(shared: &Arc<Shared>, launch: &Launch) -> Result<MicroVm> {
    machine::check(launch.machine)?;
    let store = shared.store.clone();
    let disk = launch.manifest.disk.clone();
    let measure = move || {
        Ok((
            layers::virtual_size(&store, &disk)?,
            layers::data_bytes(&store, &disk)?,
        ))
    };
    let (filesystem_bytes, data_bytes) = blocking(measure).await?;
    let drive_bytes = machine::drive_bytes(launch.machine, filesystem_bytes);
    let platform = Platform {
        cpu: shared.cpu.clone(),
        kernel: shared.kernel.id().into(),
        firecracker: shared.programs.id().into(),
        firecracker_version: shared.programs.version().into(),
        drive_bytes,
        drive_quota: Some(machine::drive_quota(
            launch.machine,
            drive_bytes,
            data_bytes,
        )),
    };
    Start {
        shared,
        launch,
        origin: Origin::Kernel,
        platform,
        programs: shared.programs.clone(),
    }
    .run()
    .await
}

pub async fn restore(shared: &Arc<Shared>, launch: &Launch) -> Result<MicroVm> {
    let memory = launch
        .manifest
        .memory
        .as_ref()
        .context("the snapshot has no memory")?;
    // A group's copy has its own shares, so every lock on them can be given back.
    let shares = launch.mounts.iter().filter(|mount| mount.is_share);
    shared.volumes.expect_locks(&launch.sandbox, shares);
    let Detail { platform, .. } = stored::read(&memory.detail)?;
    let remedy = "start it from its files alone, or build it again";
    if platform.cpu != shared.cpu {
        let theirs = &platform.cpu;
        let ours = &shared.cpu;
        return Err(invalid(format!(
            "its memory was captured on {theirs}, and this host has {ours}: {remedy}"
        )));
    }
    if launch.machine != memory.machine {
        let Machine {
            cpus,
            memory_mib,
            disk_mib,
            ..
        } = memory.machine;
        let captured =
            format!("{cpus} processors, {memory_mib} MiB of memory and {disk_mib} MiB of disk");
        return Err(invalid(format!(
            "its memory was captured with {captured}: ask for those, or {remedy}"
        )));
    }
    let state = shared.parts.path(&memory.state);
    let programs = shared.installed.get(
        &platform.firecracker,
        &platform.firecracker_version,
        Some(&state),
    )?;
    Start {
        shared,
        launch,
        origin: Origin::Snapshot(memory),
        platform,
        programs,
    }
    .run()
    .await
}

/// A drive's name is never used twice, so no guest can be given what an earlier one left.
pub fn new_drive_name(sandbox: &SandboxId) -> String {
    format!("drive-{sandbox}-{:08x}", rand::random::<u32>())
}

pub fn owner_of_drive(name: &str) -> Option<SandboxId> {
    name.strip_prefix("drive-")?.split_once('-')?.0.parse().ok()
}

/// A layer of memory is the top of only one stack. So all guests of a snapshot get one file, and one page cache.
pub fn memory_file(memory: &Memory) -> Result<DiskSpec> {
    let top = top_of(memory)?;
    let size = machine::memory_bytes(memory.machine);
    Ok(DiskSpec {
        name: memory_name(top),
        layers: memory.layers.clone(),
        size,
        kind: DiskKind::Memory,
    })
}

pub fn memory_name(top: &LayerId) -> String {
    format!("memory-{top}")
}

pub fn top_of(memory: &Memory) -> Result<&LayerId> {
    memory
        .layers
        .last()
        .context("the snapshot's memory has no layers")
}

/// What all guests of a snapshot map.
pub struct SharedFiles {
    pub memory: PathBuf,
    firecracker: PathBuf,
}

pub async fn shared_files(
    shared: &Arc<Shared>,
    memory: &Memory,
    programs: &Programs,
) -> Result<SharedFiles> {
    let shown = shared
        .block
        .attach(memory_file(memory)?)
        .await
        .context("cannot read its memory")?;
    let owner = shared.clone();
    let top = top_of(memory)?.clone();
    let original = programs.firecracker.clone();
    let firecracker = blocking(move || {
        owner
            .copies
            .get(&top, &original)
            .context("copying Firecracker")
    })
    .await?;
    Ok(SharedFiles {
        memory: shown.path,
        firecracker,
    })
}

impl Start<'_> {
    async fn run(self) -> Result<MicroVm> {
        let shared = self.shared;
        let sandbox = &self.launch.sandbox;
        let drive = new_drive_name(sandbox);
        let mut jail = None;
        let started = self.try_run(&drive, &mut jail).await;
        if started.is_err() {
            let _ = shared.destroy(sandbox, jail.as_deref(), &drive).await;
        }
        started
    }

    async fn try_run(self, drive: &str, started: &mut Option<Arc<Jail>>) -> Result<MicroVm> {
        let Self {
            shared,
            launch,
            origin,
            platform,
            programs,
        } = self;
        let user = jail::new_user();
        let disk = launch.manifest.disk.clone();
        let kind = DiskKind::Drive {
            quota: platform.drive_quota,
        };
        let spec = DiskSpec {
            name: drive.into(),
            layers: disk.clone(),
            size: platform.drive_bytes,
            kind,
        };
        // Neither is dropped half done, so that what it made can be cleared away.
        let (attached, tap) =
            tokio::join!(shared.block.attach(spec), launch.net.attach_vm(user, user));
        let attached = attached.context("cannot make the sandbox's disk")?;
        let tap = tap?;

        let (mut files, memory): (_, Vec<LayerId>) = match origin {
            Origin::Kernel => {
                let files = vec![
                    (file::KERNEL, Content::ReadOnly(shared.kernel.path.clone())),
                    (
                        file::INITRAMFS,
                        Content::ReadOnly(shared.initramfs_for(self.launch.machine)),
                    ),
                    (
                        file::CONFIG,
                        Content::Bytes(
                            machine::config(launch.machine, &tap.name)
                                .to_string()
                                .into(),
                        ),
                    ),
                ];
                (files, Vec::new())
            }
            Origin::Snapshot(memory) => {
                shared
                    .paused
                    .release(std::slice::from_ref(top_of(memory)?))
                    .await;
                let SharedFiles {
                    memory: shown,
                    firecracker,
                } = shared_files(shared, memory, &programs).await?;
                let state = shared.parts.path(&memory.state).join(file::STATE);
                let files = [
                    (file::MEMORY, shown),
                    (file::STATE, state),
                    (file::SHARED_PROGRAM, firecracker),
                ];
                (
                    files
                        .map(|(name, path)| (name, Content::ReadOnly(path)))
                        .into(),
                    memory.layers.clone(),
                )
            }
        };
        files.push((file::DRIVE, Content::Drive(attached.path)));
        let plan = Plan {
            id: launch.sandbox.to_string(),
            user,
            programs: programs.clone(),
            mount_point: shared.mount_point.clone(),
            room_bytes: machine::memory_bytes(launch.machine),
            files,
            netns: Some(tap.netns),
            cgroup: Some(
                shared
                    .cgroups
                    .create(launch.sandbox.as_str(), machine::limits(launch.machine))?,
            ),
        };
        let jail = started.insert(Arc::new(Jail::start(plan).await?)).clone();

        let process = jail.process.id().clone();
        let drive = drive.to_owned();
        let record = Record {
            version: FORMAT,
            process,
            platform,
            drive,
            disk,
            merged: None,
            memory,
            snapshots: 0,
        };
        // Before it runs, since a restored guest may be using its volumes.
        let vm = MicroVm::new(shared.clone(), launch, jail.clone(), programs, record)?;
        if let Origin::Snapshot(_) = origin {
            Api(&jail)
                .load(&tap.name)
                .await
                .context("cannot restore the sandbox's memory")?;
        }
        Ok(vm)
    }
}
