//! One connection to the server, which carries one call at a time.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use aenv_wire::volume::{LAST_FRAGMENT, MAX_RECORD_BYTES, STATUSES, TRY_LATER, VERSION};
use aenv_wire::xdr::{Reader, Writer};
use fuser::Errno;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const AUTH_SYS: u32 = 1;
/// The call's id, that it is a reply and was accepted, an empty verifier, and that the procedure ran.
const REPLY_HEADER: [u32; 6] = [0, 1, 0, 0, 0, 0];

/// The guest's kernel has checked every right, so this matters only for who owns what is made.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub other_group: Option<u32>,
}

/// A call, ready to be sent as often as it takes.
pub struct Call(Vec<u8>);

impl Call {
    pub fn new(
        program: u32,
        procedure: u32,
        caller: Caller,
        args: impl FnOnce(&mut Writer),
    ) -> Self {
        let mut credentials = Writer::default();
        credentials.words(&[0, 0, caller.uid, caller.gid]);
        credentials.bool(caller.other_group.is_some());
        credentials.words(caller.other_group.as_slice());

        let mut out = Writer::default();
        // Room for the record's mark, then: an id, a call, RPC's version.
        out.words(&[0, 0, 0, 2, program, VERSION, procedure, AUTH_SYS]);
        out.bytes(&credentials.0).words(&[0, 0]);
        args(&mut out);
        let mark = (out.0.len() - 4) as u32 | LAST_FRAGMENT;
        out.0[..4].copy_from_slice(&mark.to_be_bytes());
        Self(out.0)
    }
}

pub struct Connection(TcpStream);

impl Connection {
    pub fn open(server: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&server, CONNECT_DEADLINE)?;
        stream.set_nodelay(true)?;
        Ok(Self(stream))
    }

    pub fn socket(&self) -> io::Result<TcpStream> {
        self.0.try_clone()
    }

    /// Gives what follows the status. The outer error is the connection's, and the inner one the procedure's.
    pub fn exchange(&mut self, call: &Call) -> io::Result<crate::Result<Vec<u8>>> {
        self.0.write_all(&call.0)?;
        let mut mark = [0; 4];
        self.0.read_exact(&mut mark)?;
        let len = (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize;
        if len > MAX_RECORD_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut record = vec![0; len];
        self.0.read_exact(&mut record)?;

        let mut reply = Reader(&record);
        let has_run = REPLY_HEADER.iter().all(|word| reply.u32() == Ok(*word));
        Ok(match reply.u32() {
            Ok(0) if has_run => Ok(reply.0.to_vec()),
            Ok(status) if has_run => Err(errno_of(status)),
            _ => Err(Errno::EIO),
        })
    }
}

impl Drop for Connection {
    /// Wakes whoever watches the socket.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

fn errno_of(status: u32) -> Errno {
    match STATUSES.iter().find(|(known, _)| *known == status) {
        Some((_, errno)) => Errno::from_i32(*errno),
        None if status == TRY_LATER => Errno::EAGAIN,
        None => Errno::EIO,
    }
}
