//! What a client and the server say to each other about files.
//!
//! | Route | Body | Answer |
//! |---|---|---|
//! | `POST /aenv/v1/plan` | [`Request`] | a list of [`Change`] |
//! | `POST /aenv/v1/blobs/missing` | [`Blobs`] | the [`Blobs`] that the server lacks |
//! | `PUT /aenv/v1/blobs/{digest}?project=` | the bytes | 204 |
//! | `POST /aenv/v1/apply` | [`Request`] | an [`Event`] a line; hanging up cancels |
//! | `POST /aenv/v1/destroy` | [`Destroy`] | a list of [`Change`] |
//! | `GET /aenv/v1/results/{name}?project=` | | a list of [`ChildResult`] |
//! | `GET /aenv/v1/jobs/{pattern}?project=` | | a list of [`JobResults`] |
//! | `GET /aenv/v1/results/{name}/files?project=` | | a tar of folders and plain files, each under its child's index |
//!
//! A refusal is `{code, message}`, with a `place` if the file is at fault.

use std::collections::BTreeMap;

use aenv_dsl::{Kind, Spec};
use aenv_model::Error;
use serde::{Deserialize, Serialize};

use crate::Digest;

/// A file, as the server needs it. [`crate::client::prepare`] makes one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub spec: Spec,
    /// The blob that stands for each path in `spec`. The server uses those paths only to look here.
    #[serde(default)]
    pub contents: BTreeMap<String, Digest>,
    #[serde(default)]
    pub options: Options,
    #[serde(default)]
    pub secrets: Secrets,
    #[serde(default)]
    pub checkout: Option<Checkout>,
}

/// What a file under version control is known by in every checkout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkout {
    /// Such as `example.com/team/envs`.
    pub repository: String,
    /// From the repository's root.
    pub path: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Take over names that belong to another file, or to none.
    pub adopt: bool,
    /// Remove what the file no longer declares.
    pub prune: bool,
    /// With `prune`, volumes too.
    pub delete_volumes: bool,
    /// Ask registries and Debian's mirror what they have now.
    pub refresh: bool,
    /// After a failure, carry on with what does not depend on it.
    pub keep_going: bool,
    /// How many children of all the jobs may work at once.
    pub parallel: Option<std::num::NonZeroU32>,
    /// Only these names, or what these patterns match, and what they depend on.
    pub targets: Vec<String>,
    /// Run these again although nothing changed.
    pub rerun: Vec<String>,
    /// For an apply that carries on from one that was cut short: what that one's [`Event::Resumable`] said.
    pub reruns_planned: BTreeMap<String, u32>,
    /// The names belong to no file, as after `aenv pull` or `aenv build`.
    pub unowned: bool,
}

/// Values by name. They live only as long as their request.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets(pub BTreeMap<String, String>);

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Blobs {
    /// The project that the file names.
    #[serde(default)]
    pub project: Option<String>,
    pub digests: Vec<Digest>,
}

/// Removes everything that a file owns, whether or not it still declares it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Destroy {
    /// [`Spec::file`].
    pub file: String,
    #[serde(default)]
    pub checkout: Option<Checkout>,
    #[serde(default)]
    pub project: Option<String>,
    #[serde(default)]
    pub delete_volumes: bool,
}

/// One line of a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub kind: Kind,
    pub name: String,
    pub action: Action,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Keep,
    /// Done only with [`Options::prune`].
    Remove,
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Keep => "keep",
            Self::Remove => "remove",
        })
    }
}

/// The progress of an apply. `Plan` comes first and `Done` last. Kept nodes have no events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Plan {
        changes: Vec<Change>,
    },
    /// If this apply is cut short, another server may take over, and the same request carries it on.
    Resumable {
        /// The run that each name of `rerun` is to reach.
        reruns: BTreeMap<String, u32>,
    },
    /// These many lazy nodes were recorded. They have no other events.
    Declared {
        count: usize,
    },
    Started {
        kind: Kind,
        name: String,
    },
    /// What the node is doing now, such as `step 2/5: run "make"`.
    Step {
        name: String,
        text: String,
        cached: bool,
    },
    /// A line of output, with secrets masked. A guest wrote it, so it may hold control characters.
    Output {
        name: String,
        line: String,
    },
    /// A child of a job has finished, and so have `finished` of the `total`.
    Child {
        name: String,
        result: ChildResult,
        finished: u32,
        total: u32,
    },
    Finished {
        kind: Kind,
        name: String,
        action: Action,
        millis: u64,
    },
    Failed {
        kind: Kind,
        name: String,
        /// Its place is in the Spec that was sent.
        failure: Error,
    },
    /// Not tried, because of a failure.
    Skipped {
        kind: Kind,
        name: String,
        reason: String,
    },
    /// Sent when nothing else has been for a few seconds.
    Alive,
    Done {
        summary: Summary,
    },
    /// From a newer server.
    #[serde(other)]
    Unknown,
}

/// Counts of nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub created: usize,
    pub updated: usize,
    pub kept: usize,
    pub removed: usize,
    /// No longer declared, but left for want of `prune` or `delete_volumes`.
    pub undeclared: usize,
    pub failed: usize,
    pub skipped: usize,
    /// The server is stopping.
    pub cancelled: bool,
}

impl Summary {
    pub fn succeeded(&self) -> bool {
        self.failed == 0 && self.skipped == 0 && !self.cancelled
    }
}

/// One of the jobs that a pattern matches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResults {
    pub job: String,
    pub labels: BTreeMap<String, String>,
    /// How many children have no result, because the host failed or the run was cut short.
    pub unfinished: u32,
    /// Its file has changed it or dropped it since these children ran.
    #[serde(default)]
    pub is_outdated: bool,
    pub children: Vec<ChildResult>,
}

/// How one child of a job ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChildResult {
    /// From 0, across the whole job: the children of the best parent come first.
    pub index: u32,
    pub status: ChildStatus,
    pub score: Option<f64>,
    /// All the numbers, if `score` printed an object.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, f64>,
    /// A step was ended for its timeout, and the child was graded all the same.
    #[serde(default)]
    pub timed_out: bool,
    /// The tries that the host spoiled. They are not among `attempts`.
    #[serde(default)]
    pub host_failures: u32,
    /// The index of its parent, in the job that it was picked from.
    pub parent: Option<u32>,
    pub seed: u64,
    pub attempts: u32,
    pub millis: u64,
    /// Of the command that failed.
    pub exit_code: Option<i32>,
    /// Why it failed or has no score.
    pub error: Option<String>,
    /// The end of its last step's output, or of the command that failed.
    pub output: String,
    /// What was collected, as named under its index.
    pub files: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChildStatus {
    Ok,
    Failed,
    /// Its steps succeeded, but the last line of `score` is not a number.
    Unscored,
}

impl std::fmt::Display for ChildStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Unscored => "unscored",
        })
    }
}

impl ChildResult {
    /// Of a child that has not succeeded yet.
    pub(crate) fn new(index: u32, parent: Option<u32>, seed: u64) -> Self {
        Self {
            index,
            status: ChildStatus::Failed,
            score: None,
            scores: BTreeMap::new(),
            timed_out: false,
            host_failures: 0,
            parent,
            seed,
            attempts: 0,
            millis: 0,
            exit_code: None,
            error: None,
            output: String::new(),
            files: Vec::new(),
        }
    }
}
