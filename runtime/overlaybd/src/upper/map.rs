//! The index of an upper while it changes, and the room in its file.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::extent::Extent;
use crate::lsmt::HEADER_LEN;

/// Extents that do not overlap, by their start.
#[derive(Default)]
pub(super) struct ExtentMap(BTreeMap<u64, Extent>);

impl ExtentMap {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Extent> {
        self.0.values().copied()
    }

    /// The parts of extents that lie inside `range`, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let first = self
            .before(range.start)
            .filter(|extent| extent.end > range.start);
        first
            .into_iter()
            .chain(self.0.range(range.clone()).map(|(_, extent)| *extent))
            .map(move |e| e.clip(range.clone()))
    }

    /// Replaces whatever `new` overlaps.
    pub fn insert(&mut self, mut new: Extent) {
        while let Some(old) = self.before(new.end).filter(|old| old.end > new.start) {
            self.0.remove(&old.start);
            if old.end > new.end {
                self.0.insert(new.end, old.clip(new.end..old.end));
            }
            if old.start < new.start {
                self.0.insert(old.start, old.clip(old.start..new.start));
            }
        }
        if let Some(next) = self
            .0
            .get(&new.end)
            .copied()
            .filter(|next| new.continues_into(next))
        {
            self.0.remove(&next.start);
            new.end = next.end;
        }
        if let Some(previous) = self
            .before(new.start)
            .filter(|previous| previous.continues_into(&new))
        {
            new = Extent {
                end: new.end,
                ..previous
            };
        }
        self.0.insert(new.start, new);
    }

    fn before(&self, offset: u64) -> Option<Extent> {
        self.0
            .range(..offset)
            .next_back()
            .map(|(_, extent)| *extent)
    }
}

/// Which parts of the data file are in use.
pub(super) struct Space {
    /// The start and end of each unused range below `end`. No two touch.
    free: BTreeMap<u64, u64>,
    end: u64,
    used: u64,
}

impl Space {
    /// Gives nothing if two extents claim the same bytes.
    pub fn of(map: &ExtentMap) -> Option<Self> {
        let mut stored: Vec<_> = map
            .iter()
            .filter_map(|extent| Some((extent.stored_at?, extent.len())))
            .collect();
        stored.sort_unstable();
        let mut space = Self::empty();
        for (at, len) in stored {
            if at.checked_sub(space.end)? > 0 {
                space.free.insert(space.end, at);
            }
            space.end = at + len;
            space.used += len;
        }
        Some(space)
    }

    pub fn empty() -> Self {
        Self {
            free: BTreeMap::new(),
            end: HEADER_LEN,
            used: 0,
        }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn unused(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.iter().map(|(&start, &end)| start..end)
    }

    /// Takes up to `len` bytes, from the lowest unused range.
    pub fn take(&mut self, len: u64) -> Range<u64> {
        let taken = match self.free.pop_first() {
            Some((start, end)) if end - start > len => {
                self.free.insert(start + len, end);
                start..start + len
            }
            Some((start, end)) => start..end,
            None => {
                self.end += len;
                self.end - len..self.end
            }
        };
        self.used += taken.end - taken.start;
        taken
    }

    pub fn give_back(&mut self, Range { mut start, mut end }: Range<u64>) {
        self.used -= end - start;
        end = self.free.remove(&end).unwrap_or(end);
        if let Some((&previous, _)) = self
            .free
            .range(..start)
            .next_back()
            .filter(|&(_, &end)| end == start)
        {
            self.free.remove(&previous);
            start = previous;
        }
        if end == self.end {
            self.end = start;
        } else {
            self.free.insert(start, end);
        }
    }
}
