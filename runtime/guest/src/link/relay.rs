//! `Start`, `Connect` and `WatchDir` streams, resumed by offset behind the caller's back.
//!
//! A task follows envd, and reconnects as soon as a capture is over, however slow the caller is. The response's body
//! takes frames from that task, adds keepalives, and knows what the caller was really given.

use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, Result};
use aenv_wire::Empty;
use aenv_wire::connect::{Code, Failure, Frame, STREAM_TYPE};
use aenv_wire::filesystem::{WatchMessage, WatchRequest};
use aenv_wire::process::{
    ConnectRequest, Mark, ProcessEvent, ProcessMessage, Selector, StartRequest,
};
use aenv_wire::route::{self, header};
use axum::body::Body;
use bytes::Bytes;
use futures::stream;
use http::request::Parts as Head;
use http::{Request, Response};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::gate::{Epoch, Permit};
use super::session::Session;
use super::{CALL_TIMEOUT, Detach, Link, forward, within};
use crate::message::{self, Frames, internal, malformed};

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(50);
/// How often in a row a stream may break when no capture is to blame.
const MAX_BREAKS: u32 = 3;

/// What a stream follows.
enum Subject {
    Process(u32),
    Watch(WatchRequest),
}

#[derive(Deserialize)]
struct Position {
    offset: u64,
}

pub async fn open(link: &Link, mut head: Head, mut body: Bytes) -> Result<Response<Body>> {
    let number = |name| {
        head.headers
            .get(name)?
            .to_str()
            .ok()?
            .parse::<u32>()
            .ok()
            .filter(|number| *number > 0)
    };
    let keepalive = number(header::KEEPALIVE).map_or(DEFAULT_KEEPALIVE, |seconds| {
        Duration::from_secs(seconds.into())
    });
    // On `Start` the timeout is the command's lifetime, which envd enforces.
    let timeout = number(header::TIMEOUT_MS).filter(|_| head.uri.path() != route::START);
    let deadline = timeout.map(|ms| Instant::now() + Duration::from_millis(ms.into()));
    // Random, since a guest may remember the readers of its parent or of an earlier server.
    let reader = rand::random::<u64>();
    head.headers.insert(header::READER, reader.into());

    let permit = link.gate.enter(None).await?;
    let mut watch = None;
    let rewritten = match head.uri.path() {
        route::CONNECT => Frame::only(&body).map(|request| {
            body = Frame::message(&ConnectRequest {
                marks: link.marks.departed(),
                ..request
            })
            .into_bytes()
        }),
        route::WATCH_DIR => Frame::only(&body).map(|request: WatchRequest| watch = Some(request)),
        _ => aenv_trace::parent().map_or(Ok(()), |parent| {
            in_trace(&body, parent).map(|traced| body = traced)
        }),
    };
    if let Err(failure) = rewritten {
        return Ok(only(Frame::end(Some(failure))));
    }
    let (first, frames) = begin(
        link,
        &permit,
        Request::from_parts(head.clone(), body.into()),
    )
    .await?;
    if first.is_end() {
        return Ok(only(first));
    }

    let Position { offset } = first
        .parse()
        .map_err(|failure| malformed(failure.message))?;
    let (subject, idle) = match (watch, first.parse::<ProcessMessage>()) {
        (Some(request), _) => (
            Subject::Watch(request),
            Frame::message(&WatchMessage {
                keepalive: Some(Empty {}),
                ..Default::default()
            }),
        ),
        (
            None,
            Ok(ProcessMessage {
                event: ProcessEvent::Start { pid },
                ..
            }),
        ) => {
            link.marks.follow(Mark {
                pid,
                reader,
                offset,
            });
            let idle = ProcessMessage {
                event: ProcessEvent::Keepalive(Empty {}),
                offset: None,
                cut: 0,
            };
            (Subject::Process(pid), Frame::message(&idle))
        }
        _ => return Err(malformed("a stream did not begin with its start")),
    };

    let (sender, receiver) = mpsc::channel(2);
    let _ = sender.try_send(Ok((first, Some(offset))));
    let session = permit.session.clone();
    let follower = Follower {
        link: link.clone(),
        epoch: permit.epoch,
        session,
        frames,
        head,
        subject,
        reader,
        offset,
    };
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = follower.run(&sender) => {}
        }
    });
    let outlet = CallerStream {
        link: link.clone(),
        receiver,
        reader,
        received: Some(offset),
        idle,
        keepalive,
        deadline,
    };
    Ok(forward::respond(
        STREAM_TYPE,
        Body::from_stream(stream::unfold(Some(outlet), CallerStream::next)),
    ))
}

/// A `Start` whose command can add spans of its own to the trace.
fn in_trace(start: &[u8], parent: String) -> Result<Bytes, Failure> {
    let mut request: StartRequest = Frame::only(start)?;
    let variables = &mut request.process.envs;
    variables.entry("TRACEPARENT".into()).or_insert(parent);
    Ok(Frame::message(&request).into_bytes())
}

fn only(frame: Frame) -> Response<Body> {
    forward::respond(STREAM_TYPE, frame.into_bytes().into())
}

/// Sends a request for a stream and reads its first frame, which a capture must not cut off: it has the pid.
async fn begin(link: &Link, permit: &Permit, request: Request<Body>) -> Result<(Frame, Frames)> {
    within(CALL_TIMEOUT, async {
        let mut frames = Frames::new(message::check(link.send_with(permit, request).await?).await?);
        match frames.expect().await {
            Ok(first) => Ok((first, frames)),
            Err(error) => Err(link.gate.explain(permit.epoch, error).await),
        }
    })
    .await
}

/// A frame and the offset that follows it. envd's own last frame has none.
type Item = Result<(Frame, Option<u64>)>;

struct Follower {
    link: Link,
    epoch: Epoch,
    session: Arc<Session>,
    frames: Frames,
    head: Head,
    subject: Subject,
    reader: u64,
    offset: u64,
}

impl Follower {
    async fn run(mut self, sender: &mpsc::Sender<Item>) {
        let last = self
            .follow(sender)
            .await
            .map(|frame| (frame, None))
            .or_else(|error| self.final_item(error));
        let _ = sender.send(last).await;
    }

    /// Relays every frame but the last, which it returns.
    async fn follow(&mut self, sender: &mpsc::Sender<Item>) -> Result<Frame> {
        let mut breaks = 0;
        loop {
            let ended = self.session.ended.clone();
            match ended.run_until_cancelled(self.relay_one(sender)).await {
                Some(Ok(Some(last))) => return Ok(last),
                Some(Ok(None)) => {
                    breaks = 0;
                    continue;
                }
                Some(Err(error)) if !ended.is_cancelled() => {
                    breaks += 1;
                    if breaks > MAX_BREAKS {
                        return Err(error);
                    }
                }
                _ => {}
            }
            if let Some(refusal) = self.resume().await? {
                return Ok(refusal);
            }
        }
    }

    async fn relay_one(&mut self, sender: &mpsc::Sender<Item>) -> Result<Option<Frame>> {
        #[derive(Deserialize)]
        struct Summary {
            offset: u64,
            event: Option<EventSummary>,
        }
        #[derive(Deserialize)]
        struct EventSummary {
            end: Option<Empty>,
        }
        let frame = self.frames.expect().await?;
        if frame.is_end() {
            return Ok(Some(frame));
        }
        let Summary { offset, event } = frame
            .parse()
            .map_err(|failure| malformed(failure.message))?;
        let slot = sender.reserve().await.map_err(internal)?;
        if !self.link.marks.advance(&self.session, self.reader, offset) {
            return Err(internal("the session has ended"));
        }
        self.offset = offset;
        slot.send(Ok((frame, Some(offset))));
        // Resuming after the exit status would deliver it twice.
        Ok(event.and_then(|event| event.end).map(|_| Frame::end(None)))
    }

    /// Returns envd's refusal, if it no longer has the subject.
    async fn resume(&mut self) -> Result<Option<Frame>> {
        let permit = self.link.gate.enter(Some(self.epoch)).await?;
        let offset = Some(self.offset);
        let mut head = self.head.clone();
        let message = match &self.subject {
            Subject::Watch(request) => Frame::message(&WatchRequest {
                offset,
                ..request.clone()
            }),
            Subject::Process(pid) => {
                head.uri = http::Uri::from_static(route::CONNECT);
                Frame::message(&ConnectRequest {
                    process: Selector::Pid(*pid),
                    offset,
                    marks: Vec::new(),
                })
            }
        };
        let (first, frames) = begin(
            &self.link,
            &permit,
            Request::from_parts(head, message.into_bytes().into()),
        )
        .await?;
        self.frames = frames;
        self.session = permit.session.clone();
        Ok(first.is_end().then_some(first))
    }

    /// The sandbox's end closes the stream in good order. Breaking it could lose frames that the marks count as
    /// delivered, and over HTTP/1.1 would not tell every SDK why.
    fn final_item(&self, error: Error) -> Item {
        let gate = &self.link.gate;
        let detach = gate.last_detach().filter(|_| gate.epoch() != self.epoch);
        let why = match detach {
            Some(Detach::Paused | Detach::Moving) => "it has been paused",
            Some(Detach::Gone) => "the sandbox was killed or reached its end of life",
            None => return Err(error),
        };
        // The SDKs choose their exception by the first words.
        let failure = Failure::new(
            Code::Unavailable,
            format!("The sandbox was not found running: {why}"),
        );
        let end = match detach {
            Some(Detach::Moving) => Frame::end_for_move(failure),
            _ => Frame::end(Some(failure)),
        };
        Ok((end, Some(self.offset)))
    }
}

/// The caller's end of a stream.
struct CallerStream {
    link: Link,
    receiver: mpsc::Receiver<Item>,
    reader: u64,
    /// The offset that the caller has been given, until it has been given everything.
    received: Option<u64>,
    idle: Frame,
    keepalive: Duration,
    deadline: Option<Instant>,
}

impl CallerStream {
    async fn next(outlet: Option<Self>) -> Option<(Result<Bytes>, Option<Self>)> {
        let mut outlet = outlet?;
        let frame = tokio::select! {
            item = outlet.receiver.recv() => match item? {
                Ok((frame, offset)) => {
                    outlet.received = offset;
                    frame
                }
                Err(error) => return Some((Err(error), None)),
            },
            () = sleep(outlet.keepalive) => outlet.idle.clone(),
            () = sleep_until(outlet.deadline.unwrap_or_else(Instant::now)), if outlet.deadline.is_some() => {
                Frame::end(Some(Failure::new(Code::DeadlineExceeded, "the stream's time is up")))
            }
        };
        let outlet = (!frame.is_end()).then_some(outlet);
        Some((Ok(frame.into_bytes()), outlet))
    }
}

impl Drop for CallerStream {
    fn drop(&mut self) {
        self.link.marks.depart(self.reader, self.received);
    }
}
