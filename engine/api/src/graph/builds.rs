//! E2B's template builder: a build is requested, its files are uploaded, it is started, and its log is polled.

use std::sync::Arc;

use aenv_control::{BuildStatus, Entry, Version};
use aenv_graph::Graph;
use aenv_graph::sdk::{BuildRequest, LogEntry};
use aenv_model::Machine;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::catalog::find;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Origin, Path, Query};

const LOG_PAGE: usize = 100;
const CPUS: std::ops::RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: std::ops::RangeInclusive<u64> = 128..=1 << 20;
const MOST_FREE_DISK_MIB: u64 = 1 << 20;

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new()
        .routes(routes!(request_build))
        .routes(routes!(upload_link))
        .routes(routes!(upload))
        .routes(routes!(start_build))
        .routes(routes!(build_status))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    /// `name` or `name:tag`.
    name: Option<String>,
    /// What older SDKs call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    /// Refused if above `cpuCount`.
    max_cpu_count: Option<u32>,
    /// Refused if above `memoryMB`.
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u64>,
    /// Added to the default size of the disk.
    min_free_disk_mb: Option<u64>,
}

impl NewBuild {
    fn machine(&self) -> ApiResult<Machine> {
        let default = Machine::default();
        let cpus = self.cpu_count.unwrap_or(default.cpus);
        let memory_mib = self.memory_mb.unwrap_or(default.memory_mib);
        let free_mib = self.min_free_disk_mb.unwrap_or(0);
        let refusal = if !CPUS.contains(&cpus) {
            format!("cpuCount must be from {} to {}", CPUS.start(), CPUS.end())
        } else if !MEMORY_MIB.contains(&memory_mib) {
            format!(
                "memoryMB must be from {} to {}",
                MEMORY_MIB.start(),
                MEMORY_MIB.end()
            )
        } else if free_mib > MOST_FREE_DISK_MIB {
            format!("minFreeDiskMb may be at most {MOST_FREE_DISK_MIB}")
        } else if self.max_cpu_count > Some(cpus) || self.max_memory_mb > Some(memory_mib) {
            "maxCpuCount and maxMemoryMB are not supported: build a tag for each size".to_owned()
        } else {
            return Ok(Machine {
                cpus,
                memory_mib,
                disk_mib: default.disk_mib + free_mib,
                ..default
            });
        };
        Err(ApiError::bad_request(refusal))
    }
}

#[derive(Serialize, ToSchema)]
struct RequestedBuild {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    public: bool,
    names: Vec<String>,
    tags: Vec<String>,
    aliases: Vec<String>,
}

/// Request a build, making its template if that is new
#[utoipa::path(
    post, path = "/v3/templates", tag = "templates", request_body = NewBuild,
    responses((status = 202, body = RequestedBuild)),
)]
async fn request_build(
    State(graph): State<Graph>,
    caller: Caller,
    Json(request): Json<NewBuild>,
) -> ApiResult<(StatusCode, Json<RequestedBuild>)> {
    let machine = request.machine()?;
    let name = request
        .name
        .or(request.alias)
        .ok_or_else(|| ApiError::bad_request("a template needs a name"))?;
    let tags = request.tags.unwrap_or_default();
    let (entry, build) = graph
        .control()
        .names
        .create_build(&caller.project, &name, tags, machine)
        .await?;
    let names = vec![entry.name().to_owned()];
    let requested = RequestedBuild {
        template_id: entry.id.clone(),
        build_id: build.id,
        public: false,
        aliases: names.clone(),
        names,
        tags: build.tags.into_iter().collect(),
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

#[derive(Serialize, ToSchema)]
struct UploadLink {
    present: bool,
    url: String,
}

/// Get a link to upload the files of a COPY step to
#[utoipa::path(
    get, path = "/templates/{template}/files/{hash}", tag = "templates",
    params(("template" = String, Path), ("hash" = String, Path)),
    responses((status = 201, body = UploadLink)),
)]
async fn upload_link(
    State(graph): State<Graph>,
    caller: Caller,
    Origin(origin): Origin,
    Path((template, hash)): Path<(String, String)>,
) -> ApiResult<(StatusCode, Json<UploadLink>)> {
    find(&graph, &caller, &template)?;
    let ticket = graph
        .sdk_builds()
        .upload_ticket(&caller.project, &hash)
        .await?;
    let url = format!("{origin}/aenv/v1/uploads?token={}", ticket.token);
    Ok((
        StatusCode::CREATED,
        Json(UploadLink {
            present: ticket.present,
            url,
        }),
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct UploadToken {
    /// From the link. It takes the place of an API key, and works once.
    token: Option<String>,
}

/// Upload the files of a COPY step
#[utoipa::path(
    put, path = "/aenv/v1/uploads", tag = "templates", params(UploadToken), security(("uploadToken" = [])),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "Stored")),
)]
async fn upload(
    State(graph): State<Graph>,
    Query(query): Query<UploadToken>,
    body: Body,
) -> ApiResult<StatusCode> {
    let is_stored = graph
        .sdk_builds()
        .upload(&query.token.unwrap_or_default(), body)
        .await?;
    if is_stored {
        return Ok(StatusCode::OK);
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "this upload link is unknown, used or expired: ask for another",
    ))
}

fn find_build(
    graph: &Graph,
    caller: &Caller,
    template: &str,
    build: &str,
) -> ApiResult<(Arc<Entry>, Version)> {
    let entry = find(graph, caller, template)?;
    let absent = || {
        ApiError::not_found(format!(
            "build {build:?} of {:?} does not exist",
            entry.name()
        ))
    };
    let build = entry.version(build).ok_or_else(absent)?.clone();
    Ok((entry, build))
}

/// Start a build
#[utoipa::path(
    post, path = "/v2/templates/{template}/builds/{build}", tag = "templates",
    params(("template" = String, Path), ("build" = String, Path)),
    request_body(content = Object, description = "`{fromImage or fromTemplate, steps, startCmd, readyCmd, force}`"),
    responses((status = 202, description = "Started")),
)]
async fn start_build(
    State(graph): State<Graph>,
    caller: Caller,
    Path((template, build)): Path<(String, String)>,
    Json(request): Json<BuildRequest>,
) -> ApiResult<StatusCode> {
    let (entry, build) = find_build(&graph, &caller, &template, &build)?;
    graph
        .sdk_builds()
        .start(&caller.project, caller.authority(), &entry, &build, request)
        .await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct LogPage {
    logs_offset: Option<usize>,
    /// At most 100.
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct BuildProgress {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    /// `waiting`, `building`, `ready` or `error`.
    #[schema(value_type = String)]
    status: BuildStatus,
    /// Always empty.
    logs: Vec<String>,
    /// `{timestamp, level, message}`.
    #[schema(value_type = Vec<Object>)]
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<BuildFailure>,
}

#[derive(Serialize, ToSchema)]
struct BuildFailure {
    message: String,
    /// `base`, `finalize` or a step's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

/// Get a build's status and a page of its log
#[utoipa::path(
    get, path = "/templates/{template}/builds/{build}/status", tag = "templates",
    params(("template" = String, Path), ("build" = String, Path), LogPage),
    responses((status = 200, body = BuildProgress)),
)]
async fn build_status(
    State(graph): State<Graph>,
    caller: Caller,
    Path((template, build)): Path<(String, String)>,
    Query(page): Query<LogPage>,
) -> ApiResult<Json<BuildProgress>> {
    let (entry, build) = find_build(&graph, &caller, &template, &build)?;
    let limit = page.limit.unwrap_or(LOG_PAGE).min(LOG_PAGE);
    let log = graph
        .sdk_builds()
        .log(
            &caller.project,
            &build,
            page.logs_offset.unwrap_or(0),
            limit,
        )
        .await?;
    Ok(Json(BuildProgress {
        template_id: entry.id.clone(),
        build_id: build.id,
        status: build.status,
        logs: Vec::new(),
        log_entries: log.entries,
        reason: build.error.map(|message| BuildFailure {
            message,
            step: log.failed_step,
        }),
    }))
}
