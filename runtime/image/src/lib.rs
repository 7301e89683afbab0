//! Images and the layer store.
//!
//! [`Images`] turns an `ImageSource` into a stack of overlaybd layers that hold one ext4 filesystem, and keeps them in
//! a [`LayerStore`]. The layers that sandboxes and snapshots write live in the same store. A layer may also
//! stay in a [`Bucket`] or a registry, and be read on demand through the store's cache.

#![deny(unsafe_code)]

mod cache_checksum;
mod config;
mod convert;
mod converter;
mod debian;
mod debian_keys;
mod dockerfile;
mod error;
mod images;
mod native;
mod oci;
mod registry;
mod remote;
mod store;
mod tarballs;
mod tenant;

pub use aenv_buildkit::Engine;

pub use crate::config::{ImagesConfig, ObjectStoreConfig, RegistryConfig};
pub use crate::debian_keys::debian_keyring;
pub use crate::images::{Found, Image, Images};
pub use crate::registry::client_for;
pub use crate::remote::{Bucket, Held, S3Endpoint, Wanted};
pub use crate::store::{LayerId, LayerStore, bytes_under};
pub use crate::tenant::Confinement;

/// The size of the filesystem in every image, and so the smallest disk that can hold one.
pub const FILESYSTEM_BYTES: u64 = 64 << 30;

/// The helper process that writes layers. [`ImagesConfig::helper`] must lead here.
pub fn convert_main(args: Vec<std::ffi::OsString>) -> std::process::ExitCode {
    convert::main(args)
}
