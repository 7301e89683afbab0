//! The Firecracker backend: a jailed microVM for each sandbox, whose disk and memory are stacks of overlaybd layers.
//!
//! A jail is a tmpfs in a mount namespace of its own, so it vanishes with its Firecracker. That process is trusted no
//! more than its guest: the host follows no link in a jail, and bounds whatever it reads from one.

mod api;
mod backend;
pub mod bare;
mod capture;
mod console;
mod copies;
mod cpu;
mod initramfs;
mod instance;
mod jail;
mod kernel;
mod machine;
mod paused;
mod probe;
mod programs;
mod signals;
mod start;
mod stored;
mod volumes;
mod vsock;
mod working_set;

use aenv_model::{Error, ErrorKind};
use anyhow::Result;

pub use crate::backend::{Config, MicroVms};
pub use crate::cpu::{check_cpu, has_pvm};
pub use crate::kernel::{BOOT_MODULES, Kernel, NESTING_MODULES};
pub use crate::probe::boot_a_guest;
pub use crate::programs::{Programs, libraries};

fn invalid(message: String) -> anyhow::Error {
    Error::new(ErrorKind::Invalid, message).into()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Short enough for a file's name.
fn digest(bytes: &[u8]) -> String {
    use sha2::Digest;
    hex::encode(&sha2::Sha256::digest(bytes)[..12])
}
