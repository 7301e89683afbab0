//! Creating and forking: one snapshot, and a start or a claim for each child.

use std::sync::Arc;

use aenv_node_api::{BackendKind, CaptureKind, Machine, SandboxId, Start, State};
use chrono::Utc;
use futures::future::join_all;

use super::launch::Hooks;
use super::{Launch, Position, Purpose, Request, Sandbox, Slot, Slots, Turn, child_seed};
use crate::names::Resolved;
use crate::{Control, Error, ErrorKind, Held, Lifecycle, OnTimeout, Result, Target, VolumeMount, metrics, random_hex};

/// The most children of one call.
pub const MAX_FORKS: u32 = 10_000;

/// What children come from.
struct Source {
    resolved: Resolved,
    parent: Option<Arc<Sandbox>>,
}

/// A child that has its place in the table and is yet to start.
struct Child {
    turn: Turn,
    launch: Launch,
    spare: Option<Launch>,
}

enum Entered {
    Children(Vec<Child>),
    /// An earlier request had the same idempotency key.
    Repeat(Arc<Slot>),
}

impl Control {
    /// Starts one sandbox from a name.
    pub async fn create(&self, project: &str, reference: &str, request: Request) -> Result<Sandbox> {
        check_request(1, &request)?;
        let source = Source { resolved: self.resolve_named(project, reference).await?, parent: None };
        let child = self.spawn(project, source, 1, request).await?.pop();
        child.unwrap_or_else(|| Err(Error::invalid("the request names no child")))
    }

    /// Starts children of a name or of a sandbox. An error means that none was tried.
    pub async fn fork(
        &self,
        project: &str,
        source: &str,
        count: u32,
        request: Request,
    ) -> Result<Vec<Result<Sandbox>>> {
        if let Ok(id) = source.parse::<SandboxId>()
            && self.sandbox(project, &id).is_ok()
        {
            return self.fork_sandbox(project, &id, count, request).await;
        }
        check_request(count, &request)?;
        let resolved =
            self.resolve_named(project, source).await.map_err(|error| match self.entry(project, source) {
                None if error.message.starts_with("template ") && error.kind == ErrorKind::NotFound => {
                    Error::not_found(format!(
                        "{source:?} does not exist in project {project:?} as a template, snapshot, pool or sandbox"
                    ))
                }
                _ => error,
            })?;
        self.spawn(project, Source { resolved, parent: None }, count, request).await
    }

    /// Starts children of a snapshot that the caller has already found.
    pub async fn fork_target(
        &self,
        project: &str,
        source_name: &str,
        target: Held,
        count: u32,
        request: Request,
    ) -> Result<Vec<Result<Sandbox>>> {
        check_request(count, &request)?;
        let template_id = self.template_id(project, self.entry(project, source_name).as_deref(), source_name);
        let resolved = Resolved { name: source_name.to_owned(), template_id, held: target };
        self.spawn(project, Source { resolved, parent: None }, count, request).await
    }

    /// The parent stays running or paused, with its id and its timeout.
    pub async fn fork_sandbox(
        &self,
        project: &str,
        id: &SandboxId,
        count: u32,
        request: Request,
    ) -> Result<Vec<Result<Sandbox>>> {
        check_request(count, &request)?;
        self.operate(project, id, move |this, turn| async move {
            let parent = turn.get();
            this.check_room(&this.inner.sandboxes.0.read(), &parent.project, None, count as usize)?;
            let held =
                this.capture(&turn, if request.boot { CaptureKind::DiskFork } else { CaptureKind::Fork }).await?;
            drop(turn);
            let project = parent.project.clone();
            let resolved = Resolved { name: parent.template.clone(), template_id: parent.template_id.clone(), held };
            this.start_children(&project, Source { resolved, parent: Some(parent) }, count, request).await
        })
        .await
    }

    async fn spawn(&self, project: &str, source: Source, count: u32, request: Request) -> Result<Vec<Result<Sandbox>>> {
        let (this, project) = (self.clone(), project.to_owned());
        self.detach(async move { this.start_children(&project, source, count, request).await }).await
    }

    async fn start_children(
        &self,
        project: &str,
        source: Source,
        count: u32,
        request: Request,
    ) -> Result<Vec<Result<Sandbox>>> {
        let target = self.requested_target(project, &source.resolved.held.target, &request).await?;
        let children = loop {
            match self.enter(project, &source, &target, count, &request)? {
                Entered::Children(children) => break children,
                Entered::Repeat(slot) => {
                    let first = slot.turn().await.get();
                    if first.idempotency != request.idempotency {
                        return Err(Error::conflict("this idempotency key was used for a different request"));
                    }
                    if first.state != State::Stopped {
                        return Ok(vec![Ok(Sandbox::clone(&first))]);
                    }
                }
            }
        };
        Ok(self.hand_out(project, children, &target, request.boot).await)
    }

    /// The source's target with the request applied.
    async fn requested_target(&self, project: &str, source: &Target, request: &Request) -> Result<Target> {
        let mut target = source.clone();
        let profile = &mut target.profile;
        profile.machine = resized(profile.machine, request.cpus, request.memory_mib)?;
        if request.boot {
            profile.drop_processes();
        } else if profile.machine != source.profile.machine
            && self.node_info().backend == BackendKind::Firecracker
            && let Some(captured) = self.node().snapshot(source.snapshot.clone()).await?.memory
        {
            return Err(Error::invalid(format!(
                "this snapshot's memory needs a microVM with {} CPUs and {} MiB: build a template of the size that you \
                 want, or take the snapshot without memory",
                captured.cpus, captured.memory_mib
            )));
        }
        profile.defaults.env.extend(request.env.clone());
        if let Some(egress) = &request.egress {
            profile.network.requested = egress.rules();
        }
        for VolumeMount { volume, path } in &request.mounts {
            let volume = self.volume(project, volume).map_or_else(|| volume.clone(), |volume| volume.name.clone());
            profile.mounts.retain(|mount| mount.path != *path);
            profile.mounts.push(VolumeMount { volume, path: path.clone() });
        }
        Ok(target)
    }

    /// Checks the limits, takes warm spares and enters the children in the table, all in one step.
    fn enter(&self, project: &str, source: &Source, target: &Target, count: u32, request: &Request) -> Result<Entered> {
        let indexes = request.indexes.clone().unwrap_or_else(|| (0..count).collect());
        let mut slots = self.inner.sandboxes.0.write();
        self.check_profile(project, &target.profile)?;
        let mounts = self.mounts(project, &target.profile.mounts)?;
        if let Some(idempotency) = &request.idempotency {
            let repeats = |sandbox: &Sandbox| {
                let same_key = sandbox.idempotency.as_ref().is_some_and(|other| other.key == idempotency.key);
                same_key && sandbox.project == project && sandbox.state != State::Stopped
            };
            if let Some(slot) = slots.values().find(|slot| repeats(&slot.get())) {
                return Ok(Entered::Repeat(slot.clone()));
            }
        }
        let pool = self.choose_pool(&slots, project, source, indexes.len())?;

        let seed = request.seed.or((count > 1).then(rand::random));
        let created_at = Utc::now();
        let children = indexes.into_iter().filter_map(|index| {
            let position = seed.map(|seed| Position { index, count, seed: child_seed(seed, index) });
            let spare = if request.boot { None } else { self.take_spare(project, target, pool.as_deref()) };
            metrics::looked_up("pool", spare.is_some());
            let template_id = &source.resolved.template_id;
            let launch = Launch::new(&target.profile, mounts.clone(), template_id, position, spare.as_ref());
            let record = new_record(project, source, target, request, &launch);
            let slot = Slot::new(Sandbox { pool: pool.clone(), created_at, ..record });
            slots.insert(launch.id.clone(), slot.clone());
            self.inner.unlisted.remove(&launch.id, Purpose::Spare);
            Some(Child { turn: slot.try_turn()?, launch, spare })
        });
        Ok(Entered::Children(children.collect()))
    }

    /// The pool that is asked for by name, or else the first pool of that name that has room.
    fn choose_pool(&self, slots: &Slots, project: &str, source: &Source, count: usize) -> Result<Option<String>> {
        let name = &source.resolved.name;
        let mut pools =
            self.pool_specs(project, |pool, spec| source.parent.is_none() && (pool == name || spec.from == *name));
        if pools.contains_key(name) {
            pools.retain(|pool, _| pool == name);
        }
        let mut outcome = self.check_room(slots, project, None, count).map(|()| None);
        for pool in pools.into_keys() {
            outcome = self.check_room(slots, project, Some(&pool), count).map(|()| Some(pool));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Starts children side by side. Their clocks start together, so that none times out while a sibling is starting.
    async fn hand_out(&self, project: &str, children: Vec<Child>, target: &Target, boot: bool) -> Vec<Result<Sandbox>> {
        let room = &self.displace_spares(project).await;
        let launches = children.into_iter().map(|Child { turn, launch, spare }| async move {
            let request = Start { boot, ..launch.request(project, &target.snapshot, &target.profile) };
            let launched = match room {
                Ok(()) => self.launch(project, &launch, request, spare, Hooks::of(&target.profile)).await,
                Err(error) => Err(error.clone()),
            };
            match launched {
                Ok(()) => Ok(turn),
                Err(error) => {
                    self.withdraw(&turn);
                    Err(error.with_way_out("fork"))
                }
            }
        });
        let launched = join_all(launches).await;
        let started: Vec<_> = launched.iter().flatten().collect();
        for turn in &started {
            turn.slot.touch();
            turn.update(|sandbox| {
                sandbox.state = State::Running;
                sandbox.begin_run(None);
            });
        }
        let saved = self.save_all(&started).await;
        if saved.is_err() {
            for turn in started {
                self.withdraw(turn);
                self.discard(&turn.get().id).await;
            }
        }
        launched
            .into_iter()
            .map(|turn| turn.and_then(|turn| saved.clone().map(|()| Sandbox::clone(&turn.get()))))
            .collect()
    }

    fn withdraw(&self, turn: &Turn) {
        turn.set_state(State::Stopped);
        self.inner.sandboxes.0.write().remove(&turn.get().id);
        self.inner.pools.notify();
    }
}

fn new_record(project: &str, source: &Source, target: &Target, request: &Request, launch: &Launch) -> Sandbox {
    let parent = source.parent.as_deref();
    let profile = target.profile.clone();
    let mut labels = parent.map_or(&profile.labels, |parent| &parent.labels).clone();
    labels.extend(request.labels.clone());
    let mut env = parent.map(|parent| parent.env.clone()).unwrap_or_default();
    env.extend(request.env.clone());
    let mut requested_mounts = parent.map(|parent| parent.requested_mounts.clone()).unwrap_or_default();
    requested_mounts.extend(request.mounts.iter().map(|mount| mount.path.clone()));
    let lifecycle = Lifecycle {
        timeout: request.timeout.or(profile.timeouts.default).or(request.fallback_timeout),
        ..request.lifecycle.or(parent.map(|parent| parent.lifecycle)).unwrap_or_default()
    };
    let now = Utc::now();
    Sandbox {
        id: launch.id.clone(),
        project: project.to_owned(),
        state: State::Creating,
        source: parent.map_or_else(|| source.resolved.name.clone(), |parent| parent.id.to_string()),
        template: source.resolved.name.clone(),
        template_id: source.resolved.template_id.clone(),
        pool: None,
        owner: request.owner.clone(),
        index: launch.position.index,
        count: launch.position.count,
        seed: launch.position.seed,
        machine_id: launch.machine_id.clone(),
        access_token: random_hex::<24>(),
        traffic_token: random_hex::<24>(),
        profile,
        env,
        requested_mounts,
        labels,
        lifecycle,
        ingress: request.ingress.clone().or(parent.map(|parent| parent.ingress.clone())).unwrap_or_default(),
        internet_access: match &request.egress {
            Some(egress) => egress.internet_access,
            None => parent.and_then(|parent| parent.internet_access),
        },
        idempotency: request.idempotency.clone(),
        created_at: now,
        started_at: now,
        ends_at: None,
        halted_at: None,
        has_memory: true,
        parked: false,
        cause: None,
        events: Vec::new(),
        epoch: 0,
    }
}

pub(super) fn resized(machine: Machine, cpus: Option<u32>, memory_mib: Option<u64>) -> Result<Machine> {
    if let Some(cpus) = cpus.filter(|cpus| !(1..=1024).contains(cpus)) {
        return Err(Error::invalid(format!("a sandbox has 1 to 1024 CPUs, not {cpus}")));
    }
    if let Some(memory) = memory_mib.filter(|memory| !(32..=1 << 24).contains(memory)) {
        return Err(Error::invalid(format!("a sandbox has 32 MiB to 16 TiB of memory, not {memory} MiB")));
    }
    Ok(Machine { cpus: cpus.unwrap_or(machine.cpus), memory_mib: memory_mib.unwrap_or(machine.memory_mib), ..machine })
}

fn check_request(count: u32, request: &Request) -> Result<()> {
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Error::invalid(format!("the count must be 1 to {MAX_FORKS}, not {count}")));
    }
    if let Some(index) = request.indexes.iter().flatten().find(|index| **index >= count) {
        return Err(Error::invalid(format!("a fork of {count} has no child {index}")));
    }
    for (name, value) in &request.env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!(
                "variable {name:?}: a name cannot be empty or hold '=', nor either a NUL"
            )));
        }
    }
    for (position, VolumeMount { path, .. }) in request.mounts.iter().enumerate() {
        let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
        if !path.strip_prefix('/').is_some_and(|rest| rest.trim_end_matches('/').split('/').all(plain)) {
            return Err(Error::invalid(format!("cannot mount at {path:?}: give an absolute path, such as /mnt/data")));
        }
        if request.mounts[..position].iter().any(|earlier| earlier.path == *path) {
            return Err(Error::invalid(format!("two volumes are mounted at {path:?}")));
        }
    }
    if request.lifecycle.is_some_and(|lifecycle| lifecycle.auto_resume && lifecycle.on_timeout == OnTimeout::PauseFiles)
    {
        return Err(Error::invalid("auto-resume needs a pause that keeps memory"));
    }
    Ok(())
}
