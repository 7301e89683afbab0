//! Network namespaces: making one that outlives this process, and working inside one.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};

const CURRENT: &str = "/proc/thread-self/ns/net";

/// Runs `work` on a thread that ends with it, so no other code can find itself in the wrong namespace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .spawn_scoped(scope, work)
            .context("cannot start a thread")?;
        thread
            .join()
            .map_err(|_| anyhow!("a thread of the network panicked"))?
    })
}

pub fn inside<T: Send>(
    namespace: impl AsFd + Send,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the network namespace")?;
        work()
    })
}

/// A namespace that lasts while the file is open.
pub fn create() -> Result<File> {
    on_own_thread(|| {
        enter_new()?;
        Ok(File::open(CURRENT)?)
    })
}

pub fn enter_new() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace; run aenv as root")
}

/// Opens the namespace that is mounted at `path`, or mounts a new one there.
pub fn open_pinned(path: &Path) -> Result<File> {
    if !statfs(path).is_ok_and(|stat| stat.filesystem_type() == NSFS_MAGIC) {
        File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        on_own_thread(|| {
            enter_new()?;
            mount(
                Some(CURRENT),
                path,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
            .with_context(|| format!("cannot mount a network namespace at {}", path.display()))
        })?;
    }
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

pub fn unpin(path: &Path) -> Result<()> {
    match umount2(path, MntFlags::MNT_DETACH) {
        Err(Errno::ENOENT) => Ok(()),
        // Removing the file also detaches the mount's copies in other mount namespaces.
        Ok(()) | Err(Errno::EINVAL) => fs::remove_file(path),
        Err(error) => Err(error.into()),
    }
    .with_context(|| format!("cannot remove the network namespace at {}", path.display()))
}

/// Sets `/proc/sys/net/<name>` in this thread's namespace.
pub fn sysctl(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value)
        .with_context(|| format!("cannot set the sysctl net/{name}"))
}

/// `link` may be `default`, for links yet to be made.
pub fn disable_ipv6(link: &str) -> Result<()> {
    match fs::write(format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"), "1") {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.context("cannot turn IPv6 off"),
    }
}
