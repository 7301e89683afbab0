//! The host's one way to a sandbox's envd.
//!
//! No connection survives a capture. So the link closes its gate, lets short requests finish, and notes how far each
//! stream has got. When the gate opens again, every stream asks envd for the rest.

mod download;
mod forward;
mod gate;
mod input;
mod marks;
mod relay;
mod session;
mod tunnel;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{Connection, LimitsHit, Usage};
use aenv_wire::init::Init;
use aenv_wire::quiesce::{Quiesce, QuiesceRequest, Quiesced};
use aenv_wire::{Metrics, PROTOCOL, Ready, route};
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, timeout};

use self::gate::Gate;
use self::marks::Marks;
use self::session::Session;
use crate::Transport;
use crate::message::{self, internal};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a capture waits for requests that it would break.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// For any one call, a sync of the whole disk included.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// How a backend reaches one sandbox's envd.
#[async_trait]
pub trait Dial: Send + Sync + 'static {
    /// One attempt. Fail with [`io::ErrorKind::NotConnected`] if the guest is dead, so that `attach` gives up at once.
    async fn dial(&self) -> io::Result<Connection>;

    /// Connects to a port of the guest without envd. Where that is [`io::ErrorKind::Unsupported`], envd tunnels.
    async fn dial_port(&self, _port: u16) -> io::Result<Connection> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detach {
    Paused,
    /// Paused, to go on elsewhere without its user's asking.
    Moving,
    Gone,
}

/// One for each sandbox, across all its captures, pauses and resumes. Clones are the same link.
#[derive(Clone, Default)]
pub struct Link {
    gate: Arc<Gate>,
    marks: Arc<Marks>,
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        Err(internal(format!(
            "the sandbox did not answer within {} s",
            limit.as_secs()
        )))
    };
    timeout(limit, call).await.unwrap_or_else(late)
}

fn hooks_timeout(init: &Init) -> Duration {
    Duration::from_millis(
        init.run
            .iter()
            .fold(0, |total: u64, hook| total.saturating_add(hook.timeout_ms)),
    )
}

/// The request, with its clock moved on by the time that it has waited.
fn init_request(init: &Init, made: Instant) -> Result<Request<Body>> {
    let mut init = init.clone();
    if let Some(nanos) = init
        .wake
        .as_mut()
        .and_then(|wake| wake.clock_nanos.as_mut())
    {
        *nanos = nanos.saturating_add(made.elapsed().as_nanos() as u64);
    }
    message::unary(route::INIT, &init)
}

async fn check_ready(response: Response<Body>) -> Result<()> {
    let Ready { protocol } = message::json(response).await?;
    if protocol > PROTOCOL {
        let message = format!(
            "the sandbox's envd speaks protocol {protocol} and this aenv {PROTOCOL}: upgrade aenv"
        );
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    Ok(())
}

impl Link {
    /// Requests wait for the first [`Self::attach`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Dials until envd answers, sends `init`, and lets requests pass. A failing hook is [`ErrorKind::Invalid`], and
    /// an envd that could not be reached at all is [`ErrorKind::NeverAnswered`].
    pub async fn attach(&self, dial: Arc<dyn Dial>, init: &Init) -> Result<()> {
        let session = self.gate.prepare(dial);
        let greeting = within(
            CALL_TIMEOUT + hooks_timeout(init),
            send_init(&session, init),
        );
        session
            .ended
            .run_until_cancelled(greeting)
            .await
            .unwrap_or_else(|| Err(self.gate.not_running()))?;
        self.gate.open(&session)
    }

    pub async fn init(&self, init: &Init) -> Result<()> {
        let made = Instant::now();
        let permit = self.gate.enter(None).await?;
        let call =
            async { check_ready(self.send_with(&permit, init_request(init, made)?).await?).await };
        within(CALL_TIMEOUT + hooks_timeout(init), call).await
    }

    /// Returns once envd holds no connection to the host. Follow it with [`Self::attach`] or [`Self::detach`].
    /// If it fails it has reopened the link itself, as far as that can be done.
    pub async fn quiesce(&self, options: Quiesce) -> Result<Quiesced> {
        let dial = self.gate.dial()?;
        if let Some(session) = self.gate.close() {
            session.close(DRAIN_TIMEOUT).await;
        }
        let call = async {
            let request = message::unary(
                route::QUIESCE,
                &QuiesceRequest {
                    options,
                    marks: self.marks.all(),
                },
            )?;
            let response = session::last_request(&*dial, request).await;
            let response =
                response.map_err(|error| internal(format!("cannot reach the sandbox: {error}")))?;
            message::json(response).await
        };
        let outcome = within(CALL_TIMEOUT, call).await;
        if outcome.is_err() {
            let session = self.gate.prepare(dial);
            let _ = timeout(
                Duration::from_secs(2),
                send_init(&session, &Init::default()),
            )
            .await;
            let _ = self.gate.open(&session);
        }
        outcome
    }

    /// Ends every stream. Requests fail with [`ErrorKind::NotRunning`] until the next [`Self::attach`].
    pub fn detach(&self, why: Detach) {
        self.gate.detach(why);
    }

    /// Sends one request, whose URI needs only a path and a query. It waits out a capture, and its streams survive one.
    /// The routes that steer envd are refused, and headers that envd does not need never reach the guest.
    pub async fn request(&self, request: Request<Body>) -> Result<Response<Body>> {
        forward::forward(self, request).await
    }

    /// A TCP connection to a port of the guest, on its loopback or its own address. A capture cuts it.
    pub async fn dial_port(&self, port: u16) -> Result<Connection> {
        let permit = self.gate.enter(None).await?;
        let closed = || Error::new(ErrorKind::PortClosed, format!("port {port} is not open"));
        within(PROBE_TIMEOUT, async {
            match permit.session.dial.dial_port(port).await {
                Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    return Err(closed());
                }
                direct => return direct.map_err(internal),
            }
            self.tunnel(&permit, &format!("port={port}"))
                .await?
                .ok_or_else(closed)
        })
        .await
    }

    /// As `dial_port`, to a Unix socket.
    pub async fn dial_socket(&self, path: &'static str) -> Result<Connection> {
        let permit = self.gate.enter(None).await?;
        let tunnel = within(
            PROBE_TIMEOUT,
            self.tunnel(&permit, &format!("socket={path}")),
        )
        .await?;
        tunnel.ok_or_else(|| Error::new(ErrorKind::PortClosed, format!("{path} is not open")))
    }

    /// Absent if nothing answers there.
    async fn tunnel(&self, permit: &gate::Permit, query: &str) -> Result<Option<Connection>> {
        let request = Request::get(format!("{}?{query}", route::TUNNEL))
            .header("connection", "upgrade")
            .header("upgrade", "tcp")
            .body(Body::empty());
        let response = self.send_with(permit, request.map_err(internal)?).await?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                let upgraded = hyper::upgrade::on(response).await.map_err(internal)?;
                Ok(Some(tunnel::unframe(TokioIo::new(upgraded))))
            }
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(message::check(response)
                .await
                .err()
                .unwrap_or_else(|| message::malformed(status))),
        }
    }

    /// From the guest's `/proc` and its root filesystem. In a container only the disk figures are the sandbox's own.
    pub async fn usage(&self) -> Result<Usage> {
        let permit = self.gate.enter(None).await?;
        let request = Request::get(route::METRICS)
            .body(Body::empty())
            .map_err(internal)?;
        let call = async { message::json(self.send_with(&permit, request).await?).await };
        let metrics: Metrics = within(PROBE_TIMEOUT, call).await?;
        Ok(Usage {
            unix_seconds: std::time::UNIX_EPOCH
                .elapsed()
                .map_or(0, |since| since.as_secs() as i64),
            cpus: metrics.cpu_count,
            cpu_percent: metrics.cpu_used_pct.clamp(0.0, 100.0),
            memory_used: metrics.mem_used,
            memory_cache: metrics.mem_cache,
            memory_total: metrics.mem_total,
            disk_used: metrics.disk_used,
            disk_total: metrics.disk_total,
            limits_hit: LimitsHit {
                memory: metrics.out_of_memory,
                processes: metrics.out_of_processes,
                disk: metrics.out_of_disk,
                host_disk: false,
            },
        })
    }

    async fn send_with(
        &self,
        permit: &gate::Permit,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        match permit.session.send(request).await {
            Ok(response) => Ok(response),
            Err(error) => Err(self.gate.explain(permit.epoch, error).await),
        }
    }
}

async fn send_init(session: &Arc<Session>, init: &Init) -> Result<()> {
    let started = Instant::now();
    loop {
        let error = match session
            .connect_within(1)
            .await
            .map(|sender| (sender, Instant::now()))
        {
            Ok((sender, sent)) => match session.send_on(sender, init_request(init, started)?).await
            {
                Ok(response) => {
                    check_ready(response).await?;
                    return correct_clock(session, init, started, sent.elapsed()).await;
                }
                // A microVM that has just been restored resets the connections made before it noticed.
                Err(error) => error,
            },
            Err(error) if error.kind() == io::ErrorKind::NotConnected => {
                return Err(internal(format!(
                    "the sandbox stopped before it answered: {error}"
                )));
            }
            Err(error) => error,
        };
        if started.elapsed() > ATTACH_TIMEOUT {
            let message = format!(
                "the sandbox's agent never answered within {} s: {error}",
                ATTACH_TIMEOUT.as_secs()
            );
            return Err(Error::new(ErrorKind::NeverAnswered, message));
        }
        // Waiting adds a few percent to however long the guest takes.
        sleep(
            (started.elapsed() / 32).clamp(Duration::from_micros(200), Duration::from_millis(50)),
        )
        .await;
    }
}

/// A guest that was slow to read its first request, as one is that waits for its pages, has set its clock that late.
async fn correct_clock(
    session: &Arc<Session>,
    init: &Init,
    made: Instant,
    round_trip: Duration,
) -> Result<()> {
    let wake = init
        .wake
        .clone()
        .filter(|wake| wake.clock_nanos.is_some() && round_trip > CLOCK_TOLERANCE);
    if wake.is_none() {
        return Ok(());
    }
    let sender = session.connect().await.map_err(internal)?;
    let request = init_request(
        &Init {
            wake,
            ..Init::default()
        },
        made,
    )?;
    check_ready(session.send_on(sender, request).await.map_err(internal)?).await
}

#[async_trait]
impl Transport for Link {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        self.request(request).await
    }
}
