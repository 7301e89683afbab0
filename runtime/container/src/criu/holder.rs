//! One holder: a CRIU process that keeps a snapshot's memory, and forks the workers that restore it.
//!
//! `criu/holder.c` is the other side, and describes the protocol.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use aenv_backend::{Cgroup, CgroupEntry, Process};
use anyhow::{Context, Result, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use super::{Criu, socket_pair};
use crate::stage::Confinement;

/// It ends when this is dropped, or when the server does.
pub struct Holder {
    process: Process,
    socket: UnixDatagram,
    /// How much it holds.
    pub bytes: u64,
}

impl Holder {
    /// One that holds nothing.
    pub fn empty(criu: &Criu, merge_pages: bool) -> Result<Self> {
        let (socket, theirs) = socket_pair()?;
        let confinement = Confinement {
            nesting: false,
            cgroup: None,
            merge_pages,
        };
        let pid = confinement.spawn(
            criu.command().args(["swrk", "holder"]),
            [None, Some(theirs.as_fd()), None],
        )?;
        Ok(Self::new(Process::open(pid)?, socket))
    }

    fn new(process: Process, socket: UnixDatagram) -> Self {
        // It is reaped at once, whoever ends it.
        let watched = process.clone();
        tokio::spawn(async move { watched.exited().await });
        Self {
            process,
            socket,
            bytes: 0,
        }
    }

    /// A holder of other images. It shares with this one the pages that both get from the same file.
    pub async fn derive(&self, images: &Path, most_mib: u64) -> Result<Self> {
        let (process, socket) = self
            .fork(b'h', most_mib.try_into()?, &[File::open(images)?.as_fd()])
            .await?;
        let mut holder = Self::new(process, socket);
        let mib = hear(&holder.socket)
            .await
            .context("loading the snapshot's memory")?;
        holder.bytes = u64::try_from(mib)? << 20;
        Ok(holder)
    }

    /// A worker in that mount namespace and cgroup, and the socket for CRIU's RPC.
    pub async fn work(
        &self,
        namespace: BorrowedFd<'_>,
        cgroup: Option<&Cgroup>,
    ) -> Result<(Process, UnixDatagram)> {
        let (kind, ways_in) = match cgroup.map(Cgroup::entry).transpose()? {
            Some(CgroupEntry::Directory(directory)) => (b'W', vec![directory]),
            Some(CgroupEntry::Tasks(files)) => (b'w', files),
            None => (b'w', Vec::new()),
        };
        let given: Vec<_> = [namespace]
            .into_iter()
            .chain(ways_in.iter().map(AsFd::as_fd))
            .collect();
        self.fork(kind, 0, &given).await
    }

    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    async fn fork(
        &self,
        kind: u8,
        number: u32,
        given: &[BorrowedFd<'_>],
    ) -> Result<(Process, UnixDatagram)> {
        let (socket, theirs) = socket_pair()?;
        let words = [u32::from(kind), number].map(u32::to_ne_bytes);
        let descriptors = [&[theirs.as_fd()], given].concat();
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(
                &self.socket,
                &[IoSlice::new(words.as_flattened())],
                &mut control,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.socket
            .async_io(Interest::WRITABLE, send)
            .await
            .context("the holder has ended")?;
        drop(theirs);
        let pid = hear(&socket).await?;
        ensure!(
            pid > 0,
            "the holder cannot fork: {}",
            io::Error::from_raw_os_error(-pid)
        );
        Ok((Process::open(pid)?, socket))
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.process, rustix::process::Signal::KILL);
    }
}

async fn hear(socket: &UnixDatagram) -> Result<i32> {
    let mut word = [0; 4];
    ensure!(
        socket
            .recv(&mut word)
            .await
            .is_ok_and(|length| length == word.len()),
        "the holder has ended"
    );
    Ok(i32::from_ne_bytes(word))
}
