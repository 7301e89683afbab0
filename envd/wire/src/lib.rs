//! Wire types shared by envd and the host.
//!
//! Old copies of envd live on in snapshots, so fields are only ever added, and unknown ones are ignored.

#![forbid(unsafe_code)]

pub mod archive;
pub mod connect;
pub mod filesystem;
pub mod init;
mod json;
pub mod process;
pub mod quiesce;
pub mod route;
pub mod volume;
pub mod xdr;

use serde::{Deserialize, Serialize};

/// The port that E2B's SDKs ask for, and envd's vsock port.
pub const ENVD_PORT: u16 = 49983;

/// The version of E2B's envd whose features this one has. The SDKs gate calls on it.
pub const ENVD_VERSION: &str = "0.6.13";

/// The version of the routes under `/aenv/` and of the `aenv` fields in E2B's messages.
pub const PROTOCOL: u32 = 1;

/// The answer to `POST /aenv/init`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub protocol: u32,
}

/// The answer to `GET /metrics`. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub ts: i64,
    pub cpu_count: u32,
    /// Of all processors, since the previous request.
    pub cpu_used_pct: f64,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
    /// Whether the kernel has killed a process for memory since this sandbox got its identity.
    pub out_of_memory: bool,
    pub out_of_processes: bool,
    pub out_of_disk: bool,
}

/// With less room than this a disk counts as full: a write fails somewhat before the last block is taken.
pub const FULL_DISK_BYTES: u64 = 2 << 20;

/// A message with no fields: `{}`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Empty {}
