//! What can happen to a sandbox once it has been handed out.

use std::sync::Arc;

use aenv_node_api::{Capture, CaptureKind, Configure, Resume, SandboxId, State, Usage};
use chrono::Utc;
use futures::{StreamExt, stream};

use super::create::resized;
use super::launch::{Hooks, defaults};
use super::{Egress, Launch, Sandbox, Slot, Turn, gone, no_sandbox, paused};
use crate::{Build, Control, Entry, Error, ErrorKind, Held, Profile, Result, Target};

/// The least that traffic gives a sandbox which it wakes.
const WAKE_SECONDS: u64 = 300;
/// Killing mostly waits for the kernel, so it overlaps well.
pub(super) const KILLS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Connect {
    /// Seconds from now. A running sandbox's end only ever moves later.
    pub timeout: Option<u64>,
    /// Start a paused sandbox from its files, dropping its memory.
    pub boot: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
}

impl Control {
    /// Resumes the sandbox if it is paused, and says whether it was.
    pub async fn connect(&self, project: &str, id: &SandboxId, options: Connect) -> Result<(Arc<Sandbox>, bool)> {
        self.operate(project, id, move |this, turn| async move {
            let sandbox = turn.get();
            let was_paused = sandbox.state == State::Paused;
            let machine = resized(sandbox.profile.machine, options.cpus, options.memory_mib)?;
            let boot = was_paused && (options.boot || !sandbox.has_memory);
            if machine != sandbox.profile.machine && !boot {
                return Err(Error::invalid("a sandbox changes size only when it is paused and resumed without memory"));
            }
            if was_paused {
                let machine = Some(machine).filter(|machine| *machine != sandbox.profile.machine);
                this.resume(&turn, Resume { sandbox: sandbox.id.clone(), boot, machine }, options.timeout).await?;
            }
            turn.slot.touch();
            let sandbox = turn.get();
            let asked = options.timeout.and_then(|timeout| sandbox.end_after(Some(timeout)));
            if sandbox.ends_at.is_some() && asked > sandbox.ends_at {
                this.until_writable().await?;
                turn.update(|sandbox| sandbox.ends_at = sandbox.end_after(options.timeout));
                this.save(&turn).await?;
            }
            Ok((turn.get(), was_paused))
        })
        .await
    }

    /// Sets the end to this many seconds from now, or to the profile's `max` if that comes first.
    pub async fn set_timeout(&self, project: &str, id: &SandboxId, seconds: u64) -> Result<()> {
        self.operate(project, id, move |this, turn| async move {
            if !turn.get().parked {
                turn.running()?;
            }
            this.until_writable().await?;
            turn.update(|sandbox| sandbox.ends_at = sandbox.end_after(Some(seconds)));
            this.save(&turn).await
        })
        .await
    }

    /// A cluster's database may be away for long. A new timeout starts after that, or it could pass before its caller
    /// had the answer and could renew it. The caller's turn keeps the sandbox from expiring meanwhile.
    async fn until_writable(&self) -> Result<()> {
        Ok(self.database().acquire().await.map(drop)?)
    }

    /// Sets how many seconds the sandbox may stay paused.
    pub async fn set_retention(&self, project: &str, id: &SandboxId, seconds: Option<u64>) -> Result<()> {
        self.operate(project, id, move |this, turn| async move {
            turn.update(|sandbox| sandbox.lifecycle.retention = seconds);
            this.save(&turn).await
        })
        .await
    }

    /// Replaces the rules that requests have given.
    pub async fn set_egress(&self, project: &str, id: &SandboxId, egress: Egress) -> Result<()> {
        self.operate(project, id, move |this, turn| async move {
            this.wake_if_parked(&turn).await?;
            let sandbox = turn.running()?;
            let mut network = sandbox.profile.network.clone();
            network.requested = egress.rules();
            let change =
                Configure { sandbox: sandbox.id.clone(), network: Some(network.clone()), mounts: None, init: None };
            this.node().configure(change).await?;
            turn.update(|sandbox| {
                (sandbox.profile.network, sandbox.internet_access) = (network, egress.internet_access)
            });
            this.save(&turn).await
        })
        .await
    }

    pub async fn pause(&self, project: &str, id: &SandboxId, memory: bool) -> Result<()> {
        self.operate(project, id, move |this, turn| async move {
            let sandbox = turn.get();
            if sandbox.parked {
                return this.unpark(&turn).await;
            }
            if sandbox.state == State::Paused {
                return Err(Error::conflict(format!("sandbox {} is already paused", sandbox.id)));
            }
            this.suspend(&turn, memory, false).await
        })
        .await
    }

    /// Takes a snapshot under `name` or `name:tag`, or under a new id. The sandbox stays running or paused.
    pub async fn snapshot(
        &self,
        project: &str,
        id: &SandboxId,
        name: Option<String>,
        memory: bool,
    ) -> Result<(Arc<Entry>, Build)> {
        if let Some(name) = &name {
            self.check_snapshot_name(project, name)?;
        }
        self.operate(project, id, move |this, turn| async move {
            let sandbox = turn.get();
            let mut held = this.capture(&turn, if memory { CaptureKind::Memory } else { CaptureKind::Disk }).await?;
            held.target.profile.mounts.retain(|mount| !sandbox.requested_mounts.contains(&mount.path));
            this.add_snapshot(&sandbox.project, name.as_deref(), &sandbox.id, &held).await
        })
        .await
    }

    /// Replaces the sandbox's files and processes with a snapshot's. It keeps its id, tokens, network and volumes.
    pub async fn rollback(&self, project: &str, id: &SandboxId, snapshot: &str) -> Result<()> {
        self.sandbox(project, id)?;
        let held = self.resolve(project, snapshot).await?;
        self.check_isolation(&held.target.profile)?;
        self.operate(project, id, move |this, turn| async move {
            let Held { target: Target { snapshot, profile: from }, lease: _lease } = held;
            let sandbox = turn.get();
            let Profile { machine, on_fork, optional_on_fork, .. } = from;
            let mut profile =
                Profile { machine, on_fork, optional_on_fork, defaults: from.defaults, ..sandbox.profile.clone() };
            profile.defaults.env.extend(sandbox.env.clone());
            let launch = Launch {
                id: sandbox.id.clone(),
                machine_id: sandbox.machine_id.clone(),
                position: sandbox.position(),
                defaults: defaults(&profile, &sandbox.id, &sandbox.template_id, sandbox.position()),
                network: profile.network.clone(),
                mounts: this.mounts(&sandbox.project, &profile.mounts)?,
            };
            let mut request = launch.request(&sandbox.project, &snapshot, &profile);
            // The node stops at the first command that fails, so it runs them only if none may.
            let mut hooks = Hooks::of(&profile);
            if hooks.optional.is_empty() {
                request.init.run = std::mem::take(&mut hooks.required).to_vec();
            }
            this.revive(&turn, None, || this.node().rollback(request.clone())).await?;
            turn.update(|sandbox| sandbox.profile = profile.clone());
            this.save(&turn).await?;
            this.configure(&launch, &launch, hooks).await
        })
        .await
    }

    /// Recent samples, oldest first.
    pub async fn metrics(&self, project: &str, id: &SandboxId) -> Result<Vec<Usage>> {
        let sandbox = self.sandbox(project, id)?;
        if sandbox.state == State::Stopped {
            return Err(gone(&sandbox));
        }
        Ok(self.node().usage(id.clone()).await?)
    }

    /// Ends a sandbox in any state. Returns once nothing of it is left.
    pub async fn kill(&self, project: &str, id: &SandboxId) -> Result<()> {
        let slot = self.slot(id).filter(|slot| slot.get().project == project).ok_or_else(|| no_sandbox(id))?;
        let this = self.clone();
        self.detach(async move { this.kill_slot(slot).await }).await
    }

    /// Kills every matching sandbox, those still starting included. One failure stops no other.
    pub async fn kill_matching(&self, project: &str, filter: impl Fn(&Sandbox) -> bool) -> Result<Vec<SandboxId>> {
        let mut slots = self.slots();
        slots.retain(|slot| slot.get().project == project && filter(&slot.get()));
        let this = self.clone();
        self.detach(async move {
            let kills = stream::iter(slots).map(move |slot| {
                let this = this.clone();
                async move {
                    let id = slot.get().id.clone();
                    this.kill_slot(slot).await.map(|()| id)
                }
            });
            let outcomes: Vec<_> = kills.buffer_unordered(KILLS_AT_ONCE).collect().await;
            let already_gone = |outcome: &Result<_>| matches!(outcome, Err(error) if error.kind == ErrorKind::NotFound);
            outcomes.into_iter().filter(|outcome| !already_gone(outcome)).collect()
        })
        .await
    }

    async fn kill_slot(&self, slot: Arc<Slot>) -> Result<()> {
        let turn = slot.turn().await;
        let id = turn.get().id.clone();
        if self.slot(&id).is_none() { Err(no_sandbox(&id)) } else { self.destroy(&turn).await }
    }

    /// The state changes first: a client whose stream is cut asks at once why, and must hear that the sandbox is gone.
    pub(super) async fn destroy(&self, turn: &Turn) -> Result<()> {
        turn.update(|sandbox| (sandbox.state, sandbox.halted_at) = (State::Stopped, Some(Utc::now())));
        let id = turn.get().id.clone();
        // A full disk can fail the catalog, and killing is how room is made.
        let (removed, erased) = tokio::join!(self.remove_from_node(&id), self.erase(&id));
        if let Err(error) = removed {
            turn.update(|sandbox| sandbox.cause = Some(format!("it could not be deleted: {error}")));
            return Err(error);
        }
        self.inner.departed.add(turn.get());
        self.inner.sandboxes.0.write().remove(&id);
        if let Err(error) = erased {
            tracing::warn!(sandbox = %id, %error, "cannot erase a record; the next start does");
        }
        Ok(())
    }

    pub(super) async fn capture(&self, turn: &Turn, kind: CaptureKind) -> Result<Held> {
        let (sandbox, lease) = (turn.get(), self.new_snapshot());
        let (state, verb) = if kind.is_fork() { (State::Forking, "fork") } else { (State::Snapshotting, "snapshot") };
        let is_running = sandbox.state == State::Running;
        if is_running {
            turn.set_state(state);
        }
        let request = Capture { sandbox: sandbox.id.clone(), snapshot: lease.id().clone(), kind };
        let outcome = self.node().capture(request).await;
        if is_running {
            turn.slot.touch();
            turn.update(|sandbox| (sandbox.state, sandbox.epoch) = (State::Running, sandbox.epoch + 1));
        }
        outcome.map_err(|error| Error::from(error).with_way_out(verb))?;
        let mut profile = sandbox.profile.clone();
        if !(kind.has_memory() && sandbox.has_memory) {
            profile.drop_processes();
        }
        Ok(Held { target: Target { snapshot: lease.id().clone(), profile }, lease })
    }

    pub(super) async fn suspend(&self, turn: &Turn, memory: bool, parked: bool) -> Result<()> {
        turn.set_state(State::Pausing);
        if let Err(error) = self.node().pause(turn.get().id.clone(), memory).await {
            // The node may have got far enough to record it.
            turn.set_state(State::Running);
            self.observe(turn).await;
            if turn.get().state != State::Paused {
                return Err(Error::from(error).with_way_out("pause"));
            }
        }
        turn.update(|sandbox| {
            (sandbox.state, sandbox.halted_at, sandbox.cause) = (State::Paused, Some(Utc::now()), None);
            (sandbox.has_memory, sandbox.parked) = (memory, parked);
        });
        self.inner.pools.notify();
        self.save(turn).await?;
        self.sync_catalog().await
    }

    /// Resumes the sandbox for traffic, if it is paused and traffic may.
    pub(super) async fn wake(&self, turn: &Turn) -> Result<()> {
        let sandbox = turn.get();
        if sandbox.state == State::Running {
            return Ok(());
        }
        if !(sandbox.parked || sandbox.lifecycle.auto_resume && sandbox.has_memory) {
            return Err(paused(&sandbox.id));
        }
        let request = Resume { sandbox: sandbox.id.clone(), boot: !sandbox.has_memory, machine: None };
        self.resume(turn, request, sandbox.lifecycle.timeout.map(|timeout| timeout.max(WAKE_SECONDS))).await
    }

    async fn wake_if_parked(&self, turn: &Turn) -> Result<()> {
        if turn.get().parked { self.wake(turn).await } else { Ok(()) }
    }

    async fn resume(&self, turn: &Turn, request: Resume, timeout: Option<u64>) -> Result<()> {
        self.revive(turn, timeout, || self.node().resume(request.clone())).await?;
        turn.update(|sandbox| {
            sandbox.profile.machine = request.machine.unwrap_or(sandbox.profile.machine);
            if request.boot {
                sandbox.profile.drop_processes();
            }
        });
        self.save(turn).await
    }

    /// Runs a call to the node after which the sandbox is running. The clock restarts if its user had paused it.
    async fn revive<F>(&self, turn: &Turn, timeout: Option<u64>, call: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = aenv_node_api::Result<()>>,
    {
        let before = turn.get();
        {
            let slots = self.inner.sandboxes.0.write();
            self.check_grants(&before.project, &before.profile.needs)?;
            if !before.is_live() {
                self.check_room(&slots, &before.project, before.pool.as_deref(), 1)?;
            }
            turn.set_state(State::Resuming);
        }
        let admitted = async {
            self.displace_spares(&before.project).await?;
            self.admit(&before.project, call).await
        };
        if let Err(error) = admitted.await {
            turn.update(|sandbox| (sandbox.state, sandbox.epoch) = (before.state, sandbox.epoch + 1));
            self.observe(turn).await;
            return Err(error.with_way_out("resume"));
        }
        turn.slot.touch();
        turn.update(|sandbox| {
            if before.state == State::Paused && !before.parked {
                sandbox.begin_run(timeout);
            }
            (sandbox.state, sandbox.epoch) = (State::Running, sandbox.epoch + 1);
            (sandbox.halted_at, sandbox.has_memory, sandbox.parked) = (None, true, false);
        });
        Ok(())
    }
}
