use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct ImagesConfig {
    /// The command that reaches [`convert_main`](crate::convert_main), such as `aenv internal convert`.
    pub helper: Vec<OsString>,
    /// Where Debian bootstraps are kept. Several homes may share it.
    pub cache_dir: PathBuf,
    /// The URL of a Debian mirror, in place of mmdebstrap's default.
    pub debian_mirror: Option<String>,
    /// `unix://PATH` or `tcp://HOST:PORT` of a BuildKit daemon. With neither this nor `docker_host`, Dockerfiles
    /// are built in a sandbox.
    pub buildkit_host: Option<String>,
    /// `unix://PATH` or `tcp://HOST:PORT` of a Docker engine, whose BuildKit is used when `buildkit_host` is not set.
    pub docker_host: Option<String>,
    pub registry: RegistryConfig,
    /// The registries whose overlaybd images are trusted to hold sound filesystems.
    pub overlaybd_registries: Vec<String>,
    pub object_store: Option<ObjectStoreConfig>,
    /// The most that the cache of remote layers may take on disk.
    pub cache_bytes: u64,
}

/// What it leaves open comes from the `AWS_*` variables. It has no `Debug`, as it may hold a key.
#[derive(Clone, Serialize, Deserialize)]
pub struct ObjectStoreConfig {
    /// `s3://BUCKET/PREFIX`
    pub url: String,
    /// The URL of a server other than Amazon's, perhaps with `KEY:SECRET@`.
    pub endpoint: Option<String>,
}

impl ImagesConfig {
    pub fn has_host_builder(&self) -> bool {
        self.buildkit_host.is_some() || self.docker_host.is_some()
    }

    /// The defaults, with Docker's `DOCKER_CONFIG` honoured.
    pub fn new(helper: Vec<OsString>) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let docker_dir = variable("DOCKER_CONFIG")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".docker")));
        Self {
            helper,
            cache_dir: "/var/cache/aenv".into(),
            debian_mirror: None,
            buildkit_host: None,
            docker_host: None,
            registry: RegistryConfig {
                docker_config: docker_dir.map(|directory| directory.join("config.json")),
                ..RegistryConfig::default()
            },
            overlaybd_registries: Vec::new(),
            object_store: None,
            cache_bytes: 20 << 30,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegistryConfig {
    /// For a registry's name (`docker.io`), the URLs to try before it, in order.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// Registries (`host:port`) that speak plain HTTP. Those on loopback need no entry.
    pub plain_http: Vec<String>,
    /// PEM files of authorities to trust beside the system's.
    pub ca_files: Vec<PathBuf>,
    /// Docker's `config.json`, for credentials and credential helpers.
    pub docker_config: Option<PathBuf>,
    /// How long a registry or an object store may stay silent.
    pub timeout: Duration,
    /// Present while fetching for a tenant.
    #[serde(skip)]
    pub confinement: Option<crate::Confinement>,
}

impl Default for RegistryConfig {
    fn default() -> Self {
        Self {
            mirrors: BTreeMap::new(),
            plain_http: Vec::new(),
            ca_files: Vec::new(),
            docker_config: None,
            timeout: Duration::from_secs(30),
            confinement: None,
        }
    }
}
