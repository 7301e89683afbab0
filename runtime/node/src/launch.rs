//! Giving a sandbox a guest, by a start, a resume or a rollback, and changing one that runs.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use aenv_backend::{Instance, Launch, VolumeMount};
use aenv_guest::Detach;
use aenv_node_api::{Configure, Error, ErrorKind, Fault, Mount, Remedy, Resume, Start, State};
use aenv_wire::init::{Init, Wake};
use anyhow::{Result, anyhow};

use crate::Shared;
use crate::error::{blame_memory, lacks_room, refuse};
use crate::eviction::Eviction;
use crate::journal::SANDBOXES;
use crate::sandbox::{Guest, Phase, Record, Sandbox, Setup, Turn};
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
    Init { wake: Some(Wake { entropy: rand::random(), ..instance.wake() }), ..Init::default() }
}

impl Shared {
    pub(crate) async fn start(self: &Arc<Self>, request: Start) -> Result<()> {
        if request.is_spare && self.all().iter().any(|sandbox| sandbox.is_evicted()) {
            let message = "the host is full: sandboxes are paused for lack of memory, and they come first";
            return Err(Error::new(ErrorKind::Exhausted, message).with_remedy(Remedy::Wait).into());
        }
        let snapshot = self.find_startable(&request).await?;
        let id = &request.sandbox;
        let mut turn = Sandbox::create(id.clone(), setup(&request));
        match self.sandboxes.write().entry(id.clone()) {
            Entry::Occupied(_) => return Err(refuse(ErrorKind::Conflict, format!("there already is a sandbox {id}"))),
            Entry::Vacant(place) => place.insert(turn.sandbox.clone()),
        };
        let failed = Phase::Stopped("it did not start".into());
        let launched = self.launch(&mut turn, &snapshot, request.boot, request.init, failed).await;
        if launched.is_err() {
            self.sandboxes.write().remove(id);
        }
        launched
    }

    pub(crate) async fn resume(self: &Arc<Self>, request: Resume) -> Result<()> {
        let mut turn = self.turn(&request.sandbox).await?;
        let eviction = *turn.sandbox.eviction.lock();
        match eviction {
            Eviction::Back => return Ok(()),
            Eviction::Out { .. } if request.boot => turn.sandbox.detach(Detach::Paused),
            Eviction::Out { .. } => return self.wake_if_evicted(&mut turn).await,
            Eviction::None => {}
        }
        self.resume_paused(&mut turn, request).await
    }

    pub(crate) async fn resume_paused(self: &Arc<Self>, turn: &mut Turn, request: Resume) -> Result<()> {
        let (snapshot, own) = match &turn.life.phase {
            Phase::Paused { snapshot, own } => (snapshot.clone(), *own),
            _ => {
                turn.guest()?;
                return Err(refuse(ErrorKind::Conflict, format!("sandbox {} is already running", request.sandbox)));
            }
        };
        // One that was evicted is tried again and again, and is paused until that works.
        if !turn.sandbox.is_evicted() {
            turn.show(State::Resuming);
        }
        let subject = format!("the snapshot of sandbox {}", request.sandbox);
        if let Err(error) = self.check_whole(subject, &snapshot.manifest, request.boot).await {
            turn.sandbox.detach(Detach::Paused);
            return Err(error);
        }
        let Setup { machine, identity, defaults, .. } = turn.life.setup.clone();
        let remembers = own && !request.boot && snapshot.manifest.memory.is_some();
        let init = if remembers { Init::default() } else { Init { identity, defaults, ..Init::default() } };
        turn.life.setup.machine = request.machine.unwrap_or(machine);
        let failed = Phase::Paused { snapshot: snapshot.clone(), own };
        let launched = self.launch(turn, &snapshot, request.boot, init, failed).await;
        if launched.is_err() {
            turn.life.setup.machine = machine;
        }
        launched
    }

    /// The sandbox is first paused at the snapshot, so a failure or a crash leaves it there, for a resume to carry on.
    pub(crate) async fn rollback(self: &Arc<Self>, request: Start) -> Result<()> {
        let snapshot = self.find_startable(&request).await?;
        let mut turn = self.turn(&request.sandbox).await?;
        turn.show(State::Resuming);
        let paused = || Phase::Paused { snapshot: snapshot.clone(), own: false };
        let record = Record { setup: setup(&request), phase: paused().stored() };
        self.journal.save(SANDBOXES, request.sandbox.as_str(), &record).await?;
        turn.life.setup = record.setup;
        self.leave(&mut turn, paused()).await?;
        self.launch(&mut turn, &snapshot, request.boot, request.init, paused()).await
    }

    pub(crate) async fn configure(self: &Arc<Self>, request: Configure) -> Result<()> {
        let mut turn = self.turn(&request.sandbox).await?;
        self.wake_if_evicted(&mut turn).await?;
        turn.guest()?;
        let changed = self.change(&mut turn, request).await;
        // Whatever was done before a failure stands.
        let saved = self.save(&turn).await;
        changed.and(saved)
    }

    async fn change(&self, turn: &mut Turn, request: Configure) -> Result<()> {
        let mut init = request.init;
        if let Some(network) = request.network {
            turn.guest()?.launch.net.set_policy(&network).await?;
            turn.life.setup.network = network;
        }
        if let Some(mounts) = request.mounts {
            let guest = turn.guest()?;
            let volumes = self.volume_mounts(&mounts)?;
            guest.instance.set_mounts(volumes.clone()).await?;
            guest.launch.mounts = volumes;
            init.get_or_insert_default().wake = wake(&*guest.instance).wake;
            turn.life.setup.mounts = mounts;
        }
        let Some(init) = init else { return Ok(()) };
        if let Some(identity) = &init.identity {
            turn.guest()?.instance.set_hostname(&identity.hostname).await?;
        }
        if let Err(mut error) = turn.sandbox.link.init(&init).await {
            // An `on-fork` command failed, which one may for lack of room on the host.
            if error.kind == ErrorKind::Invalid {
                let was_refused = turn.guest()?.instance.usage().await.is_some_and(|usage| usage.limits_hit.host_disk);
                error.fault = if was_refused || self.admission.is_disk_full() { Fault::Host } else { Fault::Guest };
            }
            return Err(error.into());
        }
        let setup = &mut turn.life.setup;
        setup.identity = init.identity.or(setup.identity.take());
        setup.defaults = init.defaults.or(setup.defaults.take());
        Ok(())
    }

    async fn find_startable(&self, request: &Start) -> Result<Arc<Snapshot>> {
        let snapshot = self.find_snapshot(&request.snapshot)?;
        self.check_backend(&snapshot)?;
        self.check_platform(&snapshot, request.boot)?;
        self.check_whole(format!("snapshot {}", request.snapshot), &snapshot.manifest, request.boot).await?;
        Ok(snapshot)
    }

    fn check_platform(&self, snapshot: &Snapshot, boot: bool) -> Result<()> {
        let captured = snapshot.manifest.memory.as_ref().filter(|_| !boot).and_then(|memory| memory.platform.as_ref());
        let Some(why) = captured.and_then(|captured| self.platform.mismatch(captured)) else { return Ok(()) };
        let message = format!("its memory cannot be restored, as this host {why}: use another, or build it again");
        Err(blame_memory(refuse(ErrorKind::Invalid, message)))
    }

    fn check_backend(&self, snapshot: &Snapshot) -> Result<()> {
        let ours = self.info.backend;
        let Some(theirs) = snapshot.manifest.backend.filter(|backend| *backend != ours) else { return Ok(()) };
        let message = format!(
            "the {theirs} backend captured this, and this server runs the {ours} backend: build it again, or serve with \
             `--backend {theirs}`"
        );
        Err(refuse(ErrorKind::Invalid, message))
    }

    pub(crate) fn volume_mounts(&self, mounts: &[Mount]) -> Result<Vec<VolumeMount>> {
        let locate = |Mount { volume, path }: &Mount| {
            Ok(VolumeMount { volume: volume.clone(), directory: self.volumes.path(volume)?, path: path.clone() })
        };
        mounts.iter().map(locate).collect()
    }

    /// Starts a guest and records it. After a failure nothing of the guest is left, and the sandbox is in `failed`.
    async fn launch(
        self: &Arc<Self>,
        turn: &mut Turn,
        snapshot: &Snapshot,
        boot: bool,
        init: Init,
        failed: Phase,
    ) -> Result<()> {
        let boot = boot || snapshot.manifest.memory.is_none();
        // With commands to run, the fault may as well be theirs.
        let is_only_restored = !boot && init.run.is_empty();
        let blame = |error| if is_only_restored { blame_memory(error) } else { error };
        let launched = async {
            self.check_backend(snapshot)?;
            self.check_platform(snapshot, boot)?;
            turn.life.phase = Phase::Running(self.start_guest(turn, snapshot, boot).await?);
            match self.introduce(turn, init.clone()).await {
                // A guest that never answered has done nothing, and its snapshot is unchanged.
                Err(error)
                    if error
                        .downcast_ref::<aenv_node_api::Error>()
                        .is_some_and(|it| it.kind == ErrorKind::NeverAnswered) =>
                {
                    tracing::warn!(sandbox = %turn.sandbox.id, "starting a guest once more: {error:#}");
                    self.leave(turn, Phase::Stopped(error.to_string())).await?;
                    turn.life.phase = Phase::Running(self.start_guest(turn, snapshot, boot).await?);
                    self.introduce(turn, init).await.map_err(blame)?;
                }
                introduced => introduced.map_err(blame)?,
            }
            // Not before envd answers: a microVM takes its memory as it runs.
            turn.guest()?.ticket.started();
            self.save(turn).await
        };
        let launched = launched.await;
        let left = match &launched {
            Ok(()) => {
                self.watch(turn);
                Ok(())
            }
            Err(error) if turn.sandbox.is_evicted() && lacks_room(error) => self.end_guest(turn, failed).await,
            Err(_) => self.leave(turn, failed).await,
        };
        if let Err(error) = left {
            tracing::warn!(sandbox = %turn.sandbox.id, "cannot clear away a failed start: {error:#}");
        }
        launched
    }

    async fn start_guest(&self, turn: &Turn, snapshot: &Snapshot, boot: bool) -> Result<Guest> {
        let (id, setup) = (&turn.sandbox.id, &turn.life.setup);
        let mounts = self.volume_mounts(&setup.mounts)?;
        let ticket = self.reserve(snapshot, setup.machine, boot, turn.sandbox.is_evicted()).await?;
        let net = Arc::new(self.host.networks.acquire(id, &setup.network).await?);
        let launch =
            Launch { sandbox: id.clone(), manifest: snapshot.manifest.clone(), machine: setup.machine, net, mounts };
        let started = match boot {
            true => self.backend.boot(launch.clone()).await,
            false => self.backend.restore(launch.clone()).await.map_err(blame_memory),
        };
        match started {
            Ok(instance) => {
                Ok(Guest { lease: self.storage.hold(instance.holds()), instance, launch, ticket, watcher: None })
            }
            Err(error) => {
                let _ = launch.net.release().await;
                Err(error)
            }
        }
    }

    async fn introduce(&self, turn: &mut Turn, mut init: Init) -> Result<()> {
        let link = turn.sandbox.link.clone();
        let instance = &*turn.guest()?.instance;
        if let Some(identity) = &init.identity {
            instance.set_hostname(&identity.hostname).await?;
        }
        init.wake = wake(instance).wake.map(|wake| Wake { nameservers: vec![aenv_net::NAMESERVER], ..wake });
        tokio::select! {
            biased;
            cause = instance.exited() => Err(anyhow!("the sandbox stopped as it started: {cause}")),
            attached = link.attach(instance.dialer(), &init) => Ok(attached?),
        }
    }
}
