//! A handle on a process that may outlive the server, safe against the reuse of its pid.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const EXIT_DEADLINE: Duration = Duration::from_secs(60);

/// Names one process, across restarts of the server and of the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    start_ticks: u64,
    boot: String,
}

#[derive(Clone, Debug)]
pub struct Process {
    id: ProcessId,
    pidfd: Arc<AsyncFd<OwnedFd>>,
}

impl Process {
    /// Takes hold of a process that was just started. If it is our child, this handle reaps it.
    pub fn open(pid: i32) -> Result<Self> {
        let raw = Pid::from_raw(pid).context("pid 0 names no process")?;
        let pidfd = rustix::process::pidfd_open(raw, PidfdFlags::empty())
            .with_context(|| format!("process {pid}"))?;
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .with_context(|| format!("process {pid}"))?;
        // The name in brackets may hold spaces; the start time is the 20th field after it.
        let start_ticks = stat
            .rsplit_once(") ")
            .and_then(|(_, rest)| rest.split(' ').nth(19)?.parse().ok());
        let id = ProcessId {
            pid,
            start_ticks: start_ticks
                .with_context(|| format!("/proc/{pid}/stat has no start time"))?,
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?
                .trim()
                .to_owned(),
        };
        // SAFETY: an `OwnedFd` stays open, and names the same descriptor, until it is dropped.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }
            .map_err(io::Error::from)?;
        Ok(Self {
            id,
            pidfd: Arc::new(pidfd),
        })
    }

    pub fn find(id: &ProcessId) -> Result<Self> {
        let process = Self::open(id.pid)?;
        ensure!(process.id == *id, "process {} has ended", id.pid);
        Ok(process)
    }

    pub fn id(&self) -> &ProcessId {
        &self.id
    }

    pub fn has_ended(&self) -> bool {
        poll(
            &mut [PollFd::new(self, PollFlags::IN)],
            Some(&Timespec::default()),
        )
        .is_ok_and(|ready| ready > 0)
    }

    /// Waits for the end, and says how it came if that can be known.
    pub async fn exited(&self) -> String {
        let _ = self.pidfd.readable().await;
        let status = rustix::process::waitid(
            WaitId::PidFd(self.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
        match status
            .ok()
            .flatten()
            .map(|status| (status.exit_status(), status.terminating_signal()))
        {
            Some((Some(code), _)) => format!("exited with status {code}"),
            Some((_, Some(signal))) => format!("was killed by signal {signal}"),
            _ => "ended".to_owned(),
        }
    }

    /// Sends SIGKILL and waits for the end. A process that has already ended is no error.
    pub async fn kill(&self) -> Result<()> {
        match rustix::process::pidfd_send_signal(self, Signal::KILL) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => {}
            Err(errno) => {
                return Err(io::Error::from(errno))
                    .context(format!("killing process {}", self.id.pid));
            }
        }
        let exited = tokio::time::timeout(EXIT_DEADLINE, self.exited()).await;
        exited
            .map(drop)
            .with_context(|| format!("process {} is stuck in the kernel", self.id.pid))
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.get_ref().as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_found_only_while_it_lives() {
        #[expect(clippy::zombie_processes, reason = "the handle reaps it")]
        let child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let process = Process::open(child.id().try_into().unwrap()).unwrap();
        let other = ProcessId {
            start_ticks: process.id.start_ticks + 1,
            ..process.id.clone()
        };
        assert!(Process::find(process.id()).is_ok());
        assert!(Process::find(&other).is_err());
        process.kill().await.unwrap();
        assert!(Process::find(process.id()).is_err());
    }
}
