//! A device's one queue, and the thread that answers it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::{io, ptr, thread};

use aenv_overlaybd::SECTOR;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use rustix::io::Errno;

use super::abi::{self, IoDescriptor};
use crate::Context;
use crate::backing::Backing;

pub const DEPTH: u16 = 64;
pub const MAX_IO_BYTES: u32 = 1 << 20;
const DESCRIPTORS_LEN: usize = DEPTH as usize * size_of::<IoDescriptor>();

/// Returns once the thread is waiting for requests. It ends by itself when the device stops.
pub fn serve(id: u32, backing: Arc<Backing>) -> io::Result<()> {
    let (opened, has_opened) = mpsc::channel();
    thread::Builder::new()
        .name(format!("ublk{id}"))
        .spawn(move || {
            // Writing out a page cache must not wait for the same cache to be written out. Without the capability
            // for this, the server still works, short of exhausting the host's memory.
            let _ = rustix::process::configure_io_flusher_behavior(true);
            // The kernel ties a queue to the thread that first fetches from it.
            match Queue::open(id, backing) {
                Ok(queue) => {
                    let _ = opened.send(Ok(()));
                    if let Err(error) = queue.run() {
                        eprintln!("ublk device {id}: {error}");
                    }
                }
                Err(error) => drop(opened.send(Err(error))),
            }
        })?;
    has_opened.recv().map_err(io::Error::other)?
}

struct Queue {
    ring: IoUring,
    descriptors: Descriptors,
    device: File,
    backing: Arc<Backing>,
    /// Requests are answered one at a time, so one buffer serves every tag.
    buffer: Vec<u8>,
}

impl Queue {
    fn open(id: u32, backing: Arc<Backing>) -> io::Result<Self> {
        let path = format!("/dev/ublkc{id}");
        let device = File::options()
            .read(true)
            .write(true)
            .open(&path)
            .context(&path)?;
        let descriptors = Descriptors::map(&device).context(&path)?;
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .build(DEPTH.into())
            .context("io_uring")?;
        let mut queue = Self {
            ring,
            descriptors,
            device,
            backing,
            buffer: vec![0; MAX_IO_BYTES as usize],
        };
        (0..DEPTH).try_for_each(|tag| queue.push(abi::FETCH_REQ, tag, 0))?;
        queue.ring.submit()?;
        Ok(queue)
    }

    fn run(mut self) -> io::Result<()> {
        let mut live_tags = DEPTH;
        while live_tags > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            while let Some(completion) = { self.ring.completion().next() } {
                let tag = completion.user_data() as u16;
                match completion.result() {
                    0 => {
                        let result = self
                            .answer(tag)
                            .map_or_else(|errno| -errno.raw_os_error(), |len| len as i32);
                        self.push(abi::COMMIT_AND_FETCH_REQ, tag, result)?;
                    }
                    stopped if stopped == -libc::ENODEV => live_tags -= 1,
                    failed => return Err(io::Error::from_raw_os_error(-failed)),
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, request: u32, tag: u16, result: i32) -> io::Result<()> {
        let entry = opcode::UringCmd16::new(Fd(self.device.as_raw_fd()), request)
            .cmd(abi::io_command(tag, result));
        // SAFETY: the entry points at no memory, and the device is open for longer than the ring.
        unsafe {
            self.ring
                .submission()
                .push(&entry.build().user_data(tag.into()))
        }
        .map_err(io::Error::other)
    }

    /// Gives the number of bytes moved.
    fn answer(&mut self, tag: u16) -> Result<usize, Errno> {
        let request = self.descriptors.get(tag);
        let offset = request.start_sector * SECTOR;
        let len = u64::from(request.sectors) * SECTOR;
        match request.op_and_flags as u8 {
            abi::OP_READ => {
                let data = self.buffer.get_mut(..len as usize).ok_or(Errno::INVAL)?;
                thread::sleep(self.backing.charge(data.len()));
                self.backing.read(data, offset)?;
                self.device
                    .write_all_at(data, abi::data_position(tag))
                    .map_err(|_| Errno::IO)?;
                Ok(data.len())
            }
            abi::OP_WRITE => {
                let data = self.buffer.get_mut(..len as usize).ok_or(Errno::INVAL)?;
                self.device
                    .read_exact_at(data, abi::data_position(tag))
                    .map_err(|_| Errno::IO)?;
                thread::sleep(self.backing.charge(data.len()));
                self.backing.write(data, offset).map(|()| data.len())
            }
            abi::OP_DISCARD | abi::OP_WRITE_ZEROES => self.backing.zero(offset, len).map(|()| 0),
            // A running sandbox does not outlive a power cut, so its unsealed writes have nothing to be synced for.
            abi::OP_FLUSH => Ok(0),
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}

/// The kernel's table of the request that each tag stands for.
struct Descriptors(*mut IoDescriptor);

impl Descriptors {
    fn map(device: &File) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no memory.
        let address = unsafe {
            libc::mmap(
                ptr::null_mut(),
                DESCRIPTORS_LEN,
                libc::PROT_READ,
                libc::MAP_SHARED,
                device.as_raw_fd(),
                0,
            )
        };
        if address == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self(address.cast()))
        }
    }

    fn get(&self, tag: u16) -> IoDescriptor {
        // SAFETY: the index is inside the mapping, and the kernel leaves an entry alone until its tag is committed.
        unsafe { self.0.add(usize::from(tag % DEPTH)).read_volatile() }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it.
        unsafe { libc::munmap(self.0.cast(), DESCRIPTORS_LEN) };
    }
}
