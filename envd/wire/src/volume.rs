//! What a microVM and the server of volumes agree on: NFSv3 (RFC 1813), and three procedures that it lacks.

use crate::xdr::{Garbage, Reader, Writer};

/// The port of both the MOUNT and the NFS protocol.
pub const PORT: u16 = 2049;
pub const NFS_PROGRAM: u32 = 100_003;
pub const MOUNT_PROGRAM: u32 = 100_005;
pub const VERSION: u32 = 3;
pub const LAST_FRAGMENT: u32 = 1 << 31;
pub const MAX_IO_BYTES: u32 = 1 << 20;
pub const MAX_RECORD_BYTES: usize = MAX_IO_BYTES as usize + 4096;

/// Takes a handle and bytes, and writes them at the end of the file in one step.
pub const APPEND: u32 = 100;
/// Takes a handle, a [`Purpose`] and a [`Lock`]. Gives the lock that is in the way, if one is.
pub const LOCK: u32 = 101;
/// Takes a volume's root, in which the guest has now asked again for every lock that it had.
pub const RECLAIMED: u32 = 102;

pub const TRY_LATER: u32 = 10008;

/// Each `nfsstat3` with Linux's errno. `ENOLCK` is our own.
pub const STATUSES: [(u32, i32); 18] = [
    (1, 1),
    (2, 2),
    (13, 13),
    (17, 17),
    (18, 18),
    (20, 20),
    (21, 21),
    (22, 22),
    (27, 27),
    (28, 28),
    (30, 30),
    (31, 31),
    (37, 37),
    (63, 36),
    (66, 39),
    (69, 122),
    (70, 116),
    (10004, 95),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Test,
    Set,
    /// The guest had the lock before it was restored, or before the server started.
    Reclaim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Shared,
    Exclusive,
    None,
}

/// A process or an open file, as the guest numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub id: u64,
    /// `flock`'s locks and `fcntl`'s do not see each other.
    pub is_flock: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    pub owner: Owner,
    pub hold: Hold,
    pub first: u64,
    pub last: u64,
}

impl Lock {
    pub const END_OF_FILE: u64 = i64::MAX as u64;

    pub fn whole(owner: Owner, hold: Hold) -> Self {
        Self {
            owner,
            hold,
            first: 0,
            last: Self::END_OF_FILE,
        }
    }

    pub fn write(&self, out: &mut Writer) {
        out.u64(self.owner.id).bool(self.owner.is_flock);
        out.u32(self.hold as u32).u64(self.first).u64(self.last);
    }

    pub fn read(args: &mut Reader) -> Result<Self, Garbage> {
        let lock = Self {
            owner: Owner {
                id: args.u64()?,
                is_flock: args.u32()? != 0,
            },
            hold: one_of(args, [Hold::Shared, Hold::Exclusive, Hold::None])?,
            first: args.u64()?,
            last: args.u64()?,
        };
        let is_range = lock.first <= lock.last && lock.last <= Self::END_OF_FILE;
        is_range.then_some(lock).ok_or(Garbage)
    }
}

impl Purpose {
    pub fn read(args: &mut Reader) -> Result<Self, Garbage> {
        one_of(args, [Self::Test, Self::Set, Self::Reclaim])
    }
}

fn one_of<T: Copy>(args: &mut Reader, all: [T; 3]) -> Result<T, Garbage> {
    all.get(args.u32()? as usize).copied().ok_or(Garbage)
}
