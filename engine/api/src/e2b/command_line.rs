//! The routes that only E2B's own command line calls.

use aenv_control::{BuildStatus, DEFAULT_TAG, Entry, Kind, split_reference};
use aenv_wire::ENVD_VERSION;
use axum::extract::State;
use chrono::{DateTime, Utc};
use http::HeaderMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::types::{Others, refuse};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Path, Query, api_key};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(update_template))
        .routes(routes!(list_teams))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ListedTemplate {
    #[serde(rename = "templateID")]
    template_id: String,
    names: Vec<String>,
    aliases: Vec<String>,
    public: bool,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    /// Always null.
    created_by: Option<String>,
    /// Of the build that the bare name starts, or else of the newest.
    #[schema(value_type = String)]
    build_status: BuildStatus,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
}

impl From<&Entry> for ListedTemplate {
    fn from(entry: &Entry) -> Self {
        let mut versions = entry.versions.iter();
        let default = versions.rfind(|it| it.is_called(DEFAULT_TAG) && it.target.is_some());
        let shown = default.or(entry.versions.last());
        let machine = shown.map(|version| version.machine).unwrap_or_default();
        Self {
            template_id: entry.id.clone(),
            names: vec![entry.name().to_owned()],
            aliases: vec![entry.name().to_owned()],
            public: false,
            created_at: entry.created_at,
            updated_at: entry.updated_at,
            created_by: None,
            build_status: shown.map_or(BuildStatus::Waiting, |version| version.status),
            cpu_count: machine.cpus,
            memory_mb: machine.memory_mib,
            disk_size_mb: machine.disk_mib,
            envd_version: ENVD_VERSION,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfTeam {
    /// A project.
    #[serde(rename = "teamID")]
    team_id: Option<String>,
}

/// List every template, by name
#[utoipa::path(get, path = "/templates", tag = "templates", params(OfTeam), responses((status = 200, body = [ListedTemplate])))]
async fn list_templates(
    caller: Caller,
    State(app): State<App>,
    Query(of): Query<OfTeam>,
) -> ApiResult<Json<Vec<ListedTemplate>>> {
    let project = caller.select(of.team_id.as_deref())?;
    let entries = app.control.names.list(&project);
    let templates = entries
        .iter()
        .filter(|entry| entry.definition.kind == Kind::Template);
    Ok(Json(templates.map(|entry| (&**entry).into()).collect()))
}

#[derive(Deserialize, ToSchema)]
struct TemplateUpdate {
    /// Only false is taken.
    public: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Others,
}

#[derive(Serialize, ToSchema)]
struct UpdatedTemplate {
    names: Vec<String>,
}

/// Keep a template private, as every one is
#[utoipa::path(
    patch, path = "/v2/templates/{template}", tag = "templates", params(("template" = String, Path)),
    request_body = TemplateUpdate, responses((status = 200, body = UpdatedTemplate))
)]
async fn update_template(
    Caller { project, .. }: Caller,
    State(app): State<App>,
    Path(template): Path<String>,
    Json(update): Json<TemplateUpdate>,
) -> ApiResult<Json<UpdatedTemplate>> {
    let known = app.images.existing(&project, &template);
    let name = split_reference(&project, &known).0;
    let absent = || ApiError::not_found(format!("template {template:?} does not exist"));
    let entry = app.control.names.get(&project, name).ok_or_else(absent)?;
    refuse(&update.others)?;
    if update.public == Some(true) {
        return Err(ApiError::bad_request(
            "aenv does not support public templates: a name belongs to one project. `aenv publish` shares it with that project on other servers",
        ));
    }
    Ok(Json(UpdatedTemplate {
        names: vec![entry.name().to_owned()],
    }))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Team {
    #[serde(rename = "teamID")]
    team_id: String,
    name: String,
    /// The one that the request came with.
    api_key: String,
    is_default: bool,
}

/// List the key's project, which E2B calls a team
#[utoipa::path(get, path = "/teams", tag = "templates", responses((status = 200, body = [Team])))]
async fn list_teams(Caller { project, .. }: Caller, headers: HeaderMap) -> Json<Vec<Team>> {
    Json(vec![Team {
        team_id: project.to_string(),
        name: project.to_string(),
        api_key: api_key(&headers).unwrap_or_default().to_owned(),
        is_default: true,
    }])
}
