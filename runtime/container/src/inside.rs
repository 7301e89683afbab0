//! Changes that the host makes inside a running container, whose own root may not make them.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use aenv_backend::{Process, on_own_thread};
use anyhow::{Context, Result, ensure};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use crate::idmap::ROOT;
use crate::stage::{attach, unshare};

pub async fn set_hostname(guest: &Process, hostname: &str) -> Result<()> {
    let guest = guest.clone();
    let hostname = hostname.to_owned();
    on_own_thread(move || {
        move_into_thread_name_spaces(
            guest.as_fd(),
            ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME,
        )?;
        // SAFETY: the pointer and the length describe `hostname`.
        let status = unsafe { libc::sethostname(hostname.as_ptr().cast(), hostname.len()) };
        ensure!(
            status == 0,
            "setting the hostname: {}",
            std::io::Error::last_os_error()
        );
        Ok(())
    })
    .await
}

/// Whether it has a System V object or a POSIX message queue, which outlive the processes that made them.
pub async fn has_ipc_objects(guest: &Process) -> Result<bool> {
    let guest = guest.clone();
    on_own_thread(move || {
        move_into_thread_name_spaces(
            guest.as_fd(),
            ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION,
        )?;
        for kind in ["shm", "msg", "sem"] {
            // The first line names the columns.
            if fs::read_to_string(format!("/proc/sysvipc/{kind}"))
                .is_ok_and(|table| table.lines().count() > 1)
            {
                return Ok(true);
            }
        }
        let Ok(context) = rustix::mount::fsopen("mqueue", FsOpenFlags::FSOPEN_CLOEXEC) else {
            return Ok(false);
        };
        rustix::mount::fsconfig_create(&context)?;
        let queues = rustix::mount::fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::empty(),
        )?;
        Ok(
            fs::read_dir(format!("/proc/self/fd/{}", queues.as_raw_fd()))?
                .next()
                .is_some(),
        )
    })
    .await
}

/// Returns the mount's path with links resolved, which is how CRIU will see it.
pub async fn mount(guest: &Process, tree: OwnedFd, path: &str) -> Result<String> {
    let path = PathBuf::from(path);
    among_guest_files(guest, move || {
        let missing: Vec<&Path> = path
            .ancestors()
            .take_while(|ancestor| !ancestor.exists())
            .collect();
        for directory in missing.into_iter().rev() {
            fs::create_dir(directory).with_context(|| format!("making {}", directory.display()))?;
            std::os::unix::fs::lchown(directory, Some(ROOT), Some(ROOT))?;
        }
        let real = fs::canonicalize(&path)?;
        let special = ["/proc", "/sys", "/dev"]
            .iter()
            .any(|top| real.starts_with(top));
        ensure!(
            real.parent().is_some() && !special,
            "{} leads to {}",
            path.display(),
            real.display()
        );
        attach(&tree, &real)?;
        real.into_os_string()
            .into_string()
            .ok()
            .context("the path is not UTF-8")
    })
    .await
}

pub async fn unmount(guest: &Process, path: &str) -> Result<()> {
    let path = path.to_owned();
    among_guest_files(guest, move || {
        Ok(rustix::mount::unmount(
            &path,
            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
        )?)
    })
    .await
}

/// Puts each tree in place of the mount at its path, if that one's FUSE server has gone.
pub async fn replace_dead_mounts(
    guest: &Process,
    trees: Vec<(&'static str, OwnedFd)>,
) -> Result<()> {
    among_guest_files(guest, move || {
        for (path, tree) in trees {
            if matches!(rustix::fs::statfs(path), Err(rustix::io::Errno::NOTCONN)) {
                rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
                attach(&tree, Path::new(path))?;
            }
        }
        Ok(())
    })
    .await
}

/// The thread's root becomes the guest's, so the guest's links cannot lead it out.
async fn among_guest_files<T: Send + 'static>(
    guest: &Process,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let guest = guest.clone();
    on_own_thread(move || {
        unshare(libc::CLONE_FS)?;
        move_into_thread_name_spaces(guest.as_fd(), ThreadNameSpaceType::MOUNT)?;
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        work()
    })
    .await
}
