//! How much of a plan is at work at once.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::graph::Intent;
use crate::plan::Planned;
use crate::work::DEFAULT_PARALLEL;

const CHILDREN_FOR_EACH_BUILD: usize = 8;

/// Nodes are begun until their load is twice what can work. So while some jobs run, the next few build their tasks.
pub(super) struct Pacing {
    pub children: Arc<Semaphore>,
    bound: usize,
    /// Of the host's builds.
    width: usize,
}

impl Pacing {
    pub fn new(intent: &Intent, width: usize) -> Self {
        let forks = intent
            .plan
            .dag
            .node_weights()
            .filter_map(|it| it.recipe.fork.as_ref());
        let widest = forks.filter_map(|fork| fork.parallel).max().unwrap_or(0);
        let bound = match intent.options.parallel {
            Some(bound) => bound.get() as usize,
            None => (CHILDREN_FOR_EACH_BUILD * width).max(widest as usize),
        };
        Self {
            children: Arc::new(Semaphore::new(bound)),
            bound,
            width,
        }
    }

    /// A job weighs as much as the children that it can have at work, and anything else as a `width`th of them all.
    pub fn load_of(&self, node: &Planned) -> usize {
        match node.recipe.fork.as_ref().filter(|fork| fork.is_job) {
            Some(fork) => {
                let children = fork.count.min(fork.parallel.unwrap_or(DEFAULT_PARALLEL));
                (children as usize).min(self.bound) * self.width
            }
            None => self.bound,
        }
    }

    pub fn has_room(&self, load: usize) -> bool {
        load < 2 * self.bound * self.width
    }
}
