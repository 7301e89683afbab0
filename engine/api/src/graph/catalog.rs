//! Templates as E2B lists them. E2B calls a version a build.

use std::sync::Arc;

use aenv_control::{BuildStatus, DEFAULT_TAG, Entry, Kind, Version, split_reference};
use aenv_graph::Graph;
use aenv_wire::ENVD_VERSION;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Path, Query};
use crate::paging::{Page, page};

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(get_template))
        .routes(routes!(list_builds))
        .routes(routes!(get_alias))
        .routes(routes!(delete_template))
}

/// By id or name. A tag is ignored.
pub(super) fn find(graph: &Graph, caller: &Caller, reference: &str) -> ApiResult<Arc<Entry>> {
    let known = graph.image_templates().existing(&caller.project, reference);
    let entry = graph
        .control()
        .names
        .get(&caller.project, split_reference(&caller.project, &known).0);
    let absent = || ApiError::not_found(format!("template {reference:?} does not exist"));
    entry
        .filter(|entry| entry.definition.kind != Kind::Fork)
        .ok_or_else(absent)
}

/// Oldest first. A lazy declaration comes last, as a build that waits until it is first used.
pub(super) fn builds_of(entry: &Entry) -> Vec<Version> {
    let unbuilt = entry
        .definition
        .declaration
        .as_ref()
        .filter(|_| entry.declared_target().is_none());
    let declared = unbuilt.map(|declaration| {
        let hash = Sha256::digest(declaration.as_bytes());
        Version {
            id: uuid::Builder::from_random_bytes(std::array::from_fn(|index| hash[index]))
                .into_uuid()
                .to_string(),
            status: BuildStatus::Waiting,
            tags: [DEFAULT_TAG.to_owned()].into(),
            machine: Default::default(),
            error: None,
            sandbox: None,
            is_declared: true,
            created_at: entry.updated_at,
            finished_at: None,
            target: None,
        }
    });
    entry.versions.iter().cloned().chain(declared).collect()
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TemplateBuild {
    #[serde(rename = "buildID")]
    build_id: String,
    /// `waiting`, `building`, `ready` or `error`.
    #[schema(value_type = String)]
    status: BuildStatus,
    tags: Vec<String>,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<DateTime<Utc>>,
    #[serde(flatten)]
    machine: BuildMachine,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct BuildMachine {
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
}

impl From<aenv_model::Machine> for BuildMachine {
    fn from(machine: aenv_model::Machine) -> Self {
        Self {
            cpu_count: machine.cpus,
            memory_mb: machine.memory_mib,
            disk_size_mb: machine.disk_mib,
            envd_version: ENVD_VERSION,
        }
    }
}

impl From<&Version> for TemplateBuild {
    fn from(build: &Version) -> Self {
        Self {
            build_id: build.id.clone(),
            status: build.status,
            tags: build.tags.iter().cloned().collect(),
            created_at: build.created_at,
            updated_at: build.finished_at.unwrap_or(build.created_at),
            finished_at: build.finished_at,
            machine: build.machine.into(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Template {
    #[serde(rename = "templateID")]
    template_id: String,
    names: Vec<String>,
    aliases: Vec<String>,
    public: bool,
    is_default: bool,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    /// Always null.
    created_by: Option<String>,
    /// Always null: starts are not counted.
    last_spawned_at: Option<DateTime<Utc>>,
    /// Always 0.
    spawn_count: u64,
    build_count: usize,
    /// Of the newest build.
    #[schema(value_type = String)]
    build_status: BuildStatus,
    /// The build that the bare name starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<TemplateBuild>,
    /// The default build, or else the newest.
    #[serde(rename = "buildID")]
    build_id: String,
    #[serde(flatten)]
    machine: BuildMachine,
}

impl From<&Entry> for Template {
    fn from(entry: &Entry) -> Self {
        let builds = builds_of(entry);
        let default = builds
            .iter()
            .rfind(|build| build.tags.contains(DEFAULT_TAG) && build.target.is_some());
        let shown = default.or(builds.last());
        Self {
            template_id: entry.id.clone(),
            names: vec![entry.name().to_owned()],
            aliases: vec![entry.name().to_owned()],
            public: false,
            is_default: false,
            created_at: entry.created_at,
            updated_at: entry.updated_at,
            created_by: None,
            last_spawned_at: None,
            spawn_count: 0,
            build_count: builds.len(),
            build_status: builds
                .last()
                .map_or(BuildStatus::Error, |build| build.status),
            default_build: default.map(Into::into),
            build_id: shown.map_or_else(|| uuid::Uuid::nil().to_string(), |build| build.id.clone()),
            machine: shown.map(|build| build.machine).unwrap_or_default().into(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

fn newest_first(created_at: DateTime<Utc>, id: &str) -> (i64, String) {
    (-created_at.timestamp_micros(), id.to_owned())
}

/// List templates, newest first
#[utoipa::path(
    get, path = "/v2/templates", tag = "templates", params(Paging),
    responses((status = 200, body = Vec<Template>)),
)]
async fn list_templates(
    State(graph): State<Graph>,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> ApiResult<Page<Template>> {
    let mut entries = graph.control().names.list(&caller.project);
    entries.retain(|entry| entry.definition.kind == Kind::Template);
    let key = |entry: &Arc<Entry>| newest_first(entry.created_at, &entry.id);
    Ok(
        page(entries, key, paging.limit, paging.next_token.as_deref())?
            .map(|entry| Template::from(&*entry)),
    )
}

/// Get a template
#[utoipa::path(
    get, path = "/v2/templates/{template}", tag = "templates", params(("template" = String, Path)),
    responses((status = 200, body = Template)),
)]
async fn get_template(
    State(graph): State<Graph>,
    caller: Caller,
    Path(template): Path<String>,
) -> ApiResult<Json<Template>> {
    Ok(Json(Template::from(&*find(&graph, &caller, &template)?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BuildFilter {
    /// Joined by commas.
    statuses: Option<String>,
    /// Joined by commas. A build needs only one of them.
    tags: Option<String>,
}

/// List a template's builds, newest first
#[utoipa::path(
    get, path = "/templates/{template}/builds", tag = "templates",
    params(("template" = String, Path), BuildFilter, Paging),
    responses((status = 200, body = Vec<TemplateBuild>)),
)]
async fn list_builds(
    State(graph): State<Graph>,
    caller: Caller,
    Path(template): Path<String>,
    Query(filter): Query<BuildFilter>,
    Query(paging): Query<Paging>,
) -> ApiResult<Page<TemplateBuild>> {
    let words = |list: Option<String>| {
        list.iter()
            .flat_map(|list| list.split_terminator(','))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let status = |word: String| {
        let unknown =
            |_| ApiError::bad_request(format!("{word:?} is not waiting, building, ready or error"));
        serde_json::from_value::<BuildStatus>(word.as_str().into()).map_err(unknown)
    };
    let statuses = words(filter.statuses)
        .into_iter()
        .map(status)
        .collect::<ApiResult<Vec<_>>>()?;
    let tags = words(filter.tags);
    let mut builds = builds_of(&*find(&graph, &caller, &template)?);
    builds.retain(|build| statuses.is_empty() || statuses.contains(&build.status));
    builds.retain(|build| tags.is_empty() || tags.iter().any(|tag| build.tags.contains(tag)));
    let key = |build: &Version| newest_first(build.created_at, &build.id);
    Ok(
        page(builds, key, paging.limit, paging.next_token.as_deref())?
            .map(|build| TemplateBuild::from(&build)),
    )
}

#[derive(Serialize, ToSchema)]
struct TemplateAlias {
    #[serde(rename = "templateID")]
    template_id: String,
    public: bool,
}

/// Say whether a name, or `name:tag`, exists
#[utoipa::path(
    get, path = "/templates/aliases/{name}", tag = "templates", params(("name" = String, Path)),
    responses((status = 200, body = TemplateAlias)),
)]
async fn get_alias(
    State(graph): State<Graph>,
    caller: Caller,
    Path(reference): Path<String>,
) -> ApiResult<Json<TemplateAlias>> {
    let known = graph
        .image_templates()
        .existing(&caller.project, &reference);
    let (name, tag) = split_reference(&caller.project, &known);
    let has_tag = |entry: &Entry, tag| {
        builds_of(entry)
            .iter()
            .any(|build| build.id == tag || build.tags.contains(tag))
    };
    match find(&graph, &caller, name) {
        Ok(entry) if tag.is_none_or(|tag| has_tag(&entry, tag)) => Ok(Json(TemplateAlias {
            template_id: entry.id.clone(),
            public: false,
        })),
        Err(_)
            if graph.control().names.is_built_in(name)
                && tag.is_none_or(|tag| tag == DEFAULT_TAG) =>
        {
            Ok(Json(TemplateAlias {
                template_id: name.to_owned(),
                public: true,
            }))
        }
        _ => Err(ApiError::not_found(format!(
            "template {reference:?} does not exist"
        ))),
    }
}

/// Delete a template or a snapshot that no file declares
#[utoipa::path(
    delete, path = "/templates/{template}", tag = "templates", params(("template" = String, Path)),
    responses((status = 204, description = "Deleted")),
)]
async fn delete_template(
    State(graph): State<Graph>,
    caller: Caller,
    Path(template): Path<String>,
) -> ApiResult<StatusCode> {
    graph
        .sdk_builds()
        .delete_template(&caller.project, &template)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
