//! Snapshots: importing, recording, finding and deleting them.

use std::sync::Arc;

use aenv_backend::{Holds, Manifest};
use aenv_node_api::{ErrorKind, ImportImage, ImportedImage, Progress, SnapshotId, SnapshotInfo};
use anyhow::Result;
use tokio::sync::OnceCell;

use crate::Shared;
use crate::error::refuse;
use crate::journal::SNAPSHOTS;
use crate::storage::Lease;

/// A manifest whose layers and parts are kept from being removed.
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    pub lease: Lease,
    /// Measured at its first restore.
    pub memory_parts_mib: OnceCell<u64>,
}

impl Snapshot {
    pub fn info(&self, id: SnapshotId) -> SnapshotInfo {
        let memory = self.manifest.memory.as_ref().map(|memory| memory.machine);
        SnapshotInfo { id, backend: self.manifest.backend, memory }
    }
}

impl Shared {
    pub(crate) fn keep(&self, manifest: impl Into<Arc<Manifest>>) -> Arc<Snapshot> {
        let manifest = manifest.into();
        Arc::new(Snapshot { lease: self.storage.hold(manifest.holds()), manifest, memory_parts_mib: OnceCell::new() })
    }

    pub(crate) fn find_snapshot(&self, id: &SnapshotId) -> Result<Arc<Snapshot>> {
        let found = self.snapshots.read().get(id).cloned();
        found.ok_or_else(|| refuse(ErrorKind::NotFound, format!("there is no snapshot {id}")))
    }

    pub(crate) fn check_unused(&self, id: &SnapshotId) -> Result<()> {
        match self.snapshots.read().contains_key(id) {
            true => Err(refuse(ErrorKind::Conflict, format!("there already is a snapshot {id}"))),
            false => Ok(()),
        }
    }

    /// The bytes reach the disk before the record that names them.
    pub(crate) async fn add_durably(&self, id: SnapshotId, snapshot: Arc<Snapshot>) -> Result<SnapshotInfo> {
        self.storage.sync(&snapshot.lease).await?;
        self.journal.save(SNAPSHOTS, id.as_str(), &snapshot.manifest).await?;
        self.journal.sync().await?;
        Ok(self.add(id, snapshot))
    }

    /// Adds a snapshot that ends with this server.
    pub(crate) fn add(&self, id: SnapshotId, snapshot: Arc<Snapshot>) -> SnapshotInfo {
        let info = snapshot.info(id.clone());
        self.snapshots.write().insert(id, snapshot);
        info
    }

    pub(crate) async fn import(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage> {
        self.check_unused(&request.snapshot)?;
        let import = async {
            let found = self.images.find(&request.source, request.digest.as_deref(), &progress).await?;
            let holds = Holds { layers: found.image.layers.clone(), parts: Vec::new() };
            let lease = self.storage.claim(holds.clone()).await;
            let fetch = async { anyhow::Ok(self.images.fetch(found, &progress).await?) };
            self.storage.integrity.mend(&holds, fetch).await.map(|image| (image, lease))
        };
        let stopping = || refuse(ErrorKind::Internal, "the server is stopping");
        let (image, _lease) = self.stopping.run_until_cancelled(import).await.ok_or_else(stopping)??;
        let snapshot = self.keep(Manifest { disk: image.layers, ..Manifest::default() });
        let snapshot = self.add_durably(request.snapshot, snapshot).await?;
        Ok(ImportedImage { snapshot, digest: image.digest, config: image.config })
    }

    pub(crate) async fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.find_snapshot(id)?;
        // On a full disk this fails, and deleting is how room is made. Nothing holds it, so the next start deletes it.
        if let Err(error) = self.journal.erase(SNAPSHOTS, id.as_str()).await {
            tracing::warn!(snapshot = %id, "{error:#}");
        }
        self.snapshots.write().remove(id);
        Ok(())
    }
}
