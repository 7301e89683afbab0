//! Giving a sandbox a guest, by a start, a resume or a rollback, and changing one that runs.

use std::sync::Arc;

use aenv_backend::{Instance, Launch, VolumeMount};
use aenv_guest::Detach;
use aenv_model::{Error, ErrorKind, Fault, Mount, Remedy};
use aenv_node_api::{Configure, Resume, SandboxStatus, Start, State, VolumeId};
use aenv_wire::init::{Init, Wake};
use anyhow::Result;

use crate::error::{has_kind, suggest_without_memory};
use crate::guests::Guests;
use crate::journal::SANDBOXES;
use crate::sandbox::{Guest, LockedSandbox, Phase, Setup, StoredSandbox};
use crate::snapshots::Snapshot;

fn setup(request: &Start) -> Setup {
    Setup {
        machine: request.machine,
        network: request.network.clone(),
        mounts: request.mounts.clone(),
        identity: request.init.identity.clone(),
        defaults: request.init.defaults.clone(),
        owner: request.owner.clone(),
    }
}

/// For a guest that has been stopped for a moment, or whose volumes have changed.
pub fn wake(instance: &dyn Instance) -> Init {
    Init {
        wake: Some(Wake {
            entropy: rand::random(),
            ..instance.wake()
        }),
        ..Init::default()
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
        if let Some(network) = request.network {
            locked.guest()?.launch.net.set_policy(&network).await?;
            locked.state.setup.network = network;
        }
        if let Some(mounts) = request.mounts {
            let guest = locked.guest()?;
            let volumes = self.volume_mounts(&mounts)?;
            guest.instance.set_mounts(volumes.clone()).await?;
            guest.launch.mounts = volumes;
            init.get_or_insert_default().wake = wake(&*guest.instance).wake;
            locked.state.setup.mounts = mounts;
        }
        let Some(init) = init else { return Ok(()) };
        if let Some(identity) = &init.identity {
            locked
                .guest()?
                .instance
                .set_hostname(&identity.hostname)
                .await?;
        }
        if let Err(mut error) = locked.sandbox.link.init(&init).await {
            // An `on-fork` command failed, which one may for lack of room on the host.
            if error.kind == ErrorKind::Invalid {
                let usage = locked.guest()?.instance.usage().await;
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
        let locate = |Mount { volume, path }: &Mount<VolumeId>| {
            Ok(VolumeMount {
                volume: volume.clone(),
                directory: self.volumes.path(volume)?,
                path: path.clone(),
            })
        };
        mounts.iter().map(locate).collect()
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
        let blame = |error| {
            if is_only_restored {
                suggest_without_memory(error)
            } else {
                error
            }
        };
        let launched = async {
            locked.state.phase = Phase::Running(self.start_guest(locked, snapshot, boot).await?);
            match initialize_guest(locked, init.clone()).await {
                // A guest that never answered has done nothing, and its snapshot is unchanged.
                Err(error) if has_kind(&error, ErrorKind::NeverAnswered) => {
                    tracing::warn!(sandbox = %locked.sandbox.id, "starting a guest once more: {error:#}");
                    locked.leave(Phase::Stopped(error.to_string())).await?;
                    locked.state.phase =
                        Phase::Running(self.start_guest(locked, snapshot, boot).await?);
                    initialize_guest(locked, init).await.map_err(blame)?;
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
        let id = &locked.sandbox.id;
        let setup = &locked.state.setup;
        let mounts = self.volume_mounts(&setup.mounts)?;
        let reservation = self
            .reserve(snapshot, setup.machine, boot, locked.sandbox.is_evicted())
            .await?;
        // A resume that is refused is tried again and again, and the sandbox is paused until one is not.
        if locked.sandbox.state() == State::Paused {
            locked.begin(State::Resuming);
        }
        let net = Arc::new(self.host.networks.acquire(id, &setup.network).await?);
        let launch = Launch {
            sandbox: id.clone(),
            manifest: snapshot.manifest.clone(),
            machine: setup.machine,
            net,
            mounts,
        };
        let started = match boot {
            true => self.backend.boot(launch.clone()).await,
            false => self
                .backend
                .restore(launch.clone())
                .await
                .map_err(suggest_without_memory),
        };
        match started {
            Ok(instance) => {
                let stored = self.snapshots.storage.hold(instance.holds());
                Ok(Guest {
                    stored,
                    instance,
                    launch,
                    reservation,
                    watcher: None,
                })
            }
            Err(error) => {
                let _ = launch.net.release().await;
                Err(error)
            }
        }
    }
}

async fn initialize_guest(locked: &mut LockedSandbox, mut init: Init) -> Result<()> {
    let link = locked.sandbox.link.clone();
    let instance = &*locked.guest()?.instance;
    if let Some(identity) = &init.identity {
        instance.set_hostname(&identity.hostname).await?;
    }
    init.wake = wake(instance).wake.map(|wake| Wake {
        nameservers: vec![aenv_net::NAMESERVER],
        ..wake
    });
    tokio::select! {
        biased;
        cause = instance.exited() => Err(aenv_backend::program_error(format!("the sandbox stopped as it started: {cause}"), &cause)),
        attached = link.attach(instance.dialer(), &init) => Ok(attached?),
    }
}
