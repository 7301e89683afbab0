//! Two ways to tell that a layer's file or a part's tree has changed: a glance, and a reading. Both block.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_overlaybd::Checksum;
use walkdir::WalkDir;

/// Of those below a part's own folder, where a guest can have any number.
const MOST_GLANCED_AT: usize = 256;
/// A guest can nest folders deeper than a path may be long. Part of the stored format.
const LONGEST_PATH: usize = 2048;

/// Stands for the files' inodes, sizes and times of change. It is never stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    pub fn of(root: &Path) -> Self {
        let mut hasher = DefaultHasher::new();
        let mut entries = WalkDir::new(root).into_iter();
        let mut nested = 0;
        while let Some(entry) = entries.next() {
            let Ok(entry) = entry else { continue };
            if let Ok(status) = entry.metadata() {
                (
                    status.ino(),
                    status.len(),
                    status.mtime(),
                    status.mtime_nsec(),
                )
                    .hash(&mut hasher);
            }
            if entry.depth() > 1 {
                nested += 1;
                if nested > MOST_GLANCED_AT {
                    entries.skip_current_dir();
                }
            }
        }
        Self(hasher.finish())
    }
}

/// Covers names, contents and links' targets. No link is followed, and nothing but a plain file is opened.
pub fn checksum_of_tree(root: &Path) -> io::Result<Checksum> {
    let mut checksum = Checksum::default();
    let prefix = root.as_os_str().len();
    let entries = WalkDir::new(root).sort_by_file_name().into_iter();
    for entry in
        entries.filter_entry(|entry| entry.path().as_os_str().len() - prefix <= LONGEST_PATH)
    {
        let entry = entry?;
        checksum.add_label(&entry.path().as_os_str().as_bytes()[prefix..]);
        if entry.file_type().is_file() {
            checksum.add_file(&File::open(entry.path())?)?;
        } else if entry.file_type().is_symlink() {
            checksum.add_label(fs::read_link(entry.path())?.as_os_str().as_bytes());
        }
    }
    Ok(checksum)
}
