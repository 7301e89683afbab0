//! The bodies of the routes under `/aenv/v1`, shared with the CLI.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// With the administrator's key, the project to act in. Other keys may only name their own.
pub const PROJECT_HEADER: &str = "aenv-project";

/// `GET /aenv/v1/status`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub backend: String,
    /// Why this backend was chosen.
    pub backend_reason: String,
    pub project: String,
    /// With the children of jobs.
    pub running: usize,
    pub paused: usize,
    pub pools: Vec<PoolStatus>,
    pub spares: Vec<SpareStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    pub name: String,
    pub ready: usize,
    pub claimed: usize,
    pub warm: u32,
    pub max: Option<u32>,
    /// Why the last refill failed, until one succeeds.
    pub error: Option<String>,
}

/// What `warm` left ready.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpareStatus {
    pub name: String,
    pub ready: usize,
}

/// `GET /aenv/v1/sandboxes?label=k=v&label=…` gives these, oldest first, and `GET /aenv/v1/sandboxes/{id}` one.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SandboxRow {
    pub id: String,
    /// `creating`, `running`, `pausing`, `paused`, `resuming`, `snapshotting`, `forking` or `stopped`. In its logs,
    /// and in a list that asks for those, also `deleted`.
    pub state: String,
    /// The name or the sandbox that it was started from.
    pub source: String,
    /// The name at the root of its forks.
    #[serde(default)]
    pub template: String,
    pub labels: BTreeMap<String, String>,
    /// Its `AENV_FORK_INDEX`, or its index in its job.
    pub index: u32,
    pub cpus: u32,
    pub memory_mib: u64,
    pub started_at: DateTime<Utc>,
    pub ends_at: Option<DateTime<Utc>>,
    /// Why it stopped.
    pub cause: Option<String>,
    /// What it has run out of: `memory`, `processes` or `disk`.
    #[serde(default)]
    pub limits_hit: Vec<String>,
    /// Those of a group, the main one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    /// The job that it is a child of. Such a sandbox can only be looked at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// If it runs, and the list asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// Of all its CPUs.
    pub cpu_percent: f64,
    pub memory_mib: u64,
}

/// `GET /aenv/v1/sandboxes/{id}/logs`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SandboxLogs {
    pub sandbox: SandboxRow,
    pub events: Vec<Event>,
    /// The latest, oldest first.
    pub commands: Vec<Command>,
    /// Why there are none, or why they may be out of date.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Command {
    pub pid: u32,
    /// Empty in a sandbox whose snapshot an earlier release took, which has no times or causes either.
    pub command: String,
    pub started_at: Option<DateTime<Utc>>,
    /// How long it ran.
    pub millis: Option<u64>,
    /// `running`, or how it ended.
    pub status: String,
    pub exit_code: Option<i32>,
    /// What ended it, if it did not end by itself.
    pub cause: Option<String>,
    /// Bytes of output in all.
    pub written: u64,
    /// The end of it, from all streams.
    pub output: String,
}

/// `GET /aenv/v1/sandboxes/{id}/events` gives these, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub at: DateTime<Utc>,
    /// The state that it entered.
    pub state: String,
    pub cause: Option<String>,
}

/// `GET /aenv/v1/latencies` gives the latest of these, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Latency {
    /// `creating`, `pausing`, `resuming`, `snapshotting` or `forking`.
    pub phase: String,
    pub at: DateTime<Utc>,
    pub millis: f64,
}

/// `POST /aenv/v1/fork` answers 201 with one [`Child`] for each index.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// A template, a snapshot, a pool or a sandbox's id.
    pub source: String,
    /// 1 when absent.
    pub count: Option<u32>,
    /// Seconds. When absent, the source's `timeout`, or else an hour.
    pub timeout: Option<u64>,
    pub seed: Option<u64>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    /// False boots the children from the source's files, without its processes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// False cuts the children off from every address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub internet_access: Option<bool>,
    /// False makes their ports need a token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_ports: Option<bool>,
}

/// Either `id` and `access_token`, or `error`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Child {
    pub index: u32,
    pub id: Option<String>,
    /// For `X-Access-Token`.
    pub access_token: Option<String>,
    pub error: Option<String>,
}

/// `POST /aenv/v1/sandboxes/{id}/connect` resumes a paused sandbox, and leaves a running one and its timeout alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    /// False boots a paused sandbox from its files, and drops its processes.
    pub memory: Option<bool>,
}

/// The answer to a [`Connect`].
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Access {
    pub id: String,
    pub access_token: String,
    /// Whether this call resumed it.
    pub resumed: bool,
}

/// `POST /aenv/v1/sandboxes/{id}/rollback` answers 204.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot's name or id.
    pub snapshot: String,
}

/// `POST /aenv/v1/sandboxes/delete` deletes the sandboxes that have every one of the labels.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeleteSandboxes {
    pub labels: BTreeMap<String, String>,
    /// Needed when there are no labels, so that an empty variable deletes nothing.
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Deleted {
    pub deleted: Vec<String>,
}

/// `GET /aenv/v1/names` gives these, sorted by name.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NameRow {
    pub name: String,
    /// `template`, `snapshot`, `pool` or `fork`.
    pub kind: String,
    /// Empty if no build of it has succeeded yet.
    pub id: String,
    /// The name that a file derives it from.
    #[serde(default)]
    pub from: Option<String>,
    /// `ready`, `lazy`, `building` or `error`.
    pub status: String,
    /// Why its last build or run failed. If it has an `id`, it still stands for what it did before.
    #[serde(default)]
    pub error: Option<String>,
    pub tags: Vec<String>,
    pub file: Option<String>,
    pub updated_at: DateTime<Utc>,
}

/// `POST /aenv/v1/warm` answers 200 with one [`Warmed`] for each name, or at once with 202 and `[]` if `detach` is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Warm {
    pub names: Vec<String>,
    /// How many of each to have ready. 0 only builds.
    pub count: u32,
    /// Seconds until unclaimed spares are deleted. 900 when absent.
    pub ttl: Option<u64>,
    #[serde(default)]
    pub detach: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Warmed {
    pub name: String,
    pub ready: usize,
    pub error: Option<String>,
}

/// `POST /aenv/v1/keys` answers 201 with a [`Key`]. The routes for keys are the administrator's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub project: String,
}

/// `GET /aenv/v1/keys` lists these, and `DELETE /aenv/v1/keys/{id}` revokes one. `POST /aenv/v1/keys/{id}/rotate`
/// replaces one. The administrator's has the id `admin`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    /// Absent for the administrator's.
    pub project: Option<String>,
    pub created_at: DateTime<Utc>,
    /// Shown only when the key is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// `POST /aenv/v1/gc`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Collected {
    pub snapshots_deleted: usize,
    pub snapshots_kept: usize,
}

/// `POST /aenv/v1/published/{name}`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Published {
    pub name: String,
    /// What the object store had already is not counted.
    pub uploaded_bytes: u64,
}

/// `POST /aenv/v1/shutdown` answers once every sandbox is paused. The process exits soon after.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Shutdown {
    pub pid: u32,
    pub paused: usize,
    /// A line for each sandbox that could not keep its memory, or could not be kept at all.
    pub warnings: Vec<String>,
}

/// `GET /aenv/v1/project`
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProjectInfo {
    pub name: String,
    pub limits: Limits,
    pub grants: Grants,
    pub logins: Vec<Login>,
}

/// What is absent has no limit.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    pub sandboxes: Option<u32>,
    pub builds: Option<u32>,
}

/// `POST /aenv/v1/project/grant` adds these, and `POST /aenv/v1/project/revoke` takes them away.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Grants {
    /// TCP ports of the server's host.
    pub host_ports: Vec<u16>,
    /// Addresses or CIDR blocks.
    pub private_ranges: Vec<String>,
    /// Pulling images with the server's registry logins.
    pub server_logins: bool,
    /// Building Dockerfiles, where the server has a builder on its host.
    pub dockerfiles: bool,
    /// Running Docker inside a sandbox, where sandboxes are containers.
    pub nesting: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Login {
    pub registry: String,
    pub username: String,
}

/// `PUT /aenv/v1/project/logins/{registry}` answers 204.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLogin {
    pub username: String,
    pub password: String,
}

/// A template or a snapshot as an image. `GET /aenv/v1/images` gives those that are built, or the one of `?name=`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Image {
    /// With its tag, unless that is the default. For an image of a registry, its reference in full.
    pub name: String,
    /// What starts this very version.
    pub source: String,
    /// Differs whenever the content does.
    pub snapshot: String,
    pub created_at: DateTime<Utc>,
    pub cpus: u32,
    pub memory_mib: u64,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// `POST /aenv/v1/images` makes the template of an image in a registry, unless it exists, and answers with an [`Image`].
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pull {
    pub image: String,
}
