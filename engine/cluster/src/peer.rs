//! HTTPS connections to another role. Connecting is apart from sending, so a caller knows whether a request went out.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use http::{Request, Response, StatusCode};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;

use crate::trust::Trust;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Well under the time after which the other side closes a connection.
const IDLE: Duration = Duration::from_secs(60);
const MOST_IDLE: usize = 32;
/// Past this many, the connections kept to all peers are dropped, as most are to addresses that are no more.
const MOST_PEERS: usize = 4096;
/// Left to itself, the kernel would hold many times this for each client that reads slowly.
const RECEIVE_BYTES: usize = 1 << 20;
const PROBE_SECONDS: u32 = 5;
/// A host that acknowledges nothing for this long is taken to be gone.
const SILENCE_MS: u32 = 60_000;

pub struct Peer {
    pub address: String,
    pub trust: Arc<Trust>,
    idle: Mutex<Vec<(Instant, SendRequest<Body>)>>,
    answered_at: Mutex<Option<Instant>>,
}

pub struct PeerConnection {
    peer: Arc<Peer>,
    sender: SendRequest<Body>,
}

/// A connection that fails once the other host has gone, even if nothing says so.
pub async fn dial(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::RcvBuf, &RECEIVE_BYTES)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &PROBE_SECONDS)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &PROBE_SECONDS)?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &SILENCE_MS)?;
    Ok(stream)
}

impl Peer {
    pub fn new(address: String, trust: Arc<Trust>) -> Arc<Self> {
        Arc::new(Self {
            address,
            trust,
            idle: Mutex::default(),
            answered_at: Mutex::default(),
        })
    }

    pub fn has_answered_within(&self, time: Duration) -> bool {
        self.answered_at
            .lock()
            .is_some_and(|at| at.elapsed() < time)
    }

    pub async fn connect(self: &Arc<Self>) -> io::Result<PeerConnection> {
        let kept = {
            let mut idle = self.idle.lock();
            idle.retain(|(since, sender)| since.elapsed() < IDLE && sender.is_ready());
            idle.pop()
        };
        if let Some((_, sender)) = kept {
            return Ok(PeerConnection {
                peer: self.clone(),
                sender,
            });
        }
        let stream = dial(&self.address).await?;
        let stream = timeout(HANDSHAKE_TIMEOUT, self.trust.connect(stream)).await??;
        let (sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(PeerConnection {
            peer: self.clone(),
            sender,
        })
    }
}

/// By address.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<String, Arc<Peer>>>);

impl Peers {
    pub fn get(&self, address: &str, trust: &Arc<Trust>) -> Arc<Peer> {
        let mut peers = self.0.lock();
        if peers.len() > MOST_PEERS {
            peers.clear();
        }
        match peers
            .get(address)
            .filter(|peer| peer.trust.secret == trust.secret)
        {
            Some(peer) => peer.clone(),
            None => {
                let peer = Peer::new(address.to_owned(), trust.clone());
                peers.insert(address.to_owned(), peer.clone());
                peer
            }
        }
    }
}

impl PeerConnection {
    /// Sends a request whose answer has no body, and keeps the connection for another.
    pub async fn ask(&mut self, request: Request<Body>) -> hyper::Result<StatusCode> {
        let status = self.sender.send_request(request).await?.status();
        self.sender.ready().await.map(|()| status)
    }

    pub async fn send(mut self, request: Request<Body>) -> hyper::Result<Response<Body>> {
        let response = self.sender.send_request(request).await?;
        *self.peer.answered_at.lock() = Some(Instant::now());
        self.give_back();
        Ok(response.map(Body::new))
    }

    /// Offers the connection to others once the last response has been read.
    pub fn give_back(self) {
        let Self { peer, mut sender } = self;
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                let mut idle = peer.idle.lock();
                if idle.len() < MOST_IDLE {
                    idle.push((Instant::now(), sender));
                }
            }
        });
    }
}
