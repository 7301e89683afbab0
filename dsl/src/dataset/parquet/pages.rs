//! A column's pages, unpacked within a [`Budget`]. The crate's own codecs would unpack whatever a page holds.

use std::fs::File;
use std::io::Read;

use bytes::Bytes;
use parquet::basic::{CompressionCodec, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::lengths::take_lengths;
use super::{Budget, Failure};

/// About what a value takes in memory, besides its text. A few bytes of a page can stand for millions of them.
const VALUE_BYTES: u64 = 64;

pub(super) struct Pages {
    packed: SerializedPageReader<File>,
    codec: CompressionCodec,
    /// What the footer says that the pages still to come unpack to.
    stated_bytes: usize,
    /// With the names that each value of a struct is given.
    value_bytes: u64,
    /// How many runs of levels come before the values, in a page of the first version.
    level_runs: usize,
    budget: Budget,
}

impl Pages {
    pub fn new(
        packed: SerializedPageReader<File>,
        chunk: &ColumnChunkMetaData,
        budget: &Budget,
    ) -> Self {
        let column = chunk.column_descr();
        let names = column.path().parts().iter().skip(1);
        Self {
            packed,
            codec: chunk.compression_codec(),
            stated_bytes: chunk.uncompressed_size() as usize,
            value_bytes: VALUE_BYTES + names.map(|name| name.len() as u64).sum::<u64>(),
            level_runs: usize::from(column.max_rep_level() > 0)
                + usize::from(column.max_def_level() > 0),
            budget: budget.clone(),
        }
    }

    fn spend(&self, bytes: u64) -> Result<(), Failure> {
        self.budget.spend(bytes).ok_or(Failure::TooLarge)
    }

    fn open(&mut self, mut page: Page) -> Result<Page, Failure> {
        self.spend(u64::from(page.num_values()) * self.value_bytes)?;
        let values_start = match &mut page {
            Page::DictionaryPage { buf, .. } => {
                *buf = self.unpack(buf)?;
                Some(0)
            }
            Page::DataPage { buf, .. } => {
                *buf = self.unpack(buf)?;
                (0..self.level_runs).try_fold(0, |start, _| {
                    let length = buf.get(start..)?.first_chunk()?;
                    Some(start + 4 + u32::from_le_bytes(*length) as usize)
                })
            }
            Page::DataPageV2 {
                buf,
                def_levels_byte_len,
                rep_levels_byte_len,
                is_compressed,
                ..
            } => {
                let start = *def_levels_byte_len as usize + *rep_levels_byte_len as usize;
                if *is_compressed && start < buf.len() {
                    *buf = [buf.slice(..start), self.unpack(&buf.slice(start..))?]
                        .concat()
                        .into();
                }
                Some(start)
            }
        };
        self.spend(page.buffer().len() as u64)?;
        let has_prefixes = match page.encoding() {
            Encoding::DELTA_BYTE_ARRAY => true,
            Encoding::DELTA_LENGTH_BYTE_ARRAY => false,
            _ => return Ok(page),
        };
        let values = values_start.and_then(|start| page.buffer().get(start..));
        let mut values = values.ok_or_else(too_long)?;
        let mut next_run = || take_lengths(&mut values, page.num_values()).ok_or_else(too_long);
        if has_prefixes {
            self.spend(next_run()?)?;
        }
        next_run()?;
        Ok(page)
    }

    fn unpack(&mut self, packed: &Bytes) -> Result<Bytes, Failure> {
        let most = self.stated_bytes;
        let damaged = |error: &dyn std::error::Error| Failure::Damaged(error.to_string());
        let drain = |stream: &mut dyn Read| {
            let mut bytes = Vec::new();
            let outcome = stream.take(most as u64 + 1).read_to_end(&mut bytes);
            outcome.map(|_| bytes).map_err(|error| damaged(&error))
        };
        let bytes = match self.codec {
            _ if packed.is_empty() => Vec::new(),
            CompressionCodec::UNCOMPRESSED => return Ok(packed.clone()),
            CompressionCodec::SNAPPY => {
                if snap::raw::decompress_len(packed).map_err(|error| damaged(&error))? > most {
                    return Err(too_long());
                }
                let bytes = snap::raw::Decoder::new().decompress_vec(packed);
                bytes.map_err(|error| damaged(&error))?
            }
            CompressionCodec::GZIP => drain(&mut flate2::read::MultiGzDecoder::new(&packed[..]))?,
            CompressionCodec::ZSTD => drain(&mut zstd::Decoder::with_buffer(&packed[..])?)?,
            CompressionCodec::LZ4_RAW => {
                // A block does not say its size, and no byte of it stands for more than 255.
                let bytes = lz4_flex::block::decompress(packed, most.min(255 * packed.len()));
                let mut bytes = bytes.map_err(|error| damaged(&error))?;
                bytes.shrink_to_fit();
                bytes
            }
            other => {
                return Err(Failure::Other(
                    format!("it is compressed with {other:?}, which is not read"),
                    "write it with Snappy, Zstandard, gzip or LZ4_RAW",
                ));
            }
        };
        self.stated_bytes = most.checked_sub(bytes.len()).ok_or_else(too_long)?;
        Ok(bytes.into())
    }
}

fn too_long() -> Failure {
    Failure::Damaged("a page holds more than the file says".into())
}

impl Iterator for Pages {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        let page = self.packed.get_next_page()?.map(|page| self.open(page));
        page.transpose()
            .map_err(|failure| ParquetError::External(Box::new(failure)))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        self.packed.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.packed.skip_next_page()
    }
}
