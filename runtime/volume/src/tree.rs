//! Working in a directory tree that others are free to change meanwhile.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, openat2, renameat, unlinkat,
};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// Opens `path` as a process whose root is `root` would: no link and no `..` leads out.
pub fn open_in_root(root: impl AsFd, path: impl Arg + Copy, flags: OFlags) -> Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    let open = || openat2(&root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    // The kernel gives up on a `..` if anything on the host was renamed at the same moment.
    std::iter::repeat_with(open)
        .take(100)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or_else(open)
}

/// Opens something below `dir` without following any link. With `O_PATH`, a link itself can be opened.
pub fn open_below(dir: impl AsFd, path: impl Arg, flags: OFlags) -> Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    openat2(
        dir,
        path,
        flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )
}

/// A path to exactly the file that `fd` has open, while it is open, for calls that take no `O_PATH` descriptor.
pub fn path_of(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

pub fn type_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Opens for I/O what `fd` points at, if that is a regular file. Opening a FIFO could wait for ever.
pub fn reopen_file(fd: impl AsFd, flags: OFlags) -> Result<std::fs::File> {
    match type_of(&rustix::fs::fstat(&fd)?) {
        FileType::RegularFile => rustix::fs::open(
            path_of(&fd),
            flags | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .map(Into::into),
        FileType::Directory => Err(Errno::ISDIR),
        _ => Err(Errno::INVAL),
    }
}

/// The names in a directory, without `.` and `..`.
pub fn names_in(dir: impl AsFd) -> Result<impl Iterator<Item = Result<CString>>> {
    let names = Dir::read_from(dir)?.map(|entry| entry.map(|entry| entry.file_name().to_owned()));
    Ok(names.filter(|name| {
        !name
            .as_ref()
            .is_ok_and(|name| matches!(name.to_bytes(), b"." | b".."))
    }))
}

/// Removes `name` with all that is in it. Subdirectories are moved up instead of entered, so that no depth of
/// nesting can exhaust the stack or the descriptors.
pub fn remove_all(parent: impl AsFd, name: impl Arg + Copy) -> Result<()> {
    match unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        removed => return removed,
    }
    let top = open_below(&parent, name, OFlags::DIRECTORY)?;
    let mut pending = remove_files(&top)?;
    while let Some(name) = pending.pop() {
        let dir = open_below(&top, &name, OFlags::DIRECTORY)?;
        for subdirectory in remove_files(&dir)? {
            let moved = CString::new(random_name()).map_err(|_| Errno::INVAL)?;
            renameat(&dir, subdirectory, &top, &moved)?;
            pending.push(moved);
        }
        unlinkat(&top, name, AtFlags::REMOVEDIR)?;
    }
    unlinkat(parent, name, AtFlags::REMOVEDIR)
}

/// Gives the subdirectories, which it leaves.
fn remove_files(dir: &OwnedFd) -> Result<Vec<CString>> {
    let mut subdirectories = Vec::new();
    for name in names_in(dir)? {
        let name = name?;
        match unlinkat(dir, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => subdirectories.push(name),
            Err(Errno::NOENT) => {}
            removed => removed?,
        }
    }
    Ok(subdirectories)
}

pub fn random_name() -> String {
    format!("{:032x}", rand::random::<u128>())
}
