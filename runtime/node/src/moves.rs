//! Moving snapshots and paused sandboxes between the nodes of a cluster, through the object store.

use std::sync::Arc;

use aenv_guest::Detach;
use aenv_image::Bucket;
use aenv_model::{ErrorKind, Platform};
use aenv_node_api::{Assemble, Capture, SandboxId, SnapshotId, SnapshotInfo, VolumeId};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::LocalNode;
use crate::assemble::assemble;
use crate::bucket::{keys_of, release};
use crate::error::refuse;
use crate::export::{CLUSTER_PARTS, Export, Exports, FORMAT, format_for};
use crate::sandbox::{Phase, Setup};
use crate::snapshots::{Snapshot, Snapshots, as_captured};

/// An export, with what a scheduler has to know of it. Whoever keeps this can have any node load it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exported {
    /// The keys of its parts.
    pub parts: Vec<String>,
    /// The keys of the layers that sandboxes wrote.
    #[serde(default)]
    pub layers: Vec<String>,
    /// Where its memory was captured.
    pub platform: Option<Platform>,
    version: u64,
    /// An [`Export`], kept as it is by those who pass it on.
    content: serde_json::Value,
}

impl Exported {
    /// All that it needs of the object store, its image's layers included.
    pub fn keys(&self) -> Result<Vec<String>> {
        Ok(keys_of(&self.clone().read()?.manifest, CLUSTER_PARTS))
    }

    fn read(self) -> Result<Export> {
        anyhow::ensure!(
            self.version <= FORMAT,
            "a newer aenv captured it: upgrade this node"
        );
        Ok(serde_json::from_value(self.content)?)
    }
}

impl LocalNode {
    pub fn platform(&self) -> &Platform {
        &self.0.snapshots.platform
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        self.0.snapshots.images.bucket()
    }

    /// Equal on nodes that share their volumes.
    pub fn shared_volumes(&self) -> Option<String> {
        let shared = self.0.guests.volumes.shared.as_ref();
        shared.map(|it| it.identity.clone())
    }

    pub async fn create_shared_volume(&self, id: VolumeId) -> aenv_model::Result<()> {
        self.0.guests.volumes.create_shared(&id).await
    }

    /// Lets go, in the object store, of what this node no longer has.
    pub async fn release_holds(&self) -> aenv_model::Result<()> {
        self.run(|node| async move {
            let bucket = Exports::of_cluster(&node.snapshots)?.bucket;
            let parts = node.snapshots.host.parts.clone();
            Ok(tokio::task::spawn_blocking(move || release(&bucket, &parts)).await??)
        })
        .await
    }

    pub async fn export_snapshot(&self, id: SnapshotId) -> aenv_model::Result<Exported> {
        self.run(
            |node| async move { export(&node.snapshots, node.snapshots.find(&id)?, None).await },
        )
        .await
    }

    pub async fn import_snapshot(
        &self,
        id: SnapshotId,
        exported: Exported,
    ) -> aenv_model::Result<()> {
        self.run(|node| async move {
            node.snapshots.check_unused(&id)?;
            let snapshot = Exports::of_cluster(&node.snapshots)?
                .load(exported.read()?.manifest)
                .await?;
            node.snapshots.add_durably(id, snapshot).await.map(drop)
        })
        .await
    }

    /// The sandbox stays paused here.
    pub async fn export_paused(&self, id: SandboxId) -> aenv_model::Result<Exported> {
        self.run(|node| async move {
            let locked = node.guests.table.lock(&id).await?;
            let Phase::Paused { snapshot, own } = &locked.state.phase else {
                return Err(refuse(
                    ErrorKind::Conflict,
                    format!("sandbox {id} is not paused"),
                ));
            };
            let snapshot = snapshot.clone();
            let mut setup = locked.state.setup.clone();
            setup
                .upstreams
                .iter_mut()
                .for_each(aenv_node_api::Route::forget_secrets);
            let paused = Some((setup, *own));
            // It may be resumed elsewhere from now on, so it must not wake here.
            locked.sandbox.detach(Detach::Paused);
            drop(locked);
            export(&node.snapshots, snapshot, paused).await
        })
        .await
    }

    /// Takes a snapshot of a paused sandbox, which need not be this node's.
    pub async fn capture_paused(
        &self,
        request: Capture,
        paused: Exported,
    ) -> aenv_model::Result<SnapshotInfo> {
        self.run(|node| async move {
            node.snapshots.check_unused(&request.snapshot)?;
            let manifest = Arc::new(as_captured(&paused.read()?.manifest, request.kind));
            let snapshot = Exports::of_cluster(&node.snapshots)?.load(manifest).await?;
            node.snapshots
                .add_captured(request.snapshot, snapshot, request.kind)
                .await
        })
        .await
    }

    /// `files` has each service's, in order. They need not be this node's.
    pub async fn assemble_exported(
        &self,
        request: Assemble,
        files: Vec<Exported>,
    ) -> aenv_model::Result<SnapshotInfo> {
        self.run(|node| async move {
            let exports = Exports::of_cluster(&node.snapshots)?;
            let mut loaded = Vec::new();
            for exported in files {
                let manifest = exported.read()?.manifest.without_memory();
                loaded.push(exports.load(Arc::new(manifest)).await?);
            }
            assemble(&node.snapshots, request, loaded).await
        })
        .await
    }

    /// Makes it one of this node's paused sandboxes.
    pub async fn import_paused(&self, id: SandboxId, exported: Exported) -> aenv_model::Result<()> {
        self.run(|node| async move {
            let Export {
                manifest, paused, ..
            } = exported.read()?;
            let (setup, own) = paused.context("that is a snapshot, not a sandbox")?;
            let snapshot = Exports::of_cluster(&node.snapshots)?.load(manifest).await?;
            node.snapshots.storage.sync(&snapshot.stored).await?;
            let mut locked = node.guests.table.add(id, setup)?;
            locked.leave(Phase::Paused { snapshot, own }).await?;
            node.guests.save(&locked).await
        })
        .await
    }
}

async fn export(
    snapshots: &Snapshots,
    snapshot: Arc<Snapshot>,
    paused: Option<(Setup, bool)>,
) -> Result<Exported> {
    let exports = Exports::of_cluster(snapshots)?;
    let manifest = snapshot.manifest.clone();
    snapshots
        .check_whole("its snapshot", &manifest, false)
        .await?;
    let holds = manifest.holds();
    let written = holds.layers.iter().filter(|layer| !layer.is_shared());
    let layers = written.map(Bucket::layer_key).collect();
    exports.upload(&manifest).await?;
    Ok(Exported {
        parts: holds
            .parts
            .iter()
            .map(|part| exports.part_key(part))
            .collect(),
        layers,
        platform: manifest
            .memory
            .as_ref()
            .and_then(|memory| memory.platform.clone()),
        version: format_for(&manifest),
        content: serde_json::to_value(Export {
            manifest,
            paused,
            notes: String::new(),
        })?,
    })
}
