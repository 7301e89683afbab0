//! Reading requests and making responses.

use std::io;
use std::pin::Pin;

use aenv_wire::connect::{self, Frame, MAX_MESSAGE, STREAM_TYPE, UNARY_TYPE};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
pub use hyper::http::request::Parts as Head;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Code, Failure, Result};

pub type Body = Pin<Box<dyn hyper::body::Body<Data = Bytes, Error = io::Error>>>;
pub type Response = hyper::Response<Body>;

pub fn header<'a>(head: &'a Head, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

pub fn number(head: &Head, name: &str) -> Result<Option<u64>> {
    let parse = |text: &str| {
        text.parse()
            .map_err(|_| Failure::invalid(format!("{name} must be a whole number")))
    };
    header(head, name).map(parse).transpose()
}

pub fn query(head: &Head, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(head.uri.query()?.as_bytes());
    pairs
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.into_owned())
}

/// The user that a request names, in its query or as `Basic base64("name:")`.
pub fn username(head: &Head) -> Result<Option<String>> {
    let Some(encoded) =
        header(head, "authorization").and_then(|value| value.strip_prefix("Basic "))
    else {
        return Ok(query(head, "username"));
    };
    let decoded = STANDARD
        .decode(encoded)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    let decoded = decoded
        .ok_or_else(|| Failure::new(Code::Unauthenticated, "malformed Authorization header"))?;
    Ok(query(head, "username")
        .or_else(|| decoded.rsplit_once(':').map(|(name, _)| name.to_owned())))
}

async fn read(body: Incoming) -> Result<Bytes> {
    match Limited::new(body, MAX_MESSAGE).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<hyper::Error>() => Err(Failure::invalid(format!(
            "cannot read the request: {error}"
        ))),
        Err(_) => Err(connect::too_large()),
    }
}

pub async fn message<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    connect::parse(&read(body).await?)
}

pub async fn framed_message<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    Frame::only(&read(body).await?)
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Box::pin(Full::new(bytes.into()).map_err(|never| match never {}))
}

pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + 'static) -> Body {
    Box::pin(StreamBody::new(
        chunks.map(|chunk| chunk.map(hyper::body::Frame::data)),
    ))
}

pub fn respond(status: u16, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    set_header(&mut response, "content-type", content_type);
    response
}

pub fn set_header(response: &mut Response, name: &'static str, value: impl ToString) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        response.headers_mut().insert(name, value);
    }
}

fn json_with(status: u16, value: &impl Serialize) -> Response {
    respond(
        status,
        UNARY_TYPE,
        whole(serde_json::to_vec(value).unwrap_or_default()),
    )
}

pub fn json(value: &impl Serialize) -> Response {
    json_with(200, value)
}

/// The frames must finish with [`Frame::end`], unless the reader is known to have left.
pub fn frames(frames: impl Stream<Item = Frame> + 'static) -> Response {
    respond(
        200,
        STREAM_TYPE,
        streamed(frames.map(|frame| Ok(frame.into_bytes()))),
    )
}

pub fn unary_failure(failure: Failure) -> Response {
    json_with(failure.code.http_status(), &failure)
}

pub fn stream_failure(failure: Failure) -> Response {
    frames(stream::iter([Frame::end(Some(failure))]))
}

/// Outside Connect, the code is a number and a full disk is 507.
pub fn plain_failure(failure: Failure) -> Response {
    let status = if failure.code == Code::ResourceExhausted {
        507
    } else {
        failure.code.http_status()
    };
    json_with(
        status,
        &serde_json::json!({ "code": status, "message": failure.message }),
    )
}
