//! The children of one job: those that run, those that have ended, and their files.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::SeekFrom;
use std::path::Path;
use std::sync::Arc;

use aenv_model::Project;
use axum::body::Body;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::sync::OnceCell;
use tokio_util::io::ReaderStream;

use super::listing::{Item, Listing};
use super::search::no_name;
use super::trace::shorten;
use super::view::*;
use super::{Board, Stage};
use crate::records::Space;
use crate::results::{Run, best};
use crate::wire::ChildResult;
use crate::{Digest, Error, Graph, Result};

const RUNS_KEPT: usize = 64;
const FILES_LISTED: usize = 200;

/// The results of the runs that were lately looked at, without their output. They are read once and then kept up.
#[derive(Default)]
pub(super) struct Recent(Mutex<VecDeque<Arc<RecentRun>>>);

struct RecentRun {
    job: String,
    key: Digest,
    loaded: OnceCell<()>,
    results: Mutex<BTreeMap<u32, ChildResult>>,
}

/// A job's latest run, even one that has not ended.
pub(super) struct Children {
    pub key: Option<Digest>,
    /// By index, the running ones too.
    pub views: Vec<ChildView>,
}

fn without_bulk(result: &ChildResult) -> ChildResult {
    ChildResult {
        status: result.status,
        score: result.score,
        millis: result.millis,
        timed_out: result.timed_out,
        error: result.error.as_deref().map(shorten),
        ..ChildResult::new(result.index, result.parent, result.seed)
    }
}

impl Recent {
    async fn results(&self, run: Run<'_>) -> Result<Vec<ChildResult>> {
        let kept = {
            let mut runs = self.0.lock();
            let known = runs
                .iter()
                .position(|it| it.job == run.name && it.key == run.key);
            let kept = known.and_then(|at| runs.remove(at)).unwrap_or_else(|| {
                Arc::new(RecentRun {
                    job: run.name.to_owned(),
                    key: run.key,
                    loaded: OnceCell::new(),
                    results: Mutex::default(),
                })
            });
            runs.truncate(RUNS_KEPT - 1);
            runs.push_front(kept.clone());
            kept
        };
        // It is listed before it is read, so that no result that is recorded meanwhile is missed.
        let load = async || {
            let stored = run.results().await?;
            let mut results = kept.results.lock();
            for result in &stored {
                results
                    .entry(result.index)
                    .or_insert_with(|| without_bulk(result));
            }
            Ok::<_, Error>(())
        };
        kept.loaded.get_or_try_init(load).await?;
        Ok(kept.results.lock().values().cloned().collect())
    }
}

impl Run<'_> {
    /// Once the result is in the database.
    pub fn show(self, result: &ChildResult) {
        let board = self.graph.board(self.project);
        let runs = board.recent.0.lock();
        if let Some(run) = runs
            .iter()
            .find(|it| it.job == self.name && it.key == self.key)
        {
            run.results
                .lock()
                .insert(result.index, without_bulk(result));
        }
    }
}

impl Graph {
    /// Once results have been taken out of the database.
    pub(crate) fn forget_recent_runs(&self, project: &Project, job: &str) {
        self.board(project)
            .recent
            .0
            .lock()
            .retain(|run| run.job != job);
    }

    pub(super) async fn children_of(
        &self,
        project: &Project,
        listing: &Listing,
        board: &Board,
        job: &Item,
    ) -> Result<Children> {
        let attempt = job.latest_attempt(board);
        let key = attempt.as_ref().and_then(|it| it.run).map(|(key, _)| key);
        // The running ones come first: one that ends between the two looks is then in both, and not in neither.
        let mut views = BTreeMap::new();
        if let Some(live) = board.state.lock().live.get(job.name()) {
            for (index, child) in &live.children {
                let view = ChildView {
                    index: *index,
                    status: "running".to_owned(),
                    score: None,
                    parent: child.parent,
                    picked_by: Vec::new(),
                    millis: child.began.elapsed().as_millis() as u64,
                    timed_out: false,
                    error: None,
                    sandbox: Some(child.sandbox.clone()),
                };
                views.insert(*index, view);
            }
        }
        let results = match key {
            Some(key) => {
                board
                    .recent
                    .results(self.run(project, job.name(), key))
                    .await?
            }
            None => Vec::new(),
        };
        let mut picked_by = HashMap::<u32, Vec<String>>::new();
        let has_ended =
            attempt.is_some_and(|it| it.stage == Stage::Done) && !job.facts.is_unfinished;
        for follower in listing.followers_of(job.name()).filter(|_| has_ended) {
            if let Some((pick, keep)) = follower.facts.pick.filter(|_| follower.follows(job)) {
                for child in best(results.clone(), pick, keep) {
                    picked_by
                        .entry(child.index)
                        .or_default()
                        .push(follower.name().to_owned());
                }
            }
        }
        for result in results {
            let view = ChildView {
                index: result.index,
                status: result.status.to_string(),
                score: result.score,
                parent: result.parent,
                picked_by: picked_by.remove(&result.index).unwrap_or_default(),
                millis: result.millis,
                timed_out: result.timed_out,
                error: result.error,
                sandbox: None,
            };
            views.insert(result.index, view);
        }
        Ok(Children {
            key,
            views: views.into_values().collect(),
        })
    }

    fn run<'a>(&'a self, project: &'a Project, name: &'a str, key: Digest) -> Run<'a> {
        Run {
            graph: self,
            project,
            name,
            key,
        }
    }

    async fn children_named(&self, project: &Project, job: &str) -> Result<Children> {
        let (listing, board) = self.listing(project).await?;
        self.children_of(project, &listing, &board, listing.job(job)?)
            .await
    }

    /// Whatever the order, those that run come first and those without a score last.
    pub async fn job_children(
        &self,
        project: &Project,
        job: &str,
        status: Option<&str>,
        order: ChildOrder,
        offset: usize,
        limit: usize,
    ) -> Result<ChildPage> {
        let mut views = self.children_named(project, job).await?.views;
        views.retain(|view| status.is_none_or(|status| view.status == status));
        let rank = |view: &ChildView| match order {
            _ if view.sandbox.is_some() => f64::NEG_INFINITY,
            ChildOrder::Index => 0.0,
            ChildOrder::Highest => view.score.map_or(f64::INFINITY, |score| -score),
            ChildOrder::Lowest => view.score.unwrap_or(f64::INFINITY),
            ChildOrder::Slowest => -(view.millis as f64),
        };
        views.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        Ok(ChildPage {
            total: views.len(),
            rows: views.into_iter().skip(offset).take(limit).collect(),
        })
    }

    pub async fn job_child(&self, project: &Project, job: &str, index: u32) -> Result<ChildDetail> {
        let children = self.children_named(project, job).await?;
        let view = children.views.into_iter().find(|view| view.index == index);
        let absent = || Error::not_found(format!("{job:?} has not begun a child {index}"));
        let (view, key) = view.zip(children.key).ok_or_else(absent)?;
        let run = self.run(project, job, key);
        let records = self.records(project, Space::Child);
        let result: Option<ChildResult> = records.get(&run.record_key(index)).await?;
        let live_output = || {
            let board = self.board(project);
            let state = board.state.lock();
            let lines = &state.live.get(job)?.children.get(&index)?.lines;
            Some(Vec::from(lines.clone()).join("\n"))
        };
        let output = result
            .as_ref()
            .map(|it| it.output.clone())
            .or_else(live_output);
        let mut files = Vec::new();
        if result.as_ref().is_some_and(|it| !it.files.is_empty()) {
            let archive = run.archive(index);
            let read = move || read_files(&archive, FILES_LISTED + 1, |_| true);
            let found = tokio::task::spawn_blocking(read).await??;
            files.extend(found.into_iter().map(|(file, _)| file));
        }
        let has_more_files = files.len() > FILES_LISTED;
        files.truncate(FILES_LISTED);
        Ok(ChildDetail {
            has_more_files,
            view,
            output: output.unwrap_or_default(),
            result,
            files,
        })
    }

    /// One file that a child brought back, and its length.
    pub async fn child_file(
        &self,
        project: &Project,
        job: &str,
        index: u32,
        path: String,
    ) -> Result<(Body, u64)> {
        let absent = Error::not_found(format!("child {index} of {job:?} has no file {path:?}"));
        let key = self.children_named(project, job).await?.key;
        let archive = key.map(|key| self.run(project, job, key).archive(index));
        let archive = archive.filter(|it| it.exists()).ok_or(absent.clone())?;
        let mut file = tokio::fs::File::open(&archive).await?;
        let find = move || read_files(&archive, 1, |other| other == path);
        let found = tokio::task::spawn_blocking(find).await??.pop();
        let (CollectedFile { bytes, .. }, start) = found.ok_or(absent)?;
        file.seek(SeekFrom::Start(start)).await?;
        let content = ReaderStream::with_capacity(file.take(bytes), 256 << 10);
        Ok((Body::from_stream(content), bytes))
    }
}

/// Each with where its content starts. Blocks.
fn read_files(
    archive: &Path,
    most: usize,
    is_wanted: impl Fn(&str) -> bool,
) -> std::io::Result<Vec<(CollectedFile, u64)>> {
    let mut archive = tar::Archive::new(std::fs::File::open(archive)?);
    let mut files = Vec::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        // Everything is under the child's index.
        let path = name.split_once('/').map_or("", |(_, path)| path);
        if entry.header().entry_type().is_file() && is_wanted(path) {
            let file = CollectedFile {
                path: path.to_owned(),
                bytes: entry.size(),
            };
            files.push((file, entry.raw_file_position()));
        }
        if files.len() == most {
            break;
        }
    }
    Ok(files)
}

impl Listing {
    pub fn job(&self, name: &str) -> Result<&Item> {
        let item = self.find(name).ok_or_else(|| no_name(name))?;
        match item.kind {
            NameKind::Job => Ok(item),
            _ => Err(Error::invalid(format!(
                "{name:?} has no results: only a fork with steps does"
            ))),
        }
    }

    pub fn followers_of(&self, name: &str) -> impl Iterator<Item = &Item> {
        let followers = self.followers.get(name).into_iter().flatten();
        followers.map(|at| &self.items[*at])
    }
}
