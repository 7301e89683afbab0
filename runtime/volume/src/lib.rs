//! Volumes: host directories that outlive sandboxes. Containers bind them, and microVMs mount them over [`Nfs`].
//!
//! Guests write whatever they like in a volume, symbolic links included, and this code runs as root. So it never
//! joins a guest's or a client's path to a host path: it works from descriptors, which the kernel confines.

mod content;
mod image;
mod nfs;
mod room;
mod shared;
mod tree;
mod volumes;

pub use nfs::{NFS_PORT, Nfs, nfs_mount};
pub use shared::SharedVolumes;
pub use volumes::{VolumeSize, Volumes};
