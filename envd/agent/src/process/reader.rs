//! A command's log as a `Start` or `Connect` stream.

use std::rc::Rc;

use aenv_wire::connect::Frame;
use aenv_wire::process::{Data, ProcessEvent, ProcessMessage};
use futures_util::{StreamExt, stream};

use super::command::{Command, Outcome, describe};
use super::log::{AttachmentId, Channel, Piece};
use crate::error::{Code, Failure};
use crate::http::{self, Response};

pub fn follow(command: Rc<Command>, reader: Option<u64>, offset: Option<u64>) -> Response {
    let (attachment, offset) = command.log.borrow_mut().attach(reader, offset);
    command.is_unheard.set(true);
    command.changed.notify_waiters();
    let start = message(ProcessEvent::Start { pid: command.pid }, offset, 0);
    let rest = stream::unfold(
        Reader {
            command,
            attachment,
            stage: Stage::Output,
        },
        |mut reader| async { reader.next().await.map(|frame| (frame, reader)) },
    );
    http::frames(stream::iter([start]).chain(rest))
}

fn message(event: ProcessEvent, offset: u64, cut: u64) -> Frame {
    Frame::message(&ProcessMessage {
        event,
        offset: Some(offset),
        cut,
    })
}

enum Stage {
    Output,
    Ended,
    Closed,
}

struct Reader {
    command: Rc<Command>,
    attachment: AttachmentId,
    stage: Stage,
}

impl Reader {
    async fn next(&mut self) -> Option<Frame> {
        match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Output => {}
            Stage::Ended => return Some(Frame::end(None)),
            Stage::Closed => return None,
        }
        let command = &self.command;
        let (data, offset, cut) = loop {
            let piece = command.log.borrow_mut().read(self.attachment);
            match (piece, command.outcome.get()) {
                (
                    Piece::Output {
                        channel: Channel::Stdout,
                        bytes,
                        offset,
                    },
                    _,
                ) => {
                    break (Data::Stdout(bytes), offset, 0);
                }
                (
                    Piece::Output {
                        channel: Channel::Stderr,
                        bytes,
                        offset,
                    },
                    _,
                ) => {
                    break (Data::Stderr(bytes), offset, 0);
                }
                (
                    Piece::Output {
                        channel: Channel::Terminal,
                        bytes,
                        offset,
                    },
                    _,
                ) => {
                    break (Data::Pty(bytes), offset, 0);
                }
                (Piece::Cut { bytes, offset }, _) => {
                    break (notice(bytes, command.has_terminal), offset, bytes);
                }
                (Piece::Lapsed, _) => return None,
                (Piece::CaughtUp { .. }, None) => command.changed.notified().await,
                (Piece::CaughtUp { .. }, Some(Outcome::TimedOut)) => {
                    command.is_unheard.set(false);
                    let failure = Failure::new(
                        Code::DeadlineExceeded,
                        "the command ran out of time and was killed",
                    );
                    return Some(Frame::end(Some(failure)));
                }
                (Piece::CaughtUp { offset }, Some(Outcome::Finished(status))) => {
                    command.is_unheard.set(false);
                    self.stage = Stage::Ended;
                    return Some(message(ProcessEvent::End(describe(status)), offset, 0));
                }
            }
        };
        command.changed.notify_waiters();
        self.stage = Stage::Output;
        Some(message(ProcessEvent::Data(data), offset, cut))
    }
}

fn notice(dropped: u64, on_terminal: bool) -> Data {
    let text = format!("[aenv: {dropped} bytes of output were dropped before they were read]");
    if on_terminal {
        Data::Pty(format!("\r\n{text}\r\n").into())
    } else {
        Data::Stderr(format!("{text}\n").into())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.command
            .log
            .borrow_mut()
            .detach(self.attachment, self.command.clock.now());
        self.command.changed.notify_waiters();
    }
}
