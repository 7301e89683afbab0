//! What the API says of names, their builds and jobs.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::wire::{ChildResult, ChildStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NameKind {
    Template,
    Group,
    Snapshot,
    Pool,
    /// One that keeps its children running.
    Fork,
    Job,
}

/// A dataset has the first of these that one of its names has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NameState {
    /// A job.
    Running,
    Building,
    /// Its last build failed, or no child of a job succeeded.
    Failed,
    /// For its turn in an apply.
    Waiting,
    Cancelled,
    /// An apply did not get to it.
    Skipped,
    Lazy,
    Ready,
}

pub type Counts = BTreeMap<NameState, usize>;

/// A name, or all that one statement of an `each` declares.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NameView {
    /// A dataset's has a `*` where its names differ.
    pub name: String,
    pub kind: NameKind,
    pub state: NameState,
    /// The step that it is at, why it failed or was skipped, or how many of a fork's children are gone.
    pub note: Option<String>,
    /// Whether it stands for a snapshot. If its last build failed, that is the one from before.
    pub is_built: bool,
    pub from: Option<String>,
    pub file: Option<String>,
    pub updated_at: DateTime<Utc>,
    /// Of its last build or run.
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub scores: Option<Scores>,
    /// The dataset that it is of.
    pub dataset: Option<String>,
    /// Present for a dataset.
    pub members: Option<Counts>,
    /// How many ancestors it has, where names are listed as a tree.
    pub depth: u32,
}

#[derive(Clone, Debug, Default)]
pub struct NameQuery {
    /// Each word must be in the name, in any case. `*` parts words too.
    pub search: String,
    /// Any, if empty.
    pub states: Vec<NameState>,
    pub kind: Option<NameKind>,
    pub dataset: Option<String>,
    pub from: Option<String>,
    pub newest_first: bool,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamePage {
    /// Rows on all pages.
    pub total: usize,
    /// Of the names that match, whatever states were asked for.
    pub counts: Counts,
    pub rows: Vec<NameView>,
}

/// How the children of a job have done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scores {
    pub total: u32,
    pub ok: u32,
    pub failed: u32,
    pub unscored: u32,
    /// Those that have a score, which the three below are of.
    pub scored: u32,
    pub lowest: Option<f64>,
    pub highest: Option<f64>,
    pub mean: Option<f64>,
}

impl Scores {
    pub(crate) fn of<'a>(total: u32, results: impl IntoIterator<Item = &'a ChildResult>) -> Self {
        let mut scores = Self {
            total,
            ..Self::default()
        };
        results.into_iter().for_each(|result| scores.count(result));
        scores
    }

    pub(crate) fn count(&mut self, result: &ChildResult) {
        let is = |status| u32::from(result.status == status);
        self.add(Self {
            total: 0,
            ok: is(ChildStatus::Ok),
            failed: is(ChildStatus::Failed),
            unscored: is(ChildStatus::Unscored),
            scored: result.score.is_some().into(),
            lowest: result.score,
            highest: result.score,
            mean: result.score,
        });
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.total = self.total.saturating_add(other.total);
        self.ok += other.ok;
        self.failed += other.failed;
        self.unscored += other.unscored;
        self.scored += other.scored;
        self.lowest = self.lowest.into_iter().chain(other.lowest).reduce(f64::min);
        self.highest = (self.highest.into_iter().chain(other.highest)).reduce(f64::max);
        if let Some(mean) = other.mean {
            let share = f64::from(other.scored) / f64::from(self.scored);
            self.mean = Some(self.mean.unwrap_or(0.0) * (1.0 - share) + mean * share);
        }
    }

    pub(crate) fn has_failed(self) -> bool {
        self.total > 0 && self.failed + self.unscored >= self.total
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NameDetail {
    #[serde(flatten)]
    pub view: NameView,
    /// The names that it comes from, the first of them first.
    pub ancestors: Vec<String>,
    /// Absent if none has been recorded.
    pub build: Option<Build>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    pub steps: Vec<BuildStep>,
    pub failure: Option<Failure>,
    /// The number of the first of `lines`, from 0. Earlier ones were not asked for, or are no longer kept.
    pub first_line: usize,
    /// With secrets masked. A guest wrote them, so they may hold control characters.
    pub lines: std::collections::VecDeque<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildStep {
    pub text: String,
    pub cached: bool,
    pub started_at: DateTime<Utc>,
    /// Absent while it runs.
    pub millis: Option<u64>,
    /// The number of the first line of its output.
    pub line: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub exit_code: Option<i32>,
    /// The end of the failed command's.
    pub output: String,
    /// As `file:line`.
    pub place: Option<String>,
}

/// One job of a search, in which each job starts from the best children of the one before.
#[derive(Clone, Debug, Serialize)]
pub struct Round {
    pub job: String,
    pub state: NameState,
    pub scores: Scores,
    /// A name that it comes from has been made again since it ran.
    pub is_outdated: bool,
    /// Which end is picked from it, or else from the round before. Absent if both are.
    pub best: Option<aenv_dsl::Pick>,
    pub median: Option<f64>,
    pub histogram: Vec<Bin>,
    /// Those that were picked, and then the best of the others, by index.
    pub children: Vec<ChildView>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Bin {
    pub from: f64,
    pub to: f64,
    pub count: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct ChildView {
    pub index: u32,
    /// `running`, or a result's status.
    pub status: String,
    pub score: Option<f64>,
    /// Its index in the round before.
    pub parent: Option<u32>,
    /// The names that start from it.
    pub picked_by: Vec<String>,
    pub millis: u64,
    pub timed_out: bool,
    pub error: Option<String>,
    /// While it runs.
    pub sandbox: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChildOrder {
    #[default]
    Index,
    Highest,
    Lowest,
    Slowest,
}

#[derive(Clone, Debug, Serialize)]
pub struct ChildPage {
    pub total: usize,
    pub rows: Vec<ChildView>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ChildDetail {
    #[serde(flatten)]
    pub view: ChildView,
    /// The last lines.
    pub output: String,
    /// Absent while it runs.
    pub result: Option<ChildResult>,
    /// The first of the files that were collected, with those in folders.
    pub files: Vec<CollectedFile>,
    pub has_more_files: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct CollectedFile {
    pub path: String,
    pub bytes: u64,
}
