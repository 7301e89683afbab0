//! Plain TCP to a sandbox's port.

use std::num::NonZeroU16;

use aenv_node_api::SandboxId;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Id, Query, text};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(tunnel))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Destination {
    #[param(value_type = u16, minimum = 1)]
    port: NonZeroU16,
    /// Of a group. Its main one when absent.
    service: Option<String>,
}

/// Upgrade the connection to a TCP stream to a port
#[utoipa::path(
    get, path = "/aenv/v1/sandboxes/{id}/tunnel", tag = "aenv", params(("id" = String, Path), Destination),
    responses((status = 101, description = "The stream follows"))
)]
async fn tunnel(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    destination: ApiResult<Query<Destination>>,
    request: Request,
) -> ApiResult<Response> {
    app.control.sandboxes.get(&caller.project, &id)?;
    let Query(destination) = destination?;
    if text(request.headers(), header::UPGRADE.as_str()) != Some("tcp") {
        return Err(ApiError::bad_request(
            "send `Connection: Upgrade` and `Upgrade: tcp`, or use `aenv forward`",
        ));
    }
    join(&app, id, destination, request).await?;
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn join(app: &App, id: SandboxId, to: Destination, request: Request) -> ApiResult<()> {
    let visit = app.control.sandboxes.visit(&id).await?;
    let traffic = &app.control.traffic;
    let mut server = traffic
        .dial(id, to.service.as_deref(), to.port.get())
        .await?;
    let client = hyper::upgrade::on(request);
    tokio::spawn(async move {
        let _visit = visit;
        if let Ok(client) = client.await {
            // Either side may hang up, and that is all that an error here means.
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut server).await;
        }
    });
    Ok(())
}
