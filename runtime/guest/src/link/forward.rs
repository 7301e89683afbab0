//! Passing a caller's request to envd, each kind in the way that gets it through a capture.

use std::io;

use aenv_model::Result;
use aenv_wire::connect::{self, Code, Failure, MAX_MESSAGE, UNARY_TYPE};
use aenv_wire::route::{self, header};
use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts as Head;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use hyper::body::Body as _;

use super::gate::Permit;
use super::{CALL_TIMEOUT, Link, download, input, relay, within};
use crate::message::{self, internal};

/// Keys and tokens are not among them: the guest's root can read whatever envd gets.
const REQUEST_HEADERS: [&str; 7] = [
    "authorization",
    "content-type",
    "content-encoding",
    "range",
    header::TIMEOUT_MS,
    header::KEEPALIVE,
    header::OFFSET,
];
const RESPONSE_HEADERS: [&str; 4] = [
    "content-type",
    "content-length",
    "content-range",
    "accept-ranges",
];

pub async fn forward(link: &Link, request: Request<Body>) -> Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    head.uri = head
        .uri
        .path_and_query()
        .cloned()
        .map(Into::into)
        .unwrap_or_default();
    head.version = http::Version::HTTP_11;
    head.extensions.clear();
    retain(&mut head.headers, |name, value| match name {
        "authorization" => value.starts_with(b"Basic "),
        name => REQUEST_HEADERS.contains(&name) || name.starts_with("x-metadata-"),
    });

    let mut response = match (&head.method, head.uri.path()) {
        (&Method::POST, route::STREAM_INPUT) => input::stream_input(link, body).await,
        (&Method::POST, route::FILES) | (&Method::PUT, route::ARCHIVE) => {
            upload(link, head, body).await?
        }
        (&Method::GET, route::FILES | route::ARCHIVE) => download::download(link, head).await?,
        (_, path) if path.starts_with("/aenv/") => refuse(
            StatusCode::NOT_FOUND,
            &Failure::new(Code::NotFound, format!("no route {path}")),
        ),
        (method, path) => match axum::body::to_bytes(body, MAX_MESSAGE).await {
            Err(_) => refuse(StatusCode::BAD_REQUEST, &connect::too_large()),
            Ok(body)
                if method == Method::POST
                    && [route::START, route::CONNECT, route::WATCH_DIR].contains(&path) =>
            {
                relay::open(link, head, body).await?
            }
            Ok(body) => unary(link, &head, body).await?,
        },
    };
    retain(response.headers_mut(), |name, value| match name {
        // A guest must not serve a page from the API's origin.
        "content-type" => {
            value.starts_with(b"application/")
                && !value
                    .windows(3)
                    .any(|part| part.eq_ignore_ascii_case(b"xml"))
        }
        name => RESPONSE_HEADERS.contains(&name),
    });
    response
        .headers_mut()
        .entry("content-type")
        .or_insert(http::HeaderValue::from_static("application/octet-stream"));
    Ok(response)
}

fn retain(headers: &mut HeaderMap, keep: impl Fn(&str, &[u8]) -> bool) {
    let kept = headers
        .iter()
        .filter(|(name, value)| keep(name.as_str(), value.as_bytes()));
    *headers = kept
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
}

pub fn respond(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert("content-type", http::HeaderValue::from_static(content_type));
    response
}

fn refuse(status: StatusCode, failure: &Failure) -> Response<Body> {
    let mut response = respond(
        UNARY_TYPE,
        serde_json::to_vec(failure).unwrap_or_default().into(),
    );
    *response.status_mut() = status;
    response
}

/// Reads a response whole, so that a slow caller holds up no capture.
pub async fn buffer(response: Response<Body>) -> Result<Response<Body>> {
    let (head, body) = response.into_parts();
    Ok(Response::from_parts(
        head,
        within(CALL_TIMEOUT, message::read(body)).await?.into(),
    ))
}

pub async fn unary(link: &Link, head: &Head, body: Bytes) -> Result<Response<Body>> {
    loop {
        let permit = link.gate.enter(None).await?;
        let request = Request::from_parts(head.clone(), body.clone().into());
        let response =
            buffer(within(CALL_TIMEOUT, link.send_with(&permit, request)).await?).await?;
        if !response.headers().contains_key(header::RETRY) {
            return Ok(response);
        }
        drop(permit);
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

async fn upload(link: &Link, head: Head, body: Body) -> Result<Response<Body>> {
    let permit = link.gate.enter(None).await?;
    buffer(
        link.send_with(&permit, Request::from_parts(head, body))
            .await?,
    )
    .await
}

/// For a body that cannot be resumed: a capture waits for it as long as it may, and then breaks it.
pub async fn hold(permit: Permit, response: Response<Body>) -> Result<Response<Body>> {
    if response.body().size_hint().exact().is_some() {
        return buffer(response).await;
    }
    let verdict = stream::once(async move {
        let permit = permit;
        permit.session.ended.is_cancelled().then(|| {
            Err(axum::Error::new(io::Error::other(internal(
                "a capture cut the download",
            ))))
        })
    });
    Ok(response.map(|body| {
        Body::from_stream(
            body.into_data_stream()
                .chain(verdict.filter_map(std::future::ready)),
        )
    }))
}
