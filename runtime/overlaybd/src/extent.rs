//! Runs of a virtual disk, and where their bytes are kept. Everything is in bytes.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub start: u64,
    pub end: u64,
    /// Where the bytes are in the layer's file. Zeroes take no room.
    pub stored_at: Option<u64>,
}

impl Extent {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The part inside `range`, which must overlap it.
    pub fn clip(&self, range: Range<u64>) -> Self {
        let start = self.start.max(range.start);
        Self {
            start,
            end: self.end.min(range.end),
            stored_at: self.stored_at.map(|at| at + (start - self.start)),
        }
    }

    /// Whether `next` follows on, both on the disk and in the file.
    pub fn continues_into(&self, next: &Self) -> bool {
        self.end == next.start && self.stored_at.map(|at| at + self.len()) == next.stored_at
    }

    /// Its place in a buffer that holds the disk from `origin`.
    pub fn in_buffer(&self, origin: u64) -> Range<usize> {
        (self.start - origin) as usize..(self.end - origin) as usize
    }
}

/// Appends to a sorted list, growing the last extent where that says the same.
pub(crate) fn push_joined(extents: &mut Vec<Extent>, next: Extent) {
    match extents.last_mut() {
        Some(last) if last.continues_into(&next) => last.end = next.end,
        _ => extents.push(next),
    }
}
