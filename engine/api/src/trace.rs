//! Gives each request to the API an id, which its answer and its lines in the log carry.

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use http::HeaderValue;
use tracing::Instrument;

const REQUEST_ID: &str = "x-request-id";

pub(crate) async fn trace(request: Request, next: Next) -> Response {
    let is_plain = |id: &&str| {
        (1..=64).contains(&id.len())
            && id
                .bytes()
                .all(|it| it.is_ascii_alphanumeric() || it == b'-')
    };
    let given = crate::extract::text(request.headers(), REQUEST_ID).filter(is_plain);
    let id = given.map_or_else(|| format!("{:016x}", rand::random::<u64>()), str::to_owned);
    // A gateway asks before each call that it passes on.
    let is_probe = request.uri().path() == "/health";
    let span = match is_probe {
        true => tracing::Span::none(),
        // The query may hold a token, and the path only names and ids.
        false => {
            tracing::info_span!("request", %id, method = %request.method(), path = request.uri().path())
        }
    };
    aenv_trace::join(&span, request.headers());
    let mut response = next.run(request).instrument(span.clone()).await;
    span.in_scope(|| tracing::debug!(status = response.status().as_u16(), "answered"));
    if !is_probe {
        aenv_control::metrics::answered(response.status().as_u16());
    }
    response.headers_mut().extend(
        HeaderValue::try_from(id).map(|id| (http::HeaderName::from_static(REQUEST_ID), id)),
    );
    response
}
