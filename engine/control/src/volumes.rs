//! Volumes: their names, owners and tokens. The node keeps their files.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_node_api::{Mount, VolumeId};
use parking_lot::RwLock;
use sqlx::AnyPool;

use crate::names::check_owner;
use crate::projects::check_name;
use crate::{Control, Error, ErrorKind, Result, Volume, VolumeMount, catalog, random_hex, same_secret};

pub(crate) struct Volumes {
    by_id: RwLock<HashMap<String, Arc<Volume>>>,
    writing: tokio::sync::Mutex<()>,
}

impl Volumes {
    pub(crate) async fn load(database: &AnyPool) -> Result<Self> {
        let by_id = catalog::load(database, "SELECT id, record FROM volumes").await?.into_iter().collect();
        Ok(Self { by_id: RwLock::new(by_id), writing: Default::default() })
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

    /// Refused while a sandbox, running or paused, has it mounted.
    pub async fn delete_volume(&self, project: &str, name_or_id: &str) -> Result<()> {
        let (this, project, name) = (self.clone(), project.to_owned(), name_or_id.to_owned());
        self.detach(async move {
            let _writing = this.inner.volumes.writing.lock().await;
            let volume = this.volume(&project, &name).ok_or_else(|| no_volume(&name))?;
            let user = this.find_sandbox(|sandbox| {
                sandbox.project == project && sandbox.profile.mounts.iter().any(|mount| mount.volume == volume.name)
            });
            if let Some(user) = user {
                let (name, user) = (&volume.name, &user.id);
                return Err(Error::conflict(format!(
                    "volume {name:?} is mounted in sandbox {user}: delete that first"
                )));
            }
            match this.node().delete_volume(volume.id.clone()).await {
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
            catalog::delete(this.database(), "DELETE FROM volumes WHERE id = $1", volume.id.as_str()).await?;
            this.inner.volumes.by_id.write().remove(volume.id.as_str());
            Ok(())
        })
        .await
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
