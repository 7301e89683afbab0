//! The bodies that several of E2B's routes share.
//!
//! The Python SDK needs `pausedRetentionSeconds` and `expiresAt` even when null, and other absent values left out.

use std::collections::BTreeMap;

use aenv_control::{Egress, Ingress, OnTimeout};
use aenv_model::{NetworkRules, Rule};
use aenv_node_api::State;
use aenv_wire::ENVD_VERSION;
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};

/// E2B has no way to say that a sandbox never times out.
const NEVER: TimeDelta = TimeDelta::days(36_500);

/// Fields that a body has beyond those that are understood.
pub(super) type Others = BTreeMap<String, Value>;

/// Refuses what would otherwise be ignored. Null and empty values ask for nothing.
pub(super) fn refuse(others: &Others) -> ApiResult<()> {
    fn is_empty(value: &Value) -> bool {
        match value {
            Value::Null => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            _ => false,
        }
    }
    let Some((field, _)) = others
        .iter()
        .find(|(field, value)| !is_empty(value) || *field == "mcp" && !value.is_null())
    else {
        return Ok(());
    };
    let feature = match field.as_str() {
        "mcp" => "the MCP gateway",
        "iam" => "workload identity",
        "egressProxy" => "an egress proxy",
        "rules" => "per-domain rules",
        "dnsServers" => "choosing DNS servers",
        "httpsPorts" => "ports that serve HTTPS",
        _ => "this field",
    };
    Err(ApiError::bad_request(format!(
        "aenv does not support {feature}: leave out {field:?}"
    )))
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SandboxNetwork {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Others,
}

impl SandboxNetwork {
    /// Absent if the request says nothing about outbound traffic.
    pub(super) fn egress(&self, internet_access: Option<bool>) -> ApiResult<Option<Egress>> {
        let allow = self.allow_out.clone().unwrap_or_default();
        let deny = self.deny_out.clone().unwrap_or_default();
        // Older SDKs say `true` on every create, which must not undo what a snapshot inherited.
        let says_something =
            self.allow_out.is_some() || self.deny_out.is_some() || internet_access == Some(false);
        Ok(says_something.then_some(Egress {
            rules: NetworkRules::parse(&allow, &deny)?,
            internet_access,
        }))
    }

    pub(super) fn ingress(&self) -> ApiResult<Ingress> {
        refuse(&self.others)?;
        if self.expose_localhost_ports == Some(false) {
            return Err(ApiError::bad_request(
                "aenv does not support hiding localhost ports: set allowPublicTraffic to false instead",
            ));
        }
        let host_mask = self
            .mask_request_host
            .clone()
            .filter(|mask| !mask.is_empty());
        if host_mask.as_ref().is_some_and(|mask| {
            mask.replace("${PORT}", "1")
                .parse::<http::uri::Authority>()
                .is_err()
        }) {
            return Err(ApiError::bad_request(
                "maskRequestHost must be a host, such as localhost:${PORT}",
            ));
        }
        Ok(Ingress {
            private: self.allow_public_traffic == Some(false),
            host_mask,
        })
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct SandboxVolumeMount {
    pub name: String,
    pub path: String,
}

/// What a client needs to talk to a sandbox.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Sandbox {
    #[serde(flatten)]
    common: SandboxCommon,
    envd_access_token: String,
    /// Always given, since the code interpreter's port needs it even when other ports are public.
    traffic_access_token: String,
}

impl Sandbox {
    pub(super) fn new(sandbox: &aenv_control::Sandbox, domain: &str) -> Self {
        Self {
            common: SandboxCommon::new(sandbox, domain),
            envd_access_token: sandbox.access_token.clone(),
            traffic_access_token: sandbox.traffic_token.clone(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxCommon {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: &'static str,
    alias: String,
    domain: String,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
}

impl SandboxCommon {
    fn new(sandbox: &aenv_control::Sandbox, domain: &str) -> Self {
        Self {
            template_id: sandbox.template_id.clone(),
            sandbox_id: sandbox.id.to_string(),
            client_id: "aenv",
            envd_version: ENVD_VERSION,
            alias: sandbox.template.clone(),
            domain: domain.to_owned(),
            cpu_count: sandbox.profile.machine.cpus,
            memory_mb: sandbox.profile.machine.memory_mib,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum SandboxState {
    Running,
    Paused,
}

impl SandboxState {
    /// Absent for a sandbox that E2B's clients are not to see.
    pub(super) fn of(sandbox: &aenv_control::Sandbox) -> Option<Self> {
        match sandbox.state() {
            State::Creating | State::Stopped => None,
            State::Pausing | State::Paused => Some(Self::Paused),
            State::Running | State::Resuming | State::Snapshotting | State::Forking => {
                Some(Self::Running)
            }
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxLifecycle {
    /// `kill` or `pause`.
    on_timeout: &'static str,
    auto_resume: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SandboxInfo {
    #[serde(flatten)]
    common: SandboxCommon,
    started_at: DateTime<Utc>,
    end_at: DateTime<Utc>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    state: SandboxState,
    paused_retention_seconds: Option<u64>,
    expires_at: Option<DateTime<Utc>>,
    metadata: BTreeMap<String, String>,
    volume_mounts: Vec<SandboxVolumeMount>,
    lifecycle: SandboxLifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<SandboxNetwork>,
    /// `full` or `filesystem`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
    /// Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
}

impl SandboxInfo {
    pub(super) fn new(sandbox: &aenv_control::Sandbox, state: SandboxState, domain: &str) -> Self {
        let rules = &sandbox.profile.network.requested;
        let ingress = &sandbox.ingress;
        let listed = |rules: &[Rule]| {
            (!rules.is_empty()).then(|| rules.iter().map(Rule::to_string).collect())
        };
        let network = (*rules != Default::default() || *ingress != Ingress::default()).then(|| {
            SandboxNetwork {
                allow_out: listed(&rules.allow),
                deny_out: listed(&rules.deny),
                allow_public_traffic: Some(!ingress.private),
                mask_request_host: ingress.host_mask.clone(),
                ..SandboxNetwork::default()
            }
        });
        let mounts = sandbox.profile.mounts.iter();
        let paused_at = sandbox.halted_at.filter(|_| !sandbox.wakes_on_use);
        Self {
            common: SandboxCommon::new(sandbox, domain),
            started_at: sandbox.started_at,
            end_at: paused_at
                .or(sandbox.ends_at)
                .unwrap_or(sandbox.started_at + NEVER),
            disk_size_mb: sandbox.profile.machine.disk_mib,
            state,
            paused_retention_seconds: sandbox.lifecycle.retention,
            expires_at: sandbox.expires_at(),
            metadata: sandbox.labels.clone(),
            volume_mounts: mounts
                .map(|mount| SandboxVolumeMount {
                    name: mount.volume.clone(),
                    path: mount.path.clone(),
                })
                .collect(),
            lifecycle: SandboxLifecycle {
                on_timeout: if sandbox.lifecycle.on_timeout == OnTimeout::Kill {
                    "kill"
                } else {
                    "pause"
                },
                auto_resume: sandbox.lifecycle.auto_resume,
            },
            allow_internet_access: sandbox.internet_access,
            network,
            pause_mode: (sandbox.state() == State::Paused).then_some(if sandbox.has_memory() {
                "full"
            } else {
                "filesystem"
            }),
            envd_access_token: None,
        }
    }
}
