//! Turning a container's disk into layers, and its processes into CRIU's images.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_backend::disk::Disk;
use aenv_backend::{
    CaptureOptions, Filesystem, Manifest, Memory, PartId, Standstill, layers, on_own_thread,
};
use aenv_image::LayerId;
use aenv_model::BackendKind;
use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::criu::{Hook, Task, chain, failure};
use crate::dev::GUEST_ENVD;
use crate::files::Copier;
use crate::instance::Container;
use crate::record::{Detail, FORMAT, Volume};
use crate::stage::Staged;
use crate::start::{external_mounts, test_restore};
use crate::{inside, nesting, size};

const STOPPING: Duration = Duration::from_secs(30);
const SAVING_DISK: &str = "saving the sandbox's disk";

/// What a capture has stored so far, even if it then fails.
#[derive(Default)]
pub struct Made {
    pub parts: Vec<PartId>,
    /// All the layers of the disk.
    pub layers: Option<Vec<LayerId>>,
    /// The copy of a disk that is not on a drive.
    files: Option<PartId>,
}

impl Container {
    /// After an error the guest may be left standing still.
    pub(crate) async fn take(
        &mut self,
        options: CaptureOptions,
        standstill: &Standstill,
        made: &Mutex<Made>,
    ) -> Result<Manifest> {
        // While the guest still runs, since this can be gigabytes.
        self.on_disk(if options.step {
            Disk::erase_free_blocks
        } else {
            Disk::write_out
        })
        .await?;
        self.ports.cut();
        if options.settle {
            self.settle_connections().await?;
        }
        standstill.ready().await;
        let is_dumped =
            options.memory && (!options.idle || inside::has_ipc_objects(&self.process).await?);
        if is_dumped && self.launch.machine.nesting {
            return Err(aenv_model::Error::guest(nesting::NO_CAPTURE).into());
        }
        let memory = if is_dumped {
            Some(
                self.dump(options.stop, standstill, made)
                    .await
                    .context("cannot save the sandbox's processes")?,
            )
        } else {
            self.cgroup.freeze().await?;
            let memory = if options.memory {
                Some(self.save_idle(made).await?)
            } else {
                None
            };
            self.save_disk(made).await?;
            standstill.stopped().await;
            if !options.stop {
                self.cgroup.thaw()?;
            }
            memory
        };

        let origin = &self.launch.manifest;
        let record = &mut self.record;
        let (layers, files) = {
            let made = made.lock();
            (made.layers.clone(), made.files.clone())
        };
        let mut own = None;
        if let Some(layers) = layers {
            let layers =
                layers::for_snapshot(&self.shared.store, &layers, &mut record.merged).await;
            own = Some(Filesystem {
                layers,
                mib: record.own.mib,
            });
        }
        let manifest = Manifest {
            backend: Some(BackendKind::Container),
            disk: origin.disk.clone(),
            files: origin.files.iter().cloned().chain(files).collect(),
            // A step's disk is never written again, so all who stand on it share one mount and its page cache.
            sealed: record
                .sealed
                .iter()
                .cloned()
                .chain(own.take_if(|_| options.step))
                .collect(),
            own,
            memory,
            group: None,
        };

        if let Some(Memory { earlier, state, .. }) = manifest.memory.as_ref().filter(|_| is_dumped)
        {
            if options.stop && options.test_restore {
                // The guest is about to end, and these images will be all that is left of it.
                let tested = test_restore(&self.shared, &self.launch, manifest.clone()).await;
                tested.context("the sandbox could not be resumed, so it was not paused")?;
            }
            self.record.images = earlier.iter().chain([state]).cloned().collect();
        }
        Ok(manifest)
    }

    async fn dump(
        &self,
        stop: bool,
        standstill: &Standstill,
        made: &Mutex<Made>,
    ) -> Result<Memory> {
        let shared = self.shared.clone();
        let (state, directory) = self.new_part(made)?;
        let images = directory.clone();
        let chain = self.record.images.clone();
        let cgroup = self.cgroup.clone();
        let (stage, earlier) = on_own_thread(move || {
            let chain = if shared.criu.shares_memory() {
                &chain[..]
            } else {
                &[]
            };
            let earlier = chain::link(&shared.stage.parts, &images, chain, &cgroup.processes())?;
            shared.stage.enter(|_| Ok(()))?;
            Ok((Staged::here()?, earlier))
        })
        .await?;
        let origin = self
            .launch
            .manifest
            .memory
            .iter()
            .map(|memory| &memory.state);
        let worker = self
            .shared
            .holders
            .dumper(origin.chain(earlier.iter().rev()), stage)
            .await?;

        let mount_points = self
            .record
            .volumes
            .iter()
            .map(|volume| volume.mount_point.clone());
        let mut external = external_mounts("/dev", GUEST_ENVD, mount_points);
        external.extend(size::mounts_to_dump(self.process.id().pid));
        let connections = &OnceLock::new();
        let is_stopping = &AtomicBool::new(false);
        let hook = |hook| {
            let directory = &directory;
            async move {
                let Hook::Dumped = hook else { return Ok(()) };
                let saved = async {
                    self.save_dev(directory).await?;
                    self.save_disk(made).await
                };
                let (found, saved) = tokio::join!(self.connections(), saved);
                saved?;
                let found = found?;
                if let Some(unsettled) = connections.get_or_init(|| found).unsettled {
                    return Err(unsettled.into());
                }
                standstill.stopped().await;
                // CRIU can leave them stopped itself, but their connections would then be dead if the pause failed.
                if stop {
                    self.signal_all(Signal::STOP);
                    is_stopping.store(true, Ordering::Relaxed);
                }
                Ok(())
            }
        };
        let dumped = worker
            .run(
                Task::Dump {
                    pid: self.process.id().pid,
                },
                &directory,
                &external,
                hook,
            )
            .await;
        if is_stopping.load(Ordering::Relaxed) {
            self.wait_until_stopped().await;
        }
        if let Some(unsettled) = connections.get().and_then(|it| it.unsettled) {
            return Err(unsettled.into());
        }
        dumped.map_err(|error| failure::name_in(error, &self.cgroup.processes()))?;

        let criu = self.shared.criu.version.clone();
        let is_opening = connections.get().is_some_and(|it| it.is_opening);
        self.describe(state, earlier, Some(criu), is_opening)
    }

    /// Whoever undoes the stop tells it by the state of the first process, which takes the signal only when it next runs.
    async fn wait_until_stopped(&self) {
        let stopped = async {
            while self.is_stopped().is_ok_and(|is_stopped| !is_stopped) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = tokio::time::timeout(STOPPING, stopped).await;
    }

    /// A boot is quicker than a restore, and gives the same.
    async fn save_idle(&self, made: &Mutex<Made>) -> Result<Memory> {
        let (state, directory) = self.new_part(made)?;
        self.save_dev(&directory).await?;
        self.describe(state, Vec::new(), None, false)
    }

    fn describe(
        &self,
        state: PartId,
        earlier: Vec<PartId>,
        criu: Option<String>,
        delays_connections: bool,
    ) -> Result<Memory> {
        let volumes = self
            .record
            .volumes
            .iter()
            .map(|volume| Volume {
                source: None,
                ..volume.clone()
            })
            .collect();
        let detail = serde_json::to_value(Detail {
            version: FORMAT,
            criu,
            envd: self.record.envd.clone(),
            volumes,
            delays_connections,
        })?;
        Ok(Memory {
            machine: self.launch.machine,
            layers: Vec::new(),
            state,
            earlier,
            platform: None,
            detail,
        })
    }

    async fn save_dev(&self, images: &Path) -> Result<()> {
        let dev = self.dev.clone();
        let saved = images.join("dev");
        on_own_thread(move || dev.save(&saved))
            .await
            .context("copying /dev/shm")
    }

    /// Only while the guest is stopped.
    async fn save_disk(&self, made: &Mutex<Made>) -> Result<()> {
        if let Some(drive) = self.disk.drive() {
            self.on_disk(Disk::write_back).await?;
            let layers = self.shared.disks.seal(drive).await.context(SAVING_DISK)?;
            made.lock().layers = Some(layers);
        } else {
            let (part, directory) = self.new_part(made)?;
            self.on_disk(move |disk| Copier::default().tree(&disk.tree(), &directory.join("fs")))
                .await?;
            made.lock().files = Some(part);
        }
        Ok(())
    }

    pub(crate) async fn on_disk(
        &self,
        work: impl FnOnce(&Disk) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let disk = self.disk.clone();
        on_own_thread(move || work(&disk))
            .await
            .context(SAVING_DISK)
    }

    fn new_part(&self, made: &Mutex<Made>) -> Result<(PartId, PathBuf)> {
        let (part, directory) = self.shared.stage.parts.create()?;
        made.lock().parts.push(part.clone());
        Ok((part, directory))
    }
}
