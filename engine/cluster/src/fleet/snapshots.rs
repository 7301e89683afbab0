//! Snapshots belong to the cluster. Nodes hold copies, which they load when a start first needs them.

use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Platform, Result};
use aenv_node::Exported;
use aenv_node_api::{
    Assemble, Capture, Captured, DeleteSnapshot, FetchPublished, GetSnapshot, ImportImage,
    ImportedImage, ListSnapshots, Progress, Publish, SnapshotId, SnapshotInfo,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::Shared;
use super::choice::{Tries, harmless};
use super::member::Member;
use super::readers::Readers;
use super::record::Placed;
use super::sandboxes::Sandboxes;
use crate::internal;
use crate::placement::Want;
use crate::protocol::{Order, Transfer};
use crate::remote::Failure;

const LONGEST_DELETION: Duration = Duration::from_secs(5);

pub struct Stored {
    pub info: SnapshotInfo,
    /// The digest of the image that it came from.
    pub image: String,
    /// The node that made it, under this scheduler.
    origin: Option<Arc<Member>>,
    /// Where its memory was captured, until `published` says that.
    platform: Option<Platform>,
    pub published: OnceCell<Exported>,
    pub readers: Readers,
}

impl Stored {
    fn new(info: SnapshotInfo, image: String, origin: Arc<Member>) -> Self {
        Self {
            info,
            image,
            origin: Some(origin),
            platform: None,
            published: OnceCell::new(),
            readers: Readers::default(),
        }
    }

    /// Absent if it has no memory, or aenv 0.1.0 captured it.
    pub fn platform(&self) -> Option<&Platform> {
        self.published
            .get()
            .map_or(&self.platform, |published| &published.platform)
            .as_ref()
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    info: SnapshotInfo,
    image: String,
    published: Exported,
}

#[derive(Clone)]
pub struct Snapshots {
    pub shared: Arc<Shared>,
    pub sandboxes: Sandboxes,
    /// Of nodes' copies.
    pub deletions: TaskTracker,
}

impl Snapshots {
    /// Makes sure that the object store has it.
    pub async fn share(&self, stored: &Stored) -> Result<Exported> {
        if let Some(published) = stored.published.get() {
            return Ok(published.clone());
        }
        let origin = stored
            .origin
            .as_ref()
            .ok_or_else(|| internal("the snapshot is on no node"))?;
        let order = Transfer::ExportSnapshot(stored.info.id.clone()).into();
        Ok(stored
            .published
            .get_or_try_init(|| origin.order(&order))
            .await?
            .clone())
    }

    /// What a node needs to start it. A fork whose children stay with their parent is never uploaded.
    pub async fn share_with(&self, stored: &Stored, member: &Member) -> Result<Option<Exported>> {
        match stored
            .origin
            .as_ref()
            .is_some_and(|origin| origin.epoch == member.epoch)
        {
            true => Ok(stored.published.get().cloned()),
            false => self.share(stored).await.map(Some),
        }
    }

    pub async fn load(&self) -> Result<()> {
        let query = sqlx::query_scalar("SELECT record FROM cluster_snapshots");
        let rows: Vec<String> = query.fetch_all(self.shared.database()).await?;
        for row in rows {
            let Record {
                info,
                image,
                published,
            } = serde_json::from_str(&row)?;
            let stored = Stored {
                info,
                image,
                origin: None,
                platform: None,
                published: published.into(),
                readers: Readers::default(),
            };
            self.shared
                .state()
                .snapshots
                .insert(stored.info.id.clone(), Arc::new(stored));
        }
        Ok(())
    }

    pub fn stored(&self, id: &SnapshotId) -> Result<Arc<Stored>> {
        let stored = self.shared.state().snapshots.get(id).cloned();
        stored.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")))
    }

    pub async fn capture(&self, request: Capture) -> Result<Captured> {
        let id = request.sandbox.clone();
        let Placed {
            node,
            image,
            paused,
            ..
        } = self.sandboxes.placed(&id)?;
        let is_durable = !request.kind.is_fork();
        let platform = match &paused {
            Some(paused) => paused.platform.clone(),
            None => node
                .as_ref()
                .and_then(|node| self.shared.state().placement.platform(node.index).cloned()),
        };
        let (info, origin): (SnapshotInfo, _) = match paused {
            // Any node can read a pause from the object store, so its own may be drained or lost.
            Some(paused) => {
                let want = Want {
                    paused_on: node.map(|node| node.index),
                    image: &image,
                    ..Want::default()
                };
                let order = Order::from(Transfer::CapturePaused {
                    request,
                    paused: Arc::unwrap_or_clone(paused),
                });
                self.shared.order_any(want, &order).await?
            }
            None => {
                let node = self.sandboxes.node_of(&id)?;
                let Captured { snapshot, status } = node.ask(request).await?;
                // If the sandbox has been killed meanwhile, the snapshot must still be recorded to be deleted.
                let _ = self.sandboxes.hear(&node, status).await;
                (snapshot, node)
            }
        };
        let platform = platform.filter(|_| info.memory.is_some());
        self.add(
            Stored {
                platform,
                ..Stored::new(info.clone(), image, origin)
            },
            is_durable,
        )
        .await?;
        Ok(Captured {
            snapshot: info,
            status: self.sandboxes.placed(&id)?.status,
        })
    }

    pub async fn assemble(&self, request: Assemble) -> Result<SnapshotInfo> {
        let mut files = Vec::new();
        for service in request.services() {
            files.push(self.share(&*self.stored(&service.files)?).await?);
        }
        let image = self.stored(&request.main.files)?.image.clone();
        let want = Want {
            image: &image,
            ..Want::default()
        };
        let order = Order::from(Transfer::Assemble { request, files });
        let (info, origin): (SnapshotInfo, _) = self.shared.order_any(want, &order).await?;
        self.add(Stored::new(info.clone(), image, origin), true)
            .await?;
        Ok(info)
    }

    pub async fn import(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage> {
        let import_on = async |member: &Member| {
            let scratch = &self.shared.config.scratch;
            let remote = member.remote();
            let importing = remote.import(request.clone(), &progress, scratch);
            member.until_lost(importing).await
        };
        let mut tries = Tries::default();
        let image = request.digest.as_deref().unwrap_or_default();
        let (imported, member) = loop {
            if let Some(builder) = request.source.builder() {
                let member = self.sandboxes.node_of(&builder.sandbox)?;
                break (import_on(&member).await?, member);
            }
            let want = Want {
                image,
                ..Want::default()
            };
            let reservation = self.shared.reserve(want, &tries)?;
            let member = reservation.member.clone();
            match import_on(&member).await {
                Ok(imported) => break (imported, member),
                Err(failure) => tries.pass_over(&member, harmless(failure))?,
            }
        };
        let stored = Stored::new(imported.snapshot.clone(), imported.digest.clone(), member);
        self.add(stored, true).await?;
        Ok(imported)
    }

    pub async fn publish(&self, request: Publish) -> Result<u64> {
        let stored = self.stored(&request.snapshot)?;
        let published = self.share(&stored).await?;
        // Once they are published, hosts that write no holds may read an earlier release's layers.
        const SHOWN: &str = "DELETE FROM cluster_parts WHERE key = ANY(string_to_array($1, ' '))";
        let layers = published.layers.join(" ");
        self.shared
            .write(|| sqlx::query(SHOWN).bind(&layers))
            .await?;
        let want = Want {
            snapshot: Some(&stored.info.id),
            image: &stored.image,
            ..Want::default()
        };
        Ok(self.shared.ask_any(want, request, Some(published)).await?.0)
    }

    pub async fn fetch(&self, request: FetchPublished) -> Result<Option<String>> {
        let id = request.snapshot.clone();
        let (Some(notes), member) = self.shared.ask_any(Want::default(), request, None).await?
        else {
            return Ok(None);
        };
        let info = member.ask(GetSnapshot(id.clone())).await?;
        // Its image is not known, so it counts as one of its own.
        self.add(Stored::new(info, id.into(), member), true).await?;
        Ok(Some(notes))
    }

    async fn add(&self, stored: Stored, is_durable: bool) -> Result<()> {
        let id = stored.info.id.clone();
        let stored = Arc::new(stored);
        if let Some(origin) = &stored.origin {
            self.shared
                .state()
                .placement
                .add_copy(&id, &stored.image, origin.index);
        }
        self.shared
            .state()
            .snapshots
            .insert(id.clone(), stored.clone());
        if !is_durable {
            return Ok(());
        }
        let saved = self.save(&stored).await;
        if saved.is_err() {
            let _ = self.delete(id).await;
        }
        saved
    }

    async fn save(&self, stored: &Stored) -> Result<()> {
        const SAVE: &str = "INSERT INTO cluster_snapshots VALUES ($1, $2) ON CONFLICT DO NOTHING";
        let published = self.share(stored).await?;
        let record = Record {
            info: stored.info.clone(),
            image: stored.image.clone(),
            published,
        };
        let record = serde_json::to_string(&record)?;
        self.shared
            .write(|| {
                sqlx::query(SAVE)
                    .bind(stored.info.id.as_str())
                    .bind(&record)
            })
            .await
    }

    /// A node that misses this drops its copy when it or a scheduler next joins.
    pub async fn delete(&self, id: SnapshotId) -> Result<()> {
        self.stored(&id)?;
        self.shared
            .write(|| sqlx::query("DELETE FROM cluster_snapshots WHERE id = $1").bind(id.as_str()))
            .await?;
        let mut state = self.shared.state();
        state.snapshots.remove(&id);
        for node in state.placement.remove_snapshot(&id) {
            let member = state.nodes[node].member.clone();
            let request = DeleteSnapshot(id.clone());
            self.deletions
                .spawn(async move { member.ask(request).await });
        }
        Ok(())
    }

    /// Waits for a moment at most.
    pub async fn until_copies_are_deleted(&self) {
        let deadline = Instant::now() + LONGEST_DELETION;
        while !self.deletions.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Notes the copies that a new member has, and deletes those of snapshots that are gone. It must not be used before
    /// that, since their layers may have left the object store.
    pub async fn compare(&self, member: &Arc<Member>) -> Result<(), Failure> {
        for SnapshotInfo { id, .. } in member.try_ask(ListSnapshots()).await? {
            match self.stored(&id) {
                Ok(stored) => {
                    self.shared
                        .state()
                        .placement
                        .add_copy(&id, &stored.image, member.index)
                }
                Err(_) => drop(member.try_ask(DeleteSnapshot(id)).await),
            }
        }
        Ok(())
    }
}
