//! Watching a container: attach, logs and wait. All read its log, so a slow client holds nothing up.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use aenv_guest::{Control, PtySize};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bollard_stubs::models::ContainerWaitResponse;
use bytes::Bytes;
use chrono::{DateTime, SecondsFormat, Utc};
use futures::{StreamExt, stream};
use http::{StatusCode, header};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::container::{Container, State, Status};
use crate::error::{Error, Result};
use crate::hijack::{alongside, content_type, frame, hijack, pass_input};
use crate::log::{Entry, Log, Stream};
use crate::request::{Query, Request};

/// The entries of a log that a client wants.
struct Reader {
    log: Log,
    state: watch::Receiver<State>,
    position: u64,
    /// Where it stops. Absent while it follows a process, which is until `ends` grows.
    end: Option<u64>,
    ends: u64,
    streams: Vec<Stream>,
}

impl Reader {
    fn new(container: &Container, query: &Query, from_start: bool, follow: bool) -> Result<Self> {
        let log = Log::open(&container.log_path())?;
        let state = container.state.borrow();
        let streams = [("stdout", Stream::Stdout), ("stderr", Stream::Stderr)].into_iter();
        let streams = streams.filter(|(name, _)| query.flag(name));
        Ok(Self {
            log,
            state: container.state.subscribe(),
            position: if from_start { 0 } else { state.log_end },
            end: (!follow || state.record.status == Status::Removed).then_some(state.log_end),
            ends: state.ends,
            streams: streams.map(|(_, stream)| stream).collect(),
        })
    }

    async fn next(&mut self) -> io::Result<Option<Entry>> {
        loop {
            if self.end.is_none() {
                let has_news = |it: &State| it.log_end > self.position || it.ends > self.ends;
                let _ = self.state.wait_for(has_news).await;
                let state = self.state.borrow();
                self.end = (state.ends > self.ends).then_some(state.log_end);
            }
            if self.end.is_some_and(|end| self.position >= end) {
                return Ok(None);
            }
            let entry = self.log.read(&mut self.position)?;
            if self.streams.contains(&entry.stream) {
                return Ok(Some(entry));
            }
        }
    }
}

pub(crate) fn attach(
    container: Arc<Container>,
    query: &Query,
    request: Request,
) -> Result<Response> {
    let record = container.record();
    if record.status == Status::Paused {
        return Err(container.paused());
    }
    let mut reader = Reader::new(&container, query, query.flag("logs"), query.flag("stream"))?;
    let has_terminal = record.has_terminal();
    let takes_input = query.flag("stdin") && record.config.open_stdin == Some(true);
    let closes_input = record.config.stdin_once == Some(true) && !has_terminal;
    let talk = move |input, mut output: crate::hijack::Output| async move {
        let inwards = async {
            if takes_input {
                container.until(|state| state.control.is_some()).await;
                if let Some(control) = control_of(&container) {
                    pass_input(input, &control, closes_input).await;
                }
            }
        };
        let outwards = async {
            while let Some(entry) = reader.next().await? {
                let frame = frame(has_terminal, entry.stream, entry.bytes);
                output.write_all(&frame).await?;
            }
            output.shutdown().await
        };
        let _ = alongside(outwards, inwards).await;
    };
    Ok(hijack(request, has_terminal, talk))
}

fn control_of(container: &Container) -> Option<Control> {
    container.state.borrow().control.clone()
}

pub(crate) async fn resize(container: &Container, query: &Query) -> Result<Response> {
    let control = control_of(container).ok_or_else(|| container.not_running())?;
    resize_terminal(&control, query).await
}

pub(crate) async fn resize_terminal(control: &Control, query: &Query) -> Result<Response> {
    let side = |name| {
        let missing = || Error::invalid("a resize needs h and w");
        query.number::<u16>(name)?.ok_or_else(missing)
    };
    let size = PtySize {
        rows: side("h")?.into(),
        cols: side("w")?.into(),
    };
    control.resize(size).await?;
    Ok(StatusCode::OK.into_response())
}

/// Cuts entries into lines, each in a frame of its own as Docker sends them.
struct Lines {
    has_terminal: bool,
    timestamps: bool,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
    /// The streams whose last line is unfinished.
    midline: Vec<Stream>,
}

impl Lines {
    /// Each frame, and whether it starts a line.
    fn of(&mut self, Entry { stream, at, bytes }: Entry) -> Vec<(bool, Bytes)> {
        if self.since.is_some_and(|it| at < it) || self.until.is_some_and(|it| at > it) {
            return Vec::new();
        }
        let stamp = at.to_rfc3339_opts(SecondsFormat::Nanos, true) + " ";
        let line = |piece: &[u8]| {
            let starts = !self.midline.contains(&stream);
            self.midline.retain(|other| *other != stream);
            self.midline
                .extend((!piece.ends_with(b"\n")).then_some(stream));
            let text = match self.timestamps && starts {
                true => [stamp.as_bytes(), piece].concat().into(),
                false => bytes.slice_ref(piece),
            };
            (starts, frame(self.has_terminal, stream, text))
        };
        bytes
            .split_inclusive(|byte| *byte == b'\n')
            .map(line)
            .collect()
    }
}

pub(crate) async fn logs(container: &Container, query: &Query) -> Result<Response> {
    if !query.flag("stdout") && !query.flag("stderr") {
        return Err(Error::invalid(
            "Bad parameters: you must choose at least one stream",
        ));
    }
    let time = |name| {
        let seconds = query.number::<f64>(name)?.filter(|it| *it > 0.0);
        Result::Ok(seconds.map(|it| DateTime::from_timestamp_nanos((it * 1e9) as i64)))
    };
    let has_terminal = container.state.borrow().record.has_terminal();
    let mut lines = Lines {
        has_terminal,
        timestamps: query.flag("timestamps"),
        since: time("since")?,
        until: time("until")?,
        midline: Vec::new(),
    };
    let mut reader = Reader::new(container, query, true, true)?;
    let follows = query.flag("follow") && container.status().has_process();
    reader.end = Some(container.state.borrow().log_end);

    let mut last_lines = VecDeque::<Vec<u8>>::new();
    if let Some(count) = query.text("tail").and_then(|it| it.parse::<usize>().ok()) {
        while let Some(entry) = reader.next().await? {
            for (starts, frame) in lines.of(entry) {
                match last_lines.back_mut().filter(|_| !starts) {
                    Some(line) => line.extend(frame),
                    None => last_lines.push_back(frame.into()),
                }
                last_lines.drain(..last_lines.len().saturating_sub(count));
            }
            tokio::task::coop::consume_budget().await;
        }
    }
    reader.end = reader.end.filter(|_| !follows);
    let rest = stream::try_unfold((reader, lines), |(mut reader, mut lines)| async {
        let Some(entry) = reader.next().await? else {
            return io::Result::Ok(None);
        };
        let frames: Vec<_> = lines.of(entry).into_iter().map(|it| it.1).collect();
        Ok(Some((frames.concat(), (reader, lines))))
    });
    let body = Body::from_stream(stream::iter(last_lines).map(Ok).chain(rest));
    Ok(([(header::CONTENT_TYPE, content_type(has_terminal))], body).into_response())
}

/// The head goes at once: `docker run` waits for it before it starts the container.
pub(crate) fn wait(container: &Container, query: &Query) -> Result<Response> {
    let mut state = container.state.subscribe();
    let (ends, runs) = {
        let state = state.borrow();
        (state.ends, state.record.status.has_process())
    };
    let least_ends = match query.text("condition").unwrap_or("not-running") {
        "not-running" => ends + u64::from(runs),
        "next-exit" => ends + 1,
        "removed" => u64::MAX,
        other => return Err(Error::invalid(format!("invalid condition: {other:?}"))),
    };
    let outcome = async move {
        let is_over = |it: &State| it.ends >= least_ends || it.record.status == Status::Removed;
        let _ = state.wait_for(is_over).await;
        serde_json::to_vec(&ContainerWaitResponse {
            status_code: state.borrow().last_exit_code.into(),
            error: None,
        })
    };
    let body = Body::from_stream(stream::once(outcome));
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
