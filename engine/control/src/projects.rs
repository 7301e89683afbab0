//! Projects and their limits. A project exists by being named.

use std::collections::HashMap;

use parking_lot::{Mutex, RwLock};
use sqlx::AnyPool;
use tokio::sync::Notify;

use crate::{Control, Error, Limits, Project, Result, catalog};

pub(crate) struct Projects {
    limits: RwLock<HashMap<String, Limits>>,
    builds: Mutex<HashMap<String, u32>>,
    room_for_builds: Notify,
    writing: tokio::sync::Mutex<()>,
}

impl Projects {
    pub(crate) async fn load(database: &AnyPool) -> Result<Self> {
        let limits = catalog::load(database, "SELECT name, record FROM projects").await?.into_iter().collect();
        Ok(Self {
            limits: RwLock::new(limits),
            builds: Mutex::default(),
            room_for_builds: Notify::new(),
            writing: Default::default(),
        })
    }
}

/// One of a project's concurrent builds, until dropped.
pub struct BuildSlot {
    control: Control,
    project: String,
}

impl Drop for BuildSlot {
    fn drop(&mut self) {
        let projects = &self.control.inner.projects;
        projects.builds.lock().entry(std::mem::take(&mut self.project)).and_modify(|running| *running -= 1);
        projects.room_for_builds.notify_waiters();
    }
}

impl Control {
    pub fn limits(&self, project: &str) -> Limits {
        self.inner.projects.limits.read().get(project).copied().unwrap_or_default()
    }

    pub async fn set_limits(&self, project: &str, limits: Limits) -> Result<()> {
        const SAVE: &str = "INSERT INTO projects VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET record = $2";
        Project::parse(project)?;
        let (this, project) = (self.clone(), project.to_owned());
        self.detach(async move {
            let projects = &this.inner.projects;
            let _writing = projects.writing.lock().await;
            catalog::save(this.database(), SAVE, &project, &limits).await?;
            projects.limits.write().insert(project, limits);
            projects.room_for_builds.notify_waiters();
            this.inner.pools.notify();
            Ok(())
        })
        .await
    }

    /// Waits until the project's limit has room for another build.
    pub async fn build_slot(&self, project: &str) -> BuildSlot {
        let (projects, project) = (&self.inner.projects, Project::of(project).owner());
        loop {
            let room = projects.room_for_builds.notified();
            {
                let mut builds = projects.builds.lock();
                let running = builds.entry(project.to_owned()).or_default();
                if self.limits(project).builds.is_none_or(|limit| *running < limit.max(1)) {
                    *running += 1;
                    return BuildSlot { control: self.clone(), project: project.to_owned() };
                }
            }
            room.await;
        }
    }
}

/// Names end up in paths of URLs and in `project/name:tag`.
pub(crate) fn check_name(noun: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=128).contains(&name.len()) && name.bytes().all(allowed) && !name.starts_with('.') {
        return Ok(());
    }
    let shown: String = name.chars().take(140).collect();
    Err(Error::invalid(format!(
        "{shown:?} cannot name a {noun}: use 1 to 128 letters, digits, '.', '_' and '-', and no leading '.'"
    )))
}
