//! Moving snapshots and paused sandboxes between the nodes of a cluster, through the object store.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use aenv_backend::Manifest;
use aenv_node_api::{Capture, ErrorKind, SandboxId, SnapshotId, SnapshotInfo};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::capture::as_captured;
use crate::error::refuse;
use crate::sandbox::{Phase, Sandbox, Setup};
use crate::snapshots::Snapshot;
use crate::{LocalNode, Shared};

const FORMAT: u64 = 2;
/// Apart from those of published names, so that a cluster may delete its own.
const FOLDER: &str = "cluster-parts";

/// Something that is in the object store. Whoever keeps this can have any node load it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exported {
    /// The keys of its parts.
    pub parts: Vec<String>,
    version: u64,
    /// A [`Content`], kept as it is by those who pass it on.
    content: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct Content {
    manifest: Arc<Manifest>,
    /// A sandbox's setup, and whether the snapshot is its own.
    paused: Option<(Setup, bool)>,
}

impl Exported {
    fn read(self) -> Result<Content> {
        anyhow::ensure!(self.version <= FORMAT, "a newer aenv captured it: upgrade this node");
        Ok(serde_json::from_value(self.content)?)
    }
}

impl LocalNode {
    pub async fn export_snapshot(&self, id: SnapshotId) -> aenv_node_api::Result<Exported> {
        self.run(|node| async move { node.export(node.find_snapshot(&id)?, None).await }).await
    }

    pub async fn import_snapshot(&self, id: SnapshotId, exported: Exported) -> aenv_node_api::Result<()> {
        self.run(|node| async move {
            node.check_unused(&id)?;
            node.add_durably(id, node.load(exported.read()?.manifest).await?).await.map(drop)
        })
        .await
    }

    /// The sandbox stays paused here.
    pub async fn export_paused(&self, id: SandboxId) -> aenv_node_api::Result<Exported> {
        self.run(|node| async move {
            let turn = node.turn(&id).await?;
            let Phase::Paused { snapshot, own } = &turn.life.phase else {
                return Err(refuse(ErrorKind::Conflict, format!("sandbox {id} is not paused")));
            };
            let (snapshot, paused) = (snapshot.clone(), Some((turn.life.setup.clone(), *own)));
            // It may be resumed elsewhere from now on, so it must not wake here.
            turn.sandbox.detach(aenv_guest::Detach::Paused);
            drop(turn);
            node.export(snapshot, paused).await
        })
        .await
    }

    /// Takes a snapshot of a paused sandbox, which need not be this node's.
    pub async fn capture_paused(&self, request: Capture, paused: Exported) -> aenv_node_api::Result<SnapshotInfo> {
        self.run(|node| async move {
            node.check_unused(&request.snapshot)?;
            let snapshot = node.load(Arc::new(as_captured(&paused.read()?.manifest, request.kind))).await?;
            node.add_captured(request.snapshot, snapshot, request.kind).await
        })
        .await
    }

    /// Makes it one of this node's paused sandboxes.
    pub async fn import_paused(&self, id: SandboxId, exported: Exported) -> aenv_node_api::Result<()> {
        self.run(|node| async move {
            let Content { manifest, paused } = exported.read()?;
            let (setup, own) = paused.context("that is a snapshot, not a sandbox")?;
            let snapshot = node.load(manifest).await?;
            node.storage.sync(&snapshot.lease).await?;
            let mut turn = Sandbox::create(id.clone(), setup);
            match node.sandboxes.write().entry(id.clone()) {
                Entry::Occupied(_) => {
                    return Err(refuse(ErrorKind::Conflict, format!("there already is a sandbox {id}")));
                }
                Entry::Vacant(place) => place.insert(turn.sandbox.clone()),
            };
            node.leave(&mut turn, Phase::Paused { snapshot, own }).await?;
            node.save(&turn).await
        })
        .await
    }
}

impl Shared {
    async fn export(&self, snapshot: Arc<Snapshot>, paused: Option<(Setup, bool)>) -> Result<Exported> {
        self.check_whole("its snapshot", &snapshot.manifest, false).await?;
        let holds = snapshot.manifest.holds();
        let parts = holds.parts.iter().map(|part| self.part_key(FOLDER, part)).collect();
        self.upload(FOLDER, holds).await?;
        let content = serde_json::to_value(Content { manifest: snapshot.manifest.clone(), paused })?;
        Ok(Exported { parts, version: FORMAT, content })
    }

    async fn load(&self, manifest: Arc<Manifest>) -> Result<Arc<Snapshot>> {
        let _lease = self.storage.claim(manifest.holds()).await;
        self.download(FOLDER, manifest.holds()).await?;
        Ok(self.keep(manifest))
    }
}
