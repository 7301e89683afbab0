//! Loop devices, which make files mountable.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::Context;

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const BLKRASET: libc::Ioctl = 0x1262;
const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
const DIRECT_IO: u32 = 16;
/// Every request is a round trip through the server, so they should be large.
const READ_AHEAD_SECTORS: libc::c_ulong = 1024;
/// Another program may take a free device between our finding it and our claiming it.
const ATTEMPTS: usize = 100;

/// The kernel's `struct loop_config`, with the parts that stay zero run together.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

/// The kernel clears the device once this is dropped and nothing has it mounted or open.
pub struct LoopDevice {
    path: PathBuf,
    device: File,
}

impl LoopDevice {
    pub fn over(file: &Path) -> io::Result<Self> {
        Self::attach(&File::open(file).context(file.display())?, READ_ONLY, 512)
    }

    /// The device at `path` if it is still over `file`, and otherwise a new one.
    pub(crate) fn still_over(file: &Path, path: PathBuf) -> io::Result<Self> {
        // Opened first, so that it cannot be cleared after the look.
        let device = File::open(&path);
        let backing = Path::new("/sys/block")
            .join(path.file_name().unwrap_or_default())
            .join("loop/backing_file");
        match (device, std::fs::read_to_string(backing)) {
            (Ok(device), Ok(backing)) if Path::new(backing.trim_end_matches('\n')) == file => {
                Ok(Self { path, device })
            }
            _ => Self::over(file),
        }
    }

    /// Its blocks have 4 KiB, so mounting an ext4 with such blocks does not write out the device's cache first.
    pub fn writable(file: &File) -> io::Result<Self> {
        Self::attach(file, 0, 4096)
    }

    fn attach(file: &File, flags: u32, block_size: u32) -> io::Result<Self> {
        let control =
            File::open("/dev/loop-control").context("/dev/loop-control (try `modprobe loop`)")?;
        let config = LoopConfig {
            fd: file.as_raw_fd() as u32,
            block_size,
            before_flags: [0; 13],
            flags: flags | AUTOCLEAR | DIRECT_IO,
            after_flags: [0; 30],
        };
        for _ in 0..ATTEMPTS {
            // SAFETY: this request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })
                .context("finding a free loop device")?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let device = File::options()
                .read(true)
                .write(flags & READ_ONLY == 0)
                .open(&path)
                .context(path.display())?;
            // SAFETY: `config` has the layout that this request reads, and outlives the call.
            match checked(unsafe {
                libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config)
            }) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => continue,
                configured => configured.context(path.display())?,
            };
            // SAFETY: this request takes its argument by value. A failure only costs speed.
            unsafe { libc::ioctl(device.as_raw_fd(), BLKRASET, READ_AHEAD_SECTORS) };
            return Ok(Self { path, device });
        }
        Err(io::Error::other(
            "other programs kept taking the free loop device",
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.device
    }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
