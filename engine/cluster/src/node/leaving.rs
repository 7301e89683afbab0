//! What a node does when it is told to stop.

use std::time::Duration;

use aenv_node_api::{Kill, Pause, SandboxId, SandboxStatus};
use anyhow::{Result, bail};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Role, is_not_paused};
use crate::roster::Petition;

const RETRY: Duration = Duration::from_millis(250);

impl Role {
    /// Has the scheduler move the sandboxes. Those that stay are paused, for this home's next process.
    pub(super) async fn leave(&self) -> Result<()> {
        self.service.begin_leaving();
        let Some(membership) = self.standing.membership() else {
            self.stop_sandboxes(|_| true).await;
            return Ok(());
        };
        let is_kept = self.until_emptied(membership.epoch).await? && {
            self.pause_all().await;
            self.park(membership.epoch).await?
        };
        if !is_kept {
            self.stop_sandboxes(|_| true).await;
        }
        Ok(())
    }

    /// Says whether the node may still have its lease.
    async fn until_emptied(&self, epoch: i64) -> Result<bool> {
        let mut petitioner = self.petitioner()?;
        let mut scheduler_seen = Instant::now();
        while self.service.is_open() && scheduler_seen.elapsed() < self.config.lease / 2 {
            match petitioner.ask(&Petition::Leave { epoch }).await {
                Ok(None) => return Ok(false),
                Ok(Some(reply)) if reply.is_parked => break,
                Ok(Some(reply)) if reply.has_scheduler => scheduler_seen = Instant::now(),
                _ => {}
            }
            sleep(RETRY).await;
        }
        Ok(true)
    }

    async fn pause_all(&self) {
        self.service.close();
        let running = self.sandboxes().await.into_iter();
        stream::iter(running.filter(SandboxStatus::is_active))
            .for_each_concurrent(aenv_node::parallelism(), |it| self.pause_or_kill(it.id))
            .await;
    }

    async fn pause_or_kill(&self, id: SandboxId) {
        for memory in [true, false] {
            let pause = Pause {
                sandbox: id.clone(),
                memory,
                wakes_on_use: false,
                keeps_locks: false,
            };
            if self.node().ask(pause).await.is_ok() {
                return;
            }
        }
        let _ = self.node().ask(Kill(id)).await;
    }

    /// Says whether there are pauses that the cluster will wait for.
    async fn park(&self, epoch: i64) -> Result<bool> {
        if self.sandboxes().await.iter().all(is_not_paused) {
            return Ok(false);
        }
        let mut petitioner = self.petitioner()?;
        let deadline = Instant::now() + self.config.lease / 2;
        loop {
            let park = async {
                petitioner.ask(&Petition::Leave { epoch }).await?;
                petitioner.ask(&Petition::Park { epoch }).await
            };
            match park.await {
                Ok(None) => return Ok(false),
                Ok(Some(_)) => {
                    tracing::warn!(
                        "some sandboxes could not be moved, and are paused here until this node is back"
                    );
                    return Ok(true);
                }
                Err(error) if Instant::now() > deadline => bail!(
                    "sandboxes are paused here, and the cluster could not be told: start this node again before a \
                     scheduler has been without it for a lease ({error:#})"
                ),
                Err(_) => sleep(RETRY).await,
            }
        }
    }
}
