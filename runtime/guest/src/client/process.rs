//! A command that has started.

mod rejoin;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use aenv_model::{ErrorKind, Result};
use aenv_wire::connect::{Code, EndOfStream, Frame};
use aenv_wire::process::*;
use aenv_wire::{Empty, route};
use axum::body::Body;
use bytes::Bytes;
use http::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Client;
use crate::message::{self, Frames, internal, malformed};

/// With the growing pause between them, these span about half a minute.
const MAX_RECONNECTS: u32 = 25;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const MAX_OUTPUT: usize = 16 << 20;
const INPUT_CHUNK: usize = 256 << 10;
const SIGKILL: i32 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A terminal's output too.
    Stdout(Bytes),
    Stderr(Bytes),
    /// This many bytes were dropped before anyone read them.
    Cut(u64),
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// After a signal, 128 plus its number, as in a shell.
    pub code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
}

impl Exit {
    pub fn success(&self) -> bool {
        self.code == 0
    }

    fn signalled(signal: i32) -> Self {
        Self {
            code: signal.saturating_add(128),
            signal: Some(signal),
            timed_out: false,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signal {
            _ if self.timed_out => f.write_str("timed out"),
            Some(signal) => write!(f, "signal {signal}"),
            None => write!(f, "exit code {}", self.code),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub exit: Exit,
    /// The last 16 MiB.
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

pub struct Process {
    control: Control,
    frames: Option<Frames>,
    offset: u64,
    failures: u32,
    exit: Option<Exit>,
    may_lose_output: bool,
    lost_bytes: u64,
}

async fn request_from(client: &Client, pid: u32, offset: u64) -> Result<Response<Body>> {
    let request = ConnectRequest {
        process: Selector::Pid(pid),
        offset: Some(offset),
        marks: Vec::new(),
    };
    client
        .send(message::streaming(route::CONNECT, &request)?, None)
        .await
}

fn parse<T: DeserializeOwned>(frame: &Frame) -> Result<T> {
    frame.parse().map_err(|failure| malformed(failure.message))
}

fn early_end(end: EndOfStream) -> aenv_model::Error {
    end.error.map_or_else(
        || malformed("a command's stream ended without an exit status"),
        message::error,
    )
}

/// Reads a stream's first frame, and returns its pid.
async fn begin(response: Response<Body>) -> Result<(u32, Frames)> {
    let mut frames = Frames::new(message::check(response).await?);
    let first = frames.expect().await?;
    if first.is_end() {
        return Err(early_end(parse(&first)?));
    }
    match parse::<ProcessMessage>(&first)?.event {
        ProcessEvent::Start { pid } => Ok((pid, frames)),
        _ => Err(malformed("a stream did not begin with its start")),
    }
}

impl Process {
    pub(super) async fn start(
        client: Client,
        response: Response<Body>,
        may_lose_output: bool,
    ) -> Result<Self> {
        let (pid, frames) = begin(response).await?;
        let control = Control { client, pid };
        Ok(Self {
            control,
            frames: Some(frames),
            offset: 0,
            failures: 0,
            exit: None,
            may_lose_output,
            lost_bytes: 0,
        })
    }

    pub fn pid(&self) -> u32 {
        self.control.pid
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// The last event is [`Event::Exit`], and it repeats if asked again. Cancel-safe.
    ///
    /// A stream that drops is resumed where it stopped. So is one whose sandbox was paused, by a call after its resume.
    /// If any output was lost all the same, an error takes the place of the exit, except for a background command.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(exit) = self.exit {
                return self.conclude(exit);
            }
            match self.read().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => {}
                Err(error) => {
                    self.frames = None;
                    if error.kind != ErrorKind::Internal || self.failures == MAX_RECONNECTS {
                        self.failures = 0;
                        return Err(error);
                    }
                    self.failures += 1;
                    tokio::time::sleep(RECONNECT_PAUSE * (self.failures - 1)).await;
                }
            }
        }
    }

    fn conclude(&self, exit: Exit) -> Result<Event> {
        if self.lost_bytes == 0 || self.may_lose_output {
            return Ok(Event::Exit(exit));
        }
        let lost = self.lost_bytes;
        Err(internal(format!(
            "{lost} bytes of the command's output were lost while it could not be reached ({exit})"
        )))
    }

    async fn read(&mut self) -> Result<Option<Event>> {
        let frames = match &mut self.frames {
            Some(frames) => frames,
            empty => empty.insert(
                begin(request_from(&self.control.client, self.control.pid, self.offset).await?)
                    .await?
                    .1,
            ),
        };
        let frame = frames.expect().await?;
        if frame.is_end() {
            let end: EndOfStream = parse(&frame)?;
            if end
                .error
                .as_ref()
                .is_none_or(|failure| failure.code != Code::DeadlineExceeded)
            {
                return Err(early_end(end));
            }
            self.exit = Some(Exit {
                timed_out: true,
                ..Exit::signalled(SIGKILL)
            });
            return Ok(None);
        }
        let ProcessMessage { event, offset, cut } = parse(&frame)?;
        self.offset = offset.unwrap_or(self.offset);
        self.failures = 0;
        self.lost_bytes = self.lost_bytes.saturating_add(cut);
        Ok(match event {
            ProcessEvent::Data(_) if cut > 0 => Some(Event::Cut(cut)),
            ProcessEvent::Data(Data::Stdout(bytes) | Data::Pty(bytes)) => {
                Some(Event::Stdout(bytes.into()))
            }
            ProcessEvent::Data(Data::Stderr(bytes)) => Some(Event::Stderr(bytes.into())),
            ProcessEvent::End(End {
                exit_code, signal, ..
            }) => {
                self.exit = Some(signal.map_or(
                    Exit {
                        code: exit_code,
                        signal,
                        timed_out: false,
                    },
                    Exit::signalled,
                ));
                None
            }
            ProcessEvent::Start { .. } | ProcessEvent::Keepalive(_) => None,
        })
    }

    pub(super) async fn output(mut self) -> Result<Output> {
        let mut stdout = VecDeque::new();
        let mut stderr = VecDeque::new();
        loop {
            let (kept, bytes) = match self.next().await? {
                Event::Stdout(bytes) => (&mut stdout, bytes),
                Event::Stderr(bytes) => (&mut stderr, bytes),
                Event::Cut(_) => continue,
                Event::Exit(exit) => {
                    return Ok(Output {
                        exit,
                        stdout: stdout.into(),
                        stderr: stderr.into(),
                    });
                }
            };
            kept.extend(&bytes[..]);
            kept.drain(..kept.len().saturating_sub(MAX_OUTPUT));
        }
    }
}

/// Steers a command while something else reads its output.
#[derive(Clone)]
pub struct Control {
    client: Client,
    pid: u32,
}

impl Control {
    /// Writes to the command's stdin or terminal. It waits while the command is not reading.
    pub async fn send(&self, input: &[u8]) -> Result<()> {
        for chunk in input.chunks(INPUT_CHUNK) {
            let input = Input::Stdin(chunk.into());
            self.call(
                route::SEND_INPUT,
                SendInputRequest {
                    process: self.selector(),
                    input,
                },
            )
            .await?;
        }
        Ok(())
    }

    /// Tries again while the server is away, since the command would otherwise wait for ever.
    pub async fn close_stdin(&self) -> Result<()> {
        let mut failures = 0;
        loop {
            match self
                .call(
                    route::CLOSE_STDIN,
                    CloseStdinRequest {
                        process: self.selector(),
                    },
                )
                .await
            {
                Err(error) if error.kind == ErrorKind::Internal && failures < MAX_RECONNECTS => {
                    failures += 1
                }
                outcome => return outcome,
            }
            tokio::time::sleep(RECONNECT_PAUSE * failures).await;
        }
    }

    /// `SIGKILL` and `SIGTERM` go to all that the command started, and other signals to its process group.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let signal = Signal::Number(signal);
        self.call(
            route::SEND_SIGNAL,
            SendSignalRequest {
                process: self.selector(),
                signal,
            },
        )
        .await
    }

    pub async fn resize(&self, size: PtySize) -> Result<()> {
        self.call(
            route::UPDATE,
            UpdateRequest {
                process: self.selector(),
                pty: Some(Pty { size }),
            },
        )
        .await
    }

    fn selector(&self) -> Selector {
        Selector::Pid(self.pid)
    }

    async fn call(&self, path: &str, request: impl Serialize) -> Result<()> {
        self.client
            .call(path, &request, None)
            .await
            .map(|Empty {}| ())
    }
}
