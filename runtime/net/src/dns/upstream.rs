//! Asking the host's resolvers, from the host's namespace, so that a stub on its loopback works too.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::message::{Answer, Query};

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// As many as the C library tries.
const MAX_RESOLVERS: usize = 3;
/// Shorter than the five seconds after which a guest asks again, so that the next resolver gets its turn.
const FAILOVER_DEADLINE: Duration = Duration::from_secs(2);
const LAST_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

/// Tries each resolver in turn. With none configured it reads the host's each time, as a laptop's change.
pub async fn ask(configured: &[SocketAddr], query: &Query, transport: Transport) -> Option<Answer> {
    let resolvers = match configured {
        [] => parse_resolv_conf(&std::fs::read_to_string(RESOLV_CONF).unwrap_or_default()),
        configured => configured.to_vec(),
    };
    for (position, resolver) in resolvers.iter().enumerate() {
        let deadline = if position + 1 < resolvers.len() {
            FAILOVER_DEADLINE
        } else {
            LAST_DEADLINE
        };
        match tokio::time::timeout(deadline, exchange(*resolver, query, transport)).await {
            Ok(Ok(answer)) if !answer.failed => return Some(answer),
            Ok(Ok(_)) => tracing::debug!("the resolver {resolver} could not answer"),
            Ok(Err(error)) => tracing::debug!("cannot ask the resolver {resolver}: {error}"),
            Err(_) => tracing::debug!("the resolver {resolver} did not answer in time"),
        }
    }
    None
}

async fn exchange(resolver: SocketAddr, query: &Query, transport: Transport) -> io::Result<Answer> {
    let id = rand::random();
    match transport {
        Transport::Tcp => {
            let mut stream = TcpStream::connect(resolver).await?;
            write_framed(&mut stream, &query.forwarded(id)).await?;
            query
                .read_answer(id, &read_framed(&mut stream).await?)
                .ok_or(io::ErrorKind::InvalidData.into())
        }
        Transport::Udp => {
            let any: IpAddr = if resolver.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(resolver).await?;
            socket.send(&query.forwarded(id)).await?;
            let mut buffer = vec![0; 4096];
            loop {
                let length = socket.recv(&mut buffer).await?;
                if let Some(answer) = query.read_answer(id, &buffer[..length]) {
                    return Ok(answer);
                }
            }
        }
    }
}

pub async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}

fn parse_resolv_conf(text: &str) -> Vec<SocketAddr> {
    let addresses = text.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        words
            .next()
            .filter(|word| *word == "nameserver")
            .and(words.next())?
            .parse::<IpAddr>()
            .ok()
    });
    let mut addresses: Vec<_> = addresses.take(MAX_RESOLVERS).collect();
    if addresses.is_empty() {
        // As the C library does.
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    addresses
        .into_iter()
        .map(|address| SocketAddr::new(address, 53))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_is_read_as_the_c_library_reads_it() {
        let read = |text| {
            parse_resolv_conf(text)
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
        };
        let text = "# nameserver 192.0.2.9\nsearch a.org\nnameserver\t127.0.0.53 # stub\r\nnameserver x\nnameserver ::1";
        assert_eq!(read(text), ["127.0.0.53:53", "[::1]:53"]);
        assert_eq!(read(""), ["127.0.0.1:53"]);
    }
}
