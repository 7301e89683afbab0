//! The calls that give a row of the table its guest, keep the fork contract and take the guest away, whatever its role.

use std::sync::Arc;

use aenv_model::{Mount, Project};
use aenv_node_api::{
    Configure, GetSandbox, Kill, Measure, Measured, Node, Request, SandboxId, SandboxStatus,
    SnapshotId, Start, VolumeId,
};
use aenv_wire::init::{Hook, Identity, Init};

use crate::remains::Remains;
use crate::sandbox::{Role, Sandbox, Stage};
use crate::table::{Row, Table};
use crate::tasks::Tasks;
use crate::{ErrorKind, Profile, Projects, Result, Volumes};

/// A profile's `on-fork` commands, in their order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hooks<'a> {
    pub optional: &'a [Hook],
    pub required: &'a [Hook],
}

impl<'a> Hooks<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let (optional, required) = profile
            .on_fork
            .split_at(profile.optional_on_fork.min(profile.on_fork.len()));
        Self { optional, required }
    }
}

pub(crate) struct Launcher {
    pub node: Arc<dyn Node>,
    pub table: Arc<Table>,
    pub remains: Remains,
    pub projects: Arc<Projects>,
    pub volumes: Arc<Volumes>,
    pub tasks: Tasks,
}

impl Launcher {
    /// Whether a sandbox of the profile may run here, for this project.
    pub fn check_profile(&self, project: &Project, profile: &Profile) -> Result<()> {
        profile.check_isolation(self.node.info())?;
        self.projects.check_grants(project, &profile.needs)
    }

    /// Makes a call, and keeps the status that it gives.
    pub async fn ask(&self, request: impl Request<Answer = SandboxStatus>) -> Result<()> {
        let status = self.node.ask(request).await?;
        // The stream of statuses may have brought it first, and that belongs to no request.
        tracing::debug!(sandbox = %status.id, state = %status.state(), "the node answered");
        self.table.lock().hear(status);
        Ok(())
    }

    pub async fn measure(&self, id: SandboxId) -> Result<Measured> {
        let measured = self.node.ask(Measure(id)).await?;
        self.table.lock().hear(measured.status.clone());
        Ok(measured)
    }

    /// After a call that failed, and so gave no status.
    pub async fn refresh(&self, row: &Arc<Row>) {
        let id = row.get().id.clone();
        match self.ask(GetSandbox(id.clone())).await {
            Ok(()) => {}
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.table
                    .lock()
                    .update(row, |sandbox| sandbox.end(Some(error.message)));
            }
            Err(error) => {
                tracing::warn!(sandbox = %id, %error, "cannot ask the node about a sandbox")
            }
        }
        self.tasks.room_changed();
    }

    /// What starts the sandbox as its record says, before its `on-fork` commands.
    pub fn start_request(&self, sandbox: &Sandbox, snapshot: &SnapshotId) -> Result<Start> {
        let identity = Identity {
            address: None,
            hostname: sandbox.id.to_string(),
            machine_id: sandbox.machine_id.clone(),
        };
        Ok(Start {
            sandbox: sandbox.id.clone(),
            snapshot: snapshot.clone(),
            boot: false,
            machine: sandbox.profile.machine,
            network: sandbox.profile.network.clone(),
            mounts: self.mounts(sandbox)?,
            upstreams: self.routes(sandbox),
            init: Init {
                identity: Some(identity),
                defaults: Some(sandbox.defaults()),
                ..Init::default()
            },
            owner: sandbox.project.owner(),
            is_spare: sandbox.role == Role::Spare,
        })
    }

    /// Turns the guest of `current` into that of `wanted`, and runs the hooks. With no optional ones that is one call
    /// at most, and none if nothing differs.
    pub async fn configure(
        &self,
        wanted: &Sandbox,
        current: &Sandbox,
        hooks: Hooks<'_>,
    ) -> Result<()> {
        if hooks.optional.is_empty() {
            return self.change(wanted, current, hooks.required).await;
        }
        self.change(wanted, current, &[]).await?;
        for hook in hooks.optional {
            match self
                .change(wanted, wanted, std::slice::from_ref(hook))
                .await
            {
                Err(error) if error.kind == ErrorKind::Invalid => {
                    tracing::info!(sandbox = %wanted.id, %error, "going on, as the sandbox has lost its processes");
                }
                outcome => outcome?,
            }
        }
        self.change(wanted, wanted, hooks.required).await
    }

    async fn change(&self, wanted: &Sandbox, current: &Sandbox, hooks: &[Hook]) -> Result<()> {
        let defaults = Some(wanted.defaults()).filter(|defaults| *defaults != current.defaults());
        let init = Some(Init {
            defaults,
            run: hooks.to_vec(),
            ..Init::default()
        });
        let init = init.filter(|init| *init != Init::default());
        let network = (wanted.profile.network != current.profile.network)
            .then(|| wanted.profile.network.clone());
        let mounts = (wanted.profile.mounts != current.profile.mounts)
            .then(|| self.mounts(wanted))
            .transpose()?;
        let upstreams =
            (wanted.profile.upstreams != current.profile.upstreams).then(|| self.routes(wanted));
        if init.is_none() && network.is_none() && mounts.is_none() && upstreams.is_none() {
            return Ok(());
        }
        self.ask(Configure {
            sandbox: wanted.id.clone(),
            network,
            mounts,
            upstreams,
            init,
        })
        .await
    }

    fn routes(&self, sandbox: &Sandbox) -> Vec<aenv_node_api::Route> {
        self.projects
            .routes(&sandbox.project, &sandbox.profile.upstreams)
    }

    /// With the secrets and the grants of today.
    pub async fn send_upstreams(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.profile.upstreams.is_empty() {
            return Ok(());
        }
        self.ask(Configure {
            sandbox: sandbox.id.clone(),
            network: None,
            mounts: None,
            upstreams: Some(self.routes(sandbox)),
            init: None,
        })
        .await
    }

    fn mounts(&self, sandbox: &Sandbox) -> Result<Vec<Mount<VolumeId>>> {
        self.volumes
            .resolve(&sandbox.project, &sandbox.profile.mounts)
    }

    /// Returns once the node has nothing under that id.
    pub async fn kill(&self, id: SandboxId) -> Result<()> {
        match self.node.ask(Kill(id)).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Ends a sandbox that the catalog has no record of. If the node fails, the clock tries again.
    pub async fn discard(&self, row: &Arc<Row>) -> Result<()> {
        self.table.lock().update(row, |sandbox| sandbox.end(None));
        let id = row.get().id.clone();
        let killed = self.kill(id.clone()).await;
        match &killed {
            Ok(()) => {
                if row.get().child.is_some() && self.table.lock().has(row) {
                    self.remains.add_departed(row.get());
                }
                self.table.lock().remove(row);
            }
            Err(error) => {
                tracing::warn!(sandbox = %id, %error, "cannot kill a sandbox");
                self.table.lock().update(row, |sandbox| {
                    // One that was never handed out must not be listed meanwhile.
                    sandbox.role = Role::Work;
                    sandbox.retry_after_failure(error.message.clone());
                });
            }
        }
        self.tasks.room_changed();
        killed
    }

    /// For a row that is [`Stage::Ending`] already, so that it is never counted as staying meanwhile.
    pub fn discard_later(self: &Arc<Self>, row: Arc<Row>) {
        debug_assert!(row.get().stage == Stage::Ending);
        let this = self.clone();
        self.tasks
            .spawn(async move { drop(this.discard(&row).await) });
    }
}
