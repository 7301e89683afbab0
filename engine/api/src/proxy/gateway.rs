//! A cluster's gateway. Traffic for a running sandbox goes straight to its node, and all else to the scheduler.

use std::sync::Arc;

use aenv_control::Sandbox;
use aenv_model::{Error, Principal};
use aenv_node_api::{SandboxId, Traffic};
use aenv_wire::ENVD_PORT;
use async_trait::async_trait;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::access::{self, Access};
use super::repeat::{LONGEST_BODY, is_repeatable};
use super::{Route, Site, conclude, explain, prepare, refusal, route, set_forwarded};
use crate::Config;
use crate::error::{ApiError, ApiResult};
use crate::extract::{API_KEY, text};

/// How often one request is sent at most, so that one which brings a scheduler down cannot bring down every standby.
const MOST_SENDS: usize = 3;

/// What a gateway knows of its cluster.
#[async_trait]
pub trait Directory: Send + Sync + 'static {
    fn is_healthy(&self) -> bool;
    /// Absent unless the sandbox is known to be running.
    async fn locate(&self, id: &SandboxId) -> Option<(Sandbox, Box<dyn Traffic>)>;
    async fn authenticate(&self, key: &str) -> Option<Principal>;
    /// Whether one leads, and answers promptly.
    async fn scheduler_answers(&self) -> bool;
    /// Sends a request to the scheduler once, waiting for one to take over if need be.
    async fn pass(&self, request: Request<Body>) -> Result<Response, Unanswered>;
}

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
    async fn handle(self: Arc<Self>, mut request: Request<Body>) -> Response {
        // Routing rewrites these, and the scheduler routes for itself.
        let uri = request.uri().clone();
        let headers = request.headers().clone();
        let site = Site::of(self.config.domain.as_deref(), &request);
        let route = route(self.config.domain.as_deref(), &mut request);
        let is_traffic = route.is_some();
        match route {
            None if uri.path() == "/health" => return self.health().into_response(),
            Some(Ok(Route::Port { id, port })) => {
                if let Some((sandbox, node)) = self.find_direct(&id).await {
                    let relayed = self.relay(&sandbox, &*node, port, request).await;
                    return site.confine(relayed.unwrap_or_else(|error| refusal(Some(&id), error)));
                }
            }
            _ => {}
        }
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        self.pass(request, is_traffic).await.into_response()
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

    async fn find_direct(&self, id: &str) -> Option<(Sandbox, Box<dyn Traffic>)> {
        let (sandbox, node) = self.directory.locate(&id.parse().ok()?).await?;
        // The scheduler can tell that a sandbox is idle only if it sees all of its traffic.
        let is_watched =
            sandbox.profile.timeouts.idle.is_some() && self.directory.scheduler_answers().await;
        (!is_watched).then_some((sandbox, node))
    }

    async fn relay(
        &self,
        sandbox: &Sandbox,
        node: &dyn Traffic,
        port: u16,
        mut request: Request<Body>,
    ) -> ApiResult<Response> {
        let principal = match text(request.headers(), API_KEY) {
            Some(key) => self.directory.authenticate(key).await,
            None => None,
        };
        if access::check(principal, sandbox, port, &mut request)? == Access::HealthOnly {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        let client = prepare(&mut request, port != ENVD_PORT);
        let sent = async {
            if port == ENVD_PORT {
                return node.envd(sandbox.id.clone(), request).await;
            }
            set_forwarded(self.config.scheme(), sandbox, port, request.headers_mut());
            // No connection is kept, since a gateway does not hear of the captures that would cut it.
            let stream = TokioIo::new(node.dial(sandbox.id.clone(), None, port).await?);
            let failed = |error: hyper::Error| Error::internal(format!("port {port}: {error}"));
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream)
                .await
                .map_err(failed)?;
            tokio::spawn(connection.with_upgrades());
            Ok(sender
                .send_request(request)
                .await
                .map_err(failed)?
                .map(Body::new))
        };
        conclude(
            sent.await
                .map_err(|error| explain(Some(sandbox), port, error))?,
            client,
            (),
        )
    }

    async fn pass(&self, mut request: Request<Body>, is_traffic: bool) -> ApiResult<Response> {
        let client = prepare(&mut request, true);
        request
            .headers_mut()
            .entry("x-forwarded-proto")
            .or_insert(HeaderValue::from_static(self.config.scheme()));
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
