use std::io;
use std::sync::Arc;

use super::{
    BLOCK_CHECKSUM_SEED, Compression, HAS_DIGEST, HEADER_LEN, Header, IS_HEADER, IS_SEALED, MAGIC,
    ZFileOptions, checksum,
};
use crate::range::check_range;
use crate::{RangeRead, corrupt};

const INDEX_BYTES_PER_READ: u64 = 1 << 20;

/// A ZFile, which reads as the file that was compressed.
pub struct ZFile {
    source: Arc<dyn RangeRead>,
    options: ZFileOptions,
    len: u64,
    /// Where each block starts in `source`, and where the last one ends.
    starts: Vec<u64>,
}

impl ZFile {
    /// Whether `source` begins as a ZFile does.
    pub fn detect(source: &dyn RangeRead) -> io::Result<bool> {
        let mut magic = [0; MAGIC.len()];
        if source.len() >= magic.len() as u64 {
            source.read_exact_at(&mut magic, 0)?;
        }
        Ok(&magic == MAGIC)
    }

    pub fn open(source: Arc<dyn RangeRead>) -> io::Result<Self> {
        if source.len() < 2 * HEADER_LEN as u64 || !Self::detect(&source)? {
            return Err(corrupt("not a ZFile"));
        }
        let trailer_at = source.len() - HEADER_LEN as u64;
        let mut bytes = [0; HEADER_LEN];
        source.read_exact_at(&mut bytes, trailer_at)?;
        let trailer = Header::decode(bytes)?;
        if trailer.flags & (IS_HEADER | IS_SEALED) != IS_SEALED {
            return Err(corrupt("the ZFile was never finished"));
        }
        if trailer.blocks
            != trailer
                .original_len
                .div_ceil(trailer.options.block_size.into())
            || trailer
                .index_offset
                .saturating_add(trailer.blocks.saturating_mul(4))
                > trailer_at
        {
            return Err(corrupt("the ZFile's index does not match its size"));
        }
        let starts = read_index(&source, &trailer)?;
        Ok(Self {
            source,
            options: trailer.options,
            len: trailer.original_len,
            starts,
        })
    }

    pub fn options(&self) -> ZFileOptions {
        self.options
    }

    /// Checks one stored block and fills all of `out` from it.
    fn unpack(
        &self,
        number: usize,
        stored: &[u8],
        out: &mut [u8],
        zstd: &mut Option<Zstd>,
    ) -> io::Result<()> {
        let packed = match stored.split_last_chunk() {
            _ if !self.options.checksums => stored,
            Some((packed, sum))
                if u32::from_le_bytes(*sum) == checksum(BLOCK_CHECKSUM_SEED, packed) =>
            {
                packed
            }
            _ => {
                return Err(corrupt(format!(
                    "block {number} of the ZFile fails its checksum"
                )));
            }
        };
        let len = match (self.options.compression, zstd) {
            (Compression::Lz4, _) => lz4_flex::block::decompress_into(packed, out).ok(),
            (Compression::Zstd, Some(zstd)) => zstd.decompress_to_buffer(packed, out).ok(),
            (Compression::Zstd, unmade) => unmade
                .insert(Zstd::new()?)
                .decompress_to_buffer(packed, out)
                .ok(),
        };
        if len != Some(out.len()) {
            return Err(corrupt(format!(
                "block {number} of the ZFile does not decompress"
            )));
        }
        Ok(())
    }
}

type Zstd = zstd::bulk::Decompressor<'static>;

impl RangeRead for ZFile {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(offset, buf.len() as u64, self.len)?;
        if buf.is_empty() {
            return Ok(());
        }
        let block_size = u64::from(self.options.block_size);
        let end = offset + buf.len() as u64;
        let blocks = (offset / block_size) as usize..end.div_ceil(block_size) as usize;
        // One read for all the blocks: the source may be far away.
        let origin = self.starts[blocks.start];
        let mut stored = vec![0; (self.starts[blocks.end] - origin) as usize];
        self.source.read_exact_at(&mut stored, origin)?;

        let mut zstd = None;
        for number in blocks {
            let block = &stored[(self.starts[number] - origin) as usize
                ..(self.starts[number + 1] - origin) as usize];
            let block_start = number as u64 * block_size;
            let block_len = block_size.min(self.len - block_start) as usize;
            let from = block_start.max(offset);
            let wanted = &mut buf
                [(from - offset) as usize..((block_start + block_size).min(end) - offset) as usize];
            if wanted.len() == block_len {
                self.unpack(number, block, wanted, &mut zstd)?;
            } else {
                let mut whole = vec![0; block_len];
                self.unpack(number, block, &mut whole, &mut zstd)?;
                wanted.copy_from_slice(&whole[(from - block_start) as usize..][..wanted.len()]);
            }
        }
        Ok(())
    }
}

fn read_index(source: &dyn RangeRead, trailer: &Header) -> io::Result<Vec<u64>> {
    // Neither codec comes near doubling a block.
    let plausible = 1..=2 * trailer.options.block_size + 128;
    let mut end = HEADER_LEN as u64;
    let mut starts = vec![end];
    let mut sum = 0;
    for done in (0..trailer.blocks * 4).step_by(INDEX_BYTES_PER_READ as usize) {
        let mut bytes = vec![0; (trailer.blocks * 4 - done).min(INDEX_BYTES_PER_READ) as usize];
        source.read_exact_at(&mut bytes, trailer.index_offset + done)?;
        sum = checksum(sum, &bytes);
        for len in bytes
            .as_chunks()
            .0
            .iter()
            .map(|len| u32::from_le_bytes(*len))
        {
            end += u64::from(len);
            if !plausible.contains(&len) || end > trailer.index_offset {
                return Err(corrupt(format!(
                    "the ZFile's index gives block {} a wrong length",
                    starts.len() - 1
                )));
            }
            starts.push(end);
        }
    }
    if trailer.flags & HAS_DIGEST != 0 && sum != trailer.index_checksum {
        return Err(corrupt("the ZFile's index fails its checksum"));
    }
    Ok(starts)
}
