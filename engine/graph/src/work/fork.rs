//! A fork without steps: children that are kept running.

use aenv_control::{Held, Request, Sandbox, Target};
use aenv_node_api::State;

use super::Work;
use crate::plan::children_owner;
use crate::{Digest, Error, Result};

/// Tells the children of one picked parent from another's.
const PARENT_LABEL: &str = "aenv.parent";

/// The fork that a sandbox counts towards.
pub(crate) fn living_owner(sandbox: &Sandbox) -> Option<String> {
    sandbox
        .owner
        .clone()
        .filter(|_| sandbox.state() != State::Stopped)
}

impl Work {
    /// Starts the children that are missing, and ends any beyond the count. Returns how many there are.
    pub async fn keep_running(&self, key: Digest) -> Result<u32> {
        let control = self.graph.control();
        let recipe = &self.recipe;
        let fork = recipe
            .fork
            .as_deref()
            .ok_or_else(|| Error::internal("a fork has no count"))?;
        let owner = Some(children_owner(&recipe.name, key));
        let surplus =
            |child: &Sandbox| child.index >= fork.count || child.state() == State::Stopped;
        control
            .sandboxes
            .kill_matching(&self.project, |sandbox| {
                sandbox.owner == owner && surplus(sandbox)
            })
            .await?;

        let parents = self.parents().await?;
        for parent in &parents {
            let family = parent.child.as_ref().map(|child| child.index.to_string());
            let mut present = vec![false; fork.count as usize];
            for child in control.sandboxes.list(&self.project) {
                if child.owner == owner
                    && !surplus(&child)
                    && (family.is_none() || child.labels.get(PARENT_LABEL) == family.as_ref())
                {
                    present[child.index as usize] = true;
                }
            }
            let missing: Vec<_> = (0..fork.count)
                .filter(|index| !present[*index as usize])
                .collect();
            if missing.is_empty() {
                continue;
            }
            self.step(format!("starting {} children", missing.len()), false);

            let profile = self.profile(Some(parent))?;
            let reference = parent.held.reference.clone();
            let held = Held {
                target: Target {
                    snapshot: reference.id().clone(),
                    profile,
                },
                reference,
            };
            let request = Request {
                labels: family
                    .iter()
                    .map(|index| (PARENT_LABEL.to_owned(), index.clone()))
                    .collect(),
                seed: fork.seed.map(|seed| {
                    parent
                        .child
                        .as_ref()
                        .map_or(seed, |child| Digest::of(&(seed, child.seed)).to_u64())
                }),
                owner: owner.clone(),
                indexes: Some(missing),
                ..Request::default()
            };
            let children = control
                .starts
                .fork_target(&self.project, &recipe.name, held, fork.count, request)
                .await?;
            let tried = children.len();
            let mut failures = Vec::new();
            for child in children {
                match child {
                    Ok(child) => self.line(child.id.to_string()),
                    Err(error) => failures.push(error),
                }
            }
            if let Some(first) = failures.first() {
                return Err(first.clone().during(format_args!(
                    "{} of {tried} children did not start",
                    failures.len()
                )));
            }
        }
        Ok(fork.count.saturating_mul(parents.len() as u32))
    }
}
