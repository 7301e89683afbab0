//! Noticing guests that die or hang, and sampling those that live.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_node_api::{SandboxId, SandboxStatus, State, Usage};
use anyhow::Result;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::Shared;
use crate::sandbox::{Phase, Sandbox, Turn};

const PATROLS_TO_A_HANG: u32 = 10;
const SAMPLES_KEPT: usize = 720;

impl Shared {
    pub(crate) fn watch(self: &Arc<Self>, turn: &mut Turn) {
        let (shared, sandbox) = (self.clone(), turn.sandbox.clone());
        let Ok(guest) = turn.guest() else { return };
        let exited = guest.instance.exited();
        // Whoever ends the guest on purpose aborts this first.
        let watcher = tokio::spawn(async move {
            let cause = exited.await;
            let mut turn = sandbox.turn().await;
            // Burying the guest aborts this task, so another does it.
            shared.operations.clone().spawn(async move {
                shared.bury(&mut turn, cause).await;
                shared.storage.collect().await;
            });
        });
        guest.watcher = Some(AbortOnDropHandle::new(watcher));
    }

    /// Clears away a guest that stopped unasked, and keeps the cause.
    pub(crate) async fn bury(&self, turn: &mut Turn, cause: String) {
        if turn.guest().is_err() {
            return;
        }
        let id = turn.sandbox.id.clone();
        tracing::warn!(sandbox = %id, "a sandbox stopped: {cause}");
        let left = self.leave(turn, Phase::Stopped(cause.clone())).await;
        if let Err(error) = left.and(self.save(turn).await) {
            tracing::warn!(sandbox = %id, "cannot clear away a sandbox: {error:#}");
        }
        let mut status = turn.sandbox.status.lock();
        (status.state, status.cause) = (State::Stopped, Some(cause));
        let _ = self.deaths.send(SandboxStatus::clone(&status));
    }

    pub(crate) async fn patrol(self: Arc<Self>) {
        let interval = self.hang_timeout / PATROLS_TO_A_HANG;
        let mut silent_since: HashMap<SandboxId, Instant> = HashMap::new();
        loop {
            sleep(interval).await;
            let (began, mut running) = (Instant::now(), self.all());
            running.retain(|sandbox| sandbox.status.lock().state == State::Running && !sandbox.is_evicted());
            let probes = running.iter().map(|sandbox| timeout(2 * interval, self.sample(sandbox)));
            let answers = join_all(probes).await;
            let earlier = std::mem::take(&mut silent_since);
            // A microVM that is waiting for room to write is silent too.
            if self.admission.is_disk_full() {
                running.iter().for_each(|sandbox| sandbox.status.lock().limits_hit.host_disk = true);
                continue;
            }
            for (sandbox, _) in running.iter().zip(answers).filter(|(_, answer)| !matches!(answer, Ok(Ok(())))) {
                let since = earlier.get(&sandbox.id).copied().unwrap_or(began);
                silent_since.insert(sandbox.id.clone(), since);
                if since.elapsed() >= self.hang_timeout
                    && let Some(mut turn) = sandbox.try_turn()
                {
                    let (shared, seconds) = (self.clone(), self.hang_timeout.as_secs());
                    self.operations.spawn(async move {
                        shared.bury(&mut turn, format!("it hung: its agent did not answer for {seconds} s")).await;
                        shared.storage.collect().await;
                    });
                }
            }
        }
    }

    /// Adds a sample, unless the sandbox is busy. It fails if envd does not answer.
    async fn sample(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let inside = sandbox.link.usage().await?;
        let Some(mut turn) = sandbox.try_turn() else { return Ok(()) };
        let mut usage = turn.guest()?.instance.usage().await.unwrap_or(inside);
        usage.limits_hit.host_disk |= self.admission.is_disk_full() || sandbox.status.lock().limits_hit.host_disk;
        sandbox.status.lock().limits_hit.add(usage.limits_hit);
        let mut samples = sandbox.samples.lock();
        samples.pop_back_if(|last| last.unix_seconds == usage.unix_seconds);
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(usage);
        Ok(())
    }

    pub(crate) async fn usage(&self, id: &SandboxId) -> Result<Vec<Usage>> {
        let sandbox = self.find(id)?;
        if sandbox.is_running() && !sandbox.is_evicted() {
            self.sample(&sandbox).await?;
        }
        Ok(sandbox.samples.lock().iter().copied().collect())
    }
}
