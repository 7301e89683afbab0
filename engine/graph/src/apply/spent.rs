//! A dataset's lazy templates whose jobs are done. Only the latest stay built, so a run of any length fits its disk.

use std::collections::{HashSet, VecDeque};

use aenv_control::Holder;
use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;

use super::{Apply, State};
use crate::Result;
use crate::declaration::Outcome;
use crate::records::Space;
use crate::work::Lineage;

const KEPT: usize = 64;

/// Oldest first, each with the cached steps that it was built from.
#[derive(Default)]
pub(super) struct Spent(VecDeque<(NodeIndex, Vec<Holder>)>);

impl Spent {
    pub async fn note_end_of(&mut self, job: NodeIndex, apply: &Apply, states: &[State]) {
        let dag = &apply.intent.plan.dag;
        let is_done =
            |user: NodeIndex| dag[user].recipe.is_job() && states[user.index()] == State::Applied;
        let is_spent = |template: &NodeIndex| {
            let planned = &dag[*template];
            planned.is_deferred()
                && planned.recipe.is_of_dataset()
                && dag.neighbors(*template).all(is_done)
        };
        let spent: Vec<_> = dag
            .neighbors_directed(job, Incoming)
            .filter(is_spent)
            .collect();
        for template in spent {
            if let Err(error) = self.add(template, apply).await {
                tracing::warn!(%error, "a finished task stays built");
            }
        }
    }

    async fn add(&mut self, template: NodeIndex, apply: &Apply) -> Result<()> {
        let control = apply.graph.control();
        let dag = &apply.intent.plan.dag;
        let lineages = apply.graph.records(&apply.project, Space::Lineage);
        let snapshot_of = |node: NodeIndex| {
            let entry = control.names.get(&apply.project, &dag[node].recipe.name)?;
            Some(entry.declared_target()?.snapshot.clone())
        };
        let Some(snapshot) = snapshot_of(template) else {
            return Ok(());
        };
        let lineage: Option<Lineage> = lineages.get(snapshot.as_str()).await?;
        let mut steps = lineage.unwrap_or_default().holders;
        // An image is slow to get again, and goes when the disk is short.
        steps.retain(|holder| matches!(holder, Holder::Step { .. }));
        self.0.push_back((template, steps));

        let excess = self.0.len().saturating_sub(KEPT);
        let Some((oldest, mut unneeded)) = self.0.drain(..excess).next() else {
            return Ok(());
        };
        let needed: HashSet<_> = self.0.iter().flat_map(|(_, steps)| steps).collect();
        unneeded
            .retain(|it| !needed.contains(it) && !apply.graph.0.in_use.contains(&it.to_string()));
        let snapshot = snapshot_of(oldest);
        apply.define(&dag[oldest], None, Outcome::default()).await?;
        // A pool or a sandbox may still stand on it.
        let gone = snapshot.filter(|it| control.snapshots.reference(it).is_none());
        if let Some(snapshot) = gone {
            lineages.delete(&[snapshot.to_string()]).await?;
            unneeded.push(Holder::Files(snapshot));
        }
        control.snapshots.release(unneeded).await
    }
}
