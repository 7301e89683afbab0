//! Taking a sandbox off a node that is being emptied. The node chooses where it resumes.

use std::sync::Arc;

use aenv_node_api::SandboxId;

use super::{LockedSandbox, Sandboxes};
use crate::{ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// Resume it at once. Otherwise, or if that fails, its next use does.
    pub resume: bool,
    /// If its memory cannot be captured, keep its files and end its processes.
    pub force: bool,
    /// Leave it running if it has a lock on a volume, which another sandbox could take while it is paused.
    pub keeps_locks: bool,
}

#[derive(Debug, PartialEq)]
pub enum Relocated {
    Off {
        failed_resume: Option<String>,
    },
    /// A warm spare, which has been dropped, or a build's or a job's, which goes when its work is done.
    NoUsers,
    HoldsLock(String),
}

impl Sandboxes {
    /// Pauses a sandbox without its user's noticing.
    pub async fn relocate(self: &Arc<Self>, id: SandboxId, how: Relocation) -> Result<Relocated> {
        let pools = &self.admission.pools;
        pools.spare_stopped(&id, "its node is being drained");
        let Some(row) = self.row(&id) else {
            return Ok(Relocated::NoUsers);
        };
        let locked = LockedSandbox::wait_for(self.clone(), row);
        let relocate = async move { relocate(&locked.await, how).await };
        self.launcher.tasks.finish(relocate).await
    }
}

async fn relocate(locked: &LockedSandbox, how: Relocation) -> Result<Relocated> {
    let sandbox = locked.get();
    let mut failed_resume = None;
    if !sandbox.takes_room() {
        return Ok(Relocated::Off { failed_resume });
    }
    match locked.pause_to_move(how.keeps_locks).await {
        Err(error) if error.kind == ErrorKind::Conflict && how.keeps_locks => {
            return Ok(Relocated::HoldsLock(error.message));
        }
        Err(error) if how.force => {
            tracing::warn!(sandbox = %sandbox.id, %error, "a sandbox keeps its files but not its processes");
            locked.pause(false, true).await?;
        }
        outcome => outcome?,
    }
    if how.resume
        && let Err(error) = locked.wake().await
    {
        tracing::warn!(sandbox = %sandbox.id, %error, "a sandbox stays paused until it is used");
        failed_resume = Some(error.message);
    }
    Ok(Relocated::Off { failed_resume })
}
