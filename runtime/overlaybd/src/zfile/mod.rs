//! ZFile: a file compressed in small blocks, so that any range can be read without the rest.

mod read;
mod write;

use std::io;

pub use self::read::ZFile;
pub use self::write::ZFileWriter;
use crate::{corrupt, field};

/// The size of the header, and of the trailer.
const HEADER_LEN: usize = 512;
const MAGIC: &[u8; 24] = b"ZFile\0\x01\0tuji.yyf@Alibaba";
const FIELDS_LEN: u32 = 96;
const IS_HEADER: u64 = 1;
const IS_DATA_FILE: u64 = 1 << 1;
const IS_SEALED: u64 = 1 << 2;
const HAS_DIGEST: u64 = 1 << 4;
const BLOCK_CHECKSUM_SEED: u32 = 100_007;
const MAX_BLOCK_SIZE: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Lz4 = 1,
    Zstd = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZFileOptions {
    pub compression: Compression,
    /// A power of two, up to 1 MiB. The reference tools read up to 64 KiB.
    pub block_size: u32,
    /// Whether each block is followed by a checksum.
    pub checksums: bool,
}

impl Default for ZFileOptions {
    fn default() -> Self {
        Self {
            compression: Compression::Lz4,
            block_size: 4096,
            checksums: true,
        }
    }
}

impl ZFileOptions {
    fn has_valid_block_size(&self) -> bool {
        self.block_size.is_power_of_two() && self.block_size <= MAX_BLOCK_SIZE
    }
}

/// A header or a trailer: they have the same fields.
struct Header {
    flags: u64,
    index_offset: u64,
    blocks: u64,
    original_len: u64,
    index_checksum: u32,
    options: ZFileOptions,
}

impl Header {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN);
        bytes.extend(MAGIC);
        bytes.extend(FIELDS_LEN.to_le_bytes());
        bytes.extend([0; 4]);
        for number in [
            self.flags,
            self.index_offset,
            self.blocks,
            self.original_len,
            self.index_checksum.into(),
        ] {
            bytes.extend(number.to_le_bytes());
        }
        bytes.extend(self.options.block_size.to_le_bytes());
        bytes.resize(HEADER_LEN, 0);
        bytes[76] = self.options.compression as u8;
        bytes[88] = self.options.checksums.into();
        let digest = checksum(0, &bytes);
        bytes[28..32].copy_from_slice(&digest.to_le_bytes());
        bytes
    }

    /// Older tools leave junk in the reserved fields and flags, so those are not looked at.
    fn decode(mut bytes: [u8; HEADER_LEN]) -> io::Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(corrupt("the ZFile is cut short: it has no trailer"));
        }
        let flags = u64::from_le_bytes(field(&bytes, 32));
        let digest = u32::from_le_bytes(field(&bytes, 28));
        bytes[28..32].fill(0);
        if flags & HAS_DIGEST != 0 && digest != checksum(0, &bytes) {
            return Err(corrupt("the ZFile's trailer fails its checksum"));
        }
        let compression = match bytes[76] {
            1 => Compression::Lz4,
            2 => Compression::Zstd,
            other => {
                return Err(corrupt(format!(
                    "the ZFile uses compression {other}; only LZ4 and zstd are known"
                )));
            }
        };
        if bytes[78] != 0 || field(&bytes, 84) != [0; 4] {
            return Err(corrupt(
                "the ZFile uses a dictionary, which is not supported",
            ));
        }
        let block_size = u32::from_le_bytes(field(&bytes, 72));
        let options = ZFileOptions {
            compression,
            block_size,
            checksums: bytes[88] != 0,
        };
        if !options.has_valid_block_size() {
            return Err(corrupt(format!(
                "the ZFile claims blocks of {block_size} bytes"
            )));
        }
        let number = |at| u64::from_le_bytes(field(&bytes, at));
        let index_checksum = u32::from_le_bytes(field(&bytes, 64));
        Ok(Self {
            flags,
            index_offset: number(40),
            blocks: number(48),
            original_len: number(56),
            index_checksum,
            options,
        })
    }
}

/// CRC-32C as overlaybd has it: without the usual inversions at the start and the end.
fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}
