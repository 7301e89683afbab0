//! Taking and listing snapshots. They are deleted as templates are.

use aenv_control::{DEFAULT_TAG, Entry, Kind, split_reference};
use aenv_model::Project;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::types::{Others, refuse};
use crate::App;
use crate::error::ApiResult;
use crate::extract::{Caller, Id, Json, Query};
use crate::paging::{Page, page};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(take))
        .routes(routes!(list))
}

#[derive(Deserialize, ToSchema)]
struct NewSnapshot {
    /// `name` or `name:tag`. Using a name again moves its tag to the new snapshot.
    name: Option<String>,
    /// False keeps only the files.
    memory: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

#[derive(Serialize, ToSchema)]
struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    names: Vec<String>,
}

impl SnapshotInfo {
    fn new(project: &Project, entry: &Entry, tag: &str) -> Self {
        if entry.name() == entry.id {
            return Self {
                snapshot_id: format!("{}:{tag}", entry.id),
                names: Vec::new(),
            };
        }
        let name = format!("{project}/{}:{tag}", entry.name());
        Self {
            snapshot_id: name.clone(),
            names: vec![name],
        }
    }
}

/// Take a snapshot of a sandbox, which stays running or paused
#[utoipa::path(
    post, path = "/sandboxes/{sandboxID}/snapshots", tag = "snapshots", params(("sandboxID" = String, Path)),
    request_body = NewSnapshot, responses((status = 201, body = SnapshotInfo))
)]
async fn take(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<NewSnapshot>,
) -> ApiResult<(StatusCode, Json<SnapshotInfo>)> {
    refuse(&body.others)?;
    app.upstreams.close(&id);
    let name = body.name.filter(|name| !name.is_empty());
    let (entry, build) = app
        .control
        .sandboxes
        .snapshot(&caller.project, &id, name, body.memory != Some(false))
        .await?;
    let tag = build.tags.first().map_or(DEFAULT_TAG, String::as_str);
    Ok((
        StatusCode::CREATED,
        Json(SnapshotInfo::new(&caller.project, &entry, tag)),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Only those taken of this sandbox.
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    /// A name or an id, perhaps with a tag.
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

/// List snapshots, newest first
#[utoipa::path(get, path = "/snapshots", tag = "snapshots", params(Filter), responses((status = 200, body = [SnapshotInfo])))]
async fn list(
    caller: Caller,
    State(app): State<App>,
    Query(filter): Query<Filter>,
) -> ApiResult<Page<SnapshotInfo>> {
    let project = &caller.project;
    let (name, wanted_tag) = filter
        .name
        .as_deref()
        .map(|name| split_reference(project, name))
        .unzip();
    let entries = match name {
        Some(name) => app.control.names.get(project, name).into_iter().collect(),
        None => app.control.names.list(project),
    };
    let mut found = Vec::new();
    for entry in &entries {
        let is_declared =
            entry.definition.kind == Kind::Snapshot && entry.declared_target().is_some();
        let declared = is_declared.then_some((DEFAULT_TAG, None, entry.updated_at));
        let taken = entry
            .tags()
            .into_iter()
            .filter(|(_, build)| build.sandbox.is_some() && build.target.is_some());
        let taken = taken.map(|(tag, build)| (tag, build.sandbox.as_ref(), build.created_at));
        for (tag, sandbox, time) in declared.into_iter().chain(taken) {
            if wanted_tag.flatten().is_none_or(|wanted| wanted == tag)
                && filter
                    .sandbox_id
                    .as_ref()
                    .is_none_or(|wanted| Some(wanted) == sandbox)
            {
                found.push((
                    -time.timestamp_micros(),
                    SnapshotInfo::new(project, entry, tag),
                ));
            }
        }
    }
    let page = page(
        found,
        |(age, info)| (*age, info.snapshot_id.clone()),
        filter.limit,
        filter.next_token.as_deref(),
    )?;
    Ok(page.map(|(_, info)| info))
}
