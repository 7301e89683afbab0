//! Bringing running sandboxes in line with their project's grants and secrets, however long their node is away.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Grants, Project};
use aenv_node_api::SandboxId;
use futures::future::join_all;
use parking_lot::Mutex;

use super::{LockedSandbox, Sandboxes};
use crate::sandbox::{Role, Sandbox};
use crate::{Error, Result};

const RETRY: Duration = Duration::from_millis(250);

/// The sandboxes whose nodes may not have heard of a change.
pub(super) type Outdated = Mutex<HashSet<SandboxId>>;

impl Sandboxes {
    /// Takes grants from a project, and returns once no running sandbox of it has them. Sandboxes lose the rules, and
    /// spares, builds and jobs' children are ended. A paused sandbox cannot be changed, so its resume is refused instead.
    pub async fn revoke(self: &Arc<Self>, project: &Project, less: Grants) -> Result<()> {
        let this = self.clone();
        let owner = project.clone();
        let revoke = async move {
            let projects = &this.launcher.projects;
            projects
                .change_grants(&owner, |grants| grants.without(&less))
                .await?;
            this.update_project(&owner).await.map_err(|error| Error {
                message: format!(
                    "the grant has been taken away, but a sandbox has it until its node answers: {error}"
                ),
                ..error
            })
        };
        self.launcher.tasks.finish(revoke).await
    }

    /// Gives the running sandboxes of a project, and of its `.dev`, its present secrets.
    pub async fn refresh_upstreams(self: &Arc<Self>, project: &Project) {
        if let Err(error) = self.update_project(project).await {
            tracing::warn!(%error, "a sandbox gets its new secrets only once its node answers");
        }
    }

    async fn update_project(self: &Arc<Self>, project: &Project) -> Result<()> {
        let affected = self.affected(|it| it.project.owner() == project.owner());
        let updates = affected.into_iter().map(|id| self.update_or_note(id));
        join_all(updates).await.into_iter().collect()
    }

    fn affected(&self, is_chosen: impl Fn(&Sandbox) -> bool) -> Vec<SandboxId> {
        let rows = self.launcher.table.lock().all();
        let chosen = rows.iter().map(|row| row.get()).filter(|it| is_chosen(it));
        let affected =
            chosen.filter(|it| !it.profile.upstreams.is_empty() || self.lacks_grants(it));
        affected.map(|it| it.id.clone()).collect()
    }

    fn lacks_grants(&self, sandbox: &Sandbox) -> bool {
        let projects = &self.launcher.projects;
        let missing = projects.missing_grants(&sandbox.project, &sandbox.profile.needs);
        !missing.is_empty()
    }

    async fn update_or_note(self: &Arc<Self>, id: SandboxId) -> Result<()> {
        let updated = self.update_one(&id).await;
        let row = self.launcher.table.row(&id);
        let sandbox = row.map(|row| row.get()).filter(|it| it.takes_room());
        // One that is still starting was sent what held when that began, and its node may not know it yet.
        match sandbox {
            Some(sandbox) if updated.is_err() => {
                self.outdated.lock().insert(id);
                updated.or_else(|error| sandbox.is_starting().then_some(()).ok_or(error))
            }
            _ => Ok(()),
        }
    }

    async fn update_one(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let Some(sandbox) = self.launcher.table.row(id).map(|row| row.get()) else {
            return Ok(());
        };
        let sent = match sandbox.takes_room() {
            true => self.launcher.send_upstreams(&sandbox).await,
            false => Ok(()),
        };
        if !self.lacks_grants(&sandbox) {
            return sent;
        }
        self.admission.pools.withdraw(id);
        // A spare may have been claimed meanwhile.
        let Some(row) = self.launcher.table.row(id) else {
            return Ok(());
        };
        match row.get().role {
            Role::Listed => {
                let locked = LockedSandbox::wait_for(self.clone(), row).await;
                locked.close_ungranted().await.and(sent)
            }
            Role::Spare | Role::Work => self.launcher.discard(&row).await,
        }
    }
}

/// It begins with every sandbox, as the last server may have ended half way through a change.
pub(super) async fn retry_outdated(sandboxes: Arc<Sandboxes>) {
    let mut due = sandboxes.affected(Sandbox::takes_room);
    loop {
        for id in due {
            let this = sandboxes.clone();
            // Each by itself, so that a silent node holds up no other.
            let retry = async move { drop(this.update_or_note(id).await) };
            sandboxes.launcher.tasks.in_background(retry);
        }
        tokio::time::sleep(RETRY).await;
        due = sandboxes.outdated.lock().drain().collect();
    }
}
