//! Plan, apply and destroy, their uploads, and the results of jobs. [`aenv_graph::wire`] has the types.

use std::convert::Infallible;

use aenv_graph::wire::{Blobs, Change, ChildResult, Destroy, JobResults, Request};
use aenv_graph::{Digest, Graph};
use aenv_model::Project;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Path, Query};

/// Room for the largest dataset that the language allows.
const LARGEST_REQUEST: usize = 512 << 20;
/// Events that are ready together are sent together.
const EVENTS_A_CHUNK: usize = 256;

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new()
        .routes(routes!(plan))
        .routes(routes!(apply))
        .routes(routes!(missing_blobs))
        .layer(DefaultBodyLimit::max(LARGEST_REQUEST))
        .routes(routes!(put_blob))
        .routes(routes!(destroy))
        .routes(routes!(results))
        .routes(routes!(jobs))
        .routes(routes!(result_files))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InProject {
    /// The project that the file names, if it names one.
    project: Option<String>,
}

fn project_of(caller: &Caller, request: &Request) -> ApiResult<Project> {
    caller.select(
        request
            .spec
            .project
            .as_ref()
            .map(|project| project.name.as_str()),
    )
}

/// The usual error, with the place in the file if there is one.
fn refusal(error: aenv_model::Error) -> Response {
    let place = error.place;
    let message = error.message.clone();
    let plain = ApiError::from(error).into_response();
    let (status, Some(place)) = (plain.status(), place) else {
        return plain;
    };
    (
        status,
        Json(json!({ "code": status.as_u16(), "message": message, "place": place })),
    )
        .into_response()
}

/// Say what applying a file would do
#[utoipa::path(
    post, path = "/aenv/v1/plan", tag = "files", request_body = Object,
    responses((status = 200, description = "`{kind, name, action, reason}` for each node", body = Vec<Object>)),
)]
async fn plan(
    State(graph): State<Graph>,
    caller: Caller,
    Json(request): Json<Request>,
) -> ApiResult<Response> {
    let changes = graph
        .plan(&project_of(&caller, &request)?, caller.authority(), request)
        .await;
    Ok(changes.map_or_else(refusal, |changes| Json(changes).into_response()))
}

/// Apply a file
///
/// Hanging up cancels the apply. Steps and children that have finished are kept.
#[utoipa::path(
    post, path = "/aenv/v1/apply", tag = "files", request_body = Object,
    responses((status = 200, description = "An event a line, the last one `done`", content_type = "application/x-ndjson")),
)]
async fn apply(
    State(graph): State<Graph>,
    caller: Caller,
    Json(request): Json<Request>,
) -> ApiResult<Response> {
    let events = match graph
        .apply(&project_of(&caller, &request)?, caller.authority(), request)
        .await
    {
        Ok(events) => events,
        Err(error) => return Ok(refusal(error)),
    };
    let chunks = events.ready_chunks(EVENTS_A_CHUNK).map(|events| {
        let lines = events
            .iter()
            .filter_map(|event| serde_json::to_string(event).ok());
        Ok::<String, Infallible>(lines.map(|line| line + "\n").collect())
    });
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(chunks),
    )
        .into_response())
}

/// Remove what a file owns
#[utoipa::path(
    post, path = "/aenv/v1/destroy", tag = "files", request_body = Object,
    responses((status = 200, description = "`{kind, name, action, reason}` for each name", body = Vec<Object>)),
)]
async fn destroy(
    State(graph): State<Graph>,
    caller: Caller,
    Json(request): Json<Destroy>,
) -> ApiResult<Json<Vec<Change>>> {
    Ok(Json(
        graph
            .destroy(&caller.select(request.project.as_deref())?, request)
            .await?,
    ))
}

/// Say which blobs have to be uploaded
#[utoipa::path(
    post, path = "/aenv/v1/blobs/missing", tag = "files", request_body = Object,
    responses((status = 200, description = "`{digests}` that the project lacks", body = Object)),
)]
async fn missing_blobs(
    State(graph): State<Graph>,
    caller: Caller,
    Json(blobs): Json<Blobs>,
) -> ApiResult<Json<Blobs>> {
    let digests = graph
        .missing_blobs(&caller.select(blobs.project.as_deref())?, blobs.digests)
        .await?;
    Ok(Json(Blobs {
        digests,
        project: blobs.project,
    }))
}

/// Upload a blob
#[utoipa::path(
    put, path = "/aenv/v1/blobs/{digest}", tag = "files",
    params(("digest" = String, Path, description = "Its SHA-256, in hex"), InProject),
    request_body(content_type = "application/octet-stream"),
    responses((status = 204, description = "Stored")),
)]
async fn put_blob(
    State(graph): State<Graph>,
    caller: Caller,
    Path(digest): Path<Digest>,
    Query(query): Query<InProject>,
    body: Body,
) -> ApiResult<StatusCode> {
    graph
        .put_blob(&caller.select(query.project.as_deref())?, digest, body)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the results of a job
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}", tag = "files", params(("name" = String, Path), InProject),
    responses((status = 200, description = "`{index, status, score, ...}` for each finished child", body = Vec<Object>)),
)]
async fn results(
    State(graph): State<Graph>,
    caller: Caller,
    Path(name): Path<String>,
    Query(query): Query<InProject>,
) -> ApiResult<Json<Vec<ChildResult>>> {
    Ok(Json(
        graph
            .results(&caller.select(query.project.as_deref())?, &name)
            .await?,
    ))
}

/// List the results of the jobs that a pattern matches
#[utoipa::path(
    get, path = "/aenv/v1/jobs/{pattern}", tag = "files", params(("pattern" = String, Path), InProject),
    responses((status = 200, description = "`{job, labels, unfinished, children}` for each job", body = Vec<Object>)),
)]
async fn jobs(
    State(graph): State<Graph>,
    caller: Caller,
    Path(pattern): Path<String>,
    Query(query): Query<InProject>,
) -> ApiResult<Json<Vec<JobResults>>> {
    let project = caller.select(query.project.as_deref())?;
    Ok(Json(graph.matching_results(&project, &pattern).await?))
}

/// Download the files that a job collected
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}/files", tag = "files", params(("name" = String, Path), InProject),
    responses((status = 200, description = "A folder for each child's index", content_type = "application/x-tar")),
)]
async fn result_files(
    State(graph): State<Graph>,
    caller: Caller,
    Path(name): Path<String>,
    Query(query): Query<InProject>,
) -> ApiResult<Response> {
    let tar = graph
        .result_files(&caller.select(query.project.as_deref())?, &name)
        .await?;
    Ok(([(CONTENT_TYPE, "application/x-tar")], tar).into_response())
}
