//! Volumes: their names, owners and tokens. The node keeps their files.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use aenv_model::{Mount, Project, check_catalog_name};
use aenv_node_api::{CreateVolume, DeleteVolume, ListEmptyVolumes, Node, State, VolumeId};
use axum::body::Body;
use chrono::{DateTime, Utc};
use futures::StreamExt;
use http::Method;
use parking_lot::{Mutex, RwLock};

use crate::names::check_owner;
use crate::sandbox::{Role, Stage};
use crate::table::Table;
use crate::tasks::Tasks;
use crate::{
    Catalog, Error, ErrorKind, Incoming, Projects, Result, Volume, random_hex, same_secret,
};

const LONGEST_ANSWER: usize = 1 << 16;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const ABANDON_TRIES: u32 = 12;
const IN_WORK: &str = "a job or a build that is running: try again when that has ended";

pub struct Volumes {
    node: Arc<dyn Node>,
    projects: Arc<Projects>,
    table: Arc<Table>,
    catalog: Catalog,
    tasks: Tasks,
    by_id: RwLock<HashMap<String, Arc<Volume>>>,
    uses: Mutex<Vec<Weak<Used>>>,
    /// When a call that may change each one's files last began or ended.
    last_written: Mutex<HashMap<VolumeId, DateTime<Utc>>>,
    writing: tokio::sync::Mutex<()>,
}

/// Keeps volumes from being deleted while no sandbox has them, until dropped.
pub struct VolumeUse {
    _used: Arc<Used>,
}

struct Used {
    project: Project,
    volumes: Vec<String>,
    /// What follows "is mounted in".
    by: String,
}

impl Volumes {
    pub(crate) async fn load(
        node: Arc<dyn Node>,
        projects: Arc<Projects>,
        table: Arc<Table>,
        catalog: Catalog,
        tasks: Tasks,
    ) -> Result<Arc<Self>> {
        let by_id = catalog
            .load("SELECT id, record FROM volumes")
            .await?
            .into_iter()
            .collect();
        let volumes = Arc::new(Self {
            node,
            projects,
            table,
            catalog,
            tasks,
            by_id: RwLock::new(by_id),
            uses: Mutex::default(),
            last_written: Mutex::default(),
            writing: Default::default(),
        });
        if let Err(error) = volumes.sweep().await {
            tracing::warn!(%error, "cannot delete volumes that were never handed out; the next start tries again");
        }
        Ok(volumes)
    }

    /// A crash during a volume's creation leaves it empty, with no record. One that has files is never deleted unasked.
    async fn sweep(&self) -> Result<()> {
        let mut empty = self.node.ask(ListEmptyVolumes()).await?;
        empty.retain(|id| !self.by_id.read().contains_key(id.as_str()));
        for id in empty {
            self.node.ask(DeleteVolume(id)).await?;
        }
        Ok(())
    }

    pub(crate) fn owners(&self) -> Vec<(Project, VolumeId)> {
        let by_id = self.by_id.read();
        by_id
            .values()
            .map(|it| (it.project.owner(), it.id.clone()))
            .collect()
    }

    /// Sorted by name.
    pub fn list(&self, project: &Project) -> Vec<Arc<Volume>> {
        let by_id = self.by_id.read();
        let mut volumes: Vec<_> = by_id
            .values()
            .filter(|volume| volume.project == *project)
            .cloned()
            .collect();
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        volumes
    }

    pub fn get(&self, project: &Project, name_or_id: &str) -> Option<Arc<Volume>> {
        let by_id = self.by_id.read();
        let named = by_id
            .values()
            .find(|volume| volume.project == *project && volume.name == name_or_id);
        named
            .or_else(|| {
                by_id
                    .get(name_or_id)
                    .filter(|volume| volume.project == *project)
            })
            .cloned()
    }

    /// The volume with this id or name, if the token is its own. Projects may share a name, but no token.
    pub fn open(&self, name_or_id: &str, token: &str) -> Result<Option<Arc<Volume>>> {
        let by_id = self.by_id.read();
        let opens = |volume: &&Arc<Volume>| same_secret(&volume.token, token);
        match by_id.get(name_or_id) {
            Some(volume) => Ok(Some(volume).filter(opens).cloned()),
            None => {
                let named = by_id
                    .values()
                    .filter(|volume| volume.name == name_or_id)
                    .find(opens);
                named
                    .cloned()
                    .map(Some)
                    .ok_or_else(|| no_volume(name_or_id))
            }
        }
    }

    /// Serves one of E2B's content calls.
    pub async fn content(
        &self,
        volume: &Volume,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>> {
        let may_write = !request.method().is_safe();
        let note = || {
            self.last_written
                .lock()
                .extend(may_write.then(|| (volume.id.clone(), Utc::now())))
        };
        let stores = [Method::PUT, Method::POST].contains(request.method());
        if stores {
            self.projects.check_disk_share(&volume.project)?;
        }
        let refusal = Arc::new(OnceLock::new());
        let request = if stores {
            request.map(|body| {
                counted(
                    body,
                    self.projects.incoming(&volume.project),
                    refusal.clone(),
                )
            })
        } else {
            request
        };
        note();
        let response = self.node.volume_content(volume.id.clone(), request).await;
        note();
        refusal.get().cloned().map_or(response, Err)
    }

    /// When anything in it last changed, in nanoseconds since 1970. That walks all its files.
    pub async fn last_change(&self, volume: &Volume) -> Result<i64> {
        let mut request = http::Request::new(Body::empty());
        *request.uri_mut() = http::Uri::from_static("/changed?path=/");
        let answer = axum::body::to_bytes(
            self.content(volume, request).await?.into_body(),
            LONGEST_ANSWER,
        )
        .await;
        let answer = answer.map_or_else(
            |error| error.to_string(),
            |bytes| String::from_utf8_lossy(&bytes).into(),
        );
        answer
            .parse()
            .map_err(|_| Error::internal(format!("cannot tell when it last changed: {answer}")))
    }

    /// Whether anything that no file declares could have written to it since then: a content call, or a user's sandbox.
    pub fn was_open_to_others(&self, volume: &Volume, since: DateTime<Utc>) -> bool {
        let was_called = self
            .last_written
            .lock()
            .get(&volume.id)
            .is_some_and(|last| *last >= since);
        was_called
            || self
                .table
                .lock()
                .was_mounted_since(&volume.project, &volume.name, since)
    }

    pub async fn create(self: &Arc<Self>, project: &Project, name: &str) -> Result<Arc<Volume>> {
        check_catalog_name("volume", name)?;
        let this = self.clone();
        let project = project.clone();
        let name = name.to_owned();
        let create = async move {
            let _writing = this.writing.lock().await;
            if this.get(&project, &name).is_some() {
                return Err(Error::conflict(format!("volume {name:?} already exists")));
            }
            this.add(project, name, None).await
        };
        self.tasks.finish(create).await
    }

    /// Makes the volume if it is missing, and records that the file owns it.
    pub async fn declare(
        self: &Arc<Self>,
        project: &Project,
        name: &str,
        file: &str,
        adopt: bool,
    ) -> Result<Arc<Volume>> {
        let this = self.clone();
        let project = project.clone();
        let name = name.to_owned();
        let file = Some(file.to_owned());
        let declare = async move {
            let _writing = this.writing.lock().await;
            match this.get(&project, &name) {
                None => this.add(project, name, file).await,
                Some(volume) if volume.file == file => Ok(volume),
                Some(volume) => {
                    check_owner(&name, volume.file.as_deref(), file.as_deref(), adopt)?;
                    this.save(Volume {
                        file,
                        ..Volume::clone(&volume)
                    })
                    .await
                }
            }
        };
        self.tasks.finish(declare).await
    }

    /// For work that has no sandbox between one child and the next.
    pub fn keep_for_work(&self, project: &Project, mounts: &[Mount<String>]) -> Result<VolumeUse> {
        let used = self.keep(project, mounts, IN_WORK.to_owned());
        self.resolve(project, mounts).map(|_| used)
    }

    pub(crate) fn keep(
        &self,
        project: &Project,
        mounts: &[Mount<String>],
        by: String,
    ) -> VolumeUse {
        let volumes = mounts.iter().map(|mount| mount.volume.clone()).collect();
        let used = Arc::new(Used {
            project: project.clone(),
            volumes,
            by,
        });
        let mut uses = self.uses.lock();
        if uses.len() == uses.capacity() {
            uses.retain(|used| used.strong_count() > 0);
        }
        uses.push(Arc::downgrade(&used));
        VolumeUse { _used: used }
    }

    /// Refused while anything has it mounted: a sandbox, running or paused, a spare, a build or a job.
    pub async fn delete(self: &Arc<Self>, project: &Project, name_or_id: &str) -> Result<()> {
        let this = self.clone();
        let project = project.clone();
        let name = name_or_id.to_owned();
        let delete = async move {
            let mut changed = this.tasks.room_changes();
            loop {
                let writing = this.writing.lock().await;
                let volume = this.get(&project, &name).ok_or_else(|| no_volume(&name))?;
                let is_withdrawn = this.withdraw(&volume)?;
                if is_withdrawn {
                    let erased = this.erase(&volume.id).await;
                    if erased.is_err() {
                        this.by_id.write().insert(volume.id.to_string(), volume);
                    }
                    return erased;
                }
                drop(writing);
                let _ = this.tasks.unless_stopping(changed.changed()).await?;
            }
        };
        self.tasks.finish(delete).await
    }

    /// Makes sure that nothing has the volume or can still mount it. False while guests that are on their way out have.
    fn withdraw(&self, volume: &Volume) -> Result<bool> {
        let Volume {
            id, project, name, ..
        } = volume;
        let in_use = |by: &str| {
            Err(Error::conflict(format!(
                "volume {name:?} is mounted in {by}"
            )))
        };
        let rows = self.table.lock();
        let mut is_free = true;
        for sandbox in rows
            .of_project(project)
            .iter()
            .map(|row| row.get())
            .filter(|sandbox| sandbox.mounts(name))
        {
            match sandbox.role {
                Role::Listed if sandbox.state() == State::Stopped => {}
                Role::Listed => {
                    return in_use(&format!("sandbox {}: delete that first", sandbox.id));
                }
                Role::Work if sandbox.stage != Stage::Ending => return in_use(IN_WORK),
                Role::Work | Role::Spare => is_free = false,
            }
        }
        let uses = self.uses.lock();
        let mut used = uses.iter().filter_map(Weak::upgrade);
        if let Some(used) =
            used.find(|used| used.project == *project && used.volumes.contains(name))
        {
            return in_use(&used.by);
        }
        if is_free {
            self.by_id.write().remove(id.as_str());
        }
        Ok(is_free)
    }

    async fn erase(&self, id: &VolumeId) -> Result<()> {
        self.last_written.lock().remove(id);
        match self.node.ask(DeleteVolume(id.clone())).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => {
                self.catalog
                    .delete("DELETE FROM volumes WHERE id = $1", id.as_str())
                    .await
            }
        }
    }

    /// Mounts as the node knows them.
    pub(crate) fn resolve(
        &self,
        project: &Project,
        mounts: &[Mount<String>],
    ) -> Result<Vec<Mount<VolumeId>>> {
        let resolve = |mount: &Mount<String>| match self.get(project, &mount.volume) {
            Some(volume) => Ok(Mount {
                volume: volume.id.clone(),
                path: mount.path.clone(),
            }),
            None => Err(Error::invalid(no_volume(&mount.volume).message)),
        };
        mounts.iter().map(resolve).collect()
    }

    async fn add(
        self: &Arc<Self>,
        project: Project,
        name: String,
        file: Option<String>,
    ) -> Result<Arc<Volume>> {
        self.projects.check_disk_share(&project)?;
        let id = VolumeId::random();
        let add = async {
            self.node.ask(CreateVolume(id.clone())).await?;
            self.save(Volume {
                id: id.clone(),
                project,
                name,
                file,
                token: random_hex::<24>(),
            })
            .await
        };
        add.await.inspect_err(|_| self.abandon(id))
    }

    /// The node may have made a volume whose creation failed, and nothing else knows its id.
    fn abandon(self: &Arc<Self>, id: VolumeId) {
        let this = self.clone();
        self.tasks.in_background(async move {
            for attempt in 0..ABANDON_TRIES {
                let Err(error) = this.erase(&id).await else { return };
                tracing::warn!(volume = %id, %error, "cannot delete a volume that was never handed out");
                tokio::time::sleep(FIRST_RETRY * (1 << attempt)).await;
            }
        });
    }

    async fn save(&self, volume: Volume) -> Result<Arc<Volume>> {
        const SAVE: &str =
            "INSERT INTO volumes VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = $2";
        self.catalog.save(SAVE, volume.id.as_str(), &volume).await?;
        self.catalog.sync().await?;
        let volume = Arc::new(volume);
        self.by_id
            .write()
            .insert(volume.id.to_string(), volume.clone());
        Ok(volume)
    }
}

/// A body that is cut short if its project is refused meanwhile, which `refusal` then tells.
fn counted(body: Body, mut incoming: Incoming, refusal: Arc<OnceLock<Error>>) -> Body {
    Body::from_stream(body.into_data_stream().map(move |chunk| {
        let chunk = chunk?;
        let added = incoming.add(chunk.len());
        added
            .map(|()| chunk)
            .map_err(|error| axum::Error::new(refusal.get_or_init(|| error).clone()))
    }))
}

fn no_volume(name: &str) -> Error {
    Error::not_found(format!("volume {name:?} does not exist"))
}
