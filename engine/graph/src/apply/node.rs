//! Applying one node of a plan, and recording what came of it.

use std::time::Instant;

use aenv_control::{Definition, Target};
use aenv_dsl::Kind;
use petgraph::graph::NodeIndex;

use super::Apply;
use crate::declaration::{Outcome, definition};
use crate::plan::Planned;
use crate::wire::Event;
use crate::work::Work;
use crate::{Error, Result};

impl Apply {
    pub(super) async fn node(&self, node: NodeIndex) -> Result<()> {
        let planned = &self.intent.plan.dag[node];
        let kind = planned.recipe.kind;
        let name = &planned.recipe.name;
        let began = Instant::now();
        (self.report)(Event::Started {
            kind,
            name: name.clone(),
        });
        let work = Work {
            file: self.intent.file.clone(),
            secrets: self.intent.secrets.clone(),
            forced: planned.forced,
            children: Some(self.pacing.children.clone()),
            picks: planned.picks.clone(),
            ..Work::new(
                &self.graph,
                &self.project,
                planned.recipe.clone(),
                self.report.clone(),
                self.cancel.clone(),
            )
        };
        let work = match kind {
            Kind::Volume => work,
            _ => {
                let written_in = self.intent.written_in(planned.recipe.place);
                work.traced(self.intent.file.clone(), written_in, false)
            }
        };
        let outcome = self.make(planned, &work).await;
        let file_of = |index: u32| {
            let file = self.intent.spec.files.get(index as usize)?;
            self.intent
                .file
                .as_ref()
                .map(|_| file.display().to_string())
        };
        work.finish_trace(outcome.as_ref().err(), file_of).await;
        outcome?;
        let millis = began.elapsed().as_millis() as u64;
        (self.report)(Event::Finished {
            kind,
            name: name.clone(),
            action: planned.action,
            millis,
        });
        Ok(())
    }

    async fn make(&self, planned: &Planned, work: &Work) -> Result<()> {
        let name = &planned.recipe.name;
        match planned.recipe.kind {
            Kind::Project => return Err(Error::internal("a project is not a node")),
            Kind::Volume => {
                let file = self
                    .intent
                    .file
                    .as_deref()
                    .ok_or_else(|| Error::invalid("a volume needs a file"))?;
                self.graph
                    .control()
                    .volumes
                    .declare(&self.project, name, file, self.intent.options.adopt)
                    .await?;
            }
            Kind::Template | Kind::Group | Kind::Snapshot | Kind::Pool => {
                self.named(planned, work).await?
            }
            Kind::Fork if planned.recipe.is_job() => self.job(planned, work).await?,
            Kind::Fork => {
                let children = work.keep_running(planned.keys.build).await?;
                self.define(
                    planned,
                    None,
                    Outcome {
                        children,
                        ..Outcome::default()
                    },
                )
                .await?;
                self.graph
                    .retire_fork(&self.project, name, Some(planned.keys.build))
                    .await?;
            }
        }
        Ok(())
    }

    /// Until the name is defined anew, its last good version stays in service.
    async fn named(&self, planned: &Planned, work: &Work) -> Result<()> {
        let control = self.graph.control();
        let name = &planned.recipe.name;
        let old = control.names.get(&self.project, name);
        let reusable = old
            .as_ref()
            .filter(|_| !planned.rebuild && planned.recipe.kind != Kind::Pool);
        let held = match reusable.and_then(|entry| entry.declared_target()) {
            Some(target) => work.resettle(target).await?,
            None => work.build().await?,
        };
        self.define(planned, Some(held.target.clone()), Outcome::default())
            .await?;
        if old.is_some_and(|old| old.definition.kind == aenv_control::Kind::Fork) {
            self.graph.retire_fork(&self.project, name, None).await?;
        }
        if let Some(pool) = planned.recipe.pool.filter(|pool| pool.warm > 0) {
            work.step(format!("starting {} warm", pool.warm), false);
            work.or_cancel(control.pools.filled(&self.project, name))
                .await??;
        }
        Ok(())
    }

    async fn job(&self, planned: &Planned, work: &Work) -> Result<()> {
        let name = &planned.recipe.name;
        // A first run is given its name at once, so that its results can be read, and destroyed, if it is cut short.
        let old = self.graph.control().names.get(&self.project, name);
        let head = old
            .as_deref()
            .map(crate::declaration::Head::read)
            .transpose()?
            .flatten();
        if old.is_none() || head.is_some_and(|head| head.unfinished) {
            self.define(
                planned,
                None,
                Outcome {
                    unfinished: true,
                    ..Outcome::default()
                },
            )
            .await?;
        }
        let profile = work.run_job(planned.keys.build).await?;
        self.define(
            planned,
            None,
            Outcome {
                profile: Some(profile),
                ..Outcome::default()
            },
        )
        .await?;
        self.graph
            .retire_fork(&self.project, name, Some(planned.keys.build))
            .await
    }

    pub(super) fn definition(
        &self,
        planned: &Planned,
        target: Option<Target>,
        outcome: Outcome,
    ) -> (Definition, Option<Target>) {
        (
            definition(
                planned,
                self.intent.file.as_deref(),
                self.intent.written_in(planned.recipe.place),
                outcome,
            ),
            target,
        )
    }

    pub(super) async fn define(
        &self,
        planned: &Planned,
        target: Option<Target>,
        outcome: Outcome,
    ) -> Result<()> {
        let definitions = vec![self.definition(planned, target, outcome)];
        self.graph
            .control()
            .pools
            .define(&self.project, definitions, self.intent.options.adopt)
            .await
    }
}
