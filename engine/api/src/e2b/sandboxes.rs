//! The routes of one sandbox.

use std::time::Duration;

use aenv_control::{Connect, Egress};
use aenv_model::NetworkRules;
use aenv_node_api::{SandboxId, Usage};
use axum::body::Body;
use axum::extract::State;
use chrono::{DateTime, Utc};
use http::{StatusCode, Uri};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::create::DEFAULT_TIMEOUT;
use super::types::{Others, Sandbox, SandboxInfo, SandboxState, refuse};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Domain, Id, Json, Query};

const HEALTH_CHECK: Duration = Duration::from_secs(5);

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(info, kill))
        .routes(routes!(connect))
        .routes(routes!(connect_v1))
        .routes(routes!(resume))
        .routes(routes!(pause))
        .routes(routes!(set_timeout))
        .routes(routes!(set_network))
        .routes(routes!(set_retention))
        .routes(routes!(metrics))
}

/// Describe a sandbox
#[utoipa::path(
    get, path = "/sandboxes/{sandboxID}", tag = "sandboxes", params(("sandboxID" = String, Path)),
    responses((status = 200, body = SandboxInfo))
)]
async fn info(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Domain(domain): Domain,
) -> ApiResult<Json<SandboxInfo>> {
    let sandbox = app.control.sandboxes.get(&caller.project, &id)?;
    let Some(state) = SandboxState::of(&sandbox) else {
        let cause = sandbox
            .cause()
            .map(|cause| format!(": it stopped ({cause})"))
            .unwrap_or_default();
        return Err(ApiError::not_found(format!(
            "sandbox {id} was not found{cause}"
        )));
    };
    let mut info = SandboxInfo::new(&sandbox, state, &domain);
    info.envd_access_token = Some(sandbox.access_token.clone());
    Ok(Json(info))
}

/// Kill a sandbox
#[utoipa::path(
    delete, path = "/sandboxes/{sandboxID}", tag = "sandboxes", params(("sandboxID" = String, Path)),
    responses((status = 204))
)]
async fn kill(caller: Caller, State(app): State<App>, Id(id): Id) -> ApiResult<StatusCode> {
    app.control.sandboxes.kill(&caller.project, &id).await?;
    app.upstreams.close(&id);
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ConnectSandbox {
    timeout: Option<u64>,
    /// False starts a paused sandbox afresh from its files.
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

/// Connect to a sandbox, resuming it if it is paused
#[utoipa::path(
    post, path = "/v2/sandboxes/{sandboxID}/connect", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = ConnectSandbox,
    responses((status = 200, description = "It was running", body = Sandbox), (status = 201, description = "It was resumed", body = Sandbox))
)]
async fn connect(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Domain(domain): Domain,
    Json(body): Json<ConnectSandbox>,
) -> ApiResult<(StatusCode, Json<Sandbox>)> {
    refuse(&body.others)?;
    let declared = app
        .control
        .sandboxes
        .get(&caller.project, &id)?
        .profile
        .timeouts
        .default;
    let options = Connect {
        timeout: Some(body.timeout.or(declared).unwrap_or(DEFAULT_TIMEOUT)),
        boot: body.memory == Some(false),
        cpus: body.cpu_count,
        memory_mib: body.memory_mb,
    };
    let (sandbox, resumed) = app
        .control
        .sandboxes
        .connect(&caller.project, &id, options)
        .await?;
    Ok((
        if resumed {
            StatusCode::CREATED
        } else {
            StatusCode::OK
        },
        Json(Sandbox::new(&sandbox, &domain)),
    ))
}

/// Connect to a sandbox, for older SDKs
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/connect", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = ConnectSandbox, responses((status = 200, body = Sandbox), (status = 201, body = Sandbox))
)]
async fn connect_v1(
    caller: Caller,
    app: State<App>,
    id: Id,
    domain: Domain,
    body: Json<ConnectSandbox>,
) -> ApiResult<(StatusCode, Json<Sandbox>)> {
    connect(caller, app, id, domain, body).await
}

/// Resume a paused sandbox, for older SDKs
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/resume", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = ConnectSandbox, responses((status = 201, body = Sandbox))
)]
async fn resume(
    caller: Caller,
    app: State<App>,
    id: Id,
    domain: Domain,
    body: Json<ConnectSandbox>,
) -> ApiResult<(StatusCode, Json<Sandbox>)> {
    if app.control.sandboxes.get(&caller.project, &id.0)?.is_live() {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            format!("sandbox {} is already running", id.0),
        ));
    }
    Ok((
        StatusCode::CREATED,
        connect(caller, app, id, domain, body).await?.1,
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct PauseSandbox {
    /// False keeps only the files.
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

/// Pause a sandbox
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/pause", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = PauseSandbox, responses((status = 204), (status = 409, description = "It is already paused"))
)]
async fn pause(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<PauseSandbox>,
) -> ApiResult<StatusCode> {
    refuse(&body.others)?;
    let sandbox = app.control.sandboxes.get(&caller.project, &id)?;
    if body.require_healthy_guest == Some(true) && sandbox.is_live() && !is_healthy(&app, &id).await
    {
        let message = format!("envd in sandbox {id} does not answer, so it was not paused");
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    app.upstreams.close(&id);
    app.control
        .sandboxes
        .pause(&caller.project, &id, body.memory != Some(false))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn is_healthy(app: &App, id: &SandboxId) -> bool {
    let mut request = http::Request::new(Body::empty());
    *request.uri_mut() = Uri::from_static("/health");
    let response =
        tokio::time::timeout(HEALTH_CHECK, app.control.traffic.envd(id.clone(), request)).await;
    matches!(response, Ok(Ok(response)) if response.status().is_success())
}

#[derive(Deserialize, ToSchema)]
struct SandboxTimeout {
    /// Seconds from now.
    timeout: u64,
}

/// Move a sandbox's end, earlier or later
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/timeout", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = SandboxTimeout, responses((status = 204))
)]
async fn set_timeout(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<SandboxTimeout>,
) -> ApiResult<StatusCode> {
    app.control
        .sandboxes
        .set_timeout(&caller.project, &id, body.timeout)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxNetworkUpdate {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

/// Replace the outbound rules that requests have set
#[utoipa::path(
    put, path = "/sandboxes/{sandboxID}/network", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = SandboxNetworkUpdate, responses((status = 204))
)]
async fn set_network(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<SandboxNetworkUpdate>,
) -> ApiResult<StatusCode> {
    refuse(&body.others)?;
    let allow = body.allow_out.unwrap_or_default();
    let deny = body.deny_out.unwrap_or_default();
    let egress = Egress {
        rules: NetworkRules::parse(&allow, &deny)?,
        internet_access: body.allow_internet_access,
    };
    app.control
        .sandboxes
        .set_egress(&caller.project, &id, egress)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxRetention {
    /// Null keeps it for ever.
    paused_retention_seconds: Option<u64>,
}

/// Set how long a sandbox may stay paused
#[utoipa::path(
    put, path = "/sandboxes/{sandboxID}/paused-retention", tag = "sandboxes", params(("sandboxID" = String, Path)),
    request_body = SandboxRetention, responses((status = 204))
)]
async fn set_retention(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<SandboxRetention>,
) -> ApiResult<StatusCode> {
    app.control
        .sandboxes
        .set_retention(&caller.project, &id, body.paused_retention_seconds)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Unix seconds, both included.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SandboxMetric {
    timestamp: DateTime<Utc>,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

impl From<Usage> for SandboxMetric {
    fn from(usage: Usage) -> Self {
        Self {
            timestamp: DateTime::from_timestamp(usage.unix_seconds, 0).unwrap_or_default(),
            timestamp_unix: usage.unix_seconds,
            cpu_count: usage.cpus,
            cpu_used_pct: if usage.cpu_percent.is_finite() {
                usage.cpu_percent
            } else {
                0.0
            },
            mem_used: usage.memory_used,
            mem_total: usage.memory_total,
            mem_cache: usage.memory_cache,
            disk_used: usage.disk_used,
            disk_total: usage.disk_total,
        }
    }
}

/// Recent use of CPU, memory and disk
#[utoipa::path(
    get, path = "/sandboxes/{sandboxID}/metrics", tag = "sandboxes", params(("sandboxID" = String, Path), Range),
    responses((status = 200, body = [SandboxMetric]))
)]
async fn metrics(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Query(range): Query<Range>,
) -> ApiResult<Json<Vec<SandboxMetric>>> {
    let range = range.start.unwrap_or(i64::MIN)..=range.end.unwrap_or(i64::MAX);
    let samples = app
        .control
        .sandboxes
        .measure(&caller.project, &id)
        .await?
        .into_iter();
    Ok(Json(
        samples
            .filter(|usage| range.contains(&usage.unix_seconds))
            .map(SandboxMetric::from)
            .collect(),
    ))
}
