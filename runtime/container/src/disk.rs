//! The filesystem that takes a container's writes, whose size is the container's `disk` limit.
//!
//! Few homes are on a filesystem with quotas, so each container gets an ext4 of its own on a sparse file. The guest
//! never sees the device: the host formats it, and only the host's kernel writes its structures. The file has no name
//! and the loop device clears itself, so both go when the guest and the server have let go, however they ended.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_block::LoopDevice;
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::stage::SYSTEM_PATH;

const BLOCK: usize = 4096;
/// No journal, since nothing here outlives a crash of the host, and no backups, so that a blank is a dozen blocks.
const FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,huge_file,large_file,\
                        metadata_csum,sparse_super,sparse_super2";
/// `discard` gives freed space back to the home. The others spare a start, and the home, work that nothing needs.
const MOUNT_FLAGS: [&str; 5] =
    ["discard", "nobarrier", "noblock_validity", "noinit_itable", "no_prefetch_block_bitmaps"];
const MOST_BLANKS: usize = 32;
/// Aborting a filesystem is logged as an alert, so it is kept for disks that would take long to write out.
const WORTH_ABORTING: u64 = 64 << 20;
const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d;
const WITHOUT_FLUSHING: u32 = 2;

/// The blocks of an empty filesystem that are not zero, by offset.
type Blank = Vec<(u64, Vec<u8>)>;

pub struct Disks {
    directory: PathBuf,
    /// By size in MiB.
    blanks: Mutex<HashMap<u64, Arc<Blank>>>,
}

impl Disks {
    pub fn open(directory: PathBuf) -> Result<Self> {
        // Formatted in, these share one block group. Made later, each would have the kernel set up a group of its own.
        for name in ["fs", "work"] {
            fs::create_dir_all(directory.join("blank").join(name))?;
        }
        Ok(Self { directory, blanks: Mutex::default() })
    }

    /// It blocks.
    pub fn create(&self, mib: u64) -> Result<Disk> {
        let blank = self.blank(mib)?;
        // Attaching a file syncs it, so the blocks are written afterwards.
        let device = LoopDevice::writable(&self.sparse_file(mib)?)?;
        blank.iter().try_for_each(|(offset, block)| device.file().write_all_at(block, *offset))?;
        // Some kernels refuse to mount a device that is open for writing.
        let (path, _attached) = (device.path().to_owned(), File::open(device.path())?);
        drop(device);
        let disk = Disk::mount(path)?;
        // Otherwise the first block that is taken has the kernel set up 32 groups.
        let _ = disk.tune("mb_prefetch", 1);
        Ok(disk)
    }

    fn blank(&self, mib: u64) -> Result<Arc<Blank>> {
        let mut blanks = self.blanks.lock();
        if let Some(blank) = blanks.get(&mib) {
            return Ok(blank.clone());
        }
        if blanks.len() == MOST_BLANKS {
            blanks.clear();
        }
        let blank = Arc::new(self.format(mib)?);
        blanks.insert(mib, blank.clone());
        Ok(blank)
    }

    fn format(&self, mib: u64) -> Result<Blank> {
        let file = self.sparse_file(mib)?;
        let mut command = Command::new("mke2fs");
        command.env_clear().env("PATH", SYSTEM_PATH).env("MKE2FS_CONFIG", "/dev/null");
        command.args(["-q", "-F", "-O", FEATURES, "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"]);
        command.args(["-E", "num_backup_sb=0,lazy_itable_init=1,nodiscard", "-d"]).arg(self.directory.join("blank"));
        let output = command.arg("/proc/self/fd/0").stdin(Stdio::from(file.try_clone()?)).output();
        let output = output.context("cannot run mke2fs: install e2fsprogs")?;
        ensure!(output.status.success(), "mke2fs: {}", String::from_utf8_lossy(&output.stderr).trim());

        let (mut blank, mut end) = (Blank::new(), 0);
        loop {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                Err(rustix::io::Errno::NXIO) => return Ok(blank),
                start => start? / BLOCK as u64 * BLOCK as u64,
            };
            let mut block = vec![0; BLOCK];
            file.read_exact_at(&mut block, start)?;
            if block != [0; BLOCK] {
                blank.push((start, block));
            }
            end = start + BLOCK as u64;
        }
    }

    fn sparse_file(&self, mib: u64) -> Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&self.directory, flags, Mode::RUSR | Mode::WUSR)?);
        file.set_len(mib.saturating_mul(1 << 20)).context("the home's filesystem cannot hold a file of that size")?;
        Ok(file)
    }
}

/// It holds overlayfs's `fs` and `work`. Dropping the last handle of a disk that no guest uses unmounts it, and blocks.
pub struct Disk {
    device: PathBuf,
    mount: OwnedFd,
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
    pub fn mount(device: PathBuf) -> Result<Self> {
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", &device)?;
        mount::fsconfig_set_string(&context, "inode_readahead_blks", "0")?;
        MOUNT_FLAGS.iter().try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
        mount::fsconfig_create(&context).with_context(|| format!("mounting {}", device.display()))?;
        let mount = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)?;
        Ok(Self { device, mount })
    }

    pub fn device(&self) -> &Path {
        &self.device
    }

    /// What the guest has written. The path is good in this process, for as long as `self` lives.
    pub fn tree(&self) -> PathBuf {
        format!("/proc/self/fd/{}/fs", self.mount.as_raw_fd()).into()
    }

    /// Has the kernel read and set up what the first new file needs.
    pub fn warm_up(&self) -> Result<()> {
        let folder = self.tree().with_file_name("work/first");
        Ok(fs::create_dir(&folder).and_then(|()| fs::remove_dir(folder))?)
    }

    /// Has ext4 hold back all its free blocks, or only the few that it always does.
    pub fn refuse_new_data(&self, refuse: bool) -> Result<()> {
        let blocks = rustix::fs::fstatvfs(&self.mount)?.f_blocks;
        let held_back = if refuse { blocks } else { (blocks / 50).min(4096) };
        self.tune("reserved_clusters", held_back)
    }

    fn tune(&self, setting: &str, value: u64) -> Result<()> {
        let settings = Path::new("/sys/fs/ext4").join(self.device.file_name().unwrap_or_default());
        Ok(fs::write(settings.join(setting), value.to_string())?)
    }

    pub fn write_out(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.tree())?)?)
    }

    /// For the disk of a guest that has ended: spares its unmount from writing out what nobody will read.
    pub fn discard(&self) {
        if self.space().is_ok_and(|space| space.used > WORTH_ABORTING)
            && let Ok(tree) = File::open(self.tree())
        {
            // SAFETY: the request reads one `u32`. A failure only costs time.
            unsafe { libc::ioctl(tree.as_raw_fd(), EXT4_IOC_SHUTDOWN, &WITHOUT_FLUSHING) };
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

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn a_disk_fills_up_is_shared_by_a_second_mount_and_leaves_nothing() {
        if !rustix::process::geteuid().is_root() {
            return eprintln!("skipped: loop devices need root");
        }
        let home = tempfile::tempdir().unwrap();
        let disk = Disks::open(home.path().into()).unwrap().create(16).unwrap();
        fs::write(disk.tree().join("fits"), vec![1; 12 << 20]).unwrap();
        let error = fs::write(disk.tree().join("too-much"), vec![1; 8 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);

        let again = Disk::mount(disk.device().into()).unwrap();
        fs::remove_file(again.tree().join("fits")).unwrap();
        assert!(disk.space().unwrap().available >= 12 << 20);

        let backing = Path::new("/sys/block").join(disk.device().file_name().unwrap()).join("loop/backing_file");
        let is_ours = || fs::read_to_string(&backing).is_ok_and(|file| Path::new(&file).starts_with(home.path()));
        assert!(is_ours());
        drop((disk, again));
        let patience = (0..200).map(|_| std::thread::sleep(std::time::Duration::from_millis(25)));
        assert!(patience.map(|()| is_ours()).any(|attached| !attached));
    }
}
