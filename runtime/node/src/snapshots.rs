//! Snapshots: importing, recording, finding, checking and deleting them.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use aenv_backend::{Backend, Holds, Manifest, StoredService};
use aenv_image::Images;
use aenv_model::{Error, ErrorKind, Platform, Remedy};
use aenv_node_api::{CaptureKind, ImportImage, ImportedImage, Progress, SnapshotId, SnapshotInfo};
use anyhow::Result;
use parking_lot::RwLock;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use walkdir::WalkDir;

use crate::error::{refuse, suggest_without_memory};
use crate::host::Host;
use crate::imports::Imports;
use crate::journal::{Journal, SNAPSHOTS};
use crate::storage::{Storage, StorageRef};

/// A manifest whose layers and parts are kept from being removed.
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    pub stored: StorageRef,
    /// Measured at its first restore.
    memory_parts_mib: OnceCell<u64>,
}

impl Snapshot {
    pub fn info(&self, id: SnapshotId) -> SnapshotInfo {
        let memory = self.manifest.memory.as_ref().map(|memory| memory.machine);
        SnapshotInfo {
            id,
            backend: self.manifest.of_each_guest().find_map(|it| it.backend),
            memory,
        }
    }
}

/// A pause is a snapshot already, so capturing a paused sandbox stores nothing new.
pub fn as_captured(pause: &Manifest, kind: CaptureKind) -> Manifest {
    if kind.has_memory() {
        pause.clone()
    } else {
        pause.without_memory()
    }
}

pub struct Snapshots {
    pub host: Host,
    pub backend: Arc<dyn Backend>,
    pub platform: Platform,
    pub storage: Storage,
    pub images: Images,
    pub imports: Imports,
    journal: Journal,
    by_id: RwLock<HashMap<SnapshotId, Arc<Snapshot>>>,
}

impl Snapshots {
    pub fn new(
        host: Host,
        backend: Arc<dyn Backend>,
        platform: Platform,
        images: Images,
        journal: Journal,
    ) -> Self {
        let storage = Storage::new(
            host.store.clone(),
            host.parts.clone(),
            backend.clone(),
            journal.clone(),
        );
        Self {
            host,
            backend,
            platform,
            storage,
            images,
            imports: Imports::default(),
            journal,
            by_id: RwLock::default(),
        }
    }

    pub fn keep(&self, manifest: impl Into<Arc<Manifest>>) -> Arc<Snapshot> {
        let manifest = manifest.into();
        Arc::new(Snapshot {
            stored: self.storage.hold(manifest.holds()),
            manifest,
            memory_parts_mib: OnceCell::new(),
        })
    }

    pub fn all(&self) -> Vec<(SnapshotId, Arc<Snapshot>)> {
        self.by_id
            .read()
            .iter()
            .map(|(id, snapshot)| (id.clone(), snapshot.clone()))
            .collect()
    }

    pub fn find(&self, id: &SnapshotId) -> Result<Arc<Snapshot>> {
        let found = self.by_id.read().get(id).cloned();
        found.ok_or_else(|| refuse(ErrorKind::NotFound, format!("there is no snapshot {id}")))
    }

    pub fn check_unused(&self, id: &SnapshotId) -> Result<()> {
        match self.by_id.read().contains_key(id) {
            true => Err(refuse(
                ErrorKind::Conflict,
                format!("there already is a snapshot {id}"),
            )),
            false => Ok(()),
        }
    }

    /// The bytes reach the disk before the record that names them.
    pub async fn add_durably(
        &self,
        id: SnapshotId,
        snapshot: Arc<Snapshot>,
    ) -> Result<SnapshotInfo> {
        self.storage.sync(&snapshot.stored).await?;
        self.journal
            .save(SNAPSHOTS, id.as_str(), &snapshot.manifest)
            .await?;
        self.journal.sync().await?;
        Ok(self.add(id, snapshot))
    }

    /// Adds a snapshot that ends with this server.
    pub fn add(&self, id: SnapshotId, snapshot: Arc<Snapshot>) -> SnapshotInfo {
        let info = snapshot.info(id.clone());
        self.by_id.write().insert(id, snapshot);
        info
    }

    pub async fn add_captured(
        &self,
        id: SnapshotId,
        snapshot: Arc<Snapshot>,
        kind: CaptureKind,
    ) -> Result<SnapshotInfo> {
        // A fork's children hold what they need of it, and none of them would outlive the host.
        if kind.is_fork() {
            Ok(self.add(id, snapshot))
        } else {
            self.add_durably(id, snapshot).await
        }
    }

    pub async fn import(
        &self,
        request: ImportImage,
        engine: Option<aenv_image::Engine>,
        progress: Progress,
        stopping: &CancellationToken,
    ) -> Result<ImportedImage> {
        self.check_unused(&request.snapshot)?;
        let import = async {
            let found = self
                .images
                .find(
                    &request.source,
                    request.digest.as_deref(),
                    engine.as_ref(),
                    &progress,
                )
                .await?;
            let holds = Holds {
                layers: found.image.layers.clone(),
                parts: Vec::new(),
            };
            self.imports.note_layers(&request.snapshot, &holds.layers);
            let claimed = self.storage.claim(holds.clone()).await;
            let fetch = async { anyhow::Ok(self.images.fetch(found, &progress).await?) };
            self.storage
                .integrity
                .repair_with(&holds, fetch)
                .await
                .map(|image| (image, claimed))
        };
        let cut_short = || refuse(ErrorKind::Internal, "the server is stopping");
        let (image, _claimed) = stopping
            .run_until_cancelled(self.imports.run(&request, import))
            .await
            .ok_or_else(cut_short)??;
        let snapshot = self.keep(Manifest {
            disk: image.layers,
            ..Manifest::default()
        });
        let snapshot = self.add_durably(request.snapshot, snapshot).await?;
        Ok(ImportedImage {
            snapshot,
            digest: image.digest,
            config: image.config,
        })
    }

    pub async fn delete(&self, id: &SnapshotId) -> Result<()> {
        self.find(id)?;
        // On a full disk this fails, and deleting is how room is made. Nothing holds it, so the next start deletes it.
        if let Err(error) = self.journal.erase(SNAPSHOTS, id.as_str()).await {
            tracing::warn!(snapshot = %id, "{error:#}");
        }
        self.by_id.write().remove(id);
        Ok(())
    }

    /// Whether this host can start it. With `boot`, only its files matter.
    pub fn check_suits(&self, snapshot: &Snapshot, boot: bool) -> Result<()> {
        let ours = self.backend.kind();
        let mut backends = snapshot.manifest.of_each_guest().flat_map(|it| it.backend);
        let other = backends.find(|backend| *backend != ours);
        if let Some(theirs) = other {
            let message = format!(
                "the {theirs} backend captured this, and this server runs the {ours} backend: build it again, or serve \
                 with `--backend {theirs}`"
            );
            return Err(refuse(ErrorKind::Invalid, message));
        }
        let captured = snapshot
            .manifest
            .memory
            .as_ref()
            .filter(|_| !boot)
            .and_then(|memory| memory.platform.as_ref());
        let Some(why) = captured.and_then(|captured| self.platform.mismatch(captured)) else {
            return Ok(());
        };
        let message = format!(
            "its memory cannot be restored, as this host {why}: use another, or build it again"
        );
        Err(suggest_without_memory(refuse(ErrorKind::Invalid, message)))
    }

    /// With `boot`, only its files matter. `subject` names it in the error.
    pub async fn check_whole(
        &self,
        subject: impl Display,
        manifest: &Manifest,
        boot: bool,
    ) -> Result<()> {
        let integrity = &self.storage.integrity;
        let files = || manifest.without_memory().holds();
        let faults = integrity
            .check(&if boot { files() } else { manifest.holds() })
            .await?;
        let Some(fault) = faults.first() else {
            return Ok(());
        };
        let remedy = (!integrity.is_damaged(&files())).then_some(Remedy::WithoutMemory);
        let has_fault = |other: &&StoredService| integrity.is_damaged(&other.manifest.holds());
        let message = match manifest.other_services().iter().find(has_fault) {
            Some(other) => format!(
                "service {} of {subject} is damaged: {fault}",
                other.service.name
            ),
            None => format!("{subject} is damaged: {fault}"),
        };
        Err(Error::internal(message).with_remedy(remedy).into())
    }

    pub fn is_damaged(&self, id: &SnapshotId) -> bool {
        let integrity = &self.storage.integrity;
        integrity.has_damage()
            && self
                .find(id)
                .is_ok_and(|it| integrity.is_damaged(&it.manifest.holds()))
    }

    /// A microVM's memory is in layers and not in parts. Its guests share those, through the page cache.
    pub async fn memory_parts_mib(&self, snapshot: &Snapshot) -> Result<u64> {
        let measure = || {
            let parts = snapshot
                .manifest
                .of_each_guest()
                .flat_map(|it| &it.memory)
                .flat_map(|it| it.earlier.iter().chain([&it.state]));
            let paths: Vec<_> = parts.map(|part| self.host.parts.path(part)).collect();
            spawn_blocking(move || {
                let files = paths
                    .into_iter()
                    .flat_map(WalkDir::new)
                    .flatten()
                    .filter_map(|file| file.metadata().ok());
                files.map(|file| file.len()).sum::<u64>() >> 20
            })
        };
        Ok(*snapshot.memory_parts_mib.get_or_try_init(measure).await?)
    }
}
