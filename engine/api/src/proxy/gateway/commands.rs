//! A command's stream outlasts a move of its sandbox, and a restart of the node or the scheduler that carried it.
//!
//! The gateway notes how far the client has got, and asks for the rest with a `Connect` in the client's name.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_node_api::SandboxId;
use aenv_wire::connect::{EndOfStream, Frame};
use aenv_wire::process::{ConnectRequest, Selector};
use aenv_wire::route::{self, header};
use aenv_wire::{ENVD_PORT, Empty};
use axum::Error;
use axum::body::{Body, Bytes};
use bytes::BytesMut;
use futures::stream;
use http::{HeaderMap, Method, Request, StatusCode, Uri};
use http_body_util::BodyExt;
use serde::Deserialize;

use super::Gateway;

/// With the growing pause between them, these span about half a minute.
const MOST_ATTEMPTS: u32 = 25;
const PAUSE: Duration = Duration::from_millis(100);

/// What it takes to ask for a command's stream again.
pub struct Command {
    sandbox: SandboxId,
    uri: Uri,
    headers: HeaderMap,
    /// Of a `Connect`. That of a `Start` is the command's own, and envd keeps it.
    deadline: Option<Instant>,
}

/// As much of a message as says where the stream is.
#[derive(Deserialize)]
struct Position {
    offset: Option<u64>,
    event: Event,
}

#[derive(Deserialize)]
struct Event {
    start: Option<Started>,
    end: Option<Empty>,
}

#[derive(Deserialize)]
struct Started {
    pid: u32,
}

struct Follower {
    gateway: Arc<Gateway>,
    command: Command,
    body: Body,
    buffer: BytesMut,
    pid: Option<u32>,
    offset: u64,
    has_exited: bool,
    /// Since the last message that was news.
    attempts: u32,
}

impl Command {
    /// `path` is the one at the port, and `uri` and `headers` are as the client sent them.
    pub fn of(
        sandbox: &str,
        port: u16,
        path: &str,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Option<Self> {
        if port != ENVD_PORT || ![route::START, route::CONNECT].contains(&path) {
            return None;
        }
        let mut headers = headers.clone();
        let timeout = headers
            .remove(header::TIMEOUT_MS)
            .filter(|_| path == route::CONNECT);
        let timeout = timeout
            .and_then(|ms| ms.to_str().ok()?.parse::<u32>().ok())
            .filter(|ms| *ms > 0);
        for name in [header::OFFSET, "content-length", "transfer-encoding"] {
            headers.remove(name);
        }
        Some(Self {
            sandbox: sandbox.parse().ok()?,
            uri: [uri.path().strip_suffix(path)?, route::CONNECT]
                .concat()
                .parse()
                .ok()?,
            headers,
            deadline: timeout.map(|ms| Instant::now() + Duration::from_millis(ms.into())),
        })
    }

    pub(super) fn follow(self, gateway: Arc<Gateway>, body: Body) -> Body {
        let follower = Follower {
            gateway,
            command: self,
            body,
            buffer: BytesMut::new(),
            pid: None,
            offset: 0,
            has_exited: false,
            attempts: 0,
        };
        Body::from_stream(stream::unfold(Some(follower), Follower::next))
    }

    fn request_from(&self, pid: u32, offset: u64) -> Request<Body> {
        let message = ConnectRequest {
            process: Selector::Pid(pid),
            offset: Some(offset),
            marks: Vec::new(),
        };
        let mut request = Request::new(Frame::message(&message).into_bytes().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        if let Some(deadline) = self.deadline {
            let left_ms = deadline
                .saturating_duration_since(Instant::now())
                .as_millis() as u64;
            request
                .headers_mut()
                .insert(header::TIMEOUT_MS, left_ms.max(1).into());
        }
        request
    }
}

impl Follower {
    async fn next(follower: Option<Self>) -> Option<(Result<Bytes, Error>, Option<Self>)> {
        let mut follower = follower?;
        let frame = follower.next_for_client().await;
        let has_more = frame.as_ref().is_ok_and(|frame| !frame.is_end());
        Some((frame.map(Frame::into_bytes), has_more.then_some(follower)))
    }

    async fn next_for_client(&mut self) -> Result<Frame, Error> {
        loop {
            let interruption = match self.read().await {
                Ok(frame) if !frame.is_end() => match self.note(&frame) {
                    true => return Ok(frame),
                    false => continue,
                },
                Ok(end) if !end.parse().is_ok_and(|end: EndOfStream| end.is_for_move()) => {
                    // Reading on to the body's end keeps its connection for another request.
                    let _ = tokio::time::timeout(PAUSE, self.body.frame()).await;
                    return Ok(end);
                }
                interruption => interruption,
            };
            if self.has_exited {
                return Ok(Frame::end(None));
            }
            if !self.reconnect().await {
                return interruption;
            }
        }
    }

    async fn read(&mut self) -> Result<Frame, Error> {
        loop {
            if let Some(frame) =
                Frame::take(&mut self.buffer).map_err(|it| Error::new(it.message))?
            {
                return Ok(frame);
            }
            let chunk = self.body.frame().await;
            let chunk = chunk.ok_or_else(|| Error::new("the stream ended early"))??;
            self.buffer
                .extend_from_slice(&chunk.into_data().unwrap_or_default());
        }
    }

    /// False for the start of a stream that the client has seen start.
    fn note(&mut self, frame: &Frame) -> bool {
        let Ok(Position { offset, event }) = frame.parse() else {
            return true;
        };
        if let Some(Started { pid }) = event.start
            && self.pid.replace(pid).is_some()
        {
            return false;
        }
        self.offset = offset.unwrap_or(self.offset);
        self.has_exited |= event.end.is_some();
        self.attempts = 0;
        true
    }

    async fn reconnect(&mut self) -> bool {
        let Some(pid) = self.pid else { return false };
        let directory = self.gateway.directory.clone();
        while self.attempts < MOST_ATTEMPTS {
            tokio::time::sleep(PAUSE * self.attempts).await;
            self.attempts += 1;
            let (response, _) = self
                .gateway
                .send(self.command.request_from(pid, self.offset))
                .await;
            match response.status() {
                StatusCode::OK => {
                    self.body = response.into_body();
                    self.buffer.clear();
                    return true;
                }
                StatusCode::GATEWAY_TIMEOUT => {}
                // Its node may be restarting.
                StatusCode::BAD_GATEWAY
                    if directory.locate(&self.command.sandbox).await.is_some() => {}
                _ => break,
            }
        }
        false
    }
}
