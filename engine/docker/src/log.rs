//! A container's output, as a file of entries: a stream's number, a time, a length, and that many bytes.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use chrono::{DateTime, Utc};

const HEADER: u64 = 13;

/// Numbered as in Docker's frames.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stream {
    Stdout = 1,
    Stderr = 2,
    /// Output that envd dropped. Its bytes are how much, and no client sees them.
    Cut = 3,
}

pub(crate) struct Entry {
    pub stream: Stream,
    pub at: DateTime<Utc>,
    pub bytes: Bytes,
}

pub(crate) struct Log(File);

impl Log {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false);
        options.open(path).map(Self)
    }

    /// Gives the new end. After a failure the next entry takes this one's place.
    pub fn append(&self, end: u64, stream: Stream, bytes: &[u8]) -> io::Result<u64> {
        let mut entry = Vec::with_capacity(HEADER as usize + bytes.len());
        entry.put_u8(stream as u8);
        entry.put_i64(Utc::now().timestamp_nanos_opt().unwrap_or_default());
        entry.put_u32(bytes.len() as u32);
        entry.put_slice(bytes);
        self.0.write_all_at(&entry, end)?;
        Ok(end + entry.len() as u64)
    }

    /// The entry at `position`, which moves on to the next.
    pub fn read(&self, position: &mut u64) -> io::Result<Entry> {
        let (stream, at, length) = self.header(*position)?;
        let mut bytes = vec![0; length as usize];
        self.0.read_exact_at(&mut bytes, *position + HEADER)?;
        *position += HEADER + length;
        Ok(Entry {
            stream,
            at,
            bytes: bytes.into(),
        })
    }

    /// How much a command had written by `end`, if its output begins at `position`.
    pub fn output_between(&self, mut position: u64, end: u64) -> io::Result<u64> {
        let mut total = 0;
        while position < end {
            let mut entry = self.read(&mut position)?;
            total += match entry.stream {
                Stream::Cut => entry.bytes.try_get_u64().unwrap_or_default(),
                _ => entry.bytes.len() as u64,
            };
        }
        Ok(total)
    }

    fn header(&self, position: u64) -> io::Result<(Stream, DateTime<Utc>, u64)> {
        let mut header = [0; HEADER as usize];
        self.0.read_exact_at(&mut header, position)?;
        let mut header = &header[..];
        let stream = match header.get_u8() {
            1 => Stream::Stdout,
            2 => Stream::Stderr,
            3 => Stream::Cut,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let at = DateTime::from_timestamp_nanos(header.get_i64());
        Ok((stream, at, header.get_u32().into()))
    }
}

/// Drops an entry that a crash left unfinished, and gives the log's end.
pub(crate) fn mend(path: &Path) -> io::Result<u64> {
    let log = Log::open(path)?;
    let size = log.0.metadata()?.len();
    let mut end = 0;
    while let Ok((_, _, length)) = log.header(end)
        && end + HEADER + length <= size
    {
        end += HEADER + length;
    }
    log.0.set_len(end)?;
    Ok(end)
}
