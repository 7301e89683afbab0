//! The container backend: namespaces, overlayfs and CRIU.
//!
//! A guest's mounts are made in a mount namespace that only its launcher sees, so they vanish with the guest and the
//! host's mount table holds just one entry for each image, and for each template's files.

mod backend;
pub mod bare;
mod capture;
mod connections;
mod criu;
mod dev;
mod files;
mod idmap;
mod init;
mod inside;
mod instance;
mod locks;
mod lowers;
mod nesting;
mod ports;
mod record;
mod room;
mod size;
mod spare_disks;
mod stage;
mod start;

pub use crate::backend::{Config, Containers};
pub use crate::criu::{CRIU_CHANGES, Criu, PINNED_CRIU, PINNED_CRIU_SHA1, PINNED_CRIU_SHA256};
pub use crate::idmap::ROOT as ROOT_ON_HOST;
pub use crate::init::container_init_main;
