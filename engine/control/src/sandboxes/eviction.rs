//! Control's share in a shortage of memory: it gives up spares, and shows the sandboxes that the node has paused.

use aenv_node_api::MemoryEvent;

use super::Turn;
use crate::{Control, Result};

impl Control {
    pub(crate) async fn watch_memory(self) {
        let Some(mut events) = self.node().memory_events() else { return };
        while let Some(event) = events.recv().await {
            let this = self.clone();
            self.inner.operations.spawn(async move {
                match event {
                    MemoryEvent::Short(reply) => {
                        let most = this.ready_spares().into_values().max_by_key(Vec::len).unwrap_or_default();
                        let spare = most.into_iter().find(|id| this.give_up_spare(id));
                        if let Some(spare) = &spare {
                            this.discard(spare).await;
                        }
                        let _ = reply.send(spare.is_some());
                    }
                    MemoryEvent::Moved(id) => {
                        if let Some(slot) = this.slot(&id) {
                            this.observe(&slot.turn().await).await;
                        }
                    }
                }
            });
        }
    }

    /// Makes a sandbox that would wake on use stay paused.
    pub(super) async fn unpark(&self, turn: &Turn) -> Result<()> {
        // The node wakes by itself one that it paused for lack of memory. Any other it says is paused already.
        let _ = self.node().pause(turn.get().id.clone(), true).await;
        turn.update(|sandbox| sandbox.parked = false);
        self.save(turn).await
    }
}
