//! The administrator's check of all that a home stores.

use aenv_graph::{Graph, Verified};
use axum::extract::State;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{Admin, Json};

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new().routes(routes!(verify))
}

/// Read all that is stored, and compare it with its checksums
#[utoipa::path(post, path = "/aenv/v1/verify", tag = "admin", responses((status = 200, body = Object)))]
async fn verify(_: Admin, State(graph): State<Graph>) -> ApiResult<Json<Verified>> {
    Ok(Json(graph.verify().await?))
}
