//! The bytes behind a device or file, whichever transport serves them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_overlaybd::{Disk, RangeRead, Stack};
use parking_lot::Mutex;
use rustix::io::Errno;

/// A guest's filesystem is damaged by a write that fails, so one waits this long for room on the host.
const PATIENCE: Duration = Duration::from_secs(3600);
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub enum Content {
    ReadOnly(Stack),
    Writable(Box<Disk>),
}

pub struct Backing {
    name: String,
    content: Content,
    /// Kept for the next seal, because a write from a page cache has nobody else to tell.
    write_error: Mutex<Option<String>>,
    has_logged: AtomicBool,
    is_abandoned: AtomicBool,
}

impl Backing {
    pub fn new(name: &str, content: Content) -> Self {
        let (has_logged, is_abandoned) = Default::default();
        Self { name: name.into(), content, write_error: Mutex::default(), has_logged, is_abandoned }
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

    /// It waits while the host's disk is full.
    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.wait_for_room(|| self.write_unless_full(data, offset))
    }

    pub fn write_unless_full(&self, data: &[u8], offset: u64) -> Option<Result<(), Errno>> {
        self.change(offset, data.len() as u64, |disk| disk.write_all_at(data, offset))
    }

    pub fn zero(&self, offset: u64, len: u64) -> Result<(), Errno> {
        self.wait_for_room(|| self.change(offset, len, |disk| disk.zero(offset, len)))
    }

    /// Nobody will read it again, so changes are dropped from now on, and those that wait are let go.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }

    pub fn take_write_error(&self) -> Option<String> {
        self.write_error.lock().take()
    }

    fn wait_for_room(&self, attempt: impl Fn() -> Option<Result<(), Errno>>) -> Result<(), Errno> {
        let mut since = None;
        loop {
            match attempt() {
                Some(outcome) => return outcome,
                None if since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => std::thread::sleep(LOOK_AGAIN),
                None => return Err(self.lost(&Errno::NOSPC.into())),
            }
        }
    }

    /// Gives nothing if the host's disk is full.
    fn change(&self, offset: u64, len: u64, apply: impl FnOnce(&Disk) -> io::Result<()>) -> Option<Result<(), Errno>> {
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
        self.write_error.lock().get_or_insert_with(|| error.to_string());
        self.failed(error)
    }

    /// Logs only a disk's first failure: a guest could otherwise fill the log.
    fn failed(&self, error: &io::Error) -> Errno {
        if !self.has_logged.swap(true, Ordering::Relaxed) {
            eprintln!("disk {}: {error}", self.name);
        }
        let lacks_room = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        if lacks_room { Errno::NOSPC } else { Errno::IO }
    }
}
