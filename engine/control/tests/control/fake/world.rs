//! The model of a host: its guests, snapshots and volumes, and a record of what it was asked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Machine, NetworkPolicy, Project, Remedy, Result};
use aenv_node_api::*;
use aenv_wire::init::Init;
use rand::rngs::StdRng;
use tokio::sync::{mpsc, oneshot};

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
    pub(super) untold: Vec<SandboxStatus>,
    pub(super) listeners: Listeners,
    pub(super) shortages: Option<mpsc::UnboundedSender<oneshot::Sender<bool>>>,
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

    pub(super) fn guest(&mut self, id: &SandboxId) -> Result<&mut Guest> {
        self.guests.get_mut(id).ok_or_else(not_found)
    }

    pub(super) fn status(&mut self, id: &SandboxId) -> Result<SandboxStatus> {
        Ok(self.guest(id)?.status.clone())
    }

    fn unstopped(&mut self, id: &SandboxId) -> Result<SandboxStatus> {
        let status = Some(self.status(id)?).filter(|status| status.state() != State::Stopped);
        status.ok_or_else(|| Error::new(ErrorKind::NotRunning, "it has stopped"))
    }

    pub(super) fn show(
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

    pub(super) fn run_after(&mut self, id: &SandboxId, passing: State) -> SandboxStatus {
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

    fn pause(
        &mut self,
        Pause {
            sandbox, memory, ..
        }: Pause,
    ) -> Result<SandboxStatus> {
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

    pub(super) fn answer(&mut self, call: Call) -> Result<Answer> {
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
            Call::ListEmptyVolumes(_) => {
                Answer::ListEmptyVolumes(self.volumes.iter().cloned().collect())
            }
            Call::FetchPublished(_) => Answer::FetchPublished(None),
            Call::CollectBucket(_) => Answer::CollectBucket(()),
            _ => return no_guest(),
        })
    }

    pub(super) fn refuse(&mut self, call: Call, refusal: Error) -> Result<Answer> {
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

pub(super) fn full(remedy: Option<Remedy>) -> Error {
    Error::new(ErrorKind::Exhausted, "the host is full").with_remedy(remedy)
}

fn not_found() -> Error {
    Error::not_found("no such thing")
}

pub(super) fn no_guest<T>() -> Result<T> {
    Err(Error::internal("this node has no real guests or images"))
}
