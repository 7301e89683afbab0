//! What a file declares, with every `var`, `each` and `include` expanded.
//!
//! A [`Spec`] crosses the network, so it is versioned and leaves out what is absent. Paths on the caller's side are
//! absolute and mean nothing to a remote server. A server must call [`Spec::validate`] on one that it receives.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use aenv_model::{Mount, NetworkRules, Place};
use serde::{Deserialize, Serialize};

use crate::Phrase;

mod group;
mod start;

pub use group::{After, Condition, Folder, Group, Service, main_service};
pub use start::{Health, ImageCommand, Program, Restart, Start, one_or_more_starts};

/// The format of [`Spec`]. It rises when an older server would misread a newer Spec.
pub const SPEC_VERSION: u32 = 3;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub version: u32,
    /// The canonical path of the file that was loaded. It owns every name here, those of its includes too.
    pub file: PathBuf,
    /// The files that [`Place::file`] and [`Row::file`] index. The first is `file`.
    pub files: Vec<PathBuf>,
    /// The items that [`Place::row`] indexes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<Row>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Project>,
    /// In the order written. Names are unique (volumes have a namespace of their own), and there is no cycle.
    /// A reference to a name that is not here is for the server to find.
    pub nodes: Vec<Node>,
    /// The volumes with `output=#true`: nothing runs again because their files have changed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub outputs: BTreeSet<String>,
}

/// One item of an `each`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// An index into [`Spec::files`]: the dataset, the folder of `dirs=`, or the file that holds `values`.
    pub file: u32,
    /// The item's line in a dataset, from 1. Zero for an item that has a `number` or a `name`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub line: u32,
    /// Its place in a Parquet file, a JSON array or a list, from 1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub number: u32,
    /// The value, or the folder's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The item of an enclosing `each`: an earlier index into [`Spec::rows`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Project {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Sandboxes alive at once.
    pub sandboxes: Option<u32>,
    /// Builds running at once.
    pub builds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// Passes [`crate::check_name`].
    pub name: String,
    pub place: Place,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Template(Box<Template>),
    Group(Box<Group>),
    Snapshot(Box<Snapshot>),
    Pool(Box<Pool>),
    Fork(Box<Fork>),
    Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Template,
    Group,
    Snapshot,
    Pool,
    Fork,
    Volume,
    /// No node is one. A plan shows a change of limits as this.
    Project,
}

/// A name, and where it was used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub source: Source,
    /// The `from` line.
    pub source_place: Place,
    /// Built on first use, not by `apply`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lazy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub machine: Machine,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build: Build,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// A registry reference.
    Image {
        reference: String,
    },
    /// `oci:DIR` or `oci:DIR:TAG`.
    OciLayout {
        directory: PathBuf,
        tag: Option<String>,
    },
    OciArchive {
        file: PathBuf,
    },
    DockerArchive {
        file: PathBuf,
    },
    /// The context defaults to the Dockerfile's folder.
    Dockerfile {
        dockerfile: PathBuf,
        context: PathBuf,
        args: BTreeMap<String, String>,
        target: Option<String>,
        /// The caller's variables that `RUN --mount=type=secret` may ask for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        secrets: Vec<String>,
    },
    /// The packages are sorted, without repeats.
    Debian {
        suite: String,
        packages: Vec<String>,
    },
    Template(Reference),
}

/// Absent parts are inherited, or the server's defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nesting: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    /// A microVM, never less.
    Vm,
    /// A container is enough, and so is a microVM.
    Container,
}

/// The work of a template, a snapshot or each child of a fork: the steps, then every `start`, then every `ready`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// Left running, and launched in this order.
    #[serde(
        rename = "start",
        with = "one_or_more_starts",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub starts: Vec<Start>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ready: Vec<Ready>,
    /// `build-network`: the policy of the steps. A fork has none, as its children follow `network`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkRules>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub action: Action,
    pub place: Place,
}

/// Paths in the sandbox may be relative, to the working directory so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Run {
        /// Shell text, exactly as written.
        command: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        timeout_secs: Option<u64>,
        /// Names of the caller's variables that this step alone sees. Only in a template or a service.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        secrets: Vec<String>,
    },
    Copy {
        /// A file or a folder of the caller's, which existed at load.
        source: PathBuf,
        /// As written: a last `/` is kept.
        destination: Phrase,
        /// Patterns as in `.dockerignore`, applied after that file's.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        exclude: Vec<String>,
    },
    Write {
        path: Phrase,
        text: String,
    },
    Env(BTreeMap<String, Phrase>),
    Workdir(Phrase),
    User(String),
    /// Paths or patterns in a child, to be copied to the sandbox that grades it.
    Take(Vec<Phrase>),
}

/// Shell text, exactly as written: `on-fork` or `score`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub command: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<u64>,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub probe: Probe,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_secs: Option<u64>,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// Something listens on this TCP port.
    Port(u16),
    /// This `http://` URL, as seen from inside the sandbox, answers with success.
    Http(String),
    /// This shell text exits with 0.
    Run(String),
    /// Compose's health check, or the image's.
    Health(Health),
}

/// How a node's sandboxes run. What is absent is inherited from its parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkRules>,
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Timeout,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount<Reference>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Run after the parent's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_fork: Vec<Command>,
    /// Each replaces one of its name that is inherited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<aenv_model::Upstream>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeout {
    /// A sandbox's life when its request names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_secs: Option<u64>,
    /// The most that a request may ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_secs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_secs: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pick {
    Highest,
    Lowest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub from: Reference,
    /// Set exactly when `from` is a fork, which then has a `score`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pick: Option<Pick>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lazy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build: Build,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// A template or a snapshot.
    pub from: Reference,
    pub warm: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    /// A template, a snapshot, a pool, or with `pick` a fork.
    pub from: Reference,
    /// Children of each parent.
    pub count: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// Set exactly when `from` is a fork, which then has a `score`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pick: Option<Pick>,
    /// How many of the picked children become parents. 1 unless written.
    pub keep: u32,
    /// Children at work at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parallel: Option<u32>,
    /// Further tries for a child that fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build: Build,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<Command>,
    /// The block of `score` or of `grade`: steps that come after the child is captured, and before the command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grading: Vec<Step>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grade: Option<Grade>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub collect: Vec<Collect>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
}

/// The grading and `score` happen in a sandbox of their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grade {
    /// Absent, that sandbox boots from the child's files.
    pub from: Option<Reference>,
    /// From that sandbox.
    pub collect: Vec<Collect>,
}

/// A file or folder to bring back from each child.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collect {
    pub path: Phrase,
    pub place: Place,
}

impl Source {
    pub fn template(&self) -> Option<&Reference> {
        match self {
            Self::Template(parent) => Some(parent),
            _ => None,
        }
    }
}

impl Fork {
    /// A job's children run and their results are recorded. Any other fork's children stay running.
    pub fn is_job(&self) -> bool {
        !self.build.steps.is_empty() || self.score.is_some() || !self.collect.is_empty()
    }
}

impl Node {
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Template(_) => Kind::Template,
            Body::Group(_) => Kind::Group,
            Body::Snapshot(_) => Kind::Snapshot,
            Body::Pool(_) => Kind::Pool,
            Body::Fork(_) => Kind::Fork,
            Body::Volume => Kind::Volume,
        }
    }

    /// The node that this one starts from. A group has none of its own.
    pub fn parent(&self) -> Option<&Reference> {
        match &self.body {
            Body::Template(template) => template.source.template(),
            Body::Snapshot(snapshot) => Some(&snapshot.from),
            Body::Pool(pool) => Some(&pool.from),
            Body::Fork(fork) => Some(&fork.from),
            Body::Group(_) | Body::Volume => None,
        }
    }

    /// With the templates that a group's services are from, and what a fork is graded in.
    pub fn parents(&self) -> impl Iterator<Item = &Reference> {
        let of_services = self
            .services()
            .iter()
            .filter_map(|service| service.source.template());
        self.parent()
            .into_iter()
            .chain(of_services)
            .chain(self.grader())
    }

    pub fn grader(&self) -> Option<&Reference> {
        match &self.body {
            Body::Fork(fork) => fork.grade.as_ref()?.from.as_ref(),
            _ => None,
        }
    }

    pub fn services(&self) -> &[Service] {
        match &self.body {
            Body::Group(group) => &group.services,
            _ => &[],
        }
    }

    /// A template's, or those of a group's services.
    pub fn sources(&self) -> impl Iterator<Item = (&Source, Place)> {
        let own = match &self.body {
            Body::Template(template) => Some((&template.source, template.source_place)),
            _ => None,
        };
        let of_services = self
            .services()
            .iter()
            .map(|service| (&service.source, service.source_place));
        own.into_iter().chain(of_services)
    }

    pub fn build(&self) -> Option<&Build> {
        match &self.body {
            Body::Template(template) => Some(&template.build),
            Body::Snapshot(snapshot) => Some(&snapshot.build),
            Body::Fork(fork) => Some(&fork.build),
            Body::Group(_) | Body::Pool(_) | Body::Volume => None,
        }
    }

    pub fn settings(&self) -> Option<&Settings> {
        match &self.body {
            Body::Template(template) => Some(&template.settings),
            Body::Group(group) => Some(&group.settings),
            Body::Snapshot(snapshot) => Some(&snapshot.settings),
            Body::Pool(pool) => Some(&pool.settings),
            Body::Fork(fork) => Some(&fork.settings),
            Body::Volume => None,
        }
    }

    pub fn steps(&self) -> &[Step] {
        self.build().map_or(&[], |build| &build.steps)
    }

    /// With those in the block of `score`, and those of services.
    pub fn all_steps(&self) -> impl Iterator<Item = &Step> {
        let grading = if let Body::Fork(fork) = &self.body {
            &fork.grading[..]
        } else {
            &[]
        };
        let of_services = self
            .services()
            .iter()
            .flat_map(|service| &service.build.steps);
        self.steps().iter().chain(grading).chain(of_services)
    }

    pub fn mounts(&self) -> &[Mount<Reference>] {
        self.settings().map_or(&[], |settings| &settings.mounts)
    }

    pub fn is_lazy(&self) -> bool {
        match &self.body {
            Body::Template(template) => template.lazy,
            Body::Group(group) => group.lazy,
            Body::Snapshot(snapshot) => snapshot.lazy,
            _ => false,
        }
    }
}

impl Kind {
    /// It is built from images and cached steps, and not on top of live processes.
    pub fn is_built_from_files(self) -> bool {
        matches!(self, Self::Template | Self::Group)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Template => "template",
            Self::Group => "group",
            Self::Snapshot => "snapshot",
            Self::Pool => "pool",
            Self::Fork => "fork",
            Self::Volume => "volume",
            Self::Project => "project",
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}
