//! Sharing names with other servers, through the object store.

use axum::extract::State;
use http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Published;
use crate::App;
use crate::error::ApiResult;
use crate::extract::{Caller, Json, Path};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(publish, unpublish))
}

/// Publish a template or a snapshot to the object store
#[utoipa::path(
    post, path = "/aenv/v1/published/{name}", tag = "aenv", params(("name" = String, Path)),
    responses((status = 200, body = Published))
)]
async fn publish(
    caller: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> ApiResult<Json<Published>> {
    let (name, uploaded_bytes) = app.control.names.publish(&caller.project, &name).await?;
    Ok(Json(Published {
        name,
        uploaded_bytes,
    }))
}

/// Withdraw a published name
#[utoipa::path(
    delete, path = "/aenv/v1/published/{name}", tag = "aenv", params(("name" = String, Path)), responses((status = 204))
)]
async fn unpublish(
    caller: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> ApiResult<StatusCode> {
    app.control.names.unpublish(&caller.project, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
