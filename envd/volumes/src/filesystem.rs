//! FUSE's requests, each answered by calls of a [`Volume`].

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_wire::volume::{self as wire, Hold, Lock, MAX_IO_BYTES};
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite, Request, RequestId,
    TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;

use crate::Result;
use crate::attributes::Changes;
use crate::connection::Caller;
use crate::names::{Entry, New};
use crate::volume::{Shared, Volume};

/// How long attributes, and the names of directories, are trusted.
const TRUSTED: Duration = Duration::from_secs(1);
const FIRST_LOCK_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_millis(50);
const BLOCK: u64 = 4096;

pub struct Filesystem {
    shared: Arc<Shared>,
    /// The requests that wait for a lock, and whether a signal has come for each.
    waiting: Arc<Mutex<HashMap<RequestId, bool>>>,
}

impl Filesystem {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            waiting: Arc::default(),
        }
    }

    fn make(&self, parent: INodeNo, name: &OsStr, new: New, owner: Owner, reply: ReplyEntry) {
        let place = (parent, name.as_bytes());
        enter(reply, self.shared.turn().make(place, &new, owner));
    }

    /// Makes an attempt until it gives something, on a thread of its own, so that other requests are answered meanwhile.
    fn wait_for<T>(
        &self,
        request: RequestId,
        mut attempt: impl FnMut(&mut Volume) -> Result<Option<T>> + Send + 'static,
        then: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        let shared = self.shared.clone();
        let waiting = self.waiting.clone();
        waiting.lock().insert(request, false);
        let work = move || {
            let mut pause = FIRST_LOCK_PAUSE;
            let outcome = loop {
                let attempted = attempt(&mut shared.turn());
                match attempted {
                    Ok(Some(done)) => break Ok(done),
                    Ok(None) | Err(Errno::EAGAIN) => {}
                    Err(errno) => break Err(errno),
                }
                if waiting.lock().get(&request) == Some(&true) {
                    break Err(Errno::EINTR);
                }
                std::thread::sleep(pause);
                pause = LONGEST_LOCK_PAUSE.min(pause * 2);
            };
            waiting.lock().remove(&request);
            then(outcome);
        };
        // A reply that is dropped gives its caller `EIO`.
        if std::thread::Builder::new().spawn(work).is_err() {
            self.waiting.lock().remove(&request);
        }
    }

    fn set_lock(
        &self,
        request: &Request,
        (ino, file): (INodeNo, FileHandle),
        lock: Lock,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        if lock.hold == Hold::None {
            return finish(reply, self.shared.turn().unlock(file, lock));
        }
        let attempt = move |volume: &mut Volume| {
            let is_granted = volume.lock(ino, file, lock)?;
            Ok((is_granted || !may_wait).then_some(is_granted))
        };
        let shared = self.shared.clone();
        self.wait_for(
            request.request_id(),
            attempt,
            move |outcome| match outcome {
                Ok(true) => {
                    // Its last holder may have been another guest, whose writes this kernel has not seen.
                    let _ = shared.notifier.get().map(|it| it.inval_inode(ino, 0, 0));
                    reply.ok();
                }
                Ok(false) => reply.error(Errno::EAGAIN),
                Err(errno) => reply.error(errno),
            },
        );
    }
}

fn lock_of(owner: LockOwner, is_flock: bool, kind: i32) -> Lock {
    let hold = match kind {
        libc::F_RDLCK => Hold::Shared,
        libc::F_WRLCK => Hold::Exclusive,
        _ => Hold::None,
    };
    let id = owner.0;
    Lock::whole(wire::Owner { id, is_flock }, hold)
}

/// A file is looked up at each use, so that whoever opens it sees all that others have written.
fn trusted_name(entry: &Entry) -> Duration {
    match entry.attributes.kind {
        FileType::Directory => TRUSTED,
        _ => Duration::ZERO,
    }
}

fn enter(reply: ReplyEntry, entry: Result<Entry>) {
    match entry {
        Ok(it) => {
            reply.entry_with_ttls(&TRUSTED, &trusted_name(&it), &it.attributes, it.generation)
        }
        Err(errno) => reply.error(errno),
    }
}

fn describe(reply: ReplyAttr, attributes: Result<FileAttr>) {
    match attributes {
        Ok(attributes) => reply.attr(&TRUSTED, &attributes),
        Err(errno) => reply.error(errno),
    }
}

fn send(reply: ReplyData, data: Result<Vec<u8>>) {
    match data {
        Ok(data) => reply.data(&data),
        Err(errno) => reply.error(errno),
    }
}

fn finish(reply: ReplyEmpty, done: Result<()>) {
    match done {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_IO_BYTES);
        // So the kernel holds no write back, and `Mount::hold` can wait for them all.
        let _ = config.set_max_background(u16::MAX);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<()> {
        if let Some(is_interrupted) = self.waiting.lock().get_mut(&request) {
            *is_interrupted = true;
        }
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        enter(reply, self.shared.turn().look_up((parent, name.as_bytes())));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.shared.turn().forget(ino, lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, file: Option<FileHandle>, reply: ReplyAttr) {
        describe(reply, self.shared.turn().attributes(ino, file));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        file: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes = Changes {
            mode,
            uid,
            gid,
            size,
            accessed,
            modified,
        };
        describe(reply, self.shared.turn().change(ino, file, &changes));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        send(reply, self.shared.turn().read_link(ino));
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(parent, name, New::Special { mode }, owner, reply);
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(parent, name, New::Directory { mode }, owner, reply);
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.as_os_str().as_bytes();
        self.make(parent, name, New::Symlink { target }, owner, reply);
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        enter(
            reply,
            self.shared.turn().link(ino, (parent, name.as_bytes())),
        );
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(
            reply,
            self.shared.turn().remove_file((parent, name.as_bytes())),
        );
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(
            reply,
            self.shared
                .turn()
                .remove_directory((parent, name.as_bytes())),
        );
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !flags.is_empty() {
            return reply.error(Errno::EINVAL);
        }
        let from = (parent, name.as_bytes());
        let to = (new_parent, new_name.as_bytes());
        finish(reply, self.shared.turn().rename(from, to));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let mut volume = self.shared.turn();
        let made = volume.make((parent, name.as_bytes()), &New::File { mode, flags }, owner);
        match made.and_then(|it| Ok((volume.open(it.attributes.ino, flags)?, it))) {
            Ok(((file, how), it)) => {
                let name = trusted_name(&it);
                reply.created_with_ttls(&TRUSTED, &name, &it.attributes, it.generation, file, how);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.shared.turn().open(ino, flags.0) {
            Ok((file, how)) => reply.opened(file, how),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        file: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        send(reply, self.shared.turn().read(file, offset, size));
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        file: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_from_mapping = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let has_offset = is_from_mapping || flags.0 & libc::O_APPEND == 0;
        let caller = Caller {
            uid: request.uid().unwrap_or(0),
            gid: request.gid().unwrap_or(0),
            other_group: None,
        };
        match self
            .shared
            .turn()
            .write(caller, file, has_offset.then_some(offset), data)
        {
            Ok(length) => reply.written(length),
            Err(errno) => reply.error(errno),
        }
    }

    /// Closing any descriptor of a file ends a process's `fcntl` locks on it.
    fn flush(
        &self,
        _: &Request,
        _: INodeNo,
        file: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let everything = lock_of(owner, false, libc::F_UNLCK);
        finish(reply, self.shared.turn().unlock(file, everything));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        file: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        finish(reply, self.shared.turn().close(file));
    }

    fn fsync(&self, _: &Request, _: INodeNo, file: FileHandle, _: bool, reply: ReplyEmpty) {
        finish(reply, self.shared.turn().sync(file));
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let entries = match self.shared.turn().list(ino, offset) {
            Ok(entries) => entries,
            Err(errno) => return reply.error(errno),
        };
        for entry in entries {
            let is_full = reply.add(
                entry.ino,
                entry.next,
                entry.kind,
                OsStr::from_bytes(&entry.name),
            );
            if is_full {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.shared.turn().usage() {
            Ok(usage) => {
                let [all, free, available] = usage.bytes.map(|bytes| bytes / BLOCK);
                let [files, free_files] = usage.files;
                reply.statfs(
                    all,
                    free,
                    available,
                    files,
                    free_files,
                    BLOCK as u32,
                    255,
                    BLOCK as u32,
                );
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        file: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        let lock = Lock {
            first,
            last,
            ..lock_of(owner, false, kind)
        };
        let attempt = move |volume: &mut Volume| volume.test_lock(file, lock).map(Some);
        self.wait_for(
            request.request_id(),
            attempt,
            move |outcome| match outcome {
                Ok(None) => reply.locked(first, last, libc::F_UNLCK, 0),
                Ok(Some(it)) if it.hold == Hold::Shared => {
                    reply.locked(it.first, it.last, libc::F_RDLCK, 0)
                }
                Ok(Some(it)) => reply.locked(it.first, it.last, libc::F_WRLCK, 0),
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn setlk(
        &self,
        request: &Request,
        ino: INodeNo,
        file: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        _: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = Lock {
            first,
            last,
            ..lock_of(owner, false, kind)
        };
        self.set_lock(request, (ino, file), lock, may_wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        file: FileHandle,
        owner: LockOwner,
        kind: i32,
        _: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(
            request,
            (ino, file),
            lock_of(owner, true, kind),
            may_wait,
            reply,
        );
    }
}
