//! A fork with steps. A child's failure is a result. Only the host's own failures fail the job, which then resumes.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use aenv_control::{Internal, InternalSandbox, Lease, Position, Profile, child_seed};
use aenv_node_api::{CaptureKind, ErrorKind};
use futures::StreamExt;

use super::guest::{Guest, command};
use super::{Parent, Work, discard};
use crate::recipe::{Fork, brief};
use crate::results::Run;
use crate::wire::{ChildResult, ChildStatus, Event};
use crate::{Digest, Error, Result};

const DEFAULT_PARALLEL: u32 = 8;

struct Job<'a> {
    work: &'a Work,
    fork: &'a Fork,
    run: Run<'a>,
    /// Before and after the steps.
    before: Profile,
    after: Profile,
    seed: u64,
    total: u32,
    finished: AtomicU32,
}

impl Work {
    /// Runs the children that have no result yet. Returns how they are left.
    pub async fn run_job(&self, key: Digest) -> Result<Profile> {
        let recipe = &self.recipe;
        let fork = recipe.fork.as_deref().ok_or_else(|| Error::internal("a fork has no count"))?;
        let parents = self.parents().await?;
        let before = self.profile(parents.first())?;
        let run = Run { graph: &self.graph, project: &self.project, name: &recipe.name, key };
        let done: HashSet<_> = run.results().await?.iter().map(|it| it.index).filter(|it| run.is_whole(*it)).collect();
        let total = fork.count.saturating_mul(parents.len() as u32);
        // The name tells rounds apart. Without a `seed`, the key does, and it stays the same when a run resumes.
        let seed = fork.seed.map_or(key, |seed| Digest::of(&(seed, &recipe.name))).to_u64();
        let (after, finished) = (self.after_steps(before.clone()), AtomicU32::new(done.len() as u32));
        let job = Job { work: self, fork, run, before, after, seed, total, finished };

        let pending: Vec<_> = (0..total).filter(|index| !done.contains(index)).collect();
        if pending.is_empty() {
            return Ok(job.after);
        }
        let _slot = self.or_cancel(self.graph.control().build_slot(&self.project)).await?;
        let resumed = if done.is_empty() { String::new() } else { format!("; {} finished before", done.len()) };
        self.step(format!("running {} children{resumed}", pending.len()), false);
        let limit = self.graph.control().limits(&self.project).sandboxes.unwrap_or(u32::MAX);
        let parallel = fork.parallel.unwrap_or(DEFAULT_PARALLEL).min(limit).max(1);
        let children = futures::stream::iter(pending).map(|index| job.child(index, &parents));
        let outcomes: Vec<_> = children.buffer_unordered(parallel as usize).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        Ok(job.after)
    }
}

impl Job<'_> {
    async fn child(&self, index: u32, parents: &[Parent]) -> Result<()> {
        let (work, count) = (self.work, self.fork.count);
        let parent = &parents[(index / count) as usize];
        let position = Position { index: index % count, count, seed: child_seed(self.seed, index) };
        let blank = ChildResult::new(index, parent.child.as_ref().map(|child| child.index), position.seed);
        let began = Instant::now();

        let mut attempts = 0;
        let (mut result, snapshot) = loop {
            attempts += 1;
            let mut result = blank.clone();
            let last = attempts > self.fork.retries;
            let options = Internal { on_fork: true, position: Some(position), ..Internal::default() };
            let outcome = match work.launch(&parent.held.lease, self.before.clone(), options).await {
                Ok(sandbox) => {
                    let outcome = self.attempt(&sandbox, &mut result, last).await;
                    discard(Some(sandbox)).await;
                    outcome
                }
                // An `on-fork` command failed.
                Err(error) if error.kind == ErrorKind::Invalid => Ok(Err(error)),
                Err(error) => Err(error.during(format_args!("child {index} did not start"))),
            };
            if work.cancel.is_cancelled() {
                return Err(Error::conflict("it was cancelled"));
            }
            match outcome {
                Ok(Ok(snapshot)) => break (result, snapshot),
                Ok(Err(Error { message, exit_code, output, .. })) if last => {
                    break (ChildResult { error: Some(message), exit_code, output, ..result }, None);
                }
                Err(error) if last => return Err(error),
                Ok(Err(_)) | Err(_) => {}
            }
        };

        (result.attempts, result.millis) = (attempts, began.elapsed().as_millis() as u64);
        self.run.record(&result, snapshot.as_ref().filter(|_| result.score.is_some())).await?;
        let finished = self.finished.fetch_add(1, Ordering::Relaxed) + 1;
        (work.report)(Event::Child { name: work.recipe.name.clone(), result, finished, total: self.total });
        Ok(())
    }

    /// The outer error is the host's, and the inner one the child's.
    async fn attempt(
        &self,
        sandbox: &InternalSandbox,
        result: &mut ChildResult,
        last: bool,
    ) -> Result<Result<Option<Lease>>> {
        let guest = Guest { quiet: true, ..Guest::new(self.work, sandbox.id()) };
        let outcome = self.steps_and_score(&guest, sandbox, result).await;
        if outcome.is_ok() || last {
            let collected = guest.collect(&self.fork.collect, &self.after.defaults, self.run, result.index).await?;
            result.files = collected.files;
            result.error = result.error.take().or(collected.problem);
        }
        Ok(outcome)
    }

    async fn steps_and_score(
        &self,
        guest: &Guest<'_>,
        sandbox: &InternalSandbox,
        result: &mut ChildResult,
    ) -> Result<Option<Lease>> {
        result.output = guest.live_steps(self.before.defaults.clone()).await?;
        let Some(score) = &self.fork.score else {
            result.status = ChildStatus::Ok;
            return Ok(None);
        };
        // Before the grader runs, so that nothing of it reaches the next round.
        let snapshot =
            self.work.capture(sandbox, CaptureKind::Memory).await.map_err(|error| error.during("capturing"))?;
        let grader = command(&score.command, score.user.as_deref(), &self.after.defaults);
        let graded = guest.run(grader, score.timeout_secs).await;
        let line = graded.map_err(|error| error.during(format_args!("score {}", brief(&score.command))))?.last_line;
        result.score = line.trim().parse().ok().filter(|score: &f64| score.is_finite());
        (result.status, result.error) = match result.score {
            Some(_) => (ChildStatus::Ok, None),
            None => {
                (ChildStatus::Unscored, Some(format!("the last line of `score` is not a number: {}", brief(&line))))
            }
        };
        Ok(Some(snapshot))
    }
}
