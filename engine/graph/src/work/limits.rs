//! What a sandbox ran out of, and whether that was its own or the host's.

use std::time::Duration;

use aenv_guest::Exit;
use aenv_model::ErrorKind;
use aenv_node_api::{LimitsHit, SandboxStatus};

use super::guest::{Guest, Running};
use crate::recipe::brief;
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(60);
const SIGKILL: i32 = 9;

impl Guest<'_> {
    /// Fails unless the command succeeded.
    pub async fn check(&self, running: &mut Running, exit: Exit) -> Result<()> {
        if exit.success() {
            return Ok(());
        }
        let mut message = format!("it ended with {exit}");
        if let Ok(SandboxStatus {
            limits_hit,
            machine,
            ..
        }) = self.status().await
        {
            if limits_hit.host_disk {
                return Err(running.blame(full_host_disk().during(message)));
            }
            if limits_hit.memory {
                let cause = match self.service {
                    // The status is the whole group's.
                    Some(_) => {
                        "a service ran out of memory; a larger `memory` gives it more".to_owned()
                    }
                    None => format!(
                        "the sandbox ran out of its {} MiB of memory; a larger `memory` in the template gives it more",
                        machine.memory_mib
                    ),
                };
                message = match killed_program(running, exit) {
                    Some(program) => format!("{program} was killed: {cause}"),
                    None => format!("{message}, after a program was killed: {cause}"),
                };
            } else if limits_hit.disk {
                message += ", and the sandbox's disk is full; a larger `disk` in the template gives it more";
            }
        }
        Err(running.blame(Error {
            exit_code: Some(exit.code),
            ..Error::guest(message)
        }))
    }

    /// Nothing may be kept of a sandbox whose writes the host has refused.
    pub async fn check_host_disk(&self) -> Result<()> {
        if self.status().await?.limits_hit.host_disk {
            Err(full_host_disk())
        } else {
            Ok(())
        }
    }

    pub async fn check_alive(&self) -> Result<()> {
        self.sample().await?;
        let status = self.status().await?;
        if status.is_active() {
            return Ok(());
        }
        let cause = status
            .cause
            .as_ref()
            .map(|cause| format!(": {cause}"))
            .unwrap_or_default();
        Err(Error::new(
            ErrorKind::NotRunning,
            format!("the sandbox is {}{cause}", status.state()),
        ))
    }

    /// As fresh as the sandbox will tell.
    async fn status(&self) -> Result<SandboxStatus> {
        let sampled = self.sample().await.unwrap_or_default();
        let mut status = self.sandbox.status().await?;
        status.limits_hit.add(sampled);
        Ok(status)
    }

    async fn sample(&self) -> Result<LimitsHit> {
        let samples = tokio::time::timeout(PATIENCE, self.sandbox.measure()).await;
        let samples = samples
            .map_err(|_| Error::internal("the sandbox does not answer"))??
            .samples;
        Ok(samples
            .last()
            .map(|usage| usage.limits_hit)
            .unwrap_or_default())
    }
}

fn full_host_disk() -> Error {
    let message = "the server's disk was full while the sandbox ran: make room, or run `aenv gc`, and try again";
    Error::new(ErrorKind::Exhausted, message)
}

/// The command's own process, or the one that bash names, as in `bash: line 1: 12 Killed   python3 train.py`.
fn killed_program(running: &Running, exit: Exit) -> Option<String> {
    if exit.signal == Some(SIGKILL) {
        return Some(format!("its program (pid {})", running.pid()));
    }
    running.tail.text().lines().rev().find_map(|line| {
        let (before, program) = line.split_once(" Killed ")?;
        let pid: u32 = before.rsplit(' ').next()?.parse().ok()?;
        Some(format!("{} (pid {pid})", brief(&program)))
    })
}
