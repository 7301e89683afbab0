//! The end of a Parquet file, which says where its columns are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::schema::types::Type;

use super::Failure;
use super::lengths::varint;
use crate::limits;

const MAGIC: &[u8] = b"PAR1";

pub(super) fn read(path: &Path) -> Result<ParquetMetaData, Failure> {
    let footer = bytes(path)?;
    let fields = count_fields(&footer).ok_or(Failure::Damaged("it has no schema".into()))?;
    let too_wide = || {
        let why = format!(
            "its schema passes the limit of {} fields, {} deep",
            limits::PARQUET_FIELDS,
            limits::NESTING
        );
        Failure::Other(why, "write a file with only the columns that you need")
    };
    if fields > limits::PARQUET_FIELDS {
        return Err(too_wide());
    }
    let schema = ParquetMetaDataReader::decode_schema(&footer)?;
    if depth(schema.root_schema()) > limits::NESTING {
        return Err(too_wide());
    }
    let options = ParquetMetaDataOptions::new().with_schema(schema);
    let metadata = ParquetMetaDataReader::decode_metadata_with_options(&footer, Some(&options))?;
    let mut rows = metadata.row_groups().iter().map(|group| group.num_rows());
    let total = rows.try_fold(0, |sum: i64, rows| {
        sum.checked_add(rows).filter(|_| rows >= 0)
    });
    if total != Some(metadata.file_metadata().num_rows()) {
        return Err(Failure::Damaged("its counts of rows disagree".into()));
    }
    Ok(metadata)
}

fn bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    let other = |why: &str, help| Err(Failure::Other(why.to_owned(), help));
    // Looked at before it is opened, because opening a pipe can wait for ever.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return other(
            "it is not a regular file",
            "for the files in a folder, write a pattern such as \"data/*.parquet\"",
        );
    }
    let file = File::open(path)?;
    let mut head = vec![0; metadata.len().min(32) as usize];
    file.read_exact_at(&mut head, 0)?;
    if head.starts_with(b"version https://git-lfs") {
        return other("it is a Git LFS pointer", "run `git lfs pull`");
    }
    if head.starts_with(b"PARE") {
        return other("it is encrypted", "write it without encryption");
    }
    if !head.starts_with(MAGIC) {
        return other(
            "it is not a Parquet file",
            "for text, use `jsonl=`, `json=` or `csv=`",
        );
    }
    let cut_short = || Failure::Damaged("its end is missing".into());
    let end = metadata.len().checked_sub(8).ok_or_else(cut_short)?;
    let mut tail = [0; 8];
    file.read_exact_at(&mut tail, end)?;
    let [a, b, c, d, magic @ ..] = tail;
    let length = u64::from(u32::from_le_bytes([a, b, c, d]));
    if magic != MAGIC || length > end {
        return Err(cut_short());
    }
    if length > limits::PARQUET_FOOTER_BYTES {
        let why = format!(
            "its footer is larger than the limit of {} MiB",
            limits::PARQUET_FOOTER_BYTES >> 20
        );
        return other(&why, "write it with larger row groups");
    }
    let mut footer = vec![0; length as usize];
    file.read_exact_at(&mut footer, end - length)?;
    Ok(footer)
}

/// In Thrift's compact form, a footer starts with a version and then the list of the schema's fields.
fn count_fields(footer: &[u8]) -> Option<usize> {
    let [0x15, _version, 0x19, list, rest @ ..] = footer else {
        return None;
    };
    if list >> 4 < 15 {
        return Some(usize::from(list >> 4));
    }
    varint(&mut &*rest).map(|count| count as usize)
}

fn depth(field: &Type) -> usize {
    if field.is_primitive() {
        return 0;
    }
    let deepest = field.get_fields().iter().map(|inner| depth(inner)).max();
    1 + deepest.unwrap_or(0)
}
