//! The names of each project. One writes at a time; readers see a batch whole or not at all.

mod published;
mod resolve;
mod stored;
mod versions;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::{Locks, Node, Publication, SnapshotId};
use chrono::Utc;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::resolve::Resolved;
pub use self::resolve::{BuildRequest, BuildRequests, split_reference};
use crate::tasks::Tasks;
use crate::{
    Catalog, Definition, Entry, Error, Held, Kind, PoolSpec, Result, SnapshotRef, Snapshots,
    Target, Topic, catalog,
};

pub struct Names {
    node: Arc<dyn Node>,
    snapshots: Arc<Snapshots>,
    catalog: Catalog,
    tasks: Tasks,
    projects: RwLock<HashMap<Project, Namespace>>,
    /// Each with what it has been built as, for all projects and until the server stops.
    built_in: Mutex<HashMap<String, Option<Held>>>,
    first_uses: Mutex<resolve::FirstUses>,
    /// So that many first uses of a published name share one download.
    fetches: Locks<Publication>,
    builds: mpsc::UnboundedSender<BuildRequest>,
    changes: mpsc::UnboundedSender<NamesChanged>,
    writing: tokio::sync::Mutex<()>,
}

/// What names ask of the parts above them.
pub(crate) struct Listeners {
    pub builds: BuildRequests,
    pub changes: mpsc::UnboundedReceiver<NamesChanged>,
}

pub(crate) struct NamesChanged {
    pub project: Project,
    pub names: Vec<String>,
    /// The change is acknowledged once this is dropped.
    pub followed: oneshot::Sender<()>,
}

#[derive(Default)]
struct Namespace {
    by_name: BTreeMap<String, Named>,
    name_of_id: HashMap<String, String>,
    /// Each pool after the name that it is of.
    pools: BTreeSet<(String, String)>,
}

struct Named {
    entry: Arc<Entry>,
    references: Vec<SnapshotRef>,
}

impl Namespace {
    fn get(&self, name_or_id: &str) -> Option<&Named> {
        self.by_name
            .get(name_or_id)
            .or_else(|| self.by_name.get(self.name_of_id.get(name_or_id)?))
    }

    fn pool(&self, name: &str) -> Option<&PoolSpec> {
        self.by_name.get(name)?.entry.definition.pool.as_ref()
    }

    fn insert(&mut self, named: Named) {
        let name = named.entry.name().to_owned();
        self.remove(&name);
        self.pools.extend(
            named
                .entry
                .definition
                .pool
                .as_ref()
                .map(|pool| (pool.from.clone(), name.clone())),
        );
        self.name_of_id.insert(named.entry.id.clone(), name.clone());
        self.by_name.insert(name, named);
    }

    fn remove(&mut self, name: &str) {
        let Some(named) = self.by_name.remove(name) else {
            return;
        };
        self.name_of_id.remove(&named.entry.id);
        if let Some(pool) = &named.entry.definition.pool {
            self.pools.remove(&(pool.from.clone(), name.to_owned()));
        }
    }
}

impl Names {
    pub(crate) async fn load(
        built_in: Vec<String>,
        node: Arc<dyn Node>,
        snapshots: Arc<Snapshots>,
        catalog: Catalog,
        tasks: Tasks,
    ) -> Result<(Arc<Self>, Listeners)> {
        let mut projects = HashMap::<Project, Namespace>::new();
        for (project, record) in catalog.rows("SELECT project, record FROM names").await? {
            let mut entry = stored::read(&record)?;
            entry.recover(|snapshot| snapshots.reference(snapshot).is_some());
            let references = entry
                .snapshots()
                .filter_map(|snapshot| snapshots.reference(snapshot))
                .collect();
            projects
                .entry(Project::stored(&project))
                .or_default()
                .insert(Named {
                    entry: Arc::new(entry),
                    references,
                });
        }
        let (builds, build_requests) = mpsc::unbounded_channel();
        let (changes, heard_changes) = mpsc::unbounded_channel();
        let names = Self {
            node,
            snapshots,
            catalog,
            tasks,
            projects: RwLock::new(projects),
            built_in: Mutex::new(built_in.into_iter().map(|name| (name, None)).collect()),
            first_uses: Mutex::default(),
            fetches: Locks::default(),
            builds,
            changes,
            writing: Default::default(),
        };
        Ok((
            Arc::new(names),
            Listeners {
                builds: build_requests,
                changes: heard_changes,
            },
        ))
    }

    /// The projects that have names.
    pub fn projects(&self) -> Vec<Project> {
        self.projects.read().keys().cloned().collect()
    }

    pub fn get(&self, project: &Project, name_or_id: &str) -> Option<Arc<Entry>> {
        Some(
            self.projects
                .read()
                .get(project)?
                .get(name_or_id)?
                .entry
                .clone(),
        )
    }

    /// The entry with exactly this name, never an id.
    pub fn named(&self, project: &Project, name: &str) -> Option<Arc<Entry>> {
        self.get(project, name).filter(|entry| entry.name() == name)
    }

    /// Sorted by name.
    pub fn list(&self, project: &Project) -> Vec<Arc<Entry>> {
        let projects = self.projects.read();
        let named = projects
            .get(project)
            .into_iter()
            .flat_map(|names| names.by_name.values());
        named.map(|named| named.entry.clone()).collect()
    }

    /// Removes names in one transaction, and says how many existed. Their sandboxes and descendants are untouched.
    pub async fn remove(
        self: &Arc<Self>,
        project: &Project,
        mut names: Vec<String>,
    ) -> Result<usize> {
        let this = self.clone();
        let project = project.clone();
        let remove = async move {
            let _writing = this.writing.lock().await;
            names.retain(|name| this.named(&project, name).is_some());
            let count = names.len();
            this.commit(&project, Vec::new(), names)
                .await
                .map(|()| count)
        };
        self.tasks.finish(remove).await
    }

    /// The project's names that stand for a snapshot.
    pub fn of_snapshot(&self, project: &Project, snapshot: &SnapshotId) -> Vec<Arc<Entry>> {
        let mut entries = self.list(project);
        entries.retain(|entry| entry.snapshots().any(|own| own == snapshot));
        entries
    }

    /// The node knows a snapshot only by its id. If that is damaged, this adds its names, and what mends it.
    pub(crate) fn explain_damage(
        &self,
        project: &Project,
        snapshot: &SnapshotId,
        mut error: Error,
    ) -> Error {
        let entries = if self.snapshots.is_damaged(snapshot) {
            self.of_snapshot(project, snapshot)
        } else {
            Vec::new()
        };
        if !entries.is_empty() {
            let advice = match entries.iter().any(|entry| entry.definition.file.is_some()) {
                true => "`aenv apply` builds it again",
                false => "Make it again, or put that back from a backup",
            };
            let quoted: Vec<_> = entries
                .iter()
                .map(|entry| format!("{:?}", entry.name()))
                .collect();
            error.message = format!("{}: {}. {advice}", quoted.join(", "), error.message);
        }
        error
    }

    pub(crate) fn pools(&self, project: &Project) -> BTreeMap<String, PoolSpec> {
        let projects = self.projects.read();
        let Some(names) = projects.get(project) else {
            return BTreeMap::new();
        };
        names
            .pools
            .iter()
            .filter_map(|(_, name)| Some((name.clone(), names.pool(name)?.clone())))
            .collect()
    }

    /// The pool of that name, or else the first pool of that name that `check` passes. With only failures, gives the last.
    pub(crate) fn first_pool(
        &self,
        project: &Project,
        name: &str,
        check: impl Fn(&str, &PoolSpec) -> Result<()>,
    ) -> Result<Option<String>> {
        let projects = self.projects.read();
        let Some(names) = projects.get(project) else {
            return Ok(None);
        };
        if let Some(spec) = names.pool(name) {
            return check(name, spec).map(|()| Some(name.to_owned()));
        }
        let mut outcome = Ok(None);
        for (_, pool) in names
            .pools
            .range((name.to_owned(), String::new())..)
            .take_while(|(from, _)| from == name)
        {
            outcome = names
                .pool(pool)
                .map(|spec| check(pool, spec).map(|()| pool.clone()))
                .transpose();
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub(crate) fn check_definitions(
        &self,
        project: &Project,
        definitions: &[(Definition, Option<Target>)],
        adopt: bool,
    ) -> Result<()> {
        for (
            Definition {
                name,
                kind,
                file,
                pool,
                ..
            },
            _,
        ) in definitions
        {
            if (*kind == Kind::Pool) != pool.is_some() {
                return Err(Error::invalid(format!(
                    "{kind} {name:?}: only a pool, and every pool, has a warm count"
                )));
            }
            if let Some(entry) = self.named(project, name) {
                check_owner(
                    name,
                    entry.definition.file.as_deref(),
                    file.as_deref(),
                    adopt,
                )?;
            }
        }
        Ok(())
    }

    /// Callers go through [`Pools::define`](crate::Pools::define), which keeps pools full across the change.
    pub(crate) async fn define(
        &self,
        project: &Project,
        definitions: Vec<(Definition, Option<Target>)>,
        adopt: bool,
    ) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.check_definitions(project, &definitions, adopt)?;
        let redefine = |(definition, target): (Definition, Option<Target>)| {
            let mut entry = match self.named(project, &definition.name) {
                Some(old) => Entry {
                    definition,
                    updated_at: Utc::now(),
                    ..Entry::clone(&old)
                },
                None => new_entry(definition),
            };
            entry.declare(target);
            entry
        };
        self.commit(
            project,
            definitions.into_iter().map(redefine).collect(),
            Vec::new(),
        )
        .await
    }

    /// Writes to the catalog, then to memory. The caller holds `writing`.
    async fn commit(
        &self,
        project: &Project,
        entries: Vec<Entry>,
        removed: Vec<String>,
    ) -> Result<()> {
        const SAVE: &str = "INSERT INTO names VALUES {} ON CONFLICT (project, name) DO UPDATE SET record = excluded.record";
        const DELETE: &str = "DELETE FROM names WHERE (project, name) IN (VALUES {})";
        let mut added = BTreeMap::new();
        for entry in entries {
            let references = entry
                .snapshots()
                .map(|snapshot| self.snapshots.reference(snapshot))
                .collect::<Option<_>>();
            let gone = || Error::conflict(format!("the snapshot of {:?} is gone", entry.name()));
            added.insert(
                entry.name().to_owned(),
                Named {
                    references: references.ok_or_else(gone)?,
                    entry: Arc::new(entry),
                },
            );
        }
        let changed = added.keys().chain(&removed).cloned().collect();
        let added: Vec<_> = added.into_values().collect();

        let mut transaction = self.catalog.pool().begin().await?;
        for batch in added.chunks(catalog::BATCH) {
            let row = |named: &Named| {
                Ok([
                    project.to_string(),
                    named.entry.name().into(),
                    serde_json::to_string(&named.entry)?,
                ])
            };
            let rows: Vec<_> = batch.iter().map(row).collect::<Result<_>>()?;
            catalog::with_rows(SAVE, rows)
                .execute(&mut *transaction)
                .await?;
        }
        for batch in removed.chunks(catalog::BATCH) {
            let rows = batch.iter().map(|name| [project.to_string(), name.clone()]);
            catalog::with_rows(DELETE, rows)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        let synced = self.catalog.sync().await;

        {
            let mut projects = self.projects.write();
            let names = projects.entry(project.clone()).or_default();
            removed.iter().for_each(|name| names.remove(name));
            added.into_iter().for_each(|named| names.insert(named));
        }
        self.tasks.changes.announce(project, Topic::Names);
        let (followed, until_followed) = oneshot::channel();
        let _ = self.changes.send(NamesChanged {
            project: project.clone(),
            names: changed,
            followed,
        });
        let _ = until_followed.await;
        synced
    }
}

fn new_entry(definition: Definition) -> Entry {
    let now = Utc::now();
    Entry {
        id: new_template_id(),
        definition,
        versions: Vec::new(),
        created_at: now,
        updated_at: now,
    }
}

/// E2B's template ids have the same shape as ours for snapshots.
fn new_template_id() -> String {
    SnapshotId::random().into()
}

/// A name belongs to the file that declared it, or to the API if none did.
pub(crate) fn check_owner(
    name: &str,
    owner: Option<&str>,
    writer: Option<&str>,
    adopt: bool,
) -> Result<()> {
    if adopt || owner == writer {
        return Ok(());
    }
    Err(Error::conflict(match (owner, writer) {
        (Some(owner), None) => {
            format!("{name:?} is declared by {owner}: change that file, or use another name")
        }
        (Some(owner), Some(_)) => {
            format!("{name:?} is declared by {owner}: pass --adopt to take it over")
        }
        (None, _) => format!("{name:?} was made through the API: pass --adopt to take it over"),
    }))
}
