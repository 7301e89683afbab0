//! A cluster's gateway. Traffic for a running sandbox goes straight to its node, and all else to the scheduler.

mod commands;
mod direct;

use std::sync::Arc;

use aenv_control::Sandbox;
use aenv_model::Principal;
use aenv_node_api::{SandboxId, Traffic};
use async_trait::async_trait;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request, StatusCode};
use tokio::net::TcpListener;
use tracing::Instrument;

use self::commands::Command;
use self::direct::Relayed;
use super::repeat::{LONGEST_BODY, is_repeatable};
use super::{Route, Site, conclude, prepare, refusal, route};
use crate::Config;
use crate::error::{ApiError, ApiResult};

/// How often one request is sent at most, so that one which brings a scheduler down cannot bring down every standby.
const MOST_SENDS: usize = 3;

/// What a gateway knows of its cluster.
#[async_trait]
pub trait Directory: Send + Sync + 'static {
    fn is_healthy(&self) -> bool;
    /// Absent unless the sandbox is known to be running.
    async fn locate(&self, id: &SandboxId) -> Option<Location>;
    /// As it was last located. A node that no longer runs it fails with `NotRunning` or `NotFound`, having done nothing.
    fn recall(&self, id: &SandboxId) -> Option<Location>;
    fn forget(&self, id: &SandboxId);
    fn is_from_node(&self, request: &Request<Body>) -> bool;
    async fn answer_node(&self, request: Request<Body>) -> Response;
    async fn authenticate(&self, key: &str) -> Result<Option<Principal>, CannotTell>;
    /// Whether one leads, and answers promptly.
    async fn scheduler_answers(&self) -> bool;
    /// Sends a request to the scheduler once, waiting for one to take over if need be.
    async fn pass(&self, request: Request<Body>) -> Result<Response, Unanswered>;
}

#[derive(Clone)]
pub struct Location {
    pub sandbox: Arc<Sandbox>,
    pub node: Arc<dyn Traffic>,
}

/// The keys cannot be read, so the request is the scheduler's to judge.
pub struct CannotTell;

pub enum Unanswered {
    NotSent(String),
    /// It may have been acted on.
    Cut(String),
}

/// Serves until `terminate` completes.
pub async fn serve(
    listener: TcpListener,
    directory: Arc<dyn Directory>,
    config: Config,
    terminate: impl Future<Output = ()>,
) {
    let tls = config.tls.clone();
    let gateway = Arc::new(Gateway { directory, config });
    crate::run(
        listener,
        tls.as_ref(),
        move |request| gateway.clone().handle(request),
        terminate,
    )
    .await;
}

struct Gateway {
    directory: Arc<dyn Directory>,
    config: Config,
}

impl Gateway {
    async fn handle(self: Arc<Self>, request: Request<Body>) -> Response {
        if self.directory.is_from_node(&request) {
            return self.directory.answer_node(request).await;
        }
        let span = match request.uri().path() {
            "/health" => tracing::Span::none(),
            _ => aenv_trace::serve("gateway", &request),
        };
        match self.send(request).instrument(span).await {
            (response, Some(command)) if response.status() == StatusCode::OK => {
                response.map(|body| command.follow(self, body))
            }
            (response, _) => response,
        }
    }

    /// Also says whether the request was for a command's stream.
    async fn send(&self, mut request: Request<Body>) -> (Response, Option<Command>) {
        // Routing rewrites these, and the scheduler routes for itself.
        let uri = request.uri().clone();
        let headers = request.headers().clone();
        let site = Site::of(self.config.domain.as_deref(), &request);
        let route = route(self.config.domain.as_deref(), &mut request);
        let is_traffic = route.is_some();
        let mut command = None;
        match route {
            None if uri.path() == "/health" => return (self.health().into_response(), None),
            Some(Ok(Route::Port { id, port })) => {
                command = Command::of(&id, port, request.uri().path(), &uri, &headers);
                request = match self.relay(&id, port, request).await {
                    Ok(Relayed::NotThere(request)) => request,
                    Ok(Relayed::Answered(response)) => return (site.confine(response), command),
                    Err(error) => return (site.confine(refusal(Some(&id), error)), None),
                };
            }
            _ => {}
        }
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        (
            self.pass(request, is_traffic).await.into_response(),
            command,
        )
    }

    fn health(&self) -> ApiResult<StatusCode> {
        let unwell = || {
            ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the gateway cannot reach the database",
            )
        };
        self.directory
            .is_healthy()
            .then_some(StatusCode::NO_CONTENT)
            .ok_or_else(unwell)
    }

    async fn pass(&self, mut request: Request<Body>, is_traffic: bool) -> ApiResult<Response> {
        let client = prepare(&mut request, true);
        request
            .headers_mut()
            .entry("x-forwarded-proto")
            .or_insert(HeaderValue::from_static(self.config.scheme()));
        aenv_trace::pass_on(request.headers_mut());
        let answer = if is_repeatable(&request, is_traffic) {
            let (head, body) = request.into_parts();
            let unread =
                |error| ApiError::bad_request(format!("the request's body was cut short: {error}"));
            let body = axum::body::to_bytes(body, LONGEST_BODY)
                .await
                .map_err(unread)?;
            self.pass_until_answered(Request::from_parts(head, body))
                .await
        } else {
            self.directory.pass(request).await
        };
        match answer {
            Ok(response) => conclude(response, client, ()),
            Err(Unanswered::NotSent(why)) => {
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why))
            }
            Err(Unanswered::Cut(why)) => Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, why)),
        }
    }

    async fn pass_until_answered(&self, request: Request<Bytes>) -> Result<Response, Unanswered> {
        let send = || self.directory.pass(request.clone().map(Body::from));
        for _ in 1..MOST_SENDS {
            match send().await {
                Err(Unanswered::Cut(_)) => {}
                // A scheduler that is on its way out fails calls which its successor will not.
                Ok(response) if response.status().is_server_error() => {
                    if self.directory.scheduler_answers().await {
                        return Ok(response);
                    }
                }
                answer => return answer,
            }
        }
        send().await
    }
}
