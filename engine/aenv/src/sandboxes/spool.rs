//! One stream of a command's output, kept whole until it is printed.

use std::cell::RefCell;
use std::io::{self, Read, Seek, Write};

use anyhow::{Context, Result};
use serde::{Serialize, Serializer};
use tempfile::SpooledTempFile;

/// More than this goes to a temporary file.
const IN_MEMORY: usize = 4 << 20;
const CHUNK: u64 = 64 << 10;

pub struct Spool(RefCell<SpooledTempFile>);

impl Spool {
    pub fn new() -> Self {
        Self(SpooledTempFile::new(IN_MEMORY).into())
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.0
            .get_mut()
            .write_all(bytes)
            .context("cannot keep the output; TMPDIR chooses where it goes")
    }

    /// Writes every line after `prefix`, and ends the last one.
    pub fn print(&self, prefix: &str, write: impl Fn(&[u8])) -> io::Result<()> {
        let mut file = self.0.borrow_mut();
        file.rewind()?;
        let mut at_line_start = true;
        let mut chunk = Vec::new();
        while (&mut *file).take(CHUNK).read_to_end(&mut chunk)? > 0 {
            let mut prefixed = Vec::new();
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                if at_line_start {
                    prefixed.extend_from_slice(prefix.as_bytes());
                }
                prefixed.extend_from_slice(piece);
                at_line_start = piece.ends_with(b"\n");
            }
            write(&prefixed);
            chunk.clear();
        }
        if !at_line_start {
            write(b"\n");
        }
        Ok(())
    }
}

impl Serialize for Spool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut file = self.0.borrow_mut();
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .map_err(serde::ser::Error::custom)?;
        serializer.serialize_str(&String::from_utf8_lossy(&bytes))
    }
}
