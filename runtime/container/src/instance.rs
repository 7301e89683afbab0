//! One running container.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aenv_backend::{
    CaptureOptions, Cgroup, Holds, Instance, Launch, Manifest, Memory, PartId, Process, ProcessId, VolumeMount,
    on_own_thread,
};
use aenv_guest::Dial;
use aenv_node_api::{BackendKind, LimitsHit, Machine, Usage};
use aenv_wire::FULL_DISK_BYTES;
use aenv_wire::init::Wake;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::future::BoxFuture;
use rustix::process::{Pid, Signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::backend::{Shared, external_mounts};
use crate::criu::{Criu, Hook, Task};
use crate::dev::{Dev, GUEST_ENVD};
use crate::disk::Disk;
use crate::files::{self, Baseline};
use crate::inside;
use crate::ports::Ports;
use crate::stage::{self, Confinement, Root};

const FORMAT: u64 = 1;

/// Each layer slows every lookup, and overlayfs takes only so many. Past the most, all but the lowest few are merged:
/// those are a template's steps, which are large and widely shared.
const MOST_LAYERS: usize = 48;
const LAYERS_LEFT_APART: usize = 24;
const MOST_INCREMENTS: usize = 16;

/// What the journal keeps of a running container.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    pub process: ProcessId,
    /// The loop device, which is the guest's for as long as its process lives.
    pub disk: PathBuf,
    envd: String,
    volumes: Vec<Volume>,
}

/// What a manifest keeps beside CRIU's images.
#[derive(Serialize, Deserialize)]
pub struct Detail {
    version: u64,
    criu: String,
    pub envd: String,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub path: String,
    /// `path` with the guest's links resolved.
    mount_point: String,
    /// Absent for an empty stand-in.
    pub source: Option<VolumeMount>,
}

impl Record {
    pub fn new(process: ProcessId, disk: PathBuf, envd: String, volumes: Vec<Volume>) -> Self {
        Self { version: FORMAT, process, disk, envd, volumes }
    }

    pub fn read(value: serde_json::Value) -> Result<Self> {
        read_versioned(&value)
    }
}

impl Detail {
    pub fn read(value: &serde_json::Value) -> Result<Self> {
        read_versioned(value)
    }
}

fn read_versioned<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    ensure!(
        value["version"].as_u64().is_some_and(|version| version <= FORMAT),
        "a newer aenv made this sandbox: upgrade aenv"
    );
    Ok(T::deserialize(value)?)
}

pub struct Container {
    shared: Arc<Shared>,
    origin: Arc<Manifest>,
    machine: Machine,
    process: Process,
    cgroup: Cgroup,
    dev: Dev,
    disk: Arc<Disk>,
    ports: Arc<Ports>,
    record: Record,
    /// Stacked, these equal the upper as it was at the last capture, which `baseline` describes.
    increments: Vec<PartId>,
    baseline: Arc<Baseline>,
    /// The upper as the first of them has it, and the bytes that it took then.
    first: (Arc<Baseline>, u64),
    cpu_sample: (Instant, Duration),
}

/// A copy of the upper's changes.
struct Increment {
    /// How many of the earlier increments it goes on top of.
    above: usize,
    baseline: Baseline,
}

impl Container {
    pub fn new(shared: Arc<Shared>, launch: &Launch, process: Process, disk: Disk, record: Record) -> Result<Self> {
        let cgroup = shared.cgroups.get(launch.sandbox.as_str());
        let dev = Dev::of(process.id().pid).context("the container ended as it started")?;
        Ok(Self {
            ports: Arc::new(Ports::new(process.clone(), dev.clone())),
            dev,
            disk: shared.room.protect(disk),
            origin: launch.manifest.clone(),
            machine: launch.machine,
            cpu_sample: (Instant::now(), Duration::ZERO),
            increments: Vec::new(),
            baseline: Arc::default(),
            first: Default::default(),
            shared,
            process,
            cgroup,
            record,
        })
    }

    /// Undoes a capture that was not seen through.
    pub fn revive(&self) -> Result<()> {
        self.cgroup.thaw()?;
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id().pid))?;
        if status.contains("State:\tT") {
            for pid in self.cgroup.processes().into_iter().filter_map(Pid::from_raw) {
                let _ = rustix::process::kill_process(pid, Signal::CONT);
            }
        }
        Ok(())
    }

    fn new_part(&self, made: &mut Vec<PartId>) -> Result<(PartId, PathBuf)> {
        let (part, directory) = self.shared.stage.parts.create()?;
        made.push(part.clone());
        Ok((part, directory))
    }

    /// `made` gathers the new parts, for the caller to remove on an error.
    async fn take(&mut self, options: CaptureOptions, made: &mut Vec<PartId>) -> Result<Manifest> {
        let (layer, directory) = self.new_part(made)?;
        let layer_tree = directory.join("fs");
        self.ports.cut();
        let (memory, increment) = if options.memory {
            let (state, directory) = self.new_part(made)?;
            let increment = self.dump(&directory, layer_tree, options.stop).await;
            let increment = increment.context("cannot save the sandbox's processes")?;
            let volumes = self.record.volumes.iter().map(|volume| Volume { source: None, ..volume.clone() }).collect();
            let (criu, envd) = (self.shared.criu_version.clone(), self.record.envd.clone());
            let detail = serde_json::to_value(Detail { version: FORMAT, criu, envd, volumes })?;
            (Some(Memory { machine: self.machine, layers: Vec::new(), state, earlier: Vec::new(), detail }), increment)
        } else {
            self.cgroup.freeze().await?;
            let increment = self.copy_changes(layer_tree).await?;
            if !options.stop {
                self.cgroup.thaw()?;
            }
            (None, increment)
        };

        let mut increments = self.increments[..increment.above].to_vec();
        increments.push(layer);
        let mut files = [&self.origin.files[..], &increments].concat();
        if files.len() > MOST_LAYERS {
            files = self.flatten(files, made).await.context("merging the sandbox's layers")?;
        }
        (self.increments, self.baseline) = (increments, Arc::new(increment.baseline));
        if increment.above == 0 {
            self.first = (self.baseline.clone(), self.disk.space().map_or(0, |space| space.used));
        }
        Ok(Manifest {
            backend: Some(BackendKind::Container),
            disk: self.origin.disk.clone(),
            files,
            memory,
            ..Manifest::default()
        })
    }

    async fn dump(&self, state: &Path, layer_tree: PathBuf, stop: bool) -> Result<Increment> {
        let shared = self.shared.clone();
        let criu = on_own_thread(move || {
            shared.stage.enter(|_| Ok(()))?;
            Criu::spawn(&shared.criu, &Confinement::default())
        })
        .await?;
        let external =
            external_mounts("/dev", GUEST_ENVD, self.record.volumes.iter().map(|volume| volume.mount_point.clone()));
        let task = Task::Dump { pid: self.process.id().pid, stop };
        let increment = std::sync::OnceLock::new();
        let hook = |hook| {
            let (dev, saved, layer_tree, increment) =
                (self.dev.clone(), state.join("dev"), layer_tree.clone(), &increment);
            async move {
                if let Hook::Dumped = hook {
                    on_own_thread(move || dev.save(&saved)).await.context("copying /dev/shm")?;
                    let _ = increment.set(self.copy_changes(layer_tree).await?);
                }
                Ok(())
            }
        };
        criu.run(task, state, &external, hook).await?;
        increment.into_inner().context("CRIU skipped its post-dump hook")
    }

    /// Only while the guest is stopped.
    async fn copy_changes(&self, to: PathBuf) -> Result<Increment> {
        let upper = self.disk.tree();
        let earlier = match self.increments.len() {
            0 => None,
            count @ ..MOST_INCREMENTS => Some((count, self.baseline.clone())),
            // All but the first are replaced. So is that one, once most of the upper is newer.
            _ if self.disk.space()?.used < 2 * self.first.1 => Some((1, self.first.0.clone())),
            _ => None,
        };
        let cgroup = self.cgroup.clone();
        on_own_thread(move || {
            let mapped = files::mapped_for_writing(&cgroup.processes());
            if let Some((above, earlier)) = earlier {
                if let Some(baseline) = files::copy_changes(&upper, &to, &earlier, &mapped)? {
                    return Ok(Increment { above, baseline });
                }
                fs::remove_dir_all(&to)?;
            }
            let baseline = files::copy_changes(&upper, &to, &Baseline::default(), &mapped)?;
            Ok(Increment { above: 0, baseline: baseline.context("a full copy was refused")? })
        })
        .await
        .context("copying the sandbox's files")
    }

    async fn flatten(&self, mut layers: Vec<PartId>, made: &mut Vec<PartId>) -> Result<Vec<PartId>> {
        let shared = self.shared.clone();
        let image = shared.images.mount(&self.origin.disk, &shared.idmap).await?;
        let view = Root { image, lower: layers.clone(), upper: None };
        let merged: Vec<_> =
            layers.drain(LAYERS_LEFT_APART..).map(|part| files::tree(&shared.stage.parts, &part)).collect();
        let (part, directory) = self.new_part(made)?;
        on_own_thread(move || {
            shared.stage.enter(|run| {
                shared.stage.mount_root(run, &view)?;
                files::flatten(&stage::place(run, stage::ROOT), &merged, &directory.join("fs"))
            })
        })
        .await?;
        layers.push(part);
        Ok(layers)
    }
}

#[async_trait]
impl Instance for Container {
    fn dialer(&self) -> Arc<dyn Dial> {
        self.ports.clone()
    }

    fn wake(&self) -> Wake {
        Wake::default()
    }

    fn record(&self) -> serde_json::Value {
        serde_json::json!(self.record)
    }

    fn holds(&self) -> Holds {
        let parts = self.origin.files.iter().chain(&self.increments);
        Holds { layers: self.origin.disk.clone(), parts: parts.cloned().collect() }
    }

    fn exited(&self) -> BoxFuture<'static, String> {
        let (process, cgroup, memory_mib) = (self.process.clone(), self.cgroup.clone(), self.machine.memory_mib);
        Box::pin(async move {
            let how = process.exited().await;
            match cgroup.usage().oom_kills {
                0 => format!("its init process {how}"),
                _ => format!("it ran out of its {memory_mib} MiB of memory"),
            }
        })
    }

    async fn capture(&mut self, options: CaptureOptions) -> Result<Manifest> {
        let mut made = Vec::new();
        let taken = self.take(options, &mut made).await;
        if taken.is_err() {
            let _ = self.revive();
            let parts = self.shared.stage.parts.clone();
            let _ = on_own_thread(move || Ok(made.iter().try_for_each(|part| parts.remove(part))?)).await;
        }
        taken
    }

    async fn set_mounts(&mut self, mounts: Vec<VolumeMount>) -> Result<()> {
        let wanted = |volume: &Volume| volume.source.as_ref().is_some_and(|source| mounts.contains(source));
        while let Some(index) = self.record.volumes.iter().position(|volume| !wanted(volume)) {
            let path = &self.record.volumes[index].mount_point;
            inside::unmount(&self.process, path).await.with_context(|| format!("unmounting {path}"))?;
            self.record.volumes.remove(index);
        }
        for mount in mounts {
            if self.record.volumes.iter().all(|volume| volume.source.as_ref() != Some(&mount)) {
                let tree = self.shared.idmap.bind(&mount.directory)?;
                let mount_point = inside::mount(&self.process, tree, &mount.path).await.map_err(|error| {
                    let message = format!("cannot mount a volume at {}: {error:#}", mount.path);
                    aenv_node_api::Error::new(aenv_node_api::ErrorKind::Invalid, message)
                })?;
                self.record.volumes.push(Volume { path: mount.path.clone(), mount_point, source: Some(mount) });
            }
        }
        Ok(())
    }

    async fn set_hostname(&self, hostname: &str) -> Result<()> {
        inside::set_hostname(&self.process, hostname).await
    }

    async fn usage(&mut self) -> Option<Usage> {
        let (now, usage) = (Instant::now(), self.cgroup.usage());
        let (then, cpu_before) = std::mem::replace(&mut self.cpu_sample, (now, usage.cpu));
        let busy = usage.cpu.saturating_sub(cpu_before).div_duration_f64(now - then) / f64::from(self.machine.cpus);
        let space = self.disk.space().ok()?;
        Some(Usage {
            unix_seconds: SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs().try_into().ok()?,
            cpus: self.machine.cpus,
            cpu_percent: (busy * 100.0).min(100.0),
            memory_used: usage.memory_bytes.saturating_sub(usage.cache_bytes),
            memory_cache: usage.cache_bytes,
            memory_total: self.machine.memory_mib << 20,
            disk_used: space.used,
            disk_total: space.used + space.available,
            limits_hit: LimitsHit {
                memory: usage.oom_kills > 0,
                processes: usage.refused_forks > 0,
                disk: space.available < FULL_DISK_BYTES || space.out_of_inodes,
            },
        })
    }

    async fn kill(self: Box<Self>) -> Result<()> {
        // The end of pid 1 ends the rest, but a frozen guest must be killed whole before it may thaw.
        if !self.cgroup.is_frozen() {
            self.process.kill().await?;
        }
        self.cgroup.destroy().await?;
        self.process.kill().await?;
        self.ports.cut();
        let disk = self.disk;
        Ok(tokio::task::spawn_blocking(move || disk.discard()).await?)
    }
}
