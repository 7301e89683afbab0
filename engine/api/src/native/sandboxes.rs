//! Sandboxes in every state, and forks of any source.

use std::time::Duration;

use aenv_control::{Egress, Ingress, Request, Sandbox};
use axum::extract::State;
use http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{
    Access, Child, Connect, DeleteSandboxes, Deleted, Event, Fork, Latency, Rollback, SandboxRow,
};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Id, Json};

/// Seconds, for a request and a source that name no timeout.
const DEFAULT_TIMEOUT: u64 = 3600;
/// A sandbox that is too busy to be measured is still described.
const MEASURING: Duration = Duration::from_secs(5);

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(info))
        .routes(routes!(events))
        .routes(routes!(latencies))
        .routes(routes!(fork))
        .routes(routes!(connect))
        .routes(routes!(rollback))
        .routes(routes!(delete))
}

pub(super) fn row(sandbox: &Sandbox) -> SandboxRow {
    SandboxRow {
        id: sandbox.id.to_string(),
        state: sandbox.state().to_string(),
        source: sandbox.source.clone(),
        template: sandbox.template.clone(),
        labels: sandbox.labels.clone(),
        index: sandbox.child.as_ref().map_or(sandbox.index, |it| it.index),
        cpus: sandbox.profile.machine.cpus,
        memory_mib: sandbox.profile.machine.memory_mib,
        started_at: sandbox.started_at,
        ends_at: sandbox
            .ends_at
            .filter(|_| sandbox.is_live() || sandbox.wakes_on_use),
        cause: sandbox.cause().map(String::from),
        services: sandbox.services(),
        limits_hit: sandbox.limits_hit().names().map(String::from).collect(),
        job: sandbox.child.as_ref().map(|child| child.job.clone()),
        usage: None,
    }
}

pub(super) fn events_of(sandbox: &Sandbox) -> Vec<Event> {
    let event = |event: &aenv_control::Event| Event {
        at: event.at,
        state: event.state.to_string(),
        cause: event.cause.clone(),
    };
    sandbox.events.iter().map(event).collect()
}

/// Describe a sandbox in any state
#[utoipa::path(
    get, path = "/aenv/v1/sandboxes/{id}", tag = "aenv", params(("id" = String, Path)),
    responses((status = 200, body = SandboxRow))
)]
async fn info(caller: Caller, State(app): State<App>, Id(id): Id) -> ApiResult<Json<SandboxRow>> {
    let sandboxes = &app.control.sandboxes;
    if sandboxes.look_at(&caller.project, &id)?.state() == aenv_node_api::State::Running {
        let _ = tokio::time::timeout(MEASURING, sandboxes.measure(&caller.project, &id)).await;
    }
    Ok(Json(row(&*sandboxes.look_at(&caller.project, &id)?)))
}

/// List what has happened to a sandbox, even one that was lately deleted
#[utoipa::path(
    get, path = "/aenv/v1/sandboxes/{id}/events", tag = "aenv", params(("id" = String, Path)),
    responses((status = 200, body = [Event]))
)]
async fn events(caller: Caller, State(app): State<App>, Id(id): Id) -> ApiResult<Json<Vec<Event>>> {
    let (sandbox, _) = app.control.sandboxes.recall(&caller.project, &id)?;
    Ok(Json(events_of(&sandbox)))
}

/// List how long the project's latest starts, pauses and captures took
#[utoipa::path(get, path = "/aenv/v1/latencies", tag = "aenv", responses((status = 200, body = [Latency])))]
async fn latencies(caller: Caller, State(app): State<App>) -> Json<Vec<Latency>> {
    let phases = app.control.sandboxes.phases(&caller.project).into_iter();
    Json(
        phases
            .map(|it| Latency {
                phase: it.state.to_string(),
                at: it.began,
                millis: it.seconds * 1000.0,
            })
            .collect(),
    )
}

/// Start children of a template, a snapshot, a pool, an image or a sandbox
#[utoipa::path(post, path = "/aenv/v1/fork", tag = "aenv", request_body = Fork, responses((status = 201, body = [Child])))]
async fn fork(
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<Fork>,
) -> ApiResult<(StatusCode, Json<Vec<Child>>)> {
    let Fork {
        source,
        count,
        timeout,
        seed,
        env,
        labels,
        cpus,
        memory_mib,
        memory,
        internet_access,
        public_ports,
    } = body;
    let fallback_timeout = Some(DEFAULT_TIMEOUT);
    let boot = memory == Some(false);
    let request = Request {
        timeout,
        fallback_timeout,
        seed,
        env,
        labels,
        boot,
        cpus,
        memory_mib,
        egress: (internet_access == Some(false)).then(|| Egress {
            internet_access,
            ..Egress::default()
        }),
        ingress: public_ports.map(|public| Ingress {
            private: !public,
            host_mask: None,
        }),
        ..Request::default()
    };
    if let Ok(parent) = source.parse() {
        app.upstreams.close(&parent);
    }
    let source = app
        .images
        .source(&caller.project, caller.authority(), &source)
        .await?;
    let children = app
        .control
        .starts
        .fork(
            &caller.project,
            source.reference(),
            count.unwrap_or(1),
            request,
        )
        .await?;
    let children = (0..).zip(children).map(|(index, child)| match child {
        Ok(child) => Child {
            index,
            id: Some(child.id.to_string()),
            access_token: Some(child.access_token.clone()),
            error: None,
        },
        Err(error) => Child {
            index,
            id: None,
            access_token: None,
            error: Some(error.message),
        },
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

/// Get a sandbox's token, resuming it if it is paused
#[utoipa::path(
    post, path = "/aenv/v1/sandboxes/{id}/connect", tag = "aenv", params(("id" = String, Path)),
    request_body = Connect, responses((status = 200, body = Access))
)]
async fn connect(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<Connect>,
) -> ApiResult<Json<Access>> {
    let options = aenv_control::Connect {
        boot: body.memory == Some(false),
        ..Default::default()
    };
    let (sandbox, resumed) = app
        .control
        .sandboxes
        .connect(&caller.project, &id, options)
        .await?;
    Ok(Json(Access {
        id: id.into(),
        access_token: sandbox.access_token.clone(),
        resumed,
    }))
}

/// Put a sandbox back to a snapshot, under the same id
#[utoipa::path(
    post, path = "/aenv/v1/sandboxes/{id}/rollback", tag = "aenv", params(("id" = String, Path)),
    request_body = Rollback, responses((status = 204))
)]
async fn rollback(
    caller: Caller,
    State(app): State<App>,
    Id(id): Id,
    Json(body): Json<Rollback>,
) -> ApiResult<StatusCode> {
    // Nothing is pulled for a sandbox that does not exist.
    app.control.sandboxes.get(&caller.project, &id)?;
    let source = app
        .images
        .source(&caller.project, caller.authority(), &body.snapshot)
        .await?;
    app.control
        .sandboxes
        .rollback(&caller.project, &id, source.reference())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete every sandbox that has some labels
#[utoipa::path(
    post, path = "/aenv/v1/sandboxes/delete", tag = "aenv", request_body = DeleteSandboxes,
    responses((status = 200, body = Deleted))
)]
async fn delete(
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<DeleteSandboxes>,
) -> ApiResult<Json<Deleted>> {
    if body.labels.is_empty() && !body.all {
        return Err(ApiError::bad_request(
            "give labels, or set `all` to delete every sandbox of the project",
        ));
    }
    let deleted = app
        .control
        .sandboxes
        .kill_matching(&caller.project, |sandbox| sandbox.has_labels(&body.labels))
        .await?;
    Ok(Json(Deleted {
        deleted: deleted.into_iter().map(String::from).collect(),
    }))
}
