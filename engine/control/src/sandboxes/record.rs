//! What control knows of a sandbox, and what a caller may ask for. The record is stored as JSON.

use std::collections::BTreeMap;

use aenv_node_api::{NetworkRules, SandboxId, State};
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::Event;
use crate::{Labels, Profile, VolumeMount};

/// Longer times are cut to this, a century, so that dates cannot overflow.
const LONGEST_SECONDS: u64 = 100 * 366 * 24 * 3600;

#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub project: String,
    pub state: State,
    /// The name or the sandbox that it was started from.
    pub source: String,
    /// The name at the root of its forks.
    pub template: String,
    pub template_id: String,
    /// The pool whose `max` it counts against.
    pub pool: Option<String>,
    /// The `fork` node that it belongs to.
    pub owner: Option<String>,
    pub index: u32,
    pub count: u32,
    pub seed: u64,
    pub machine_id: String,
    pub access_token: String,
    pub traffic_token: String,
    /// The source's, with the request's machine, variables, mounts and network applied.
    pub profile: Profile,
    /// The variables that requests gave, which a rollback keeps.
    pub env: BTreeMap<String, String>,
    /// Where requests mounted volumes, which a snapshot leaves out.
    #[serde(default)]
    pub requested_mounts: Vec<String>,
    /// The profile's and the request's.
    pub labels: Labels,
    pub lifecycle: Lifecycle,
    pub ingress: Ingress,
    /// What the last request said, if it said anything.
    pub internet_access: Option<bool>,
    pub idempotency: Option<Idempotency>,
    pub created_at: DateTime<Utc>,
    /// When it was handed out or last resumed.
    pub started_at: DateTime<Utc>,
    pub ends_at: Option<DateTime<Utc>>,
    /// When it paused or stopped.
    pub halted_at: Option<DateTime<Utc>>,
    /// Whether a paused sandbox kept its memory.
    pub has_memory: bool,
    /// Paused by a shutdown and not by its user: any traffic wakes it, and its timeout runs on.
    pub parked: bool,
    /// Why it stopped, or why it could not be paused.
    pub cause: Option<String>,
    /// Oldest first.
    #[serde(default)]
    pub events: Vec<Event>,
    /// Changes whenever connections into it are lost.
    #[serde(skip)]
    pub epoch: u64,
}

/// Leaves out the tokens and the variables.
impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sandbox").field("id", &self.id).field("state", &self.state).finish_non_exhaustive()
    }
}

impl Sandbox {
    pub fn labels(&self) -> &Labels {
        &self.labels
    }

    pub fn has_labels(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<DateTime<Utc>> {
        let paused_at = self.halted_at.filter(|_| self.state == State::Paused)?;
        Some(paused_at + seconds(self.lifecycle.retention?))
    }

    /// Whether it counts against limits.
    pub fn is_live(&self) -> bool {
        !matches!(self.state, State::Paused | State::Stopped)
    }

    /// The end of a timeout that starts now, within the profile's `max`.
    pub(crate) fn end_after(&self, timeout: Option<u64>) -> Option<DateTime<Utc>> {
        let asked = timeout.map(|timeout| Utc::now() + seconds(timeout));
        let latest = self.profile.timeouts.max.map(|max| self.started_at + seconds(max));
        asked.into_iter().chain(latest).min()
    }

    /// Starts the clock.
    pub(crate) fn begin_run(&mut self, timeout: Option<u64>) {
        self.started_at = Utc::now();
        self.ends_at = self.end_after(timeout.or(self.lifecycle.timeout));
    }

    pub(crate) fn position(&self) -> Position {
        Position { index: self.index, count: self.count, seed: self.seed }
    }
}

pub(crate) fn seconds(seconds: u64) -> TimeDelta {
    TimeDelta::seconds(seconds.min(LONGEST_SECONDS) as i64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifecycle {
    pub on_timeout: OnTimeout,
    /// Whether traffic wakes it.
    pub auto_resume: bool,
    /// Seconds that it may stay paused.
    pub retention: Option<u64>,
    /// The seconds that it was first given, and is given again by a resume that names none. Control fills it in.
    pub timeout: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    Kill,
    Pause,
    /// Pause without memory.
    PauseFiles,
}

/// How the proxy treats the sandbox's own ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// They need the traffic token.
    pub private: bool,
    /// Replaces the `Host` header, with `${PORT}` standing for the port.
    pub host_mask: Option<String>,
}

/// Makes a repeated create return the sandbox of the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    /// Tells whether a repeat asks for the same thing.
    pub fingerprint: String,
}

/// What a caller asks of new sandboxes. What is absent is inherited from the source.
#[derive(Clone, Default)]
pub struct Request {
    /// Seconds. Without it the profile's applies, then `fallback_timeout`, and then none.
    pub timeout: Option<u64>,
    pub fallback_timeout: Option<u64>,
    pub env: BTreeMap<String, String>,
    pub labels: Labels,
    /// Child `i` gets [`child_seed`] of this. Random when absent.
    pub seed: Option<u64>,
    pub owner: Option<String>,
    /// Start only these children of the count.
    pub indexes: Option<Vec<u32>>,
    /// Start them from the source's files, without its processes.
    pub boot: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub mounts: Vec<VolumeMount>,
    pub egress: Option<Egress>,
    pub ingress: Option<Ingress>,
    pub lifecycle: Option<Lifecycle>,
    pub idempotency: Option<Idempotency>,
}

/// A request's rules for outbound traffic. They can only narrow what the template declares.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Egress {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub internet_access: Option<bool>,
}

impl Egress {
    pub(crate) fn rules(&self) -> NetworkRules {
        const EVERYTHING: &str = "0.0.0.0/0";
        let mut deny = self.deny.clone();
        if self.internet_access == Some(false) && !deny.iter().any(|rule| rule == EVERYTHING) {
            deny.push(EVERYTHING.into());
        }
        NetworkRules { allow: self.allow.clone(), deny, host_ports: Vec::new() }
    }
}

/// A child's `AENV_FORK_INDEX`, `AENV_FORK_COUNT` and `AENV_FORK_SEED`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub index: u32,
    pub count: u32,
    pub seed: u64,
}

/// A seed that differs for every index. It has 32 bits, the most that NumPy and many others take.
pub fn child_seed(seed: u64, index: u32) -> u64 {
    // Each step permutes the 32-bit numbers, so two indexes never collide.
    fn mix(mut x: u32) -> u32 {
        x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }
    let base = mix(mix(seed as u32 ^ 0x9e37_79b9) ^ (seed >> 32) as u32);
    mix(base.wrapping_add(index)).into()
}
