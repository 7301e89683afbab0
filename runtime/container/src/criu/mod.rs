//! Running CRIU as a worker that calls back at each phase, so that its hooks need no scripts.

pub mod chain;
pub mod failure;
mod holder;
mod holders;
mod program;
mod rpc;

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use aenv_backend::Process;
use anyhow::{Context, Result, bail};
use prost::Message;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixDatagram;

use self::failure::Failure;
pub use self::holders::{Holders, Sharer};
pub use self::program::{CRIU_CHANGES, Criu, PINNED_CRIU, PINNED_CRIU_SHA1, PINNED_CRIU_SHA256};
use crate::stage::{self, Confinement, Staged};

/// How long CRIU may work between two hooks.
const DEADLINE: Duration = Duration::from_secs(600);
const LOG: &str = "criu.log";
const WARNINGS: i32 = 2;

/// A mount that CRIU leaves to the host.
pub struct External {
    pub key: String,
    /// In the guest for a dump, on the stage for a restore.
    pub path: String,
}

pub enum Task {
    /// The processes run on afterwards.
    Dump {
        pid: i32,
    },
    Restore,
    /// A restore that is called off just before the processes would run.
    TestRestore {
        locks: bool,
    },
}

pub enum Hook {
    /// The images are written and the guest has not run on yet.
    Dumped,
    /// The new guest has its namespaces, and nothing in them.
    Namespaces { pid: i32 },
}

pub struct Worker {
    process: Process,
    socket: UnixDatagram,
    /// The stage's `/run`, where CRIU logs.
    work: File,
}

/// Ours and CRIU's.
fn socket_pair() -> Result<(UnixDatagram, OwnedFd)> {
    let (ours, theirs) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((UnixDatagram::from_std(ours.into())?, theirs))
}

impl Worker {
    fn new(process: Process, socket: UnixDatagram, work: File) -> Self {
        Self {
            process,
            socket,
            work,
        }
    }

    /// Runs the program anew, with no holder. Call it on a thread of its own.
    fn spawn(criu: &Criu, stage: Staged, confinement: &Confinement) -> Result<Self> {
        stage.join()?;
        let (socket, theirs) = socket_pair()?;
        // CRIU reuses descriptor 0 as it pleases, but leaves 1 alone.
        let pid = confinement.spawn(
            criu.command().args(["swrk", "1"]),
            [None, Some(theirs.as_fd()), None],
        )?;
        Ok(Self::new(Process::open(pid)?, socket, stage.run))
    }

    /// If a hook fails, CRIU undoes its work, and this returns once it has exited.
    pub async fn run<F: Future<Output = Result<()>>>(
        self,
        task: Task,
        images: &Path,
        external: &[External],
        hook: impl FnMut(Hook) -> F,
    ) -> Result<()> {
        let outcome = self.exchange(&task, images, external, hook).await;
        let ended = tokio::spawn(async move {
            drop(self.socket);
            if tokio::time::timeout(Duration::from_secs(30), self.process.exited())
                .await
                .is_err()
            {
                self.process.kill().await?;
            }
            anyhow::Ok(())
        });
        // A restored guest already runs, and need not wait while the kernel takes the stage down.
        if outcome.is_err() || !matches!(task, Task::Restore) {
            ended.await??;
        }
        outcome
    }

    async fn exchange<F: Future<Output = Result<()>>>(
        &self,
        task: &Task,
        images: &Path,
        external: &[External],
        mut hook: impl FnMut(Hook) -> F,
    ) -> Result<()> {
        let images = File::open(images)?;
        let mut request = request(task, external, images.as_raw_fd(), self.work.as_raw_fd());
        let mut hook_failure = None;
        let mut is_called_off = false;
        let mut buffer = [0; 4096];
        loop {
            self.socket
                .send(&request.encode_to_vec())
                .await
                .context("CRIU ended early")?;
            let length = tokio::select! {
                biased;
                received = self.socket.recv(&mut buffer) => received.unwrap_or(0),
                () = tokio::time::sleep(DEADLINE) => bail!("CRIU did not finish within {DEADLINE:?}"),
            };
            let response = rpc::Response::decode(&buffer[..length])?;
            let Some(notify) = response.notify.filter(|_| response.kind == rpc::NOTIFY) else {
                if let Some(failure) = hook_failure {
                    return Err(failure);
                }
                return if response.success || is_called_off {
                    Ok(())
                } else {
                    Err(self.failure(length == 0))
                };
            };
            hook_failure = match notify.script.as_str() {
                "post-dump" => hook(Hook::Dumped).await.err(),
                "setup-namespaces" => hook(Hook::Namespaces { pid: notify.pid }).await.err(),
                _ => hook_failure,
            };
            is_called_off |=
                notify.script == "post-restore" && matches!(task, Task::TestRestore { .. });
            let notify_success = hook_failure.is_none() && !is_called_off;
            request = rpc::Request {
                kind: rpc::NOTIFY,
                options: None,
                notify_success,
            };
        }
    }

    fn failure(&self, vanished: bool) -> anyhow::Error {
        let log =
            fs::read(format!("/proc/self/fd/{}/{LOG}", self.work.as_raw_fd())).unwrap_or_default();
        let failure = errors(&String::from_utf8_lossy(&log));
        if failure
            .errors
            .iter()
            .any(|error| aenv_backend::says_disk_is_full(error))
        {
            return anyhow::Error::from(rustix::io::Errno::NOSPC).context(failure.to_string());
        }
        match vanished && failure.errors.is_empty() {
            true => anyhow::anyhow!(
                "CRIU was killed, perhaps because the sandbox's memory is too small"
            ),
            false => failure.into(),
        }
    }
}

fn request(
    task: &Task,
    external: &[External],
    images_dir_fd: i32,
    work_dir_fd: i32,
) -> rpc::Request {
    let common = rpc::Options {
        images_dir_fd,
        work_dir_fd: Some(work_dir_fd),
        log_file: LOG.to_owned(),
        log_level: WARNINGS,
        notify_scripts: true,
        manage_cgroups_mode: Some(rpc::IGNORE_CGROUPS),
        // The host gives the guest a new link. Connections over its loopback are kept.
        empty_namespaces: libc::CLONE_NEWNET as u32,
        network_lock: rpc::SKIP_NETWORK_LOCK,
        tcp_established: true,
        file_locks: !matches!(task, Task::TestRestore { locks: false }),
        ..rpc::Options::default()
    };
    let (kind, options) = match *task {
        Task::Dump { pid } => (
            rpc::DUMP,
            rpc::Options {
                pid,
                leave_running: true,
                tcp_skip_in_flight: true,
                link_remap: true,
                ghost_limit: u32::MAX,
                seize_timeout_seconds: 60,
                // overlayfs cannot name the file behind an inotify watch, so CRIU searches. It misreads a bare `/`.
                irmap_scan_paths: ["/home", "/root", "/tmp", "/."].map(String::from).into(),
                external: external
                    .iter()
                    .map(|mount| format!("mnt[{}]:{}", mount.path, mount.key))
                    .collect(),
                ..common
            },
        ),
        Task::Restore | Task::TestRestore { .. } => (
            rpc::RESTORE,
            rpc::Options {
                root: stage::ROOT.to_owned(),
                restore_sibling: true,
                external: external
                    .iter()
                    .map(|mount| format!("mnt[{}]:{}", mount.key, mount.path))
                    .collect(),
                ..common
            },
        ),
    };
    rpc::Request {
        kind,
        options: Some(options),
        notify_success: false,
    }
}

/// The errors of a log, without their times and source lines.
fn errors(log: &str) -> Failure {
    let messages = log
        .lines()
        .filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1.trim()));
    // CRIU logs this on hosts that withhold CAP_SYS_RESOURCE, and carries on.
    let relevant = messages.filter(|message| !message.contains("RLIMIT_NOFILE for self"));
    Failure {
        errors: relevant.map(str::to_owned).collect(),
    }
}
