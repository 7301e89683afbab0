//! The sandboxes' nameserver: a forwarder that applies the policy's names, and tells the firewall their addresses.

mod message;
mod upstream;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::message::{Answer, MAX_UDP_LEN, Query};
use self::upstream::{Transport, read_framed, write_framed};
use crate::addresses::NAMESERVER;
use crate::gateway;
use crate::networks::Home;
use crate::policy_chains::Resolved;
use crate::sandbox::Sandbox;

const PORT: u16 = 53;
/// Each takes a descriptor or two of the server's.
const MAX_IN_FLIGHT: usize = 2048;
const TCP_IDLE_DEADLINE: Duration = Duration::from_secs(10);
const ERROR_BACKOFF: Duration = Duration::from_millis(100);
/// Programs keep an address for longer than its record says.
const ADDRESS_GRACE: Duration = Duration::from_secs(3600);
const MAX_TTL_SECONDS: u32 = 86_400;
const MAX_ALIASES: usize = 16;
const MAX_ADDRESSES: usize = 256;

pub struct Server {
    home: Arc<Home>,
    resolvers: Vec<SocketAddr>,
    udp: UdpSocket,
    tcp: TcpListener,
    permits: Arc<Semaphore>,
}

/// A sandbox, with its share of the server.
struct Caller {
    sandbox: Arc<Sandbox>,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Server {
    pub fn bind(home: Arc<Home>, resolvers: Vec<SocketAddr>) -> Result<Self> {
        let tcp = gateway::listen(&home.router, PORT)?;
        let udp = home
            .router
            .inside(|| std::net::UdpSocket::bind((NAMESERVER, PORT)).context("cannot serve DNS"))?;
        udp.set_nonblocking(true)?;
        // A whole fork may ask at once.
        nix::sys::socket::setsockopt(&udp, nix::sys::socket::sockopt::RcvBufForce, &(4 << 20))?;
        let permits = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        Ok(Self {
            home,
            resolvers,
            udp: UdpSocket::from_std(udp)?,
            tcp,
            permits,
        })
    }

    pub async fn serve(self) {
        let server = Arc::new(self);
        let mut tasks = JoinSet::new();
        let mut buffer = [0; MAX_UDP_LEN as usize];
        loop {
            let received = tokio::select! {
                datagram = server.udp.recv_from(&mut buffer) => datagram.map(|(length, peer)| {
                    if let Some((query, caller)) = Query::parse(&buffer[..length]).zip(server.admit(peer)) {
                        tasks.spawn(server.clone().serve_datagram(caller, query, peer));
                    }
                }),
                connection = server.tcp.accept() => connection.map(|(stream, peer)| {
                    if let Some(caller) = server.admit(peer) {
                        tasks.spawn(server.clone().serve_stream(caller, stream));
                    }
                }),
                Some(_) = tasks.join_next() => Ok(()),
            };
            if let Err(error) = received {
                tracing::warn!("cannot receive a DNS query: {error}");
                sleep(ERROR_BACKOFF).await;
            }
        }
    }

    fn admit(&self, peer: SocketAddr) -> Option<Caller> {
        let sandbox = self.home.slots.caller(peer.ip())?;
        let own = sandbox.dns_permits.clone().try_acquire_owned().ok()?;
        Some(Caller {
            sandbox,
            _permits: [own, self.permits.clone().try_acquire_owned().ok()?],
        })
    }

    async fn serve_datagram(
        self: Arc<Self>,
        caller: Caller,
        query: Query,
        peer: SocketAddr,
    ) -> io::Result<()> {
        let response = self.respond(&caller, &query, Transport::Udp).await;
        self.udp.send_to(&response, peer).await.map(drop)
    }

    async fn serve_stream(
        self: Arc<Self>,
        caller: Caller,
        mut stream: TcpStream,
    ) -> io::Result<()> {
        stream.set_nodelay(true)?;
        while let Some(query) =
            Query::parse(&timeout(TCP_IDLE_DEADLINE, read_framed(&mut stream)).await??)
        {
            let response = self.respond(&caller, &query, Transport::Tcp).await;
            timeout(TCP_IDLE_DEADLINE, write_framed(&mut stream, &response)).await??;
        }
        Ok(())
    }

    async fn respond(
        &self,
        Caller { sandbox, .. }: &Caller,
        query: &Query,
        transport: Transport,
    ) -> Vec<u8> {
        let membership = sandbox.membership.get();
        if let Some(address) = membership.and_then(|it| it.look_up(&query.name)) {
            return query.reply_with(address);
        }
        let installed = sandbox.policy();
        if !installed.policy.may_resolve(&query.name) {
            return query.reply(ResponseCode::NXDomain);
        }
        // Sandboxes have no IPv6, and some programs would try it first.
        if query.kind() == RecordType::AAAA {
            return query.reply(ResponseCode::NoError);
        }
        let Some(answer) = upstream::ask(&self.resolvers, query, transport).await else {
            return query.reply(ResponseCode::ServFail);
        };
        if !answer
            .aliases
            .iter()
            .all(|alias| installed.policy.may_follow(&query.name, alias))
        {
            return query.reply(ResponseCode::NXDomain);
        }
        match self.learn(sandbox, resolved(query, &answer)).await {
            Ok(()) => answer.bytes,
            Err(error) => {
                tracing::warn!(sandbox = %sandbox.id, "{error}");
                query.reply(ResponseCode::ServFail)
            }
        }
    }

    /// The firewall must know the addresses before the guest does.
    async fn learn(&self, sandbox: &Sandbox, answers: Vec<Resolved>) -> aenv_model::Result<()> {
        let installed = sandbox.remember(&answers);
        if answers.is_empty() || installed.policy.name_sets().next().is_none() {
            return Ok(());
        }
        self.home
            .change(move |home| installed.learn(&home.router, &answers))
            .await
    }
}

/// The addresses belong to the name that was asked for, and to the aliases on the way.
fn resolved(query: &Query, answer: &Answer) -> Vec<Resolved> {
    let names = std::iter::once(&query.name).chain(answer.aliases.iter().take(MAX_ALIASES));
    let pairs = names.flat_map(|name| answer.addresses.iter().map(move |address| (name, address)));
    let resolved = pairs.take(MAX_ADDRESSES).map(|(name, &(address, ttl))| {
        let lifetime = Duration::from_secs(ttl.min(MAX_TTL_SECONDS).into()) + ADDRESS_GRACE;
        Resolved {
            name: name.clone(),
            address,
            lifetime,
        }
    });
    resolved.collect()
}
