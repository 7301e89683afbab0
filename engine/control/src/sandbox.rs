//! What control knows of a sandbox, and what a caller may ask for. The record is stored as JSON.

use std::collections::BTreeMap;

use aenv_model::{Mount, NetworkRules, Project, Rule};
use aenv_node_api::{LimitsHit, SandboxId, SandboxStatus, State};
use aenv_wire::init::Defaults;
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use crate::table::Cursor;
use crate::{Event, Labels, Phase, Profile, random_hex};

/// How long a sandbox that died stays listed with its cause.
const STOPPED_FOR: TimeDelta = TimeDelta::minutes(10);
/// A start at its project's limit may be waiting for a kill, so the first retry comes soon.
const FIRST_RETRY: TimeDelta = TimeDelta::milliseconds(50);
const LONGEST_RETRY: TimeDelta = TimeDelta::seconds(5);
/// Longer times are cut to this, a century, so that dates cannot overflow.
const LONGEST_SECONDS: u64 = 100 * 366 * 24 * 3600;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    /// A user's, or a child that a file keeps running. Only these are stored, listed and reached by traffic.
    #[default]
    Listed,
    Spare,
    /// A build's or a job's.
    Work,
}

/// How far control has got with a sandbox, whatever its node says of it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    Starting,
    #[default]
    HandedOut,
    Ending,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub project: Project,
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
    /// Paused by a shutdown, a move or a lack of memory, and not by its user: any traffic wakes it, and its timeout
    /// runs on.
    #[serde(rename = "parked")]
    pub wakes_on_use: bool,
    /// Oldest first.
    #[serde(default)]
    pub events: Vec<Event>,

    /// Present if it works for a job.
    #[serde(skip)]
    pub child: Option<JobChild>,
    /// Until the table takes them.
    #[serde(skip)]
    pub(crate) ended_phases: Vec<Phase>,
    #[serde(skip)]
    pub(crate) role: Role,
    #[serde(skip)]
    pub(crate) stage: Stage,
    /// The newest that the node has given.
    #[serde(skip)]
    pub(crate) status: Option<SandboxStatus>,
    /// Why control ended it, or could not pause or delete it.
    #[serde(skip)]
    pub(crate) problem: Option<String>,
    /// It counts against limits while it waits to be resumed.
    #[serde(skip)]
    pub(crate) has_room_reserved: bool,
    /// Its guest is being taken away or replaced, so traffic waits for how that ends.
    #[serde(skip)]
    pub(crate) holds_traffic: bool,
    /// It has had traffic at least as lately as this.
    #[serde(skip, default = "Utc::now")]
    pub(crate) active_at: DateTime<Utc>,
    /// When a kill that failed is tried again.
    #[serde(skip)]
    pub(crate) retry_at: Option<DateTime<Utc>>,
    #[serde(skip)]
    pub(crate) failed_kills: u32,
    /// A spare's memory, once it has been measured.
    #[serde(skip)]
    pub(crate) measured_mib: Option<u64>,
}

/// Which child of which job a sandbox is, or grades.
#[derive(Clone, Debug)]
pub struct JobChild {
    pub job: String,
    pub index: u32,
}

/// Leaves out the tokens and the variables.
impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sandbox")
            .field("id", &self.id)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}

impl Sandbox {
    /// Takes over the identity of `spare`, and with no position asked for its seed, so that nothing need change.
    pub(crate) fn new(
        role: Role,
        project: &Project,
        template_id: &str,
        profile: Profile,
        position: Option<Position>,
        spare: Option<&Self>,
    ) -> Self {
        let alone = || Position {
            index: 0,
            count: 1,
            seed: child_seed(rand::random(), 0),
        };
        let Position { index, count, seed } =
            position.or(spare.map(Self::position)).unwrap_or_else(alone);
        let now = Utc::now();
        Self {
            id: spare.map_or_else(SandboxId::random, |spare| spare.id.clone()),
            project: project.clone(),
            source: String::new(),
            template: String::new(),
            template_id: template_id.to_owned(),
            pool: None,
            owner: None,
            index,
            count,
            seed,
            machine_id: spare.map_or_else(random_hex::<16>, |spare| spare.machine_id.clone()),
            access_token: random_hex::<24>(),
            traffic_token: random_hex::<24>(),
            profile,
            env: BTreeMap::new(),
            requested_mounts: Vec::new(),
            labels: Labels::new(),
            lifecycle: Lifecycle::default(),
            ingress: Ingress::default(),
            internet_access: None,
            idempotency: None,
            created_at: now,
            started_at: now,
            ends_at: None,
            halted_at: spare.and_then(|spare| spare.halted_at),
            wakes_on_use: spare.is_some_and(|spare| spare.wakes_on_use),
            events: Vec::new(),
            child: None,
            ended_phases: Vec::new(),
            role,
            stage: Stage::Starting,
            status: spare.and_then(|spare| spare.status.clone()),
            problem: None,
            has_room_reserved: false,
            holds_traffic: false,
            active_at: now,
            retry_at: None,
            failed_kills: 0,
            measured_mib: None,
        }
    }

    /// The node's, from when the sandbox is handed out until control ends it. A gateway has only the record of one that
    /// it knows to be running.
    pub fn state(&self) -> State {
        match self.stage {
            Stage::Starting => State::Creating,
            Stage::HandedOut => self
                .status
                .as_ref()
                .map_or(State::Running, SandboxStatus::state),
            Stage::Ending => State::Stopped,
        }
    }

    /// Why it stopped, or why it could not be paused.
    pub fn cause(&self) -> Option<&str> {
        let of_node = self
            .status
            .as_ref()
            .and_then(|status| status.cause.as_deref());
        let of_node = of_node.filter(|_| self.stage != Stage::Starting);
        if self.stage == Stage::Ending {
            self.problem.as_deref().or(of_node)
        } else {
            of_node.or(self.problem.as_deref())
        }
    }

    /// Changes whenever connections into it may have been lost.
    pub fn version(&self) -> u64 {
        self.status.as_ref().map_or(0, |status| status.version)
    }

    /// False for one that was paused without it.
    pub fn has_memory(&self) -> bool {
        self.status.as_ref().is_none_or(|status| status.has_memory)
    }

    pub fn services(&self) -> Vec<String> {
        self.status
            .as_ref()
            .map(|status| status.services.clone())
            .unwrap_or_default()
    }

    pub fn limits_hit(&self) -> LimitsHit {
        self.status
            .as_ref()
            .map(|status| status.limits_hit)
            .unwrap_or_default()
    }

    pub fn cursor(&self) -> Cursor {
        (self.created_at.timestamp_micros(), self.id.clone())
    }

    pub fn has_labels(&self, wanted: &Labels) -> bool {
        wanted
            .iter()
            .all(|(key, value)| self.labels.get(key) == Some(value))
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<DateTime<Utc>> {
        let paused_at = self.halted_at.filter(|_| self.state() == State::Paused)?;
        Some(paused_at + seconds(self.lifecycle.retention?))
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.state(), State::Paused | State::Stopped)
    }

    /// Whether people see it. A job's child can only be looked at.
    pub(crate) fn is_shown(&self) -> bool {
        self.role == Role::Listed || self.child.is_some()
    }

    /// Whether it counts against limits. One that was evicted does, since its node resumes it unasked.
    pub(crate) fn takes_room(&self) -> bool {
        match self.stage {
            Stage::Starting => true,
            Stage::HandedOut => {
                self.has_room_reserved || self.status.as_ref().is_none_or(SandboxStatus::is_active)
            }
            Stage::Ending => false,
        }
    }

    /// Paused by its user or its timeout.
    pub(crate) fn is_held_paused(&self) -> bool {
        self.state() == State::Paused && !self.wakes_on_use
    }

    pub(crate) fn mounts(&self, volume: &str) -> bool {
        self.profile
            .mounts
            .iter()
            .any(|mount| mount.volume == volume)
    }

    pub(crate) fn follow(&mut self, status: SandboxStatus) {
        let has_halted = matches!(status.state(), State::Paused | State::Stopped);
        if status.state() == State::Running {
            self.halted_at = None;
            self.wakes_on_use = false;
        } else if has_halted && self.halted_at.is_none() {
            self.halted_at = Some(Utc::now());
            // Nobody has been told of this pause yet, so the sandbox must still answer.
            self.wakes_on_use = status.state() == State::Paused;
        } else if status.state() == State::Stopped && self.status.is_some() {
            self.halted_at = Some(Utc::now());
        }
        if let Some((state, lasted)) = status.passed {
            self.note_passed(state, lasted);
        }
        if self.stage == Stage::HandedOut {
            self.profile.machine = status.machine;
        }
        self.status = Some(status);
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.stage == Stage::Starting
    }

    pub(crate) fn hand_out(&mut self) {
        if self.stage == Stage::Starting {
            self.stage = Stage::HandedOut;
        }
    }

    pub(crate) fn end(&mut self, cause: Option<String>) {
        if self.stage != Stage::Ending {
            self.problem = cause;
        }
        self.stage = Stage::Ending;
        self.halted_at = Some(Utc::now());
        self.retry_at = None;
    }

    pub(crate) fn retry_after_failure(&mut self, problem: String) {
        self.problem = Some(problem);
        self.retry_at =
            Some(Utc::now() + (FIRST_RETRY * (1 << self.failed_kills.min(8))).min(LONGEST_RETRY));
        self.failed_kills += 1;
    }

    /// When the clock has to look at it.
    pub(crate) fn due_time(&self) -> Option<DateTime<Utc>> {
        if self.retry_at.is_some() || self.role != Role::Listed {
            return self.retry_at;
        }
        match self.state() {
            State::Running => {
                let idle_at = self
                    .profile
                    .timeouts
                    .idle
                    .map(|idle| self.active_at + seconds(idle));
                self.ends_at.into_iter().chain(idle_at).min()
            }
            State::Paused if self.wakes_on_use => self.ends_at,
            State::Paused => self.expires_at(),
            State::Stopped => self.halted_at.map(|stopped| stopped + STOPPED_FOR),
            _ => None,
        }
    }

    /// Of its new commands.
    pub(crate) fn defaults(&self) -> Defaults {
        let own = [
            ("AENV_SANDBOX_ID", self.id.to_string()),
            ("AENV_FORK_INDEX", self.index.to_string()),
            ("AENV_FORK_COUNT", self.count.to_string()),
            ("AENV_FORK_SEED", self.seed.to_string()),
            ("E2B_SANDBOX", "true".to_owned()),
            ("E2B_SANDBOX_ID", self.id.to_string()),
            ("E2B_TEMPLATE_ID", self.template_id.clone()),
        ];
        let mut defaults = self.profile.defaults.clone();
        let upstreams = self.profile.upstreams.iter();
        defaults
            .env
            .extend(upstreams.flat_map(|it| it.upstream.variables()));
        defaults
            .env
            .extend(own.map(|(name, value)| (name.to_owned(), value)));
        defaults
    }

    /// The end of a timeout that starts now, within the profile's `max`.
    pub(crate) fn end_after(&self, timeout: Option<u64>) -> Option<DateTime<Utc>> {
        let asked = timeout.map(|timeout| Utc::now() + seconds(timeout));
        let latest = self
            .profile
            .timeouts
            .max
            .map(|max| self.started_at + seconds(max));
        asked.into_iter().chain(latest).min()
    }

    /// Starts the clock.
    pub(crate) fn begin_run(&mut self, timeout: Option<u64>) {
        self.started_at = Utc::now();
        self.ends_at = self.end_after(timeout.or(self.lifecycle.timeout));
    }

    pub(crate) fn position(&self) -> Position {
        Position {
            index: self.index,
            count: self.count,
            seed: self.seed,
        }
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
    pub mounts: Vec<Mount<String>>,
    pub egress: Option<Egress>,
    pub ingress: Option<Ingress>,
    pub lifecycle: Option<Lifecycle>,
    pub idempotency: Option<Idempotency>,
}

/// A request's rules for outbound traffic. They can only narrow what the template declares.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Egress {
    pub rules: NetworkRules,
    pub internet_access: Option<bool>,
}

impl Egress {
    pub(crate) fn rules(&self) -> NetworkRules {
        let mut rules = self.rules.clone();
        if self.internet_access == Some(false) && !rules.deny.contains(&Rule::everything()) {
            rules.deny.push(Rule::everything());
        }
        rules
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
