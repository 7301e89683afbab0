//! The routes that make sandboxes.

use std::collections::BTreeMap;

use aenv_control::{Idempotency, Labels, Lifecycle, OnTimeout, Request};
use aenv_graph::Source;
use aenv_model::Mount;
use axum::extract::State;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::types::{Others, Sandbox, SandboxNetwork, SandboxVolumeMount, refuse};
use crate::App;
use crate::error::{ApiError, ApiResult, ErrorBody};
use crate::extract::{Caller, Domain, Id, Json};

/// Seconds, for a request and a template that name no timeout.
pub(super) const DEFAULT_TIMEOUT: u64 = 300;
const DEFAULT_FORK_TIMEOUT: u64 = 15;
/// What the SDKs send when their caller names no template.
const DEFAULT_TEMPLATE: &str = "base";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create))
        .routes(routes!(create_v1))
        .routes(routes!(fork))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    /// A name, `name:tag`, a template's id, a snapshot's, or an image in a registry.
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<SandboxNetwork>,
    volume_mounts: Option<Vec<SandboxVolumeMount>>,
    /// Every sandbox has a token, whatever this says.
    secure: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct AutoResume {
    enabled: bool,
}

impl NewSandbox {
    fn into_request(self, idempotency: Option<Idempotency>) -> ApiResult<Request> {
        refuse(&self.others)?;
        let network = self.network.unwrap_or_default();
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::PauseFiles,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        };
        let auto_resume = self.auto_resume.is_some_and(|resume| resume.enabled);
        let mounts = self.volume_mounts.into_iter().flatten();
        Ok(Request {
            timeout: self.timeout,
            fallback_timeout: Some(DEFAULT_TIMEOUT),
            env: self.env_vars.unwrap_or_default(),
            labels: self.metadata.unwrap_or_default(),
            cpus: self.cpu_count,
            memory_mib: self.memory_mb,
            mounts: mounts
                .map(|mount| Mount {
                    volume: mount.name,
                    path: mount.path,
                })
                .collect(),
            egress: network.egress(self.allow_internet_access)?,
            ingress: Some(network.ingress()?),
            lifecycle: Some(Lifecycle {
                on_timeout,
                auto_resume,
                retention: self.paused_retention_seconds,
                timeout: None,
            }),
            idempotency,
            ..Request::default()
        })
    }
}

/// Create a sandbox
#[utoipa::path(
    post, path = "/v2/sandboxes", tag = "sandboxes", request_body = NewSandbox,
    params(("Idempotency-Key" = Option<String>, Header, description = "A repeat returns the first call's sandbox")),
    responses((status = 201, body = Sandbox))
)]
async fn create(
    caller: Caller,
    State(app): State<App>,
    Domain(domain): Domain,
    headers: HeaderMap,
    Json(body): Json<NewSandbox>,
) -> ApiResult<(StatusCode, Json<Sandbox>)> {
    let idempotency = headers.get("idempotency-key").map(|key| {
        let key = key
            .to_str()
            .ok()
            .filter(|key| (1..=255).contains(&key.len()));
        let key = key.ok_or_else(|| {
            ApiError::bad_request("Idempotency-Key must be 1 to 255 ASCII characters")
        })?;
        let fingerprint = hex::encode(Sha256::digest(
            serde_json::to_vec(&body).unwrap_or_default(),
        ));
        ApiResult::Ok(Idempotency {
            key: key.to_owned(),
            fingerprint,
        })
    });
    let template = body.template_id.clone();
    let request = body.into_request(idempotency.transpose()?)?;
    let source = source(&app, &caller, &template, &request.labels).await?;
    let sandbox = app
        .control
        .starts
        .create(&caller.project, source.reference(), request)
        .await?;
    Ok((StatusCode::CREATED, Json(Sandbox::new(&sandbox, &domain))))
}

/// The template that the request names, or else the image in its metadata.
async fn source(
    app: &App,
    caller: &Caller,
    template: &str,
    metadata: &Labels,
) -> ApiResult<Source> {
    let project = &caller.project;
    let key = app.config.image_metadata_key.as_ref();
    let image = key
        .and_then(|key| metadata.get(key))
        .filter(|_| template == DEFAULT_TEMPLATE);
    Ok(match image {
        Some(image) => {
            app.images
                .source_of_image(project, caller.authority(), image)
                .await?
        }
        None => {
            app.images
                .source(project, caller.authority(), template)
                .await?
        }
    })
}

/// Create a sandbox, for older SDKs
#[utoipa::path(post, path = "/sandboxes", tag = "sandboxes", request_body = NewSandbox, responses((status = 201, body = Sandbox)))]
async fn create_v1(
    caller: Caller,
    app: State<App>,
    domain: Domain,
    headers: HeaderMap,
    body: Json<NewSandbox>,
) -> ApiResult<(StatusCode, Json<Sandbox>)> {
    create(caller, app, domain, headers, body).await
}

#[derive(Deserialize, ToSchema)]
struct SandboxFork {
    timeout: Option<u64>,
    count: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SandboxForkResult {
    Sandbox(Sandbox),
    Error(ErrorBody),
}

/// Fork a sandbox, which stays running or paused
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/fork", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = SandboxFork, responses((status = 201, body = [SandboxForkResult]))
)]
async fn fork(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Domain(domain): Domain,
    Json(body): Json<SandboxFork>,
) -> ApiResult<(StatusCode, Json<Vec<SandboxForkResult>>)> {
    refuse(&body.others)?;
    let request = Request {
        timeout: body.timeout,
        fallback_timeout: Some(DEFAULT_FORK_TIMEOUT),
        ..Request::default()
    };
    app.upstreams.close(&id);
    let children = app
        .control
        .starts
        .fork_sandbox(&caller.project, &id, body.count.unwrap_or(1), request)
        .await?;
    let results = children.into_iter().map(|child| match child {
        Ok(sandbox) => SandboxForkResult::Sandbox(Sandbox::new(&sandbox, &domain)),
        Err(error) => SandboxForkResult::Error(ApiError::from(error).body()),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}
