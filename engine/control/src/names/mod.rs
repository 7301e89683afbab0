//! The names of each project. Writers take turns; readers see a batch whole or not at all.

mod builds;
mod published;
mod resolve;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_node_api::SnapshotId;
use chrono::Utc;
use parking_lot::{Mutex, RwLock};

pub(crate) use self::resolve::Resolved;
pub use self::resolve::{Builder, split_reference};
use crate::{
    BuildStatus, Control, DEFAULT_TAG, Definition, Entry, Error, Held, Kind, Lease, PoolSpec, Project, Result, catalog,
};

#[derive(Default)]
pub(crate) struct Names {
    projects: RwLock<HashMap<String, Namespace>>,
    builtins: Mutex<HashMap<String, Held>>,
    first_uses: Mutex<resolve::FirstUses>,
    fetches: published::Fetches,
    writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Namespace {
    by_name: BTreeMap<String, Named>,
    name_of_id: HashMap<String, String>,
    pools: BTreeMap<String, PoolSpec>,
}

struct Named {
    entry: Arc<Entry>,
    leases: Vec<Lease>,
}

impl Namespace {
    fn get(&self, name_or_id: &str) -> Option<&Named> {
        self.by_name.get(name_or_id).or_else(|| self.by_name.get(self.name_of_id.get(name_or_id)?))
    }

    fn insert(&mut self, named: Named) {
        let name = named.entry.name().to_owned();
        match &named.entry.definition.pool {
            Some(pool) => self.pools.insert(name.clone(), pool.clone()),
            None => self.pools.remove(&name),
        };
        self.name_of_id.insert(named.entry.id.clone(), name.clone());
        self.by_name.insert(name, named);
    }

    fn remove(&mut self, name: &str) {
        if let Some(named) = self.by_name.remove(name) {
            self.name_of_id.remove(&named.entry.id);
            self.pools.remove(name);
        }
    }
}

impl Control {
    /// The projects that have names.
    pub fn projects(&self) -> Vec<String> {
        self.inner.names.projects.read().keys().cloned().collect()
    }

    pub fn entry(&self, project: &str, name_or_id: &str) -> Option<Arc<Entry>> {
        Some(self.inner.names.projects.read().get(project)?.get(name_or_id)?.entry.clone())
    }

    /// Sorted by name.
    pub fn entries(&self, project: &str) -> Vec<Arc<Entry>> {
        let projects = self.inner.names.projects.read();
        let named = projects.get(project).into_iter().flat_map(|names| names.by_name.values());
        named.map(|named| named.entry.clone()).collect()
    }

    /// Adds or replaces names in one transaction. Their snapshots must be leased.
    ///
    /// A pool whose target changes first gets warm sandboxes of the new one, so that it is never empty. Once this
    /// returns, no claim gets the old one.
    pub async fn define(&self, project: &str, definitions: Vec<Definition>, adopt: bool) -> Result<()> {
        Project::parse(project)?;
        let targets = definitions.iter().filter_map(|definition| definition.target.as_ref());
        let leases: Vec<_> = targets.filter_map(|target| self.lease(&target.snapshot)).collect();
        let (this, project) = (self.clone(), project.to_owned());
        self.detach(async move {
            let _leases = leases;
            this.check_definitions(&project, &definitions, adopt)?;
            let _staged = this.stage_pools(&project, &definitions).await;
            let _writing = this.inner.names.writing.lock().await;
            this.check_definitions(&project, &definitions, adopt)?;
            let entries = definitions.into_iter().map(|definition| this.redefined(&project, definition)).collect();
            this.commit(&project, entries, Vec::new()).await
        })
        .await
    }

    /// Removes names in one transaction, and says how many existed. Their sandboxes and descendants are untouched.
    pub async fn remove(&self, project: &str, mut names: Vec<String>) -> Result<usize> {
        let (this, project) = (self.clone(), project.to_owned());
        self.detach(async move {
            let _writing = this.inner.names.writing.lock().await;
            names.retain(|name| this.named(&project, name).is_some());
            let count = names.len();
            this.commit(&project, Vec::new(), names).await?;
            Ok(count)
        })
        .await
    }

    pub(crate) fn pool_specs(
        &self,
        project: &str,
        wanted: impl Fn(&str, &PoolSpec) -> bool,
    ) -> BTreeMap<String, PoolSpec> {
        let projects = self.inner.names.projects.read();
        let pools = projects.get(project).into_iter().flat_map(|names| &names.pools);
        pools.filter(|(name, spec)| wanted(name, spec)).map(|(name, spec)| (name.clone(), spec.clone())).collect()
    }

    /// The entry with exactly this name, never an id.
    pub(crate) fn named(&self, project: &str, name: &str) -> Option<Arc<Entry>> {
        self.entry(project, name).filter(|entry| entry.name() == name)
    }

    fn check_definitions(&self, project: &str, definitions: &[Definition], adopt: bool) -> Result<()> {
        for Definition { name, kind, file, pool, .. } in definitions {
            if (*kind == Kind::Pool) != pool.is_some() {
                return Err(Error::invalid(format!("{kind} {name:?}: only a pool, and every pool, has a warm count")));
            }
            if let Some(entry) = self.named(project, name) {
                check_owner(name, entry.definition.file.as_deref(), file.as_deref(), adopt)?;
            }
        }
        Ok(())
    }

    fn redefined(&self, project: &str, definition: Definition) -> Entry {
        let Some(old) = self.named(project, &definition.name) else { return new_entry(definition) };
        let mut builds = old.builds.clone();
        for build in &mut builds {
            build.tags.remove(DEFAULT_TAG);
        }
        Entry { id: old.id.clone(), definition, builds, created_at: old.created_at, updated_at: Utc::now() }
    }

    /// Writes to the catalog, then to memory. The caller holds `writing`.
    async fn commit(&self, project: &str, entries: Vec<Entry>, removed: Vec<String>) -> Result<()> {
        let mut added = BTreeMap::new();
        for entry in entries {
            let leases = entry.snapshots().map(|snapshot| self.lease(snapshot)).collect::<Option<_>>();
            let leases =
                leases.ok_or_else(|| Error::conflict(format!("the snapshot of {:?} is gone", entry.name())))?;
            added.insert(entry.name().to_owned(), Named { entry: Arc::new(entry), leases });
        }
        let added: Vec<_> = added.into_values().collect();

        let mut transaction = self.database().begin().await?;
        for batch in added.chunks(catalog::BATCH) {
            let records = batch.iter().map(|named| serde_json::to_string(&named.entry));
            let records = records.collect::<Result<Vec<_>, _>>()?;
            const SAVE: &str =
                "INSERT INTO names VALUES {} ON CONFLICT (project, name) DO UPDATE SET record = excluded.record";
            let rows = batch.iter().zip(records).map(|(named, it)| [project.into(), named.entry.name().into(), it]);
            catalog::with_rows(SAVE, rows).execute(&mut *transaction).await?;
        }
        for batch in removed.chunks(catalog::BATCH) {
            const DELETE: &str = "DELETE FROM names WHERE (project, name) IN (VALUES {})";
            let rows = batch.iter().map(|name| [project.into(), name.clone()]);
            catalog::with_rows(DELETE, rows).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        let synced = self.sync_catalog().await;

        {
            let mut projects = self.inner.names.projects.write();
            let names = projects.entry(project.to_owned()).or_default();
            removed.iter().for_each(|name| names.remove(name));
            added.into_iter().for_each(|named| names.insert(named));
        }
        self.sync_pools(project).await;
        synced
    }

    pub(crate) async fn load_names(&self) -> Result<()> {
        for (project, mut entry) in catalog::load::<Entry>(self.database(), "SELECT project, record FROM names").await?
        {
            // A power cut can leave a name whose snapshot is gone. A declared one is then built again on first use.
            entry.definition.target.take_if(|target| self.lease(&target.snapshot).is_none());
            for build in &mut entry.builds {
                if build.target.take_if(|target| self.lease(&target.snapshot).is_none()).is_some() {
                    build.fail("its snapshot was lost".into());
                } else if matches!(build.status, BuildStatus::Waiting | BuildStatus::Building) {
                    build.fail("the server stopped during the build".into());
                }
            }
            let leases = entry.snapshots().filter_map(|snapshot| self.lease(snapshot)).collect();
            let named = Named { entry: Arc::new(entry), leases };
            self.inner.names.projects.write().entry(project).or_default().insert(named);
        }
        for project in self.projects() {
            self.sync_pools(&project).await;
        }
        Ok(())
    }
}

fn new_entry(definition: Definition) -> Entry {
    let now = Utc::now();
    Entry { id: new_template_id(), definition, builds: Vec::new(), created_at: now, updated_at: now }
}

/// E2B's template ids have the same shape as ours for snapshots.
fn new_template_id() -> String {
    SnapshotId::random().into()
}

/// A name belongs to the file that declared it, or to the API if none did.
pub(crate) fn check_owner(name: &str, owner: Option<&str>, writer: Option<&str>, adopt: bool) -> Result<()> {
    if adopt || owner == writer {
        return Ok(());
    }
    Err(Error::conflict(match (owner, writer) {
        (Some(owner), None) => format!("{name:?} is declared by {owner}: change that file, or use another name"),
        (Some(owner), Some(_)) => format!("{name:?} is declared by {owner}: pass --adopt to take it over"),
        (None, _) => format!("{name:?} was made through the API: pass --adopt to take it over"),
    }))
}
