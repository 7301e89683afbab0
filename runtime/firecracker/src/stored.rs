//! What the backend keeps in the journal and in manifests.

use aenv_backend::ProcessId;
use aenv_backend::layers::Merged;
use aenv_image::LayerId;
use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const FORMAT: u64 = 1;

/// What a guest was booted with, and stays tied to through all its snapshots.
#[derive(Clone, Serialize, Deserialize)]
pub struct Platform {
    pub cpu: String,
    pub kernel: String,
    pub firecracker: String,
    pub firecracker_version: String,
    pub drive_bytes: u64,
    /// Absent for a guest that aenv 0.1.0 booted, which spreads its writes over the whole drive.
    pub drive_quota: Option<u64>,
}

/// A manifest's notes on its memory.
#[derive(Serialize, Deserialize)]
pub struct Detail {
    pub version: u64,
    pub platform: Platform,
}

/// A running microVM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u64,
    pub process: ProcessId,
    pub platform: Platform,
    /// Its name in the block server.
    pub drive: String,
    /// The layers under the drive's upper.
    pub disk: Vec<LayerId>,
    /// Shortens `disk` in snapshots.
    pub merged: Option<Merged>,
    /// Its memory as it was at the load or the last snapshot: what the next Diff goes on top of.
    pub memory: Vec<LayerId>,
    /// How many snapshots of its memory have been seen through.
    pub snapshots: u64,
}

pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T> {
    let is_known = value["version"]
        .as_u64()
        .is_some_and(|version| version <= FORMAT);
    ensure!(is_known, "a newer aenv made this sandbox: upgrade aenv");
    Ok(T::deserialize(value)?)
}
