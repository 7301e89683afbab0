//! A project's names and pools.

use aenv_control::{DEFAULT_TAG, Entry, split_reference};
use aenv_graph::view::{NameKind, NameState, NameView};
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
    let tally = control.sandboxes.tally(&project);
    let pools = control.pools.statuses(&project).into_iter().map(Into::into);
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
        running: tally.running + tally.children,
        paused: tally.paused,
        pools: pools.collect(),
        spares: spares.collect(),
        project: project.to_string(),
    })
}

/// List templates, snapshots, pools and forks
#[utoipa::path(get, path = "/aenv/v1/names", tag = "aenv", responses((status = 200, body = [NameRow])))]
async fn list(caller: Caller, State(app): State<App>) -> ApiResult<Json<Vec<NameRow>>> {
    let names = app.graph.all_names(&caller.project).await?.into_iter();
    let rows = names.filter_map(|(view, entry)| row(view, entry.as_deref()));
    Ok(Json(rows.collect()))
}

/// Absent for a name that is not defined, unless a file's build of it is under way or has failed.
fn row(view: NameView, entry: Option<&Entry>) -> Option<NameRow> {
    let state = match view.state {
        _ if entry.is_none() && view.file.is_none() => return None,
        NameState::Waiting | NameState::Skipped | NameState::Cancelled => {
            aenv_graph::state_of(entry?)
        }
        state => state,
    };
    let is_cut_short = view.state == NameState::Cancelled && view.kind == NameKind::Job;
    let status = match state {
        _ if is_cut_short => "error",
        NameState::Ready => "ready",
        NameState::Lazy => "lazy",
        NameState::Building | NameState::Running => "building",
        _ => "error",
    };
    let kind = match view.kind {
        NameKind::Template | NameKind::Group => "template",
        NameKind::Snapshot => "snapshot",
        NameKind::Pool => "pool",
        NameKind::Fork | NameKind::Job => "fork",
    };
    let tags = entry.into_iter().flat_map(Entry::tags);
    let tags = tags.filter(|(tag, version)| !(*tag == DEFAULT_TAG && version.is_declared));
    Some(NameRow {
        name: view.name,
        kind: kind.into(),
        id: entry.map(|entry| entry.id.clone()).unwrap_or_default(),
        from: view.from,
        status: status.into(),
        error: view.note.filter(|_| status == "error"),
        tags: tags.map(|(tag, _)| tag.to_owned()).collect(),
        file: view.file,
        updated_at: entry.map_or(view.updated_at, |entry| entry.updated_at),
    })
}

impl From<aenv_control::PoolStatus> for PoolStatus {
    fn from(pool: aenv_control::PoolStatus) -> Self {
        Self {
            name: pool.name,
            ready: pool.ready,
            claimed: pool.claimed,
            warm: pool.warm,
            max: pool.max,
            error: pool.error,
        }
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
