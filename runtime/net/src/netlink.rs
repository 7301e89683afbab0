//! A synchronous netlink socket, for both the routing and the netfilter protocols.
//!
//! The kernel handles a request inside `send`, so its replies are already queued and nothing here ever waits.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

pub const CREATE: u16 = libc::NLM_F_CREATE as u16;
pub const CREATE_NEW: u16 = CREATE | libc::NLM_F_EXCL as u16;
pub const CREATE_OR_REPLACE: u16 = CREATE | libc::NLM_F_REPLACE as u16;
pub const DUMP: u16 = libc::NLM_F_DUMP as u16;

const HEADER_LEN: usize = 16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
/// The kernel fills no datagram of a dump past 32 KiB.
const RECEIVE_BUFFER_LEN: usize = 32 << 10;

/// One request being built.
pub struct Message(Vec<u8>);

impl Message {
    /// `head` is the protocol's fixed structure, which comes before the attributes.
    pub fn new(kind: u16, flags: u16, head: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.resize(HEADER_LEN, 0);
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags | libc::NLM_F_REQUEST as u16).to_ne_bytes());
        Self(bytes).raw(head)
    }

    /// A request about IPv4 to a subsystem of netfilter.
    pub fn netfilter(subsystem: i32, command: i32, flags: u16) -> Self {
        Self::new(
            (subsystem << 8 | command) as u16,
            flags,
            &[libc::AF_INET as u8, 0, 0, 0],
        )
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn bytes(self, kind: u16, value: &[u8]) -> Self {
        self.attribute(kind, |message| message.raw(value))
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.attribute(kind, |message| message.raw(value.as_bytes()).raw(&[0]))
    }

    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NESTED, fill)
    }

    fn attribute(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        let Self(mut bytes) = fill(self.raw(&[0, 0]).raw(&kind.to_ne_bytes()));
        let length = (bytes.len() - start) as u16;
        bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes)
    }

    fn finish(self) -> Vec<u8> {
        let Self(mut bytes) = self;
        let length = bytes.len() as u32;
        bytes[..4].copy_from_slice(&length.to_ne_bytes());
        bytes
    }
}

/// It stays with the network namespace of the thread that opened it.
pub struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
}

impl Socket {
    pub fn routing() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkRoute)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkNetFilter)
    }

    fn open(protocol: SockProtocol) -> io::Result<Self> {
        let fd = socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        Ok(Self {
            fd,
            buffer: vec![0; RECEIVE_BUFFER_LEN],
        })
    }

    /// Sends the requests in one system call. Returns the replies' payloads, or the first error.
    pub fn call(
        &mut self,
        requests: impl IntoIterator<Item = Message>,
    ) -> io::Result<Vec<Vec<u8>>> {
        let requests: Vec<_> = requests.into_iter().map(Message::finish).collect();
        send(self.fd.as_raw_fd(), &requests.concat(), MsgFlags::empty())?;
        let mut replies = Vec::new();
        let mut failure = None;
        loop {
            let mut rest = match recv(
                self.fd.as_raw_fd(),
                &mut self.buffer,
                MsgFlags::MSG_DONTWAIT,
            ) {
                Ok(length) => &self.buffer[..length],
                Err(Errno::EAGAIN) => return failure.map_or(Ok(replies), Err),
                // More errors than the queue holds. Those that it kept must not reach the next call.
                Err(Errno::ENOBUFS) if failure.is_none() => {
                    failure = Some(Errno::ENOBUFS.into());
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            while let Some(length) = read_u32(rest, 0).map(|length| length as usize)
                && let Some(payload) = rest.get(HEADER_LEN..length)
            {
                match i32::from(u16::from_ne_bytes([rest[4], rest[5]])) {
                    libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                        let code = read_u32(payload, 0).unwrap_or(0).cast_signed();
                        if code < 0 {
                            failure.get_or_insert(io::Error::from_raw_os_error(-code));
                        }
                    }
                    _ => replies.push(payload.to_vec()),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

pub fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The value of the first attribute of that kind.
pub fn find_attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// Treats "it is not there" as success, for a removal.
pub fn ignore_missing<T>(result: io::Result<T>) -> io::Result<()> {
    match result {
        Err(error) if !matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}
