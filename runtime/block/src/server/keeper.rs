//! The process above the server. It starts another when the server is killed, and holds descriptors meanwhile.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, wait, waitpid};

const LOOK_AGAIN: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
/// Keeps a server that dies as it starts from taking a whole processor.
const BETWEEN_SERVERS: Duration = Duration::from_millis(20);

/// A descriptor stays open while it waits in a socket, and the keeper has both ends of this one.
pub struct Keeper {
    inlet: UnixDatagram,
    outlet: UnixDatagram,
}

impl Keeper {
    /// Returns in each server. The calling process becomes the keeper, and must have only one thread.
    ///
    /// A server that has no `socket` has no disks, and is not replaced.
    pub fn fork_servers(socket: &Path) -> io::Result<Self> {
        let (inlet, outlet) = UnixDatagram::pair()?;
        loop {
            // SAFETY: there is no other thread whose locks the child could inherit.
            let server = match unsafe { libc::fork() } {
                -1 => return Err(io::Error::last_os_error()),
                pid => Pid::from_raw(pid),
            };
            let Some(server) = server else {
                return Ok(Self { inlet, outlet });
            };
            match wait_for(server)? {
                None if socket.exists() => {
                    eprintln!("the block server was killed, and another takes over")
                }
                status => std::process::exit(status.unwrap_or(1)),
            }
            std::thread::sleep(BETWEEN_SERVERS);
        }
    }

    /// Keeps it open until the keeper ends, or [`Self::release`].
    pub fn hold(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let descriptors = [descriptor];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(
            &self.inlet,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::DONTWAIT,
        )?;
        Ok(())
    }

    /// A copy of the first that it holds.
    pub fn held(&self) -> Option<OwnedFd> {
        self.receive(RecvFlags::PEEK)
    }

    pub fn release(&self) {
        self.receive(RecvFlags::empty());
    }

    fn receive(&self, flags: RecvFlags) -> Option<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(
            &self.outlet,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            flags,
        )
        .ok()?;
        control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        })
    }
}

/// Gives the exit status, or nothing for a server that was killed.
///
/// One that was killed while it waited on its own FUSE mount cannot end until its successor has answered it.
fn wait_for(server: Pid) -> io::Result<Option<i32>> {
    let process = pidfd_open(server, PidfdFlags::empty())?;
    let mut was_dying = false;
    while !matches!(
        poll(
            &mut [PollFd::new(&process, PollFlags::IN)],
            Some(&LOOK_AGAIN)
        ),
        Ok(1..)
    ) {
        if was_dying {
            return Ok(None);
        }
        was_dying =
            std::fs::read_to_string(format!("/proc/{server}/status"))?.contains("State:\tZ");
    }
    let ended = waitpid(Some(server), WaitOptions::empty())?;
    while let Ok(Some(_earlier)) = wait(WaitOptions::NOHANG) {}
    Ok(ended.and_then(|(_, status)| status.exit_status()))
}
