//! The connections to envd between one attach and the next capture.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_node_api::Connection;
use axum::body::Body;
use http::{Request, Response};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Dial;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A guest that is busy or waits for its pages is dialled again. One that hangs is stopped by its node.
const MOST_DIALS: usize = 30;
/// Each idle connection costs the guest memory.
const MAX_IDLE: usize = 4;

pub struct Session {
    pub dial: Arc<dyn Dial>,
    idle: Mutex<Vec<SendRequest<Body>>>,
    /// Requests that a capture should let finish.
    pub requests: TaskTracker,
    /// Dials and open connections.
    connections: TaskTracker,
    pub ended: CancellationToken,
}

fn interrupted() -> io::Error {
    io::Error::other("the request took too long while a snapshot or a pause was waiting")
}

async fn dial(dial: &dyn Dial, attempts: usize, each: Duration) -> io::Result<TokioIo<Connection>> {
    for _ in 0..attempts {
        if let Ok(dialled) = tokio::time::timeout(each, dial.dial()).await {
            return dialled.map(TokioIo::new);
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

impl Session {
    pub fn new(dial: Arc<dyn Dial>) -> Arc<Self> {
        let requests = TaskTracker::new();
        let connections = TaskTracker::new();
        Arc::new(Self {
            dial,
            idle: Mutex::default(),
            requests,
            connections,
            ended: CancellationToken::new(),
        })
    }

    pub async fn connect(&self) -> io::Result<SendRequest<Body>> {
        self.connect_within(MOST_DIALS).await
    }

    pub async fn connect_within(&self, dials: usize) -> io::Result<SendRequest<Body>> {
        let reusable = std::iter::from_fn(|| self.idle.lock().pop()).find(SendRequest::is_ready);
        if let Some(sender) = reusable {
            return Ok(sender);
        }
        let _dialling = self.connections.token();
        let io = self
            .ended
            .run_until_cancelled(dial(&*self.dial, dials, DIAL_TIMEOUT))
            .await
            .ok_or_else(interrupted)??;
        let (sender, connection) = http1::handshake(io).await.map_err(io::Error::other)?;
        self.connections.spawn(
            self.ended
                .clone()
                .run_until_cancelled_owned(connection.with_upgrades()),
        );
        Ok(sender)
    }

    pub async fn send(self: &Arc<Self>, request: Request<Body>) -> io::Result<Response<Body>> {
        self.send_on(self.connect().await?, request).await
    }

    pub async fn send_on(
        self: &Arc<Self>,
        mut sender: SendRequest<Body>,
        request: Request<Body>,
    ) -> io::Result<Response<Body>> {
        let response = sender.send_request(request).await;
        let response = response.map_err(|error| {
            if self.ended.is_cancelled() {
                interrupted()
            } else {
                io::Error::other(error)
            }
        })?;
        let session = Arc::downgrade(self);
        // The connection is ready again once the response has been read to its end, and closes if it never is.
        tokio::spawn(async move {
            if let (Ok(()), Some(session)) = (sender.ready().await, session.upgrade()) {
                let mut idle = session.idle.lock();
                if idle.len() < MAX_IDLE {
                    idle.push(sender);
                }
            }
        });
        Ok(response.map(Body::new))
    }

    /// Lets requests finish for a while, then closes every connection.
    pub async fn close(&self, patience: Duration) {
        self.requests.close();
        let _ = tokio::time::timeout(patience, self.requests.wait()).await;
        self.ended.cancel();
        self.connections.close();
        self.connections.wait().await;
    }
}

/// Sends one request on a new connection, and waits until envd has closed that.
///
/// envd accepts in order, so by then it has also seen every connection that was dialled before.
pub async fn last_request(dialer: &dyn Dial, request: Request<Body>) -> io::Result<Response<Body>> {
    let (mut sender, connection) = http1::handshake(dial(dialer, MOST_DIALS, DIAL_TIMEOUT).await?)
        .await
        .map_err(io::Error::other)?;
    let exchange = async move {
        let (head, body) = sender
            .send_request(request)
            .await
            .map_err(io::Error::other)?
            .into_parts();
        let body = crate::message::read(Body::new(body))
            .await
            .map_err(io::Error::other)?;
        io::Result::Ok(Response::from_parts(head, Body::from(body)))
    };
    let (response, connection) = tokio::join!(exchange, connection.without_shutdown());
    let response = response?;
    if response.status().is_success() {
        // A reset is as good as an end of file.
        let _ = connection
            .map_err(io::Error::other)?
            .io
            .into_inner()
            .read(&mut [0])
            .await;
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Accepts nothing until its third dial.
    #[derive(Default)]
    struct Busy(AtomicUsize);

    #[async_trait::async_trait]
    impl Dial for Busy {
        async fn dial(&self) -> io::Result<Connection> {
            let earlier = self.0.fetch_add(1, Ordering::Relaxed);
            if earlier < 2 {
                std::future::pending::<()>().await;
            }
            Ok(Box::pin(tokio::io::duplex(64).0))
        }
    }

    #[tokio::test]
    async fn a_guest_that_is_slow_to_accept_is_waited_for() {
        let each = Duration::from_millis(1);
        assert_eq!(
            dial(&Busy::default(), 2, each).await.err().unwrap().kind(),
            io::ErrorKind::TimedOut
        );
        assert!(dial(&Busy::default(), 3, each).await.is_ok());
    }
}
