//! A fork with steps. Only what a child did itself is its result.
//!
//! A try that the host spoils is made again. If the host does not recover, the job fails, and resumes at the next apply.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use aenv_control::{Position, Profile, SnapshotRef, WorkOptions, WorkSandbox, child_seed};
use aenv_model::{ErrorKind, Fault};
use aenv_node_api::CaptureKind;
use futures::StreamExt;

use super::guest::{Guest, command};
use super::{Parent, Work, discard, profile};
use crate::recipe::{Fork, brief};
use crate::results::Run;
use crate::wire::{ChildResult, ChildStatus, Event};
use crate::{Digest, Error, Result};

const DEFAULT_PARALLEL: u32 = 8;
/// Between the tries that the host spoils: two minutes in all.
const PAUSES_MS: [u64; 10] = [
    250, 500, 1000, 2000, 4000, 8000, 15_000, 30_000, 30_000, 30_000,
];
/// A child that wrecks this many sandboxes in a row, on a host that is sound each time, does so itself.
const WRECKS_OF_ITS_OWN: u32 = 3;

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
    /// A child could be given no result, so no more are begun.
    has_failed: AtomicBool,
}

struct Child<'a> {
    parent: &'a Parent,
    position: Position,
    blank: ChildResult,
    /// Counts against `retries`. Those that the host spoiled are not among them.
    attempts: u32,
}

/// How a try ended by the child's own doing.
struct Ending {
    result: ChildResult,
    snapshot: Option<SnapshotRef>,
}

/// Why a try came to no ending.
enum Setback {
    /// Its sandbox died, fell silent or could not be captured, which a child can bring about as well as a host.
    Wreck(Error),
    Other(Error),
}

impl Ending {
    fn failed(
        result: ChildResult,
        Error {
            message,
            exit_code,
            output,
            ..
        }: Error,
    ) -> Self {
        Self {
            result: ChildResult {
                error: Some(message),
                exit_code,
                output,
                ..result
            },
            snapshot: None,
        }
    }
}

impl Setback {
    fn in_sandbox(error: Error) -> Self {
        match error.kind {
            ErrorKind::Internal | ErrorKind::NotRunning => Self::Wreck(error),
            _ => Self::Other(error),
        }
    }
}

impl Work {
    /// Runs the children that have no result yet. Returns how they are left.
    pub async fn run_job(&self, key: Digest) -> Result<Profile> {
        let recipe = &self.recipe;
        let fork = recipe
            .fork
            .as_deref()
            .ok_or_else(|| Error::internal("a fork has no count"))?;
        let parents = self.parents().await?;
        let before = self.profile(parents.first())?;
        let run = Run {
            graph: &self.graph,
            project: &self.project,
            name: &recipe.name,
            key,
        };
        let done: HashSet<_> = run
            .results()
            .await?
            .iter()
            .map(|it| it.index)
            .filter(|it| run.is_whole(*it))
            .collect();
        let total = fork.count.saturating_mul(parents.len() as u32);
        // The name tells rounds apart. Without a `seed`, the key does, and it stays the same when a run resumes.
        let seed = fork
            .seed
            .map_or(key, |seed| Digest::of(&(seed, &recipe.name)))
            .to_u64();
        let after = self.after_steps(before.clone());
        let finished = AtomicU32::new(done.len() as u32);
        let job = Job {
            work: self,
            fork,
            run,
            before,
            after,
            seed,
            total,
            finished,
            has_failed: AtomicBool::new(false),
        };

        let pending: Vec<_> = (0..total).filter(|index| !done.contains(index)).collect();
        if pending.is_empty() {
            return Ok(job.after);
        }
        let _volumes = self
            .graph
            .control()
            .volumes
            .keep_for_work(&self.project, &job.before.mounts)?;
        let _permits = self
            .or_cancel(self.graph.control().projects.build_permit(&self.project))
            .await?;
        let resumed = if done.is_empty() {
            String::new()
        } else {
            format!("; {} finished before", done.len())
        };
        self.step(
            format!("running {} children{resumed}", pending.len()),
            false,
        );
        let limit = self
            .graph
            .control()
            .projects
            .limits(&self.project)
            .sandboxes
            .unwrap_or(u32::MAX);
        let parallel = fork.parallel.unwrap_or(DEFAULT_PARALLEL).min(limit).max(1);
        let children =
            futures::stream::iter(pending).map(|index| job.child_unless_failed(index, &parents));
        let outcomes: Vec<_> = children.buffer_unordered(parallel as usize).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        Ok(job.after)
    }
}

impl Job<'_> {
    async fn child_unless_failed(&self, index: u32, parents: &[Parent]) -> Result<()> {
        if self.has_failed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let outcome = self.child(index, parents).await;
        self.has_failed
            .fetch_or(outcome.is_err(), Ordering::Relaxed);
        outcome
    }

    async fn child(&self, index: u32, parents: &[Parent]) -> Result<()> {
        let work = self.work;
        let count = self.fork.count;
        let parent = &parents[(index / count) as usize];
        let position = Position {
            index: index % count,
            count,
            seed: child_seed(self.seed, index),
        };
        let blank = ChildResult::new(
            index,
            parent.child.as_ref().map(|child| child.index),
            position.seed,
        );
        let mut child = Child {
            parent,
            position,
            blank,
            attempts: 0,
        };
        let began = Instant::now();

        let Ending {
            mut result,
            snapshot,
        } = loop {
            child.attempts += 1;
            let ending = self.undisturbed_attempt(&child).await?;
            if ending.result.status != ChildStatus::Failed || self.is_last(&child) {
                break ending;
            }
        };
        result.attempts = child.attempts;
        result.millis = began.elapsed().as_millis() as u64;
        let mut pauses = PAUSES_MS.iter();
        while let Err(error) = self
            .run
            .record(
                &result,
                snapshot.as_ref().filter(|_| result.score.is_some()),
            )
            .await
        {
            self.wait_for_host(index, error, pauses.next()).await?;
        }
        let finished = self.finished.fetch_add(1, Ordering::Relaxed) + 1;
        (work.report)(Event::Child {
            name: work.recipe.name.clone(),
            result,
            finished,
            total: self.total,
        });
        Ok(())
    }

    fn is_last(&self, child: &Child) -> bool {
        child.attempts > self.fork.retries
    }

    /// One of the child's tries, begun anew from its parent as often as the host spoils it.
    async fn undisturbed_attempt(&self, child: &Child<'_>) -> Result<Ending> {
        let mut pauses = PAUSES_MS.iter();
        let mut wrecked = 0;
        loop {
            let outcome = self.attempt(child).await;
            if self.work.cancel.is_cancelled() {
                return Err(Error::conflict("it was cancelled"));
            }
            let (error, is_wreck) = match outcome {
                Ok(ending) => return Ok(ending),
                Err(Setback::Wreck(error)) => (error, self.is_host_sound(child.parent).await),
                Err(Setback::Other(error)) => (error, false),
            };
            wrecked = if is_wreck { wrecked + 1 } else { 0 };
            if wrecked == WRECKS_OF_ITS_OWN {
                return Ok(Ending::failed(child.blank.clone(), error));
            }
            self.wait_for_host(child.blank.index, error, pauses.next())
                .await?;
        }
    }

    /// Gives the error back if trying again is of no use.
    async fn wait_for_host(&self, index: u32, error: Error, pause_ms: Option<&u64>) -> Result<()> {
        // A sandbox that is lost with its node is not found either.
        let is_refused = error.fault == Fault::Caller
            && !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict);
        let Some(pause_ms) = pause_ms.filter(|_| !is_refused) else {
            return Err(error.during(format_args!("child {index} has no result")));
        };
        self.work
            .line(format!("child {index} is tried again: {error}"));
        self.work
            .or_cancel(tokio::time::sleep(Duration::from_millis(*pause_ms)))
            .await
    }

    /// Whether a sandbox that runs no step can be started and captured now.
    async fn is_host_sound(&self, parent: &Parent) -> bool {
        let launched = self
            .work
            .launch(
                &parent.held.reference,
                self.before.clone(),
                WorkOptions::default(),
            )
            .await;
        let Ok(sandbox) = launched else { return false };
        let is_captured = self
            .work
            .capture(&sandbox, CaptureKind::Memory)
            .await
            .is_ok();
        discard(Some(sandbox)).await;
        is_captured
    }

    async fn attempt(&self, child: &Child<'_>) -> Result<Ending, Setback> {
        let options = WorkOptions {
            on_fork: true,
            position: Some(child.position),
            ..WorkOptions::default()
        };
        let sandbox = match self
            .work
            .launch(&child.parent.held.reference, self.before.clone(), options)
            .await
        {
            Ok(sandbox) => sandbox,
            // An `on-fork` command failed.
            Err(error) if error.fault == Fault::Guest => {
                return Ok(Ending::failed(child.blank.clone(), error));
            }
            Err(error) => return Err(Setback::Other(error.during("it did not start"))),
        };
        let outcome = self.work_in(&sandbox, child).await;
        discard(Some(sandbox)).await;
        outcome
    }

    async fn work_in(&self, sandbox: &WorkSandbox, child: &Child<'_>) -> Result<Ending, Setback> {
        let guest = Guest {
            quiet: true,
            ..Guest::new(self.work, sandbox)
        };
        let mut result = child.blank.clone();
        let mut ending = match self.steps_and_score(&guest, sandbox, &mut result).await {
            Ok(snapshot) => Ending { result, snapshot },
            Err(error) if error.fault == Fault::Guest => Ending::failed(result, error),
            Err(error) => {
                guest.check_host_disk().await.map_err(Setback::Other)?;
                return Err(Setback::in_sandbox(error));
            }
        };
        let result = &mut ending.result;
        let mut is_clean = result.status == ChildStatus::Ok;
        if result.status != ChildStatus::Failed || self.is_last(child) {
            let defaults = &self.after.defaults;
            let paths: Vec<_> = self
                .fork
                .collect
                .iter()
                .map(|it| profile::expand(&it.path, defaults))
                .collect();
            let collected = guest
                .collect(&paths, defaults, self.run, result.index)
                .await;
            let collected = collected.map_err(Setback::Other)?;
            is_clean &= collected.problem.is_none();
            result.files = collected.files;
            result.error = result.error.take().or(collected.problem);
        }
        // Even a success may have come of a write that failed, and a command also ends when its sandbox is killed.
        guest.check_host_disk().await.map_err(Setback::Other)?;
        if !is_clean {
            guest.check_alive().await.map_err(Setback::in_sandbox)?;
        }
        Ok(ending)
    }

    async fn steps_and_score(
        &self,
        guest: &Guest<'_>,
        sandbox: &WorkSandbox,
        result: &mut ChildResult,
    ) -> Result<Option<SnapshotRef>> {
        result.output = guest.live_steps(self.before.defaults.clone()).await?;
        let Some(score) = &self.fork.score else {
            result.status = ChildStatus::Ok;
            return Ok(None);
        };
        // Before the grader comes, so that nothing of it reaches the next round.
        let snapshot = self
            .work
            .capture(sandbox, CaptureKind::Memory)
            .await
            .map_err(|error| error.during("capturing"))?;
        let grading = async {
            let mut defaults = self.after.defaults.clone();
            guest.steps(&self.fork.grading, &mut defaults).await?;
            guest
                .run(
                    command(&score.command, score.user.as_deref(), &defaults),
                    score.timeout_secs,
                )
                .await
        };
        let graded = grading.await;
        let line = graded
            .map_err(|error| error.during(format_args!("score {}", brief(&score.command))))?
            .last_line;
        result.score = line
            .trim()
            .parse()
            .ok()
            .filter(|score: &f64| score.is_finite());
        (result.status, result.error) = match result.score {
            Some(_) => (ChildStatus::Ok, None),
            None => (
                ChildStatus::Unscored,
                Some(format!(
                    "the last line of `score` is not a number: {}",
                    brief(&line)
                )),
            ),
        };
        Ok(Some(snapshot))
    }
}
