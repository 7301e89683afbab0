//! The administrator's check and collection of all that a home stores.

use aenv_graph::{Graph, Verified};
use axum::extract::State;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiResult;
use crate::extract::{Admin, Json};
use crate::native::Collected;

pub(super) fn routes() -> OpenApiRouter<Graph> {
    OpenApiRouter::new()
        .routes(routes!(verify))
        .routes(routes!(gc))
}

/// Read all that is stored, and compare it with its checksums
#[utoipa::path(post, path = "/aenv/v1/verify", tag = "admin", responses((status = 200, body = Object)))]
async fn verify(_: Admin, State(graph): State<Graph>) -> ApiResult<Json<Verified>> {
    Ok(Json(graph.verify().await?))
}

/// Delete untagged builds, unused cached steps and every snapshot that nothing holds
#[utoipa::path(post, path = "/aenv/v1/gc", tag = "admin", responses((status = 200, body = Collected)))]
async fn gc(_: Admin, State(graph): State<Graph>) -> ApiResult<Json<Collected>> {
    let collected = graph.collector().gc().await?;
    Ok(Json(Collected {
        snapshots_deleted: collected.deleted,
        snapshots_kept: collected.kept,
    }))
}
