//! A writable disk: an upper over a stack.

use std::io;
use std::path::PathBuf;

use parking_lot::RwLock;

use crate::range::check_range;
use crate::{Layer, SECTOR, Stack, Upper, invalid};

/// A stack with a writable upper, as large as the upper says. Threads share it, and any range of bytes will do.
pub struct Disk {
    size: u64,
    layers: RwLock<Layers>,
}

struct Layers {
    lower: Stack,
    upper: Upper,
}

impl Disk {
    pub fn new(lower: Stack, upper: Upper) -> Self {
        let size = upper.virtual_size();
        Self {
            size,
            layers: RwLock::new(Layers {
                lower: lower.with_size(size),
                upper,
            }),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The sealed layers.
    pub fn lower(&self) -> Stack {
        self.layers.read().lower.clone()
    }

    /// The file of the present upper.
    pub fn upper_path(&self) -> PathBuf {
        self.layers.read().upper.path().to_owned()
    }

    /// How much data the upper holds, which is what its quota limits.
    pub fn upper_bytes(&self) -> u64 {
        self.layers.read().upper.data_bytes()
    }

    /// Whether anything was written or zeroed since the last seal.
    pub fn is_changed(&self) -> bool {
        !self.layers.read().upper.is_empty()
    }

    pub fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(offset, buf.len() as u64, self.size)?;
        self.layers.read().read(buf, offset)
    }

    pub fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(offset, data.len() as u64, self.size)?;
        self.layers.write().write(data, offset)
    }

    /// Makes a range read as zeroes and frees its room in the upper. It serves as a discard too.
    pub fn zero(&self, offset: u64, len: u64) -> io::Result<()> {
        check_range(offset, len, self.size)?;
        let end = offset + len;
        let first = offset.next_multiple_of(SECTOR).min(end);
        let last = (end - end % SECTOR).max(first);
        let mut layers = self.layers.write();
        if first < last {
            layers.upper.zero(first..last)?;
        }
        [offset..first, last..end].into_iter().try_for_each(|edge| {
            layers.write(
                &[0; SECTOR as usize][..(edge.end - edge.start) as usize],
                edge.start,
            )
        })
    }

    /// Waits until the upper's data and journal are on stable storage.
    pub fn flush(&self) -> io::Result<()> {
        self.layers.read().upper.sync()
    }

    /// Turns the upper into a layer, in the file where it is, and carries on with `next` on top of that.
    ///
    /// Each write lands wholly in one or the other. Only the index is written, and nothing is synced. The file may
    /// be renamed afterwards. A failure leaves the disk as it was.
    pub fn seal(&self, next: Upper) -> io::Result<Layer> {
        if next.virtual_size() != self.size {
            return Err(invalid(format!(
                "the next upper is for {} bytes, not {}",
                next.virtual_size(),
                self.size
            )));
        }
        let mut layers = self.layers.write();
        let sealed = layers.upper.seal()?;
        *layers = Layers {
            lower: layers.lower.with_layer(sealed.clone()),
            upper: next,
        };
        Ok(sealed)
    }

    /// Seals the upper of a disk that is no longer needed.
    pub fn into_layer(self) -> io::Result<Layer> {
        self.layers.into_inner().upper.seal()
    }
}

impl Layers {
    fn read(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.upper.read(buf, offset, &self.lower)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let lead = (offset % SECTOR) as usize;
        let whole = (lead + data.len()).next_multiple_of(SECTOR as usize);
        if whole == data.len() {
            return self.upper.write(data, offset);
        }
        let mut sectors = vec![0; whole];
        let start = offset - lead as u64;
        for edge in [0, whole - SECTOR as usize] {
            self.read(&mut sectors[edge..][..SECTOR as usize], start + edge as u64)?;
        }
        sectors[lead..][..data.len()].copy_from_slice(data);
        self.upper.write(&sectors, start)
    }
}
