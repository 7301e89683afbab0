//! Holding a Firecracker still with a signal.
//!
//! Its cgroup cannot be frozen: before Linux 6.13, KVM puts a thread of the kernel's there, which never freezes. Nor
//! will its own pause do: in 1.16.1, one without a snapshot leaves the vsock dead.

use std::time::Duration;
use std::{fs, io};

use aenv_backend::Process;
use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::time::{Instant, sleep};

const DEADLINE: Duration = Duration::from_secs(30);

/// Returns once every thread has stopped, so that none is amid a write. After an error some may have.
pub async fn stop(process: &Process) -> Result<()> {
    pidfd_send_signal(process, Signal::STOP).context("stopping Firecracker")?;
    // Only a parent could wait for this, and a restarted server is not the parent.
    let started = Instant::now();
    while !has_stopped(process).context("stopping Firecracker")? {
        ensure!(
            started.elapsed() < DEADLINE,
            "Firecracker did not stop within {DEADLINE:?}"
        );
        sleep(started.elapsed() / 16).await;
    }
    Ok(())
}

/// One that runs is left as it is.
pub fn resume(process: &Process) -> Result<()> {
    pidfd_send_signal(process, Signal::CONT).context("letting Firecracker run on")
}

fn has_stopped(process: &Process) -> io::Result<bool> {
    for thread in fs::read_dir(format!("/proc/{}/task", process.id().pid))? {
        let stat = fs::read_to_string(thread?.path().join("stat"))?;
        // The state follows the name, which is in brackets.
        match stat
            .rsplit_once(") ")
            .and_then(|(_, rest)| rest.chars().next())
        {
            Some('T' | 't') => {}
            Some('Z' | 'X') => return Err(io::Error::other("it has ended")),
            _ => return Ok(false),
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[tokio::test]
    async fn a_stopped_process_writes_nothing_until_it_carries_on_and_an_ended_one_is_an_error() {
        let output = tempfile::tempfile().unwrap();
        let written = || output.metadata().unwrap().len();
        let mut writer = Command::new("sh");
        writer
            .args(["-c", "while echo; do :; done"])
            .stdout(output.try_clone().unwrap());
        #[expect(clippy::zombie_processes, reason = "the handle reaps it")]
        let child = writer.spawn().unwrap();
        let process = Process::open(child.id().try_into().unwrap()).unwrap();

        let mut growth = Vec::new();
        for _ in 0..3 {
            stop(&process).await.unwrap();
            let before = written();
            sleep(Duration::from_millis(20)).await;
            growth.push(written() - before);
            resume(&process).unwrap();
            while written() == before {
                sleep(Duration::from_millis(1)).await;
            }
        }
        pidfd_send_signal(&process, Signal::KILL).unwrap();
        assert!(format!("{:#}", stop(&process).await.unwrap_err()).contains("it has ended"));
        process.exited().await;
        assert_eq!(growth, [0; 3]);
    }
}
