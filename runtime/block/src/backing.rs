//! The bytes behind a device or file, whichever transport serves them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_overlaybd::{Disk, RangeRead, Stack};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::Error;
use crate::throttle::Throttle;

/// A guest's filesystem is damaged by a write that fails, so one waits this long for room on the host.
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(3600);
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub enum Content {
    ReadOnly(Stack),
    Writable(Box<Disk>),
}

pub struct LostWrite {
    pub cause: String,
    /// The host had no room, as opposed to the drive having used up its quota.
    pub is_host_full: bool,
}

impl From<&io::Error> for LostWrite {
    fn from(error: &io::Error) -> Self {
        // A drive's own quota gives `QuotaExceeded` too, but with no errno.
        let is_host_full = error.kind() == io::ErrorKind::StorageFull
            || Errno::from_io_error(error) == Some(Errno::DQUOT);
        Self {
            cause: error.to_string(),
            is_host_full,
        }
    }
}

impl LostWrite {
    pub fn into_error(self, disk: &str) -> Error {
        let message = format!("a write to disk {disk} was lost: {}", self.cause);
        if self.is_host_full {
            Error::Full(message)
        } else {
            Error::Failed(message)
        }
    }
}

pub struct Backing {
    name: String,
    content: Content,
    /// Kept for the next seal, because a write from a page cache has nobody else to tell.
    write_error: Mutex<Option<LostWrite>>,
    has_logged: AtomicBool,
    is_abandoned: AtomicBool,
    throttle: Throttle,
}

impl Backing {
    pub fn new(name: &str, content: Content) -> Self {
        Self {
            name: name.into(),
            content,
            write_error: Mutex::default(),
            has_logged: false.into(),
            is_abandoned: false.into(),
            throttle: Throttle::new(),
        }
    }

    pub fn size(&self) -> u64 {
        match &self.content {
            Content::ReadOnly(stack) => stack.len(),
            Content::Writable(disk) => disk.size(),
        }
    }

    pub fn writable(&self) -> Option<&Disk> {
        match &self.content {
            Content::ReadOnly(_) => None,
            Content::Writable(disk) => Some(disk),
        }
    }

    pub fn read(&self, buf: &mut [u8], offset: u64) -> Result<(), Errno> {
        let read = match &self.content {
            Content::ReadOnly(stack) => stack.read_exact_at(buf, offset),
            Content::Writable(disk) => disk.read_exact_at(buf, offset),
        };
        read.map_err(|error| self.failed(&error))
    }

    /// Counts a transfer, and says how long its answer must wait. Read-only disks are shared, and have no limit.
    pub fn charge(&self, bytes: usize) -> Duration {
        match self.writable().is_some() && !self.is_abandoned.load(Ordering::Relaxed) {
            true => self.throttle.charge(bytes),
            false => Duration::ZERO,
        }
    }

    /// It waits while the host's disk is full.
    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.wait_for_room(|| self.write_unless_full(data, offset))
    }

    pub fn write_unless_full(&self, data: &[u8], offset: u64) -> Option<Result<(), Errno>> {
        self.change(offset, data.len() as u64, |disk| {
            disk.write_all_at(data, offset)
        })
    }

    pub fn zero(&self, offset: u64, len: u64) -> Result<(), Errno> {
        self.wait_for_room(|| self.change(offset, len, |disk| disk.zero(offset, len)))
    }

    /// Nobody will read it again, so changes are dropped from now on, and those that wait are let go.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }

    pub fn take_write_error(&self) -> Option<LostWrite> {
        self.write_error.lock().take()
    }

    fn wait_for_room(&self, attempt: impl Fn() -> Option<Result<(), Errno>>) -> Result<(), Errno> {
        let since = Instant::now();
        loop {
            match attempt() {
                Some(outcome) => return outcome,
                None if since.elapsed() < LONGEST_WAIT_FOR_ROOM => std::thread::sleep(LOOK_AGAIN),
                None => return Err(self.lost(&Errno::NOSPC.into())),
            }
        }
    }

    /// Gives nothing if the host's disk is full.
    fn change(
        &self,
        offset: u64,
        len: u64,
        apply: impl FnOnce(&Disk) -> io::Result<()>,
    ) -> Option<Result<(), Errno>> {
        Some(match self.writable() {
            None => Err(Errno::ROFS),
            Some(disk) if offset.saturating_add(len) > disk.size() => Err(Errno::NOSPC),
            Some(_) if self.is_abandoned.load(Ordering::Relaxed) => Ok(()),
            Some(disk) => match apply(disk) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => return None,
                applied => applied.map_err(|error| self.lost(&error)),
            },
        })
    }

    fn lost(&self, error: &io::Error) -> Errno {
        self.write_error.lock().get_or_insert_with(|| error.into());
        self.failed(error)
    }

    /// Logs only a disk's first failure: a guest could otherwise fill the log.
    fn failed(&self, error: &io::Error) -> Errno {
        let had_logged = self.has_logged.swap(true, Ordering::Relaxed);
        if !had_logged {
            eprintln!("disk {}: {error}", self.name);
        }
        let lacks_room = matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        );
        if lacks_room { Errno::NOSPC } else { Errno::IO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_write_blames_the_hosts_disk_only_if_that_was_full() {
        let reported = |error: io::Error| {
            let backing = Backing::new("drive", Content::ReadOnly(Stack::default()));
            backing.lost(&error);
            backing.take_write_error().unwrap().into_error("drive")
        };
        assert!(matches!(reported(Errno::NOSPC.into()), Error::Full(_)));
        assert!(matches!(reported(Errno::DQUOT.into()), Error::Full(_)));
        assert!(matches!(reported(Errno::IO.into()), Error::Failed(_)));
        assert!(matches!(
            reported(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "its own quota"
            )),
            Error::Failed(_)
        ));
    }
}
