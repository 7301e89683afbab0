//! The overlaybd format: a virtual disk as a stack of layers, each holding only the sectors that it changed.
//!
//! A [`Layer`] is immutable and read through a [`RangeRead`]; a [`LayerWriter`] makes one. A [`Stack`] shows layers
//! as one disk, and a [`Disk`] puts a writable [`Upper`] on top, which can be sealed into another layer. A layer
//! may be compressed as a [`ZFile`].
//!
//! Everything here blocks. A malformed file gives [`std::io::ErrorKind::InvalidData`].

#![forbid(unsafe_code)]

mod checksum;
mod disk;
mod extent;
mod layer;
mod lsmt;
mod range;
mod stack;
mod upper;
mod writer;
mod zfile;

use std::io;

pub use checksum::Checksum;
pub use disk::Disk;
pub use layer::Layer;
pub use lsmt::LayerInfo;
pub use range::{LocalFile, RangeRead};
pub use stack::Stack;
pub use upper::Upper;
pub use writer::{LayerWriter, layer_from_sparse_file, merge};
pub use zfile::{Compression, ZFile, ZFileOptions, ZFileWriter};

/// The unit of the format. Sizes, and the offsets and lengths of what a layer holds, are multiples of it.
pub const SECTOR: u64 = 512;

fn corrupt(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

/// The `N` bytes at `at` in a record of fixed size.
fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| record[at + i])
}
