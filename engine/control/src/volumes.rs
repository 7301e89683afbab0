//! Volumes: their names, owners and tokens. The node keeps their files.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use aenv_node_api::{Mount, State, VolumeId};
use parking_lot::{Mutex, RwLock};
use sqlx::AnyPool;

use crate::names::check_owner;
use crate::projects::check_name;
use crate::sandboxes::Purpose;
use crate::{
    Control, Error, ErrorKind, Result, Sandbox, Volume, VolumeMount, catalog, random_hex, same_secret, stopping,
};

pub(crate) struct Volumes {
    by_id: RwLock<HashMap<String, Arc<Volume>>>,
    uses: Mutex<Vec<Weak<Vec<VolumeId>>>>,
    writing: tokio::sync::Mutex<()>,
}

/// Keeps volumes from being deleted, until dropped.
pub struct VolumeUse {
    _volumes: Arc<Vec<VolumeId>>,
}

impl Volumes {
    pub(crate) async fn load(database: &AnyPool) -> Result<Self> {
        let by_id = catalog::load(database, "SELECT id, record FROM volumes").await?.into_iter().collect();
        Ok(Self { by_id: RwLock::new(by_id), uses: Mutex::default(), writing: Default::default() })
    }
}

impl Control {
    /// Sorted by name.
    pub fn volumes(&self, project: &str) -> Vec<Arc<Volume>> {
        let by_id = self.inner.volumes.by_id.read();
        let mut volumes: Vec<_> = by_id.values().filter(|volume| volume.project == project).cloned().collect();
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        volumes
    }

    pub fn volume(&self, project: &str, name_or_id: &str) -> Option<Arc<Volume>> {
        let by_id = self.inner.volumes.by_id.read();
        let named = by_id.values().find(|volume| volume.project == project && volume.name == name_or_id);
        named.or_else(|| by_id.get(name_or_id).filter(|volume| volume.project == project)).cloned()
    }

    /// The volume with this id or name, if the token is its own. Projects may share a name, but no token.
    pub fn open_volume(&self, name_or_id: &str, token: &str) -> Result<Option<Arc<Volume>>> {
        let by_id = self.inner.volumes.by_id.read();
        let opens = |volume: &&Arc<Volume>| same_secret(&volume.token, token);
        match by_id.get(name_or_id) {
            Some(volume) => Ok(Some(volume).filter(opens).cloned()),
            None => {
                let named = by_id.values().filter(|volume| volume.name == name_or_id).find(opens);
                named.cloned().map(Some).ok_or_else(|| no_volume(name_or_id))
            }
        }
    }

    pub async fn create_volume(&self, project: &str, name: &str) -> Result<Arc<Volume>> {
        check_name("volume", name)?;
        let (this, project, name) = (self.clone(), project.to_owned(), name.to_owned());
        self.detach(async move {
            let _writing = this.inner.volumes.writing.lock().await;
            if this.volume(&project, &name).is_some() {
                return Err(Error::conflict(format!("volume {name:?} already exists")));
            }
            this.add_volume(project, name, None).await
        })
        .await
    }

    /// Makes the volume if it is missing, and records that the file owns it.
    pub async fn declare_volume(&self, project: &str, name: &str, file: &str, adopt: bool) -> Result<Arc<Volume>> {
        let (this, project, name, file) = (self.clone(), project.to_owned(), name.to_owned(), Some(file.to_owned()));
        self.detach(async move {
            let _writing = this.inner.volumes.writing.lock().await;
            match this.volume(&project, &name) {
                None => this.add_volume(project, name, file).await,
                Some(volume) if volume.file == file => Ok(volume),
                Some(volume) => {
                    check_owner(&name, volume.file.as_deref(), file.as_deref(), adopt)?;
                    this.save_volume(Volume { file, ..Volume::clone(&volume) }).await
                }
            }
        })
        .await
    }

    /// Keeps volumes from being deleted, for work that has no sandbox between one child and the next.
    pub fn use_volumes(&self, project: &str, mounts: &[VolumeMount]) -> Result<VolumeUse> {
        let mut uses = self.inner.volumes.uses.lock();
        let volumes = Arc::new(self.mounts(project, mounts)?.into_iter().map(|mount| mount.volume).collect::<Vec<_>>());
        uses.retain(|volumes| volumes.strong_count() > 0);
        uses.push(Arc::downgrade(&volumes));
        Ok(VolumeUse { _volumes: volumes })
    }

    /// Refused while anything has it mounted: a sandbox, running or paused, a spare, a build or a job.
    pub async fn delete_volume(&self, project: &str, name_or_id: &str) -> Result<()> {
        let (this, project, name) = (self.clone(), project.to_owned(), name_or_id.to_owned());
        self.detach(async move {
            let mut changed = this.inner.pools.changes();
            loop {
                let writing = this.inner.volumes.writing.lock().await;
                let volume = this.volume(&project, &name).ok_or_else(|| no_volume(&name))?;
                if this.withdraw_volume(&volume)? {
                    let erased = this.erase_volume(&volume.id).await;
                    if erased.is_err() {
                        this.inner.volumes.by_id.write().insert(volume.id.to_string(), volume);
                    }
                    return erased;
                }
                drop(writing);
                let _ = this.stopping().run_until_cancelled(changed.changed()).await.ok_or_else(stopping)?;
            }
        })
        .await
    }

    /// Makes sure that nothing has the volume or can still mount it. False while guests that are on their way out have.
    fn withdraw_volume(&self, volume: &Volume) -> Result<bool> {
        let Volume { id, project, name, .. } = volume;
        let in_use = |by: String| Err(Error::conflict(format!("volume {name:?} is mounted in {by}")));
        let slots = self.inner.sandboxes.read();
        let mounts = |sandbox: &Sandbox| {
            let is_mounted = sandbox.profile.mounts.iter().any(|mount| mount.volume == *name);
            is_mounted && sandbox.project == *project && sandbox.state != State::Stopped
        };
        if let Some(user) = slots.values().map(|slot| slot.get()).find(|sandbox| mounts(sandbox)) {
            return in_use(format!("sandbox {}: delete that first", user.id));
        }
        if let Some(user) = self.spares_mounting(project, name) {
            return in_use(format!("the warm sandboxes of {user:?}: remove that name first"));
        }
        let uses = self.inner.volumes.uses.lock();
        let unlisted = self
            .inner
            .unlisted
            .select(|_, guest| (guest.project == *project && guest.volumes.contains(name)).then_some(guest.purpose));
        if unlisted.contains(&Purpose::Work) || uses.iter().filter_map(Weak::upgrade).any(|used| used.contains(id)) {
            return in_use("a job or a build that is running: try again when that has ended".to_owned());
        }
        if unlisted.is_empty() {
            self.inner.volumes.by_id.write().remove(id.as_str());
        }
        Ok(unlisted.is_empty())
    }

    async fn erase_volume(&self, id: &VolumeId) -> Result<()> {
        match self.node().delete_volume(id.clone()).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
            _ => catalog::delete(self.database(), "DELETE FROM volumes WHERE id = $1", id.as_str()).await,
        }
    }

    /// Mounts as the node knows them.
    pub(crate) fn mounts(&self, project: &str, mounts: &[VolumeMount]) -> Result<Vec<Mount>> {
        let resolve = |mount: &VolumeMount| match self.volume(project, &mount.volume) {
            Some(volume) => Ok(Mount { volume: volume.id.clone(), path: mount.path.clone() }),
            None => Err(Error::invalid(no_volume(&mount.volume).message)),
        };
        mounts.iter().map(resolve).collect()
    }

    async fn add_volume(&self, project: String, name: String, file: Option<String>) -> Result<Arc<Volume>> {
        let id = VolumeId::random();
        self.node().create_volume(id.clone()).await?;
        self.save_volume(Volume { id, project, name, file, token: random_hex::<24>() }).await
    }

    async fn save_volume(&self, volume: Volume) -> Result<Arc<Volume>> {
        const SAVE: &str = "INSERT INTO volumes VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = $2";
        catalog::save(self.database(), SAVE, volume.id.as_str(), &volume).await?;
        self.sync_catalog().await?;
        let volume = Arc::new(volume);
        self.inner.volumes.by_id.write().insert(volume.id.to_string(), volume.clone());
        Ok(volume)
    }
}

fn no_volume(name: &str) -> Error {
    Error::not_found(format!("volume {name:?} does not exist"))
}
