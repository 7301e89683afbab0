//! The proxy into sandboxes. Tokens are checked here, because envd checks nothing.

mod access;
pub mod gateway;
mod origin;
mod repeat;
mod route;
mod signer;
mod upstream;

use std::pin::Pin;
use std::task::{Context, Poll};

use aenv_control::Sandbox;
use aenv_model::ErrorKind;
use aenv_node_api::{SandboxId, State};
use aenv_wire::ENVD_PORT;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Version, header};
use http_body::{Frame, SizeHint};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use self::access::Access;
pub(crate) use self::origin::Site;
use self::route::Route;
pub(crate) use self::route::route;
use self::signer::Signature;
pub(crate) use self::signer::Signers;
pub(crate) use self::upstream::Upstreams;
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{API_KEY, text};

pub(crate) async fn forward(
    app: &App,
    route: ApiResult<Route>,
    request: Request<Body>,
) -> Response {
    let id = match &route {
        Ok(Route::Port { id, .. }) => Some(id.clone()),
        _ => None,
    };
    let outcome = async { relay(app, route?, request).await }.await;
    outcome.unwrap_or_else(|error| refusal(id.as_deref(), error))
}

fn refusal(id: Option<&str>, ApiError { status, message }: ApiError) -> Response {
    let mut body = serde_json::json!({"code": status.as_u16(), "message": message});
    if let Some(id) = id {
        body["sandboxId"] = id.into();
    }
    (status, axum::Json(body)).into_response()
}

async fn relay(app: &App, route: Route, mut request: Request<Body>) -> ApiResult<Response> {
    let (sandbox, port) = match route {
        Route::Signed => {
            let unsigned = || ApiError::unauthorized("this URL has no valid signature");
            let signature = Signature::of(&request).ok_or_else(unsigned)??;
            (app.signers.find(&app.control, signature).await?, ENVD_PORT)
        }
        Route::Port { id, port } => {
            let sandbox = id
                .parse()
                .ok()
                .and_then(|id: SandboxId| app.control.sandboxes.find(&id));
            (sandbox.ok_or_else(|| not_found(None))?, port)
        }
    };
    let principal =
        text(request.headers(), API_KEY).and_then(|key| app.control.keys.authenticate(key));
    if access::check(principal, &sandbox, port, &mut request)? == Access::HealthOnly {
        let answers = sandbox.is_live() || sandbox.state() == State::Paused && sandbox.wakes_on_use;
        return if answers {
            Ok(StatusCode::NO_CONTENT.into_response())
        } else {
            Err(not_found(Some(&sandbox)))
        };
    }
    let failed = |error: aenv_model::Error| failure(app, &sandbox.id, port, error);
    let visit = app
        .control
        .sandboxes
        .visit(&sandbox.id)
        .await
        .map_err(failed)?;

    let client = prepare(&mut request, port != ENVD_PORT);
    if port == ENVD_PORT {
        let response = app.control.traffic.envd(sandbox.id.clone(), request).await;
        return Ok(answer(response.map_err(failed)?, visit));
    }

    set_forwarded(app.scheme(), &sandbox, port, request.headers_mut());
    let sent = app
        .upstreams
        .send(&app.control, &visit.sandbox(), port, request)
        .await;
    let (response, connection) = sent.map_err(failed)?;
    let connection =
        Some(connection).filter(|_| response.status() != StatusCode::SWITCHING_PROTOCOLS);
    conclude(response.map(Body::new), client, (visit, connection))
}

/// Makes a request fit for the next hop. Gives the client's side if it asks to switch protocols, and may.
fn prepare(request: &mut Request<Body>, may_switch: bool) -> Option<OnUpgrade> {
    *request.version_mut() = Version::HTTP_11;
    let protocol = upgrade(request.headers()).filter(|_| may_switch);
    strip_hop_headers(request.headers_mut());
    request.headers_mut().insert(header::UPGRADE, protocol?);
    request
        .headers_mut()
        .insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    Some(hyper::upgrade::on(request))
}

/// Passes a response on, and joins the two sides if it switches protocols.
fn conclude(
    mut response: Response,
    client: Option<OnUpgrade>,
    guard: impl Send + Unpin + 'static,
) -> ApiResult<Response> {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(answer(response, guard));
    }
    let client = client.ok_or_else(|| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            "the sandbox switched protocols unasked",
        )
    })?;
    let server = hyper::upgrade::on(&mut response);
    tokio::spawn(async move {
        let _guard = guard;
        if let Ok((client, server)) = tokio::try_join!(client, server) {
            // Either side may hang up, and that is all that an error here means.
            let _ =
                tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                    .await;
        }
    });
    Ok(response.map(|_| Body::empty()))
}

/// Passes a response on unbuffered, keeping `guard` until its last byte.
fn answer(mut response: Response, guard: impl Send + Unpin + 'static) -> Response {
    *response.version_mut() = Version::HTTP_11;
    strip_hop_headers(response.headers_mut());
    response.headers_mut().remove(header::TRANSFER_ENCODING);
    response.map(|body| {
        Body::new(Guarded {
            body,
            _guard: guard,
        })
    })
}

/// The SDKs tell a sandbox that is gone or paused by this status and the words "was not found".
fn not_found(sandbox: Option<&Sandbox>) -> ApiError {
    let why = match sandbox.map(|sandbox| (sandbox.state(), sandbox.cause())) {
        Some((State::Paused, _)) => ": it is paused".into(),
        Some((State::Stopped, Some(cause))) => format!(": it stopped ({cause})"),
        _ => String::new(),
    };
    ApiError::new(
        StatusCode::BAD_GATEWAY,
        format!("The sandbox was not found{why}"),
    )
}

fn failure(app: &App, id: &SandboxId, port: u16, error: aenv_model::Error) -> ApiError {
    explain(app.control.sandboxes.find(id).as_deref(), port, error)
}

fn explain(sandbox: Option<&Sandbox>, port: u16, error: aenv_model::Error) -> ApiError {
    let stopped = sandbox.is_none_or(|sandbox| sandbox.state() == State::Stopped);
    match error.kind {
        kind if stopped || matches!(kind, ErrorKind::NotFound | ErrorKind::NotRunning) => {
            not_found(sandbox)
        }
        ErrorKind::PortClosed => ApiError::new(
            StatusCode::BAD_GATEWAY,
            format!("The sandbox is running but port is not open: {port}"),
        ),
        ErrorKind::Exhausted
        | ErrorKind::Invalid
        | ErrorKind::Forbidden
        | ErrorKind::Unavailable => error.into(),
        _ => ApiError::new(
            StatusCode::BAD_GATEWAY,
            format!("The sandbox did not answer: {error}"),
        ),
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = HeaderName> {
    let lists = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    lists
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
}

fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let protocol = headers.get(header::UPGRADE)?;
    connection_options(headers)
        .any(|option| option == header::UPGRADE)
        .then(|| protocol.clone())
}

fn strip_hop_headers(headers: &mut HeaderMap) {
    for name in connection_options(headers).collect::<Vec<_>>() {
        headers.remove(name);
    }
    for name in [
        header::CONNECTION,
        header::UPGRADE,
        header::EXPECT,
        header::PROXY_AUTHORIZATION,
    ] {
        headers.remove(name);
    }
}

fn set_forwarded(scheme: &'static str, sandbox: &Sandbox, port: u16, headers: &mut HeaderMap) {
    headers
        .entry("x-forwarded-proto")
        .or_insert(HeaderValue::from_static(scheme));
    let mask = sandbox
        .ingress
        .host_mask
        .as_ref()
        .map(|mask| mask.replace("${PORT}", &port.to_string()));
    let mask = mask.and_then(|mask| HeaderValue::try_from(mask).ok());
    let masked_host = mask.and_then(|mask| headers.insert(header::HOST, mask));
    if let Some(host) = masked_host {
        headers.insert("x-forwarded-host", host);
    }
    headers
        .entry(header::HOST)
        .or_insert(HeaderValue::from_static("localhost"));
}

struct Guarded<G> {
    body: Body,
    _guard: G,
}

impl<G: Unpin> http_body::Body for Guarded<G> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
