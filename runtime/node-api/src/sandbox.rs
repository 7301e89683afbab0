use std::time::Duration;

use aenv_model::{Machine, Mount, NetworkPolicy, Project};
use aenv_wire::init::Init;
use serde::{Deserialize, Serialize};

use crate::{Route, SandboxId, SnapshotId, VolumeId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub sandbox: SandboxId,
    pub snapshot: SnapshotId,
    /// Boot from the snapshot's files even if it has memory. One without memory always boots.
    pub boot: bool,
    /// A microVM that is restored must ask for the machine that it was captured on.
    pub machine: Machine,
    pub network: NetworkPolicy,
    /// Every volume that the sandbox is to have. Others that the snapshot had are unmounted.
    pub mounts: Vec<Mount<VolumeId>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<Route>,
    pub init: Init,
    /// Whose it is. When memory is short, the owner that holds the most gives way first.
    pub owner: Project,
    /// Nobody waits for it, so it takes no room that an evicted sandbox could have.
    pub is_spare: bool,
}

/// Absent parts stay as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Configure {
    pub sandbox: SandboxId,
    pub network: Option<NetworkPolicy>,
    pub mounts: Option<Vec<Mount<VolumeId>>>,
    #[serde(default)]
    pub upstreams: Option<Vec<Route>>,
    pub init: Option<Init>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub sandbox: SandboxId,
    pub memory: bool,
    /// Its user did not ask for this, and their next request resumes it.
    #[serde(default)]
    pub wakes_on_use: bool,
    /// Refuse, as a conflict, while it has a lock on a file of a volume: a pause lets other sandboxes take it.
    #[serde(default)]
    pub keeps_locks: bool,
}

/// The sandbox keeps its identity, defaults, network and mounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    pub sandbox: SandboxId,
    /// Boot from its files, dropping any memory.
    pub boot: bool,
    /// Another machine, for a boot.
    pub machine: Option<Machine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Creating,
    Running,
    Pausing,
    Paused,
    Resuming,
    Snapshotting,
    Forking,
    Stopped,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl State {
    /// Whether an operation is under way that leads to another state.
    pub fn is_passing(self) -> bool {
        !matches!(self, Self::Running | Self::Paused | Self::Stopped)
    }
}

/// A node's word on a sandbox. Only a node makes one: everybody else keeps the newest that they have heard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxStatus {
    pub id: SandboxId,
    /// Of two statuses of one sandbox, the newer has the higher.
    #[serde(default)]
    pub version: u64,
    /// Read it through [`Self::state`].
    #[serde(rename = "state")]
    pub reported_state: State,
    /// The passing state that ended with this status, and how long it lasted. A listener may have missed it.
    pub passed: Option<(State, Duration)>,
    pub machine: Machine,
    /// Whether a paused sandbox kept its memory.
    pub has_memory: bool,
    /// Paused for lack of memory. The node resumes it when it is used or there is room.
    #[serde(default)]
    pub is_evicted: bool,
    /// Its node is gone or no longer has it, and it has no copy elsewhere.
    #[serde(default)]
    pub is_lost: bool,
    /// Why it stopped or was lost.
    pub cause: Option<String>,
    /// What it has been seen to run out of since it was made.
    #[serde(default)]
    pub limits_hit: LimitsHit,
    /// The names of a group's services, the main one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
}

impl SandboxStatus {
    pub fn state(&self) -> State {
        if self.is_lost {
            State::Stopped
        } else {
            self.reported_state
        }
    }

    /// Whether it has a guest, or will have one again without being asked.
    pub fn is_active(&self) -> bool {
        match self.state() {
            State::Stopped => false,
            State::Paused => self.is_evicted,
            _ => true,
        }
    }
}

/// Recent samples, oldest first, the last one fresh if the sandbox runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub samples: Vec<Usage>,
    pub status: SandboxStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitsHit {
    pub memory: bool,
    pub processes: bool,
    pub disk: bool,
    /// The host's disk was full at some time, so its writes may have failed through no fault of its own.
    #[serde(default)]
    pub host_disk: bool,
}

impl LimitsHit {
    pub fn add(&mut self, other: Self) {
        self.memory |= other.memory;
        self.processes |= other.processes;
        self.disk |= other.disk;
        self.host_disk |= other.host_disk;
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let all = [
            (self.memory, "memory"),
            (self.processes, "processes"),
            (self.disk, "disk"),
        ];
        all.into_iter()
            .filter_map(|(hit, name)| hit.then_some(name))
    }
}

/// Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub unix_seconds: i64,
    pub cpus: u32,
    pub cpu_percent: f64,
    pub memory_used: u64,
    pub memory_cache: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
    #[serde(default)]
    pub limits_hit: LimitsHit,
}
