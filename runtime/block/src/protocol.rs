//! The server's socket. A connection carries one line of JSON each way: a [`Message`], then a `Result<T, Error>`.
//!
//! A server outlives the program that started it, so a newer client must keep speaking every older version.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::DiskSpec;

pub const VERSION: u32 = 1;
pub const SOCKET: &str = "socket";
pub const MAX_REQUEST_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Message<R> {
    pub version: u32,
    pub request: R,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Info,
    Attach(DiskSpec),
    Get {
        name: String,
    },
    /// `flush_error` is what the client met in writing out the device's page cache.
    Seal {
        name: String,
        flush_error: Option<String>,
        /// Whether that was a full disk. Older clients do not say.
        #[serde(default)]
        is_host_full: bool,
    },
    Detach {
        name: String,
    },
    List,
    Shutdown,
}

/// A short path to the socket in a folder: a socket's address holds 107 bytes, and a home may lie deeper.
pub struct SocketAddress(File);

impl SocketAddress {
    pub fn in_dir(dir: &Path) -> io::Result<Self> {
        File::open(dir).map(Self)
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.0.as_raw_fd()).into()
    }
}
