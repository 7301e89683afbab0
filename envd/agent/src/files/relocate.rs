//! Moving a tree where the kernel will not rename it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use nix::sys::stat::{Mode, SFlag, mknod};

use super::children;

pub fn remove_all(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    }
}

/// Copies beside the destination and renames from there, so that a failure leaves both sides as they were.
pub fn relocate(source: &Path, destination: &Path) -> io::Result<()> {
    if destination.starts_with(source) {
        return Err(io::Error::other("a directory cannot move into itself"));
    }
    let staged = destination.with_file_name(format!(".aenv-move-{}", nix::unistd::gettid()));
    copy(source, &staged)
        .and_then(|()| fs::rename(&staged, destination))
        .inspect_err(|_| {
            let _ = remove_all(&staged);
        })?;
    remove_all(source)
}

fn copy(source: &Path, destination: &Path) -> io::Result<()> {
    let old = source.symlink_metadata()?;
    if old.is_symlink() {
        symlink(fs::read_link(source)?, destination)?;
        return lchown(destination, Some(old.uid()), Some(old.gid()));
    }
    if old.is_dir() {
        fs::create_dir(destination)?;
        for child in children(source)? {
            copy(
                &child,
                &destination.join(child.file_name().unwrap_or_default()),
            )?;
        }
    } else if old.is_file() {
        fs::copy(source, destination)?;
    } else {
        mknod(
            destination,
            SFlag::from_bits_truncate(old.mode() & libc::S_IFMT),
            Mode::empty(),
            old.rdev(),
        )?;
    }
    lchown(destination, Some(old.uid()), Some(old.gid()))?;
    fs::set_permissions(destination, old.permissions())?;
    for name in xattr::list(source).into_iter().flatten() {
        // As with mv, a filesystem that has no attributes is no reason to fail.
        let _ = xattr::set(
            destination,
            &name,
            &xattr::get(source, &name)?.unwrap_or_default(),
        );
    }
    if old.is_dir() || old.is_file() {
        File::open(destination)?.set_modified(old.modified()?)?;
    }
    Ok(())
}
