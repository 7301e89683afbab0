//! Connections: accepting them, TLS, and handing on each request.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Tls;
use crate::error::ApiError;

/// Longer than the five minutes for which the Python SDK keeps a connection, so that the client closes first.
const IDLE: Duration = Duration::from_secs(360);
const MOST_HEADER_BYTES: usize = 64 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long answers in flight get when the server stops.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// How long a body that nobody wants is read.
const LINGER: Duration = Duration::from_secs(5);

/// Serves until `stop` completes.
pub async fn run<T, F: Future<Output = Response> + Send + 'static>(
    listener: TcpListener,
    tls: Option<&Tls>,
    handle: impl Fn(Request<Body>) -> F + Clone + Send + 'static,
    stop: impl Future<Output = T>,
) -> T {
    let takes_both = tls.is_some_and(|tls| tls.is_optional);
    let tls = tls.map(Tls::acceptor);
    let connections = TaskTracker::new();
    let closing = CancellationToken::new();
    let accept = async {
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            // It fails only if the peer has gone, which the first read reports.
            let _ = stream.set_nodelay(true);
            let tls = tls.clone();
            let handle = handle.clone();
            let closing = closing.child_token();
            connections.spawn(async move {
                let is_plain = takes_both && !opens_with_tls(&stream, &closing).await;
                let Some(tls) = tls.filter(|_| !is_plain) else {
                    return converse(stream, handle, closing).await;
                };
                let handle = move |mut request: Request<Body>| {
                    let scheme = request.headers_mut().entry("x-forwarded-proto");
                    scheme.or_insert(http::HeaderValue::from_static("https"));
                    handle(request)
                };
                if let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await {
                    converse(stream, handle, closing).await;
                }
            });
        }
    };
    let outcome = tokio::select! {
        outcome = stop => outcome,
        never = accept => never,
    };
    drop(listener);
    closing.cancel();
    connections.close();
    connections.wait().await;
    outcome
}

async fn opens_with_tls(stream: &TcpStream, closing: &CancellationToken) -> bool {
    const HANDSHAKE_RECORD: u8 = 0x16;
    let mut first = [0];
    closing
        .run_until_cancelled(timeout(IDLE, stream.peek(&mut first)))
        .await;
    first == [HANDSHAKE_RECORD]
}

async fn converse<F: Future<Output = Response> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handle: impl Fn(Request<Body>) -> F,
    closing: CancellationToken,
) {
    let linger = |body: Incoming| {
        if body.is_end_stream() {
            Body::empty()
        } else {
            Body::new(Lingering(Some(body)))
        }
    };
    let service = service_fn(move |request: Request<Incoming>| {
        let headers = request
            .headers()
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len());
        let answer =
            (headers.sum::<usize>() <= MOST_HEADER_BYTES).then(|| handle(request.map(linger)));
        async {
            let Some(answer) = answer else {
                let message =
                    format!("a request's headers may have {MOST_HEADER_BYTES} bytes in all");
                return Ok(
                    ApiError::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message)
                        .into_response(),
                );
            };
            Ok::<_, Infallible>(answer.await)
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE);
    let mut connection = pin!(
        http.serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    if closing
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LAST_ANSWERS, connection).await;
    }
}

/// A request's body that is read on when it is dropped early. Closing the connection instead could reset it before a
/// client that is still sending has read why it was refused.
struct Lingering(Option<Incoming>);

impl http_body::Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let unread = self.0.take().filter(|body| !body.is_end_stream());
        if let Some(mut body) = unread
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                timeout(LINGER, async {
                    while let Some(Ok(_)) = body.frame().await {}
                })
                .await
            });
        }
    }
}
