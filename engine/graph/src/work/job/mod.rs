//! A fork with steps. Only what a child did itself is its result.
//!
//! A try that the host spoils is made again. If the host does not recover, the job fails, and resumes at the next apply.

mod attempt;
mod grade;
mod score;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use aenv_control::{Held, Position, Profile, SnapshotRef, WorkOptions, child_seed};
use aenv_model::{ErrorKind, Fault};
use aenv_node_api::CaptureKind;
use futures::StreamExt;
use futures::future::OptionFuture;
use parking_lot::Mutex;

use self::grade::Handover;
use super::collect::Collected;
use super::{Parent, Work, discard};
use crate::recipe::Fork;
use crate::results::Run;
use crate::wire::{ChildResult, ChildStatus, Event};
use crate::{Digest, Error, Result};

pub(crate) const DEFAULT_PARALLEL: u32 = 8;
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
    /// What `grade from=` names.
    grader: Option<Held>,
    /// The finished children that could still be picked.
    candidates: Mutex<Vec<ChildResult>>,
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
    spoiled: AtomicU32,
}

/// How a try ended by the child's own doing.
struct Ending {
    result: ChildResult,
    snapshot: Option<SnapshotRef>,
    collected: Collected,
    /// Present until it has been graded.
    handover: Option<Handover>,
}

/// Why a try came to no ending.
enum Setback {
    /// Its sandbox died, fell silent or could not be captured, which a child can bring about as well as a host.
    Wreck(Error),
    Other(Error),
}

#[derive(Default)]
struct Patience {
    pauses: usize,
    /// In a row.
    wrecks: u32,
}

impl Ending {
    fn new(result: ChildResult) -> Self {
        Self {
            result,
            snapshot: None,
            collected: Collected::default(),
            handover: None,
        }
    }

    fn fail(&mut self, error: Error) {
        self.result.status = ChildStatus::Failed;
        self.result.error = Some(error.message);
        self.result.exit_code = error.exit_code;
        self.result.output = error.output;
        self.result.score = None;
        self.result.scores.clear();
        self.snapshot = None;
        self.handover = None;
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
        let mut earlier = run.results().await?;
        earlier.retain(|it| run.is_whole(it.index));
        let done: HashSet<_> = earlier.iter().map(|it| it.index).collect();
        let total = fork.count.saturating_mul(parents.len() as u32);
        if let Some(trace) = &self.trace {
            trace.job_began(key, total, &earlier);
        }
        earlier.retain(|it| run.snapshot(it.index).is_some());
        // The name tells rounds apart. Without a `seed`, the key does, and it stays the same when a run resumes.
        let seed = fork
            .seed
            .map_or(key, |seed| Digest::of(&(seed, &recipe.name)))
            .to_u64();
        let after = self.after_steps(before.clone());
        let finished = AtomicU32::new(done.len() as u32);
        let mut job = Job {
            grader: None,
            candidates: Mutex::new(earlier),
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
        if let Some(from) = recipe.grader() {
            let held = self.resolve(&from.name).await;
            job.grader = Some(held.map_err(|error| error.at(from.place))?);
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
        let turn = OptionFuture::from(self.work.children.as_ref().map(|it| it.acquire()));
        let _turn = self.work.or_cancel(turn).await?;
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
            spoiled: AtomicU32::new(0),
        };
        let began = Instant::now();

        let Ending {
            mut result,
            snapshot,
            ..
        } = loop {
            child.attempts += 1;
            let ending = self.undisturbed_attempt(&child).await?;
            if ending.result.status != ChildStatus::Failed || self.is_last(&child) {
                break ending;
            }
        };
        result.host_failures = child.spoiled.into_inner();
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
        self.drop_those_beaten_by(&result).await;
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

    /// Only once the result is recorded, so that no crash can leave the best child without its snapshot.
    async fn drop_those_beaten_by(&self, result: &ChildResult) {
        if result.score.is_none() || !self.work.picks.are_limited() {
            return;
        }
        let beaten = {
            let mut candidates = self.candidates.lock();
            candidates.push(result.clone());
            self.work.picks.rule_out(&mut candidates)
        };
        let holders = beaten
            .into_iter()
            .map(|index| self.run.holder(index))
            .collect();
        if let Err(error) = self.work.graph.control().snapshots.release(holders).await {
            tracing::warn!(%error, "a child that nothing can pick keeps its snapshot");
        }
    }

    /// One of the child's tries. Its steps, and then its grading, are begun anew as often as the host spoils them.
    async fn undisturbed_attempt(&self, child: &Child<'_>) -> Result<Ending> {
        let mut patience = Patience::default();
        loop {
            let mut ending = Ending::new(child.blank.clone());
            if let Err(setback) = self.attempt(child, &mut ending).await {
                let Some(error) = self.endure(setback, child, &mut patience).await? else {
                    continue;
                };
                ending = Ending::new(child.blank.clone());
                ending.fail(error);
            }
            if let Some(handover) = ending.handover.take() {
                self.undisturbed_grading(child, &handover, &mut ending)
                    .await?;
            }
            self.check_not_cancelled()?;
            match self.keep_files(child, &mut ending).await {
                Ok(()) => return Ok(ending),
                Err(error) => drop(
                    self.endure(Setback::Other(error), child, &mut patience)
                        .await?,
                ),
            }
        }
    }

    async fn undisturbed_grading(
        &self,
        child: &Child<'_>,
        handover: &Handover,
        ending: &mut Ending,
    ) -> Result<()> {
        let mut patience = Patience::default();
        let result = ending.result.clone();
        let snapshot = ending.snapshot.clone();
        let mark = ending.collected.mark()?;
        while let Err(setback) = self.grade(child, handover, ending).await {
            ending.collected.go_back(&mark)?;
            ending.result.clone_from(&result);
            ending.snapshot.clone_from(&snapshot);
            if let Some(error) = self.endure(setback, child, &mut patience).await? {
                ending.fail(error.during("grading"));
                break;
            }
        }
        Ok(())
    }

    async fn keep_files(&self, child: &Child<'_>, ending: &mut Ending) -> Result<()> {
        let Ending {
            result, collected, ..
        } = ending;
        if result.status == ChildStatus::Failed && !self.is_last(child) {
            return Ok(());
        }
        collected.store(self.run, result.index).await?;
        result.files = std::mem::take(&mut collected.files);
        result.error = result.error.take().or(collected.problem.take());
        Ok(())
    }

    fn check_not_cancelled(&self) -> Result<()> {
        match self.work.cancel.is_cancelled() {
            true => Err(Error::conflict("it was cancelled")),
            false => Ok(()),
        }
    }

    /// Waits until it is time for another try. Gives the setback's error instead once it is the child's own doing.
    async fn endure(
        &self,
        setback: Setback,
        child: &Child<'_>,
        patience: &mut Patience,
    ) -> Result<Option<Error>> {
        self.check_not_cancelled()?;
        let (error, is_wreck) = match setback {
            Setback::Wreck(error) => (error, self.is_host_sound(child.parent).await),
            Setback::Other(error) => (error, false),
        };
        patience.wrecks = if is_wreck { patience.wrecks + 1 } else { 0 };
        if patience.wrecks == WRECKS_OF_ITS_OWN {
            child
                .spoiled
                .fetch_sub(WRECKS_OF_ITS_OWN - 1, Ordering::Relaxed);
            return Ok(Some(error));
        }
        child.spoiled.fetch_add(1, Ordering::Relaxed);
        let pause_ms = PAUSES_MS.get(patience.pauses);
        patience.pauses += 1;
        self.wait_for_host(child.blank.index, error, pause_ms)
            .await?;
        Ok(None)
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
        let kind = match self.work.picks.are_possible() {
            true => CaptureKind::Memory,
            false => CaptureKind::Disk,
        };
        let is_captured = self.work.capture(&sandbox, kind).await.is_ok();
        discard(Some(sandbox)).await;
        is_captured
    }
}
