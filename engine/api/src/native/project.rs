//! The project that a request acts in: its limits, its grants and its registry logins.

use aenv_model::Project;
use aenv_node_api::Credentials;
use axum::extract::State;
use http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Grants, Limits, Login, NewLogin, ProjectInfo};
use crate::App;
use crate::error::ApiResult;
use crate::extract::{Admin, Caller, Json, Path};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(show))
        .routes(routes!(grant))
        .routes(routes!(revoke))
        .routes(routes!(log_in, log_out))
}

impl Grants {
    fn parse(self) -> aenv_model::Result<aenv_model::Grants> {
        let ranges = self
            .private_ranges
            .iter()
            .map(|range| aenv_model::Grants::parse_range(range));
        Ok(aenv_model::Grants {
            host_ports: self.host_ports.into_iter().collect(),
            private_ranges: ranges.collect::<Result<_, _>>()?,
            server_logins: self.server_logins,
            dockerfiles: self.dockerfiles,
            nesting: self.nesting,
        })
    }
}

fn describe(app: &App, project: Project) -> Json<ProjectInfo> {
    let control = &app.control;
    let aenv_control::Limits { sandboxes, builds } = control.projects.limits(&project.owner());
    let grants = control.projects.grants(&project);
    let logins = control
        .projects
        .logins(&project)
        .into_iter()
        .map(|(registry, username)| Login { registry, username });
    Json(ProjectInfo {
        limits: Limits { sandboxes, builds },
        grants: Grants {
            host_ports: grants.host_ports.into_iter().collect(),
            private_ranges: grants
                .private_ranges
                .iter()
                .map(ToString::to_string)
                .collect(),
            server_logins: grants.server_logins,
            dockerfiles: grants.dockerfiles,
            nesting: grants.nesting,
        },
        logins: logins.collect(),
        name: project.to_string(),
    })
}

/// The project's limits, grants and registry logins
#[utoipa::path(get, path = "/aenv/v1/project", tag = "aenv", responses((status = 200, body = ProjectInfo)))]
async fn show(caller: Caller, State(app): State<App>) -> Json<ProjectInfo> {
    describe(&app, caller.project)
}

/// Add to the project's grants
#[utoipa::path(
    post, path = "/aenv/v1/project/grant", tag = "admin", request_body = Grants,
    responses((status = 200, body = ProjectInfo))
)]
async fn grant(
    _: Admin,
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<Grants>,
) -> ApiResult<Json<ProjectInfo>> {
    app.control
        .projects
        .grant(&caller.project, body.parse()?)
        .await?;
    Ok(describe(&app, caller.project))
}

/// Take grants away from the project, and from its running sandboxes
#[utoipa::path(
    post, path = "/aenv/v1/project/revoke", tag = "admin", request_body = Grants,
    responses((status = 200, body = ProjectInfo))
)]
async fn revoke(
    _: Admin,
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<Grants>,
) -> ApiResult<Json<ProjectInfo>> {
    app.control
        .sandboxes
        .revoke(&caller.project, body.parse()?)
        .await?;
    Ok(describe(&app, caller.project))
}

/// Give the project a login of its own for a registry
#[utoipa::path(
    put, path = "/aenv/v1/project/logins/{registry}", tag = "aenv", params(("registry" = String, Path)),
    request_body = NewLogin, responses((status = 204))
)]
async fn log_in(
    caller: Caller,
    State(app): State<App>,
    Path(registry): Path<String>,
    Json(NewLogin { username, password }): Json<NewLogin>,
) -> ApiResult<StatusCode> {
    app.control
        .projects
        .log_in(
            &caller.project,
            &registry,
            Credentials { username, password },
        )
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Forget the project's login for a registry
#[utoipa::path(
    delete, path = "/aenv/v1/project/logins/{registry}", tag = "aenv", params(("registry" = String, Path)),
    responses((status = 204))
)]
async fn log_out(
    caller: Caller,
    State(app): State<App>,
    Path(registry): Path<String>,
) -> ApiResult<StatusCode> {
    app.control
        .projects
        .log_out(&caller.project, &registry)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
