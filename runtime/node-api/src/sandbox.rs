use aenv_wire::init::Init;
use serde::{Deserialize, Serialize};

use crate::{SandboxId, SnapshotId, VolumeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

impl Default for Machine {
    fn default() -> Self {
        Self { cpus: 2, memory_mib: 512, disk_mib: 20 * 1024 }
    }
}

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
    pub mounts: Vec<Mount>,
    pub init: Init,
    /// Whose it is. When memory is short, the owner that holds the most gives way first.
    pub owner: String,
    /// Nobody waits for it, so it takes no room that an evicted sandbox could have.
    pub is_spare: bool,
}

/// Absent parts stay as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Configure {
    pub sandbox: SandboxId,
    pub network: Option<NetworkPolicy>,
    pub mounts: Option<Vec<Mount>>,
    pub init: Option<Init>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: VolumeId,
    pub path: String,
}

/// Traffic leaves only if every set of rules lets it, so adding a set can only narrow the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    /// From the template or the operator. Only these can open what is closed by default.
    pub declared: NetworkRules,
    /// From API requests.
    pub requested: NetworkRules,
}

/// `allow` beats `deny`. An entry is an address, a CIDR block, a domain or `*.domain`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    /// TCP ports of the host that the sandbox may reach.
    pub host_ports: Vec<u16>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxStatus {
    pub id: SandboxId,
    pub state: State,
    pub machine: Machine,
    /// Whether a paused sandbox kept its memory.
    pub has_memory: bool,
    /// Why it stopped.
    pub cause: Option<String>,
    /// What it has been seen to run out of since it was made.
    #[serde(default)]
    pub limits_hit: LimitsHit,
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
        let all = [(self.memory, "memory"), (self.processes, "processes"), (self.disk, "disk")];
        all.into_iter().filter_map(|(hit, name)| hit.then_some(name))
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
