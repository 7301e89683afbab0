//! The sandboxes of builds and jobs, which take no traffic and have no timeout.

use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::{
    Capture, CaptureKind, Configure, GetSandbox, Measured, SandboxId, SandboxStatus,
};
use aenv_wire::init::Init;

use super::Starts;
use crate::launcher::{Hooks, Launcher};
use crate::sandbox::{JobChild, Position, Role, Sandbox};
use crate::table::Row;
use crate::{Result, SnapshotRef, Snapshots, Target};

#[derive(Clone, Debug, Default)]
pub struct WorkOptions {
    /// Start from the files, even if the snapshot has memory.
    pub boot: bool,
    /// Run the profile's `on-fork` commands, and take a warm sandbox if there is one.
    pub on_fork: bool,
    /// Child 0 of 1 with a random seed when absent.
    pub position: Option<Position>,
    pub child: Option<JobChild>,
}

/// It is killed when dropped.
pub struct WorkSandbox {
    launcher: Arc<Launcher>,
    snapshots: Arc<Snapshots>,
    id: SandboxId,
    /// Absent once it has been killed.
    row: Option<Arc<Row>>,
}

impl WorkSandbox {
    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    pub async fn status(&self) -> Result<SandboxStatus> {
        self.launcher.node.ask(GetSandbox(self.id.clone())).await
    }

    pub async fn measure(&self) -> Result<Measured> {
        self.launcher.measure(self.id.clone()).await
    }

    /// Adds the account, if the image lacks it.
    pub async fn add_account(&self, name: String) -> Result<()> {
        let init = Some(Init {
            accounts: vec![name],
            ..Init::default()
        });
        self.launcher
            .ask(Configure {
                sandbox: self.id.clone(),
                network: None,
                mounts: None,
                upstreams: None,
                init,
            })
            .await
    }

    pub async fn capture(&self, kind: CaptureKind) -> Result<SnapshotRef> {
        if let Some(row) = &self.row {
            self.launcher
                .projects
                .check_disk_share(&row.get().project)?;
        }
        let reference = self.snapshots.new_reference();
        self.launcher
            .node
            .ask(Capture {
                sandbox: self.id.clone(),
                snapshot: reference.id().clone(),
                kind,
            })
            .await?;
        Ok(reference)
    }

    /// Returns once nothing of it is left.
    pub async fn kill(mut self) -> Result<()> {
        let Some(row) = &self.row else { return Ok(()) };
        let killed = self.launcher.discard(row).await;
        self.row = None;
        killed
    }
}

impl Drop for WorkSandbox {
    fn drop(&mut self) {
        if let Some(row) = self.row.take() {
            self.launcher
                .table
                .lock()
                .update(&row, |sandbox| sandbox.end(None));
            self.launcher.discard_later(row);
        }
    }
}

impl Starts {
    /// At the project's limit it waits for other builds and jobs, and is refused if there are none.
    pub async fn start_work(
        self: &Arc<Self>,
        project: &Project,
        target: &Target,
        options: WorkOptions,
    ) -> Result<WorkSandbox> {
        let launcher = &self.sandboxes.launcher;
        let snapshots = self.sandboxes.snapshots.clone();
        let reference = snapshots.reference(&target.snapshot);
        let mut changed = launcher.tasks.room_changes();
        let (row, spare) = loop {
            match self.enter_work(project, target, &options)? {
                Some(entered) => break entered,
                None => drop(launcher.tasks.unless_stopping(changed.changed()).await?),
            }
        };
        // From here on, dropping it gives its room back.
        let sandbox = WorkSandbox {
            launcher: launcher.clone(),
            snapshots,
            id: row.get().id.clone(),
            row: Some(row.clone()),
        };
        let this = self.clone();
        let snapshot = target.snapshot.clone();
        let start = async move {
            let _reference = reference;
            let wanted = row.get();
            let hooks = if options.on_fork {
                Hooks::of(&wanted.profile)
            } else {
                Hooks::default()
            };
            this.sandboxes
                .admission
                .displace_spares(&wanted.project)
                .await?;
            this.launch(&wanted, &snapshot, options.boot, spare, hooks)
                .await?;
            // A revocation may have discarded it before the node had it.
            this.sandboxes
                .launcher
                .check_profile(&wanted.project, &wanted.profile)?;
            if wanted.child.is_some() {
                let table = &this.sandboxes.launcher.table;
                table.lock().update(&row, Sandbox::hand_out);
            }
            Ok(sandbox)
        };
        launcher.tasks.finish(start).await
    }

    /// Takes room within the project's limit, and a spare if one will do. Absent while there is no room.
    fn enter_work(
        &self,
        project: &Project,
        target: &Target,
        options: &WorkOptions,
    ) -> Result<Option<Entered>> {
        let launcher = &self.sandboxes.launcher;
        let admission = &self.sandboxes.admission;
        let mut rows = launcher.table.lock();
        launcher.check_profile(project, &target.profile)?;
        launcher.projects.check_disk_share(project)?;
        launcher.volumes.resolve(project, &target.profile.mounts)?;
        match admission.check_project_limit(&rows, project, 1) {
            Ok(()) => {}
            // Those end by themselves.
            Err(_) if rows.counts(&project.owner()).working > 0 => return Ok(None),
            Err(error) => return Err(error),
        }
        let warm_will_do = options.on_fork && !options.boot;
        let spare = if warm_will_do {
            admission.pools.claim(&rows, project, target, None)
        } else {
            None
        };
        let spare = spare.map(|row| row.get());
        let mut sandbox = Sandbox::new(
            Role::Work,
            project,
            "",
            target.profile.clone(),
            options.position,
            spare.as_deref(),
        );
        if let Some(child) = &options.child {
            sandbox.source.clone_from(&child.job);
            sandbox.labels.clone_from(&target.profile.labels);
            sandbox.child = Some(child.clone());
        }
        Ok(Some((rows.insert(sandbox), spare)))
    }
}

/// A new row, and the spare that it has taken the place of.
type Entered = (Arc<Row>, Option<Arc<Sandbox>>);
