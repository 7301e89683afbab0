//! Sending a sandbox's traffic straight to its node.
//!
//! A route that is recalled may be out of date. The node then refuses, and the request goes to the scheduler instead.

use std::time::{Duration, Instant};

use aenv_model::{Error, ErrorKind};
use aenv_node_api::SandboxId;
use aenv_wire::connect::MAX_MESSAGE;
use aenv_wire::{ENVD_PORT, route};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use http_body::Body as _;
use hyper_util::rt::TokioIo;

use super::{Gateway, Location};
use crate::error::{ApiError, ApiResult};
use crate::extract::{API_KEY, text};
use crate::proxy::access::{self, Access};
use crate::proxy::repeat::LONGEST_BODY;
use crate::proxy::{conclude, explain, prepare, set_forwarded};

/// A pause cuts a request that has taken this long, and input that was cut may have arrived in part.
const LONGEST_UNCUT: Duration = Duration::from_secs(30);

#[allow(clippy::large_enum_variant)]
pub enum Relayed {
    Answered(Response),
    /// Nothing was done, and the request still has its body.
    NotThere(Request<Body>),
}

impl Gateway {
    pub(super) async fn relay(
        &self,
        id: &str,
        port: u16,
        mut request: Request<Body>,
    ) -> ApiResult<Relayed> {
        let Ok(id) = id.parse::<SandboxId>() else {
            return Ok(Relayed::NotThere(request));
        };
        // A check of health may be answered from the record alone.
        let may_be_stale =
            port != ENVD_PORT || can_be_kept(&request) && request.uri().path() != route::HEALTH;
        let Some(location) = self.find(&id, may_be_stale).await else {
            return Ok(Relayed::NotThere(request));
        };
        let principal = match text(request.headers(), API_KEY) {
            Some(key) => self.directory.authenticate(key).await,
            None => Ok(None),
        };
        let Ok(principal) = principal else {
            return Ok(Relayed::NotThere(request));
        };
        if access::check(principal, &location.sandbox, port, &mut request)? == Access::HealthOnly {
            return Ok(Relayed::Answered(StatusCode::NO_CONTENT.into_response()));
        }
        let relayed = match port {
            ENVD_PORT => to_envd(&location, request).await,
            _ => self.to_port(&location, port, request).await,
        };
        if !matches!(relayed, Ok(Relayed::Answered(_))) {
            self.directory.forget(&id);
        }
        relayed
    }

    async fn find(&self, id: &SandboxId, may_be_stale: bool) -> Option<Location> {
        let location = match self.directory.recall(id).filter(|_| may_be_stale) {
            Some(location) => location,
            None => self.directory.locate(id).await?,
        };
        // The scheduler can tell that a sandbox is idle only if it sees all of its traffic.
        let can_idle = location.sandbox.profile.timeouts.idle.is_some();
        let is_watched = can_idle && self.directory.scheduler_answers().await;
        (!is_watched).then_some(location)
    }

    async fn to_port(
        &self,
        Location { sandbox, node }: &Location,
        port: u16,
        mut request: Request<Body>,
    ) -> ApiResult<Relayed> {
        // No connection is kept, since a gateway does not hear of the captures that would cut it.
        let stream = match node.dial(sandbox.id.clone(), None, port).await {
            Err(error) if is_not_there(&error) => return Ok(Relayed::NotThere(request)),
            dialled => dialled.map_err(|error| explain(Some(sandbox), port, error))?,
        };
        let client = prepare(&mut request, true);
        set_forwarded(self.config.scheme(), sandbox, port, request.headers_mut());
        aenv_trace::pass_on(request.headers_mut());
        let sent = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection.with_upgrades());
            sender.send_request(request).await
        };
        let failed = |error| {
            explain(
                Some(sandbox),
                port,
                Error::internal(format!("port {port}: {error}")),
            )
        };
        conclude(sent.await.map_err(failed)?.map(Body::new), client, ()).map(Relayed::Answered)
    }
}

async fn to_envd(
    Location { sandbox, node }: &Location,
    mut request: Request<Body>,
) -> ApiResult<Relayed> {
    prepare(&mut request, false);
    let mut kept = None;
    if can_be_kept(&request) {
        let (head, body) = request.into_parts();
        let unread =
            |error| ApiError::bad_request(format!("cannot read the request's body: {error}"));
        let body = axum::body::to_bytes(body, MAX_MESSAGE)
            .await
            .map_err(unread)?;
        request = kept
            .insert(Request::from_parts(head, body))
            .clone()
            .map(Body::from);
    }
    let is_input = request.uri().path() == route::SEND_INPUT;
    let sent_at = Instant::now();
    let answer = node.envd(sandbox.id.clone(), request).await;
    let may_be_cut = is_input && sent_at.elapsed() >= LONGEST_UNCUT;
    match (answer, kept) {
        (Ok(response), _) => conclude(response, None, ()).map(Relayed::Answered),
        (Err(error), Some(kept)) if is_not_there(&error) && !may_be_cut => {
            Ok(Relayed::NotThere(kept.map(Body::from)))
        }
        (Err(error), _) => Err(explain(Some(sandbox), ENVD_PORT, error)),
    }
}

/// Whether the body of a request for envd is a message or is short, so that it can be sent again.
fn can_be_kept(request: &Request<Body>) -> bool {
    let is_stream =
        [route::FILES, route::ARCHIVE, route::STREAM_INPUT].contains(&request.uri().path());
    let longest = request.body().size_hint().upper();
    !is_stream || longest.is_some_and(|bytes| bytes <= LONGEST_BODY as u64)
}

fn is_not_there(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::NotRunning | ErrorKind::NotFound)
}
