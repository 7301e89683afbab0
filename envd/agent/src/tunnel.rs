//! A connection from the host to a socket of the guest, or to a port, wherever its server is bound.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::{TcpStream, UnixStream};

use crate::agent::Agent;
use crate::error::{Code, Failure, Result};
use crate::http::{self, Head, Response};
use crate::server::HostStream;

/// A server whose backlog is full answers only a later attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const BUFFER: usize = 32 << 10;

pub async fn open(agent: &Agent, head: &mut Head) -> Result<Response> {
    let port = http::query(head, "port").and_then(|port| port.parse().ok());
    let socket = http::query(head, "socket").map(|path| path.to_string());
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let silent = || Failure::new(Code::NotFound, "nothing answers there");
    match (port, socket, upgrade) {
        (Some(port), _, Some(upgrade)) => {
            let server = tokio::time::timeout(CONNECT_TIMEOUT, connect(port)).await;
            let server = server.ok().flatten().ok_or_else(silent)?;
            let _ = server.set_nodelay(true);
            Ok(join(agent, upgrade, server))
        }
        (None, Some(path), Some(upgrade)) => {
            let server = UnixStream::connect(path).await.map_err(|_| silent())?;
            Ok(join(agent, upgrade, server))
        }
        _ => Err(Failure::invalid(
            "a tunnel needs a port or a socket, and an Upgrade header",
        )),
    }
}

fn join(
    agent: &Agent,
    upgrade: OnUpgrade,
    server: impl AsyncRead + AsyncWrite + 'static,
) -> Response {
    agent.connections.spawn(|_| async move {
        let Ok(Ok(parts)) = upgrade
            .await
            .map(|upgraded| upgraded.downcast::<TokioIo<HostStream>>())
        else {
            return;
        };
        let mut host = parts.io.into_inner().0;
        let (from_host, to_host) = host.split();
        let (from_server, mut to_server) = tokio::io::split(server);
        let mut from_host = AsyncReadExt::chain(&parts.read_buf[..], from_host);
        let inwards = async {
            // A server that has stopped reading may still have something to say.
            let _ = copy(&mut from_host, &mut to_server).await;
            let _ = copy(&mut from_host, &mut sink()).await;
        };
        // It is the host that closes a tunnel, once it has read everything.
        tokio::select! {
            () = inwards => {}
            Err(_) = send_pieces(from_server, to_host) => {}
        }
    });
    let mut response = http::respond(101, "application/octet-stream", http::whole(""));
    http::set_header(&mut response, "connection", "upgrade");
    http::set_header(&mut response, "upgrade", "tcp");
    response
}

async fn send_pieces(
    mut server: impl AsyncRead + Unpin,
    mut host: impl AsyncWrite + Unpin,
) -> std::io::Result<()> {
    let mut piece = vec![0; BUFFER];
    loop {
        let length = server.read(&mut piece[2..]).await.unwrap_or(0);
        piece[..2].copy_from_slice(&(length as u16).to_be_bytes());
        host.write_all(&piece[..2 + length]).await?;
        if length == 0 {
            return Ok(());
        }
    }
}

async fn connect(port: u16) -> Option<TcpStream> {
    for address in [
        IpAddr::from(Ipv4Addr::LOCALHOST),
        Ipv6Addr::LOCALHOST.into(),
    ] {
        if let Ok(stream) = TcpStream::connect((address, port)).await {
            return Some(stream);
        }
    }
    TcpStream::connect((own_address()?, port)).await.ok()
}

fn own_address() -> Option<Ipv4Addr> {
    let mut eth0 = nix::ifaddrs::getifaddrs()
        .ok()?
        .filter(|interface| interface.interface_name == "eth0");
    eth0.find_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()))
}
