//! Recording one build or run as it goes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::Topic;
use aenv_model::Project;
use chrono::{DateTime, Utc};

use super::view::{Build, BuildStep, Failure, Scores};
use super::{Attempt, Board, Facts, Stage};
use crate::records::Space;
use crate::wire::{ChildResult, Event};
use crate::work::Work;
use crate::{Digest, Error, Graph};

/// The end of a log is kept, as that is where a build goes wrong.
const LOG_BYTES: usize = 256 << 10;
const LOG_LINES: usize = 2000;
const CHILD_LINES: usize = 40;
const LONGEST_NOTE: usize = 300;
/// A database that is away holds up no build's end for longer.
const STORING: Duration = Duration::from_secs(5);

pub(super) struct Live {
    /// Tells it from a later attempt at the same name.
    started_at: DateTime<Utc>,
    pub build: Build,
    bytes: usize,
    pub children: BTreeMap<u32, RunningChild>,
}

pub(super) struct RunningChild {
    pub sandbox: String,
    pub parent: Option<u32>,
    pub began: Instant,
    pub lines: VecDeque<String>,
}

/// If it is dropped before it has finished, the attempt was cancelled.
pub(crate) struct Trace {
    graph: Graph,
    project: Project,
    board: Arc<Board>,
    name: String,
    started_at: DateTime<Utc>,
}

impl Live {
    fn end_step(&mut self) {
        if let Some(step) = self.build.steps.last_mut() {
            let lasted = (Utc::now() - step.started_at).num_milliseconds();
            step.millis.get_or_insert(lasted.max(0) as u64);
        }
    }

    fn add_line(&mut self, line: String) {
        let build = &mut self.build;
        self.bytes += line.len();
        build.lines.push_back(line);
        while self.bytes > LOG_BYTES || build.lines.len() > LOG_LINES {
            self.bytes -= build.lines.pop_front().map_or(0, |line| line.len());
            build.first_line += 1;
        }
    }
}

impl Work {
    /// From here on, what it reports is also shown with its name. `owner` is the file that declares it.
    pub fn traced(self, owner: Option<String>, written_in: String, on_first_use: bool) -> Self {
        let started_at = Utc::now();
        let trace = Arc::new(Trace {
            graph: self.graph.clone(),
            project: self.project.clone(),
            board: self.graph.board(&self.project),
            name: self.recipe.name.clone(),
            started_at,
        });
        let attempt = Attempt {
            facts: Arc::new(Facts::of(&self.recipe, owner, written_in)),
            stage: Stage::Working,
            on_first_use,
            started_at,
            finished_at: None,
            note: None,
            run: None,
        };
        let live = Live {
            started_at,
            build: Build::default(),
            bytes: 0,
            children: BTreeMap::new(),
        };
        {
            let mut state = trace.board.state.lock();
            if !on_first_use {
                state.pending.remove(&trace.name);
            }
            state.attempts.insert(trace.name.clone(), Arc::new(attempt));
            state.live.insert(trace.name.clone(), live);
        }
        self.graph.announce(&self.project, Topic::Names);
        let follower = trace.clone();
        let report = self.report.clone();
        Self {
            trace: Some(trace),
            report: Arc::new(move |event| {
                follower.follow(&event);
                report(event);
            }),
            ..self
        }
    }

    /// `file_of` names the file that a place is in, if it can.
    pub async fn finish_trace(
        &self,
        error: Option<&Error>,
        file_of: impl Fn(u32) -> Option<String>,
    ) {
        let Some(trace) = &self.trace else { return };
        let failure = error.map(|error| {
            let place = error.place.unwrap_or(self.recipe.place);
            Failure {
                message: error.message.clone(),
                exit_code: error.exit_code,
                output: error.output.clone(),
                place: file_of(place.file).map(|file| format!("{file}:{}", place.line)),
            }
        });
        match failure {
            None => trace.finish(Stage::Done, None).await,
            Some(_) if self.cancel.is_cancelled() => trace.finish(Stage::Cancelled, None).await,
            failure => trace.finish(Stage::Failed, failure).await,
        }
    }
}

impl Trace {
    /// `earlier` are the children that need not run again.
    pub fn job_began(&self, key: Digest, total: u32, earlier: &[ChildResult]) {
        self.edit(|attempt, _| attempt.run = Some((key, Scores::of(total, earlier))));
    }

    /// Again for each try, and for its grader.
    pub fn child_began(&self, blank: &ChildResult, sandbox: String) {
        self.edit(|_, live| {
            let new = || RunningChild {
                sandbox: String::new(),
                parent: blank.parent,
                began: Instant::now(),
                lines: VecDeque::new(),
            };
            live.children.entry(blank.index).or_insert_with(new).sandbox = sandbox;
        });
    }

    pub fn child_said(&self, index: u32, lines: &[String]) {
        if lines.is_empty() {
            return;
        }
        self.edit(|_, live| {
            if let Some(RunningChild { lines: kept, .. }) = live.children.get_mut(&index) {
                kept.extend(
                    lines[lines.len().saturating_sub(CHILD_LINES)..]
                        .iter()
                        .cloned(),
                );
                kept.drain(..kept.len().saturating_sub(CHILD_LINES));
            }
        });
    }

    fn follow(&self, event: &Event) {
        self.edit(|attempt, live| match event {
            Event::Step { text, cached, .. } => {
                live.end_step();
                live.build.steps.push(BuildStep {
                    text: text.clone(),
                    cached: *cached,
                    started_at: Utc::now(),
                    millis: None,
                    line: live.build.first_line + live.build.lines.len(),
                });
                attempt.note = Some(text.clone());
            }
            Event::Output { line, .. } => live.add_line(line.clone()),
            Event::Child { result, .. } => {
                live.children.remove(&result.index);
                if let Some((_, scores)) = &mut attempt.run {
                    scores.count(result);
                }
            }
            _ => {}
        });
    }

    async fn finish(&self, stage: Stage, failure: Option<Failure>) {
        let Some((attempt, build)) = self.end(stage, failure) else {
            return;
        };
        let store = async {
            let records = |space| self.graph.records(&self.project, space);
            records(Space::Build).put(&self.name, &build).await?;
            records(Space::Attempt).put(&self.name, &attempt).await
        };
        if let Ok(Ok(())) = tokio::time::timeout(STORING, store).await {
            let live = &mut self.board.state.lock().live;
            if live
                .get(&self.name)
                .is_some_and(|it| it.started_at == self.started_at)
            {
                live.remove(&self.name);
            }
        } else {
            tracing::warn!(
                name = self.name,
                "a build's log cannot be stored, and lasts only until the server stops"
            );
        }
    }

    /// Absent if it has ended before.
    fn end(&self, stage: Stage, failure: Option<Failure>) -> Option<(Attempt, Build)> {
        let ended = self.edit(|attempt, live| {
            live.end_step();
            live.children.clear();
            attempt.stage = stage;
            attempt.finished_at = Some(Utc::now());
            attempt.note = failure.as_ref().map(|it| shorten(&it.message));
            live.build.failure = failure;
            (attempt.clone(), live.build.clone())
        })?;
        self.graph.announce(&self.project, Topic::Names);
        Some(ended)
    }

    /// Does nothing once the attempt has ended, or another has taken its place.
    fn edit<T>(&self, edit: impl FnOnce(&mut Attempt, &mut Live) -> T) -> Option<T> {
        let outcome = {
            let state = &mut *self.board.state.lock();
            let attempt = state.attempts.get_mut(&self.name)?;
            let live = state.live.get_mut(&self.name)?;
            if live.started_at != self.started_at || attempt.stage != Stage::Working {
                return None;
            }
            edit(Arc::make_mut(attempt), live)
        };
        self.graph.announce(&self.project, Topic::Builds);
        Some(outcome)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.end(Stage::Cancelled, None);
    }
}

/// Its first line, or the start of that.
pub(super) fn shorten(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    match line.char_indices().nth(LONGEST_NOTE) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.to_owned(),
    }
}
