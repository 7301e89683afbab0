//! The operations on one sandbox, which happen one at a time.

use std::sync::Arc;

use aenv_model::{NetworkPolicy, Remedy};
use aenv_node_api::{
    Capture, CaptureKind, Configure, Pause, Request, Resume, Rollback, SandboxStatus, State,
};
use chrono::Utc;
use tokio::sync::OwnedMutexGuard;

use super::{Sandboxes, paused};
use crate::launcher::Hooks;
use crate::sandbox::{Role, Sandbox};
use crate::table::Row;
use crate::{Held, Profile, Result, Target};

/// The least that traffic gives a sandbox which it wakes.
const WAKE_SECONDS: u64 = 300;

/// The right to change a sandbox.
pub(crate) struct LockedSandbox {
    pub sandboxes: Arc<Sandboxes>,
    pub row: Arc<Row>,
    _guard: OwnedMutexGuard<()>,
}

impl LockedSandbox {
    pub async fn wait_for(sandboxes: Arc<Sandboxes>, row: Arc<Row>) -> Self {
        Self {
            _guard: row.operations.clone().lock_owned().await,
            sandboxes,
            row,
        }
    }

    /// For a row that has just been made, while the table is still locked.
    pub fn of_new(sandboxes: Arc<Sandboxes>, row: Arc<Row>) -> Self {
        Self {
            _guard: row
                .operations
                .clone()
                .try_lock_owned()
                .expect("nobody else has it yet"),
            sandboxes,
            row,
        }
    }

    pub fn get(&self) -> Arc<Sandbox> {
        self.row.get()
    }

    pub fn is_listed(&self) -> bool {
        self.get().role == Role::Listed && self.sandboxes.launcher.table.lock().has(&self.row)
    }

    pub fn update(&self, change: impl FnOnce(&mut Sandbox)) {
        self.sandboxes
            .launcher
            .table
            .lock()
            .update(&self.row, change);
    }

    pub async fn save(&self) -> Result<()> {
        self.sandboxes.save_all(&[self.get()]).await
    }

    /// A new timeout starts only once the catalog can be written, or it could pass before its caller had the answer and
    /// could renew it. The lock keeps the sandbox from expiring meanwhile.
    pub async fn set_timeout(&self, seconds: u64) -> Result<()> {
        self.sandboxes.catalog.until_writable().await?;
        self.update(|sandbox| sandbox.ends_at = sandbox.end_after(Some(seconds)));
        self.save().await
    }

    pub async fn set_network(
        &self,
        network: NetworkPolicy,
        also: impl FnOnce(&mut Sandbox),
    ) -> Result<()> {
        let sandbox = self.get().id.clone();
        let change = Configure {
            sandbox,
            network: Some(network.clone()),
            mounts: None,
            upstreams: None,
            init: None,
        };
        self.sandboxes.launcher.ask(change).await?;
        self.update(|sandbox| {
            sandbox.profile.network = network;
            also(sandbox);
        });
        self.save().await
    }

    /// Takes out the rules that rest on grants which its project no longer has.
    pub async fn close_ungranted(&self) -> Result<()> {
        let sandbox = self.get();
        if !sandbox.takes_room() {
            return Ok(());
        }
        let missing = self
            .sandboxes
            .launcher
            .projects
            .missing_grants(&sandbox.project, &sandbox.profile.needs);
        let mut network = sandbox.profile.network.clone();
        missing.close_in(&mut network.declared);
        let close = |sandbox: &mut Sandbox| {
            let needs = &mut sandbox.profile.needs;
            needs
                .host_ports
                .retain(|port| !missing.host_ports.contains(port));
            needs
                .private_ranges
                .retain(|range| !missing.private_ranges.contains(range));
        };
        self.set_network(network, close).await?;
        // Nesting cannot be taken from processes that have it. Their files are kept.
        match missing.nesting {
            true => self.pause(false, false).await,
            false => Ok(()),
        }
    }

    /// It shows as stopped first: a client whose stream is cut asks at once why, and must hear that the sandbox is gone.
    pub async fn destroy(&self, cause: Option<String>) -> Result<()> {
        let launcher = &self.sandboxes.launcher;
        self.sandboxes.keep_output(&self.get()).await;
        self.update(|sandbox| sandbox.end(cause));
        let id = self.get().id.clone();
        // A full disk can fail the catalog, and killing is how room is made.
        let (killed, erased) = tokio::join!(launcher.kill(id.clone()), self.sandboxes.erase(&id));
        match &killed {
            Ok(()) => {
                launcher.remains.add_departed(self.get());
                launcher.table.lock().remove(&self.row);
            }
            Err(error) => self.update(|sandbox| {
                sandbox.retry_after_failure(format!("it could not be deleted: {error}"))
            }),
        }
        launcher.tasks.room_changed();
        if let Err(error) = erased {
            tracing::warn!(sandbox = %id, %error, "cannot erase a record; the next start does");
        }
        killed
    }

    pub async fn capture(&self, kind: CaptureKind) -> Result<Held> {
        let Sandboxes {
            launcher,
            snapshots,
            ..
        } = &*self.sandboxes;
        let sandbox = self.get();
        launcher.projects.check_disk_share(&sandbox.project)?;
        let reference = snapshots.new_reference();
        let request = Capture {
            sandbox: sandbox.id.clone(),
            snapshot: reference.id().clone(),
            kind,
        };
        let outcome = launcher.node.ask(request).await;
        self.row.touch();
        let captured = match outcome {
            Ok(captured) => captured,
            Err(error) => {
                launcher.refresh(&self.row).await;
                return Err(error.with_way_out(if kind.is_fork() { "fork" } else { "snapshot" }));
            }
        };
        launcher.table.lock().hear(captured.status);
        let mut profile = sandbox.profile.clone();
        if captured.snapshot.memory.is_none() {
            profile.drop_processes();
        }
        Ok(Held {
            target: Target {
                snapshot: reference.id().clone(),
                profile,
            },
            reference,
        })
    }

    /// For its user, or its timeout. Only memory takes more disk than the sandbox has already.
    pub async fn pause_as_asked(&self, memory: bool) -> Result<()> {
        let sandbox = self.get();
        if memory && sandbox.is_live() {
            let allowed = self
                .sandboxes
                .launcher
                .projects
                .check_disk_share(&sandbox.project);
            allowed.map_err(|error| {
                error
                    .with_remedy(Remedy::WithoutMemory)
                    .with_way_out("pause")
            })?;
        }
        self.pause(memory, false).await
    }

    /// With `wakes_on_use` its user is not to notice. One that is paused already only stops waking by itself.
    pub async fn pause(&self, memory: bool, wakes_on_use: bool) -> Result<()> {
        self.ask_to_pause(Pause {
            sandbox: self.get().id.clone(),
            memory,
            wakes_on_use,
            keeps_locks: false,
        })
        .await
    }

    pub async fn pause_to_move(&self, keeps_locks: bool) -> Result<()> {
        self.ask_to_pause(Pause {
            sandbox: self.get().id.clone(),
            memory: true,
            wakes_on_use: true,
            keeps_locks,
        })
        .await
    }

    async fn ask_to_pause(&self, request: Pause) -> Result<()> {
        let launcher = &self.sandboxes.launcher;
        let wakes_on_use = request.wakes_on_use;
        self.sandboxes.keep_output(&self.get()).await;
        self.update(|sandbox| sandbox.holds_traffic = true);
        let outcome = launcher.ask(request).await;
        if outcome.is_err() {
            // The node may have got far enough to record it.
            launcher.refresh(&self.row).await;
        }
        let is_paused = self.get().state() == State::Paused && !self.get().takes_room();
        self.update(|sandbox| {
            sandbox.holds_traffic = false;
            if is_paused {
                sandbox.halted_at = Some(Utc::now());
                sandbox.wakes_on_use = wakes_on_use;
                sandbox.problem = None;
            }
        });
        if !is_paused {
            return outcome.map_err(|error| error.with_way_out("pause"));
        }
        launcher.tasks.room_changed();
        self.save().await?;
        self.sandboxes.catalog.sync().await?;
        match outcome {
            // A cluster could not make the pause last.
            Err(error) if error.kind == crate::ErrorKind::Unavailable && !wakes_on_use => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Resumes the sandbox for traffic, if it is paused and traffic may.
    pub async fn wake(&self) -> Result<()> {
        let sandbox = self.get();
        if sandbox.state() != State::Paused {
            return Ok(());
        }
        if !(sandbox.wakes_on_use || sandbox.lifecycle.auto_resume && sandbox.has_memory()) {
            return Err(paused(&sandbox.id));
        }
        let request = Resume {
            sandbox: sandbox.id.clone(),
            boot: !sandbox.has_memory(),
            machine: None,
        };
        self.resume(
            request,
            sandbox
                .lifecycle
                .timeout
                .map(|timeout| timeout.max(WAKE_SECONDS)),
        )
        .await
    }

    pub async fn resume(&self, request: Resume, timeout: Option<u64>) -> Result<()> {
        let boot = request.boot;
        self.set_running(request, timeout).await?;
        if boot {
            self.update(|sandbox| sandbox.profile.drop_processes());
        }
        self.save().await?;
        // They may have changed during the pause, and no secret moves to another node with it.
        self.sandboxes.launcher.send_upstreams(&self.get()).await
    }

    pub async fn rollback(&self, held: Held) -> Result<()> {
        let launcher = &self.sandboxes.launcher;
        let mut wanted = Sandbox::clone(&self.get());
        let Profile {
            machine,
            on_fork,
            optional_on_fork,
            defaults,
            ..
        } = held.target.profile.clone();
        wanted.profile = Profile {
            machine,
            on_fork,
            optional_on_fork,
            defaults,
            ..wanted.profile
        };
        wanted.profile.needs.nesting = held.target.profile.needs.nesting;
        launcher.check_profile(&wanted.project, &wanted.profile)?;
        wanted.profile.defaults.env.extend(wanted.env.clone());
        let mut request = launcher.start_request(&wanted, &held.target.snapshot)?;
        // The node stops at the first command that fails, so it runs them only if none may.
        let mut hooks = Hooks::of(&wanted.profile);
        if hooks.optional.is_empty() {
            request.init.run = std::mem::take(&mut hooks.required).to_vec();
        }
        self.set_running(Rollback(request), None).await?;
        self.update(|sandbox| sandbox.profile = wanted.profile.clone());
        self.save().await?;
        launcher.configure(&wanted, &wanted, hooks).await
    }

    /// Makes a call after which the sandbox is running. The clock restarts if its user had paused it.
    async fn set_running(
        &self,
        request: impl Request<Answer = SandboxStatus> + Clone,
        timeout: Option<u64>,
    ) -> Result<()> {
        let Sandboxes {
            launcher,
            admission,
            ..
        } = &*self.sandboxes;
        let before = self.get();
        {
            let mut rows = launcher.table.lock();
            launcher
                .projects
                .check_grants(&before.project, &before.profile.needs)?;
            launcher.projects.check_may_write(&before.project)?;
            if !self.get().takes_room() {
                admission.check_project_limit(&rows, &before.project, 1)?;
                if let Some(pool) = &before.pool {
                    admission.check_pool_max(&rows, &before.project, pool)?;
                }
            }
            rows.update(&self.row, |sandbox| {
                sandbox.has_room_reserved = true;
                sandbox.holds_traffic = true;
            });
        }
        let admitted = async {
            admission.displace_spares(&before.project).await?;
            admission.admit(&before.project, request).await
        };
        let outcome = admitted.await;
        if outcome.is_err() {
            launcher.refresh(&self.row).await;
        }
        self.row.touch();
        self.update(|sandbox| {
            sandbox.has_room_reserved = false;
            sandbox.holds_traffic = false;
            if before.is_held_paused() && sandbox.takes_room() {
                sandbox.problem = None;
                sandbox.begin_run(timeout);
            } else if before.is_held_paused() && sandbox.state() == State::Paused {
                // A resume that failed leaves it as its user had it.
                sandbox.halted_at = before.halted_at;
                sandbox.wakes_on_use = false;
            }
        });
        launcher.tasks.room_changed();
        if outcome.is_err() && before.is_held_paused() && self.get().takes_room() {
            // Only the answer was lost, and the record must not keep the old timeout.
            self.save().await?;
        }
        outcome.map_err(|error| error.with_way_out("resume"))
    }
}
