//! Projects: their limits, their grants, their registry logins and their secrets. A project exists by being named.

mod disk;
mod grants;
mod logins;
mod secrets;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_model::{Grants, Project};
use aenv_node_api::Credentials;
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

pub(crate) use self::disk::Excess;
pub use self::disk::Incoming;
pub use self::secrets::SecretUse;
use crate::tasks::Tasks;
use crate::{Catalog, Error, Limits, Result};

type ByProject<T> = RwLock<HashMap<Project, T>>;

pub struct Projects {
    catalog: Catalog,
    tasks: Tasks,
    limits: ByProject<Limits>,
    grants: ByProject<Grants>,
    /// By registry.
    logins: ByProject<BTreeMap<String, Credentials>>,
    secrets: ByProject<Vec<secrets::Secret>>,
    /// What needs no grant on this server.
    common_grants: Grants,
    builds: Mutex<HashMap<Project, u32>>,
    pub(crate) disk: disk::DiskState,
    room_for_builds: Notify,
    writing: tokio::sync::Mutex<()>,
}

/// One of a project's concurrent builds, until dropped.
pub struct BuildPermit {
    projects: Arc<Projects>,
    owner: Project,
}

impl Drop for BuildPermit {
    fn drop(&mut self) {
        self.projects
            .builds
            .lock()
            .entry(self.owner.clone())
            .and_modify(|running| *running -= 1);
        self.projects.room_for_builds.notify_waiters();
    }
}

impl Projects {
    pub(crate) async fn load(
        common_grants: Grants,
        catalog: Catalog,
        tasks: Tasks,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            limits: by_project(&catalog, "SELECT name, record FROM projects").await?,
            grants: by_project(&catalog, "SELECT project, record FROM grants").await?,
            logins: by_project(&catalog, "SELECT project, record FROM registry_logins").await?,
            secrets: by_project(&catalog, "SELECT project, record FROM upstream_secrets").await?,
            common_grants,
            builds: Mutex::default(),
            disk: disk::DiskState::default(),
            room_for_builds: Notify::new(),
            writing: Default::default(),
            catalog,
            tasks,
        }))
    }

    pub fn limits(&self, project: &Project) -> Limits {
        self.limits.read().get(project).copied().unwrap_or_default()
    }

    pub(crate) fn sandbox_limit(&self, owner: &Project) -> Option<usize> {
        self.limits(owner).sandboxes.map(|limit| limit as usize)
    }

    pub async fn set_limits(self: &Arc<Self>, project: &Project, limits: Limits) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO projects VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET record = $2";
        let this = self.clone();
        let project = project.clone();
        let set = async move {
            let _writing = this.writing.lock().await;
            this.catalog.save(SAVE, project.as_str(), &limits).await?;
            this.limits.write().insert(project, limits);
            this.room_for_builds.notify_waiters();
            this.tasks.room_changed();
            Ok(())
        };
        self.tasks.finish(set).await
    }

    /// Waits until the project's limit has room for another build.
    pub async fn build_permit(self: &Arc<Self>, project: &Project) -> BuildPermit {
        let owner = project.owner();
        loop {
            let room = self.room_for_builds.notified();
            {
                let mut builds = self.builds.lock();
                let running = builds.entry(owner.clone()).or_default();
                if self
                    .limits(&owner)
                    .builds
                    .is_none_or(|limit| *running < limit.max(1))
                {
                    *running += 1;
                    return BuildPermit {
                        projects: self.clone(),
                        owner,
                    };
                }
            }
            room.await;
        }
    }
}

async fn by_project<T: DeserializeOwned>(
    catalog: &Catalog,
    query: &'static str,
) -> Result<ByProject<T>> {
    let rows = catalog.load(query).await?.into_iter();
    Ok(RwLock::new(
        rows.map(|(project, record)| (Project::stored(&project), record))
            .collect(),
    ))
}

/// `P.dev` uses what `P` has, and changes none of it.
fn check_is_owner(project: &Project, what: &str) -> Result<()> {
    if project.is_dev() {
        let owner = project.owner();
        return Err(Error::invalid(format!(
            "{project:?} has the {what} of {owner:?}: change them in that project"
        )));
    }
    Ok(())
}
