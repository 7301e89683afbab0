//! A volume's own filesystem: an ext4 in a sparse file, whose size is the volume's limit. Everything here blocks.
//!
//! Guests never see the device. The host formats it, and only the host's kernel writes its structures.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aenv_block::LoopDevice;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

pub const EXTENSION: &str = "ext4";
/// The folder that sandboxes see.
const FILES: &str = "files";
/// Beside it, and so on the same filesystem, where uploads are until they are whole.
const STAGING: &str = "staging";
/// With no backups of the superblock, an empty volume is a few dozen blocks.
const FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,has_journal,\
                        huge_file,large_file,metadata_csum,sparse_super,sparse_super2";

pub struct Image {
    pub file: PathBuf,
    /// Where the whole filesystem is mounted.
    pub inside: PathBuf,
    /// Where its files are shown.
    pub shown: PathBuf,
}

/// Makes an empty filesystem at `file`, durably. `scratch` is a folder to work in.
pub fn format(file: &Path, mib: u64, scratch: &Path) -> io::Result<()> {
    let draft = scratch.join("image");
    let tree = scratch.join("tree");
    for (name, mode) in [(FILES, 0o777), (STAGING, 0o700)] {
        fs::create_dir_all(tree.join(name))?;
        fs::set_permissions(tree.join(name), fs::Permissions::from_mode(mode))?;
    }
    let image = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    image.set_len(mib.saturating_mul(1 << 20))?;
    let mut command = program("mke2fs");
    command.args([
        "-q", "-F", "-O", FEATURES, "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
    ]);
    command.args(["-J", &format!("size={}", (mib / 64).clamp(4, 64))]);
    command.args([
        "-E",
        "num_backup_sb=0,lazy_itable_init=1,lazy_journal_init=1,nodiscard",
    ]);
    run(command.arg("-d").arg(tree).arg(&draft), 0)?;
    image.sync_all()?;
    fs::rename(draft, file)
}

impl Image {
    pub fn files(&self) -> PathBuf {
        self.inside.join(FILES)
    }

    pub fn staging(&self) -> PathBuf {
        self.inside.join(STAGING)
    }

    pub fn is_mounted(&self) -> bool {
        is_mounted(&self.shown)
    }

    /// One that nothing has in use is first grown to `least_mib`.
    pub fn mount(&self, least_mib: u64) -> io::Result<()> {
        if !is_mounted(&self.inside) {
            let (device, _attached) = self.device(least_mib)?;
            fs::create_dir_all(&self.inside)?;
            // `discard` gives freed room back to the home, and zeroing the tables of inodes would take some.
            let options = c"discard,noinit_itable,no_prefetch_block_bitmaps";
            mount(device, &self.inside, "ext4", MountFlags::NODEV, options)?;
        }
        fs::create_dir_all(&self.shown)?;
        Ok(mount_bind(self.files(), &self.shown)?)
    }

    /// The loop device clears itself once no guest has the filesystem either.
    pub fn unmount(&self) -> io::Result<()> {
        for place in [&self.shown, &self.inside] {
            if is_mounted(place) {
                rustix::fs::syncfs(File::open(place)?).ok();
                unmount(place, UnmountFlags::DETACH)?;
            }
            // This also unmounts it from the namespaces that have a copy of ours.
            match fs::remove_dir(place) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Two devices over one file would wreck it. A loop device keeps the lock of the file that it was given.
    fn device(&self, least_mib: u64) -> io::Result<(PathBuf, File)> {
        let file = File::options().read(true).write(true).open(&self.file)?;
        let (path, _new) = match file.try_lock() {
            Ok(()) => {
                if let Err(error) = self.grow(&file, least_mib.saturating_mul(1 << 20)) {
                    tracing::warn!(%error, "cannot grow {}", self.file.display());
                }
                let device = LoopDevice::writable(&file)?;
                (device.path().to_owned(), Some(device))
            }
            Err(TryLockError::WouldBlock) => (self.attached_device()?, None),
            Err(TryLockError::Error(error)) => return Err(error),
        };
        // Some kernels refuse to mount a device that is open for writing.
        File::open(&path).map(|attached| (path, attached))
    }

    fn attached_device(&self) -> io::Result<PathBuf> {
        let is_ours = |device: &fs::DirEntry| {
            let backing = fs::read_to_string(device.path().join("loop/backing_file"));
            backing.is_ok_and(|backing| Path::new(backing.trim_end_matches('\n')) == self.file)
        };
        let device = fs::read_dir("/sys/block")?.flatten().find(is_ours);
        let busy = || {
            io::Error::other(format!(
                "another program has {} in use",
                self.file.display()
            ))
        };
        device
            .map(|device| Path::new("/dev").join(device.file_name()))
            .ok_or_else(busy)
    }

    fn grow(&self, file: &File, bytes: u64) -> io::Result<()> {
        if file.metadata()?.len() >= bytes {
            return Ok(());
        }
        // It exits with 1 when it has replayed the journal.
        run(program("e2fsck").arg("-fp").arg(&self.file), 1)?;
        let mut resize = program("resize2fs");
        run(
            resize
                .env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1")
                .arg(&self.file)
                .arg(format!("{}K", bytes >> 10)),
            0,
        )?;
        // It may round down, and would then be run again at each start.
        file.set_len(bytes.max(file.metadata()?.len()))
    }

    /// Has ext4 hold back all its free blocks and write out what it has accepted, or hold back only its usual few.
    pub fn refuse_new_data(&self, refuse: bool) -> io::Result<()> {
        let top = File::open(&self.inside)?;
        let device = rustix::fs::fstat(&top)?.st_dev;
        let blocks = rustix::fs::fstatvfs(&top)?.f_blocks;
        let number = format!(
            "{}:{}",
            rustix::fs::major(device),
            rustix::fs::minor(device)
        );
        let name = fs::read_link(Path::new("/sys/dev/block").join(number))?;
        let setting = Path::new("/sys/fs/ext4")
            .join(name.file_name().unwrap_or_default())
            .join("reserved_clusters");
        fs::write(
            setting,
            if refuse {
                blocks
            } else {
                (blocks / 50).min(4096)
            }
            .to_string(),
        )?;
        Ok(rustix::fs::syncfs(top)?)
    }
}

fn is_mounted(path: &Path) -> bool {
    let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn program(name: &str) -> Command {
    let mut command = aenv_programs::e2fsprogs(name);
    command.stdin(Stdio::null());
    command
}

fn run(command: &mut Command, worst_code: i32) -> io::Result<()> {
    let name = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|_| io::Error::other(format!("cannot run {name}: install e2fsprogs")))?;
    if output.status.code().is_some_and(|code| code <= worst_code) {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let kind = if complaint.contains("No space left") {
        io::ErrorKind::StorageFull
    } else {
        io::ErrorKind::Other
    };
    Err(io::Error::new(
        kind,
        format!("{name}: {}", complaint.trim()),
    ))
}
