//! Taking from running guests what their project is no longer granted.

use aenv_node_api::{Configure, State};
use futures::future::join_all;

use super::Turn;
use crate::{Control, Project, Result};

impl Control {
    /// Sandboxes lose the rules, and spares, builds and jobs' children are ended. A paused sandbox cannot be changed,
    /// so its resume is refused instead.
    pub(crate) async fn close_ungranted(&self, owner: &str) -> Result<()> {
        let lacks = |project: &str, needs| {
            Project::of(project).owner() == owner && !self.missing_grants(project, &needs).is_empty()
        };
        let unlisted =
            self.inner.unlisted.select(|id, guest| lacks(&guest.project, guest.needs.clone()).then(|| id.clone()));
        let mut slots = self.slots();
        slots.retain(|slot| lacks(&slot.get().project, slot.get().profile.needs.clone()));
        for id in &unlisted {
            self.give_up_spare(id);
        }
        join_all(unlisted.iter().map(|id| self.discard(id))).await;
        let closings = slots.into_iter().map(|slot| async move { self.close_rules(&slot.turn().await).await });
        join_all(closings).await.into_iter().collect()
    }

    async fn close_rules(&self, turn: &Turn) -> Result<()> {
        let sandbox = turn.get();
        if sandbox.state != State::Running {
            return Ok(());
        }
        let missing = self.missing_grants(&sandbox.project, &sandbox.profile.needs);
        let mut network = sandbox.profile.network.clone();
        missing.close_in(&mut network.declared);
        let change =
            Configure { sandbox: sandbox.id.clone(), network: Some(network.clone()), mounts: None, init: None };
        self.node().configure(change).await?;
        turn.update(|sandbox| {
            let needs = &mut sandbox.profile.needs;
            needs.host_ports.retain(|port| !missing.host_ports.contains(port));
            needs.private_ranges.retain(|range| !missing.private_ranges.contains(range));
            sandbox.profile.network = network;
        });
        self.save(turn).await
    }
}
