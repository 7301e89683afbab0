//! The writable layer.

mod journal;
mod map;

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use self::journal::Journal;
use self::map::{ExtentMap, Space};
use crate::extent::Extent;
use crate::lsmt::{HEADER_LEN, Header, write_index_and_trailer};
use crate::{Layer, LayerInfo, LocalFile, RangeRead, corrupt};

/// The writable layer of a [`Disk`](crate::Disk).
///
/// Its file is a layer that lacks only the index and trailer, so sealing it moves no data. Until then the index is
/// logged in `<path>.journal`, before each write returns: killing the process loses nothing.
pub struct Upper {
    path: PathBuf,
    file: File,
    info: LayerInfo,
    quota: Option<u64>,
    journal: Journal,
    map: ExtentMap,
    space: Space,
}

impl Upper {
    /// Makes an empty upper for a disk of `virtual_size` bytes. Nothing may be at `path` yet.
    pub fn create(path: impl Into<PathBuf>, virtual_size: u64) -> io::Result<Self> {
        let path = path.into();
        let info = LayerInfo::new(virtual_size);
        let header = Header::leading(info)?.encode();
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        let journal = file
            .write_all_at(&header, 0)
            .and_then(|()| Journal::create(Journal::path_for(&path), []));
        let journal = journal.inspect_err(|_| drop(Self::remove(&path)))?;
        Ok(Self {
            path,
            file,
            info,
            quota: None,
            journal,
            map: ExtentMap::default(),
            space: Space::empty(),
        })
    }

    /// Takes up an upper that another process left. One that was sealed has no journal, and gives `NotFound`.
    pub fn open(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        let file = File::options().read(true).write(true).open(&path)?;
        let mut header = [0; HEADER_LEN as usize];
        file.read_exact_at(&mut header, 0)?;
        let info = Header::decode(&header)?.info;
        let (journal, map) = Journal::replay(
            Journal::path_for(&path),
            file.metadata()?.len(),
            info.virtual_size,
        )?;
        let space = Space::of(&map)
            .ok_or_else(|| corrupt("the upper's journal uses the same bytes twice"))?;
        let upper = Self {
            path,
            file,
            info,
            quota: None,
            journal,
            map,
            space,
        };
        upper
            .space
            .unused()
            .try_for_each(|range| upper.erase(range))?;
        Ok(upper)
    }

    /// Deletes whichever of an upper's files exist.
    pub fn remove(path: &Path) -> io::Result<()> {
        [&Journal::path_for(path), path]
            .into_iter()
            .try_for_each(|path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            })
    }

    /// A write that would make the upper hold more than `quota` bytes fails with `QuotaExceeded` and changes nothing.
    pub fn with_quota(self, quota: Option<u64>) -> Self {
        Self { quota, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn virtual_size(&self) -> u64 {
        self.info.virtual_size
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.map.len() == 0
    }

    pub(crate) fn data_bytes(&self) -> u64 {
        self.space.used()
    }

    /// Fills what it holds of `buf`, and gives the rest to `below`.
    pub(crate) fn read(
        &self,
        buf: &mut [u8],
        offset: u64,
        below: &dyn RangeRead,
    ) -> io::Result<()> {
        let mut filled = 0;
        for part in self.map.within(offset..offset + buf.len() as u64) {
            let place = part.in_buffer(offset);
            below.read_exact_at(&mut buf[filled..place.start], offset + filled as u64)?;
            filled = place.end;
            match part.stored_at {
                Some(at) => self.file.read_exact_at(&mut buf[place], at)?,
                None => buf[place].fill(0),
            }
        }
        below.read_exact_at(&mut buf[filled..], offset + filled as u64)
    }

    /// Takes whole sectors. Those that it already holds are overwritten where they are.
    pub(crate) fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let end = offset + data.len() as u64;
        let held = self.stored_within(offset..end);
        let needed = data.len() as u64 - held.iter().map(Extent::len).sum::<u64>();
        if needed > 0
            && self
                .quota
                .is_some_and(|quota| self.space.used() + needed > quota)
        {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the sandbox wrote more than its `disk` allows",
            ));
        }

        let mut fresh = Vec::new();
        let mut start = offset;
        for (gap_end, next_gap) in held
            .iter()
            .map(|part| (part.start, part.end))
            .chain([(end, end)])
        {
            while start < gap_end {
                let room = self.space.take(gap_end - start);
                let part = Extent {
                    start,
                    end: start + (room.end - room.start),
                    stored_at: Some(room.start),
                };
                fresh.push(part);
                start = part.end;
            }
            start = next_gap;
        }

        // Data goes first, so that the journal never points at bytes that were not written.
        let written = (fresh.iter().chain(&held))
            .try_for_each(|part| {
                self.file
                    .write_all_at(&data[part.in_buffer(offset)], room_of(part).start)
            })
            .and_then(|()| self.record(&fresh));
        if written.is_err() {
            let _ = self.release(&fresh);
        }
        written
    }

    /// Takes whole sectors, and frees the room that they had.
    pub(crate) fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        let held = self.stored_within(range.clone());
        self.record(&[Extent {
            start: range.start,
            end: range.end,
            stored_at: None,
        }])?;
        self.release(&held)
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        self.journal.sync()
    }

    /// Makes the file a layer. After a failure it is still a working upper; after success it must not be written.
    pub(crate) fn seal(&mut self) -> io::Result<Layer> {
        let index_offset = self.space.end();
        self.file.seek(SeekFrom::Start(index_offset))?;
        let len =
            write_index_and_trailer(&mut self.file, self.info, self.map.iter(), index_offset)?;
        self.file.set_len(len)?;
        let source = Arc::new(LocalFile::open(&self.path)?);
        self.journal.remove()?;
        Ok(Layer {
            source,
            extents: self.map.iter().collect(),
            info: self.info,
        })
    }

    fn stored_within(&self, range: Range<u64>) -> Vec<Extent> {
        self.map
            .within(range)
            .filter(|part| part.stored_at.is_some())
            .collect()
    }

    fn record(&mut self, extents: &[Extent]) -> io::Result<()> {
        self.journal.append(extents.iter().copied())?;
        extents.iter().for_each(|&extent| self.map.insert(extent));
        self.journal.compact_if_long(&self.map);
        Ok(())
    }

    fn release(&mut self, extents: &[Extent]) -> io::Result<()> {
        extents
            .iter()
            .for_each(|extent| self.space.give_back(room_of(extent)));
        extents
            .iter()
            .try_for_each(|extent| self.erase(room_of(extent)))
    }

    /// Unused room stays in the sealed layer, so what a guest discarded must not be left there.
    fn erase(&self, room: Range<u64>) -> io::Result<()> {
        const ZEROES: &[u8] = &[0; 64 << 10];
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fallocate(&self.file, punch, room.start, room.end - room.start) {
            Err(Errno::OPNOTSUPP) => room.clone().step_by(ZEROES.len()).try_for_each(|at| {
                self.file
                    .write_all_at(&ZEROES[..ZEROES.len().min((room.end - at) as usize)], at)
            }),
            punched => Ok(punched?),
        }
    }
}

/// Where an extent's bytes are in the file: nowhere, for zeroes.
fn room_of(extent: &Extent) -> Range<u64> {
    extent.stored_at.map_or(0..0, |at| at..at + extent.len())
}
