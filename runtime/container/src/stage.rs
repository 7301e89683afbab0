//! The private mount namespace from which a guest is launched.
//!
//! A guest's root is an unprivileged host user, who cannot look into the home. So the launcher finds everything under
//! a `/run` of its own, which also holds CRIU's notes on the kernel and spares it from probing on each run.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use aenv_backend::{Cgroup, Parts, Spawn};
use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub const ROOT: &str = "/run/root";
pub const DEV: &str = "/run/dev";
pub const ENVD: &str = "/run/envd";
pub const CRIU_NOTES: &str = "/run/criu.kdat";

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
    /// Lowest first.
    pub lower: Vec<PathBuf>,
    /// A detached mount that holds overlayfs's `fs` and `work`.
    pub upper: OwnedFd,
}

/// A stage that is ready, for a process that is started elsewhere.
pub struct Staged {
    pub namespace: File,
    pub run: File,
}

impl Staged {
    /// The one that the calling thread has entered.
    pub fn here() -> Result<Self> {
        Ok(Self {
            namespace: File::open("/proc/thread-self/ns/mnt")?,
            run: File::open("/run")?,
        })
    }

    /// Moves the calling thread there.
    pub fn join(&self) -> Result<()> {
        unshare(libc::CLONE_FS)?;
        Ok(move_into_link_name_space(
            self.namespace.as_fd(),
            Some(LinkNameSpaceType::Mount),
        )?)
    }
}

impl Stage {
    /// Moves the calling thread to a new mount namespace. `fill` gets the future `/run` while the host's still shows.
    pub fn enter(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        unshare(libc::CLONE_FS | libc::CLONE_NEWNS).context("making a mount namespace")?;
        mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        mount::mount(
            "tmpfs",
            &self.scratch,
            "tmpfs",
            MountFlags::NOSUID,
            c"mode=755",
        )?;
        if !self.criu_notes.is_empty() {
            fs::write(place(&self.scratch, CRIU_NOTES), &self.criu_notes)?;
        }
        fill(&self.scratch)?;
        Ok(mount::mount_move(&self.scratch, "/run")?)
    }
}

/// Only after [`Stage::enter`] has begun: it changes the thread's directory.
pub fn mount_root(run: &Path, root: &Root) -> Result<()> {
    // Short relative names keep the options within a page, and host paths out of the guest's mount table.
    let links = run.join("layers");
    fs::create_dir(&links)?;
    rustix::process::chdir(&links)?;
    let names: Vec<_> = (0..root.lower.len())
        .map(|index| index.to_string())
        .collect();
    for (directory, name) in root.lower.iter().rev().zip(&names) {
        std::os::unix::fs::symlink(directory, name)?;
    }
    fs::create_dir("upper")?;
    attach(&root.upper, Path::new("upper"))?;
    // It is volatile since nothing here outlives the host, so no write needs to be waited for.
    let options = format!(
        "lowerdir={},upperdir=upper/fs,workdir=upper/work,index=off,metacopy=off,xino=on,redirect_dir=on,volatile",
        names.join(":")
    );
    let target = place(run, ROOT);
    fs::create_dir(&target)?;
    mount::mount(
        "overlay",
        &target,
        "overlay",
        MountFlags::NODEV,
        CString::new(options)?.as_c_str(),
    )
    .context(
        "mounting overlayfs; the home must be on ext4, XFS or Btrfs, not on another overlayfs",
    )?;
    Ok(rustix::process::chdir("/")?)
}

/// Where [`mount_root`] has put the guest's disk.
pub fn disk_in(run: &Path) -> PathBuf {
    run.join("layers/upper")
}

/// Where a path under `/run` is while the stage is being filled.
pub fn place(run: &Path, path: &str) -> PathBuf {
    run.join(path.trim_start_matches("/run/"))
}

pub fn attach(tree: &impl AsFd, target: &Path) -> rustix::io::Result<()> {
    mount::move_mount(
        tree,
        "",
        CWD,
        target,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )
}

pub fn unshare(flags: libc::c_int) -> std::io::Result<()> {
    // SAFETY: no caller unshares the descriptor table, which is the one kind that could invalidate owned descriptors.
    match unsafe { libc::unshare(flags) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Where a guest's first process, and so every other, starts.
pub struct Confinement {
    pub cgroup: Option<Cgroup>,
    pub merge_pages: bool,
    pub nesting: bool,
}

impl Confinement {
    pub fn spawn(&self, command: &Command, stdio: [Option<BorrowedFd<'_>>; 3]) -> Result<i32> {
        let spawn = Spawn {
            command,
            stdio,
            cgroup: self.cgroup.as_ref(),
            merge_pages: self.merge_pages,
        };
        // A restored guest inherits CRIU's cgroup namespace.
        if self.cgroup.is_some() {
            spawn.start_in_cgroup_namespace()
        } else {
            spawn.start()
        }
    }
}
