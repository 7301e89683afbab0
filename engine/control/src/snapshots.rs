//! Which snapshots are still wanted. Names, holders and work in flight each keep a [`SnapshotRef`], and a snapshot is
//! deleted from the node when its last one goes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use aenv_model::Project;
use aenv_node_api::{
    Assemble, DeleteSnapshot, ImageSource, ImportImage, ImportedImage, ListSnapshots, MakeRoom,
    Node, Progress, ResolveImage, ServiceFiles, Shortfall, SnapshotId, Verified, Verify,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::tasks::Tasks;
use crate::{Catalog, Error, ErrorKind, Result, Target, catalog};

/// Keeps a snapshot from being deleted.
#[derive(Clone, Debug)]
pub struct SnapshotRef(Arc<Referenced>);

impl SnapshotRef {
    pub fn id(&self) -> &SnapshotId {
        &self.0.id
    }
}

#[derive(Debug)]
struct Referenced {
    id: SnapshotId,
    unheld: mpsc::UnboundedSender<SnapshotId>,
}

impl Drop for Referenced {
    fn drop(&mut self) {
        // Nobody listens once the server is stopping, and the next start deletes what is unheld.
        let _ = self.unheld.send(self.id.clone());
    }
}

/// A target whose snapshot is sure to exist.
#[derive(Clone, Debug)]
pub struct Held {
    pub target: Target,
    pub reference: SnapshotRef,
}

/// What keeps a snapshot across restarts, other than a version of a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Holder {
    BuiltIn(String),
    /// A template's files as they were before its `start`, by the template's snapshot.
    Files(SnapshotId),
    Image {
        project: Project,
        key: String,
    },
    Step {
        project: Project,
        key: String,
    },
    /// A child of one run of a job, which may be picked.
    Child {
        project: Project,
        job: String,
        run: String,
        index: u32,
    },
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::BuiltIn(name) => write!(f, "builtin/{name}"),
            Self::Files(snapshot) => write!(f, "files/{snapshot}"),
            Self::Image { project, key } => write!(f, "image/{project}/{key}"),
            Self::Step { project, key } => write!(f, "step/{project}/{key}"),
            Self::Child {
                project,
                job,
                run,
                index,
            } => write!(f, "child/{project}/{job}/{run}/{index}"),
        }
    }
}

impl From<Holder> for String {
    fn from(holder: Holder) -> Self {
        holder.to_string()
    }
}

impl TryFrom<String> for Holder {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let unknown = || {
            Error::internal(format!(
                "the catalog has a holder {text:?} that this aenv does not know"
            ))
        };
        Ok(match text.split('/').collect::<Vec<_>>()[..] {
            ["builtin", name] => Self::BuiltIn(name.into()),
            ["files", snapshot] => Self::Files(snapshot.parse()?),
            ["image", project, key] => Self::Image {
                project: Project::stored(project),
                key: key.into(),
            },
            ["step", project, key] => Self::Step {
                project: Project::stored(project),
                key: key.into(),
            },
            ["child", project, job, run, index] => Self::Child {
                project: Project::stored(project),
                job: job.into(),
                run: run.into(),
                index: index.parse().map_err(|_| unknown())?,
            },
            _ => return Err(unknown()),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collected {
    pub deleted: usize,
    pub kept: usize,
}

pub struct Snapshots {
    node: Arc<dyn Node>,
    catalog: Catalog,
    tasks: Tasks,
    referenced: Mutex<HashMap<SnapshotId, Weak<Referenced>>>,
    by_holder: Mutex<BTreeMap<Holder, SnapshotRef>>,
    unheld: mpsc::UnboundedSender<SnapshotId>,
    writing: tokio::sync::Mutex<()>,
    /// Held while deleting, so that a collection returns only once nothing unheld is left.
    deleting: tokio::sync::Mutex<()>,
}

impl Snapshots {
    /// With a reference to every snapshot that the node has.
    pub(crate) async fn load(
        node: Arc<dyn Node>,
        catalog: Catalog,
        tasks: Tasks,
    ) -> Result<(Arc<Self>, Found)> {
        let (unheld, released) = mpsc::unbounded_channel();
        let snapshots = Arc::new(Self {
            node,
            catalog,
            tasks,
            referenced: Mutex::default(),
            by_holder: Mutex::default(),
            unheld,
            writing: Default::default(),
            deleting: Default::default(),
        });
        let references = snapshots
            .list()
            .await?
            .into_iter()
            .map(|id| snapshots.first_reference(id))
            .collect();
        for (holder, id) in snapshots
            .catalog
            .rows("SELECT holder, snapshot FROM holds")
            .await?
        {
            if let Some(reference) = snapshots.reference(&id.parse()?) {
                snapshots
                    .by_holder
                    .lock()
                    .insert(holder.try_into()?, reference);
            }
        }
        Ok((
            snapshots.clone(),
            Found {
                snapshots,
                _references: references,
                released,
            },
        ))
    }

    /// A fresh id for a snapshot that is about to be made.
    pub fn new_reference(&self) -> SnapshotRef {
        self.first_reference(SnapshotId::random())
    }

    /// Absent if nothing holds the snapshot any more.
    pub fn reference(&self, snapshot: &SnapshotId) -> Option<SnapshotRef> {
        self.referenced
            .lock()
            .get(snapshot)?
            .upgrade()
            .map(SnapshotRef)
    }

    pub async fn resolve_image(&self, source: ImageSource) -> Result<String> {
        self.node.ask(ResolveImage(source)).await
    }

    pub async fn import_image(
        &self,
        source: ImageSource,
        digest: Option<String>,
        progress: Progress,
    ) -> Result<(SnapshotRef, ImportedImage)> {
        let reference = self.new_reference();
        let request = ImportImage {
            snapshot: reference.id().clone(),
            source,
            digest,
        };
        Ok((reference, self.node.import_image(request, progress).await?))
    }

    /// A group's snapshot of files. The caller holds those of its services until this returns.
    pub async fn assemble(
        &self,
        main: ServiceFiles,
        others: Vec<ServiceFiles>,
    ) -> Result<SnapshotRef> {
        let reference = self.new_reference();
        let request = Assemble {
            snapshot: reference.id().clone(),
            main,
            others,
        };
        self.node.ask(request).await?;
        Ok(reference)
    }

    /// Keeps a snapshot across restarts, in place of the one that `holder` held.
    pub async fn hold(self: &Arc<Self>, holder: Holder, reference: SnapshotRef) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO holds VALUES ($1, $2) ON CONFLICT (holder) DO UPDATE SET snapshot = $2";
        let this = self.clone();
        let hold = async move {
            let _writing = this.writing.lock().await;
            let save = sqlx::query(SAVE)
                .bind(holder.to_string())
                .bind(reference.id().as_str());
            save.execute(this.catalog.pool()).await?;
            this.by_holder.lock().insert(holder, reference);
            Ok(())
        };
        self.tasks.finish(hold).await
    }

    /// Absent too if the snapshot is damaged, so that the holder makes it again.
    pub fn held_by(&self, holder: &Holder) -> Option<SnapshotRef> {
        self.by_holder
            .lock()
            .get(holder)
            .cloned()
            .filter(|reference| !self.is_damaged(reference.id()))
    }

    pub fn holds_damaged(&self, holder: &Holder) -> bool {
        self.by_holder
            .lock()
            .get(holder)
            .is_some_and(|reference| self.is_damaged(reference.id()))
    }

    /// By what the node has found so far.
    pub fn is_damaged(&self, snapshot: &SnapshotId) -> bool {
        self.node.is_damaged(snapshot)
    }

    pub fn holders(&self, is_wanted: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        self.by_holder
            .lock()
            .keys()
            .filter(|holder| is_wanted(holder))
            .cloned()
            .collect()
    }

    /// The holders of every run of a job.
    pub fn children(&self, project: &Project, job: &str) -> Vec<Holder> {
        let child = |run: &str| Holder::Child {
            project: project.clone(),
            job: job.into(),
            run: run.into(),
            index: 0,
        };
        let by_holder = self.by_holder.lock();
        by_holder
            .range(child("")..child(&char::MAX.to_string()))
            .map(|(holder, _)| holder.clone())
            .collect()
    }

    pub async fn release(self: &Arc<Self>, holders: Vec<Holder>) -> Result<()> {
        let this = self.clone();
        let release = async move {
            let _writing = this.writing.lock().await;
            let mut transaction = this.catalog.pool().begin().await?;
            for batch in holders.chunks(catalog::BATCH) {
                let rows = batch.iter().map(|holder| [holder.to_string()]);
                catalog::with_rows("DELETE FROM holds WHERE holder IN ({})", rows)
                    .execute(&mut *transaction)
                    .await?;
            }
            transaction.commit().await?;
            let mut by_holder = this.by_holder.lock();
            for holder in &holders {
                by_holder.remove(holder);
            }
            Ok(())
        };
        self.tasks.finish(release).await
    }

    pub async fn list(&self) -> Result<Vec<SnapshotId>> {
        Ok(self
            .node
            .ask(ListSnapshots())
            .await?
            .into_iter()
            .map(|snapshot| snapshot.id)
            .collect())
    }

    /// Deletes those of `snapshots` that nothing holds.
    pub async fn delete_unheld(&self, snapshots: Vec<SnapshotId>) -> Result<Collected> {
        let mut collected = Collected {
            deleted: 0,
            kept: 0,
        };
        for snapshot in snapshots {
            if self.reference(&snapshot).is_some() {
                collected.kept += 1;
            } else {
                self.delete(snapshot).await?;
                collected.deleted += 1;
            }
        }
        // One that was being deleted already is not among them.
        drop(self.deleting.lock().await);
        Ok(collected)
    }

    pub async fn is_short_of_disk(&self) -> bool {
        self.node
            .ask(Shortfall())
            .await
            .is_ok_and(|bytes| bytes > 0)
    }

    /// Has the node drop what it can fetch again.
    pub async fn make_room(&self) -> Result<()> {
        self.node.ask(MakeRoom()).await
    }

    pub async fn collect_bucket(&self) -> Result<()> {
        self.node.ask(aenv_node_api::CollectBucket()).await
    }

    pub async fn verify(&self) -> Result<Verified> {
        self.node.ask(Verify()).await
    }

    fn first_reference(&self, id: SnapshotId) -> SnapshotRef {
        let referenced = Arc::new(Referenced {
            id: id.clone(),
            unheld: self.unheld.clone(),
        });
        self.referenced
            .lock()
            .insert(id, Arc::downgrade(&referenced));
        SnapshotRef(referenced)
    }

    async fn delete(&self, snapshot: SnapshotId) -> Result<()> {
        let _deleting = self.deleting.lock().await;
        match self.node.ask(DeleteSnapshot(snapshot)).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

/// The snapshots that the node had at start. Until [`Found::begin_deleting`], none is deleted, whatever fails.
pub(crate) struct Found {
    snapshots: Arc<Snapshots>,
    _references: Vec<SnapshotRef>,
    released: mpsc::UnboundedReceiver<SnapshotId>,
}

impl Found {
    /// `holders` are kept alive meanwhile: were they dropped, every snapshot would count as unheld.
    pub fn begin_deleting(self, holders: impl Send + 'static) {
        let Self {
            snapshots,
            mut released,
            ..
        } = self;
        snapshots.tasks.clone().in_background(async move {
            let _holders = holders;
            while let Some(snapshot) = released.recv().await {
                snapshots.referenced.lock().remove(&snapshot);
                if let Err(error) = snapshots.delete(snapshot.clone()).await {
                    tracing::warn!(%snapshot, %error, "cannot delete a snapshot; `aenv gc` tries again");
                }
            }
        });
    }
}
