//! What the guest knows of a volume, and its calls on open files.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use aenv_wire::volume::{APPEND, MOUNT_PROGRAM, NFS_PROGRAM};
use aenv_wire::xdr::{Garbage, Reader, Writer};
use fuser::{Errno, FileAttr, FileHandle, FopenFlags, INodeNo, Notifier};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Result;
use crate::attributes::{self, Changes};
use crate::connection::{Call, Caller, Connection};
use crate::locks::Locks;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

const MNT: u32 = 1;
const GETATTR: u32 = 1;
const SETATTR: u32 = 2;
const READLINK: u32 = 5;
const READ: u32 = 6;
const WRITE: u32 = 7;
const FSSTAT: u32 = 18;
const COMMIT: u32 = 21;

/// The server's name for a file.
pub type Handle = Arc<[u8]>;

pub struct Shared {
    volume: Mutex<Volume>,
    released: Condvar,
    has_ended: Arc<AtomicBool>,
    pub notifier: OnceLock<Notifier>,
}

pub struct Volume {
    server: SocketAddr,
    connection: Option<Connection>,
    /// How many there have been.
    connections: u64,
    is_held: bool,
    has_ended: Arc<AtomicBool>,
    pub root: Handle,
    /// The files that the kernel has been told of, by the host's inode numbers.
    pub nodes: HashMap<INodeNo, Node>,
    pub open: HashMap<FileHandle, Handle>,
    last_opened: u64,
    /// The names in the root that keep files which were deleted while open.
    pub kept: HashMap<Handle, String>,
    pub locks: Locks,
}

pub struct Node {
    pub handle: Handle,
    pub lookups: u64,
    /// As last heard.
    pub attributes: FileAttr,
    /// Its change time and size when it was last opened. While those stay, the kernel may keep its pages.
    pub opened_as: Option<(SystemTime, u64)>,
    pub is_shared_memory: bool,
}

pub struct Usage {
    /// All of them, those free, and those that any user may take.
    pub bytes: [u64; 3],
    pub files: [u64; 2],
}

impl Shared {
    pub fn connect(server: SocketAddr, export: &str) -> io::Result<Arc<Self>> {
        let call = Call::new(MOUNT_PROGRAM, MNT, Caller::default(), |args| {
            args.bytes(export.as_bytes());
        });
        let as_io = |errno: Errno| io::Error::from_raw_os_error(errno.code());
        let reply = Connection::open(server)?.exchange(&call)?.map_err(as_io)?;
        let root = Reader(&reply).bytes().map_err(|_| as_io(Errno::EIO))?;
        let has_ended = Arc::new(AtomicBool::new(false));
        let mut volume = Volume {
            server,
            connection: None,
            connections: 0,
            is_held: false,
            has_ended: has_ended.clone(),
            root: root.into(),
            nodes: HashMap::new(),
            open: HashMap::new(),
            last_opened: 0,
            kept: HashMap::new(),
            locks: Locks::default(),
        };
        let attributes = volume.attributes_of(root.into()).map_err(as_io)?;
        let node = Node::new(root.into(), attributes);
        volume.nodes.insert(INodeNo::ROOT, node);
        Ok(Arc::new(Self {
            volume: Mutex::new(volume),
            released: Condvar::new(),
            has_ended,
            notifier: OnceLock::new(),
        }))
    }

    /// Waits out a hold. No hold begins while the turn lasts.
    pub fn turn(&self) -> MutexGuard<'_, Volume> {
        let mut volume = self.volume.lock();
        self.released.wait_while(&mut volume, |it| it.is_held);
        volume
    }

    pub fn hold(&self) {
        let mut volume = self.volume.lock();
        volume.is_held = true;
        volume.connection = None;
    }

    pub fn release(&self) {
        self.volume.lock().is_held = false;
        self.released.notify_all();
    }

    pub fn end(&self) {
        self.has_ended.store(true, Ordering::Relaxed);
        self.volume.lock().connection = None;
        self.release();
    }

    /// A server that has started anew must hear of the guest's locks even if no program makes a call.
    pub fn stay_connected(&self) {
        loop {
            let mut volume = self.turn();
            let Ok(socket) = volume.connected().map(|it| it.socket()) else {
                return;
            };
            let watched = volume.connections;
            drop(volume);
            let Ok(socket) = socket else {
                std::thread::sleep(RETRY_PAUSE);
                continue;
            };
            let hang_up = PollFlags::from_bits_retain(libc::POLLRDHUP);
            let _ = poll(
                &mut [PollFd::new(socket.as_fd(), hang_up)],
                PollTimeout::NONE,
            );
            let mut volume = self.turn();
            if volume.connections == watched {
                volume.connection = None;
            }
        }
    }
}

impl Node {
    pub fn new(handle: Handle, attributes: FileAttr) -> Self {
        Self {
            handle,
            lookups: 0,
            attributes,
            opened_as: None,
            is_shared_memory: false,
        }
    }
}

impl Volume {
    /// Waits for as long as the server is away, unless the volume is unmounted.
    fn connected(&mut self) -> Result<&mut Connection> {
        while self.connection.is_none() {
            if self.has_ended.load(Ordering::Relaxed) {
                return Err(Errno::ESTALE);
            }
            let opened = Connection::open(self.server).and_then(|mut connection| {
                self.locks.reclaim(&mut connection, &self.root)?;
                Ok(connection)
            });
            match opened {
                Ok(connection) => self.connection = Some(connection),
                Err(_) => std::thread::sleep(RETRY_PAUSE),
            }
            self.connections += 1;
        }
        self.connection.as_mut().ok_or(Errno::EIO)
    }

    /// Gives `EAGAIN` if the server says to try later.
    pub fn try_call(&mut self, call: &Call) -> Result<Vec<u8>> {
        loop {
            match self.connected()?.exchange(call) {
                Ok(answer) => return answer,
                Err(_) => self.connection = None,
            }
        }
    }

    pub fn call_as<T>(
        &mut self,
        caller: Caller,
        procedure: u32,
        args: impl FnOnce(&mut Writer),
        read: impl FnOnce(&mut Reader) -> std::result::Result<T, Garbage>,
    ) -> Result<T> {
        let call = Call::new(NFS_PROGRAM, procedure, caller, args);
        loop {
            match self.try_call(&call) {
                Err(Errno::EAGAIN) => std::thread::sleep(RETRY_PAUSE),
                answer => return read(&mut Reader(&answer?)).map_err(|_| Errno::EIO),
            }
        }
    }

    /// A call whose first argument is `handle`.
    pub fn call<T>(
        &mut self,
        procedure: u32,
        handle: &[u8],
        args: impl FnOnce(&mut Writer),
        read: impl FnOnce(&mut Reader) -> std::result::Result<T, Garbage>,
    ) -> Result<T> {
        let args = |out: &mut Writer| args(out.bytes(handle));
        self.call_as(Caller::default(), procedure, args, read)
    }

    pub fn node(&mut self, ino: INodeNo) -> Result<&mut Node> {
        self.nodes.get_mut(&ino).ok_or(Errno::ESTALE)
    }

    pub fn handle(&mut self, ino: INodeNo) -> Result<Handle> {
        self.node(ino).map(|node| node.handle.clone())
    }

    /// An open file keeps its handle even if the host has since given its inode's number to another.
    pub fn opened(&self, file: FileHandle) -> Result<Handle> {
        self.open.get(&file).cloned().ok_or(Errno::EBADF)
    }

    fn handle_of_either(&mut self, ino: INodeNo, file: Option<FileHandle>) -> Result<Handle> {
        match file.and_then(|file| self.opened(file).ok()) {
            Some(handle) => Ok(handle),
            None => self.handle(ino),
        }
    }

    fn attributes_of(&mut self, handle: Handle) -> Result<FileAttr> {
        self.call(GETATTR, &handle, |_| {}, attributes::read)
    }

    /// Remembers attributes, and gives them as the kernel is to see them.
    fn heard(&mut self, ino: INodeNo, mut attributes: FileAttr) -> Result<FileAttr> {
        let handle = self.handle(ino)?;
        attributes.ino = ino;
        let hidden_names = self.kept.contains_key(&handle).into();
        attributes.nlink = attributes.nlink.saturating_sub(hidden_names);
        self.node(ino)?.attributes = attributes;
        Ok(attributes)
    }

    pub fn attributes(&mut self, ino: INodeNo, file: Option<FileHandle>) -> Result<FileAttr> {
        let handle = self.handle_of_either(ino, file)?;
        let attributes = self.attributes_of(handle)?;
        self.heard(ino, attributes)
    }

    pub fn change(
        &mut self,
        ino: INodeNo,
        file: Option<FileHandle>,
        changes: &Changes,
    ) -> Result<FileAttr> {
        let handle = self.handle_of_either(ino, file)?;
        if changes.size.is_some() {
            self.locks.check_none_lost(&handle)?;
        }
        let args = |out: &mut Writer| {
            changes.write(out);
            out.bool(false);
        };
        let attributes = self.call(SETATTR, &handle, args, attributes::read_change)?;
        self.heard(ino, attributes)
    }

    pub fn read_link(&mut self, ino: INodeNo) -> Result<Vec<u8>> {
        let handle = self.handle(ino)?;
        let read = |reply: &mut Reader| {
            attributes::read_present(reply)?;
            Ok(reply.bytes()?.to_vec())
        };
        self.call(READLINK, &handle, |_| {}, read)
    }

    /// It makes no call: the kernel has just looked the file up.
    pub fn open(&mut self, ino: INodeNo, flags: i32) -> Result<(FileHandle, FopenFlags)> {
        let node = self.node(ino)?;
        let state = Some((node.attributes.ctime, node.attributes.size));
        let mut how = FopenFlags::empty();
        how.set(FopenFlags::FOPEN_KEEP_CACHE, node.opened_as == state);
        // The kernel would cache an append at the wrong place, and might split it.
        how.set(FopenFlags::FOPEN_DIRECT_IO, flags & libc::O_APPEND != 0);
        node.opened_as = state;
        let handle = node.handle.clone();
        self.last_opened += 1;
        let file = FileHandle(self.last_opened);
        self.open.insert(file, handle);
        Ok((file, how))
    }

    pub fn close(&mut self, file: FileHandle) -> Result<()> {
        let handle = self.open.remove(&file).ok_or(Errno::EBADF)?;
        let unlocked = self.unlock_all(&handle, |holder| holder.file == file);
        self.drop_if_kept(&handle);
        unlocked
    }

    pub fn read(&mut self, file: FileHandle, offset: u64, size: u32) -> Result<Vec<u8>> {
        let args = |out: &mut Writer| {
            out.u64(offset).u32(size);
        };
        self.call(READ, &self.opened(file)?, args, |reply| {
            attributes::read_present(reply)?;
            let _length_and_end = reply.array::<8>()?;
            Ok(reply.bytes()?.to_vec())
        })
    }

    /// With no offset, it appends. It is made as the caller, so that it clears a setuid bit.
    pub fn write(
        &mut self,
        caller: Caller,
        file: FileHandle,
        offset: Option<u64>,
        data: &[u8],
    ) -> Result<u32> {
        let handle = self.opened(file)?;
        // A new connection is where a lock turns out to be lost.
        self.connected()?;
        self.locks.check_none_lost(&handle)?;
        let Some(offset) = offset else {
            let args = |out: &mut Writer| {
                out.bytes(&handle).bytes(data);
            };
            return self.call_as(caller, APPEND, args, |reply| reply.u32());
        };
        let args = |out: &mut Writer| {
            out.bytes(&handle).u64(offset).words(&[0, 0]).bytes(data);
        };
        self.call_as(caller, WRITE, args, |reply| {
            attributes::read_change(reply)?;
            reply.u32()
        })
    }

    pub fn sync(&mut self, file: FileHandle) -> Result<()> {
        let whole_file = |out: &mut Writer| {
            out.u64(0).u32(0);
        };
        self.call(COMMIT, &self.opened(file)?, whole_file, |_| Ok(()))
    }

    pub fn usage(&mut self) -> Result<Usage> {
        let read = |reply: &mut Reader| {
            attributes::read_present(reply)?;
            Ok(Usage {
                bytes: [reply.u64()?, reply.u64()?, reply.u64()?],
                files: [reply.u64()?, reply.u64()?],
            })
        };
        self.call(FSSTAT, &self.root.clone(), |_| {}, read)
    }
}
