//! XDR (RFC 4506), the encoding of calls and replies, and the ways in which a call can fail.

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

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Status(match errno {
            Errno::PERM => 1,
            Errno::NOENT => 2,
            Errno::ACCESS | Errno::TXTBSY => 13,
            Errno::EXIST => 17,
            Errno::XDEV => 18,
            Errno::NOTDIR => 20,
            Errno::ISDIR => 21,
            Errno::INVAL | Errno::LOOP => 22,
            Errno::FBIG => 27,
            Errno::NOSPC => 28,
            Errno::ROFS => 30,
            Errno::MLINK => 31,
            Errno::NAMETOOLONG => 63,
            Errno::NOTEMPTY => 66,
            Errno::DQUOT => 69,
            Errno::STALE => return STALE,
            Errno::OPNOTSUPP => 10004,
            // "Try again later."
            Errno::AGAIN | Errno::MFILE | Errno::NFILE => 10008,
            _ => 5,
        })
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error).unwrap_or(Errno::IO).into()
    }
}

/// Borrows from the call, so no length that a guest claims makes it allocate.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Failure::Garbage)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()? as usize;
        let (padded, rest) = self
            .0
            .split_at_checked(len.next_multiple_of(4))
            .ok_or(Failure::Garbage)?;
        self.0 = rest;
        Ok(&padded[..len])
    }

    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.u32()? != 0).then(|| read(self)).transpose()
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    pub fn words(&mut self, values: &[u32]) -> &mut Self {
        values.iter().fold(self, |out, value| out.u32(*value))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32)
            .raw(bytes)
            .raw(&[0; 3][..bytes.len().next_multiple_of(4) - bytes.len()])
    }
}
