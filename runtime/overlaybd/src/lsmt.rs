//! LSMT, the layout of a layer's file: a header, data, a sorted index and a trailer.

use std::io::{self, Write};

use uuid::Uuid;

use crate::extent::Extent;
use crate::{SECTOR, corrupt, field, invalid};

/// The size of the header, and of the trailer.
pub(crate) const HEADER_LEN: u64 = 4096;
pub(crate) const ENTRY_LEN: usize = 16;

const MAGIC: &[u8; 24] =
    b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const FIELDS_LEN: u32 = 390;
const VERSION: u8 = 1;
const IS_HEADER: u32 = 1;
const IS_DATA_FILE: u32 = 1 << 1;
const IS_SEALED: u32 = 1 << 2;

/// The largest sector number, which marks an entry as padding.
const PADDING: u64 = (1 << 50) - 1;
const MAX_VIRTUAL_SIZE: u64 = PADDING * SECTOR;
/// An entry's length has 14 bits. Stopping a little short keeps the next entry on a page boundary.
const MAX_ENTRY_BYTES: u64 = ((1 << 14) - 8) * SECTOR;

/// What a layer says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerInfo {
    /// The size of the disk that the layer was written for.
    pub virtual_size: u64,
    pub uuid: Uuid,
    /// The layer below, for tools that check a stack's order.
    pub parent: Uuid,
}

impl LayerInfo {
    /// With nil UUIDs, so that the same writes give the same bytes.
    pub fn new(virtual_size: u64) -> Self {
        Self {
            virtual_size,
            uuid: Uuid::nil(),
            parent: Uuid::nil(),
        }
    }
}

/// A header or a trailer: they have the same fields.
pub(crate) struct Header {
    pub info: LayerInfo,
    pub index_offset: u64,
    pub index_entries: u64,
    flags: u32,
}

impl Header {
    /// The header of a new layer. It sends readers to the trailer, so a layer can be written in one pass.
    pub fn leading(info: LayerInfo) -> io::Result<Self> {
        if !info.virtual_size.is_multiple_of(SECTOR) || info.virtual_size > MAX_VIRTUAL_SIZE {
            return Err(invalid(format!(
                "a disk's size is a multiple of 512 below 2^59, not {}",
                info.virtual_size
            )));
        }
        Ok(Self {
            info,
            index_offset: 0,
            index_entries: 0,
            flags: IS_HEADER | IS_DATA_FILE,
        })
    }

    pub fn is_leading(&self) -> bool {
        self.flags & IS_HEADER != 0
    }

    pub fn is_sealed_trailer(&self) -> bool {
        self.flags & (IS_HEADER | IS_DATA_FILE | IS_SEALED) == IS_DATA_FILE | IS_SEALED
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN as usize);
        bytes.extend(MAGIC);
        bytes.extend(FIELDS_LEN.to_le_bytes());
        bytes.extend(self.flags.to_le_bytes());
        for number in [
            self.index_offset,
            self.index_entries,
            self.info.virtual_size,
        ] {
            bytes.extend(number.to_le_bytes());
        }
        for uuid in [self.info.uuid, self.info.parent] {
            bytes.extend(format!("{uuid}\0").bytes());
        }
        bytes.extend([0, 0, VERSION, 1]);
        bytes.resize(HEADER_LEN as usize, 0);
        bytes
    }

    pub fn decode(bytes: &[u8; HEADER_LEN as usize]) -> io::Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(corrupt(
                "not a whole overlaybd layer: an LSMT signature is missing",
            ));
        }
        if bytes[132] > VERSION {
            return Err(corrupt(format!(
                "the layer is in LSMT version {}, and only {VERSION} is known",
                bytes[132]
            )));
        }
        let number = |at| u64::from_le_bytes(field(bytes, at));
        let uuid = |at: usize| Uuid::try_parse_ascii(&bytes[at..at + 36]).unwrap_or_default();
        let info = LayerInfo {
            virtual_size: number(48),
            uuid: uuid(56),
            parent: uuid(93),
        };
        if info.virtual_size > MAX_VIRTUAL_SIZE {
            return Err(corrupt(format!(
                "the layer claims a disk of {} bytes",
                info.virtual_size
            )));
        }
        Ok(Self {
            info,
            index_offset: number(32),
            index_entries: number(40),
            flags: u32::from_le_bytes(field(bytes, 28)),
        })
    }
}

/// Appends as many entries as `extent` needs.
pub(crate) fn encode_entries(extent: Extent, out: &mut Vec<u8>) {
    for start in (extent.start..extent.end).step_by(MAX_ENTRY_BYTES as usize) {
        let part = extent.clip(start..start + MAX_ENTRY_BYTES);
        // The reference reader checks the position even of zeroes, so they point at the start of the data.
        let position = part.stored_at.unwrap_or(HEADER_LEN) / SECTOR;
        out.extend(((part.start / SECTOR) | ((part.len() / SECTOR) << 50)).to_le_bytes());
        out.extend((position | (u64::from(part.stored_at.is_none()) << 55)).to_le_bytes());
    }
}

/// Gives nothing for padding. Data must lie between the header and `data_end`.
pub(crate) fn decode_entry(entry: &[u8; ENTRY_LEN], data_end: u64) -> io::Result<Option<Extent>> {
    let low = u64::from_le_bytes(field(entry, 0));
    let high = u64::from_le_bytes(field(entry, 8));
    let sector = low & PADDING;
    let len = (low >> 50) * SECTOR;
    if sector == PADDING || len == 0 {
        return Ok(None);
    }
    let stored_at = (high & (1 << 55) == 0).then_some((high & ((1 << 55) - 1)) * SECTOR);
    if stored_at.is_some_and(|at| at < HEADER_LEN || at.saturating_add(len) > data_end) {
        return Err(corrupt(format!(
            "the layer's index puts sector {sector} outside the layer's data"
        )));
    }
    Ok(Some(Extent {
        start: sector * SECTOR,
        end: sector * SECTOR + len,
        stored_at,
    }))
}

/// Writes what follows a layer's data, which ends at `index_offset`, and gives the length of the whole file.
pub(crate) fn write_index_and_trailer(
    out: &mut impl Write,
    info: LayerInfo,
    extents: impl IntoIterator<Item = Extent>,
    index_offset: u64,
) -> io::Result<u64> {
    let mut bytes = Vec::new();
    for extent in extents {
        encode_entries(extent, &mut bytes);
    }
    while !bytes.len().is_multiple_of(HEADER_LEN as usize) {
        bytes.extend(u128::from(PADDING).to_le_bytes());
    }
    let index_entries = (bytes.len() / ENTRY_LEN) as u64;
    bytes.extend(
        Header {
            info,
            index_offset,
            index_entries,
            flags: IS_DATA_FILE | IS_SEALED,
        }
        .encode(),
    );
    out.write_all(&bytes)?;
    Ok(index_offset + bytes.len() as u64)
}

pub(crate) fn check_sectors(offset: u64, len: u64) -> io::Result<()> {
    if (offset | len).is_multiple_of(SECTOR) {
        return Ok(());
    }
    Err(invalid(format!(
        "{len} bytes at {offset} are not whole sectors of 512 bytes"
    )))
}
