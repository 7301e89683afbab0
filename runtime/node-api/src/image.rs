use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{SandboxId, SnapshotId, SnapshotInfo, Tenant};

/// Where a root filesystem comes from. Paths are the node's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ImageSource {
    Registry {
        reference: String,
        credentials: Option<Credentials>,
    },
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
    Debian {
        suite: String,
        packages: Vec<String>,
    },
    /// `context` is a tar file, already filtered by `.dockerignore`. `dockerfile` is the file's text.
    Dockerfile {
        dockerfile: String,
        context: PathBuf,
        args: BTreeMap<String, String>,
        target: Option<String>,
        /// Run every step again.
        no_cache: bool,
        #[serde(default)]
        secrets: BuildSecrets,
        /// Absent, the host's own builds it.
        #[serde(default)]
        builder: Option<Builder>,
    },
    /// Another source, fetched with no more than a tenant may use.
    ForTenant {
        tenant: Tenant,
        source: Box<ImageSource>,
    },
}

impl ImageSource {
    pub fn builder(&self) -> Option<&Builder> {
        match self {
            Self::Dockerfile { builder, .. } => builder.as_ref(),
            Self::ForTenant { source, .. } => source.builder(),
            _ => None,
        }
    }
}

/// A sandbox of this node's, in which Docker's engine is running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Builder {
    pub sandbox: SandboxId,
    pub bases: Vec<Base>,
}

/// An image that the engine must have under `tag`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    pub tag: String,
    pub source: ImageSource,
    pub digest: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildSecrets(pub BTreeMap<String, String>);

impl std::fmt::Debug for BuildSecrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials")
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImportImage {
    pub snapshot: SnapshotId,
    pub source: ImageSource,
    /// What `resolve_image` answered, so that a tag that has moved since does not matter.
    pub digest: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImportedImage {
    pub snapshot: SnapshotInfo,
    pub digest: String,
    pub config: ImageConfig,
}

/// What an image says about its commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageConfig {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Absent in what a release that did not read it has stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ImageProcess>,
}

/// What a container of an image runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageProcess {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub health: HealthCheck,
}

/// As in Docker, zero stands for the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthCheck {
    /// A program and its arguments. Empty if there is no check.
    pub test: Vec<String>,
    pub interval_ms: u64,
    pub timeout_ms: u64,
    pub start_period_ms: u64,
    pub retries: u64,
}
