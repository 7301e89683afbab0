//! Snapshots in the object store, for other hosts to start.
//!
//! The layers and parts go first and the record last, so a record names only what is whole. A host that fetches one
//! downloads its parts, and reads its layers on demand.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use aenv_backend::{Holds, Manifest, PartId};
use aenv_image::{Bucket, LayerId};
use aenv_node_api::{ErrorKind, Publication, Publish, SnapshotId};
use aenv_overlaybd::Checksum;
use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::error::refuse;
use crate::{Shared, agents, archive};

const FORMAT: u64 = 2;
const FOLDER: &str = "parts";
const TRANSFERS_AT_ONCE: usize = 4;
const LONGEST_NAME: usize = 200;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    manifest: Arc<Manifest>,
    notes: String,
}

/// This field of a record covers the others, whichever version wrote them. Those of aenv 0.1.0 have none.
const CHECKSUM: &str = "checksum";

fn checksum_of(record: &serde_json::Value) -> String {
    let mut checksum = Checksum::default();
    checksum.add_label(record.to_string().as_bytes());
    checksum.to_string()
}

enum Piece {
    Layer(LayerId),
    Part { key: String, path: PathBuf },
}

/// Absent for a name that no snapshot could have.
fn key(Publication { project, name }: &Publication) -> Option<String> {
    let is_name = |text: &str| (1..=LONGEST_NAME).contains(&text.len()) && !text.contains('/');
    (is_name(project) && is_name(name)).then(|| format!("snapshots/{project}/{name}"))
}

impl Shared {
    pub(crate) async fn publish(&self, Publish { snapshot, publication, notes }: Publish) -> Result<u64> {
        let (bucket, subject) = (self.bucket()?, format!("snapshot {snapshot}"));
        let snapshot = self.find_snapshot(&snapshot)?;
        self.check_whole(subject, &snapshot.manifest, false).await?;
        let key = key(&publication).ok_or_else(|| refuse(ErrorKind::Invalid, "its name is too long to publish"))?;
        let sent = self.upload(FOLDER, &snapshot.manifest).await?;
        let mut record = serde_json::to_value(Record { version: FORMAT, manifest: snapshot.manifest.clone(), notes })?;
        record[CHECKSUM] = checksum_of(&record).into();
        spawn_blocking(move || bucket.put(&key, record.to_string().into())).await??;
        Ok(sent)
    }

    pub(crate) async fn unpublish(&self, publication: Publication) -> Result<()> {
        let bucket = self.bucket()?;
        let absent = refuse(ErrorKind::NotFound, format!("{:?} is not published", publication.name));
        let remove = move || match key(&publication) {
            Some(key) if bucket.get(&key)?.is_some() => Ok(bucket.delete(&key)?),
            _ => Err(absent),
        };
        spawn_blocking(remove).await?
    }

    pub(crate) async fn fetch_published(&self, publication: Publication, id: SnapshotId) -> Result<Option<String>> {
        self.check_unused(&id)?;
        let (Ok(bucket), Some(key)) = (self.bucket(), key(&publication)) else { return Ok(None) };
        let Some(json) = spawn_blocking(move || bucket.get(&key)).await?? else { return Ok(None) };
        let unreadable = "its record in the object store is damaged: publish it again";
        let mut record: serde_json::Value = serde_json::from_slice(&json).context(unreadable)?;
        ensure!(record["version"].as_u64() <= Some(FORMAT), "a newer aenv published it: upgrade aenv");
        let checksum = record.as_object_mut().and_then(|fields| fields.remove(CHECKSUM));
        ensure!(checksum.is_none_or(|checksum| checksum == checksum_of(&record)), unreadable);
        let Record { manifest, notes, .. } = Record::deserialize(record).context(unreadable)?;

        let _lease = self.storage.claim(manifest.holds()).await;
        self.download(FOLDER, &manifest).await?;
        self.add_durably(id, self.keep(manifest)).await?;
        Ok(Some(notes))
    }

    /// `folder` is where the object store keeps the parts. Gives the bytes that were sent.
    pub(crate) async fn upload(&self, folder: &str, manifest: &Manifest) -> Result<u64> {
        let upload = |bucket: &Bucket, piece| match piece {
            Piece::Layer(layer) => bucket.put_layer(&layer),
            Piece::Part { key, path } => bucket.put_stream(&key, |out| archive::pack(&path, out)),
        };
        let mut sent = self.transfer(folder, manifest.holds(), upload).await?.into_iter().sum();
        if let Some((agents, name)) = self.backend.agents().zip(self.backend.agent_of(manifest)) {
            let bucket = self.bucket()?;
            sent += spawn_blocking(move || agents::upload(&bucket, &agents, &name)).await??;
        }
        Ok(sent)
    }

    /// The caller has claimed what the manifest holds.
    pub(crate) async fn download(&self, folder: &str, manifest: &Manifest) -> Result<()> {
        if let Some((agents, name)) = self.backend.agents().zip(self.backend.agent_of(manifest)) {
            let bucket = self.bucket()?;
            let draft = self.host.store.staging_path();
            // Its files can still be started, and a restore says what is missing.
            if let Err(error) = spawn_blocking(move || agents::download(&bucket, &agents, &name, &draft)).await? {
                tracing::warn!(%error, "cannot fetch the envd that a snapshot's memory needs");
            }
        }
        let holds = manifest.holds();
        let store = self.host.store.clone();
        let download = move |bucket: &Bucket, piece| match piece {
            Piece::Layer(layer) if bucket.link_layer(&layer)? => Ok(()),
            Piece::Layer(layer) => Err(io::Error::other(format!("{layer} is gone from the object store"))),
            Piece::Part { path, .. } if path.exists() => Ok(()),
            Piece::Part { key, path } => {
                let draft = store.staging_path();
                let unpacked = archive::unpack(bucket.get_stream(&key)?, &draft);
                let placed = unpacked.and_then(|()| fs::rename(&draft, &path));
                let _ = fs::remove_dir_all(draft);
                // Another snapshot with this part may have been fetched meanwhile.
                if path.exists() { Ok(()) } else { placed }
            }
        };
        self.storage.integrity.mend(&holds, self.transfer(folder, holds.clone(), download)).await.map(drop)
    }

    pub(crate) fn part_key(&self, folder: &str, part: &PartId) -> String {
        format!("{folder}/{}", part.as_str())
    }

    fn bucket(&self) -> Result<Bucket> {
        let advice = "this server has no object store: give it the setting object-store";
        self.images.bucket().cloned().ok_or_else(|| refuse(ErrorKind::Invalid, advice))
    }

    /// Every transfer has ended when this returns, even if one failed.
    async fn transfer<T: Send + 'static>(
        &self,
        folder: &str,
        holds: Holds,
        each: impl Fn(&Bucket, Piece) -> io::Result<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let part = |part: &PartId| Piece::Part { key: self.part_key(folder, part), path: self.host.parts.path(part) };
        let pieces: Vec<_> = holds.layers.into_iter().map(Piece::Layer).chain(holds.parts.iter().map(part)).collect();
        let bucket = self.bucket()?;
        let start = move |piece| {
            let (bucket, each) = (bucket.clone(), each.clone());
            spawn_blocking(move || each(&bucket, piece))
        };
        let outcomes: Vec<_> =
            stream::iter(pieces).map(start).buffer_unordered(TRANSFERS_AT_ONCE).boxed().collect().await;
        outcomes.into_iter().map(|outcome| Ok(outcome??)).collect()
    }
}
