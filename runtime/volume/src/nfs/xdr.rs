//! The ways in which a call can fail.

use aenv_wire::volume::{STATUSES, TRY_LATER};
use aenv_wire::xdr::Garbage;
pub use aenv_wire::xdr::{Reader, Writer};
use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The arguments cannot be decoded.
    Garbage,
    /// An `nfsstat3`.
    Status(u32),
}

pub const STALE: Failure = Failure::Status(70);
pub const NOT_SYNC: Failure = Failure::Status(10002);
pub const TOO_SMALL: Failure = Failure::Status(10005);

impl From<Garbage> for Failure {
    fn from(_: Garbage) -> Self {
        Self::Garbage
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        let nearest = match errno {
            Errno::AGAIN | Errno::MFILE | Errno::NFILE => return Self::Status(TRY_LATER),
            Errno::TXTBSY => Errno::ACCESS,
            Errno::LOOP => Errno::INVAL,
            other => other,
        };
        let known = STATUSES
            .iter()
            .find(|(_, it)| *it == nearest.raw_os_error());
        Self::Status(known.map_or(libc::EIO as u32, |(status, _)| *status))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error).unwrap_or(Errno::IO).into()
    }
}
