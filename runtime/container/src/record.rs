//! What is stored of a container, beside its layers and CRIU's images.

use std::path::PathBuf;

use aenv_backend::layers::Merged;
use aenv_backend::{Filesystem, PartId, ProcessId, VolumeMount};
use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const FORMAT: u64 = 2;

/// What the journal keeps of a running container.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u64,
    pub process: ProcessId,
    /// The device, which is the guest's for as long as its process lives.
    pub disk: PathBuf,
    /// The block server's name for it. Version 1 had a plain file there.
    pub drive: Option<String>,
    /// The read-only disks under it, lowest first.
    #[serde(default)]
    pub sealed: Vec<Filesystem>,
    /// What has been sealed of it.
    #[serde(default)]
    pub own: Filesystem,
    pub merged: Option<Merged>,
    /// The images that it was last dumped to or restored from, after all that they stand on.
    #[serde(default)]
    pub images: Vec<PartId>,
    pub envd: String,
    pub volumes: Vec<Volume>,
}

/// What a manifest keeps beside CRIU's images.
#[derive(Serialize, Deserialize)]
pub struct Detail {
    pub version: u64,
    /// Absent if the guest was idle. Only its `/dev` is then stored, and a new envd is booted in place of a restore.
    pub criu: Option<String>,
    pub envd: String,
    pub volumes: Vec<Volume>,
    /// A connection within the guest was being opened. A restore sends its first packet again, which must wait for the end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delays_connections: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub path: String,
    /// `path` with the guest's links resolved.
    pub mount_point: String,
    /// Absent for an empty stand-in.
    pub source: Option<VolumeMount>,
}

pub fn read<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    ensure!(
        value["version"]
            .as_u64()
            .is_some_and(|version| version <= FORMAT),
        "a newer aenv made this sandbox: upgrade aenv"
    );
    Ok(T::deserialize(value)?)
}
