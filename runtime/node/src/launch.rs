//! Giving a sandbox a guest, by a start, a resume or a rollback, and changing one that runs.

use std::sync::Arc;

use aenv_backend::VolumeMount;
use aenv_guest::Detach;
use aenv_model::{Error, ErrorKind, Fault, Mount, Remedy};
use aenv_node_api::{Configure, Resume, SandboxStatus, Start, State, VolumeId};
use aenv_wire::init::Init;
use anyhow::Result;
use futures::future::try_join_all;

use crate::error::{has_kind, suggest_without_memory};
use crate::guest::Guest;
use crate::guests::Guests;
use crate::journal::SANDBOXES;
use crate::member::policy_for;
use crate::sandbox::{LockedSandbox, Phase, Setup, StoredSandbox};
use crate::snapshots::Snapshot;

fn setup(request: &Start) -> Setup {
    Setup {
        machine: request.machine,
        network: request.network.clone(),
        mounts: request.mounts.clone(),
        upstreams: request.upstreams.clone(),
        identity: request.init.identity.clone(),
        defaults: request.init.defaults.clone(),
        owner: request.owner.clone(),
    }
}

impl Guests {
    pub async fn start(self: &Arc<Self>, request: Start) -> Result<SandboxStatus> {
        if request.is_spare && !self.table.evicted().is_empty() {
            let message =
                "the host is full: sandboxes are paused for lack of memory, and they come first";
            return Err(Error::new(ErrorKind::Exhausted, message)
                .with_remedy(Remedy::Wait)
                .into());
        }
        let snapshot = self.find_startable(&request).await?;
        let mut locked = self.table.add(request.sandbox.clone(), setup(&request))?;
        let failed = Phase::Stopped("it did not start".into());
        let launched = self
            .launch(&mut locked, &snapshot, request.boot, request.init, failed)
            .await;
        if launched.is_err() {
            self.table.remove(&mut locked);
        }
        launched.map(|()| locked.publish_status())
    }

    pub async fn resume(self: &Arc<Self>, request: Resume) -> Result<SandboxStatus> {
        let mut locked = self.table.lock(&request.sandbox).await?;
        if locked.sandbox.is_evicted() && !request.boot {
            self.wake_if_evicted(&mut locked).await?;
        } else {
            if locked.sandbox.is_evicted() {
                locked.sandbox.detach(Detach::Paused);
            }
            self.resume_paused(&mut locked, request).await?;
        }
        Ok(locked.publish_status())
    }

    pub async fn resume_paused(
        self: &Arc<Self>,
        locked: &mut LockedSandbox,
        request: Resume,
    ) -> Result<()> {
        let Phase::Paused { snapshot, own } = &locked.state.phase else {
            return locked.guest().map(drop);
        };
        let snapshot = snapshot.clone();
        let own = *own;
        let subject = format!("the snapshot of sandbox {}", request.sandbox);
        let usable = async {
            self.snapshots.check_suits(&snapshot, request.boot)?;
            self.snapshots
                .check_whole(subject, &snapshot.manifest, request.boot)
                .await
        };
        if let Err(error) = usable.await {
            locked.sandbox.detach(Detach::Paused);
            return Err(error);
        }
        let Setup {
            machine,
            identity,
            defaults,
            ..
        } = locked.state.setup.clone();
        let remembers = own && !request.boot && snapshot.manifest.memory.is_some();
        let init = if remembers {
            Init::default()
        } else {
            Init {
                identity,
                defaults,
                ..Init::default()
            }
        };
        locked.state.setup.machine = request.machine.unwrap_or(machine);
        let failed = Phase::Paused {
            snapshot: snapshot.clone(),
            own,
        };
        let launched = self
            .launch(locked, &snapshot, request.boot, init, failed)
            .await;
        if launched.is_err() {
            locked.state.setup.machine = machine;
        }
        launched
    }

    /// The sandbox is first paused at the snapshot, so a failure or a crash leaves it there, for a resume to carry on.
    pub async fn rollback(self: &Arc<Self>, request: Start) -> Result<SandboxStatus> {
        let snapshot = self.find_startable(&request).await?;
        let mut locked = self.table.lock(&request.sandbox).await?;
        locked.begin(State::Resuming);
        let paused = || Phase::Paused {
            snapshot: snapshot.clone(),
            own: false,
        };
        let record = StoredSandbox {
            setup: setup(&request),
            phase: paused().stored(),
        };
        self.journal
            .save(SANDBOXES, request.sandbox.as_str(), &record)
            .await?;
        locked.state.setup = record.setup;
        locked.sandbox.upstreams.set(&request.upstreams);
        locked.leave(paused()).await?;
        self.launch(&mut locked, &snapshot, request.boot, request.init, paused())
            .await?;
        Ok(locked.publish_status())
    }

    pub async fn configure(self: &Arc<Self>, request: Configure) -> Result<SandboxStatus> {
        let mut locked = self.table.lock(&request.sandbox).await?;
        self.wake_if_evicted(&mut locked).await?;
        locked.guest()?;
        let changed = self.change(&mut locked, request).await;
        // Whatever was done before a failure stands.
        let saved = self.save(&locked).await;
        changed.and(saved).map(|()| locked.publish_status())
    }

    async fn change(&self, locked: &mut LockedSandbox, request: Configure) -> Result<()> {
        let mut init = request.init;
        if let Some(upstreams) = request.upstreams {
            locked.sandbox.upstreams.set(&upstreams);
            locked.state.setup.upstreams = upstreams;
        }
        if let Some(network) = request.network {
            for member in &locked.guest()?.members {
                let policy = policy_for(member.service.as_ref(), &network);
                member.launch.net.set_policy(&policy).await?;
            }
            locked.state.setup.network = network;
        }
        if let Some(mounts) = request.mounts {
            let main = &mut locked.guest()?.members[0];
            let mut volumes = main.launch.mounts.clone();
            volumes.retain(|mount| mount.is_share);
            volumes.extend(self.volume_mounts(&mounts)?);
            main.instance.set_mounts(volumes.clone()).await?;
            main.launch.mounts = volumes;
            init.get_or_insert_default().wake = main.wake().wake;
            locked.state.setup.mounts = mounts;
        }
        let Some(mut init) = init else { return Ok(()) };
        let guest = locked.guest()?;
        if init.identity.is_some() {
            let others = guest.inits_beside(&init).into_iter();
            try_join_all(others.map(|(member, init)| member.introduce(init))).await?;
        }
        let main = &mut guest.members[0];
        main.prepare(&mut init).await?;
        if let Err(mut error) = main.link.init(&init).await {
            // An `on-fork` command failed, which one may for lack of room on the host.
            if error.kind == ErrorKind::Invalid {
                let usage = main.instance.usage().await;
                let was_refused = usage.is_some_and(|usage| usage.limits_hit.host_disk);
                error.fault = if was_refused || self.admission.is_disk_full() {
                    Fault::Host
                } else {
                    Fault::Guest
                };
            }
            return Err(error.into());
        }
        let setup = &mut locked.state.setup;
        setup.identity = init.identity.or(setup.identity.take());
        setup.defaults = init.defaults.or(setup.defaults.take());
        Ok(())
    }

    async fn find_startable(&self, request: &Start) -> Result<Arc<Snapshot>> {
        let snapshot = self.snapshots.find(&request.snapshot)?;
        self.snapshots.check_suits(&snapshot, request.boot)?;
        self.snapshots
            .check_whole(
                format!("snapshot {}", request.snapshot),
                &snapshot.manifest,
                request.boot,
            )
            .await?;
        Ok(snapshot)
    }

    pub fn volume_mounts(&self, mounts: &[Mount<VolumeId>]) -> Result<Vec<VolumeMount>> {
        mounts
            .iter()
            .map(|it| Ok(self.volumes.mount(it)?))
            .collect()
    }

    /// Starts a guest and records it. After a failure nothing of the guest is left, and the sandbox is in `failed`.
    async fn launch(
        self: &Arc<Self>,
        locked: &mut LockedSandbox,
        snapshot: &Snapshot,
        boot: bool,
        init: Init,
        failed: Phase,
    ) -> Result<()> {
        let boot = boot || snapshot.manifest.memory.is_none();
        // With commands to run, the fault may as well be theirs.
        let is_only_restored = !boot && init.run.is_empty();
        // In a group the main service may have run its commands, though another never answered.
        let may_try_again = snapshot.manifest.group.is_none() || init.run.is_empty();
        let blame = |error| {
            if is_only_restored {
                suggest_without_memory(error)
            } else {
                error
            }
        };
        let launched = async {
            locked.state.phase = Phase::Running(self.start_guest(locked, snapshot, boot).await?);
            let initialized = locked.guest()?.initialize(init.clone()).await;
            match initialized {
                // A guest that never answered has done nothing, and its snapshot is unchanged.
                Err(error) if has_kind(&error, ErrorKind::NeverAnswered) && may_try_again => {
                    tracing::warn!(sandbox = %locked.sandbox.id, "starting a guest once more: {error:#}");
                    locked.leave(Phase::Stopped(error.to_string())).await?;
                    locked.state.phase =
                        Phase::Running(self.start_guest(locked, snapshot, boot).await?);
                    locked.guest()?.initialize(init).await.map_err(blame)?;
                }
                introduced => introduced.map_err(blame)?,
            }
            // Not before envd answers: a microVM takes its memory as it runs.
            locked.guest()?.reservation.started();
            self.save(locked).await
        };
        let launched = launched.await;
        let left = match &launched {
            Ok(()) => {
                *locked.sandbox.evicted_at.lock() = None;
                self.watch(locked);
                Ok(())
            }
            Err(error) if locked.sandbox.is_evicted() && has_kind(error, ErrorKind::Exhausted) => {
                locked.end_guest(failed).await
            }
            Err(_) => locked.leave(failed).await,
        };
        if let Err(error) = left {
            tracing::warn!(sandbox = %locked.sandbox.id, "cannot clear away a failed start: {error:#}");
        }
        launched
    }

    async fn start_guest(
        &self,
        locked: &LockedSandbox,
        snapshot: &Snapshot,
        boot: bool,
    ) -> Result<Guest> {
        let machine = locked.state.setup.machine;
        let reservation = self
            .reserve(snapshot, machine, boot, locked.sandbox.is_evicted())
            .await?;
        // A resume that is refused is tried again and again, and the sandbox is paused until one is not.
        if locked.sandbox.state() == State::Paused {
            locked.begin(State::Resuming);
        }
        Guest::start(self, locked, &snapshot.manifest, boot, reservation).await
    }
}
