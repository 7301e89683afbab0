//! Asking this host's server for a blob's bytes, which in a cluster it may get from other nodes.
//!
//! A connection carries one [`Wanted`] as JSON, and then the bytes or nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const SOCKET: &str = "neighbours";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub struct Wanted {
    /// The key of the blob's index.
    pub index: String,
    pub blob: String,
    pub blob_bytes: u64,
    pub range: Range<u64>,
}

pub fn listen(store: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(store.join(SOCKET));
    at_socket(store, UnixListener::bind)
}

/// The bytes are unchecked.
pub fn ask(store: &Path, wanted: &Wanted) -> io::Result<Vec<u8>> {
    let mut server = at_socket(store, UnixStream::connect)?;
    server.set_read_timeout(Some(PATIENCE))?;
    server.write_all(&serde_json::to_vec(wanted)?)?;
    server.shutdown(Shutdown::Write)?;
    let mut bytes = Vec::new();
    server.read_to_end(&mut bytes).map(|_| bytes)
}

/// A socket's path must be short, and a store's need not be.
fn at_socket<T>(store: &Path, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(store)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
}
