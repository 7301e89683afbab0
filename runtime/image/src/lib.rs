//! Images and the layer store.
//!
//! [`Images`] turns an `ImageSource` into a stack of overlaybd layers that hold one ext4 filesystem, and keeps them in
//! a [`LayerStore`]. The layers that sandboxes and snapshots write live in the same store.

#![deny(unsafe_code)]

mod config;
mod convert;
mod converter;
mod debian;
mod dockerfile;
mod error;
mod images;
mod oci;
mod registry;
mod store;

pub use crate::config::{ImagesConfig, RegistryConfig};
pub use crate::images::{Image, Images};
pub use crate::store::{LayerId, LayerStore};

/// The size of the filesystem in every image, and so the smallest disk that can hold one.
pub const FILESYSTEM_BYTES: u64 = 64 << 30;

/// The helper process that writes layers. [`ImagesConfig::helper`] must lead here.
pub fn convert_main(args: Vec<std::ffi::OsString>) -> std::process::ExitCode {
    convert::main(args)
}
