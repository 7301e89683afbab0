//! The log of changes to an upper's index, from which the index is rebuilt after a crash.
//!
//! It is a signature and then LSMT index entries, of which a later one overrides an earlier.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::map::ExtentMap;
use crate::corrupt;
use crate::extent::Extent;
use crate::lsmt::{ENTRY_LEN, decode_entry, encode_entries};

const SIGNATURE: &[u8; ENTRY_LEN] = b"aenv upper v1\0\0\0";
/// A journal is rewritten each time it doubles, but not while it is smaller than this.
const SMALL: u64 = 64 << 10;

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    len: u64,
    compact_at: u64,
}

impl Journal {
    pub fn path_for(data: &Path) -> PathBuf {
        data.with_added_extension("journal")
    }

    pub fn create(path: PathBuf, extents: impl IntoIterator<Item = Extent>) -> io::Result<Self> {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&path)?;
        file.write_all_at(SIGNATURE, 0)?;
        let mut journal = Self {
            path,
            file,
            len: ENTRY_LEN as u64,
            compact_at: 0,
        };
        journal.append(extents)?;
        journal.compact_at = SMALL.max(2 * journal.len);
        Ok(journal)
    }

    pub fn replay(
        path: PathBuf,
        data_len: u64,
        virtual_size: u64,
    ) -> io::Result<(Self, ExtentMap)> {
        let mut file = File::options().read(true).write(true).open(&path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        // A torn last entry belongs to a write that was never acknowledged.
        let Some((SIGNATURE, entries)) = bytes.as_chunks().0.split_first() else {
            return Err(corrupt(format!(
                "{} is not a journal that this version can read",
                path.display()
            )));
        };
        let mut map = ExtentMap::default();
        for entry in entries {
            // Sealing may have cut off data that later entries discard, so only the end result is checked.
            decode_entry(entry, u64::MAX >> 1)?
                .into_iter()
                .for_each(|extent| map.insert(extent));
        }
        if map
            .iter()
            .any(|e| e.end > virtual_size || e.stored_at.is_some_and(|at| at + e.len() > data_len))
        {
            return Err(corrupt(format!(
                "{} points outside its upper",
                path.display()
            )));
        }
        let len = ((entries.len() + 1) * ENTRY_LEN) as u64;
        Ok((
            Self {
                path,
                file,
                len,
                compact_at: SMALL.max((2 * map.len() * ENTRY_LEN) as u64),
            },
            map,
        ))
    }

    pub fn append(&mut self, extents: impl IntoIterator<Item = Extent>) -> io::Result<()> {
        let mut bytes = Vec::new();
        extents
            .into_iter()
            .for_each(|extent| encode_entries(extent, &mut bytes));
        if let Err(error) = self.file.write_all_at(&bytes, self.len) {
            self.file.set_len(self.len)?;
            return Err(error);
        }
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// Keeps the journal in proportion to `map`. A failure leaves the longer one, which says the same.
    pub fn compact_if_long(&mut self, map: &ExtentMap) {
        if self.len < self.compact_at {
            return;
        }
        let draft = self.path.with_added_extension("new");
        match Self::create(draft.clone(), map.iter())
            .and_then(|new| fs::rename(&draft, &self.path).map(|()| new))
        {
            Ok(new) => {
                *self = Self {
                    path: self.path.clone(),
                    ..new
                }
            }
            Err(_) => {
                let _ = fs::remove_file(draft);
                self.compact_at = 2 * self.len;
            }
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}
