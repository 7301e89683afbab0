//! A snapshot or a pause in the object store: the one form in which it is published, or moved within a cluster.
//!
//! The layers and parts go first, so an [`Export`] names only what is whole. A host that loads one downloads its parts,
//! and reads its layers on demand.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use aenv_backend::{Holds, Manifest, PartId};
use aenv_image::{Bucket, LayerId};
use aenv_model::ErrorKind;
use anyhow::Result;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::error::refuse;
use crate::sandbox::Setup;
use crate::snapshots::{Snapshot, Snapshots};
use crate::{agents, archive};

pub const FORMAT: u64 = 3;
pub const PUBLISHED_PARTS: &str = "parts";
pub const CLUSTER_PARTS: &str = "cluster-parts";
const WITHOUT_GROUPS: u64 = 2;
const TRANSFERS_AT_ONCE: usize = 4;

#[derive(Serialize, Deserialize)]
pub struct Export {
    pub manifest: Arc<Manifest>,
    /// A sandbox's setup, and whether the snapshot is its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<(Setup, bool)>,
    /// The publisher's own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub notes: String,
}

/// The oldest that holds it, so that as many hosts as can read it do.
pub fn format_for(manifest: &Manifest) -> u64 {
    match manifest.group {
        Some(_) => FORMAT,
        None => WITHOUT_GROUPS,
    }
}

/// The object store, and the folder that it keeps these parts in.
pub struct Exports<'a> {
    snapshots: &'a Snapshots,
    pub bucket: Bucket,
    folder: &'static str,
}

enum Piece {
    Layer(LayerId),
    Part { key: String, path: PathBuf },
}

impl<'a> Exports<'a> {
    pub fn published(snapshots: &'a Snapshots) -> Result<Self> {
        let advice = "this server has no object store: give it the setting object-store";
        let bucket = snapshots
            .images
            .bucket()
            .cloned()
            .ok_or_else(|| refuse(ErrorKind::Invalid, advice))?;
        Ok(Self {
            snapshots,
            bucket,
            folder: PUBLISHED_PARTS,
        })
    }

    pub fn of_cluster(snapshots: &'a Snapshots) -> Result<Self> {
        Ok(Self {
            folder: CLUSTER_PARTS,
            ..Self::published(snapshots)?
        })
    }

    pub fn part_key(&self, part: &PartId) -> String {
        format!("{}/{}", self.folder, part.as_str())
    }

    /// Gives the bytes that were sent.
    pub async fn upload(&self, manifest: &Manifest) -> Result<u64> {
        let upload = |bucket: &Bucket, piece| match piece {
            Piece::Layer(layer) => bucket.put_layer(&layer),
            Piece::Part { key, path } => {
                let _held = bucket.hold(&key)?;
                bucket.put_stream(&key, |out| archive::pack(&path, out))
            }
        };
        let mut sent = self
            .transfer(manifest.holds(), upload)
            .await?
            .into_iter()
            .sum();
        for (folder, name) in self.agents_of(manifest) {
            let bucket = self.bucket.clone();
            sent += spawn_blocking(move || agents::upload(&bucket, &folder, &name)).await??;
        }
        Ok(sent)
    }

    pub async fn load(&self, manifest: Arc<Manifest>) -> Result<Arc<Snapshot>> {
        let Snapshots { host, storage, .. } = self.snapshots;
        for (folder, name) in self.agents_of(&manifest) {
            let bucket = self.bucket.clone();
            let draft = host.store.staging_path();
            // Its files can still be started, and a restore says what is missing.
            if let Err(error) =
                spawn_blocking(move || agents::download(&bucket, &folder, &name, &draft)).await?
            {
                tracing::warn!(%error, "cannot fetch the envd that a snapshot's memory needs");
            }
        }
        let store = host.store.clone();
        let download = move |bucket: &Bucket, piece| match piece {
            Piece::Layer(layer) if bucket.link_layer(&layer)? => Ok(()),
            Piece::Layer(layer) => Err(io::Error::other(format!(
                "{layer} is gone from the object store"
            ))),
            Piece::Part { path, .. } if path.exists() => Ok(()),
            Piece::Part { key, path } => {
                let _held = bucket.hold(&key)?;
                let draft = store.staging_path();
                let unpacked = archive::unpack(bucket.get_stream(&key)?, &draft);
                let placed = unpacked.and_then(|()| fs::rename(&draft, &path));
                let _ = fs::remove_dir_all(draft);
                // Another snapshot with this part may have been fetched meanwhile.
                if path.exists() { Ok(()) } else { placed }
            }
        };
        let holds = manifest.holds();
        let _claimed = storage.claim(holds.clone()).await;
        storage
            .integrity
            .repair_with(&holds, self.transfer(holds.clone(), download))
            .await?;
        Ok(self.snapshots.keep(manifest))
    }

    fn agents_of(&self, manifest: &Manifest) -> BTreeSet<(PathBuf, String)> {
        let backend = &self.snapshots.backend;
        let agent = |guest| backend.agents().zip(backend.agent_of(guest));
        manifest.of_each_guest().filter_map(agent).collect()
    }

    /// Every transfer has ended when this returns, even if one failed.
    async fn transfer<T: Send + 'static>(
        &self,
        holds: Holds,
        each: impl Fn(&Bucket, Piece) -> io::Result<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let part = |part: &PartId| Piece::Part {
            key: self.part_key(part),
            path: self.snapshots.host.parts.path(part),
        };
        let pieces: Vec<_> = holds
            .layers
            .into_iter()
            .map(Piece::Layer)
            .chain(holds.parts.iter().map(part))
            .collect();
        let bucket = self.bucket.clone();
        let start = move |piece| {
            let bucket = bucket.clone();
            let each = each.clone();
            spawn_blocking(move || each(&bucket, piece))
        };
        let outcomes: Vec<_> = stream::iter(pieces)
            .map(start)
            .buffer_unordered(TRANSFERS_AT_ONCE)
            .boxed()
            .collect()
            .await;
        outcomes.into_iter().map(|outcome| Ok(outcome??)).collect()
    }
}
