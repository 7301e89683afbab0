//! File work, each piece on a thread that ends with it.
//!
//! tokio's pool would leave idle threads in snapshots, and panics when the sandbox has run out of processes.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::{mpsc, oneshot};

use crate::error::{Code, Context, Failure, Result};
use crate::http::{self, Body};

/// How much is read or written at a time.
pub const CHUNK: usize = 256 << 10;

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .spawn(work)
        .map(drop)
        .doing("start a thread")
}

pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    spawn(move || drop(sender.send(work())))?;
    receiver
        .await
        .unwrap_or_else(|_| Err(Failure::new(Code::Internal, "a thread ended early")))
}

/// Lets `work` read a request's body. What it leaves is discarded, so that a sender always gets to see the answer.
pub async fn consume<T: Send + 'static>(
    mut body: Incoming,
    work: impl FnOnce(BodyReader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, chunks) = mpsc::channel(2);
    let feed = async move {
        while let Some(frame) = body.frame().await {
            let Ok(frame) = frame else { return };
            if let Ok(chunk) = frame.into_data() {
                let _ = sender.send(Some(chunk)).await;
            }
        }
        let _ = sender.send(None).await;
    };
    let reader = BodyReader {
        chunks,
        current: Some(Bytes::new()),
    };
    tokio::join!(run(move || work(reader)), feed).0
}

pub struct BodyReader {
    /// `None` is the body's end. A channel that closes without it is a broken request.
    chunks: mpsc::Receiver<Option<Bytes>>,
    current: Option<Bytes>,
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.as_ref().is_some_and(Bytes::is_empty) {
            self.current = self
                .chunks
                .blocking_recv()
                .ok_or_else(|| io::Error::other("the upload was cut short"))?;
        }
        let Some(current) = &mut self.current else {
            return Ok(0);
        };
        let length = buffer.len().min(current.len());
        current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// A response body that `work` writes. If it fails the body breaks off.
pub fn produce(
    work: impl FnOnce(&mut BodyWriter) -> io::Result<()> + Send + 'static,
) -> Result<Body> {
    let (sender, mut receiver) = mpsc::channel(1);
    spawn(move || {
        let mut writer = BodyWriter(sender);
        if let Err(error) = work(&mut writer) {
            let _ = writer.0.blocking_send(Err(error));
        }
    })?;
    Ok(http::streamed(futures_util::stream::poll_fn(
        move |context| receiver.poll_recv(context),
    )))
}

pub struct BodyWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for BodyWriter {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(buffer)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(buffer.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
