//! Indexes, manifests and configurations, in OCI's and Docker's spellings. Tools write `null` for whatever is empty,
//! and only the fields that we use are read, so that an oddity elsewhere refuses no image.

use std::collections::BTreeMap;

use aenv_model::Result;
use aenv_node_api::{HealthCheck, ImageConfig, ImageProcess};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Digest;
use crate::error::invalid;

pub const LARGEST_DOCUMENT: u64 = 8 << 20;

/// This machine's architecture, as OCI spells it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| invalid(format!("{what} is malformed: {error}")))
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: Option<String>,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn runs_here(&self) -> bool {
        ["", "linux"].contains(&&*self.os) && ["", architecture()].contains(&&*self.architecture)
    }
}

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// The entry of an index that runs here. Among variants, the oldest asks the least of the processor.
pub fn for_this_machine(entries: &[Descriptor]) -> Result<&Descriptor> {
    let usable = entries
        .iter()
        .filter(|entry| entry.platform.as_ref().is_none_or(Platform::runs_here));
    let best = usable.min_by_key(|entry| {
        (
            entry.platform.is_none(),
            entry.platform.as_ref().map(|it| &it.variant),
        )
    });
    best.ok_or_else(|| {
        let platforms = entries
            .iter()
            .filter_map(|entry| entry.platform.as_ref())
            .filter(|it| it.os != "unknown");
        let offered: Vec<_> = platforms
            .map(|it| format!("{}/{}", it.os, it.architecture))
            .collect();
        invalid(format!(
            "it has no image for linux/{}, only for [{}]",
            architecture(),
            offered.join(", ")
        ))
    })
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: RootFilesystem,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    // An image whose command is never run must not be refused for the form of these.
    #[serde(default)]
    entrypoint: Value,
    #[serde(default)]
    cmd: Value,
    #[serde(default)]
    shell: Value,
    #[serde(default)]
    healthcheck: Value,
}

impl Process {
    fn health_check(&self) -> HealthCheck {
        let check = &self.healthcheck;
        let test = match words(&check["Test"]).split_first() {
            Some((form, argv)) if form == "CMD" => argv.to_vec(),
            Some((form, script)) if form == "CMD-SHELL" => match words(&self.shell) {
                shell if shell.is_empty() => {
                    [&["/bin/sh".to_owned(), "-c".to_owned()], script].concat()
                }
                shell => [&shell, script].concat(),
            },
            _ => Vec::new(),
        };
        let millis = |key| check[key].as_u64().unwrap_or(0).div_ceil(1_000_000);
        HealthCheck {
            test,
            interval_ms: millis("Interval"),
            timeout_ms: millis("Timeout"),
            start_period_ms: millis("StartPeriod"),
            retries: check["Retries"].as_u64().unwrap_or(0),
        }
    }
}

/// Docker takes a lone string for a list of one.
fn words(value: &Value) -> Vec<String> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items
        .iter()
        .filter_map(Value::as_str)
        .map(str::to_owned)
        .collect()
}

#[derive(Deserialize)]
struct RootFilesystem {
    diff_ids: Option<Vec<Digest>>,
}

/// What an image says about its commands, and the digests of its uncompressed layers.
pub fn read_configuration(bytes: &[u8], layers: usize) -> Result<(ImageConfig, Vec<Digest>)> {
    let Configuration {
        platform,
        config,
        rootfs,
    } = parse(bytes, "its configuration")?;
    if !platform.runs_here() {
        let Platform {
            os,
            architecture: theirs,
            ..
        } = platform;
        return Err(invalid(format!(
            "it is built for {os}/{theirs}, and this machine is linux/{}",
            architecture()
        )));
    }
    let diff_ids = rootfs.diff_ids.unwrap_or_default();
    if diff_ids.len() != layers {
        return Err(invalid(format!(
            "it has {layers} layers, but its configuration lists {}",
            diff_ids.len()
        )));
    }
    let process = config.unwrap_or_default();
    let variables = process
        .env
        .iter()
        .flatten()
        .filter_map(|variable| variable.split_once('='));
    let config = ImageConfig {
        process: Some(ImageProcess {
            entrypoint: words(&process.entrypoint),
            cmd: words(&process.cmd),
            health: process.health_check(),
        }),
        env: variables
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        user: process.user.filter(|user| !user.is_empty()),
        workdir: process
            .working_dir
            .filter(|directory| !directory.is_empty()),
    };
    Ok((config, diff_ids))
}
