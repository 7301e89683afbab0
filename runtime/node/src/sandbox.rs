//! One sandbox: what it is now, and the record of that in the journal.

use std::collections::VecDeque;
use std::sync::Arc;

use aenv_backend::{Instance, Launch, Manifest};
use aenv_guest::{Detach, Link};
use aenv_net::NetRecord;
use aenv_node_api::{ErrorKind, Machine, Mount, NetworkPolicy, SandboxId, SandboxStatus, State, Usage};
use aenv_wire::init::{Defaults, Identity};
use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;
use tokio_util::task::AbortOnDropHandle;

use crate::Shared;
use crate::admission::Ticket;
use crate::error::refuse;
use crate::eviction::{Eviction, Traffic};
use crate::journal::SANDBOXES;
use crate::snapshots::Snapshot;
use crate::storage::Lease;

pub struct Sandbox {
    pub id: SandboxId,
    pub owner: String,
    pub link: Link,
    pub status: Mutex<SandboxStatus>,
    pub samples: Mutex<VecDeque<Usage>>,
    pub traffic: Traffic,
    /// Changed only in a turn.
    pub eviction: Mutex<Eviction>,
    /// A fair lock, so operations happen in the order that they were asked for.
    life: Arc<tokio::sync::Mutex<Life>>,
}

pub struct Life {
    pub setup: Setup,
    pub phase: Phase,
}

/// What a sandbox keeps across a pause.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub machine: Machine,
    pub network: NetworkPolicy,
    pub mounts: Vec<Mount>,
    pub identity: Option<Identity>,
    pub defaults: Option<Defaults>,
    #[serde(default)]
    pub owner: String,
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

pub struct Guest {
    pub instance: Box<dyn Instance>,
    pub launch: Launch,
    pub lease: Lease,
    pub ticket: Ticket,
    /// Waits for the guest to end by itself.
    pub watcher: Option<AbortOnDropHandle<()>>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub setup: Setup,
    pub phase: StoredPhase,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum StoredPhase {
    Running { origin: Arc<Manifest>, network: NetRecord, guest: serde_json::Value },
    Paused { manifest: Arc<Manifest>, own: bool },
    Stopped { cause: String },
}

impl Phase {
    pub fn stored(&self) -> StoredPhase {
        match self {
            Self::Running(Guest { instance, launch, .. }) => StoredPhase::Running {
                origin: launch.manifest.clone(),
                network: launch.net.record(),
                guest: instance.record(),
            },
            Self::Paused { snapshot, own } => StoredPhase::Paused { manifest: snapshot.manifest.clone(), own: *own },
            Self::Stopped(cause) => StoredPhase::Stopped { cause: cause.clone() },
        }
    }
}

/// The right to change a sandbox. When it ends, the sandbox's status shows how it was left.
pub struct Turn {
    pub sandbox: Arc<Sandbox>,
    pub life: OwnedMutexGuard<Life>,
}

impl Sandbox {
    /// A sandbox that is yet to start, and the first turn at it.
    pub fn create(id: SandboxId, setup: Setup) -> Turn {
        let (state, machine) = (State::Creating, setup.machine);
        let limits_hit = Default::default();
        let owner = setup.owner.clone();
        let status =
            Mutex::new(SandboxStatus { id: id.clone(), state, machine, has_memory: true, cause: None, limits_hit });
        let life = Arc::new(tokio::sync::Mutex::new(Life { setup, phase: Phase::Stopped("it never started".into()) }));
        let sandbox = Arc::new(Self {
            id,
            owner,
            link: Link::new(),
            status,
            samples: Mutex::default(),
            traffic: Traffic::default(),
            eviction: Mutex::default(),
            life: life.clone(),
        });
        Turn { sandbox, life: life.try_lock_owned().expect("nobody else has it yet") }
    }

    pub async fn turn(self: &Arc<Self>) -> Turn {
        Turn { life: self.life.clone().lock_owned().await, sandbox: self.clone() }
    }

    pub fn try_turn(self: &Arc<Self>) -> Option<Turn> {
        Some(Turn { life: self.life.clone().try_lock_owned().ok()?, sandbox: self.clone() })
    }

    /// Ends every stream. A sandbox that was evicted no longer wakes by itself.
    pub fn detach(&self, why: Detach) {
        *self.eviction.lock() = Eviction::None;
        self.link.detach(why);
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.status.lock().state, State::Paused | State::Stopped)
    }
}

impl Turn {
    pub fn show(&self, state: State) {
        self.sandbox.status.lock().state = state;
    }

    pub fn guest(&mut self) -> Result<&mut Guest> {
        let id = &self.sandbox.id;
        match &mut self.life.phase {
            Phase::Running(guest) => Ok(guest),
            Phase::Paused { .. } => Err(refuse(ErrorKind::NotRunning, format!("sandbox {id} is paused"))),
            Phase::Stopped(cause) => Err(refuse(ErrorKind::NotRunning, format!("sandbox {id} has stopped: {cause}"))),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let is_hidden = matches!(*self.sandbox.eviction.lock(), Eviction::Out { is_shown: false, .. });
        let mut status = self.sandbox.status.lock();
        status.machine = self.life.setup.machine;
        (status.state, status.has_memory, status.cause) = match &self.life.phase {
            Phase::Running(_) => (State::Running, true, None),
            Phase::Paused { .. } if is_hidden => (State::Running, true, None),
            Phase::Paused { snapshot, .. } => (State::Paused, snapshot.manifest.memory.is_some(), None),
            Phase::Stopped(cause) => (State::Stopped, false, Some(cause.clone())),
        };
    }
}

impl Shared {
    pub(crate) fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    pub(crate) fn find(&self, id: &SandboxId) -> Result<Arc<Sandbox>> {
        let found = self.sandboxes.read().get(id).cloned();
        found.ok_or_else(|| refuse(ErrorKind::NotFound, format!("sandbox {id} was not found")))
    }

    pub(crate) async fn turn(&self, id: &SandboxId) -> Result<Turn> {
        let turn = self.find(id)?.turn().await;
        // It may have been killed meanwhile.
        self.find(id).map(|_| turn)
    }

    pub(crate) async fn save(&self, turn: &Turn) -> Result<()> {
        let record = Record { setup: turn.life.setup.clone(), phase: turn.life.phase.stored() };
        self.journal.save(SANDBOXES, turn.sandbox.id.as_str(), &record).await
    }

    /// Enters a phase without a guest, and returns once nothing of the guest is left.
    pub(crate) async fn leave(&self, turn: &mut Turn, next: Phase) -> Result<()> {
        turn.sandbox.detach(if let Phase::Paused { .. } = next { Detach::Paused } else { Detach::Gone });
        self.end_guest(turn, next).await
    }

    /// As [`Self::leave`], but requests and streams go on waiting.
    pub(crate) async fn end_guest(&self, turn: &mut Turn, next: Phase) -> Result<()> {
        let Phase::Running(guest) = std::mem::replace(&mut turn.life.phase, next) else { return Ok(()) };
        drop(guest.watcher);
        let killed = guest.instance.kill().await;
        if killed.is_err() {
            // It may still be using its files, which the next start-up will sweep.
            std::mem::forget(guest.lease);
        }
        guest.launch.net.release().await?;
        killed
    }

    pub(crate) async fn kill(&self, id: &SandboxId) -> Result<()> {
        // This cuts short an `on-fork` command that holds the turn.
        self.find(id)?.link.detach(Detach::Gone);
        let mut turn = self.turn(id).await?;
        // A full disk can fail the journal, and killing is how room is made. Start-up finds that the guest has gone.
        let (left, erased) = tokio::join!(
            self.leave(&mut turn, Phase::Stopped("it was killed".into())),
            self.journal.erase(SANDBOXES, id.as_str())
        );
        if let Err(error) = erased {
            tracing::warn!(sandbox = %id, "{error:#}");
        }
        self.sandboxes.write().remove(id);
        left
    }
}
