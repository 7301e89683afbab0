//! Published ports. They listen where the front runs, which is where its clients look for them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use bollard_stubs::models::PortMap;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Front;
use crate::error::{Error, Result};
use crate::request::given;

/// Dropping them closes the ports, and their connections.
pub(crate) type Listeners = JoinSet<()>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Port {
    pub address: IpAddr,
    /// 0 for any that is free.
    pub outer: u16,
    pub inner: u16,
}

pub(crate) fn parse(bindings: &PortMap) -> Result<Vec<Port>> {
    let invalid = |text: &str| Error::invalid(format!("invalid port specification: {text:?}"));
    let mut ports = Vec::new();
    for (name, bindings) in bindings {
        let (inner, protocol) = name.split_once('/').unwrap_or((name, "tcp"));
        if protocol != "tcp" {
            return Err(Error::unsupported(format!(
                "publishing {name}: only TCP ports can be"
            )));
        }
        let inner = inner.parse().ok().filter(|port| *port > 0);
        for binding in bindings.iter().flatten() {
            let outer = given(&binding.host_port).unwrap_or("0");
            ports.push(Port {
                // Docker's default, every address, would open an agent's sandbox to the whole network.
                address: match given(&binding.host_ip) {
                    Some(text) => text.parse().map_err(|_| invalid(text))?,
                    None => Ipv4Addr::LOCALHOST.into(),
                },
                outer: outer.parse().map_err(|_| invalid(outer))?,
                inner: inner.ok_or_else(|| invalid(name))?,
            });
        }
    }
    ports.sort_by_key(|port| port.inner);
    Ok(ports)
}

pub(crate) async fn bind(ports: &[Port]) -> Result<Vec<(Port, TcpListener)>> {
    let mut bound = Vec::new();
    for port in ports {
        let Port { address, outer, .. } = *port;
        let failed = |error| {
            Error::internal(format!(
                "Bind for {address}:{outer} failed: port is already allocated, or not allowed: {error}"
            ))
        };
        let listener = TcpListener::bind((address, outer)).await.map_err(failed)?;
        let outer = listener.local_addr().map_err(failed)?.port();
        bound.push((Port { outer, ..*port }, listener));
    }
    Ok(bound)
}

pub(crate) fn serve(
    front: &Arc<Front>,
    sandbox: &str,
    bound: Vec<(Port, TcpListener)>,
) -> Listeners {
    let relays = bound.into_iter();
    relays
        .map(|(port, listener)| relay(front.clone(), sandbox.into(), port.inner, listener))
        .collect()
}

async fn relay(front: Arc<Front>, sandbox: Arc<str>, port: u16, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(250)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let front = front.clone();
        let sandbox = sandbox.clone();
        connections.spawn(async move {
            let _ = client.set_nodelay(true);
            // As with Docker, a client of a port that nothing listens on is accepted and then dropped.
            if let Ok(mut server) = front.server.dial(&sandbox, port).await {
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        });
    }
}
