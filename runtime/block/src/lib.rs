//! The block server: shows stacks of overlaybd layers to the kernel, as ublk devices or as FUSE files.
//!
//! The server is a process of its own, one for each home, so that disks keep working while the API server is
//! down. [`BlockClient`] finds it or starts it.

mod backing;
mod client;
mod disk;
mod fuse;
mod loop_device;
mod protocol;
mod server;
mod throttle;
mod ublk;
mod udev;

use std::fmt::Display;
use std::io;

pub use client::{BlockClient, BlockConfig};
pub use disk::{Attached, DiskKind, DiskSpec, Error, ServerInfo, Transport};
pub use loop_device::LoopDevice;
pub use server::block_server_main;
pub use throttle::limit_drives;
pub use ublk::check_ublk;
pub use udev::keep_udev_away;

/// Says what was being done when an error came, and keeps its kind.
trait Context<T> {
    fn context(self, doing: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("{doing}: {error}")))
    }
}
