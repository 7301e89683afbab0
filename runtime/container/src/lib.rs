//! The container backend: namespaces, overlayfs and CRIU.
//!
//! A guest's mounts are made in a mount namespace that only its launcher sees, so they vanish with the guest and the
//! host's mount table holds just one entry for each image.

mod backend;
pub mod bare;
mod criu;
mod dev;
mod disk;
mod files;
mod idmap;
mod images;
mod init;
mod inside;
mod instance;
mod ports;
mod room;
mod seccomp;
mod spares;
mod stage;

pub use crate::backend::{Config, Containers};
pub use crate::criu::{MINIMUM_CRIU, check_criu};
pub use crate::init::container_init_main;
