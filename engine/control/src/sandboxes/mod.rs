//! The sandboxes that have been handed out, and what can be done with them.
//!
//! Only these have a record in the catalog, so a restart of the server removes warm spares and those of builds and jobs.

mod clock;
mod locked;
mod looking;
mod permissions;
mod relocation;
mod restarts;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use aenv_model::Project;
use aenv_node_api::{CaptureKind, Resume, SandboxId, State};
use futures::{StreamExt, stream};

pub(crate) use self::locked::LockedSandbox;
pub use self::looking::Commands;
pub use self::relocation::{Relocated, Relocation};
pub use self::restarts::ShutDown;
use crate::admission::Admission;
use crate::launcher::Launcher;
use crate::sandbox::{Egress, Role, Sandbox};
use crate::table::{PageQuery, Row};
use crate::{Catalog, Entry, Error, ErrorKind, Result, Snapshots, Version, catalog};

/// Killing mostly waits for the kernel, so it overlaps well.
const KILLS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Connect {
    /// Seconds from now. A running sandbox's end only ever moves later.
    pub timeout: Option<u64>,
    /// Start a paused sandbox from its files, dropping its memory.
    pub boot: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
}

/// Traffic to a sandbox. While one exists, the sandbox is not idle.
pub struct Visit(Arc<Row>);

impl Visit {
    pub fn sandbox(&self) -> Arc<Sandbox> {
        self.0.get()
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.touch();
        self.0.visits.fetch_sub(1, Ordering::Release);
    }
}

pub struct Sandboxes {
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) admission: Admission,
    pub(crate) snapshots: Arc<Snapshots>,
    catalog: Catalog,
    outdated: permissions::Outdated,
}

impl Sandboxes {
    /// A project's sandboxes in every state, oldest first.
    pub fn list(&self, project: &Project) -> Vec<Arc<Sandbox>> {
        let rows = self.launcher.table.lock().of_project(project);
        let mut listed: Vec<_> = rows
            .iter()
            .map(|row| row.get())
            .filter(|it| it.role == Role::Listed)
            .collect();
        listed.sort_by(|a, b| (a.created_at, a.index, &a.id).cmp(&(b.created_at, b.index, &b.id)));
        listed
    }

    pub fn page(&self, project: &Project, query: &PageQuery<'_>) -> Vec<Arc<Sandbox>> {
        self.launcher.table.lock().page(project, query)
    }

    /// Every project's, in no order.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        let rows = self.launcher.table.lock().all();
        rows.iter()
            .map(|row| row.get())
            .filter(|sandbox| sandbox.role == Role::Listed)
            .collect()
    }

    /// A project's sandbox, in any state.
    pub fn get(&self, project: &Project, id: &SandboxId) -> Result<Arc<Sandbox>> {
        Ok(self.row_of(project, id)?.get())
    }

    /// For traffic, which names no project.
    pub fn find(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        self.row(id).map(|row| row.get())
    }

    /// Admits traffic, first waking the sandbox if it is paused and traffic may wake it.
    pub async fn visit(self: &Arc<Self>, id: &SandboxId) -> Result<Visit> {
        let row = self.row(id).ok_or_else(|| no_sandbox(id))?;
        row.visits.fetch_add(1, Ordering::AcqRel);
        let visit = Visit(row);
        let sandbox = visit.sandbox();
        match sandbox.state() {
            State::Stopped => return Err(gone(&sandbox)),
            State::Running | State::Snapshotting | State::Forking if !sandbox.holds_traffic => {}
            _ => {
                self.operate(
                    &sandbox.project,
                    id,
                    |locked| async move { locked.wake().await },
                )
                .await?
            }
        }
        Ok(visit)
    }

    /// Resumes the sandbox if it is paused, and says whether it was.
    pub async fn connect(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        options: Connect,
    ) -> Result<(Arc<Sandbox>, bool)> {
        self.operate(project, id, move |locked| async move {
            let sandbox = locked.get();
            let was_paused = sandbox.state() == State::Paused;
            let machine = sandbox
                .profile
                .machine
                .resized(options.cpus, options.memory_mib)?;
            let boot = was_paused && (options.boot || !sandbox.has_memory());
            if machine != sandbox.profile.machine && !boot {
                return Err(Error::invalid(
                    "a sandbox changes size only when it is paused and resumed without memory",
                ));
            }
            if was_paused {
                let machine = Some(machine).filter(|machine| *machine != sandbox.profile.machine);
                locked
                    .resume(
                        Resume {
                            sandbox: sandbox.id.clone(),
                            boot,
                            machine,
                        },
                        options.timeout,
                    )
                    .await?;
            }
            locked.row.touch();
            let sandbox = locked.get();
            if let Some(seconds) = options.timeout
                && sandbox.ends_at.is_some()
                && sandbox.end_after(Some(seconds)) > sandbox.ends_at
            {
                locked.set_timeout(seconds).await?;
            }
            Ok((locked.get(), was_paused))
        })
        .await
    }

    /// Sets the end to this many seconds from now, or to the profile's `max` if that comes first.
    pub async fn set_timeout(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        seconds: u64,
    ) -> Result<()> {
        self.operate(project, id, move |locked| async move {
            if locked.get().is_held_paused() {
                return Err(paused(&locked.get().id));
            }
            locked.set_timeout(seconds).await
        })
        .await
    }

    /// Sets how many seconds the sandbox may stay paused.
    pub async fn set_retention(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        seconds: Option<u64>,
    ) -> Result<()> {
        self.operate(project, id, move |locked| async move {
            locked.update(|sandbox| sandbox.lifecycle.retention = seconds);
            locked.save().await
        })
        .await
    }

    /// Replaces the rules that requests have given.
    pub async fn set_egress(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        egress: Egress,
    ) -> Result<()> {
        self.operate(project, id, move |locked| async move {
            if locked.get().is_held_paused() {
                return Err(paused(&locked.get().id));
            }
            locked.wake().await?;
            let mut network = locked.get().profile.network.clone();
            network.requested = egress.rules();
            locked
                .set_network(network, |sandbox| {
                    sandbox.internet_access = egress.internet_access
                })
                .await
        })
        .await
    }

    pub async fn pause(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        memory: bool,
    ) -> Result<()> {
        self.operate(project, id, move |locked| async move {
            let sandbox = locked.get();
            if sandbox.is_held_paused() {
                return Err(Error::conflict(format!(
                    "sandbox {} is already paused",
                    sandbox.id
                )));
            }
            locked.pause_as_asked(memory).await
        })
        .await
    }

    /// Takes a snapshot under `name` or `name:tag`, or under a new id. The sandbox stays running or paused.
    pub async fn snapshot(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        name: Option<String>,
        memory: bool,
    ) -> Result<(Arc<Entry>, Version)> {
        let names = self.admission.names.clone();
        if let Some(name) = &name {
            names.check_snapshot_name(project, name)?;
        }
        self.operate(project, id, move |locked| async move {
            let sandbox = locked.get();
            let mut held = locked
                .capture(if memory {
                    CaptureKind::Memory
                } else {
                    CaptureKind::Disk
                })
                .await?;
            held.target
                .profile
                .mounts
                .retain(|mount| !sandbox.requested_mounts.contains(&mount.path));
            names
                .add_snapshot(&sandbox.project, name.as_deref(), &sandbox.id, &held)
                .await
        })
        .await
    }

    /// Replaces the sandbox's files and processes with a snapshot's. It keeps its id, tokens, network and volumes.
    pub async fn rollback(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        snapshot: &str,
    ) -> Result<()> {
        self.get(project, id)?;
        let held = self.admission.names.resolve(project, snapshot).await?;
        held.target
            .profile
            .check_isolation(self.launcher.node.info())?;
        self.operate(project, id, move |locked| async move {
            locked.rollback(held).await
        })
        .await
    }

    /// Ends a sandbox in any state. Returns once nothing of it is left.
    pub async fn kill(self: &Arc<Self>, project: &Project, id: &SandboxId) -> Result<()> {
        self.launcher
            .tasks
            .finish(self.clone().kill_row(self.row_of(project, id)?))
            .await
            .map(drop)
    }

    /// Kills every matching sandbox, those still starting included. One failure stops no other.
    pub async fn kill_matching(
        self: &Arc<Self>,
        project: &Project,
        matches: impl Fn(&Sandbox) -> bool,
    ) -> Result<Vec<SandboxId>> {
        let mut rows = self.launcher.table.lock().of_project(project);
        rows.retain(|row| row.get().role == Role::Listed && matches(&row.get()));
        let kills: Vec<_> = rows
            .into_iter()
            .map(|row| self.clone().kill_row(row))
            .collect();
        let kill_all = async move {
            let outcomes: Vec<_> = stream::iter(kills)
                .buffer_unordered(KILLS_AT_ONCE)
                .collect()
                .await;
            let is_gone = |outcome: &Result<_>| matches!(outcome, Err(error) if error.kind == ErrorKind::NotFound);
            outcomes
                .into_iter()
                .filter(|outcome| !is_gone(outcome))
                .collect()
        };
        self.launcher.tasks.finish(kill_all).await
    }

    /// Runs an operation to its end, once those before it have ended and if the sandbox is then running or paused.
    pub(crate) async fn operate<T, F>(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        operation: impl FnOnce(LockedSandbox) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let locked = LockedSandbox::wait_for(self.clone(), self.row_of(project, id)?);
        let operate = async move {
            let locked = locked.await;
            if locked.get().state() == State::Stopped {
                Err(gone(&locked.get()))
            } else {
                operation(locked).await
            }
        };
        self.launcher.tasks.finish(operate).await
    }

    pub(crate) async fn save_all(&self, sandboxes: &[Arc<Sandbox>]) -> Result<()> {
        const SAVE: &str = "INSERT INTO sandboxes VALUES {} ON CONFLICT (id) DO UPDATE SET record = excluded.record";
        for batch in sandboxes.chunks(catalog::BATCH) {
            let rows = batch
                .iter()
                .map(|sandbox| Ok([sandbox.id.to_string(), serde_json::to_string(sandbox)?]));
            let rows: Vec<_> = rows.collect::<Result<_>>()?;
            catalog::with_rows(SAVE, rows)
                .execute(self.catalog.pool())
                .await?;
        }
        Ok(())
    }

    async fn erase(&self, id: &SandboxId) -> Result<()> {
        self.catalog
            .delete("DELETE FROM sandboxes WHERE id = $1", id.as_str())
            .await
    }

    async fn kill_row(self: Arc<Self>, row: Arc<Row>) -> Result<SandboxId> {
        let id = row.get().id.clone();
        let locked = LockedSandbox::wait_for(self, row).await;
        if locked.is_listed() {
            locked.destroy(None).await.map(|()| id)
        } else {
            Err(no_sandbox(&id))
        }
    }

    fn row(&self, id: &SandboxId) -> Option<Arc<Row>> {
        self.launcher
            .table
            .row(id)
            .filter(|row| row.get().role == Role::Listed)
    }

    fn row_of(&self, project: &Project, id: &SandboxId) -> Result<Arc<Row>> {
        self.row(id)
            .filter(|row| row.get().project == *project)
            .ok_or_else(|| no_sandbox(id))
    }
}

fn no_sandbox(id: &SandboxId) -> Error {
    Error::not_found(format!("sandbox {id} was not found"))
}

fn gone(sandbox: &Sandbox) -> Error {
    match sandbox.cause() {
        Some(cause) => Error::not_found(format!(
            "sandbox {} was not found: it stopped ({cause})",
            sandbox.id
        )),
        None => no_sandbox(&sandbox.id),
    }
}

fn paused(id: &SandboxId) -> Error {
    Error::new(
        ErrorKind::NotRunning,
        format!("sandbox {id} is paused: resume it first"),
    )
}
