//! The guest's locks. The host holds them, and they are remembered here so that they can be asked for again.

use std::collections::HashMap;
use std::io;

use aenv_wire::volume::{Hold, LOCK, Lock, NFS_PROGRAM, Owner, Purpose, RECLAIMED};
use aenv_wire::xdr::Reader;
use fuser::{Errno, FileHandle, INodeNo};

use crate::Result;
use crate::connection::{Call, Caller, Connection};
use crate::volume::{Handle, Volume};

/// SQLite's processes share a mapping of the file `-shm`, which two kernels cannot do. So while any of a guest's
/// processes has a lock on such a file, the guest has this one, and the others find the database busy.
const ONE_GUEST: Lock = Lock {
    owner: Owner {
        id: 0,
        is_flock: false,
    },
    hold: Hold::Exclusive,
    first: Lock::END_OF_FILE,
    last: Lock::END_OF_FILE,
};

#[derive(Default)]
pub struct Locks(HashMap<Handle, Vec<Holder>>);

pub struct Holder {
    pub owner: Owner,
    /// Through which it last took a lock.
    pub file: FileHandle,
    ranges: Vec<Lock>,
    /// Another sandbox has one of its locks, as a fork's parent does.
    is_lost: bool,
}

impl Locks {
    /// The owner of a lost lock still believes that nobody else is writing.
    pub fn check_none_lost(&self, handle: &Handle) -> Result<()> {
        let mut holders = self.0.get(handle).into_iter().flatten();
        match holders.any(|holder| holder.is_lost) {
            true => Err(Errno::EIO),
            false => Ok(()),
        }
    }

    pub fn reclaim(&mut self, connection: &mut Connection, root: &[u8]) -> io::Result<()> {
        for (handle, holders) in &mut self.0 {
            for holder in holders.iter_mut().filter(|holder| !holder.is_lost) {
                for lock in &holder.ranges {
                    let answer = connection.exchange(&call(handle, Purpose::Reclaim, lock))?;
                    holder.is_lost |= answer.and_then(read_obstacle) != Ok(None);
                }
            }
        }
        let done = Call::new(NFS_PROGRAM, RECLAIMED, Caller::default(), |args| {
            args.bytes(root);
        });
        // A volume that is no longer exported refuses every call by itself.
        connection.exchange(&done).map(drop)
    }

    /// Gives whether the owner has any lock left on the file.
    fn record(&mut self, handle: &Handle, file: FileHandle, lock: Lock) -> bool {
        let holders = self.0.entry(handle.clone()).or_default();
        let known = holders.iter().position(|it| it.owner == lock.owner);
        let before = known.map(|index| holders.swap_remove(index));
        let is_lost = before.as_ref().is_some_and(|it| it.is_lost);
        let ranges = overlaid(before.map(|it| it.ranges).unwrap_or_default(), lock);
        let has_any = !ranges.is_empty();
        if has_any {
            holders.push(Holder {
                owner: lock.owner,
                file,
                ranges,
                is_lost,
            });
        }
        if holders.is_empty() {
            self.0.remove(handle);
        }
        has_any
    }

    fn owners(&self, handle: &Handle, is_chosen: impl Fn(&Holder) -> bool) -> Vec<Owner> {
        let holders = self.0.get(handle).into_iter().flatten();
        let chosen = holders.filter(|holder| is_chosen(holder));
        chosen.map(|holder| holder.owner).collect()
    }
}

/// What an owner has after `new`, which replaces whatever it had in that range.
fn overlaid(ranges: Vec<Lock>, new: Lock) -> Vec<Lock> {
    let mut left = Vec::new();
    for old in ranges {
        if old.first < new.first {
            let last = old.last.min(new.first - 1);
            left.push(Lock { last, ..old });
        }
        if old.last > new.last {
            let first = old.first.max(new.last + 1);
            left.push(Lock { first, ..old });
        }
    }
    left.extend((new.hold != Hold::None).then_some(new));
    left
}

fn call(handle: &[u8], purpose: Purpose, lock: &Lock) -> Call {
    Call::new(NFS_PROGRAM, LOCK, Caller::default(), |args| {
        lock.write(args.bytes(handle).u32(purpose as u32));
    })
}

fn read_obstacle(reply: Vec<u8>) -> Result<Option<Lock>> {
    Reader(&reply).optional(Lock::read).map_err(|_| Errno::EIO)
}

/// Calls here give `EAGAIN` while other guests have yet to ask for their locks again.
impl Volume {
    fn ask(&mut self, handle: &[u8], purpose: Purpose, lock: &Lock) -> Result<Option<Lock>> {
        read_obstacle(self.try_call(&call(handle, purpose, lock))?)
    }

    /// Gives the lock that is in the way.
    pub fn test_lock(&mut self, file: FileHandle, lock: Lock) -> Result<Option<Lock>> {
        self.ask(&self.opened(file)?, Purpose::Test, &lock)
    }

    /// Gives whether it was granted.
    pub fn lock(&mut self, ino: INodeNo, file: FileHandle, lock: Lock) -> Result<bool> {
        let handle = self.opened(file)?;
        let is_first = !self.locks.0.contains_key(&handle);
        if is_first && self.node(ino)?.is_shared_memory {
            let is_alone = self.take(&handle, FileHandle(0), ONE_GUEST)?;
            if !is_alone {
                return Ok(false);
            }
        }
        let taken = self.take(&handle, file, lock);
        self.let_other_guests_in(&handle)?;
        taken
    }

    fn take(&mut self, handle: &Handle, file: FileHandle, lock: Lock) -> Result<bool> {
        let is_granted = self.ask(handle, Purpose::Set, &lock)?.is_none();
        if is_granted {
            self.locks.record(handle, file, lock);
        } else if lock.owner.is_flock {
            // Linux gives up the old lock before it tries for the new one.
            self.unlock_all(handle, |holder| holder.owner == lock.owner)?;
        }
        Ok(is_granted)
    }

    pub fn unlock(&mut self, file: FileHandle, lock: Lock) -> Result<()> {
        let handle = self.opened(file)?;
        self.give_up(&handle, file, lock)?;
        self.let_other_guests_in(&handle)
    }

    pub fn unlock_all(
        &mut self,
        handle: &Handle,
        is_chosen: impl Fn(&Holder) -> bool,
    ) -> Result<()> {
        for owner in self.locks.owners(handle, is_chosen) {
            self.give_up(handle, FileHandle(0), Lock::whole(owner, Hold::None))?;
        }
        self.let_other_guests_in(handle)
    }

    fn give_up(&mut self, handle: &Handle, file: FileHandle, lock: Lock) -> Result<()> {
        if self
            .locks
            .owners(handle, |it| it.owner == lock.owner)
            .is_empty()
        {
            return Ok(());
        }
        let has_any_left = self.locks.record(handle, file, lock);
        // Unlocking the whole file has the host forget the owner.
        let whole = Lock::whole(lock.owner, Hold::None);
        let sent = if has_any_left { lock } else { whole };
        self.ask(handle, Purpose::Reclaim, &sent).map(drop)
    }

    fn let_other_guests_in(&mut self, handle: &Handle) -> Result<()> {
        if self.locks.owners(handle, |_| true) != [ONE_GUEST.owner] {
            return Ok(());
        }
        self.give_up(
            handle,
            FileHandle(0),
            Lock::whole(ONE_GUEST.owner, Hold::None),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_replaces_what_its_owner_had_in_its_range() {
        let range = |hold, first, last| Lock {
            hold,
            first,
            last,
            ..ONE_GUEST
        };
        let split = overlaid(
            vec![range(Hold::Shared, 0, 9)],
            range(Hold::Exclusive, 3, 4),
        );
        let ends = [range(Hold::Shared, 0, 2), range(Hold::Shared, 5, 9)];
        assert_eq!(split, [ends[0], ends[1], range(Hold::Exclusive, 3, 4)]);
        assert_eq!(overlaid(split.clone(), range(Hold::None, 3, 4)), ends);
        assert_eq!(
            overlaid(split, Lock::whole(ONE_GUEST.owner, Hold::None)),
            []
        );
    }
}
