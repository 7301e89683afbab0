//! Keeps one project from filling a disk that others need.
//!
//! A project may hold [`TIMES_FREE`] times what is still free. So nothing is refused while a tenth of the disk is free,
//! whoever holds the most is refused first, and each project that comes to its limit leaves room for those that hold less.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::{
    DiskSpace, DiskUse, GetDiskSpace, Holdings, MeasureDisk, SandboxId, StopImports,
};
use parking_lot::Mutex;

use crate::projects::Excess;
use crate::sandbox::{Role, Stage};
use crate::sandboxes::LockedSandbox;
use crate::{Error, ErrorKind, Holder, Keys, Result, Sandboxes};

const TIMES_FREE: u64 = 9;
/// Past this, its sandboxes have gone on to write half of what it had to leave.
const SEVERE_TIMES_FREE: u64 = 2 * TIMES_FREE;
/// A project that holds less than one part in this many has not filled the disk, and its sandboxes are left alone.
const BLAMELESS_PARTS: u64 = 20;
/// What a sandbox that only logs, or deletes files, may still write.
const SLACK: u64 = 4 << 20;

pub struct DiskShares {
    keys: Arc<Keys>,
    sandboxes: Arc<Sandboxes>,
    /// Of the sandboxes that may no longer write: the least that each had, or nothing while it is being paused.
    watched: Mutex<HashMap<SandboxId, Option<u64>>>,
}

impl DiskShares {
    pub(crate) fn new(keys: Arc<Keys>, sandboxes: Arc<Sandboxes>) -> Arc<Self> {
        Arc::new(Self {
            keys,
            sandboxes,
            watched: Mutex::default(),
        })
    }

    /// The projects that have a share: those with a key of their own, unless there is nobody else.
    pub fn tenants(&self) -> BTreeSet<Project> {
        let keys = self.keys.list().into_iter();
        let tenants: BTreeSet<_> = keys.filter_map(|key| Some(key.project?.owner())).collect();
        let Sandboxes {
            launcher,
            admission,
            ..
        } = &*self.sandboxes;
        let has_others = || {
            let mut projects = admission.names.projects();
            projects.extend(launcher.table.lock().projects());
            projects.extend(launcher.volumes.owners().into_iter().map(|it| it.0));
            projects.retain(|project| *project != Project::built_in());
            projects.iter().any(|it| !tenants.contains(&it.owner()))
        };
        if tenants.len() == 1 && !has_others() {
            return BTreeSet::new();
        }
        tenants
    }

    /// Of the nodes' disks.
    pub async fn spaces(&self) -> Result<Vec<DiskSpace>> {
        self.sandboxes.launcher.node.ask(GetDiskSpace()).await
    }

    /// Whether anybody could be past their share of this disk.
    pub fn is_short(space: DiskSpace) -> bool {
        space.has_at_most_one_part_free(TIMES_FREE + 1)
    }

    /// For when no disk is short.
    pub fn refuse_nobody(&self) {
        self.sandboxes
            .launcher
            .projects
            .disk
            .excesses
            .write()
            .clear();
        self.watched.lock().clear();
    }

    /// Measures the disks, and acts on that. `files` are the bytes of each tenant's uploads and results, and `own` is
    /// the disk that has them.
    pub async fn review(
        self: &Arc<Self>,
        files: BTreeMap<Project, u64>,
        own: DiskSpace,
    ) -> Result<()> {
        let launcher = &self.sandboxes.launcher;
        let mut disks = launcher.node.ask(self.ownership()).await?;
        disks.push(DiskUse {
            space: own,
            ..DiskUse::default()
        });
        let incoming = launcher.projects.disk.incoming.lock().clone();
        let nothing = Holdings::default();
        let mut excesses = HashMap::<Project, Excess>::new();
        let mut writers = Vec::new();
        for (owner, files) in files {
            let files = files + incoming.get(&owner).unwrap_or(&0);
            for disk in &disks {
                let holdings = disk.by_owner.get(&owner).unwrap_or(&nothing);
                let Some(excess) = judge(&owner, holdings, files, disk.space) else {
                    continue;
                };
                if excess.is_severe {
                    writers.push((holdings, disk.space, excess.refusal.clone()));
                }
                if excess.is_severe || !excesses.contains_key(&owner) {
                    excesses.insert(owner.clone(), excess);
                }
            }
        }
        let before = std::mem::replace(
            &mut *launcher.projects.disk.excesses.write(),
            excesses.clone(),
        );
        self.pause_those_that_write(writers);
        for (tenant, Excess { refusal, .. }) in excesses {
            if !before.contains_key(&tenant) {
                tracing::warn!("{refusal}");
            }
            launcher
                .node
                .ask(StopImports {
                    tenant,
                    error: refusal,
                })
                .await?;
        }
        Ok(())
    }

    fn ownership(&self) -> MeasureDisk {
        let Sandboxes {
            launcher,
            admission,
            snapshots,
            ..
        } = &*self.sandboxes;
        let mut owned = Vec::new();
        for project in admission.names.projects() {
            for entry in admission.names.list(&project) {
                for snapshot in entry.snapshots() {
                    let files = snapshots.held_by(&Holder::Files(snapshot.clone()));
                    owned.extend(files.map(|files| (project.owner(), files.id().clone())));
                    owned.push((project.owner(), snapshot.clone()));
                }
            }
        }
        for holder in snapshots.holders(|_| true) {
            if let Holder::Image { project, .. }
            | Holder::Step { project, .. }
            | Holder::Child { project, .. } = &holder
            {
                owned.extend(
                    snapshots
                        .held_by(&holder)
                        .map(|it| (project.owner(), it.id().clone())),
                );
            }
        }
        MeasureDisk {
            snapshots: owned,
            volumes: launcher.volumes.owners(),
            free_parts: TIMES_FREE + 1,
        }
    }

    fn pause_those_that_write(self: &Arc<Self>, writers: Vec<(&Holdings, DiskSpace, Error)>) {
        let mut watched = self.watched.lock();
        let before = std::mem::take(&mut *watched);
        for (holdings, space, refusal) in writers {
            let mut growing = Vec::new();
            for (id, bytes) in &holdings.writable {
                let least = before
                    .get(id)
                    .map_or(Some(*bytes), |it| it.map(|least| least.min(*bytes)));
                let has_grown = least.is_some_and(|least| *bytes > least + SLACK);
                watched.insert(id.clone(), least.filter(|_| !has_grown));
                growing.extend(has_grown.then(|| id.clone()));
            }
            // Their memory may take half of what is left.
            let room = space.free / 2 / growing.len().max(1) as u64;
            for id in growing {
                let this = self.clone();
                let cause = format!("it went on writing, and {refusal}");
                self.sandboxes.launcher.tasks.spawn(async move {
                    if let Err(error) = this.pause(&id, room, cause).await {
                        tracing::warn!(sandbox = %id, %error, "cannot stop a sandbox from filling the disk");
                    }
                    this.watched.lock().remove(&id);
                });
            }
        }
    }

    /// One that is not a user's is ended instead. A job then starts its child again, and that start is refused.
    async fn pause(&self, id: &SandboxId, room: u64, cause: String) -> Result<()> {
        let Sandboxes {
            launcher,
            admission,
            ..
        } = &*self.sandboxes;
        admission.pools.spare_stopped(id, &cause);
        let Some(row) = launcher.table.row(id) else {
            return Ok(());
        };
        if row.get().role != Role::Listed || row.get().stage == Stage::Starting {
            return launcher.discard(&row).await;
        }
        let locked = LockedSandbox::wait_for(self.sandboxes.clone(), row).await;
        let is_running = || locked.is_listed() && locked.get().takes_room();
        let samples = launcher.measure(id.clone()).await.map(|it| it.samples);
        let fits = samples.is_ok_and(|it| it.last().is_some_and(|last| last.memory_used <= room));
        let mut outcome = Ok(());
        if fits && is_running() {
            outcome = locked.pause(true, false).await;
        }
        if is_running() {
            outcome = locked.pause(false, false).await;
        }
        match outcome {
            // A guest can refuse to come to rest. On a disk that is quite full, it cannot write either.
            Err(error) if is_running() && error.kind != ErrorKind::Exhausted => {
                locked.destroy(Some(cause)).await
            }
            outcome => {
                locked.update(|sandbox| sandbox.problem = Some(cause));
                outcome
            }
        }
    }
}

fn judge(owner: &Project, holdings: &Holdings, files: u64, space: DiskSpace) -> Option<Excess> {
    let Holdings {
        snapshots,
        sandboxes,
        volumes,
        ..
    } = *holdings;
    let held = snapshots + sandboxes + volumes + files;
    if held <= space.free.saturating_mul(TIMES_FREE) {
        return None;
    }
    let message = format!(
        "project {owner:?} holds more than its share of the server's disk, which has {} MiB left: {} MiB in templates \
         and snapshots, {} MiB in sandboxes, {} MiB in volumes and {} MiB in uploads and results. To make room, delete \
         some with `aenv rm`, `aenv template rm` or `aenv destroy`",
        space.free >> 20,
        snapshots >> 20,
        sandboxes >> 20,
        volumes >> 20,
        files >> 20,
    );
    Some(Excess {
        refusal: Error::new(ErrorKind::Exhausted, message),
        is_severe: held > space.free.saturating_mul(SEVERE_TIMES_FREE)
            && held > space.total / BLAMELESS_PARTS,
    })
}
