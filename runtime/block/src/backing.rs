//! The bytes behind a device or file, whichever transport serves them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_overlaybd::{Disk, RangeRead, Stack};
use parking_lot::Mutex;
use rustix::io::Errno;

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
}

impl Backing {
    pub fn new(name: &str, content: Content) -> Self {
        Self { name: name.into(), content, write_error: Mutex::default(), has_logged: AtomicBool::new(false) }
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

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.change(offset, data.len() as u64, |disk| disk.write_all_at(data, offset))
    }

    pub fn zero(&self, offset: u64, len: u64) -> Result<(), Errno> {
        self.change(offset, len, |disk| disk.zero(offset, len))
    }

    pub fn take_write_error(&self) -> Option<String> {
        self.write_error.lock().take()
    }

    fn change(&self, offset: u64, len: u64, apply: impl FnOnce(&Disk) -> io::Result<()>) -> Result<(), Errno> {
        let disk = self.writable().ok_or(Errno::ROFS)?;
        if offset.saturating_add(len) > disk.size() {
            return Err(Errno::NOSPC);
        }
        apply(disk).map_err(|error| {
            self.write_error.lock().get_or_insert_with(|| error.to_string());
            self.failed(&error)
        })
    }

    /// Logs only a disk's first failure: a guest could otherwise fill the log.
    fn failed(&self, error: &io::Error) -> Errno {
        if !self.has_logged.swap(true, Ordering::Relaxed) {
            eprintln!("disk {}: {error}", self.name);
        }
        if error.kind() == io::ErrorKind::StorageFull { Errno::NOSPC } else { Errno::IO }
    }
}
