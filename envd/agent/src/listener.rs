//! The socket on which the host, and only the host, reaches envd.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, VsockAddr, sockopt,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

pub enum Address {
    Unix(PathBuf),
    Vsock(u32),
}

impl Address {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once(':')? {
            ("unix", path) => Some(Self::Unix(path.into())),
            ("vsock", port) => port.parse().ok().map(Self::Vsock),
            _ => None,
        }
    }
}

pub struct Listener {
    socket: AsyncFd<OwnedFd>,
    is_host: fn(&OwnedFd) -> bool,
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let (socket, is_host): (_, fn(&OwnedFd) -> bool) = match address {
            Address::Unix(path) => {
                let _ = fs::remove_file(path);
                let socket = socket::socket(AddressFamily::Unix, SockType::Stream, FLAGS, None)?;
                socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?).map_err(|error| {
                    io::Error::other(format!("cannot listen on {}: {error}", path.display()))
                })?;
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
                (socket, is_outside_pid_namespace)
            }
            Address::Vsock(port) => {
                let socket = socket::socket(AddressFamily::Vsock, SockType::Stream, FLAGS, None)?;
                socket::bind(
                    socket.as_raw_fd(),
                    &VsockAddr::new(libc::VMADDR_CID_ANY, *port),
                )?;
                (socket, is_hypervisor)
            }
        };
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(Self {
            socket: crate::readiness::register(socket, Interest::READABLE)?,
            is_host,
        })
    }

    /// A vsock connection is returned as a `UnixStream` too, which only ever reads and writes it.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let peer = self
                .socket
                .async_io(Interest::READABLE, |socket| {
                    Ok(socket::accept4(socket, FLAGS)?)
                })
                .await?;
            if (self.is_host)(&peer) {
                return UnixStream::from_std(peer.into());
            }
            tokio::task::yield_now().await;
        }
    }
}

/// A process that has no pid in envd's namespace shows as pid 0.
fn is_outside_pid_namespace(peer: &OwnedFd) -> bool {
    !crate::is_init()
        || socket::getsockopt(peer, sockopt::PeerCredentials).is_ok_and(|peer| peer.pid() == 0)
}

fn is_hypervisor(peer: &OwnedFd) -> bool {
    socket::getpeername::<VsockAddr>(peer.as_raw_fd())
        .is_ok_and(|peer| peer.cid() == libc::VMADDR_CID_HOST)
}
