//! TCP connections of which no process holds this end: those not yet accepted, and those closed with bytes still to send.
//!
//! CRIU saves neither, so their other ends would be reset, or wait for ever.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use aenv_backend::{Unsettled, on_own_thread};
use aenv_net::Membership;
use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::instance::Container;

/// How long programs get to accept what waits, and to read what was sent.
const PATIENCE: Duration = Duration::from_secs(3);
const LOOK_AGAIN: Duration = Duration::from_millis(10);

const ESTABLISHED: u32 = 1;
const SYN_SENT: u32 = 2;
const SYN_RECV: u32 = 3;
const FIN_WAIT1: u32 = 4;
const CLOSE_WAIT: u32 = 8;
const LAST_ACK: u32 = 9;
const CLOSING: u32 = 11;

pub struct Connections {
    pub unsettled: Option<Unsettled>,
    /// A program is opening one to another here, which a restore may not have made yet.
    pub is_opening: bool,
}

/// A line of `/proc/net/tcp`. A FIN counts as a byte.
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    state: u32,
    unacknowledged: u32,
    unread: u32,
    is_held: bool,
}

impl Socket {
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (unacknowledged, unread) = fields.get(4)?.split_once(':')?;
        Some(Self {
            local: address(fields[1])?,
            remote: address(fields[2])?,
            state: hex(fields[3])?,
            unacknowledged: hex(unacknowledged)?,
            unread: hex(unread)?,
            is_held: *fields.get(9)? != "0",
        })
    }

    fn is_opening_here(&self) -> bool {
        let remote = self.remote.ip();
        self.state == SYN_SENT && (remote.is_loopback() || remote == self.local.ip())
    }
}

fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 16).ok()
}

/// The kernel prints each four bytes as a number of the host's.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..host.len()).step_by(8) {
        bytes.extend(hex(host.get(start..start + 8)?)?.to_ne_bytes());
    }
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::V4(Ipv4Addr::from(bytes)),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(host, hex(port)?.try_into().ok()?))
}

/// Only a connection whose other end a capture keeps can be missed: one that a process here holds, or another service's.
fn first_unsettled(sockets: &[Socket], group: Option<&Membership>) -> Option<Unsettled> {
    let held = sockets.iter().filter(|socket| socket.is_held);
    let held: HashSet<_> = held.map(|socket| (socket.local, socket.remote)).collect();
    let judge = |socket: &Socket| {
        let is_here = held.contains(&(socket.remote, socket.local));
        let is_in_group = group.is_some_and(|it| it.is_other_service(socket.remote.ip()));
        if !is_here && !is_in_group {
            return None;
        }
        let port = socket.local.port();
        match socket.state {
            ESTABLISHED | SYN_RECV => Some(Unsettled::Unaccepted { port }),
            CLOSE_WAIT if socket.unread > 1 => Some(Unsettled::Unaccepted { port }),
            // Over the loopback a FIN with nothing before it has arrived, acknowledged or not.
            FIN_WAIT1 | LAST_ACK | CLOSING if socket.unacknowledged > u32::from(is_here) => {
                Some(Unsettled::Unsent { port })
            }
            _ => None,
        }
    };
    sockets.iter().filter(|it| !it.is_held).find_map(judge)
}

impl Container {
    pub(crate) async fn connections(&self) -> Result<Connections> {
        let pid = self.process.id().pid;
        let group = self.launch.net.membership().cloned();
        on_own_thread(move || {
            let mut tables = fs::read_to_string(format!("/proc/{pid}/net/tcp"))?;
            // A kernel may lack IPv6.
            tables += &fs::read_to_string(format!("/proc/{pid}/net/tcp6")).unwrap_or_default();
            let sockets: Vec<_> = tables.lines().filter_map(Socket::parse).collect();
            Ok(Connections {
                unsettled: first_unsettled(&sockets, group.as_ref()),
                is_opening: sockets.iter().any(Socket::is_opening_here),
            })
        })
        .await
    }

    /// New connections wait from now until [`Self::admit_connections`], so that a busy server's queue can empty.
    pub(crate) async fn settle_connections(&self) -> Result<()> {
        aenv_net::delay_new_connections(network_namespace(self.process.id().pid)?).await?;
        let settled = async {
            while self.connections().await?.unsettled.is_some() {
                sleep(LOOK_AGAIN).await;
            }
            Ok(())
        };
        timeout(PATIENCE, settled).await.unwrap_or(Ok(()))
    }

    pub(crate) async fn admit_connections(&self) -> Result<()> {
        Ok(aenv_net::admit_new_connections(network_namespace(self.process.id().pid)?).await?)
    }
}

pub fn network_namespace(pid: i32) -> Result<fs::File> {
    fs::File::open(format!("/proc/{pid}/ns/net")).context("the container has ended")
}
