//! Services of the server that sandboxes reach at the gateway address.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;

use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::addresses::{GATEWAY, MAX_SANDBOXES};
use crate::networks::Home;
use crate::router::Router;
use crate::router_firewall;

pub struct GatewayListener {
    home: Arc<Home>,
    listener: TcpListener,
    port: u16,
}

impl GatewayListener {
    pub(crate) fn bind(home: Arc<Home>, port: u16) -> Result<Self> {
        let listener = listen(&home.router, port)?;
        let port = listener.local_addr()?.port();
        home.router.inside(|| router_firewall::open_service(port))?;
        Ok(Self {
            home,
            listener,
            port,
        })
    }

    /// The caller is known by its link, so it cannot pose as another.
    pub async fn accept(&self) -> io::Result<(TcpStream, SandboxId)> {
        loop {
            let (stream, peer) = self.listener.accept().await?;
            if let Some(sandbox) = self.home.slots.caller(peer.ip()) {
                return Ok((stream, sandbox.id.clone()));
            }
        }
    }

    pub fn address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(GATEWAY, self.port)
    }
}

pub(crate) fn listen(router: &Router, port: u16) -> Result<TcpListener> {
    let socket = router.inside(|| Ok(TcpSocket::new_v4()?))?;
    socket.set_reuseaddr(true)?;
    let listener = socket
        .bind((GATEWAY, port).into())
        .and_then(|()| socket.listen(MAX_SANDBOXES.into()));
    listener.with_context(|| {
        format!("cannot listen on port {port} of the gateway; is another server using this home?")
    })
}
