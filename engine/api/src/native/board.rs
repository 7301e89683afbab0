//! Names with their true states, their builds, and the children of jobs. [`aenv_graph::view`] has the types.

use aenv_graph::view::*;
use axum::extract::State;
use axum::response::IntoResponse;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Path, Query};

const USUAL_PAGE: usize = 50;
const LONGEST_PAGE: usize = 1000;
const LONGEST_SEARCH: usize = 1000;
const CHILD_STATUSES: [&str; 4] = ["running", "ok", "failed", "unscored"];

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(catalog))
        .routes(routes!(name))
        .routes(routes!(rounds))
        .routes(routes!(children))
        .routes(routes!(child))
        .routes(routes!(file))
}

fn page_length(limit: Option<usize>) -> ApiResult<usize> {
    let too_long = || ApiError::bad_request(format!("limit may be at most {LONGEST_PAGE}"));
    let length = limit.unwrap_or(USUAL_PAGE);
    (length <= LONGEST_PAGE)
        .then_some(length)
        .ok_or_else(too_long)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct NameChoice {
    /// Each word must be in the name, in any case.
    #[serde(default)]
    search: String,
    /// Any of `ready`, `lazy`, `waiting`, `building`, `running`, `failed`, `cancelled` and `skipped`, joined by commas.
    #[serde(default)]
    state: String,
    /// `template`, `group`, `snapshot`, `pool`, `fork` or `job`.
    #[param(value_type = Option<String>)]
    kind: Option<NameKind>,
    /// The `name` of a dataset's row.
    dataset: Option<String>,
    from: Option<String>,
    /// Those that changed last come first.
    #[serde(default)]
    newest: bool,
    #[serde(default)]
    offset: usize,
    /// 50 when absent, and at most 1,000.
    limit: Option<usize>,
}

/// Search names, with those that are being built or could not be
///
/// A dataset is one row with counts, unless `search`, `state` or `dataset` is given.
#[utoipa::path(
    get, path = "/aenv/v1/catalog", tag = "aenv", params(NameChoice),
    responses((status = 200, description = "`{total, counts, rows: [{name, kind, state, note, ...}]}`", body = Object))
)]
async fn catalog(
    caller: Caller,
    State(app): State<App>,
    Query(choice): Query<NameChoice>,
) -> ApiResult<Json<NamePage>> {
    if choice.search.len() > LONGEST_SEARCH {
        let message = format!("a search may have at most {LONGEST_SEARCH} bytes");
        return Err(ApiError::bad_request(message));
    }
    let state = |word: &str| {
        NameState::deserialize(word.into_deserializer()).map_err(
            |error: serde::de::value::Error| ApiError::bad_request(format!("state: {error}")),
        )
    };
    let query = NameQuery {
        states: choice
            .state
            .split_terminator(',')
            .map(state)
            .collect::<ApiResult<_>>()?,
        search: choice.search,
        kind: choice.kind,
        dataset: choice.dataset,
        from: choice.from,
        newest_first: choice.newest,
        offset: choice.offset,
        limit: page_length(choice.limit)?,
    };
    Ok(Json(app.graph.search_names(&caller.project, &query).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FromLine {
    /// Leave out the lines of its log before this one, which is counted from 0.
    #[serde(default)]
    line: usize,
}

/// Describe a name, with the steps and the log of its last build
#[utoipa::path(
    get, path = "/aenv/v1/catalog/{name}", tag = "aenv", params(("name" = String, Path), FromLine),
    responses((status = 200, description = "Its row, with `ancestors` and `build: {steps, failure, first_line, lines}`", body = Object))
)]
async fn name(
    caller: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(FromLine { line }): Query<FromLine>,
) -> ApiResult<Json<NameDetail>> {
    Ok(Json(
        app.graph
            .describe_name(&caller.project, &name, line)
            .await?,
    ))
}

/// List the rounds of the search that a job is part of
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}/rounds", tag = "files", params(("name" = String, Path)),
    responses((status = 200, description = "`{job, state, scores, best, median, histogram, children}` for each", body = Vec<Object>))
)]
async fn rounds(
    caller: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> ApiResult<Json<Vec<Round>>> {
    Ok(Json(app.graph.rounds(&caller.project, &name).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ChildChoice {
    /// `running`, `ok`, `failed` or `unscored`.
    status: Option<String>,
    /// `index`, the default, `highest`, `lowest` or `slowest`.
    #[param(value_type = Option<String>)]
    #[serde(default)]
    sort: ChildOrder,
    #[serde(default)]
    offset: usize,
    /// 50 when absent, and at most 1,000.
    limit: Option<usize>,
}

/// List the children of a job's latest run, those that are running too
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}/children", tag = "files", params(("name" = String, Path), ChildChoice),
    responses((status = 200, description = "`{total, rows: [{index, status, score, parent, picked_by, ...}]}`", body = Object))
)]
async fn children(
    Caller { project, .. }: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Query(choice): Query<ChildChoice>,
) -> ApiResult<Json<ChildPage>> {
    let status = choice.status.as_deref();
    if let Some(status) = status.filter(|it| !CHILD_STATUSES.contains(it)) {
        let message = format!("{status:?} is not one of {}", CHILD_STATUSES.join(", "));
        return Err(ApiError::bad_request(message));
    }
    let limit = page_length(choice.limit)?;
    let page = app
        .graph
        .job_children(&project, &name, status, choice.sort, choice.offset, limit);
    Ok(Json(page.await?))
}

/// Describe a child of a job, with the end of its output and its files
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}/children/{index}", tag = "files",
    params(("name" = String, Path), ("index" = u32, Path)),
    responses((status = 200, description = "Its row, with `output`, `result` and `files: [{path, bytes}]`", body = Object))
)]
async fn child(
    caller: Caller,
    State(app): State<App>,
    Path((name, index)): Path<(String, u32)>,
) -> ApiResult<Json<ChildDetail>> {
    Ok(Json(
        app.graph.job_child(&caller.project, &name, index).await?,
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FilePath {
    /// As the child's `files` have it.
    path: String,
}

/// Download one file that a child of a job brought back
#[utoipa::path(
    get, path = "/aenv/v1/results/{name}/children/{index}/file", tag = "files",
    params(("name" = String, Path), ("index" = u32, Path), FilePath),
    responses((status = 200, content_type = "application/octet-stream"))
)]
async fn file(
    caller: Caller,
    State(app): State<App>,
    Path((name, index)): Path<(String, u32)>,
    Query(FilePath { path }): Query<FilePath>,
) -> ApiResult<impl IntoResponse> {
    let (content, bytes) = app
        .graph
        .child_file(&caller.project, &name, index, path)
        .await?;
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".to_owned()),
        (CONTENT_LENGTH, bytes.to_string()),
    ];
    Ok((headers, content))
}
