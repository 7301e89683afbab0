//! One FUSE mount for all disks, which share its threads. A later server can take it over.

mod files;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fuser::{BackgroundSession, INodeNo, Session, SessionACL};
use rustix::mount::{MountFlags, UnmountFlags};

pub use self::files::DiskFiles;
use crate::backing::Backing;
use crate::{Context, DiskKind};

/// The kernel's `FUSE_INIT` as 32-bit words: its header, then protocol 7.31 with no options.
const GREETING: [u32; 14] = [56, 26, 1, 0, 0, 0, 0, 0, 0, 0, 7, 31, 1 << 17, 0];
/// `FUSE_NOTIFY_RESEND`, which has the kernel ask again for all that was read and not answered.
const RESEND: [u32; 4] = [16, 7, 0, 0];

pub struct FuseMount {
    path: PathBuf,
    files: DiskFiles,
    next_inode: AtomicU64,
    device: OwnedFd,
    session: BackgroundSession,
}

impl FuseMount {
    pub fn new(path: PathBuf) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = OwnedFd::from(device.context("/dev/fuse (try `modprobe fuse`)")?);
        fs::create_dir_all(&path)?;
        let options = CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        ))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        rustix::mount::mount("aenv-block", &path, "fuse", flags, options.as_c_str())
            .context(format_args!("mounting FUSE at {}", path.display()))?;

        let files = DiskFiles::default();
        let session = device
            .try_clone()
            .and_then(|device| start_session(&files, device))
            .and_then(Session::spawn);
        let session = session.inspect_err(|_| Self::clear(&path))?;
        Ok(Self {
            path,
            files,
            next_inode: first_inode()?.into(),
            device,
            session,
        })
    }

    /// Takes over the mount of a server that was killed. `files` has its files, under the inodes that they had.
    pub fn resume(path: PathBuf, device: OwnedFd, files: DiskFiles) -> io::Result<Self> {
        rustix::io::write(&device, &as_bytes(&RESEND))
            .context("taking over FUSE needs Linux 6.9")?;
        // The kernel greets only once, and fuser insists on it. So it is greeted on a socket, which is then swapped.
        let (kernel, stand_in) = UnixDatagram::pair()?;
        kernel.send(&as_bytes(&GREETING))?;
        let session = start_session(&files, stand_in.into())?;
        // SAFETY: both descriptors are open, and the session goes on owning the same number.
        if unsafe {
            libc::dup3(
                device.as_raw_fd(),
                session.as_fd().as_raw_fd(),
                libc::O_CLOEXEC,
            )
        } < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            path,
            files,
            next_inode: first_inode()?.into(),
            device,
            session: session.spawn()?,
        })
    }

    /// Removes the mount at `path`, alive or dead. Removing its folder takes it out of other mount namespaces too.
    pub fn clear(path: &Path) {
        while rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        let _ = fs::remove_dir(path);
    }

    /// The mount lives for as long as anybody has this open.
    pub fn device(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Gives the file's inode.
    pub fn add(&self, name: &str, kind: DiskKind, backing: Arc<Backing>) -> u64 {
        let inode = self.next_inode.fetch_add(1, Ordering::Relaxed);
        self.files.add(name, inode, kind, backing);
        // An earlier server may have been killed before it had recorded a file of this name.
        self.forget_name(name);
        inode
    }

    pub fn remove(&self, name: &str) {
        self.files.remove(name);
        self.forget_name(name);
    }

    fn forget_name(&self, name: &str) {
        // This fails only when the kernel does not know the name.
        let _ = self
            .session
            .notifier()
            .inval_entry(INodeNo::ROOT, name.as_ref());
    }
}

fn start_session(files: &DiskFiles, device: OwnedFd) -> io::Result<Session<DiskFiles>> {
    let mut config = fuser::Config::default();
    config.n_threads =
        Some(std::thread::available_parallelism().map_or(4, |cores| cores.get().clamp(4, 32)));
    Session::from_fd(files.clone(), device, SessionACL::All, config)
}

/// Above all that an earlier server used, since none made a file every microsecond.
fn first_inode() -> io::Result<u64> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    let seconds: f64 = uptime
        .split(' ')
        .next()
        .unwrap_or_default()
        .parse()
        .map_err(io::Error::other)?;
    Ok((seconds * 1e6) as u64)
}

fn as_bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}
