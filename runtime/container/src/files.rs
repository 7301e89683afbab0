//! Exact copies of files that nothing is changing. No link is followed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps};

const OPAQUE: &str = "trusted.overlay.opaque";
const REDIRECT: &str = "trusted.overlay.redirect";

/// Remembers hard links across the entries that it copies.
#[derive(Default)]
pub struct Copier {
    links: HashMap<(u64, u64), PathBuf>,
}

impl Copier {
    pub fn tree(&mut self, from: &Path, to: &Path) -> Result<()> {
        let status = fs::symlink_metadata(from)?;
        if !status.is_dir() {
            return self.leaf(from, &status, to);
        }
        fs::create_dir(to)?;
        for name in names(from)? {
            self.tree(&from.join(&name), &to.join(&name))?;
        }
        copy_attributes(from, &status, to)
    }

    /// Anything but a directory.
    fn leaf(&mut self, from: &Path, status: &Metadata, to: &Path) -> Result<()> {
        let mut copy = || {
            if status.nlink() > 1 {
                if let Some(first) = self.links.get(&(status.dev(), status.ino())) {
                    return Ok(fs::hard_link(first, to)?);
                }
                self.links
                    .insert((status.dev(), status.ino()), to.to_owned());
            }
            match FileType::from_raw_mode(status.mode()) {
                FileType::RegularFile => {
                    copy_contents(&File::open(from)?, &File::create_new(to)?, status.len())?
                }
                FileType::Symlink => std::os::unix::fs::symlink(fs::read_link(from)?, to)?,
                special => rustix::fs::mknodat(CWD, to, special, Mode::empty(), status.rdev())?,
            }
            copy_attributes(from, status, to)
        };
        copy().with_context(|| format!("copying {:?}", from.file_name().unwrap_or_default()))
    }
}

/// Read whole, so that a deep tree does not hold a descriptor for each level.
fn names(directory: &Path) -> io::Result<Vec<std::ffi::OsString>> {
    fs::read_dir(directory)?
        .map(|entry| Ok(entry?.file_name()))
        .collect()
}

/// Leaves holes as holes.
fn copy_contents(mut from: &File, mut to: &File, length: u64) -> io::Result<()> {
    let mut offset = 0;
    while offset < length {
        let start = match rustix::fs::seek(from, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => break,
            start => start?,
        };
        offset = rustix::fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(offset - start), &mut to)?;
    }
    to.set_len(length)
}

/// Of overlayfs's own attributes, only those that give a layer its meaning are kept.
fn copy_attributes(from: &Path, status: &Metadata, to: &Path) -> Result<()> {
    // A change of owner clears capabilities, so they come after it.
    copy_status(status, to)?;
    let bookkeeping = |name: &OsStr| {
        name.as_encoded_bytes().starts_with(b"trusted.overlay.")
            && name != OPAQUE
            && name != REDIRECT
    };
    for name in xattr::list(from)?.filter(|name| !bookkeeping(name)) {
        if let Some(value) = xattr::get(from, &name)? {
            xattr::set(to, &name, &value)
                .with_context(|| format!("copying the attribute {name:?}"))?;
        }
    }
    Ok(())
}

pub fn copy_status(status: &Metadata, to: &Path) -> Result<()> {
    std::os::unix::fs::lchown(to, Some(status.uid()), Some(status.gid()))?;
    if !status.is_symlink() {
        fs::set_permissions(to, Permissions::from_mode(status.mode()))?;
    }
    let times = Timestamps {
        last_access: Timespec {
            tv_sec: status.atime(),
            tv_nsec: status.atime_nsec(),
        },
        last_modification: Timespec {
            tv_sec: status.mtime(),
            tv_nsec: status.mtime_nsec(),
        },
    };
    Ok(rustix::fs::utimensat(
        CWD,
        to,
        &times,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}
