//! Connections to a guest's ports, made from inside its network namespace so that no byte passes through envd.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use aenv_backend::{Process, on_own_thread};
use aenv_guest::Dial;
use aenv_net::GUEST_ADDRESS;
use aenv_node_api::Connection;
use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};

use crate::dev::Dev;

/// Where a guest's server may be bound, the likeliest first.
const ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V4(GUEST_ADDRESS),
];

pub struct Ports {
    guest: Process,
    envd: Dev,
    open: Mutex<Vec<Weak<Mutex<Socket>>>>,
}

impl Ports {
    pub fn new(guest: Process, envd: Dev) -> Self {
        Self {
            guest,
            envd,
            open: Mutex::default(),
        }
    }

    /// Closes every connection. Otherwise a restored server would wait for ever on a peer that it no longer has.
    pub fn cut(&self) {
        for socket in std::mem::take(&mut *self.open.lock())
            .iter()
            .filter_map(Weak::upgrade)
        {
            let Socket { stream, waiting } = std::mem::take(&mut *socket.lock());
            drop(stream);
            waiting.into_iter().flatten().for_each(Waker::wake);
        }
    }

    async fn connect(&self, address: IpAddr, port: u16) -> io::Result<Option<TcpStream>> {
        let guest = self.guest.clone();
        let socket = on_own_thread(move || {
            move_into_thread_name_spaces(guest.as_fd(), ThreadNameSpaceType::NETWORK)?;
            // A kernel may lack IPv6.
            Ok(if address.is_ipv4() {
                Some(TcpSocket::new_v4()?)
            } else {
                TcpSocket::new_v6().ok()
            })
        });
        let Some(socket) = socket.await.map_err(io::Error::other)? else {
            return Ok(None);
        };
        let stream = socket.connect((address, port).into()).await.ok();
        // Where nothing listens, a socket that is given the very port that it asks for connects to itself.
        Ok(stream.filter(|stream| stream.local_addr().is_ok_and(|local| local.port() != port)))
    }

    fn track(&self, stream: TcpStream) -> Connection {
        let socket = Arc::new(Mutex::new(Socket {
            stream: Some(stream),
            waiting: Default::default(),
        }));
        let mut open = self.open.lock();
        if open.len() == open.capacity() {
            open.retain(|socket| socket.strong_count() > 0);
        }
        open.push(Arc::downgrade(&socket));
        Box::pin(ClosableSocket(socket))
    }
}

#[async_trait]
impl Dial for Ports {
    async fn dial(&self) -> io::Result<Connection> {
        self.envd.dial().await
    }

    async fn dial_port(&self, port: u16) -> io::Result<Connection> {
        for address in ADDRESSES {
            if let Some(stream) = self.connect(address, port).await? {
                stream.set_nodelay(true)?;
                return Ok(self.track(stream));
            }
        }
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}

#[derive(Default)]
struct Socket {
    stream: Option<TcpStream>,
    waiting: [Option<Waker>; 2],
}

const READER: usize = 0;
const WRITER: usize = 1;

struct ClosableSocket(Arc<Mutex<Socket>>);

impl ClosableSocket {
    fn poll<T>(
        &self,
        side: usize,
        context: &mut Context<'_>,
        call: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut socket = self.0.lock();
        let Some(stream) = &mut socket.stream else {
            let cut = io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "a snapshot or a pause cut the connection",
            );
            return Poll::Ready(Err(cut));
        };
        let outcome = call(Pin::new(stream), context);
        if outcome.is_pending() {
            socket.waiting[side] = Some(context.waker().clone());
        }
        outcome
    }
}

impl AsyncRead for ClosableSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(READER, context, |stream, context| {
            stream.poll_read(context, buffer)
        })
    }
}

impl AsyncWrite for ClosableSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(WRITER, context, |stream, context| {
            stream.poll_write(context, bytes)
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITER, context, |stream, context| {
            stream.poll_shutdown(context)
        })
    }
}
