//! A node that keeps its sandboxes in memory, records what it is asked, and goes wrong when a test says so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{BackendKind, Error, ErrorKind, Machine, NetworkPolicy, Project, Remedy, Result};
use aenv_node_api::*;
use aenv_wire::init::Init;
use async_trait::async_trait;
use axum::body::Body;
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::{RwLock, mpsc, oneshot};
use tokio::time::sleep;

pub const PARALLELISM: usize = 2;
/// The memory that each guest uses.
pub const GUEST_MIB: u64 = 10;

#[derive(Clone)]
pub struct Guest {
    pub status: SandboxStatus,
    pub owner: Project,
    pub snapshot: SnapshotId,
    pub hostname: String,
    pub machine_id: String,
    pub env: BTreeMap<String, String>,
    pub network: NetworkPolicy,
    /// The variables that each hook saw.
    pub hook_runs: Vec<BTreeMap<String, String>>,
    pub configured: usize,
    pub rehearsals: usize,
    /// A kill has been asked for, which may have stalled or failed.
    pub is_unwanted: bool,
}

impl Guest {
    fn new(request: &Start) -> Self {
        let status = SandboxStatus {
            id: request.sandbox.clone(),
            version: 0,
            reported_state: State::Creating,
            passed: None,
            machine: request.machine,
            has_memory: true,
            is_evicted: false,
            is_lost: false,
            cause: None,
            limits_hit: LimitsHit::default(),
            services: Vec::new(),
        };
        Self {
            status,
            owner: request.owner.clone(),
            snapshot: request.snapshot.clone(),
            hostname: String::new(),
            machine_id: String::new(),
            env: BTreeMap::new(),
            network: request.network.clone(),
            hook_runs: Vec::new(),
            configured: 0,
            rehearsals: 0,
            is_unwanted: false,
        }
    }

    fn init(&mut self, init: Init) -> Result<()> {
        if let Some(identity) = init.identity {
            self.hostname = identity.hostname;
            self.machine_id = identity.machine_id;
        }
        if let Some(defaults) = init.defaults {
            self.env = defaults.env;
        }
        for hook in init.run {
            if hook.command.strip_prefix("fail in child ") == Some(&self.env["AENV_FORK_INDEX"]) {
                return Err(Error::guest("on-fork exited with 1"));
            }
            self.hook_runs.push(self.env.clone());
        }
        Ok(())
    }
}

/// What goes wrong with one call.
#[derive(Default)]
struct Mishap {
    stall_before: Duration,
    refusal: Option<Error>,
    stall_after: Duration,
    loses_answer: bool,
    /// The stream tells of it only after a later call.
    delays_stream: bool,
}

impl Mishap {
    fn draw(chance: &mut StdRng, call: &Call) -> Self {
        let needs_room = matches!(call, Call::Start(_) | Call::Resume(_) | Call::Rollback(_));
        let remedies = [
            None,
            Some(Remedy::Wait),
            Some(Remedy::Evict),
            Some(Remedy::Free {
                memory_mib: 2 * GUEST_MIB,
            }),
        ];
        let mut mishap = Self::default();
        match chance.random_range(0..100) {
            0..5 => mishap.refusal = Some(Error::internal("the node failed")),
            5..11 => mishap.loses_answer = true,
            11..23 if needs_room => {
                mishap.refusal = Some(full(remedies[chance.random_range(0..remedies.len())]))
            }
            23..35 => mishap.stall_before = Duration::from_millis(chance.random_range(1..12)),
            35..47 => mishap.stall_after = Duration::from_millis(chance.random_range(1..12)),
            47..70 => mishap.delays_stream = true,
            _ => {}
        }
        mishap
    }
}

#[derive(Default)]
pub struct World {
    pub guests: BTreeMap<SandboxId, Guest>,
    pub snapshots: BTreeMap<SnapshotId, Option<Machine>>,
    pub volumes: BTreeSet<VolumeId>,
    /// The snapshot of every start that was asked for, in order.
    pub starts: Vec<SnapshotId>,
    pub starting: usize,
    pub most_starting: usize,
    pub fail_starts: bool,
    pub fail_kills: bool,
    /// The host is full with this many.
    pub capacity: Option<usize>,
    pub most_guests: usize,
    /// The most that each owner had, as [`Self::active`] counts them, at the moments when it got one more.
    pub peaks: BTreeMap<Project, usize>,
    /// Starts of these are refused, with this remedy.
    pub refused: BTreeMap<SnapshotId, Option<Remedy>>,
    pub configure_delay: Duration,
    pub fail_memory_pauses: bool,
    /// With this, calls go wrong at random.
    pub chance: Option<StdRng>,
    pub open_calls: usize,
    /// The snapshots whose deletion was refused.
    pub undeleted: BTreeSet<SnapshotId>,
    /// Calls that control must never make.
    pub mistakes: Vec<String>,
    /// Pauses of what was paused, and resumes of what was running.
    pub needless_calls: usize,
    last_version: u64,
    untold: Vec<SandboxStatus>,
    listeners: Listeners,
    shortages: Option<mpsc::UnboundedSender<oneshot::Sender<bool>>>,
}

impl World {
    /// How many of an owner's sandboxes have a guest or are evicted, apart from those that are being killed.
    pub fn active(&self, owner: &Project) -> usize {
        let guests = self.guests.values().filter(|guest| guest.owner == *owner);
        guests
            .filter(|guest| guest.status.is_active() && !guest.is_unwanted)
            .count()
    }

    /// Brings the stream up to date.
    pub fn tell(&mut self) {
        for status in std::mem::take(&mut self.untold) {
            self.listeners.tell(&status);
        }
    }

    fn guest(&mut self, id: &SandboxId) -> Result<&mut Guest> {
        self.guests.get_mut(id).ok_or_else(not_found)
    }

    fn status(&mut self, id: &SandboxId) -> Result<SandboxStatus> {
        Ok(self.guest(id)?.status.clone())
    }

    fn unstopped(&mut self, id: &SandboxId) -> Result<SandboxStatus> {
        let status = Some(self.status(id)?).filter(|status| status.state() != State::Stopped);
        status.ok_or_else(|| Error::new(ErrorKind::NotRunning, "it has stopped"))
    }

    fn show(
        &mut self,
        id: &SandboxId,
        state: State,
        change: impl FnOnce(&mut SandboxStatus),
    ) -> SandboxStatus {
        self.last_version += 1;
        let guest = self.guests.get_mut(id).unwrap();
        let before = guest.status.state();
        let passed = (before.is_passing() && before != state).then_some((before, Duration::ZERO));
        let old = guest.status.clone();
        guest.status = SandboxStatus {
            version: self.last_version,
            reported_state: state,
            passed,
            is_evicted: false,
            cause: None,
            ..old
        };
        change(&mut guest.status);
        let status = guest.status.clone();
        let owner = guest.owner.clone();
        if matches!(state, State::Creating | State::Resuming) {
            let active = self.active(&owner);
            let peak = self.peaks.entry(owner).or_default();
            *peak = active.max(*peak);
        }
        self.untold.push(status.clone());
        status
    }

    fn run_after(&mut self, id: &SandboxId, passing: State) -> SandboxStatus {
        self.show(id, passing, |_| {});
        self.show(id, State::Running, |status| status.has_memory = true)
    }

    fn start(&mut self, request: Start) -> Result<SandboxStatus> {
        if self.fail_starts {
            return Err(Error::internal("the disk is full"));
        }
        if let Some(remedy) = self.refused.get(&request.snapshot) {
            return Err(full(*remedy));
        }
        if self
            .capacity
            .is_some_and(|capacity| self.guests.len() >= capacity)
        {
            return Err(full(Some(Remedy::Evict)));
        }
        if self.guests.contains_key(&request.sandbox) {
            return Err(self.mistake("an id was started twice"));
        }
        let guest = self.launch(&request)?;
        self.guests.insert(request.sandbox.clone(), guest);
        self.most_guests = self.most_guests.max(self.guests.len());
        Ok(self.run_after(&request.sandbox, State::Creating))
    }

    fn launch(&mut self, request: &Start) -> Result<Guest> {
        if !self.snapshots.contains_key(&request.snapshot) {
            return Err(self.mistake("a snapshot was deleted before its start"));
        }
        if !request
            .mounts
            .iter()
            .all(|mount| self.volumes.contains(&mount.volume))
        {
            return Err(not_found());
        }
        let mut guest = Guest::new(request);
        guest.init(request.init.clone())?;
        Ok(guest)
    }

    fn rollback(&mut self, request: Start) -> Result<SandboxStatus> {
        let status = SandboxStatus {
            machine: request.machine,
            ..self.status(&request.sandbox)?
        };
        let guest = Guest {
            status,
            ..self.launch(&request)?
        };
        self.guests.insert(request.sandbox.clone(), guest);
        Ok(self.run_after(&request.sandbox, State::Resuming))
    }

    fn configure(&mut self, request: Configure) -> Result<SandboxStatus> {
        let id = &request.sandbox;
        if self.unstopped(id)?.is_evicted {
            self.run_after(id, State::Resuming);
        }
        let guest = self.guest(id)?;
        if guest.status.state() == State::Paused {
            return Err(Error::new(ErrorKind::NotRunning, "it is paused"));
        }
        if request
            .init
            .as_ref()
            .is_some_and(|init| matches!(&init.run[..], [hook] if hook.command == ":"))
        {
            guest.rehearsals += 1;
        } else {
            guest.configured += 1;
            guest.network = request.network.unwrap_or(guest.network.clone());
            guest.init(request.init.unwrap_or_default())?;
        }
        Ok(guest.status.clone())
    }

    fn capture(
        &mut self,
        Capture {
            sandbox,
            snapshot,
            kind,
        }: Capture,
    ) -> Result<Captured> {
        let mut status = self.unstopped(&sandbox)?;
        if status.state() == State::Running {
            status = self.run_after(
                &sandbox,
                if kind.is_fork() {
                    State::Forking
                } else {
                    State::Snapshotting
                },
            );
        }
        self.snapshots.insert(
            snapshot.clone(),
            (kind.has_memory() && status.has_memory).then_some(status.machine),
        );
        Ok(Captured {
            snapshot: self.snapshot(&snapshot)?,
            status,
        })
    }

    fn pause(&mut self, Pause { sandbox, memory }: Pause) -> Result<SandboxStatus> {
        let status = self.unstopped(&sandbox)?;
        if status.is_evicted {
            return Ok(self.show(&sandbox, State::Paused, |_| {}));
        }
        if status.state() == State::Paused {
            self.needless_calls += 1;
            return Err(Error::conflict("it is already paused"));
        }
        if memory && self.fail_memory_pauses {
            self.run_after(&sandbox, State::Pausing);
            return Err(Error::internal("a process cannot be dumped"));
        }
        self.show(&sandbox, State::Pausing, |_| {});
        Ok(self.show(&sandbox, State::Paused, |status| status.has_memory = memory))
    }

    fn resume(&mut self, request: Resume) -> Result<SandboxStatus> {
        let status = self.unstopped(&request.sandbox)?;
        if status.state() == State::Running {
            self.needless_calls += 1;
            return Ok(status);
        }
        self.guest(&request.sandbox)?.status.machine = request.machine.unwrap_or(status.machine);
        Ok(self.run_after(&request.sandbox, State::Resuming))
    }

    fn snapshot(&self, id: &SnapshotId) -> Result<SnapshotInfo> {
        Ok(SnapshotInfo {
            id: id.clone(),
            backend: None,
            memory: *self.snapshots.get(id).ok_or_else(not_found)?,
        })
    }

    fn mistake(&mut self, what: &str) -> Error {
        self.mistakes.push(what.into());
        Error::internal(what)
    }

    fn answer(&mut self, call: Call) -> Result<Answer> {
        Ok(match call {
            Call::Start(request) => Answer::Start(self.start(request)?),
            Call::Configure(request) => Answer::Configure(self.configure(request)?),
            Call::Capture(request) => Answer::Capture(self.capture(request)?),
            Call::Pause(request) => Answer::Pause(self.pause(request)?),
            Call::Resume(request) => Answer::Resume(self.resume(request)?),
            Call::Rollback(Rollback(request)) => Answer::Rollback(self.rollback(request)?),
            Call::Kill(_) if self.fail_kills => return Err(Error::internal("it does not end")),
            Call::Kill(Kill(id)) => {
                Answer::Kill(self.guests.remove(&id).map(drop).ok_or_else(not_found)?)
            }
            Call::GetSandbox(GetSandbox(id)) => Answer::GetSandbox(self.status(&id)?),
            Call::ListSandboxes(_) => {
                Answer::ListSandboxes(self.guests.values().map(|it| it.status.clone()).collect())
            }
            Call::Measure(Measure(id)) => {
                let samples = vec![Usage {
                    memory_used: GUEST_MIB << 20,
                    ..Usage::default()
                }];
                Answer::Measure(Measured {
                    samples,
                    status: self.status(&id)?,
                })
            }
            Call::GetSnapshot(GetSnapshot(id)) => Answer::GetSnapshot(self.snapshot(&id)?),
            Call::ListSnapshots(_) => Answer::ListSnapshots(
                self.snapshots
                    .keys()
                    .flat_map(|id| self.snapshot(id))
                    .collect(),
            ),
            Call::DeleteSnapshot(DeleteSnapshot(id)) => {
                Answer::DeleteSnapshot(self.snapshots.remove(&id).map(drop).ok_or_else(not_found)?)
            }
            Call::CreateVolume(CreateVolume(id)) => {
                self.volumes.insert(id);
                Answer::CreateVolume(())
            }
            Call::DeleteVolume(DeleteVolume(id)) => {
                Answer::DeleteVolume(self.volumes.take(&id).map(drop).ok_or_else(not_found)?)
            }
            Call::FetchPublished(_) => Answer::FetchPublished(None),
            _ => return no_guest(),
        })
    }

    fn refuse(&mut self, call: Call, refusal: Error) -> Result<Answer> {
        match call {
            Call::DeleteSnapshot(DeleteSnapshot(id)) => drop(self.undeleted.insert(id)),
            // A node ends the old guest before it looks for room for the new one.
            Call::Rollback(Rollback(request)) if refusal.kind == ErrorKind::Exhausted => {
                self.guest(&request.sandbox)?;
                self.show(&request.sandbox, State::Resuming, |_| {});
                self.show(&request.sandbox, State::Paused, |_| {});
            }
            _ => {}
        }
        Err(refusal)
    }
}

pub struct FakeNode {
    info: NodeInfo,
    pub world: Mutex<World>,
    /// Starts wait while a test holds this for writing.
    pub gate: RwLock<()>,
}

impl FakeNode {
    pub fn new(backend: BackendKind) -> Arc<Self> {
        let info = NodeInfo {
            backend,
            reason: "a test".into(),
            runtime: "1".into(),
            parallelism: PARALLELISM,
        };
        Arc::new(Self {
            info,
            world: Mutex::default(),
            gate: RwLock::default(),
        })
    }

    pub fn guest(&self, id: &SandboxId) -> Guest {
        self.world.lock().guests[id].clone()
    }

    pub fn ids(&self) -> BTreeSet<SandboxId> {
        self.world.lock().guests.keys().cloned().collect()
    }

    pub fn has_snapshot(&self, id: &SnapshotId) -> bool {
        self.world.lock().snapshots.contains_key(id)
    }

    /// It does nothing to a sandbox without a guest.
    pub fn crash(&self, id: &SandboxId, cause: &str) {
        self.take_guest(id, State::Stopped, |status| {
            status.cause = Some(cause.into())
        });
    }

    pub fn evict(&self, id: &SandboxId) {
        self.take_guest(id, State::Paused, |status| status.is_evicted = true);
    }

    /// As when there is room again.
    pub fn wake_evicted(&self) {
        let mut world = self.world.lock();
        let evicted = world
            .guests
            .values()
            .filter(|guest| guest.status.is_evicted);
        for id in evicted
            .map(|guest| guest.status.id.clone())
            .collect::<Vec<_>>()
        {
            world.run_after(&id, State::Resuming);
        }
        world.tell();
    }

    /// Asks control to give up a spare, and says whether it did.
    pub async fn run_short_of_memory(&self) -> bool {
        let (reply, answer) = oneshot::channel();
        let _ = self.world.lock().shortages.as_ref().unwrap().send(reply);
        answer.await.unwrap_or(false)
    }

    /// The calls that were open are gone, and it forgets which pauses were evictions. Guests survive unless the host
    /// restarts too.
    pub fn restart(&self, with_host: bool) {
        for id in self.ids() {
            if with_host {
                self.crash(&id, "the host restarted");
            }
            let state = self.guest(&id).status.state();
            if state == State::Paused {
                self.world.lock().show(&id, state, |_| {});
            }
        }
        let mut world = self.world.lock();
        world.open_calls = 0;
        world.untold.clear();
        // The next server may still have a record of one whose kill was cut short.
        world
            .guests
            .values_mut()
            .for_each(|guest| guest.is_unwanted = false);
    }

    fn take_guest(&self, id: &SandboxId, state: State, change: impl FnOnce(&mut SandboxStatus)) {
        let mut world = self.world.lock();
        if world
            .status(id)
            .is_ok_and(|status| status.state() == State::Running)
        {
            world.show(id, state, change);
            world.tell();
        }
    }

    async fn take_time_over(&self, call: &Call) {
        match call {
            Call::Start(request) => {
                {
                    let mut world = self.world.lock();
                    world.starts.push(request.snapshot.clone());
                    world.starting += 1;
                    world.most_starting = world.most_starting.max(world.starting);
                }
                drop(self.gate.read().await);
                sleep(Duration::from_millis(1)).await;
                self.world.lock().starting -= 1;
            }
            Call::Configure(_) => {
                let delay = self.world.lock().configure_delay;
                stall(delay).await;
            }
            _ => {}
        }
    }
}

async fn stall(time: Duration) {
    if time.is_zero() {
        tokio::task::yield_now().await
    } else {
        sleep(time).await
    }
}

fn full(remedy: Option<Remedy>) -> Error {
    Error::new(ErrorKind::Exhausted, "the host is full").with_remedy(remedy)
}

fn not_found() -> Error {
    Error::not_found("no such thing")
}

fn no_guest<T>() -> Result<T> {
    Err(Error::internal("this node has no real guests or images"))
}

#[async_trait]
impl Node for FakeNode {
    fn info(&self) -> &NodeInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> Result<Answer> {
        let mishap = {
            let mut world = self.world.lock();
            world.open_calls += 1;
            if let Call::Kill(Kill(id)) = &call
                && let Some(guest) = world.guests.get_mut(id)
            {
                guest.is_unwanted = true;
            }
            world
                .chance
                .as_mut()
                .map(|chance| Mishap::draw(chance, &call))
                .unwrap_or_default()
        };
        self.take_time_over(&call).await;
        stall(mishap.stall_before).await;
        let answer = {
            let mut world = self.world.lock();
            let answer = match mishap.refusal {
                Some(refusal) => world.refuse(call, refusal),
                None => world.answer(call),
            };
            if !mishap.delays_stream {
                world.tell();
            }
            answer
        };
        stall(mishap.stall_after).await;
        self.world.lock().open_calls -= 1;
        if mishap.loses_answer {
            Err(Error::internal("the answer was lost"))
        } else {
            answer
        }
    }

    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.world.lock().listeners.add()
    }

    async fn import_image(&self, _: ImportImage, _: Progress) -> Result<ImportedImage> {
        no_guest()
    }

    async fn volume_content(
        &self,
        _: VolumeId,
        _: http::Request<Body>,
    ) -> Result<http::Response<Body>> {
        no_guest()
    }
}

impl Health for FakeNode {
    fn memory_shortages(&self) -> Option<mpsc::UnboundedReceiver<oneshot::Sender<bool>>> {
        let (sender, shortages) = mpsc::unbounded_channel();
        self.world.lock().shortages = Some(sender);
        Some(shortages)
    }
}

#[async_trait]
impl Traffic for FakeNode {
    async fn envd(&self, _: SandboxId, _: http::Request<Body>) -> Result<http::Response<Body>> {
        no_guest()
    }

    async fn dial(&self, _: SandboxId, _: Option<&str>, _: u16) -> Result<Connection> {
        no_guest()
    }
}
