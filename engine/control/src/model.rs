//! What a name stands for. These types are stored as JSON, so fields may be added but never renamed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aenv_model::{Grants, Machine, Mount, NetworkPolicy, Project, Result};
use aenv_node_api::{NodeInfo, SnapshotId, VolumeId};
use aenv_wire::init::{Defaults, Hook};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// The tag that a bare name stands for.
pub const DEFAULT_TAG: &str = "default";

pub type Labels = BTreeMap<String, String>;

/// How the sandboxes of a snapshot run. Descendants inherit it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub machine: Machine,
    /// `isolation "vm"`: refused on a node that runs containers.
    pub require_vm: bool,
    /// The environment, user and working directory of new commands.
    pub defaults: Defaults,
    pub on_fork: Vec<Hook>,
    /// How many of those, from the first, may fail: the processes that they were written for have been dropped.
    pub optional_on_fork: usize,
    /// A file fills in `declared`. `requested` comes from the sandbox that a snapshot was taken of.
    pub network: NetworkPolicy,
    /// The grants that its declared rules rest on.
    #[serde(skip_serializing_if = "Grants::is_empty")]
    pub needs: Grants,
    pub timeouts: Timeouts,
    pub mounts: Vec<Mount<String>>,
    pub labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<DeclaredUpstream>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeclaredUpstream {
    pub upstream: aenv_model::Upstream,
    /// The host then connects only where the project's grants allow.
    pub by_project: bool,
}

impl Profile {
    pub fn check_isolation(&self, node: &NodeInfo) -> Result<()> {
        if self.require_vm {
            crate::require_vm(node, "the template")
        } else {
            Ok(())
        }
    }

    /// For a sandbox that boots from the files of one that had processes.
    pub(crate) fn drop_processes(&mut self) {
        self.optional_on_fork = self.on_fork.len();
    }
}

/// Seconds, counted from the claim or the last resume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeouts {
    /// For a request that names none.
    pub default: Option<u64>,
    /// No request extends a sandbox past this.
    pub max: Option<u64>,
    /// A sandbox with no open request for this long has timed out.
    pub idle: Option<u64>,
}

/// Everything needed to start a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub snapshot: SnapshotId,
    pub profile: Profile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Template,
    Snapshot,
    Pool,
    /// Control only keeps the name: nothing starts from it.
    Fork,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Template => "template",
            Self::Snapshot => "snapshot",
            Self::Pool => "pool",
            Self::Fork => "fork",
        })
    }
}

/// What a caller says that a name is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub kind: Kind,
    /// The file that declares it. Absent for a name made through the API.
    pub file: Option<String>,
    /// Whatever the builder needs to plan and build it, on first use if it has no version yet. Control never reads it.
    pub declaration: Option<Arc<str>>,
    /// Present exactly for a pool.
    pub pool: Option<PoolSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolSpec {
    /// The name that the pool is of. Sandboxes made from that name count as the pool's.
    pub from: String,
    pub warm: u32,
    /// The most sandboxes out at once.
    pub max: Option<u32>,
}

/// A name in the catalog. Templates, snapshots, pools and forks share one namespace in a project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// E2B's template id. It lasts as long as the name.
    pub id: String,
    pub definition: Definition,
    /// Oldest first.
    pub versions: Vec<Version>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.definition.name
    }

    /// What a tag or a version's id stands for: of the versions with that tag, the newest that is ready.
    pub fn target(&self, tag: &str) -> Option<&Target> {
        let mut versions = self
            .versions
            .iter()
            .rev()
            .filter(|version| version.is_called(tag));
        versions.find_map(|version| version.target.as_ref())
    }

    /// What the definition was built as. Absent until its first use, for one that is lazy.
    pub fn declared_target(&self) -> Option<&Target> {
        self.versions
            .iter()
            .rfind(|version| version.is_current_declaration())?
            .target
            .as_ref()
    }

    pub fn version(&self, id: &str) -> Option<&Version> {
        self.versions.iter().find(|version| version.id == id)
    }

    /// Each tag with the newest version that has it, finished or not.
    pub fn tags(&self) -> BTreeMap<&str, &Version> {
        self.versions
            .iter()
            .flat_map(|version| version.tags.iter().map(move |tag| (tag.as_str(), version)))
            .collect()
    }

    pub(crate) fn snapshots(&self) -> impl Iterator<Item = &SnapshotId> {
        self.versions
            .iter()
            .filter_map(|version| version.target.as_ref())
            .map(|target| &target.snapshot)
    }
}

impl Version {
    pub fn is_called(&self, tag_or_id: &str) -> bool {
        self.id == tag_or_id || self.tags.contains(tag_or_id)
    }

    pub fn is_current_declaration(&self) -> bool {
        self.is_declared && self.tags.contains(DEFAULT_TAG)
    }
}

/// One snapshot that a name stands for or once did, which E2B calls a build. Once it has a target, that never changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// A UUID.
    pub id: String,
    pub status: BuildStatus,
    pub tags: BTreeSet<String>,
    pub machine: Machine,
    /// Present once it is ready.
    pub target: Option<Target>,
    pub error: Option<String>,
    /// The sandbox that it is a snapshot of.
    pub sandbox: Option<String>,
    /// It came with the definition, and goes when it loses its last tag. Any other stays until `aenv gc`.
    #[serde(default)]
    pub is_declared: bool,
    pub created_at: DateTime<Utc>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

/// Volumes have a namespace of their own in a project.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub project: Project,
    pub name: String,
    /// The file that declares it.
    pub file: Option<String>,
    /// Authorises calls on its content.
    pub token: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Running at once: warm spares, builds and jobs' children too.
    pub sandboxes: Option<u32>,
    pub builds: Option<u32>,
}
