//! A file with no name, which takes all the free blocks of a microVM's root but those that `disk` allows.
//!
//! Firecracker passes on no discards, so the host keeps every block that was ever written. With the rest taken, a guest
//! writes the same blocks again and again, and the host can refuse one that writes more. The next boot frees the file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::OnceLock;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

static RESERVED: OnceLock<File> = OnceLock::new();

pub fn leave_free(mib: u64) -> io::Result<()> {
    let disk = statvfs("/")?;
    let excess = (disk.blocks_available() * disk.fragment_size())
        .saturating_sub(mib.saturating_mul(1 << 20));
    if excess > 0 {
        let file = File::options()
            .write(true)
            .custom_flags(libc::O_TMPFILE)
            .mode(0o600)
            .open("/")?;
        fallocate(
            RESERVED.get_or_init(|| file),
            FallocateFlags::empty(),
            0,
            excess as i64,
        )?;
    }
    Ok(())
}

pub fn bytes() -> u64 {
    RESERVED
        .get()
        .and_then(|file| file.metadata().ok())
        .map_or(0, |status| status.blocks() * 512)
}
