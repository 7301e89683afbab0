//! Taking a sandbox off a node that is being emptied. The [`Node`](aenv_node_api::Node) chooses where it resumes.

use aenv_node_api::{SandboxId, State};

use crate::{Control, Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// Resume it at once. Otherwise, or if that fails, its next use does.
    pub resume: bool,
    /// If its memory cannot be captured, keep its files and end its processes.
    pub force: bool,
}

impl Control {
    /// Pauses a sandbox without its user's noticing, or drops it if it is a warm spare. False for one that is
    /// neither, such as a build's: it goes when its work is done.
    pub async fn relocate(&self, id: SandboxId, how: Relocation) -> Result<bool> {
        if self.spare_died(&id, "its node is being drained") {
            return Ok(true);
        }
        let Some(slot) = self.slot(&id) else { return Ok(false) };
        let this = self.clone();
        self.detach(async move {
            let turn = slot.turn().await;
            if turn.get().state != State::Running {
                return Ok::<_, Error>(true);
            }
            match this.suspend(&turn, true, true).await {
                Err(error) if how.force => {
                    tracing::warn!(sandbox = %id, %error, "a sandbox keeps its files but not its processes");
                    this.suspend(&turn, false, true).await?;
                }
                outcome => outcome?,
            }
            if how.resume
                && let Err(error) = this.wake(&turn).await
            {
                tracing::warn!(sandbox = %id, %error, "a sandbox stays paused until it is used");
            }
            Ok(true)
        })
        .await
    }
}
