//! When anything in a volume last changed. It blocks.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, FileType, OFlags, Stat, fstat, statat};
use rustix::io::{Errno, Result};

use crate::tree::{names_in, open_below, type_of};

/// The latest change time, in nanoseconds since 1970. No guest can set one, and a removal changes its folder's.
pub fn latest(root: &File) -> Result<i64> {
    let changed = |stat: &Stat| {
        stat.st_ctime
            .saturating_mul(1_000_000_000)
            .saturating_add(stat.st_ctime_nsec as i64)
    };
    let mut latest = changed(&fstat(root)?);
    let mut folders = vec![PathBuf::from(".")];
    while let Some(path) = folders.pop() {
        let folder = match open_below(root, &path, OFlags::DIRECTORY) {
            // It has been replaced meanwhile, or lies deeper than a path can name.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => continue,
            folder => folder?,
        };
        for name in names_in(&folder)? {
            let name = name?;
            let stat = match statat(&folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat?,
            };
            latest = latest.max(changed(&stat));
            if type_of(&stat) == FileType::Directory {
                folders.push(path.join(OsStr::from_bytes(name.to_bytes())));
            }
        }
    }
    Ok(latest)
}
