//! E2B's tags, which name the builds of a template.

use aenv_control::DEFAULT_TAG;
use aenv_graph::Graph;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::catalog::{builds_of, find};
use crate::error::ApiResult;
use crate::extract::{Caller, Json, Path};

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new()
        .routes(routes!(assign_tags, remove_tags))
        .routes(routes!(list_tags))
}

#[derive(Deserialize, ToSchema)]
struct AssignTags {
    /// `name` or `name:tag`.
    target: String,
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct AssignedTags {
    #[serde(rename = "buildID")]
    build_id: String,
    tags: Vec<String>,
}

/// Move tags to a build
#[utoipa::path(
    post, path = "/templates/tags", tag = "templates", request_body = AssignTags,
    responses((status = 201, body = AssignedTags)),
)]
async fn assign_tags(
    State(graph): State<Graph>,
    caller: Caller,
    Json(AssignTags { target, tags }): Json<AssignTags>,
) -> ApiResult<(StatusCode, Json<AssignedTags>)> {
    let build = graph
        .control()
        .names
        .assign_tags(&caller.project, &target, tags.clone())
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(AssignedTags {
            build_id: build.id,
            tags,
        }),
    ))
}

#[derive(Deserialize, ToSchema)]
struct RemoveTags {
    name: String,
    tags: Vec<String>,
}

/// Remove tags
#[utoipa::path(
    delete, path = "/templates/tags", tag = "templates", request_body = RemoveTags,
    responses((status = 204, description = "Removed")),
)]
async fn remove_tags(
    State(graph): State<Graph>,
    caller: Caller,
    Json(request): Json<RemoveTags>,
) -> ApiResult<StatusCode> {
    graph
        .control()
        .names
        .remove_tags(&caller.project, &request.name, request.tags)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TemplateTag {
    tag: String,
    #[serde(rename = "buildID")]
    build_id: String,
    created_at: DateTime<Utc>,
}

/// List a template's tags, those of unfinished builds too
#[utoipa::path(
    get, path = "/templates/{template}/tags", tag = "templates", params(("template" = String, Path)),
    responses((status = 200, body = Vec<TemplateTag>)),
)]
async fn list_tags(
    State(graph): State<Graph>,
    caller: Caller,
    Path(template): Path<String>,
) -> ApiResult<Json<Vec<TemplateTag>>> {
    let entry = find(&graph, &caller, &template)?;
    let builds = builds_of(&entry);
    let mut tags = entry.tags();
    tags.extend(
        builds
            .iter()
            .rfind(|build| build.tags.contains(DEFAULT_TAG))
            .map(|build| (DEFAULT_TAG, build)),
    );
    let tags = tags.into_iter().map(|(tag, build)| TemplateTag {
        tag: tag.to_owned(),
        build_id: build.id.clone(),
        created_at: build.created_at,
    });
    Ok(Json(tags.collect()))
}
