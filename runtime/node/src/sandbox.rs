//! One sandbox: what it is now, and the record of that in the journal. Every state that a sandbox is ever in is set here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use aenv_backend::Manifest;
use aenv_guest::{Detach, Link};
use aenv_model::{ErrorKind, Machine, Mount, NetworkPolicy, Project};
use aenv_net::NetRecord;
use aenv_node_api::{LimitsHit, Route, SandboxId, SandboxStatus, State, Usage, VolumeId};
use aenv_wire::init::{Defaults, Identity};
use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::error::refuse;
use crate::eviction::Requests;
use crate::guest::Guest;
use crate::holdings::Footprint;
use crate::links::Links;
use crate::member::{Member, MemberRecord, member_id};
use crate::shares::{ShareRecord, SharedFolder};
use crate::snapshots::Snapshot;
use crate::table::Changes;
use crate::upstream::Access;

pub struct Sandbox {
    pub id: SandboxId,
    pub owner: Project,
    pub links: Links,
    pub samples: Mutex<VecDeque<Usage>>,
    pub requests: Requests,
    pub footprint: Mutex<Footprint>,
    /// What it was last found to have on disk.
    pub measured_bytes: AtomicU64,
    pub upstreams: Access,
    /// Changed only while the sandbox is locked.
    pub evicted_at: Mutex<Option<Instant>>,
    limits_hit: Mutex<LimitsHit>,
    shown: Mutex<Shown>,
    changes: Arc<Mutex<Changes>>,
    /// A fair lock, so operations happen in the order that they were asked for.
    state: Arc<tokio::sync::Mutex<SandboxState>>,
}

struct Shown {
    status: SandboxStatus,
    state_since: Instant,
}

pub struct SandboxState {
    pub setup: Setup,
    pub phase: Phase,
    /// It has left the table, and its id may be another's.
    pub is_removed: bool,
}

/// What a sandbox keeps across a pause.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub machine: Machine,
    pub network: NetworkPolicy,
    pub mounts: Vec<Mount<VolumeId>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<Route>,
    pub identity: Option<Identity>,
    pub defaults: Option<Defaults>,
    #[serde(default)]
    pub owner: Project,
}

pub enum Phase {
    Running(Guest),
    /// `own` is false for a snapshot that the sandbox is being rolled back to, whose envd knows another identity.
    Paused {
        snapshot: Arc<Snapshot>,
        own: bool,
    },
    Stopped(String),
}

#[derive(Serialize, Deserialize)]
pub struct StoredSandbox {
    pub setup: Setup,
    pub phase: StoredPhase,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum StoredPhase {
    Running {
        origin: Arc<Manifest>,
        network: NetRecord,
        guest: serde_json::Value,
        /// Those of a group's other services.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        others: Vec<MemberRecord>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        shares: Vec<ShareRecord>,
    },
    Paused {
        manifest: Arc<Manifest>,
        own: bool,
    },
    Stopped {
        cause: String,
    },
}

impl Phase {
    fn services(&self) -> Vec<String> {
        let manifest = match self {
            Self::Running(guest) => guest.origin(),
            Self::Paused { snapshot, .. } => &snapshot.manifest,
            Self::Stopped(_) => return Vec::new(),
        };
        let services = manifest.group.iter().flat_map(|group| group.services());
        services.map(|service| service.name.clone()).collect()
    }

    pub fn stored(&self) -> StoredPhase {
        match self {
            Self::Running(running) => {
                let MemberRecord { network, guest } = running.main().record();
                StoredPhase::Running {
                    origin: running.origin().clone(),
                    network,
                    guest,
                    others: running.members[1..].iter().map(Member::record).collect(),
                    shares: running.folders.iter().map(SharedFolder::record).collect(),
                }
            }
            Self::Paused { snapshot, own } => StoredPhase::Paused {
                manifest: snapshot.manifest.clone(),
                own: *own,
            },
            Self::Stopped(cause) => StoredPhase::Stopped {
                cause: cause.clone(),
            },
        }
    }
}

/// The right to change a sandbox. When it is dropped, the sandbox's status shows how it was left.
pub struct LockedSandbox {
    pub sandbox: Arc<Sandbox>,
    pub state: OwnedMutexGuard<SandboxState>,
}

impl Sandbox {
    pub fn create(id: SandboxId, setup: Setup, changes: Arc<Mutex<Changes>>) -> LockedSandbox {
        let mut status = SandboxStatus {
            id: id.clone(),
            version: 0,
            reported_state: State::Creating,
            passed: None,
            machine: setup.machine,
            has_memory: true,
            is_evicted: false,
            is_lost: false,
            cause: None,
            limits_hit: LimitsHit::default(),
            services: Vec::new(),
        };
        changes.lock().publish(&mut status);
        let owner = setup.owner.clone();
        let upstreams = Access::to(&setup.upstreams);
        let phase = Phase::Stopped("it never started".into());
        let state = Arc::new(tokio::sync::Mutex::new(SandboxState {
            setup,
            phase,
            is_removed: false,
        }));
        let sandbox = Arc::new(Self {
            id,
            owner,
            links: Links::default(),
            samples: Mutex::default(),
            requests: Requests::default(),
            footprint: Mutex::default(),
            measured_bytes: AtomicU64::new(0),
            upstreams,
            evicted_at: Mutex::default(),
            limits_hit: Mutex::default(),
            shown: Mutex::new(Shown {
                status,
                state_since: Instant::now(),
            }),
            changes,
            state: state.clone(),
        });
        LockedSandbox {
            sandbox,
            state: state.try_lock_owned().expect("nobody else has it yet"),
        }
    }

    pub async fn lock(self: &Arc<Self>) -> LockedSandbox {
        LockedSandbox {
            state: self.state.clone().lock_owned().await,
            sandbox: self.clone(),
        }
    }

    pub fn try_lock(self: &Arc<Self>) -> Option<LockedSandbox> {
        Some(LockedSandbox {
            state: self.state.clone().try_lock_owned().ok()?,
            sandbox: self.clone(),
        })
    }

    pub fn status(&self) -> SandboxStatus {
        self.shown.lock().status.clone()
    }

    /// As [`Self::status`], with the limits that have been noted since it was published.
    pub fn current_status(self: &Arc<Self>) -> SandboxStatus {
        self.try_lock()
            .map_or_else(|| self.status(), |locked| locked.publish_status())
    }

    pub fn state(&self) -> State {
        self.shown.lock().status.state()
    }

    pub fn has_guest(&self) -> bool {
        !matches!(self.state(), State::Paused | State::Stopped)
    }

    /// What the host calls each of its containers or microVMs.
    pub fn member_ids(&self) -> Vec<SandboxId> {
        let indexes = 0..self.links.all().len();
        indexes.flat_map(|it| member_id(&self.id, it)).collect()
    }

    pub fn link_to(&self, service: Option<&str>) -> Result<Link> {
        let Some(service) = service else {
            return Ok(self.links.main.clone());
        };
        if let Some(link) = self.links.of_service(service) {
            return Ok(link);
        }
        let id = &self.id;
        let status = self.status();
        let state = status.state();
        let (kind, reason) = if !self.has_guest() {
            (ErrorKind::NotRunning, format!("it is {state}"))
        } else if status.services.is_empty() {
            (ErrorKind::Invalid, "it is no group".to_owned())
        } else {
            let names = status.services.join(", ");
            (ErrorKind::Invalid, format!("its services are {names}"))
        };
        let message = format!("sandbox {id} runs no service {service:?}: {reason}");
        Err(refuse(kind, message))
    }

    pub fn evicted_for(&self) -> Option<Duration> {
        self.evicted_at.lock().map(|since| since.elapsed())
    }

    pub fn is_evicted(&self) -> bool {
        self.evicted_at.lock().is_some()
    }

    /// Ends every stream. A sandbox that was evicted no longer wakes by itself.
    pub fn detach(&self, why: Detach) {
        *self.evicted_at.lock() = None;
        self.links.detach(why);
    }

    /// It is published with the next status, since only whoever has the lock may publish one.
    pub fn note_limits(&self, hit: LimitsHit) {
        self.limits_hit.lock().add(hit);
    }

    pub fn limits_hit(&self) -> LimitsHit {
        *self.limits_hit.lock()
    }
}

impl LockedSandbox {
    /// Shows that an operation is under way.
    pub fn begin(&self, state: State) {
        self.show(|status| status.reported_state = state);
    }

    /// Shows what the sandbox is now, and gives that.
    pub fn publish_status(&self) -> SandboxStatus {
        *self.sandbox.footprint.lock() = Footprint::of(&self.state);
        self.show(|status| {
            status.machine = self.state.setup.machine;
            status.services = self.state.phase.services();
            status.reported_state = match &self.state.phase {
                Phase::Running(_) => State::Running,
                Phase::Paused { .. } => State::Paused,
                Phase::Stopped(_) => State::Stopped,
            };
            status.has_memory = match &self.state.phase {
                Phase::Running(_) => true,
                Phase::Paused { snapshot, .. } => snapshot.manifest.memory.is_some(),
                Phase::Stopped(_) => false,
            };
            status.cause = match &self.state.phase {
                Phase::Stopped(cause) => Some(cause.clone()),
                _ => None,
            };
        })
    }

    fn show(&self, change: impl FnOnce(&mut SandboxStatus)) -> SandboxStatus {
        let mut shown = self.sandbox.shown.lock();
        let mut status = shown.status.clone();
        change(&mut status);
        status.is_evicted = self.sandbox.is_evicted();
        status.limits_hit = self.sandbox.limits_hit();
        if status == shown.status || self.state.is_removed {
            return status;
        }
        status.passed = None;
        let before = shown.status.state();
        if status.state() != before {
            status.passed = before
                .is_passing()
                .then(|| (before, shown.state_since.elapsed()));
            shown.state_since = Instant::now();
        }
        self.sandbox.changes.lock().publish(&mut status);
        shown.status = status.clone();
        status
    }

    pub fn guest(&mut self) -> Result<&mut Guest> {
        let id = &self.sandbox.id;
        match &mut self.state.phase {
            Phase::Running(guest) => Ok(guest),
            Phase::Paused { .. } => Err(refuse(
                ErrorKind::NotRunning,
                format!("sandbox {id} is paused"),
            )),
            Phase::Stopped(cause) => Err(refuse(
                ErrorKind::NotRunning,
                format!("sandbox {id} has stopped: {cause}"),
            )),
        }
    }

    /// Enters a phase without a guest, and returns once nothing of the guest is left.
    pub async fn leave(&mut self, next: Phase) -> Result<()> {
        self.sandbox.detach(if let Phase::Paused { .. } = next {
            Detach::Paused
        } else {
            Detach::Gone
        });
        self.end_guest(next).await
    }

    /// As [`Self::leave`], but requests and streams go on waiting.
    pub async fn end_guest(&mut self, next: Phase) -> Result<()> {
        let Phase::Running(guest) = std::mem::replace(&mut self.state.phase, next) else {
            return Ok(());
        };
        guest.end().await
    }
}

impl Drop for LockedSandbox {
    fn drop(&mut self) {
        self.publish_status();
    }
}
