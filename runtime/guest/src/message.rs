//! Making requests for envd, and reading its answers with the care that a guest's words need.

use aenv_model::{Error, ErrorKind, Result};
use aenv_wire::connect::{Code, Failure, Frame, STREAM_TYPE, UNARY_TYPE};
use axum::body::Body;
use bytes::{Bytes, BytesMut};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The largest answer that is read whole.
const MAX_ANSWER: usize = 64 << 20;
const MAX_ERROR_CHARS: usize = 8192;

pub fn internal(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, message.to_string())
}

/// `target` must be one of envd's routes, with any query already encoded.
pub fn request(
    method: Method,
    target: &str,
    content_type: &'static str,
    body: Body,
) -> Result<Request<Body>> {
    let request = Request::builder()
        .method(method)
        .uri(target)
        .header("content-type", content_type)
        .body(body);
    request.map_err(|error| {
        Error::new(
            ErrorKind::Invalid,
            format!("cannot make a request for envd: {error}"),
        )
    })
}

pub fn unary(path: &str, message: &impl Serialize) -> Result<Request<Body>> {
    request(
        Method::POST,
        path,
        UNARY_TYPE,
        serde_json::to_vec(message).map_err(internal)?.into(),
    )
}

pub fn streaming(path: &str, message: &impl Serialize) -> Result<Request<Body>> {
    request(
        Method::POST,
        path,
        STREAM_TYPE,
        Frame::message(message).into_bytes().into(),
    )
}

pub async fn read(body: Body) -> Result<Bytes> {
    axum::body::to_bytes(body, MAX_ANSWER)
        .await
        .map_err(|error| internal(format!("cannot read envd's answer: {error}")))
}

pub async fn json<T: DeserializeOwned>(response: Response<Body>) -> Result<T> {
    serde_json::from_slice(&read(check(response).await?).await?).map_err(malformed)
}

pub fn malformed(why: impl std::fmt::Display) -> Error {
    internal(format!(
        "envd's answer is malformed: {}",
        shorten(&why.to_string())
    ))
}

fn shorten(message: &str) -> String {
    message.chars().take(MAX_ERROR_CHARS).collect()
}

/// The body of a successful response.
pub async fn check(response: Response<Body>) -> Result<Body> {
    #[derive(Deserialize)]
    struct Refusal {
        message: String,
    }
    let status = response.status();
    if status.is_success() {
        return Ok(response.into_body());
    }
    let refusal = serde_json::from_slice::<Refusal>(&read(response.into_body()).await?);
    let message = refusal.map_or_else(
        |_| format!("the sandbox answered {status}"),
        |it| shorten(&it.message),
    );
    Err(Error::new(kind(status), message))
}

pub fn error(failure: Failure) -> Error {
    let kind = match failure.code {
        Code::Unavailable => ErrorKind::NotRunning,
        code => StatusCode::from_u16(code.http_status()).map_or(ErrorKind::Internal, kind),
    };
    Error::new(kind, shorten(&failure.message))
}

fn kind(status: StatusCode) -> ErrorKind {
    match status.as_u16() {
        404 => ErrorKind::NotFound,
        409 => ErrorKind::Conflict,
        429 | 507 => ErrorKind::Exhausted,
        502 => ErrorKind::NotRunning,
        400..500 => ErrorKind::Invalid,
        _ => ErrorKind::Internal,
    }
}

/// The frames in a body.
pub struct Frames {
    body: Body,
    buffer: BytesMut,
}

impl Frames {
    pub fn new(body: Body) -> Self {
        Self {
            body,
            buffer: BytesMut::new(),
        }
    }

    /// `None` at the body's end. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some(frame) =
                Frame::take(&mut self.buffer).map_err(|failure| internal(failure.message))?
            {
                return Ok(Some(frame));
            }
            match self
                .body
                .frame()
                .await
                .transpose()
                .map_err(|error| internal(format!("a stream broke: {error}")))?
            {
                Some(chunk) => self
                    .buffer
                    .extend_from_slice(&chunk.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(internal("a stream ended in the middle of a message")),
            }
        }
    }

    /// For a response, which may end only after its last frame.
    pub async fn expect(&mut self) -> Result<Frame> {
        self.next()
            .await?
            .ok_or_else(|| internal("a stream from the sandbox ended early"))
    }
}
