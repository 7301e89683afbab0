//! The process that serves the figures and moves sandboxes between processors. Like the guests, it outlives the server.

use std::ffi::{CString, OsString};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_backend::{Cgroups, Process};
use anyhow::{Context, Result, ensure};
use fuser::{Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::balance;
use super::figures::{Figure, Host};
use super::fuse::Files;
use crate::inside;

pub const VERB: &str = "sizes";

const LOOK_AGAIN: Duration = Duration::from_secs(1);
const EXIT_DEADLINE: Duration = Duration::from_secs(30);
/// Keeps a worker that dies as it starts from taking a whole processor.
const BETWEEN_WORKERS: Duration = Duration::from_millis(20);
const THREADS: usize = 4;
const FUSE_DEV_IOC_CLONE: libc::Ioctl = libc::_IOR::<u32>(229, 0);

/// The server's half.
pub struct Helper {
    mount_point: PathBuf,
    /// The helper has it locked for as long as it lives.
    log: PathBuf,
    cgroups: Cgroups,
    command: Vec<OsString>,
    changing: tokio::sync::Mutex<()>,
}

impl Helper {
    /// Starts none yet, but replaces any that dies.
    pub fn watch(directory: &Path, cgroups: &Cgroups, command: &[OsString]) -> Arc<Self> {
        let helper = Arc::new(Self {
            mount_point: directory.join("sizes"),
            log: directory.join("sizes.log"),
            cgroups: cgroups.clone(),
            command: command.to_vec(),
            changing: tokio::sync::Mutex::default(),
        });
        let watched = Arc::downgrade(&helper);
        tokio::spawn(async move {
            while let Some(helper) = watched.upgrade() {
                if let Err(error) = helper.start_if(Self::has_died).await {
                    tracing::warn!("sandboxes cannot read /proc/meminfo: {error:#}");
                }
                drop(helper);
                tokio::time::sleep(LOOK_AGAIN).await;
            }
        });
        helper
    }

    pub fn mount_point(&self) -> &Path {
        &self.mount_point
    }

    /// Does nothing if it runs.
    pub async fn start(&self) -> Result<()> {
        self.start_if(|_| true).await
    }

    pub async fn stop(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.unmount();
        let deadline = tokio::time::Instant::now() + EXIT_DEADLINE;
        while self.lock_log()?.is_none() {
            ensure!(
                tokio::time::Instant::now() < deadline,
                "the process that holds {} did not end",
                self.log.display()
            );
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    async fn start_if(&self, wanted: fn(&Self) -> bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        let Some(log) = self.lock_log()?.filter(|_| wanted(self)) else {
            return Ok(());
        };
        let has_died = self.has_died();
        self.unmount();
        self.spawn(log).inspect_err(|_| self.unmount())?;
        if has_died {
            tracing::warn!(
                "the process that serves /proc/meminfo had ended, and another takes over"
            );
            for sandbox in self.cgroups.list() {
                if let Err(error) = self.mount_again(&sandbox).await {
                    tracing::warn!("{sandbox} may be unable to read /proc/meminfo: {error:#}");
                }
            }
        }
        Ok(())
    }

    /// Gives nothing while a helper runs.
    fn lock_log(&self) -> Result<Option<File>> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        match log.try_lock() {
            Ok(()) => Ok(Some(log)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn has_died(&self) -> bool {
        matches!(rustix::fs::statfs(&self.mount_point), Err(Errno::NOTCONN))
    }

    /// The kernel holds requests back until the helper is ready, so nobody need wait for it.
    fn spawn(&self, log: File) -> Result<()> {
        let device = open_device()?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0",
            device.as_raw_fd()
        );
        // With `default_permissions` each `open` asks for the file's size.
        let options = CString::new(options + ",allow_other,default_permissions")?;
        let flags =
            MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        fs::create_dir_all(&self.mount_point)?;
        mount::mount("aenv", &self.mount_point, "fuse", flags, options.as_c_str())
            .context("mounting FUSE")?;

        let (program, args) = self
            .command
            .split_first()
            .context("no helper command is configured")?;
        let mut command = tokio::process::Command::new(program);
        command
            .args(args)
            .args([VERB, self.cgroups.name()])
            .current_dir("/");
        let mut child = command
            .stdin(device)
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(())
    }

    /// Forcing it ends the helper, though other mount namespaces have copies.
    fn unmount(&self) {
        let flags = UnmountFlags::FORCE | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        while mount::unmount(&self.mount_point, flags).is_ok() {}
        let _ = fs::remove_dir(&self.mount_point);
    }

    async fn mount_again(&self, sandbox: &str) -> Result<()> {
        let processes = self.cgroups.get(sandbox).processes();
        let Some(guest) = processes
            .into_iter()
            .find_map(|pid| Process::open(pid).ok())
        else {
            return Ok(());
        };
        let tree = |figure: Figure| {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            Ok((
                figure.path(),
                mount::open_tree(CWD, self.mount_point.join(figure.file_name(sandbox)), flags)?,
            ))
        };
        inside::replace_dead_mounts(
            &guest,
            Figure::ALL.into_iter().map(tree).collect::<Result<_>>()?,
        )
        .await
    }
}

fn open_device() -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .context("/dev/fuse (try `modprobe fuse`)")
}

/// The helper's half, whose input is the FUSE device. It keeps that open, and forks a worker whenever it has none.
pub fn serve(cgroups: &str) -> Result<()> {
    // Leaves the server's session, so that its terminal's Ctrl-C does not reach here.
    let _ = rustix::process::setsid();
    let cgroups = Cgroups::named(cgroups);
    let device = io::stdin();
    let mut config = fuser::Config::default();
    config.n_threads = Some(THREADS);
    let files = Files::new(cgroups.clone(), Host::read()?);
    let session = Session::from_fd(
        files,
        device.as_fd().try_clone_to_owned()?,
        SessionACL::All,
        config,
    )?;
    loop {
        // SAFETY: there is no other thread whose locks the child could inherit.
        match unsafe { libc::fork() } {
            -1 => {}
            0 => return work(session, cgroups),
            worker => drop(rustix::io::retry_on_intr(|| {
                waitpid(Pid::from_raw(worker), WaitOptions::empty())
            })?),
        }
        let mut unmounted = [PollFd::new(&device, PollFlags::empty())];
        if poll(&mut unmounted, Some(&Timespec::default()))? > 0 {
            return Ok(());
        }
        std::thread::sleep(BETWEEN_WORKERS);
    }
}

fn work(session: Session<Files>, cgroups: Cgroups) -> Result<()> {
    // Requests that were read from a clone fail when it closes. Otherwise a killed worker's would wait for ever.
    let clone = open_device()?;
    let original = session.as_fd().as_raw_fd();
    // SAFETY: the call reads one number, both descriptors are open, and the session goes on owning the same number.
    let swapped = unsafe {
        libc::ioctl(clone.as_raw_fd(), FUSE_DEV_IOC_CLONE, &original) == 0
            && libc::dup2(clone.as_raw_fd(), original) >= 0
    };
    ensure!(
        swapped,
        "cloning the FUSE device: {}",
        io::Error::last_os_error()
    );
    std::thread::spawn(move || balance::run(&cgroups));
    Ok(session.run()?)
}
