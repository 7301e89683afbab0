//! Finding a BuildKit, and connecting to it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures::future::BoxFuture;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};

use crate::{Engine, Error, Result, docker};

const ADVICE: &str =
    "start it, or leave out the settings docker-host and buildkit-host to build in a sandbox";
const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
const PING_EVERY: Duration = Duration::from_secs(360);
pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) type Dial = dyn Fn() -> BoxFuture<'static, io::Result<Box<dyn Duplex>>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp(String),
    Sandbox(Arc<Dial>),
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
        match text.split_once("://") {
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tcp", address)) if address.contains(':') => {
                Ok(Self::Tcp(address.trim_end_matches('/').into()))
            }
            _ => Err(Error::Daemon(format!(
                "cannot reach BuildKit at {text:?}: use unix://PATH or tcp://HOST:PORT"
            ))),
        }
    }

    pub async fn connect(&self) -> io::Result<Box<dyn Duplex>> {
        Ok(match self {
            Self::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Self::Tcp(address) => Box::new(TcpStream::connect(address).await?),
            Self::Sandbox(dial) => dial().await?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
            Self::Tcp(address) => write!(f, "tcp://{address}"),
            Self::Sandbox(_) => f.write_str("its sandbox"),
        }
    }
}

/// A `buildkitd`, or a Docker engine.
#[derive(Clone)]
pub struct Daemon {
    address: Address,
    is_docker: bool,
}

impl Daemon {
    /// The first of these that is given.
    pub fn on_host(buildkit_host: Option<&str>, docker_host: Option<&str>) -> Result<Self> {
        let absent = || {
            Error::Daemon(
                "this node has neither buildkit-host nor docker-host, as others do".into(),
            )
        };
        Ok(Self {
            address: Address::parse(buildkit_host.or(docker_host).ok_or_else(absent)?)?,
            is_docker: buildkit_host.is_none(),
        })
    }

    pub fn in_sandbox(engine: Engine) -> Self {
        Self {
            address: engine.0,
            is_docker: true,
        }
    }

    pub(crate) fn is_sandboxed(&self) -> bool {
        matches!(self.address, Address::Sandbox(_))
    }

    pub(crate) fn docker(&self) -> Option<Engine> {
        self.is_docker.then(|| Engine(self.address.clone()))
    }

    pub(crate) async fn connect(&self) -> Result<Channel> {
        let this = self.clone();
        let connector = tower::service_fn(move |_| {
            let this = this.clone();
            async move {
                let stream = this.address.connect().await?;
                io::Result::Ok(TokioIo::new(if this.is_docker {
                    docker::upgrade(stream).await?
                } else {
                    stream
                }))
            }
        });
        // A Go server hangs up on a client that pings more often than every five minutes.
        let endpoint =
            Endpoint::from_static("http://buildkit").http2_keep_alive_interval(PING_EVERY);
        let cause = match tokio::time::timeout(
            CONNECT_DEADLINE,
            endpoint.connect_with_connector(connector),
        )
        .await
        {
            Ok(Ok(channel)) => return Ok(channel),
            Ok(Err(error)) => root_cause(&error),
            Err(_) => "it does not answer".into(),
        };
        Err(Error::Daemon(match &self.address {
            Address::Sandbox(_) => format!("cannot reach BuildKit in its sandbox: {cause}"),
            address => format!("cannot reach BuildKit at {address} ({cause}): {ADVICE}"),
        }))
    }
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| (*cause).source())
        .last()
        .unwrap_or(error)
        .to_string()
}
