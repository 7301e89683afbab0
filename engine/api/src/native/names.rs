//! A project's names and pools.

use aenv_control::{BuildStatus, DEFAULT_TAG, Entry, Kind, split_reference};
use axum::extract::State;
use futures::{StreamExt, stream};
use http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{NameRow, PoolStatus, SpareStatus, Status, Warm, Warmed};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json};

const DEFAULT_TTL: u64 = 15 * 60;
/// Builds and starts have limits of their own. This only keeps a long list from queueing all at once.
const NAMES_AT_ONCE: usize = 32;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(list))
        .routes(routes!(warm))
}

/// The server, and the project's pools
#[utoipa::path(get, path = "/aenv/v1/status", tag = "aenv", responses((status = 200, body = Status)))]
async fn status(Caller { project, .. }: Caller, State(app): State<App>) -> Json<Status> {
    let control = &app.control;
    let (running, paused) = control.sandboxes.running_and_paused(&project);
    let pools = control.pools.statuses(&project).into_iter().map(|pool| {
        let aenv_control::PoolStatus {
            name,
            ready,
            claimed,
            warm,
            max,
            error,
        } = pool;
        PoolStatus {
            name,
            ready,
            claimed,
            warm,
            max,
            error,
        }
    });
    let spares = control
        .pools
        .spares(&project)
        .into_iter()
        .map(|spare| SpareStatus {
            name: spare.name,
            ready: spare.ready,
        });
    Json(Status {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").into(),
        backend: control.info.backend.to_string(),
        backend_reason: control.info.reason.clone(),
        running,
        paused,
        pools: pools.collect(),
        spares: spares.collect(),
        project: project.to_string(),
    })
}

/// List templates, snapshots, pools and forks
#[utoipa::path(get, path = "/aenv/v1/names", tag = "aenv", responses((status = 200, body = [NameRow])))]
async fn list(caller: Caller, State(app): State<App>) -> Json<Vec<NameRow>> {
    Json(
        app.control
            .names
            .list(&caller.project)
            .iter()
            .map(|entry| row(entry))
            .collect(),
    )
}

fn row(entry: &Entry) -> NameRow {
    let definition = &entry.definition;
    let any = |status| entry.versions.iter().any(|build| build.status == status);
    let status = if definition.kind == Kind::Fork || entry.target(DEFAULT_TAG).is_some() {
        "ready"
    } else if definition.declaration.is_some() {
        "lazy"
    } else if any(BuildStatus::Ready) {
        "ready"
    } else if any(BuildStatus::Waiting) || any(BuildStatus::Building) {
        "building"
    } else {
        "error"
    };
    let tags = entry
        .tags()
        .into_iter()
        .filter(|(tag, version)| !(*tag == DEFAULT_TAG && version.is_declared));
    NameRow {
        name: definition.name.clone(),
        kind: definition.kind.to_string(),
        id: entry.id.clone(),
        from: aenv_graph::parent_of(entry),
        status: status.into(),
        tags: tags.map(|(tag, _)| tag.to_owned()).collect(),
        file: definition.file.clone(),
        updated_at: entry.updated_at,
    }
}

/// Build names and start spares of them ahead of use
#[utoipa::path(
    post, path = "/aenv/v1/warm", tag = "aenv", request_body = Warm,
    responses((status = 200, body = [Warmed]), (status = 202, description = "Detached", body = [Warmed]))
)]
async fn warm(
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<Warm>,
) -> ApiResult<(StatusCode, Json<Vec<Warmed>>)> {
    let Warm {
        names,
        count,
        ttl,
        detach,
    } = body;
    let warm_one = move |name: String| {
        let app = app.clone();
        let project = caller.project.clone();
        let authority = caller.authority();
        async move {
            let warming = async {
                let source = app.images.source(&project, authority, &name).await?;
                let ttl = ttl.unwrap_or(DEFAULT_TTL);
                app.control
                    .pools
                    .warm(&project, source.reference(), count, ttl)
                    .await
            };
            match warming.await {
                Ok(ready) => Warmed {
                    name,
                    ready,
                    error: None,
                },
                Err(error) => {
                    if detach {
                        tracing::warn!(%project, name, %error, "cannot warm a name");
                    }
                    let spares = app.control.pools.spares(&project).into_iter();
                    let reference = app.images.existing(&project, &name);
                    let asked = split_reference(&project, &reference).0;
                    let entry = app.control.names.get(&project, asked);
                    let asked = entry.as_ref().map_or(asked, |entry| entry.name());
                    let kept = spares.filter(|kept| kept.name == asked);
                    Warmed {
                        ready: kept.map(|kept| kept.ready).sum(),
                        name,
                        error: Some(error.message),
                    }
                }
            }
        }
    };
    let work = tokio::spawn(
        stream::iter(names)
            .map(warm_one)
            .buffered(NAMES_AT_ONCE)
            .collect(),
    );
    if detach {
        return Ok((StatusCode::ACCEPTED, Json(Vec::new())));
    }
    let warmed = work
        .await
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok((StatusCode::OK, Json(warmed)))
}
