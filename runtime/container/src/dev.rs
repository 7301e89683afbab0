//! A guest's `/dev`: a tmpfs that the host fills, with envd's binary and socket in `.aenv`.
//!
//! CRIU would run `tar` to save and restore a tmpfs. As an external mount it costs a few system calls.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_guest::Dial;
use aenv_node_api::Connection;
use anyhow::{Context, Result};
use async_trait::async_trait;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::mount::{self, MountFlags};

use crate::files::Copier;
use crate::idmap::ROOT;
use crate::stage::{DEV, ENVD, place};

pub const GUEST_ENVD: &str = "/dev/.aenv/envd";
pub const GUEST_SOCKET: &str = "/dev/.aenv/envd.sock";
/// Shown in place of the host's boot id. Captures keep it, and a boot makes a new one.
pub const BOOT_ID: &str = ".boot_id";

const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const DIRECTORIES: [&str; 2] = ["pts", ".aenv"];

/// Stages `/dev` and envd. `saved` is what [`Dev::save`] wrote.
pub fn stage(run: &Path, envd: &Path, memory_mib: u64, saved: Option<&Path>) -> Result<()> {
    let dev = place(run, DEV);
    fs::create_dir(&dev)?;
    // Half of the memory, so that filling it is an error and not the end of the guest.
    let options = CString::new(format!(
        "mode=755,uid={ROOT},gid={ROOT},size={}k",
        memory_mib * 512
    ))?;
    mount::mount(
        "tmpfs",
        &dev,
        "tmpfs",
        MountFlags::NOSUID,
        options.as_c_str(),
    )?;
    let finish = |path: &Path, mode| {
        lchown(path, Some(ROOT), Some(ROOT))?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    for (name, major, minor) in DEVICES {
        let path = dev.join(name);
        let device = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), device)?;
        finish(&path, 0o666)?;
    }
    for (name, target) in LINKS {
        symlink(target, dev.join(name))?;
        lchown(dev.join(name), Some(ROOT), Some(ROOT))?;
    }
    for name in DIRECTORIES {
        fs::create_dir(dev.join(name))?;
        finish(&dev.join(name), 0o755)?;
    }
    File::create(dev.join(".aenv/envd"))?;
    match saved {
        Some(saved) => copy_extras(saved, &dev)?,
        None => {
            fs::create_dir(dev.join("shm"))?;
            finish(&dev.join("shm"), 0o1777)?;
            fs::write(dev.join(BOOT_ID), fs::read("/proc/sys/kernel/random/uuid")?)?;
            finish(&dev.join(BOOT_ID), 0o444)?;
        }
    }

    stage_envd(run, envd)
}

/// Through overlayfs, which keeps the home's path out of the guest's mount table and still shares the pages.
fn stage_envd(run: &Path, envd: &Path) -> Result<()> {
    let (folder, name) = envd
        .parent()
        .zip(envd.file_name())
        .context("envd has no folder")?;
    rustix::process::chdir(run)?;
    symlink(folder, "agents")?;
    ["empty", "shown"].iter().try_for_each(fs::create_dir)?;
    mount::mount(
        "overlay",
        "shown",
        "overlay",
        MountFlags::RDONLY,
        c"lowerdir=agents:empty,xino=off",
    )?;
    File::create(place(run, ENVD))?;
    mount::mount_bind(Path::new("shown").join(name), place(run, ENVD))?;
    Ok(rustix::process::chdir("/")?)
}

/// Copies everything but what [`stage`] makes itself.
fn copy_extras(from: &Path, to: &Path) -> Result<()> {
    let standard = || {
        DEVICES
            .iter()
            .map(|entry| entry.0)
            .chain(LINKS.iter().map(|entry| entry.0))
            .chain(DIRECTORIES)
    };
    let mut copier = Copier::default();
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if !standard().any(|standard| name == standard) {
            copier.tree(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
}

/// A running guest's `/dev`. The guest controls what is in it, so no link there is ever followed.
#[derive(Clone)]
pub struct Dev(Arc<OwnedFd>);

impl Dev {
    pub fn of(pid: i32) -> io::Result<Self> {
        let root = File::open(format!("/proc/{pid}/root"))?;
        Ok(Self(Arc::new(open_beneath(&root, "dev")?)))
    }

    /// Only while the guest is stopped.
    pub fn save(&self, to: &Path) -> Result<()> {
        fs::create_dir(to)?;
        copy_extras(&descriptor_path(&self.0), to)
    }
}

#[async_trait]
impl Dial for Dev {
    async fn dial(&self) -> io::Result<Connection> {
        let socket = open_beneath(&self.0, GUEST_SOCKET.trim_start_matches("/dev/"))?;
        Ok(Box::pin(
            tokio::net::UnixStream::connect(descriptor_path(&socket)).await?,
        ))
    }
}

fn open_beneath(directory: impl std::os::fd::AsFd, path: &str) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(
        directory,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )?)
}

fn descriptor_path(descriptor: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}
