//! The guest's user who made a call.
//!
//! A guest's root may claim to be anyone, so this only keeps a guest's users from each other. It is file handles
//! that keep a guest inside its volumes.

use rustix::fs::Gid;
use rustix::io::Errno;
use rustix::thread::set_thread_groups;

use super::xdr::{Failure, Reader, Result};

const NOBODY: u32 = 65534;
const MAX_GROUPS: u32 = 16;

pub struct Caller {
    uid: u32,
    gid: u32,
    groups: Vec<Gid>,
}

impl Caller {
    pub fn nobody() -> Self {
        Self {
            uid: NOBODY,
            gid: NOBODY,
            groups: Vec::new(),
        }
    }

    /// From `AUTH_SYS` credentials.
    pub fn decode(mut body: Reader) -> Result<Self> {
        let _stamp_and_host = (body.u32()?, body.bytes()?);
        let uid = read_id(&mut body)?;
        let gid = read_id(&mut body)?;
        let count = body.u32()?;
        if count > MAX_GROUPS {
            return Err(Failure::Garbage);
        }
        let groups = (0..count)
            .map(|_| read_id(&mut body).map(Gid::from_raw))
            .collect::<Result<_>>()?;
        Ok(Self { uid, gid, groups })
    }

    /// Runs `work` with this thread's file access set to the caller's, so that the kernel decides what is allowed
    /// and who owns what is made.
    pub fn act<T, E: Into<Failure>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> Result<T> {
        let uid = rustix::process::geteuid().as_raw();
        let gid = rustix::process::getegid().as_raw();
        if (uid, gid) == (self.uid, self.gid) {
            return work().map_err(Into::into);
        }
        let _restore = Restore(Self {
            uid,
            gid,
            groups: rustix::process::getgroups()?,
        });
        self.assume()?;
        work().map_err(Into::into)
    }

    fn assume(&self) -> rustix::io::Result<()> {
        // SAFETY: these calls take only integers and change only this thread. They give the id that was in force
        // and report no error, so each is made twice.
        let assumed = unsafe {
            libc::setfsgid(self.gid);
            libc::setfsuid(self.uid);
            (
                libc::setfsuid(self.uid) as u32,
                libc::setfsgid(self.gid) as u32,
            )
        };
        if assumed == (self.uid, self.gid) {
            set_thread_groups(&self.groups)
        } else {
            Err(Errno::PERM)
        }
    }
}

/// The thread goes back to a pool, so it must get its own ids again even after a panic.
struct Restore(Caller);

impl Drop for Restore {
    fn drop(&mut self) {
        // A thread may always return to its effective ids. Its groups fail to come back only if they never left.
        let _ = self.0.assume();
    }
}

/// The largest number is no id: to the kernel it means "leave as it is".
pub fn read_id(args: &mut Reader) -> Result<u32> {
    let id = args.u32()?;
    Ok(if id == u32::MAX { NOBODY } else { id })
}
