//! Docker's streams: a connection that is taken over after an upgrade, and the frames that keep two outputs apart.

use std::io::Cursor;
use std::os::fd::AsRawFd;
use std::time::Duration;

use aenv_guest::Control;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes};
use futures::StreamExt;
use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::UnixStream;
use tokio_util::io::ReaderStream;

use crate::log::Stream;
use crate::request::Request;

const BUFFER: usize = 64 << 10;
/// How long a client may take to read the answer's head.
const HEAD_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) type Input = Box<dyn AsyncRead + Send + Unpin>;
pub(crate) type Output = Box<dyn AsyncWrite + Send + Unpin>;

pub(crate) fn content_type(has_terminal: bool) -> &'static str {
    match has_terminal {
        true => "application/vnd.docker.raw-stream",
        false => "application/vnd.docker.multiplexed-stream",
    }
}

/// A terminal has one output, which goes as it is.
pub(crate) fn frame(has_terminal: bool, stream: Stream, bytes: Bytes) -> Bytes {
    if has_terminal {
        return bytes;
    }
    let mut frame = vec![stream as u8, 0, 0, 0];
    frame.put_u32(bytes.len() as u32);
    frame.put_slice(&bytes);
    frame.into()
}

/// Runs `talk` in a task, even if the client has gone. One that asks for no upgrade gets the output as a body.
pub(crate) fn hijack<F: Future<Output = ()> + Send>(
    request: Request,
    has_terminal: bool,
    talk: impl FnOnce(Input, Output) -> F + Send + 'static,
) -> Response {
    let kind = [(header::CONTENT_TYPE, content_type(has_terminal))];
    if !request.headers().contains_key(header::UPGRADE) {
        let (output, body) = tokio::io::duplex(BUFFER);
        tokio::spawn(async move { talk(Box::new(tokio::io::empty()), Box::new(output)).await });
        return (kind, Body::from_stream(ReaderStream::new(body))).into_response();
    }
    let upgrade = hyper::upgrade::on(request);
    tokio::spawn(async move {
        let upgraded = upgrade.await.ok();
        let Some(parts) = upgraded.and_then(|it| it.downcast::<TokioIo<UnixStream>>().ok()) else {
            return talk(Box::new(tokio::io::empty()), Box::new(tokio::io::sink())).await;
        };
        let socket = parts.io.into_inner();
        let _ = tokio::time::timeout(HEAD_PATIENCE, until_read(&socket)).await;
        let (input, output) = socket.into_split();
        let input = Cursor::new(parts.read_buf).chain(input);
        talk(Box::new(input), Box::new(output)).await;
    });
    let upgraded = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "tcp")];
    (StatusCode::SWITCHING_PROTOCOLS, kind, upgraded).into_response()
}

/// docker-py reads the head through a buffer and the stream past it, so it loses whatever arrives with the head.
async fn until_read(socket: &UnixStream) {
    loop {
        let mut unread: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one int.
        let failed = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) } != 0;
        if failed || unread == 0 {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Until the client's input ends. What the command no longer takes is dropped, so that the client never blocks on it.
pub(crate) async fn pass_input(input: Input, control: &Control, then_close: bool) {
    let mut chunks = ReaderStream::with_capacity(input, BUFFER);
    let mut is_open = true;
    while let Some(Ok(chunk)) = chunks.next().await {
        is_open = is_open && control.send(&chunk).await.is_ok();
    }
    if then_close {
        let _ = control.close_stdin().await;
    }
}

/// Runs `main` to its end, and `beside` for no longer than that.
pub(crate) async fn alongside<T>(main: impl Future<Output = T>, beside: impl Future) -> T {
    let mut main = std::pin::pin!(main);
    tokio::select! {
        outcome = &mut main => outcome,
        _ = beside => main.await,
    }
}
