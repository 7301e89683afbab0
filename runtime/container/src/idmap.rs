//! Guests' user and group ids are shifted to a range that no host account uses.
//!
//! CRIU takes the map from its images, so every container shares it, and it is part of the stored format.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::process::Stdio;

use aenv_backend::VolumeMount;
use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;

/// The host's id for the guest's root.
pub const ROOT: u32 = 0x7000_0000;
const COUNT: u32 = 0x0100_0000;

pub fn write_maps(pid: i32) -> Result<()> {
    for file in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{file}"), format!("0 {ROOT} {COUNT}"))
            .with_context(|| format!("writing {file}"))?;
    }
    Ok(())
}

/// Shows files that are stored with guests' ids under the shifted ones.
pub struct IdMap {
    namespace: File,
}

impl IdMap {
    pub fn new(helper: &[OsString]) -> Result<Self> {
        let mut command = crate::init::command(helper)?;
        let mut child = command
            .arg("userns")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let namespace = (|| {
            child
                .stdout
                .as_mut()
                .context("no pipe")?
                .read_exact(&mut [0])?;
            write_maps(child.id().try_into()?)?;
            anyhow::Ok(File::open(format!("/proc/{}/ns/user", child.id()))?)
        })();
        // Waiting closes its input, which ends it.
        child.wait()?;
        Ok(Self {
            namespace: namespace
                .context("cannot make a user namespace; check `user.max_user_namespaces`")?,
        })
    }

    /// A detached mount of a volume, on which the guest sees its own ids.
    pub fn bind(&self, volume: &VolumeMount) -> Result<OwnedFd> {
        let directory = &volume.directory;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = rustix::mount::open_tree(CWD, directory, flags)
            .with_context(|| directory.display().to_string())?;
        if volume.is_shifted {
            self.restrict(mount.as_fd(), 0)?;
            return Ok(mount);
        }
        self.shift(mount.as_fd()).with_context(|| {
            format!(
                "the filesystem of {} has no idmapped mounts; use ext4, XFS or Btrfs",
                directory.display()
            )
        })?;
        Ok(mount)
    }

    pub fn shift(&self, mount: BorrowedFd<'_>) -> io::Result<()> {
        self.restrict(mount, libc::MOUNT_ATTR_IDMAP)
    }

    fn restrict(&self, mount: BorrowedFd<'_>, more: u64) -> io::Result<()> {
        let attributes = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_NODEV | more,
            attr_clr: 0,
            propagation: libc::MS_PRIVATE,
            userns_fd: self.namespace.as_raw_fd() as u64,
        };
        let size = size_of_val(&attributes);
        let flags = libc::AT_EMPTY_PATH;
        // SAFETY: the path and the attributes outlive the call, and `size` is the size of the latter.
        match unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                mount.as_raw_fd(),
                c"".as_ptr(),
                flags,
                &attributes,
                size,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
