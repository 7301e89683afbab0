//! Which function answers which request. An image's name may hold `/`, so paths are matched by hand.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use bollard_stubs::models::{SystemInfo, SystemVersion, SystemVersionPlatform};
use http::{HeaderValue, StatusCode};
use percent_encoding::percent_decode_str;

use crate::container::Status;
use crate::error::{Error, Result};
use crate::request::{Query, Request, json};
use crate::{Front, archive, attach, build, create, exec, image_routes, inspect, lifecycle};

const API_VERSION: &str = "1.43";
const OLDEST_API_VERSION: &str = "1.24";
/// The release of Docker that has that API, which some clients check.
const DOCKER_VERSION: &str = concat!("24.0.0+aenv-", env!("CARGO_PKG_VERSION"));

pub(crate) async fn answer(front: Arc<Front>, request: Request) -> Response {
    let mut response = dispatch(&front, request).await.into_response();
    let headers = response.headers_mut();
    headers.insert("api-version", HeaderValue::from_static(API_VERSION));
    headers.insert("ostype", HeaderValue::from_static("linux"));
    response
}

async fn dispatch(front: &Arc<Front>, request: Request) -> Result<Response> {
    let method = request.method().clone();
    let query = Query::of(&request);
    let path = percent_decode_str(request.uri().path())
        .decode_utf8_lossy()
        .into_owned();
    let mut segments: Vec<_> = path.split('/').filter(|it| !it.is_empty()).collect();
    let is_version = |first: &&str| {
        first
            .strip_prefix('v')
            .is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
    };
    if segments.first().is_some_and(is_version) {
        segments.remove(0);
    }
    match (method.as_str(), &segments[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok(([("builder-version", "1")], "OK").into_response()),
        ("GET", ["version"]) => Ok(version()),
        ("GET", ["info"]) => Ok(info(front)),

        ("GET", ["containers", "json"]) => inspect::list(front, &query),
        ("POST", ["containers", "create"]) => create::create(front, &query, request).await,
        ("DELETE", ["containers", name]) => {
            lifecycle::remove(front, front.container(name)?, &query).await
        }
        (method, ["containers", name, verb]) => {
            on_container(front, method, name, verb, &query, request).await
        }
        ("POST", ["exec", id, "start"]) => exec::start(front, id, request).await,
        ("POST", ["exec", id, "resize"]) => exec::resize(front, id, &query).await,
        ("GET", ["exec", id, "json"]) => exec::inspect(front, id),

        ("GET", ["images", "json"]) => image_routes::list(front, &query).await,
        ("POST", ["images", "create"]) => image_routes::pull(front, &query).await,
        ("GET", ["images", name @ .., "json"]) => {
            image_routes::inspect(front, &name.join("/")).await
        }
        ("POST", ["images", name @ .., "tag"]) => {
            image_routes::tag(front, &name.join("/"), &query).await
        }
        ("DELETE", ["images", name @ ..]) => {
            image_routes::remove(front, &name.join("/"), &query).await
        }
        ("POST", ["commit"]) => image_routes::commit(front, &query, request).await,
        ("POST", ["build"]) => build::build(front, &query, request).await,

        // `docker inspect` tries each kind of object in turn, and goes on only after a 404.
        ("GET", [kind @ ("networks" | "volumes" | "plugins"), name, ..]) => Err(Error::not_found(
            format!("{name} not found: aenv does not support Docker's {kind}"),
        )),
        (_, ["images", .., verb]) => Err(left_out(&format!("`docker image {verb}`"))),
        (_, ["containers", verb]) => Err(left_out(&format!("`docker container {verb}`"))),
        (_, ["session" | "grpc"]) => Err(left_out("BuildKit's sessions: set DOCKER_BUILDKIT=0")),
        (_, ["auth"]) => Err(left_out("`docker login`: use `aenv project login`")),
        (
            _,
            [
                kind @ ("networks" | "volumes" | "plugins" | "events" | "system" | "swarm"
                | "nodes" | "services" | "tasks" | "secrets" | "configs" | "distribution"
                | "build"),
                ..,
            ],
        ) => Err(left_out(&format!("Docker's {kind} ({method} {path})"))),
        _ => Err(Error::not_found("page not found")),
    }
}

async fn on_container(
    front: &Arc<Front>,
    method: &str,
    name: &str,
    verb: &str,
    query: &Query,
    request: Request,
) -> Result<Response> {
    let container = front.container(name)?;
    match (method, verb) {
        ("GET", "json") => Ok(inspect::inspect(&container)),
        ("POST", "start") => lifecycle::start(front, container).await,
        ("POST", "stop") => lifecycle::stop(front, container, query).await,
        ("POST", "restart") => lifecycle::restart(front, container, query).await,
        ("POST", "kill") => lifecycle::kill(front, container, query).await,
        ("POST", "pause") => lifecycle::pause(front, container).await,
        ("POST", "unpause") => lifecycle::unpause(front, container).await,
        ("POST", "rename") => create::rename(front, &container, query),
        ("POST", "wait") => attach::wait(&container, query),
        ("POST", "attach") => attach::attach(container, query, request),
        ("POST", "resize") => attach::resize(&container, query).await,
        ("GET", "logs") => attach::logs(&container, query).await,
        ("POST", "exec") => exec::create(front, container, request).await,
        ("HEAD", "archive") => archive::stat(front, container, query).await,
        ("GET", "archive") => archive::get(front, container, query).await,
        ("PUT", "archive") => archive::put(front, container, query, request).await,
        (_, "top" | "stats" | "changes" | "export" | "update" | "checkpoints") => {
            Err(left_out(&format!("a container's `{verb}`")))
        }
        _ => Err(Error::not_found("page not found")),
    }
}

fn left_out(what: &str) -> Error {
    Error {
        status: StatusCode::NOT_IMPLEMENTED,
        ..Error::unsupported(what)
    }
}

fn version() -> Response {
    json(SystemVersion {
        platform: Some(SystemVersionPlatform {
            name: "aenv".into(),
        }),
        version: Some(DOCKER_VERSION.into()),
        api_version: Some(API_VERSION.into()),
        min_api_version: Some(OLDEST_API_VERSION.into()),
        os: Some("linux".into()),
        arch: Some(crate::images::ARCHITECTURE.into()),
        ..Default::default()
    })
}

fn info(front: &Front) -> Response {
    let containers = front.listed();
    let count = |wanted: &[Status]| {
        let all = containers.iter();
        Some(all.filter(|it| wanted.contains(&it.status())).count() as i64)
    };
    json(SystemInfo {
        name: Some("aenv".into()),
        containers: Some(containers.len() as i64),
        containers_running: count(&[Status::Running]),
        containers_paused: count(&[Status::Paused]),
        containers_stopped: count(&[Status::Created, Status::Exited]),
        server_version: Some(DOCKER_VERSION.into()),
        driver: Some("aenv".into()),
        operating_system: Some("aenv".into()),
        os_type: Some("linux".into()),
        architecture: Some(std::env::consts::ARCH.into()),
        memory_limit: Some(true),
        ..Default::default()
    })
}
