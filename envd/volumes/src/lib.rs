//! Shows a volume in a microVM, by FUSE.
//!
//! The kernel's own NFS client appends where it believes a file to end, and so over what another guest wrote. This
//! one sends each write as it is made, and has the host append and lock. All that it knows is in the guest's memory,
//! so a fork goes on with the same open files.

mod attributes;
mod connection;
mod filesystem;
mod locks;
mod names;
mod volume;

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Session, SessionACL};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use self::filesystem::Filesystem;
use self::volume::Shared;

type Result<T> = std::result::Result<T, fuser::Errno>;

/// It is unmounted when dropped.
pub struct Mount {
    path: PathBuf,
    shared: Arc<Shared>,
}

impl Mount {
    /// Mounts the volume that `server` exports as `export`.
    pub fn new(server: SocketAddr, export: &str, path: &Path) -> io::Result<Self> {
        let shared = Shared::connect(server, export)?;
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        );
        let flags = MsFlags::MS_NODEV;
        mount(
            Some(export),
            path,
            Some("fuse.aenv"),
            flags,
            Some(&*options),
        )?;
        let mounted = Self {
            path: path.to_owned(),
            shared: shared.clone(),
        };
        let filesystem = Filesystem::new(shared.clone());
        let config = fuser::Config::default();
        let session = Session::from_fd(filesystem, device.into(), SessionACL::All, config)?;
        let _ = shared.notifier.set(session.notifier());
        std::thread::Builder::new().spawn(move || session.run())?;
        std::thread::Builder::new().spawn(move || shared.stay_connected())?;
        Ok(mounted)
    }

    /// Sends what mappings have changed, and then nothing more. A call in flight during a capture would be made again
    /// by every copy.
    pub fn hold(&self) {
        let root = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECTORY)
            .open(&self.path);
        // The guest may have unmounted it. A write that is refused is dropped, and its program hears of that.
        if let Ok(root) = root {
            let _ = nix::unistd::syncfs(&root);
            // Requests are answered in order, so this returns after those writes.
            let _ = nix::sys::statvfs::fstatvfs(&root);
        }
        self.shared.hold();
    }

    /// Goes on after `hold`, over a new connection, since a copy cannot use its parent's.
    pub fn release(&self) {
        self.shared.release();
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.shared.end();
        // Fails only if the guest has unmounted it itself.
        let _ = umount2(&self.path, MntFlags::MNT_DETACH | MntFlags::MNT_FORCE);
    }
}
