//! The administrator's routes: keys, metrics and shutdown.

use aenv_control::KeyInfo;
use aenv_model::Project;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{StatusCode, header};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Key, NewKey, Shutdown};
use crate::App;
use crate::error::ApiResult;
use crate::extract::{Admin, Json, Path};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_keys, create_key))
        .routes(routes!(revoke_key))
        .routes(routes!(rotate_key))
        .routes(routes!(metrics))
        .routes(routes!(shutdown))
}

fn key(info: KeyInfo, key: Option<String>) -> Key {
    Key {
        id: info.id,
        project: info.project.map(|it| it.to_string()),
        created_at: info.created_at,
        key,
    }
}

/// List API keys
#[utoipa::path(get, path = "/aenv/v1/keys", tag = "admin", responses((status = 200, body = [Key])))]
async fn list_keys(_: Admin, State(app): State<App>) -> Json<Vec<Key>> {
    Json(
        app.control
            .keys
            .list()
            .into_iter()
            .map(|info| key(info, None))
            .collect(),
    )
}

/// Make a key for a project
#[utoipa::path(post, path = "/aenv/v1/keys", tag = "admin", request_body = NewKey, responses((status = 201, body = Key)))]
async fn create_key(
    _: Admin,
    State(app): State<App>,
    Json(body): Json<NewKey>,
) -> ApiResult<(StatusCode, Json<Key>)> {
    let (info, secret) = app
        .control
        .keys
        .create(Project::parse(&body.project)?)
        .await?;
    Ok((StatusCode::CREATED, Json(key(info, Some(secret)))))
}

/// Revoke a key
#[utoipa::path(delete, path = "/aenv/v1/keys/{id}", tag = "admin", params(("id" = String, Path)), responses((status = 204)))]
async fn revoke_key(
    _: Admin,
    State(app): State<App>,
    Path(id): Path<String>,
) -> ApiResult<StatusCode> {
    app.control.keys.revoke(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Replace a key
#[utoipa::path(
    post, path = "/aenv/v1/keys/{id}/rotate", tag = "admin", params(("id" = String, Path)),
    responses((status = 200, body = Key))
)]
async fn rotate_key(
    _: Admin,
    State(app): State<App>,
    Path(id): Path<String>,
) -> ApiResult<Json<Key>> {
    if id == aenv_control::ADMIN_KEY_ID {
        app.refuse_in_cluster(
            "change the administrator's key in the schedulers' AENV_API_KEY, and restart them",
        )?;
    }
    let (info, secret) = app.control.keys.rotate(&id).await?;
    Ok(Json(key(info, Some(secret))))
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "admin", responses((status = 200, body = String, content_type = OPEN_METRICS)))]
async fn metrics(_: Admin, State(app): State<App>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, OPEN_METRICS)],
        app.control.encode_metrics(),
    )
}

/// Pause every sandbox and stop the server
#[utoipa::path(post, path = "/aenv/v1/shutdown", tag = "admin", responses((status = 200, body = Shutdown)))]
async fn shutdown(_: Admin, State(app): State<App>) -> ApiResult<Json<Shutdown>> {
    app.refuse_in_cluster(
        "stop its nodes and then its other roles with SIGTERM, which pauses every sandbox",
    )?;
    // In a task of its own, so that a client which hangs up does not cut it short.
    let shut_down = tokio::spawn(async move { app.shut_down().await.clone() })
        .await
        .unwrap_or_default();
    Ok(Json(Shutdown {
        pid: std::process::id(),
        paused: shut_down.paused,
        warnings: shut_down.warnings,
    }))
}
