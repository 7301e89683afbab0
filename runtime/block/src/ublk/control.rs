//! Commands to `/dev/ublk-control`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};

use super::abi::{self, Plain};
use crate::Context;

const PATH: &str = "/dev/ublk-control";
const DEADLINE: Duration = Duration::from_secs(60);

pub struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
    sent: u64,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .open(PATH)
            .context(PATH)?;
        Ok(Self {
            file,
            ring: IoUring::builder().build(2).context("io_uring")?,
            sent: 0,
        })
    }

    pub fn command(&mut self, request: u32, id: u32) -> io::Result<()> {
        self.exchange(request, id, ())
    }

    /// Hands the kernel `payload`, and gives it back as the kernel left it.
    pub fn exchange<T: Plain>(&mut self, request: u32, id: u32, payload: T) -> io::Result<T> {
        // If the wait fails the kernel may still write here, so it is freed only after a completion.
        let payload = Box::into_raw(Box::new(payload));
        let address = if size_of::<T>() == 0 {
            0
        } else {
            payload.expose_provenance() as u64
        };
        // The requests that start a device read the server's pid here. The others ignore it.
        let command = abi::control_command(
            id,
            address,
            size_of::<T>() as u16,
            std::process::id().into(),
        );
        self.sent += 1;
        let entry = opcode::UringCmd80::new(Fd(self.file.as_raw_fd()), request)
            .cmd(command)
            .build();
        // SAFETY: the entry points only at `payload`, which stays allocated for as long as the kernel may use it.
        unsafe { self.ring.submission().push(&entry.user_data(self.sent)) }
            .map_err(io::Error::other)?;
        let result = self.wait()?;
        // SAFETY: it came from `Box::into_raw`, the kernel is done with it, and any bytes are a `Plain` value.
        let payload = unsafe { Box::from_raw(payload) };
        if result < 0 {
            Err(io::Error::from_raw_os_error(-result))
        } else {
            Ok(*payload)
        }
    }

    fn wait(&mut self) -> io::Result<i32> {
        let deadline = Instant::now() + DEADLINE;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self
                .ring
                .submitter()
                .submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(left)))
            {
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::ETIME)) => {
                    return Err(error);
                }
                _ => {}
            }
            if let Some(completion) = self
                .ring
                .completion()
                .find(|completion| completion.user_data() == self.sent)
            {
                return Ok(completion.result());
            }
        }
        Err(io::Error::new(
            io::ErrorKind::TimedOut,
            "the ublk driver did not answer",
        ))
    }
}
