//! A TCP connection from the host to a port of the guest, wherever its server is bound.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

use crate::agent::Agent;
use crate::error::{Code, Failure, Result};
use crate::http::{self, Head, Response};
use crate::server::HostStream;

/// A server whose backlog is full answers only a later attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const BUFFER: usize = 32 << 10;

pub async fn open(agent: &Agent, head: &mut Head) -> Result<Response> {
    let port = http::query(head, "port").and_then(|port| port.parse().ok());
    let (Some(port), Some(upgrade)) = (port, head.extensions.remove::<OnUpgrade>()) else {
        return Err(Failure::invalid("a tunnel needs a port and an Upgrade header"));
    };
    let server = tokio::time::timeout(CONNECT_TIMEOUT, connect(port)).await.ok().flatten();
    let mut server = server.ok_or_else(|| Failure::new(Code::NotFound, format!("nothing answers on port {port}")))?;
    let _ = server.set_nodelay(true);
    agent.connections.spawn(|_| async move {
        let Ok(Ok(parts)) = upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<HostStream>>()) else { return };
        if server.write_all(&parts.read_buf).await.is_ok() {
            let _ = copy_bidirectional_with_sizes(&mut parts.io.into_inner().0, &mut server, BUFFER, BUFFER).await;
        }
    });
    let mut response = http::respond(101, "application/octet-stream", http::whole(""));
    http::set_header(&mut response, "connection", "upgrade");
    http::set_header(&mut response, "upgrade", "tcp");
    Ok(response)
}

async fn connect(port: u16) -> Option<TcpStream> {
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        if let Ok(stream) = TcpStream::connect((address, port)).await {
            return Some(stream);
        }
    }
    TcpStream::connect((own_address()?, port)).await.ok()
}

fn own_address() -> Option<Ipv4Addr> {
    let mut eth0 = nix::ifaddrs::getifaddrs().ok()?.filter(|interface| interface.interface_name == "eth0");
    eth0.find_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()))
}
