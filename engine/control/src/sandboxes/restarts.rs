//! Keeping the table true to the node: at start, from its stream of statuses, and when the server stops.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::{ListSandboxes, SandboxStatus, State};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;

use super::{KILLS_AT_ONCE, LockedSandbox, Sandboxes, clock, permissions};
use crate::admission::Admission;
use crate::sandbox::{Role, Sandbox};
use crate::{Catalog, Profile, Result, Snapshots, metrics};

/// What a shutdown did with the running sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShutDown {
    pub paused: usize,
    /// A line for each one that lost something.
    pub warnings: Vec<String>,
}

impl Sandboxes {
    /// Takes over the node's sandboxes that the catalog has a record of, and ends the others.
    pub(crate) async fn adopt(
        admission: Admission,
        snapshots: Arc<Snapshots>,
        catalog: Catalog,
    ) -> Result<Arc<Self>> {
        let launcher = admission.launcher.clone();
        let changes = launcher.node.changes();
        let statuses = launcher.node.ask(ListSandboxes()).await?;
        let mut statuses: HashMap<_, _> = statuses
            .into_iter()
            .map(|status| (status.id.clone(), status))
            .collect();
        let sandboxes = Arc::new(Self {
            launcher,
            admission,
            snapshots,
            catalog,
            outdated: Default::default(),
        });
        let launcher = &sandboxes.launcher;
        for (_, mut sandbox) in sandboxes
            .catalog
            .load::<Sandbox>("SELECT id, record FROM sandboxes")
            .await?
        {
            match statuses.remove(&sandbox.id) {
                Some(status) => {
                    // The last server ended before it had recorded a resume.
                    if sandbox.halted_at.is_some()
                        && !sandbox.wakes_on_use
                        && status.state() == State::Running
                    {
                        sandbox.begin_run(None);
                    }
                    sandbox.follow(SandboxStatus {
                        passed: None,
                        ..status
                    });
                    launcher.table.lock().insert(sandbox);
                }
                None => sandboxes.erase(&sandbox.id).await?,
            }
        }
        kill_unlisted(&sandboxes, statuses.into_values().collect()).await;
        launcher
            .tasks
            .in_background(follow_node(sandboxes.clone(), changes));
        launcher
            .tasks
            .in_background(clock::watch_clock(sandboxes.clone()));
        launcher
            .tasks
            .in_background(permissions::retry_outdated(sandboxes.clone()));
        Ok(sandboxes)
    }

    /// Stops control and leaves the sandboxes running, for the next server to adopt. Spares and builds are killed.
    pub async fn stop(&self) {
        self.launcher.tasks.drain().await;
        match self.launcher.node.ask(ListSandboxes()).await {
            Ok(statuses) => kill_unlisted(self, statuses).await,
            Err(error) => tracing::warn!(%error, "cannot list the node's sandboxes"),
        }
        if let Err(error) = self.catalog.sync().await {
            tracing::warn!("{error}");
        }
    }

    /// Stops control and pauses every running sandbox, so that no process is left and nothing is lost.
    /// Under the next server each wakes on first use.
    pub async fn shut_down(self: &Arc<Self>) -> ShutDown {
        self.stop().await;
        let mut rows = self.launcher.table.lock().all();
        rows.retain(|row| row.get().role == Role::Listed && !row.get().is_held_paused());
        let pauses: Vec<_> = rows
            .into_iter()
            .map(|row| put_away(LockedSandbox::wait_for(self.clone(), row)))
            .collect();
        let parallelism = self.launcher.node.info().parallelism.max(1);
        let outcomes: Vec<_> = stream::iter(pauses)
            .buffer_unordered(parallelism)
            .collect()
            .await;
        let paused = outcomes.iter().map(|outcome| outcome.paused).sum();
        ShutDown {
            paused,
            warnings: outcomes
                .into_iter()
                .flat_map(|outcome| outcome.warnings)
                .collect(),
        }
    }
}

async fn follow_node(
    sandboxes: Arc<Sandboxes>,
    mut changes: mpsc::UnboundedReceiver<SandboxStatus>,
) {
    let launcher = &sandboxes.launcher;
    while let Some(status) = changes.recv().await {
        let state = status.state();
        let Some(row) = launcher.table.lock().hear(status) else {
            continue;
        };
        let sandbox = row.get();
        if state == State::Stopped && sandbox.state() == State::Stopped {
            metrics::sandbox_died();
            sandboxes
                .admission
                .pools
                .spare_stopped(&sandbox.id, sandbox.cause().unwrap_or("no cause is known"));
        }
        if matches!(state, State::Paused | State::Stopped) {
            launcher.tasks.room_changed();
        }
    }
}

/// If a kill fails, the clock tries again, or else the next server.
async fn kill_unlisted(sandboxes: &Sandboxes, statuses: Vec<SandboxStatus>) {
    let launcher = &sandboxes.launcher;
    let mut unlisted = Vec::new();
    for status in statuses {
        let id = status.id.clone();
        let mut rows = launcher.table.lock();
        // Nothing says whose a stray was, so it counts against no user's project.
        let stray = || Sandbox {
            id,
            ..Sandbox::new(
                Role::Work,
                &Project::built_in(),
                "",
                Profile::default(),
                None,
                None,
            )
        };
        let row = rows.hear(status).unwrap_or_else(|| rows.insert(stray()));
        if row.get().role != Role::Listed {
            unlisted.push(row);
        }
    }
    stream::iter(unlisted)
        .for_each_concurrent(KILLS_AT_ONCE, |row| async move {
            drop(launcher.discard(&row).await)
        })
        .await;
}

async fn put_away(locked: impl Future<Output = LockedSandbox>) -> ShutDown {
    let locked = locked.await;
    let sandbox = locked.get();
    let id = &sandbox.id;
    let warn = |paused, warning| ShutDown {
        paused,
        warnings: vec![warning],
    };
    if sandbox.state() == State::Stopped {
        return match locked.destroy(None).await {
            Ok(()) => ShutDown::default(),
            Err(error) => warn(0, format!("sandbox {id} could not be deleted: {error}")),
        };
    }
    if !sandbox.takes_room() {
        return ShutDown::default();
    }
    let Err(cause) = locked.pause(true, true).await else {
        return ShutDown {
            paused: 1,
            warnings: Vec::new(),
        };
    };
    match locked.pause(false, true).await {
        Ok(()) => warn(
            1,
            format!("sandbox {id} kept its files but not its processes: {cause}"),
        ),
        Err(error) => warn(
            0,
            format!("sandbox {id} could not be paused and was left as it is: {error}"),
        ),
    }
}
