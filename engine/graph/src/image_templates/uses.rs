//! When each image's template was last used, and the removal of those that were not used lately.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aenv_control::{DEFAULT_TAG, Entry};
use aenv_model::Project;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::{ImageTemplates, is_of_image};
use crate::Result;
use crate::declaration::parent_of;
use crate::records::Space;

type Key = (Project, String);

/// The uses that the catalog has not been told of. A start does not wait for a write.
#[derive(Default)]
pub(crate) struct Uses {
    /// Each name's number of calls in flight.
    recent: Arc<Mutex<HashMap<Key, usize>>>,
    /// Held for writing while names are removed, so that no use begins between the check and the removal.
    removing: tokio::sync::RwLock<()>,
}

pub(super) struct Using {
    recent: Arc<Mutex<HashMap<Key, usize>>>,
    key: Key,
}

impl Uses {
    pub(super) async fn begin(&self, project: &Project, name: &str) -> Using {
        let _removing = self.removing.read().await;
        let key = (project.clone(), name.to_owned());
        *self.recent.lock().entry(key.clone()).or_default() += 1;
        Using {
            recent: self.recent.clone(),
            key,
        }
    }

    /// The names that were used since this was last called, or still are.
    fn take(&self) -> HashSet<Key> {
        let mut recent = self.recent.lock();
        let used = recent.keys().cloned().collect();
        recent.retain(|_, calls| *calls > 0);
        used
    }
}

impl Drop for Using {
    fn drop(&mut self) {
        if let Some(calls) = self.recent.lock().get_mut(&self.key) {
            *calls -= 1;
        }
    }
}

impl ImageTemplates {
    /// Removes those that nothing has used for `retention`. Gives the projects that lost any.
    pub(crate) async fn remove_unused(&self, retention: Duration) -> Result<Vec<Project>> {
        let _lock = self.0.0.locks.lock("unused image templates").await;
        let asked_for = self.state().uses.take();
        let mut changed = Vec::new();
        for project in self.0.control().names.projects() {
            let expired = self.expired(&project, &asked_for, retention).await?;
            let removed = self.remove(&project, expired).await?;
            if removed > 0 {
                changed.push(project);
            }
        }
        Ok(changed)
    }

    /// Records the use of those that are in use now, and gives those that have gone without for too long.
    async fn expired(
        &self,
        project: &Project,
        asked_for: &HashSet<Key>,
        retention: Duration,
    ) -> Result<Vec<String>> {
        let control = self.0.control();
        let entries = control.names.list(project);
        let records = self.0.records(project, Space::ImageUse);
        let mut last_uses: HashMap<String, DateTime<Utc>> =
            records.list("").await?.into_iter().collect();
        let mut templates = entries.clone();
        templates.retain(|entry| is_of_image(entry.name()));
        let running = if templates.is_empty() {
            HashSet::new()
        } else {
            self.with_sandboxes(project)
        };

        let now = Utc::now();
        // Reading every declaration is slow, so it is left until it decides something.
        let parents = LazyLock::new(|| parents_of(&entries));
        let mut expired = Vec::new();
        for entry in templates {
            let name = entry.name();
            let recorded = last_uses.remove(name);
            let last_use = recorded.unwrap_or_default().max(entry.updated_at);
            let is_old = (now - last_use).to_std().is_ok_and(|age| age > retention);
            let is_used = running.contains(name)
                || asked_for.contains(&(project.clone(), name.to_owned()))
                || (is_old && (has_own_tags(&entry) || parents.contains(name)));
            if is_used {
                records.put(name, &now).await?;
            } else if is_old {
                expired.push(name.to_owned());
            }
        }
        // The rest were removed by hand.
        let gone: Vec<_> = last_uses.into_keys().collect();
        records.delete(&gone).await?;
        Ok(expired)
    }

    /// The names that have sandboxes, in any state, or spares.
    fn with_sandboxes(&self, project: &Project) -> HashSet<String> {
        let control = self.0.control();
        let sandboxes = control.sandboxes.list(project).into_iter();
        let spares = control.pools.spares(project).into_iter();
        sandboxes
            .map(|sandbox| sandbox.template.clone())
            .chain(spares.map(|spares| spares.name))
            .collect()
    }

    /// Leaves out those that have been asked for meanwhile. Says how many it removed.
    async fn remove(&self, project: &Project, mut names: Vec<String>) -> Result<usize> {
        if names.is_empty() {
            return Ok(0);
        }
        let Uses { recent, removing } = &self.state().uses;
        let _removing = removing.write().await;
        names.retain(|name| !recent.lock().contains_key(&(project.clone(), name.clone())));
        let control = self.0.control();
        let removed = control.names.remove(project, names.clone()).await?;
        for name in &names {
            self.forget_pin(project, name).await?;
        }
        let records = self.0.records(project, Space::ImageUse);
        records.delete(&names).await?;
        Ok(removed)
    }
}

/// Whether someone has tagged it, or has stored a build or a snapshot under its id.
fn has_own_tags(entry: &Entry) -> bool {
    entry
        .tags()
        .into_iter()
        .any(|(tag, version)| tag != DEFAULT_TAG || !version.is_declared)
}

fn parents_of(entries: &[Arc<Entry>]) -> HashSet<String> {
    entries
        .iter()
        .filter_map(|entry| parent_of(entry))
        .collect()
}
