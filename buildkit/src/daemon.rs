//! Finding a BuildKit, and connecting to it.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};

use crate::{Error, Result, docker};

const BUILDKIT_SOCKET: &str = "/run/buildkit/buildkitd.sock";
const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const ADVICE: &str = "start Docker (Debian's package is docker.io) or buildkitd on the server's host, or name one \
    with the setting docker-host or buildkit-host";
const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
const PING_EVERY: Duration = Duration::from_secs(360);
pub(crate) const LARGEST_MESSAGE: usize = 16 << 20;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

#[derive(Clone, Debug)]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp(String),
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
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
            Self::Tcp(address) => write!(f, "tcp://{address}"),
        }
    }
}

/// A `buildkitd`, or a Docker engine.
#[derive(Clone, Debug)]
pub struct Daemon {
    address: Address,
    is_docker: bool,
}

impl Daemon {
    /// The first of these that is given, or else the first of the two usual sockets that exists.
    pub fn find(buildkit_host: Option<&str>, docker_host: Option<&str>) -> Result<Self> {
        let usual = |path: &str, is_docker| {
            PathBuf::from(path).exists().then(|| Self {
                address: Address::Unix(path.into()),
                is_docker,
            })
        };
        match (buildkit_host, docker_host) {
            (Some(host), _) => Ok(Self {
                address: Address::parse(host)?,
                is_docker: false,
            }),
            (None, Some(host)) => Ok(Self {
                address: Address::parse(host)?,
                is_docker: true,
            }),
            (None, None) => usual(BUILDKIT_SOCKET, false)
                .or_else(|| usual(DOCKER_SOCKET, true))
                .ok_or_else(|| {
                    Error::Daemon(format!(
                        "building it needs BuildKit, and none was found: {ADVICE}"
                    ))
                }),
        }
    }

    pub(crate) fn docker(&self) -> Option<&Address> {
        self.is_docker.then_some(&self.address)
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
        Err(Error::Daemon(format!(
            "cannot reach BuildKit at {} ({cause}): {ADVICE}",
            self.address
        )))
    }
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| (*cause).source())
        .last()
        .unwrap_or(error)
        .to_string()
}
