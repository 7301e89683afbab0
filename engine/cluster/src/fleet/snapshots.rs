//! Snapshots belong to the cluster. Nodes hold copies, which they load when a start first needs them.

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Platform, Result};
use aenv_node::{Exported};
use aenv_node_api::{Capture, ImportImage, ImportedImage, Progress, Publication, SnapshotId, SnapshotInfo};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::launch::{Tries, harmless};
use super::{Fleet, Member, Placed, catalog};
use crate::internal;
use crate::placement::Want;
use crate::protocol::Call;
use crate::remote::Failure;

pub struct Stored {
    pub info: SnapshotInfo,
    /// The digest of the image that it came from.
    pub image: String,
    /// The node that made it, under this scheduler.
    origin: Option<Arc<Member>>,
    /// Where its memory was captured, until `published` says that.
    platform: Option<Platform>,
    pub published: OnceCell<Exported>,
}

impl Stored {
    fn new(info: SnapshotInfo, image: String, origin: Arc<Member>) -> Self {
        Self { info, image, origin: Some(origin), platform: None, published: OnceCell::new() }
    }

    /// Absent if it has no memory, or aenv 0.1.0 captured it.
    pub fn platform(&self) -> Option<&Platform> {
        self.published.get().map_or(&self.platform, |published| &published.platform).as_ref()
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    info: SnapshotInfo,
    image: String,
    published: Exported,
}

impl Fleet {
    /// Makes sure that the object store has it.
    pub(super) async fn share(&self, stored: &Stored) -> Result<Exported> {
        if let Some(published) = stored.published.get() {
            return Ok(published.clone());
        }
        let origin = stored.origin.as_ref().ok_or_else(|| internal("the snapshot is on no node"))?;
        let _keeping = self.0.parts.read().await;
        stored
            .published
            .get_or_try_init(|| self.export(origin, Call::ExportSnapshot(stored.info.id.clone())))
            .await
            .cloned()
    }

    /// What a node needs to start it. A fork whose children stay with their parent is never uploaded.
    pub(super) async fn share_with(&self, stored: &Stored, member: &Member) -> Result<Option<Exported>> {
        match stored.origin.as_ref().is_some_and(|origin| origin.epoch == member.epoch) {
            true => Ok(stored.published.get().cloned()),
            false => self.share(stored).await.map(Some),
        }
    }

    pub(super) async fn load_snapshots(&self) -> Result<()> {
        let query = sqlx::query_scalar("SELECT record FROM cluster_snapshots");
        let rows: Vec<String> = query.fetch_all(self.database()).await.map_err(catalog)?;
        for row in rows {
            let Record { info, image, published } = serde_json::from_str(&row).map_err(catalog)?;
            let stored = Stored { info, image, origin: None, platform: None, published: published.into() };
            self.books().snapshots.insert(stored.info.id.clone(), Arc::new(stored));
        }
        Ok(())
    }

    pub(super) fn stored(&self, id: &SnapshotId) -> Result<Arc<Stored>> {
        let stored = self.books().snapshots.get(id).cloned();
        stored.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")))
    }

    pub(super) async fn capture_now(&self, request: Capture) -> Result<SnapshotInfo> {
        let Placed { home, image, paused, .. } = self.placed(&request.sandbox)?;
        let is_durable = !request.kind.is_fork();
        let platform = match &paused {
            Some(paused) => paused.platform.clone(),
            None => home.as_ref().and_then(|home| self.books().placement.platform(home.index).cloned()),
        };
        let (info, node): (SnapshotInfo, _) = match paused {
            // Any node can read a pause from the object store, so its own may be drained or lost.
            Some(paused) => {
                let want = Want { paused_on: home.map(|home| home.index), image: &image, ..Want::default() };
                self.ask_any(want, &Call::CapturePaused { request, paused: Arc::unwrap_or_clone(paused) }).await?
            }
            None => {
                let home = self.home(&request.sandbox)?;
                (home.call(&Call::Capture(request)).await?, home)
            }
        };
        let platform = platform.filter(|_| info.memory.is_some());
        self.add_snapshot(Stored { platform, ..Stored::new(info.clone(), image, node) }, is_durable).await?;
        Ok(info)
    }

    pub(super) async fn import_now(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage> {
        let (mut tries, image) = (Tries::default(), request.digest.as_deref().unwrap_or_default());
        loop {
            let claim = self.claim(Want { image, ..Want::default() }, &tries)?;
            let (member, remote) = (claim.member.clone(), claim.member.remote());
            match member.until_lost(remote.import(request.clone(), &progress, &self.0.config.scratch)).await {
                Ok(imported) => {
                    let stored = Stored::new(imported.snapshot.clone(), imported.digest.clone(), member);
                    self.add_snapshot(stored, true).await?;
                    return Ok(imported);
                }
                Err(failure) => tries.pass_over(&member, harmless(failure))?,
            }
        }
    }

    pub(super) async fn fetch_now(&self, publication: Publication, id: SnapshotId) -> Result<Option<String>> {
        let call = Call::FetchPublished { publication, snapshot: id.clone() };
        let (Some(notes), member) = self.ask_any(Want::default(), &call).await? else { return Ok(None) };
        // Its image is not known, so it counts as one of its own.
        let info = member.call(&Call::Snapshot(id.clone())).await?;
        self.add_snapshot(Stored::new(info, id.into(), member), true).await?;
        Ok(Some(notes))
    }

    async fn add_snapshot(&self, stored: Stored, is_durable: bool) -> Result<()> {
        let (id, stored) = (stored.info.id.clone(), Arc::new(stored));
        if let Some(origin) = &stored.origin {
            self.books().placement.add_copy(&id, &stored.image, origin.index);
        }
        self.books().snapshots.insert(id.clone(), stored.clone());
        let save = async {
            let (info, image) = (stored.info.clone(), stored.image.clone());
            let record = serde_json::to_string(&Record { info, image, published: self.share(&stored).await? });
            let record = record.map_err(catalog)?;
            const SAVE: &str = "INSERT INTO cluster_snapshots VALUES ($1, $2) ON CONFLICT DO NOTHING";
            self.write(|| sqlx::query(SAVE).bind(id.as_str()).bind(&record)).await
        };
        if is_durable && let Err(error) = save.await {
            let _ = self.delete_now(id).await;
            return Err(error);
        }
        Ok(())
    }

    /// A node that misses this drops its copy when it or a scheduler next joins.
    pub(super) async fn delete_now(&self, id: SnapshotId) -> Result<()> {
        self.stored(&id)?;
        self.write(|| sqlx::query("DELETE FROM cluster_snapshots WHERE id = $1").bind(id.as_str())).await?;
        let mut books = self.books();
        books.snapshots.remove(&id);
        for node in books.placement.remove_snapshot(&id) {
            let (member, call) = (books.seats[node].member.clone(), Call::DeleteSnapshot(id.clone()));
            tokio::spawn(async move { member.call::<()>(&call).await });
        }
        Ok(())
    }

    /// Notes the copies that a new member has, and deletes those of snapshots that are gone.
    pub(super) async fn compare_snapshots(&self, member: &Arc<Member>) -> Result<(), Failure> {
        for SnapshotInfo { id, .. } in member.try_call::<Vec<_>>(&Call::Snapshots).await? {
            let mut books = self.books();
            match books.snapshots.get(&id).cloned() {
                Some(stored) => books.placement.add_copy(&id, &stored.image, member.index),
                None => {
                    let member = member.clone();
                    tokio::spawn(async move { member.call::<()>(&Call::DeleteSnapshot(id)).await });
                }
            }
        }
        Ok(())
    }
}
