//! An ext4 on a drive, mounted nowhere until its user attaches it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

/// `discard` gives freed space back to the home. The others spare a start, and the home, work that nothing needs.
const MOUNT_FLAGS: [&str; 5] = [
    "discard",
    "nobarrier",
    "noblock_validity",
    "noinit_itable",
    "no_prefetch_block_bitmaps",
];
/// Nothing here outlives a crash of the host, and a capture writes everything out first.
const MOUNT_SETTINGS: [(&str, &str); 3] = [
    ("data", "writeback"),
    ("commit", "30"),
    ("inode_readahead_blks", "0"),
];
/// Aborting a filesystem is logged as an alert, so it is kept for disks that would take long to write out.
const WORTH_ABORTING: u64 = 64 << 20;

const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d;
const WITHOUT_FLUSHING: u32 = 2;
const EXT4_IOC_CHECKPOINT: libc::Ioctl = 0x4004_662b;
const AND_DISCARD: u32 = 1;
const FITRIM: libc::Ioctl = 0xc018_5879;

/// It holds overlayfs's `fs` and `work`. Dropping the last handle of a disk that no guest uses unmounts it, and blocks.
pub struct Disk {
    device: PathBuf,
    /// Its name in the block server. Absent for a guest that aenv 0.1.0 started.
    drive: Option<String>,
    mount: OwnedFd,
    used_at_first: u64,
    has_refused_data: AtomicBool,
}

/// Bytes.
#[derive(Clone, Copy)]
pub struct Space {
    pub used: u64,
    pub available: u64,
    pub out_of_inodes: bool,
}

impl Disk {
    /// If a guest has the device mounted, this shares that filesystem.
    pub fn mount(device: PathBuf, drive: Option<String>) -> Result<Self> {
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", &device)?;
        MOUNT_SETTINGS
            .iter()
            .try_for_each(|(name, value)| mount::fsconfig_set_string(&context, *name, *value))?;
        MOUNT_FLAGS
            .iter()
            .try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
        mount::fsconfig_create(&context)
            .with_context(|| format!("mounting {}", device.display()))?;
        let mount = mount::fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_NODEV,
        )?;
        let disk = Self {
            device,
            drive,
            mount,
            used_at_first: 0,
            has_refused_data: AtomicBool::new(false),
        };
        Ok(Self {
            used_at_first: disk.space()?.used,
            ..disk
        })
    }

    pub fn device(&self) -> &Path {
        &self.device
    }

    pub fn drive(&self) -> Option<&str> {
        self.drive.as_deref()
    }

    /// What the guest has written. The path is good in this process, for as long as `self` lives.
    pub fn tree(&self) -> PathBuf {
        format!("/proc/self/fd/{}/fs", self.mount.as_raw_fd()).into()
    }

    /// Readies a disk that no guest has mounted yet.
    pub fn prepare(&self) -> Result<()> {
        // Otherwise the first block that is taken has the kernel set up 32 groups.
        let _ = self.tune("mb_prefetch", 1);
        // A volatile overlayfs leaves a mark there, and refuses a disk that has it.
        match fs::remove_dir_all(self.tree().with_file_name("work/work")) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Has the kernel read and set up what the first new file needs.
    pub fn warm_up(&self) -> Result<()> {
        let folder = self.tree().with_file_name("work/first");
        Ok(fs::create_dir(&folder).and_then(|()| fs::remove_dir(folder))?)
    }

    /// Has ext4 hold back all its free blocks, or only the few that it always does.
    pub fn refuse_new_data(&self, refuse: bool) -> Result<()> {
        self.has_refused_data.fetch_or(refuse, Ordering::SeqCst);
        let blocks = rustix::fs::fstatvfs(&self.mount)?.f_blocks;
        let held_back = if refuse {
            blocks
        } else {
            (blocks / 50).min(4096)
        };
        self.tune("reserved_clusters", held_back)
    }

    pub fn has_refused_data(&self) -> bool {
        self.has_refused_data.load(Ordering::SeqCst)
    }

    fn tune(&self, setting: &str, value: u64) -> Result<()> {
        let settings = Path::new("/sys/fs/ext4").join(self.device.file_name().unwrap_or_default());
        Ok(fs::write(settings.join(setting), value.to_string())?)
    }

    pub fn write_out(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.tree())?)?)
    }

    /// With the guest stopped: makes the device's blocks a whole filesystem, with nothing in the journal.
    ///
    /// Freezing would do that too, but a server that died then would leave the disk frozen.
    pub fn write_back(&self) -> Result<()> {
        self.write_out()?;
        self.control(EXT4_IOC_CHECKPOINT, AND_DISCARD)
            .context("emptying the journal")
    }

    /// Erases what deleted files held, which ext4 otherwise does in its own time.
    pub fn erase_free_blocks(&self) -> Result<()> {
        self.write_out()?;
        self.control(FITRIM, [0, u64::MAX, 0])
            .context("erasing free blocks")
    }

    /// For the disk of a guest that has ended: spares its unmount from writing out what nobody will read.
    pub fn discard(&self) {
        if self
            .space()
            .is_ok_and(|space| space.used > self.used_at_first + WORTH_ABORTING)
        {
            let _ = self.control(EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING);
        }
    }

    fn control<T>(&self, request: libc::Ioctl, mut argument: T) -> io::Result<()> {
        let tree = File::open(self.tree())?;
        // SAFETY: each request above is given the type that the kernel reads and writes for it.
        match unsafe { libc::ioctl(tree.as_raw_fd(), request, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn space(&self) -> Result<Space> {
        let status = rustix::fs::fstatvfs(&self.mount)?;
        Ok(Space {
            used: status.f_blocks.saturating_sub(status.f_bfree) * status.f_frsize,
            available: status.f_bavail * status.f_frsize,
            out_of_inodes: status.f_ffree == 0,
        })
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mount.as_fd()
    }
}
