//! The disk under the filesystem: the lower layers, and over them a sparse scratch file of the blocks that changed.
//! It works through open files alone, since the helper may name no path once it is confined.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use aenv_overlaybd::{LayerInfo, LayerWriter};

use super::lower::Parent;
use crate::FILESYSTEM_BYTES;

pub const BLOCK: usize = 4096;
pub static ZEROS: [u8; BLOCK] = [0; BLOCK];

pub struct Disk {
    lower: Parent,
    scratch: File,
    /// A bit for each block that is in the scratch file.
    changed: Vec<u64>,
}

impl Disk {
    pub fn new(lower: Parent, scratch: File) -> Self {
        let changed = vec![0; FILESYSTEM_BYTES as usize / BLOCK / 64];
        Self {
            lower,
            scratch,
            changed,
        }
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (part, rest) =
                buffer.split_at_mut(buffer.len().min(BLOCK - offset as usize % BLOCK));
            if self.is_changed(offset / BLOCK as u64) {
                self.scratch.read_exact_at(part, offset)?;
            } else {
                self.lower.read_exact_at(part, offset)?;
            }
            offset += part.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    /// Writes any range. libext2fs rewrites every bitmap and descriptor, and those that stay the same are left out.
    pub fn write_metadata(&mut self, mut offset: u64, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let block = offset / BLOCK as u64;
            let within = offset as usize % BLOCK;
            let (part, rest) = data.split_at(data.len().min(BLOCK - within));
            if self.is_changed(block) {
                self.scratch.write_all_at(part, offset)?;
            } else {
                let mut whole = [0; BLOCK];
                self.lower.read_exact_at(&mut whole, block * BLOCK as u64)?;
                if whole[within..][..part.len()] != *part {
                    whole[within..][..part.len()].copy_from_slice(part);
                    self.write_data(block, &whole)?;
                }
            }
            offset += part.len() as u64;
            data = rest;
        }
        Ok(())
    }

    /// Writes whole blocks, which the filesystem has allocated.
    pub fn write_data(&mut self, first: u64, blocks: &[u8]) -> io::Result<()> {
        self.scratch.write_all_at(blocks, first * BLOCK as u64)?;
        for block in first as usize..first as usize + blocks.len() / BLOCK {
            self.changed[block / 64] |= 1 << (block % 64);
        }
        Ok(())
    }

    /// Writes the changed blocks as a layer.
    pub fn seal(self, out: impl Write) -> io::Result<()> {
        let mut layer = LayerWriter::new(out, LayerInfo::new(FILESYSTEM_BYTES))?;
        let mut buffer = vec![0; 64 * BLOCK];
        for (word, &bits) in self.changed.iter().enumerate() {
            let mut bits = bits;
            while bits != 0 {
                let first = bits.trailing_zeros();
                let count = (bits >> first).trailing_ones();
                let offset = (word * 64 + first as usize) * BLOCK;
                let run = &mut buffer[..count as usize * BLOCK];
                self.scratch.read_exact_at(run, offset as u64)?;
                layer.write(offset as u64, run)?;
                bits &= u64::MAX.unbounded_shl(first + count);
            }
        }
        layer.finish().map(drop)
    }

    fn is_changed(&self, block: u64) -> bool {
        self.changed
            .get(block as usize / 64)
            .is_some_and(|bits| bits >> (block % 64) & 1 == 1)
    }
}
