use std::io::{self, Write};

use super::{
    BLOCK_CHECKSUM_SEED, Compression, HAS_DIGEST, HEADER_LEN, Header, IS_DATA_FILE, IS_HEADER,
    IS_SEALED, ZFileOptions, checksum,
};
use crate::invalid;

const ZSTD_LEVEL: i32 = 3;

/// Compresses what is written to it into a ZFile, which is whole only after [`finish`](Self::finish).
///
/// It writes a block at a time, so give it a buffered `W`.
pub struct ZFileWriter<W> {
    out: W,
    header: Header,
    zstd: Option<zstd::bulk::Compressor<'static>>,
    block: Vec<u8>,
    index: Vec<u8>,
}

impl<W: Write> ZFileWriter<W> {
    pub fn new(mut out: W, options: ZFileOptions) -> io::Result<Self> {
        if !options.has_valid_block_size() {
            return Err(invalid(format!(
                "a block size is a power of two up to 1 MiB, not {}",
                options.block_size
            )));
        }
        let flags = IS_HEADER | IS_DATA_FILE | HAS_DIGEST;
        let header = Header {
            flags,
            index_offset: HEADER_LEN as u64,
            blocks: 0,
            original_len: 0,
            index_checksum: 0,
            options,
        };
        out.write_all(&header.encode())?;
        let zstd = match options.compression {
            Compression::Lz4 => None,
            Compression::Zstd => Some(zstd::bulk::Compressor::new(ZSTD_LEVEL)?),
        };
        Ok(Self {
            out,
            header,
            zstd,
            block: Vec::new(),
            index: Vec::new(),
        })
    }

    /// Writes the last block, the index and the trailer, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.header.flags = IS_DATA_FILE | IS_SEALED | HAS_DIGEST;
        self.header.index_checksum = checksum(0, &self.index);
        self.out.write_all(&self.index)?;
        self.out.write_all(&self.header.encode())?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn write_block(&mut self) -> io::Result<()> {
        let mut stored = match &mut self.zstd {
            Some(zstd) => zstd.compress(&self.block)?,
            None => lz4_flex::block::compress(&self.block),
        };
        if self.header.options.checksums {
            stored.extend(checksum(BLOCK_CHECKSUM_SEED, &stored).to_le_bytes());
        }
        self.out.write_all(&stored)?;
        self.index.extend((stored.len() as u32).to_le_bytes());
        self.header.blocks += 1;
        self.header.index_offset += stored.len() as u64;
        self.header.original_len += self.block.len() as u64;
        self.block.clear();
        Ok(())
    }
}

impl<W: Write> Write for ZFileWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let block_size = self.header.options.block_size as usize;
        if self.block.len() == block_size {
            self.write_block()?;
        }
        let taken = data.len().min(block_size - self.block.len());
        self.block.extend_from_slice(&data[..taken]);
        Ok(taken)
    }

    /// Keeps the block that is being filled: only the last may be short.
    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
