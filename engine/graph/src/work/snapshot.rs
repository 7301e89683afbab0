//! Steps on top of live processes: a snapshot's, and those of a job's children.

use aenv_control::{Held, Profile, Target, WorkOptions};
use aenv_node_api::CaptureKind;
use aenv_wire::init::Defaults;

use super::guest::{Guest, Performed};
use super::start::Startup;
use super::take::Taken;
use super::{Work, discard, profile};
use crate::recipe::{Op, Step};
use crate::{Error, Result};

impl Work {
    /// A node that runs nothing, such as a pool, has its parent's snapshot.
    pub(super) async fn snapshot(&self) -> Result<Held> {
        let recipe = &self.recipe;
        let parent = self
            .parents()
            .await?
            .into_iter()
            .next()
            .ok_or_else(|| Error::invalid("it needs a `from`"))?;
        let before = self.profile(Some(&parent))?;
        let mut reference = parent.held.reference;

        if recipe.serves() || recipe.steps.iter().any(|step| step.op.needs_sandbox()) {
            let _permits = self.build_permits().await?;
            let network = profile::build_network(recipe, Some(&parent.held.target.profile));
            let sandbox = self
                .launch(
                    &reference,
                    Profile {
                        network,
                        ..before.clone()
                    },
                    WorkOptions::default(),
                )
                .await?;
            let captured = async {
                Guest::new(self, &sandbox)
                    .live_steps(before.defaults.clone())
                    .await?;
                self.step("capturing".to_owned(), false);
                self.capture(&sandbox, CaptureKind::Memory).await
            };
            let captured = captured.await;
            discard(Some(sandbox)).await;
            reference = captured?;
        }
        Ok(Held {
            target: Target {
                snapshot: reference.id().clone(),
                profile: self.after_steps(before),
            },
            reference,
        })
    }

    pub(super) fn after_steps(&self, mut profile: Profile) -> Profile {
        for step in &self.recipe.steps {
            profile::advance(&mut profile.defaults, step);
        }
        profile
    }
}

impl Guest<'_> {
    /// The steps, `start` and `ready`. What it gives has the last output.
    pub async fn live_steps(&self, mut defaults: Defaults) -> Result<Performed> {
        let recipe = &self.work.recipe;
        let performed = self.steps(&recipe.steps, &mut defaults, &[]).await?;
        let startup = Startup::default().under(recipe, &defaults);
        let strict = Self {
            forgives_timeouts: false,
            ..self.clone()
        };
        strict.bring_up(&startup, &defaults).await?;
        Ok(performed)
    }

    /// `taken` has what each `take` among them is to put here.
    pub async fn steps(
        &self,
        steps: &[Step],
        defaults: &mut Defaults,
        taken: &[Taken],
    ) -> Result<Performed> {
        let mut all = Performed::default();
        for (index, step) in steps.iter().enumerate() {
            let op = profile::advance(defaults, step);
            if !op.needs_sandbox() {
                continue;
            }
            let title = format!("step {}/{}: {step}", index + 1, steps.len());
            self.announce(&title);
            let performed = match &*op {
                Op::Take(_) => self
                    .put_taken(taken, index, defaults)
                    .await
                    .map(|()| Performed::default()),
                op => self.perform(op, defaults).await,
            };
            let performed = performed.map_err(|error| error.during(title).at(step.place))?;
            all.timed_out |= performed.timed_out;
            if !performed.output.is_empty() {
                all.output = performed.output;
            }
        }
        Ok(all)
    }
}
