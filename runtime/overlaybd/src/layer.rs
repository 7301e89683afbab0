//! Reading a sealed layer.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use crate::extent::{Extent, push_joined};
use crate::lsmt::{ENTRY_LEN, HEADER_LEN, Header, decode_entry};
use crate::{LayerInfo, LocalFile, RangeRead, SECTOR, ZFile, corrupt};

/// Enough for 128 GiB of pages of which no two are neighbours.
const MAX_ENTRIES: u64 = 1 << 25;
const ENTRIES_PER_READ: u64 = 1 << 16;

/// A sealed layer, with its index in memory. Clones share it.
#[derive(Clone)]
pub struct Layer {
    pub(crate) source: Arc<dyn RangeRead>,
    pub(crate) extents: Arc<[Extent]>,
    pub(crate) info: LayerInfo,
}

impl Layer {
    /// Opens an LSMT file, plain or inside a ZFile, and checks its index.
    pub fn open(mut source: Arc<dyn RangeRead>) -> io::Result<Self> {
        if ZFile::detect(&source)? {
            source = Arc::new(ZFile::open(source)?);
        }
        if source.len() < 2 * HEADER_LEN {
            return Err(corrupt(format!(
                "{} bytes are too few for an overlaybd layer",
                source.len()
            )));
        }
        let trailer_at = source.len() - HEADER_LEN;
        let header = read_header(&source, 0)?;
        let trailer = read_header(&source, trailer_at)?;
        if !header.is_leading() || !trailer.is_sealed_trailer() {
            return Err(corrupt("the layer was never sealed"));
        }
        if trailer.index_entries > MAX_ENTRIES
            || trailer.index_offset < HEADER_LEN
            || trailer
                .index_offset
                .saturating_add(trailer.index_entries * ENTRY_LEN as u64)
                > trailer_at
        {
            return Err(corrupt("the layer's index does not fit in its file"));
        }
        Ok(Self {
            extents: read_index(&source, &trailer)?.into(),
            source,
            info: trailer.info,
        })
    }

    pub fn open_path(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open(Arc::new(LocalFile::open(path)?))
    }

    pub fn info(&self) -> LayerInfo {
        self.info
    }

    /// How much of the disk the layer holds data for, zeroed ranges aside.
    pub fn data_bytes(&self) -> u64 {
        self.extents
            .iter()
            .filter(|extent| extent.stored_at.is_some())
            .map(Extent::len)
            .sum()
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer")
            .field("info", &self.info)
            .field("extents", &self.extents.len())
            .finish()
    }
}

fn read_header(source: &dyn RangeRead, at: u64) -> io::Result<Header> {
    let mut bytes = [0; HEADER_LEN as usize];
    source.read_exact_at(&mut bytes, at)?;
    Header::decode(&bytes)
}

/// Reads in pieces, so that memory grows with what has been checked and not with what the trailer claims.
fn read_index(source: &dyn RangeRead, trailer: &Header) -> io::Result<Vec<Extent>> {
    let disk_end = trailer.info.virtual_size.next_multiple_of(SECTOR);
    let mut extents = Vec::<Extent>::new();
    let mut bytes = Vec::new();
    for first in (0..trailer.index_entries).step_by(ENTRIES_PER_READ as usize) {
        bytes.resize(
            (trailer.index_entries - first).min(ENTRIES_PER_READ) as usize * ENTRY_LEN,
            0,
        );
        source.read_exact_at(&mut bytes, trailer.index_offset + first * ENTRY_LEN as u64)?;
        for entry in bytes.as_chunks().0 {
            let Some(extent) = decode_entry(entry, trailer.index_offset)? else {
                continue;
            };
            if extents.last().is_some_and(|last| last.end > extent.start) {
                return Err(corrupt(format!(
                    "the layer's index is out of order at byte {} of the disk",
                    extent.start
                )));
            }
            if extent.end > disk_end {
                return Err(corrupt("the layer's index goes past the end of its disk"));
            }
            push_joined(&mut extents, extent);
        }
    }
    Ok(extents)
}
