//! What has become of each name: its last build or run, whether or not that gave it a definition.
//!
//! The catalog knows only what succeeded. Nothing here decides what is built, so losing it loses only history.

mod children;
mod datasets;
mod facts;
mod listing;
mod rounds;
mod search;
mod trace;
pub mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_control::{Entry, Topic};
use aenv_model::Project;
use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use self::children::Recent;
use self::facts::Facts;
use self::listing::Listing;
pub use self::listing::state_of;
use self::trace::Live;
pub(crate) use self::trace::Trace;
use self::view::Scores;
use crate::graph::Intent;
use crate::records::Space;
use crate::wire::Action;
use crate::{Digest, Graph, Result};

/// How long a failure is shown if no name and no file is left of it, as after a pull of an image that does not exist.
const STRAY_FOR: TimeDelta = TimeDelta::hours(1);

#[derive(Default)]
pub(crate) struct Boards(Mutex<HashMap<Project, Arc<Board>>>);

/// One project's.
#[derive(Default)]
struct Board {
    loaded: OnceCell<()>,
    state: Mutex<State>,
    listing: tokio::sync::Mutex<Arc<Listing>>,
    recent: Recent,
}

#[derive(Default)]
struct State {
    attempts: HashMap<String, Arc<Attempt>>,
    /// Of the attempts that are under way, or could not be stored.
    live: HashMap<String, Live>,
    pending: HashMap<String, Arc<Pending>>,
}

/// A name's last build or run. It is stored as JSON once it has ended.
#[derive(Clone, Serialize, Deserialize)]
struct Attempt {
    facts: Arc<Facts>,
    stage: Stage,
    on_first_use: bool,
    started_at: DateTime<Utc>,
    finished_at: Option<DateTime<Utc>>,
    note: Option<String>,
    /// A job's run, and how it has gone.
    run: Option<(Digest, Scores)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stage {
    Working,
    Done,
    Failed,
    Cancelled,
}

/// A node that an apply has yet to begin, or never will.
struct Pending {
    facts: Arc<Facts>,
    since: DateTime<Utc>,
    skipped: Option<String>,
}

impl Attempt {
    /// Whether it says something of the name as it is now. `declared` is what `entry` says.
    fn is_current(&self, entry: Option<&Entry>, declared: &Facts) -> bool {
        let ended = self.finished_at.unwrap_or(self.started_at);
        match (self.stage, entry) {
            (Stage::Working, _) => true,
            (Stage::Done, None) => false,
            (Stage::Done, Some(_)) => declared.run == self.run.map(|(key, _)| key),
            (_, Some(entry)) if self.on_first_use => entry.updated_at <= self.started_at,
            (_, Some(entry)) => entry.updated_at <= ended,
            (_, None) if self.facts.file.is_some() => !self.on_first_use,
            (_, None) => Utc::now() < ended + STRAY_FOR,
        }
    }
}

impl Graph {
    fn board(&self, project: &Project) -> Arc<Board> {
        let mut boards = self.0.boards.0.lock();
        boards.entry(project.clone()).or_default().clone()
    }

    async fn loaded_board(&self, project: &Project) -> Result<Arc<Board>> {
        let board = self.board(project);
        let load = async || {
            let stored = self.records(project, Space::Attempt).list("").await?;
            let mut state = board.state.lock();
            for (name, attempt) in stored {
                state.attempts.entry(name).or_insert(attempt);
            }
            Ok::<_, crate::Error>(())
        };
        board.loaded.get_or_try_init(load).await?;
        Ok(board)
    }

    fn announce(&self, project: &Project, topic: Topic) {
        self.control().changes().announce(project, topic);
    }

    /// Shows what an apply is about to do, and forgets the failures of what its file no longer says.
    pub(crate) async fn note_plan(&self, project: &Project, intent: &Intent) -> Result<()> {
        let board = self.loaded_board(project).await?;
        let is_ours = |facts: &Facts| {
            facts.file.is_some() && [&intent.file, &intent.former].contains(&&facts.file)
        };
        let nodes = intent.plan.dag.node_weights();
        let nodes: HashMap<_, _> = nodes
            .filter(|node| node.recipe.kind != aenv_dsl::Kind::Volume)
            .map(|node| (node.recipe.name.as_str(), node))
            .collect();
        let is_whole_file = intent.options.targets.is_empty();
        let is_mended = |name: &str, attempt: &Attempt| match nodes.get(name) {
            Some(node) => node.action == Action::Keep || node.is_deferred(),
            None => is_whole_file && is_ours(&attempt.facts),
        };
        let mended = {
            let mut state = board.state.lock();
            state.pending.retain(|name, pending| {
                !(nodes.contains_key(name.as_str()) || is_whole_file && is_ours(&pending.facts))
            });
            for (name, node) in &nodes {
                if node.action != Action::Keep && !node.is_deferred() && intent.file.is_some() {
                    let written_in = intent.written_in(node.recipe.place);
                    let pending = Pending {
                        facts: Arc::new(Facts::of(&node.recipe, intent.file.clone(), written_in)),
                        since: Utc::now(),
                        skipped: None,
                    };
                    state.pending.insert((*name).to_owned(), Arc::new(pending));
                }
            }
            let failures = state.attempts.iter().filter(|(_, attempt)| {
                matches!(attempt.stage, Stage::Failed | Stage::Cancelled) && !attempt.on_first_use
            });
            let mended = failures.filter(|(name, attempt)| is_mended(name, attempt));
            mended.map(|(name, _)| name.clone()).collect()
        };
        self.forget_attempts(project, mended).await
    }

    pub(crate) fn note_skipped(&self, project: &Project, name: &str, reason: &str) {
        if let Some(pending) = self.board(project).state.lock().pending.get_mut(name) {
            *pending = Arc::new(Pending {
                facts: pending.facts.clone(),
                since: Utc::now(),
                skipped: Some(reason.to_owned()),
            });
        }
        self.announce(project, Topic::Names);
    }

    /// For a file that is destroyed.
    pub(crate) async fn forget_attempts_of(&self, project: &Project, file: &str) -> Result<()> {
        let board = self.loaded_board(project).await?;
        let is_ours = |facts: &Facts| facts.file.as_deref() == Some(file);
        let names = {
            let mut state = board.state.lock();
            state.pending.retain(|_, pending| !is_ours(&pending.facts));
            let attempts = state.attempts.iter();
            let ours = attempts.filter(|(_, attempt)| is_ours(&attempt.facts));
            ours.map(|(name, _)| name.clone()).collect()
        };
        self.forget_attempts(project, names).await
    }

    /// Forgets the builds of names that are gone.
    pub(crate) async fn trim_attempts(&self, project: &Project) -> Result<()> {
        let board = self.loaded_board(project).await?;
        let entries = self.control().names.list(project);
        let names: HashSet<_> = entries.iter().map(|entry| entry.name()).collect();
        let gone = {
            let state = board.state.lock();
            let gone = state.attempts.iter().filter(|(name, attempt)| {
                !names.contains(name.as_str()) && !attempt.is_current(None, &attempt.facts)
            });
            gone.map(|(name, _)| name.clone()).collect()
        };
        self.forget_attempts(project, gone).await
    }

    pub(crate) async fn forget_attempts(
        &self,
        project: &Project,
        mut names: Vec<String>,
    ) -> Result<()> {
        let board = self.loaded_board(project).await?;
        {
            let mut state = board.state.lock();
            names.retain(|name| {
                state.live.remove(name);
                state.attempts.remove(name).is_some()
            });
        }
        self.announce(project, Topic::Names);
        self.records(project, Space::Attempt).delete(&names).await?;
        self.records(project, Space::Build).delete(&names).await
    }
}
