//! The private mount namespace from which a guest is launched.
//!
//! A guest's root is an unprivileged host user, who cannot look into the home. So the launcher finds everything under
//! a `/run` of its own, which also holds CRIU's notes on the kernel and spares it from probing on each run.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use aenv_backend::{Cgroup, PartId, Parts, Spawn};
use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags};

pub const ROOT: &str = "/run/root";
pub const DEV: &str = "/run/dev";
pub const ENVD: &str = "/run/envd";
pub const CRIU_NOTES: &str = "/run/criu.kdat";
pub const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// What every launch from one home has in common.
#[derive(Clone)]
pub struct Stage {
    /// An empty directory to build on.
    pub scratch: PathBuf,
    pub parts: Parts,
    pub criu_notes: Arc<[u8]>,
}

/// A guest's files.
pub struct Root {
    pub image: PathBuf,
    /// Lowest first.
    pub lower: Vec<PartId>,
    /// A detached mount that holds overlayfs's `fs` and `work`. Absent for a read-only view.
    pub upper: Option<OwnedFd>,
}

impl Stage {
    /// Moves the calling thread to a new mount namespace. `fill` gets the future `/run` while the host's still shows.
    pub fn enter(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        unshare(libc::CLONE_FS | libc::CLONE_NEWNS).context("making a mount namespace")?;
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount::mount("tmpfs", &self.scratch, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
        if !self.criu_notes.is_empty() {
            fs::write(place(&self.scratch, CRIU_NOTES), &self.criu_notes)?;
        }
        fill(&self.scratch)?;
        Ok(mount::mount_move(&self.scratch, "/run")?)
    }

    /// Only after [`Stage::enter`] has begun: it changes the thread's directory.
    pub fn mount_root(&self, run: &Path, root: &Root) -> Result<()> {
        // Short relative names keep the options within a page, and host paths out of the guest's mount table.
        let links = run.join("layers");
        fs::create_dir(&links)?;
        rustix::process::chdir(&links)?;
        let lower = root.lower.iter().rev().map(|part| crate::files::tree(&self.parts, part));
        let mut names = Vec::new();
        for (index, directory) in lower.chain([root.image.clone()]).enumerate() {
            names.push(index.to_string());
            std::os::unix::fs::symlink(directory, &names[index])?;
        }
        let mut options = format!("lowerdir={},index=off,metacopy=off,xino=on", names.join(":"));
        match &root.upper {
            Some(upper) => {
                fs::create_dir("upper")?;
                attach(upper, Path::new("upper"))?;
                // Nothing here outlives the guest, so no write needs to be waited for.
                options += ",upperdir=upper/fs,workdir=upper/work,redirect_dir=on,volatile";
            }
            None => options += ",redirect_dir=follow",
        }
        let target = place(run, ROOT);
        fs::create_dir(&target)?;
        mount::mount("overlay", &target, "overlay", MountFlags::NODEV, CString::new(options)?.as_c_str())
            .context("mounting overlayfs; the home must be on ext4, XFS or Btrfs, not on another overlayfs")?;
        Ok(rustix::process::chdir("/")?)
    }
}

/// Where a path under `/run` is while the stage is being filled.
pub fn place(run: &Path, path: &str) -> PathBuf {
    run.join(path.trim_start_matches("/run/"))
}

pub fn attach(tree: &impl AsFd, target: &Path) -> rustix::io::Result<()> {
    mount::move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

pub fn unshare(flags: libc::c_int) -> std::io::Result<()> {
    // SAFETY: no caller unshares the descriptor table, which is the one kind that could invalidate owned descriptors.
    match unsafe { libc::unshare(flags) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Where a guest's first process, and so every other, starts.
#[derive(Default)]
pub struct Confinement {
    pub cgroup: Option<Cgroup>,
    pub merge_pages: bool,
}

impl Confinement {
    pub fn spawn(&self, command: &Command, stdio: [Option<BorrowedFd<'_>>; 3]) -> Result<i32> {
        Spawn { command, stdio, cgroup: self.cgroup.as_ref(), merge_pages: self.merge_pages }.start()
    }
}
