//! Moving snapshots and paused sandboxes between the nodes of a cluster, through the object store.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use aenv_backend::{Manifest, Platform};
use aenv_image::{Bucket, LayerId};
use aenv_node_api::{Capture, ErrorKind, SandboxId, SnapshotId, SnapshotInfo};
use anyhow::{Context, Result};
use futures::future::try_join_all;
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
    /// The keys of the layers that sandboxes wrote.
    #[serde(default)]
    pub layers: Vec<String>,
    /// Those of them that this export put in the object store.
    #[serde(default)]
    pub own_layers: Vec<String>,
    /// Where its memory was captured.
    pub platform: Option<Platform>,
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
    pub fn platform(&self) -> &Platform {
        &self.0.platform
    }

    /// Keeps those keys of the object store that name a layer which this node has.
    pub fn layers_among(&self, mut keys: Vec<String>) -> Vec<String> {
        keys.retain(|key| Bucket::layer_at(key).is_some_and(|layer| self.0.host.store.contains(&layer)));
        keys
    }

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
        let written: Vec<_> = holds.layers.iter().filter(|layer| !layer.is_shared()).cloned().collect();
        let own_layers = self.not_yet_uploaded(&written).await?.iter().map(Bucket::layer_key).collect();
        let layers = written.iter().map(Bucket::layer_key).collect();
        let platform = snapshot.manifest.memory.as_ref().and_then(|memory| memory.platform.clone());
        self.upload(FOLDER, &snapshot.manifest).await?;
        let content = serde_json::to_value(Content { manifest: snapshot.manifest.clone(), paused })?;
        Ok(Exported { parts, layers, own_layers, platform, version: FORMAT, content })
    }

    async fn not_yet_uploaded(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let Some(bucket) = self.images.bucket() else { return Ok(Vec::new()) };
        let ask = |layer: &LayerId| {
            let (bucket, layer) = (bucket.clone(), layer.clone());
            tokio::task::spawn_blocking(move || bucket.has_layer(&layer).map(|has_it| (!has_it).then_some(layer)))
        };
        let answers = try_join_all(layers.iter().map(ask)).await?;
        Ok(answers.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?)
    }

    async fn load(&self, manifest: Arc<Manifest>) -> Result<Arc<Snapshot>> {
        let _lease = self.storage.claim(manifest.holds()).await;
        self.download(FOLDER, &manifest).await?;
        Ok(self.keep(manifest))
    }
}
