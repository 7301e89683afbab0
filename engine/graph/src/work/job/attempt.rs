//! One try of one child, in its own sandbox.

use std::path::PathBuf;

use aenv_control::{JobChild, WorkOptions, WorkSandbox};
use aenv_dsl::Collect;
use aenv_model::Fault;
use aenv_node_api::CaptureKind;
use aenv_wire::init::Defaults;

use super::{Child, Ending, Job, Setback};
use crate::Result;
use crate::wire::ChildStatus;
use crate::work::guest::Guest;
use crate::work::{collect, discard, profile};

impl Job<'_> {
    pub(super) async fn attempt(
        &self,
        child: &Child<'_>,
        ending: &mut Ending,
    ) -> Result<(), Setback> {
        let options = WorkOptions {
            on_fork: true,
            position: Some(child.position),
            child: Some(self.title_of(child)),
            ..WorkOptions::default()
        };
        let parent = &child.parent.held.reference;
        let launched = self.work.launch(parent, self.before.clone(), options).await;
        let Some(sandbox) = started(launched, ending)? else {
            return Ok(());
        };
        let guest = self.guest_of(child, &sandbox);
        let worked = self.work_in(&guest, ending).await;
        let outcome = self.conclude(&guest, worked, child, false, ending).await;
        discard(Some(sandbox)).await;
        outcome
    }

    pub(super) fn title_of(&self, child: &Child<'_>) -> JobChild {
        JobChild {
            job: self.work.recipe.name.clone(),
            index: child.blank.index,
        }
    }

    /// From here on the child is shown as running in that sandbox, with its output.
    pub(super) fn guest_of<'a>(&'a self, child: &Child<'_>, sandbox: &'a WorkSandbox) -> Guest<'a> {
        if let Some(trace) = &self.work.trace {
            trace.child_began(&child.blank, sandbox.id().to_string());
        }
        Guest {
            child: Some(child.blank.index),
            ..Guest::new(self.work, sandbox).quietly()
        }
    }

    /// Gives the defaults that the steps left.
    async fn work_in(&self, guest: &Guest<'_>, ending: &mut Ending) -> Result<Defaults> {
        let agent = Guest {
            forgives_timeouts: self.fork.grade.is_some(),
            ..guest.clone()
        };
        let performed = agent.live_steps(self.before.defaults.clone()).await?;
        ending.result.output = performed.output;
        ending.result.timed_out = performed.timed_out;
        ending.result.status = ChildStatus::Ok;
        let defaults = self.after.defaults.clone();
        if self.fork.score.is_none() {
            return Ok(defaults);
        }
        // Before the grader comes, so that nothing of it reaches the next round.
        if self.work.picks.are_possible() {
            let captured = self.work.capture(guest.sandbox, CaptureKind::Memory).await;
            ending.snapshot = Some(captured.map_err(|error| error.during("capturing"))?);
        }
        if self.fork.grade.is_some() {
            ending.handover = Some(self.hand_over(guest, ending.snapshot.as_ref()).await?);
        } else {
            self.score(guest, defaults.clone(), &[], &mut ending.result)
                .await?;
        }
        Ok(defaults)
    }

    /// Tells the child's failure from the host's, and collects from its sandbox or from its grader's.
    pub(super) async fn conclude(
        &self,
        guest: &Guest<'_>,
        worked: Result<Defaults>,
        child: &Child<'_>,
        is_grader: bool,
        ending: &mut Ending,
    ) -> Result<(), Setback> {
        let defaults = match worked {
            Ok(defaults) => defaults,
            Err(error) if error.fault == Fault::Guest => {
                ending.fail(error);
                self.after.defaults.clone()
            }
            Err(error) => {
                guest.check_host_disk().await.map_err(Setback::Other)?;
                return Err(Setback::in_sandbox(error));
            }
        };
        if ending.result.status != ChildStatus::Failed || self.is_last(child) {
            let (paths, names) = self.to_collect(is_grader, &defaults);
            let collecting =
                ending
                    .collected
                    .add(guest, &paths, &names, &defaults, child.blank.index);
            collecting.await.map_err(Setback::Other)?;
        }
        // Even a success may have come of a write that failed, and a command also ends when its sandbox is killed.
        guest.check_host_disk().await.map_err(Setback::Other)?;
        if ending.result.status != ChildStatus::Ok || ending.collected.problem.is_some() {
            guest.check_alive().await.map_err(Setback::in_sandbox)?;
        }
        Ok(())
    }

    /// The paths, and what each is to be called. Those of the child and of its grader go in one folder.
    fn to_collect(&self, is_grader: bool, defaults: &Defaults) -> (Vec<String>, Vec<PathBuf>) {
        let of_grader = self.fork.grade.iter().flat_map(|it| &it.collect);
        let expand = |it: &Collect| profile::expand(&it.path, defaults);
        let paths: Vec<_> = self
            .fork
            .collect
            .iter()
            .chain(of_grader)
            .map(expand)
            .collect();
        let mut names = collect::names(&paths);
        let (of_child, of_grader) = names.split_at_mut(self.fork.collect.len());
        for name in of_grader.iter_mut().filter(|name| of_child.contains(name)) {
            *name = PathBuf::from("grade").join(&*name);
        }
        let range = match is_grader {
            true => self.fork.collect.len()..paths.len(),
            false => 0..self.fork.collect.len(),
        };
        (paths[range.clone()].to_vec(), names[range].to_vec())
    }
}

/// Absent if an `on-fork` command failed, which ends the try.
pub(super) fn started(
    launched: Result<WorkSandbox>,
    ending: &mut Ending,
) -> Result<Option<WorkSandbox>, Setback> {
    match launched {
        Ok(sandbox) => Ok(Some(sandbox)),
        Err(error) if error.fault == Fault::Guest => {
            ending.fail(error);
            Ok(None)
        }
        Err(error) => Err(Setback::Other(error.during("it did not start"))),
    }
}
