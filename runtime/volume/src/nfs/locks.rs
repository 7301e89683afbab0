//! Guests' locks, each held as a lock of the host's on a descriptor of its owner's own.
//!
//! They end with the sandbox or with the server. A guest remembers its locks, and asks for them again whenever it
//! connects.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_node_api::{SandboxId, VolumeId};
use aenv_wire::volume::{Hold, Lock, Owner, Purpose};
use parking_lot::Mutex;
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;

use super::handle::{Export, Node};
use super::procedures::Call;
use super::xdr::Result;
use crate::tree::reopen_file;

/// Each costs the server a descriptor.
const MAX_OWNERS: usize = 256;
/// How long a guest that says nothing is waited for.
const GRACE: Duration = Duration::from_secs(10);

/// One sandbox's locks, by file handle and owner.
#[derive(Default)]
pub struct Held(Mutex<HashMap<(Vec<u8>, Owner), Opened>>);

struct Opened {
    volume: VolumeId,
    file: File,
}

impl Held {
    pub fn has_any_in(&self, volumes: &[VolumeId]) -> bool {
        self.0
            .lock()
            .values()
            .any(|it| volumes.contains(&it.volume))
    }

    pub fn keep_only_in(&self, exports: &[Export]) {
        let is_exported = |id: &VolumeId| exports.iter().any(|export| export.id == *id);
        self.0.lock().retain(|_, it| is_exported(&it.volume));
    }
}

/// The guests that have yet to ask for their locks again, by the directory of a volume. Meanwhile it gives no others.
#[derive(Default)]
pub struct Reclaims {
    expected: Mutex<HashMap<(PathBuf, SandboxId), Instant>>,
    /// While a server starts, it does not yet know whom to expect.
    pub are_unknown: AtomicBool,
}

impl Reclaims {
    pub fn expect(&self, directory: &Path, sandbox: &SandboxId) {
        let mut expected = self.expected.lock();
        expected.retain(|_, since| since.elapsed() < GRACE);
        expected.insert((directory.to_owned(), sandbox.clone()), Instant::now());
    }

    fn are_due_in(&self, directory: &Path) -> bool {
        let are_unknown = self.are_unknown.load(Ordering::SeqCst);
        let mut expected = self.expected.lock();
        expected.retain(|_, since| since.elapsed() < GRACE);
        are_unknown || expected.keys().any(|(it, _)| it == directory)
    }
}

pub fn reclaimed(call: &mut Call) -> Result<()> {
    let directory = call.node()?.export.directory.clone();
    let done = (directory, call.session.sandbox.clone());
    call.session.reclaims.expected.lock().remove(&done);
    Ok(())
}

pub fn lock(call: &mut Call) -> Result<()> {
    let handle = call.args.bytes()?;
    let purpose = Purpose::read(&mut call.args)?;
    let lock = Lock::read(&mut call.args)?;
    let key = (handle.to_vec(), lock.owner);
    let mut held = call.session.locks.0.lock();
    // The file is not looked up for this, since it may have been deleted.
    if lock == Lock::whole(lock.owner, Hold::None) {
        held.remove(&key);
        call.out.bool(false);
        return Ok(());
    }

    let is_full = held.len() >= MAX_OWNERS;
    let obstacle = match held.entry(key) {
        Entry::Occupied(opened) if lock.hold == Hold::None => set(&opened.get().file, &lock)?,
        entry => {
            let node = Node::open(&call.session.exports, handle)?;
            let must_wait = call.session.reclaims.are_due_in(&node.export.directory);
            if must_wait && purpose != Purpose::Reclaim {
                return Err(Errno::AGAIN.into());
            }
            match entry {
                Entry::Occupied(opened) => ask(&opened.get().file, purpose, &lock)?,
                Entry::Vacant(_) if is_full => return Err(Errno::NOLCK.into()),
                Entry::Vacant(place) => {
                    let file = reopen_file(&node.fd, OFlags::RDWR)?;
                    let obstacle = ask(&file, purpose, &lock)?;
                    if obstacle.is_none() && purpose != Purpose::Test {
                        let volume = node.export.id.clone();
                        place.insert(Opened { volume, file });
                    }
                    obstacle
                }
            }
        }
    };
    call.out.bool(obstacle.is_some());
    obstacle.iter().for_each(|it| it.write(call.out));
    Ok(())
}

fn ask(file: &File, purpose: Purpose, lock: &Lock) -> Result<Option<Lock>> {
    match purpose {
        Purpose::Test => test(file, lock),
        Purpose::Set | Purpose::Reclaim => set(file, lock),
    }
}

/// A lock that is refused is given back as its own obstacle, since only a test says whose that is.
fn set(file: &File, lock: &Lock) -> Result<Option<Lock>> {
    let done = match (lock.owner.is_flock, lock.hold) {
        (false, _) => control(file, libc::F_OFD_SETLK, lock).map(drop),
        (true, Hold::Shared) => flock(file, FlockOperation::NonBlockingLockShared),
        (true, Hold::Exclusive) => flock(file, FlockOperation::NonBlockingLockExclusive),
        (true, Hold::None) => flock(file, FlockOperation::Unlock),
    };
    match done {
        Ok(()) => Ok(None),
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(Some(*lock)),
        Err(errno) => Err(errno.into()),
    }
}

fn test(file: &File, lock: &Lock) -> Result<Option<Lock>> {
    let found = control(file, libc::F_OFD_GETLK, lock)?;
    let hold = match i32::from(found.l_type) {
        libc::F_RDLCK => Hold::Shared,
        libc::F_WRLCK => Hold::Exclusive,
        _ => return Ok(None),
    };
    let first = found.l_start as u64;
    let last = match found.l_len {
        0 => Lock::END_OF_FILE,
        len => first + len as u64 - 1,
    };
    Ok(Some(Lock {
        hold,
        first,
        last,
        ..*lock
    }))
}

fn control(file: &File, command: libc::c_int, lock: &Lock) -> rustix::io::Result<libc::flock> {
    let kind = match lock.hold {
        Hold::Shared => libc::F_RDLCK,
        Hold::Exclusive => libc::F_WRLCK,
        Hold::None => libc::F_UNLCK,
    };
    let mut range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: lock.first as _,
        l_len: match lock.last {
            Lock::END_OF_FILE => 0,
            last => (last - lock.first + 1) as _,
        },
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        0 => Ok(range),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
