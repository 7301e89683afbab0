//! Kept connections to sandboxes' ports.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::{Control, Sandbox};
use aenv_model::{Error, Result};
use aenv_node_api::SandboxId;
use axum::body::Body;
use http::{Request, Response};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

/// Under the five seconds after which many servers close theirs, so that a request seldom meets a closing one.
const IDLE: Duration = Duration::from_secs(3);
const MOST_IDLE_PER_SANDBOX: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct Upstreams(Arc<Mutex<HashMap<SandboxId, Vec<Idle>>>>);

struct Idle {
    port: u16,
    version: u64,
    since: Instant,
    sender: SendRequest<Body>,
}

/// A connection that is carrying a response. Dropping it offers it to the next request.
pub(super) struct InUse {
    upstreams: Upstreams,
    sandbox: SandboxId,
    connection: Option<Idle>,
}

impl Drop for InUse {
    fn drop(&mut self) {
        let Some(connection) = self
            .connection
            .take()
            .filter(|connection| !connection.sender.is_closed())
        else {
            return;
        };
        let mut all = self.upstreams.0.lock();
        let idle = all.entry(self.sandbox.clone()).or_default();
        if idle.len() < MOST_IDLE_PER_SANDBOX {
            idle.push(Idle {
                since: Instant::now(),
                ..connection
            });
        }
    }
}

impl Upstreams {
    pub(super) async fn send(
        &self,
        control: &Control,
        sandbox: &Sandbox,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, InUse)> {
        let in_use = |sender| InUse {
            upstreams: self.clone(),
            sandbox: sandbox.id.clone(),
            connection: Some(Idle {
                port,
                version: sandbox.version(),
                since: Instant::now(),
                sender,
            }),
        };
        let failed = |error: hyper::Error| Error::internal(format!("port {port}: {error}"));

        let kept = self.take(sandbox, port);
        if let Some(mut sender) = kept {
            // The server may be closing this connection, so a request that is safe to repeat is kept for a new one.
            let again = (request.method().is_safe() && request.body().is_end_stream())
                .then(|| without_body(&request));
            match sender.try_send_request(request).await {
                Ok(response) => return Ok((response, in_use(sender))),
                Err(mut error) => {
                    request = error
                        .take_message()
                        .or(again)
                        .ok_or_else(|| failed(error.into_error()))?
                }
            }
        }
        let stream = control.traffic.dial(sandbox.id.clone(), None, port).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(failed)?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(failed)?;
        Ok((response, in_use(sender)))
    }

    fn take(&self, sandbox: &Sandbox, port: u16) -> Option<SendRequest<Body>> {
        let mut all = self.0.lock();
        let idle = all.get_mut(&sandbox.id)?;
        let usable = |idle: &Idle| {
            idle.port == port && idle.version == sandbox.version() && idle.sender.is_ready()
        };
        let position = idle.iter().rposition(usable)?;
        Some(idle.remove(position).sender)
    }

    /// Called before a capture: a server that is restored would wait for ever on a connection that no longer exists.
    pub(crate) fn close(&self, sandbox: &SandboxId) {
        self.0.lock().remove(sandbox);
    }

    pub(crate) async fn close_idle(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.0.lock().retain(|_, idle| {
                idle.retain(|idle| idle.since.elapsed() < IDLE && !idle.sender.is_closed());
                !idle.is_empty()
            });
        }
    }
}

fn without_body(request: &Request<Body>) -> Request<Body> {
    let mut copy = Request::new(Body::empty());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}
