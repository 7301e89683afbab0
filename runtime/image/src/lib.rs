//! Images and the layer store.

#![deny(unsafe_code)]

mod store;

pub use crate::store::{LayerId, LayerStore};

/// The size of the filesystem in every image, and so the smallest disk that can hold one.
pub const FILESYSTEM_BYTES: u64 = 64 << 30;
