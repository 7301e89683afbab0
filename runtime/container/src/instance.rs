//! One running container.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aenv_backend::disk::Disk;
use aenv_backend::{
    CaptureOptions, Cgroup, Holds, Instance, Launch, Manifest, Process, Standstill, VolumeMount,
    on_own_thread,
};
use aenv_guest::Dial;
use aenv_node_api::{LimitsHit, Usage};
use aenv_wire::FULL_DISK_BYTES;
use aenv_wire::init::Wake;
use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};

use crate::backend::Shared;
use crate::capture::Made;
use crate::criu::Sharer;
use crate::dev::Dev;
use crate::ports::Ports;
use crate::record::{self, Record, Volume};
use crate::{inside, locks};

pub struct Container {
    pub(crate) shared: Arc<Shared>,
    pub(crate) launch: Launch,
    pub(crate) process: Process,
    pub(crate) cgroup: Cgroup,
    pub(crate) dev: Dev,
    pub(crate) disk: Arc<Disk>,
    pub(crate) ports: Arc<Ports>,
    pub(crate) record: Record,
    cpu_sample: (Instant, Duration),
    _sharer: Sharer,
}

impl Container {
    pub fn new(
        shared: &Arc<Shared>,
        launch: &Launch,
        process: Process,
        disk: Arc<Disk>,
        record: Record,
        sharer: Sharer,
    ) -> Result<Self> {
        let dev = Dev::of(process.id().pid).context("the container ended as it started")?;
        Ok(Self {
            shared: shared.clone(),
            launch: launch.clone(),
            cgroup: shared.cgroups.get(launch.sandbox.as_str()),
            ports: Arc::new(Ports::new(process.clone(), dev.clone())),
            cpu_sample: (Instant::now(), Duration::ZERO),
            _sharer: sharer,
            dev,
            disk,
            process,
            record,
        })
    }

    pub async fn adopt(
        shared: &Arc<Shared>,
        launch: &Launch,
        record: &serde_json::Value,
    ) -> Result<Self> {
        let mut record: Record = record::read(record)?;
        let process = Process::find(&record.process)?;
        // A capture may have come after the record was saved, and what only that one needed may be gone.
        let (disk, layers) = shared
            .disks
            .adopt(&record.disk, record.drive.as_ref())
            .await?;
        record.own.layers = layers;
        record.merged = None;
        if !record
            .images
            .iter()
            .all(|part| shared.stage.parts.path(part).exists())
        {
            record.images.clear();
        }
        let container = Self::new(
            shared,
            launch,
            process,
            shared.room.protect(disk),
            record,
            Sharer::default(),
        )?;
        container.undo_capture().map(|()| container)
    }

    /// Undoes a capture that was not seen through.
    fn undo_capture(&self) -> Result<()> {
        self.cgroup.thaw()?;
        if self.is_stopped()? {
            self.signal_all(Signal::CONT);
        }
        Ok(())
    }

    pub(crate) fn is_stopped(&self) -> Result<bool> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id().pid))?;
        Ok(status.contains("State:\tT"))
    }

    pub(crate) fn signal_all(&self, signal: Signal) {
        let processes = self.cgroup.processes().into_iter();
        for pid in processes.filter_map(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    pub async fn mount_volumes(&mut self, mounts: Vec<VolumeMount>) -> Result<()> {
        self.launch.mounts.clone_from(&mounts);
        let wanted = |volume: &Volume| {
            volume
                .source
                .as_ref()
                .is_some_and(|source| mounts.contains(source))
        };
        while let Some(index) = self
            .record
            .volumes
            .iter()
            .position(|volume| !wanted(volume))
        {
            let path = &self.record.volumes[index].mount_point;
            inside::unmount(&self.process, path)
                .await
                .with_context(|| format!("unmounting {path}"))?;
            self.record.volumes.remove(index);
        }
        for mount in mounts {
            if self
                .record
                .volumes
                .iter()
                .all(|volume| volume.source.as_ref() != Some(&mount))
            {
                let tree = self.shared.idmap.bind(&mount)?;
                let mount_point = inside::mount(&self.process, tree, &mount.path)
                    .await
                    .map_err(|error| {
                        let message = format!("cannot mount a volume at {}: {error:#}", mount.path);
                        aenv_model::Error::new(aenv_model::ErrorKind::Invalid, message)
                    })?;
                self.record.volumes.push(Volume {
                    path: mount.path.clone(),
                    mount_point,
                    source: Some(mount),
                });
            }
        }
        Ok(())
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

    fn drive(&self) -> Option<String> {
        self.disk.drive().map(str::to_owned)
    }

    async fn write_out(&self) -> Result<()> {
        self.on_disk(Disk::write_out).await
    }

    fn holds_volume_lock(&self) -> bool {
        let volumes = self.launch.mounts.iter().filter(|it| !it.is_share);
        locks::any_is_held_in(&self.cgroup, volumes.map(|it| it.directory.as_path()))
    }

    fn holds(&self) -> Holds {
        let Record {
            own,
            merged,
            images,
            ..
        } = &self.record;
        let mut holds = self.launch.manifest.holds();
        holds.layers.extend(
            own.layers
                .iter()
                .chain(merged.iter().flat_map(|merged| &merged.layers))
                .cloned(),
        );
        holds.parts.extend(images.iter().cloned());
        holds
    }

    fn exited(&self) -> BoxFuture<'static, String> {
        let process = self.process.clone();
        let cgroup = self.cgroup.clone();
        let memory_mib = self.launch.machine.memory_mib;
        Box::pin(async move {
            let how = process.exited().await;
            match cgroup.usage().oom_kills {
                0 => format!("its init process {how}"),
                _ => format!("it ran out of its {memory_mib} MiB of memory"),
            }
        })
    }

    async fn capture(
        &mut self,
        options: CaptureOptions,
        standstill: Standstill,
    ) -> Result<Manifest> {
        let made = Mutex::<Made>::default();
        let taken = self.take(options, &standstill, &made).await;
        if options.settle
            && let Err(error) = self.admit_connections().await
        {
            tracing::warn!(sandbox = %self.launch.sandbox, "new connections stay delayed for a while: {error:#}");
        }
        let Made { parts, layers, .. } = made.into_inner();
        if let Some(layers) = layers {
            self.record.own.layers = layers;
        }
        if taken.is_err() {
            let _ = self.undo_capture();
            self.shared.holders.forget(&parts);
            let folder = self.shared.stage.parts.clone();
            let _ =
                on_own_thread(move || Ok(parts.iter().try_for_each(|part| folder.remove(part))?))
                    .await;
        }
        taken
    }

    async fn set_mounts(&mut self, mounts: Vec<VolumeMount>) -> Result<()> {
        self.mount_volumes(mounts).await
    }

    async fn set_hostname(&self, hostname: &str) -> Result<()> {
        inside::set_hostname(&self.process, hostname).await
    }

    async fn usage(&mut self) -> Option<Usage> {
        let now = Instant::now();
        let usage = self.cgroup.usage();
        let (then, cpu_before) = std::mem::replace(&mut self.cpu_sample, (now, usage.cpu));
        let busy = usage
            .cpu
            .saturating_sub(cpu_before)
            .div_duration_f64(now - then)
            / f64::from(self.launch.machine.cpus);
        let space = self.disk.space().ok()?;
        Some(Usage {
            unix_seconds: SystemTime::UNIX_EPOCH
                .elapsed()
                .ok()?
                .as_secs()
                .try_into()
                .ok()?,
            cpus: self.launch.machine.cpus,
            cpu_percent: (busy * 100.0).min(100.0),
            memory_used: usage.memory_bytes.saturating_sub(usage.cache_bytes),
            memory_cache: usage.cache_bytes,
            memory_total: self.launch.machine.memory_mib << 20,
            disk_used: space.used,
            disk_total: space.used + space.available,
            limits_hit: LimitsHit {
                memory: usage.oom_kills > 0,
                processes: usage.refused_forks > 0,
                disk: space.available < FULL_DISK_BYTES || space.out_of_inodes,
                host_disk: self.disk.has_refused_data(),
            },
        })
    }

    async fn kill(self: Box<Self>) -> Result<()> {
        let end_guest = async {
            // The end of pid 1 ends the rest, but a frozen guest must be killed whole before it may thaw.
            // With nesting, it may have frozen a part of itself.
            if !self.cgroup.is_frozen() && !self.launch.machine.nesting {
                self.process.kill().await?;
            }
            self.cgroup.destroy().await?;
            self.process.kill().await?;
            self.ports.cut();
            Ok(())
        };
        self.shared.disks.destroy(self.disk, end_guest).await
    }
}
