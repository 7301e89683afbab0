//! What callers ask of the block server, and what it answers.

use std::path::PathBuf;

use aenv_image::LayerId;
use serde::{Deserialize, Serialize};

/// A disk to attach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSpec {
    /// Chosen by the caller: up to 200 of `A-Z a-z 0-9 . _ -`, not starting with a dot.
    pub name: String,
    /// Lowest first.
    pub layers: Vec<LayerId>,
    /// In bytes, a multiple of 512. Whatever no layer covers reads as zeroes.
    pub size: u64,
    pub kind: DiskKind,
}

/// What a disk is for, which decides what its path is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskKind {
    /// A microVM's writable drive: a ublk device node, or without ublk a regular file (mode 0600; it takes `chown`
    /// and `chmod`, and can be bind-mounted). Writes that need more than `quota` bytes in one upper get `ENOSPC`.
    /// Others wait while the host's disk is full.
    Drive { quota: Option<u64> },
    /// Always a read-only block device, for the host to mount: ublk, or a loop device.
    Image,
    /// Always a read-only regular file (mode 0444) that keeps its page cache, for siblings to map privately.
    Memory,
}

/// How the kernel reaches a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Ublk,
    Fuse,
}

/// A disk that is being served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    /// As it was attached, with each layer sealed since then added to `layers`.
    pub spec: DiskSpec,
    pub path: PathBuf,
    pub transport: Transport,
}

/// The running server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerInfo {
    pub pid: u32,
    /// What drives and images get.
    pub transport: Transport,
    /// Why that is not ublk.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Error {
    #[error("no disk named {0} is attached")]
    NotFound(String),
    #[error("a different disk named {0} is attached; detach it first")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
    /// The server could not be started, or did not answer.
    #[error("the block server is unavailable: {0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
    /// The home's disk had no room.
    #[error("{0}")]
    Full(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded => {
                Self::Full(error.to_string())
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl DiskSpec {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { name, size, .. } = self;
        let is_plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=200).contains(&name.len()) || name.starts_with('.') {
            return Err(Error::Invalid(format!(
                "{name:?} cannot name a disk: use up to 200 letters, digits, dots, dashes and underscores, with no dot first"
            )));
        }
        if !(1..1 << 58).contains(size) || !size.is_multiple_of(aenv_overlaybd::SECTOR) {
            return Err(Error::Invalid(format!(
                "a disk's size is a positive multiple of 512 below 2^58, not {size}"
            )));
        }
        Ok(())
    }
}
