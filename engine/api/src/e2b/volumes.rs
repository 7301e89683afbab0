//! Volumes, and the calls on their content, which carry the volume's token and no API key.

use axum::extract::{Request, State};
use axum::response::Response;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{API_KEY, Caller, Domain, Json, Path, text};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create, list))
        .routes(routes!(info, delete))
        .routes(routes!(file))
        .routes(routes!(directory))
        .routes(routes!(entry))
}

#[derive(Deserialize, ToSchema)]
struct NewVolume {
    name: String,
}

#[derive(Serialize, ToSchema)]
struct Volume {
    #[serde(rename = "volumeID")]
    volume_id: String,
    name: String,
    /// Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
    /// Without it, an SDK with no volume URL set would send the token and the files to E2B.
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
}

impl Volume {
    fn listed(volume: &aenv_control::Volume) -> Self {
        Self {
            volume_id: volume.id.to_string(),
            name: volume.name.clone(),
            token: None,
            domain: None,
        }
    }

    fn with_access(volume: &aenv_control::Volume, Domain(domain): Domain) -> Self {
        Self {
            token: Some(volume.token.clone()),
            domain: Some(domain),
            ..Self::listed(volume)
        }
    }
}

/// Create a volume
#[utoipa::path(post, path = "/volumes", tag = "volumes", request_body = NewVolume, responses((status = 201, body = Volume)))]
async fn create(
    caller: Caller,
    State(app): State<App>,
    domain: Domain,
    Json(body): Json<NewVolume>,
) -> ApiResult<(StatusCode, Json<Volume>)> {
    let volume = app
        .control
        .volumes
        .create(&caller.project, &body.name)
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(Volume::with_access(&volume, domain)),
    ))
}

/// List volumes
#[utoipa::path(get, path = "/volumes", tag = "volumes", responses((status = 200, body = [Volume])))]
async fn list(caller: Caller, State(app): State<App>) -> Json<Vec<Volume>> {
    Json(
        app.control
            .volumes
            .list(&caller.project)
            .iter()
            .map(|volume| Volume::listed(volume))
            .collect(),
    )
}

/// Describe a volume, by id or name
#[utoipa::path(
    get, path = "/volumes/{volumeID}", tag = "volumes", params(("volumeID" = String, Path)),
    responses((status = 200, body = Volume))
)]
async fn info(
    caller: Caller,
    State(app): State<App>,
    domain: Domain,
    Path(id): Path<String>,
) -> ApiResult<Json<Volume>> {
    let volume = app.control.volumes.get(&caller.project, &id);
    let volume =
        volume.ok_or_else(|| ApiError::not_found(format!("volume {id:?} does not exist")))?;
    Ok(Json(Volume::with_access(&volume, domain)))
}

/// Delete a volume and its files
#[utoipa::path(delete, path = "/volumes/{volumeID}", tag = "volumes", params(("volumeID" = String, Path)), responses((status = 204)))]
async fn delete(
    caller: Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    if let Some(file) = app
        .control
        .volumes
        .get(&caller.project, &id)
        .and_then(|volume| volume.file.clone())
    {
        let message =
            format!("volume {id:?} is declared by {file}: use `aenv destroy --delete-volumes`");
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    app.control.volumes.delete(&caller.project, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read or write a file in a volume
#[utoipa::path(
    method(get, put), path = "/volumecontent/{volumeID}/file", tag = "volumes", security(("volumeToken" = [])),
    params(("volumeID" = String, Path), ("path" = String, Query)), responses((status = 200), (status = 201))
)]
async fn file(app: State<App>, id: Path<String>, request: Request) -> ApiResult<Response> {
    content(app, id, "/file", request).await
}

/// List or make a directory in a volume
#[utoipa::path(
    method(get, post), path = "/volumecontent/{volumeID}/dir", tag = "volumes", security(("volumeToken" = [])),
    params(("volumeID" = String, Path), ("path" = String, Query)), responses((status = 200), (status = 201))
)]
async fn directory(app: State<App>, id: Path<String>, request: Request) -> ApiResult<Response> {
    content(app, id, "/dir", request).await
}

/// Describe, change the owner or mode of, or delete a path in a volume
#[utoipa::path(
    method(get, patch, delete), path = "/volumecontent/{volumeID}/path", tag = "volumes", security(("volumeToken" = [])),
    params(("volumeID" = String, Path), ("path" = String, Query)), responses((status = 200), (status = 204))
)]
async fn entry(app: State<App>, id: Path<String>, request: Request) -> ApiResult<Response> {
    content(app, id, "/path", request).await
}

async fn content(
    State(app): State<App>,
    Path(id): Path<String>,
    route: &str,
    mut request: Request,
) -> ApiResult<Response> {
    let refused =
        || ApiError::unauthorized("send this volume's token as `Authorization: Bearer <token>`");
    let token =
        text(request.headers(), "authorization").and_then(|value| value.strip_prefix("Bearer "));
    let volume = app
        .control
        .volumes
        .open(&id, token.ok_or_else(refused)?)?
        .ok_or_else(refused)?;
    let uri = format!("{route}?{}", request.uri().query().unwrap_or_default());
    *request.uri_mut() = uri
        .parse()
        .map_err(|error| ApiError::bad_request(format!("the query is not valid: {error}")))?;
    request.headers_mut().remove(http::header::AUTHORIZATION);
    request.headers_mut().remove(API_KEY);
    request.extensions_mut().clear();
    Ok(app.control.volumes.content(&volume, request).await?)
}
