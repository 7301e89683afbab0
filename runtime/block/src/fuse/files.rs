//! What the kernel sees: one folder, with a regular file for each disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::RwLock;

use crate::backing::Backing;
use crate::{DiskKind, throttle};

/// Nothing changes behind the kernel's back, so it may remember names and attributes for ever.
const TTL: Duration = Duration::from_secs(1 << 30);
const MAX_REQUEST_BYTES: u32 = 1 << 20;

#[derive(Clone, Default)]
pub struct DiskFiles(Arc<RwLock<Table>>);

#[derive(Default)]
struct Table {
    names: BTreeMap<String, INodeNo>,
    files: HashMap<INodeNo, DiskFile>,
}

struct DiskFile {
    backing: Arc<Backing>,
    attr: FileAttr,
    open_flags: FopenFlags,
    is_named: bool,
    /// Those that this server has answered, and the kernel has not forgotten.
    lookups: u64,
}

impl Table {
    /// Gives the file if nothing refers to it after the change, so that it can be dropped outside the lock.
    fn release(&mut self, ino: INodeNo, change: impl FnOnce(&mut DiskFile)) -> Option<DiskFile> {
        let file = self.files.get_mut(&ino)?;
        change(file);
        if file.is_named || file.lookups > 0 {
            None
        } else {
            self.files.remove(&ino)
        }
    }
}

fn attributes(ino: INodeNo, kind: FileType, perm: u16, size: u64) -> FileAttr {
    let time = SystemTime::UNIX_EPOCH;
    FileAttr {
        ino,
        size,
        blocks: 0,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind,
        perm,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl DiskFiles {
    pub fn add(&self, name: &str, inode: u64, kind: DiskKind, backing: Arc<Backing>) {
        // A drive's guest has a cache of its own, as has the filesystem in an image. Memory is the cache.
        let (perm, caching) = match kind {
            DiskKind::Drive { .. } => (0o600, FopenFlags::FOPEN_DIRECT_IO),
            DiskKind::Image => (0o400, FopenFlags::FOPEN_DIRECT_IO),
            DiskKind::Memory => (0o444, FopenFlags::FOPEN_KEEP_CACHE),
        };
        let ino = INodeNo(inode);
        let attr = attributes(ino, FileType::RegularFile, perm, backing.size());
        let open_flags = caching | FopenFlags::FOPEN_NOFLUSH;
        let mut table = self.0.write();
        table.files.insert(
            ino,
            DiskFile {
                backing,
                attr,
                open_flags,
                is_named: true,
                lookups: 0,
            },
        );
        table.names.insert(name.into(), ino);
    }

    /// Like an unlink: whoever has the file open keeps it.
    pub fn remove(&self, name: &str) {
        let Some(ino) = self.0.write().names.remove(name) else {
            return;
        };
        let _file = self.0.write().release(ino, |file| file.is_named = false);
    }

    fn backing(&self, ino: INodeNo) -> Result<Arc<Backing>, rustix::io::Errno> {
        Ok(self
            .0
            .read()
            .files
            .get(&ino)
            .ok_or(rustix::io::Errno::NOENT)?
            .backing
            .clone())
    }
}

fn for_fuse(errno: rustix::io::Errno) -> Errno {
    Errno::from_i32(errno.raw_os_error())
}

fn answer_write(reply: ReplyWrite, len: usize, written: Result<(), rustix::io::Errno>) {
    match written {
        Ok(()) => reply.written(len as u32),
        Err(errno) => reply.error(for_fuse(errno)),
    }
}

impl Filesystem for DiskFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Each of these only adds speed, so a refusal is no failure.
        let _ = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO);
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        // The requests of drives that wait for their bandwidth count here, and must leave room for the others'.
        let _ = config.set_max_background(u16::MAX);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let table = &mut *self.0.write();
        match name
            .to_str()
            .and_then(|name| table.files.get_mut(table.names.get(name)?))
        {
            Some(file) => {
                file.lookups += 1;
                reply.entry(&TTL, &file.attr, Generation(0));
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        let _file = self.0.write().release(ino, |file| {
            file.lookups = file.lookups.saturating_sub(lookups)
        });
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.0.read().files.get(&ino) {
            Some(file) => reply.attr(&TTL, &file.attr),
            None if ino == INodeNo::ROOT => {
                reply.attr(&TTL, &attributes(ino, FileType::Directory, 0o555, 0))
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        match self.0.write().files.get_mut(&ino) {
            Some(DiskFile { attr, .. }) if size.is_none_or(|size| size == attr.size) => {
                attr.perm = mode.map_or(attr.perm, |mode| mode as u16 & 0o666);
                attr.uid = uid.unwrap_or(attr.uid);
                attr.gid = gid.unwrap_or(attr.gid);
                reply.attr(&TTL, attr);
            }
            _ => reply.error(Errno::EPERM),
        }
    }

    fn open(
        &self,
        _: &Request,
        ino: INodeNo,
        flags: OpenFlags,
        _kill_suid_gid: bool,
        reply: ReplyOpen,
    ) {
        match self.0.read().files.get(&ino) {
            Some(file)
                if file.backing.writable().is_none()
                    && flags.acc_mode() != OpenAccMode::O_RDONLY =>
            {
                reply.error(Errno::EROFS)
            }
            Some(file) => reply.opened(FileHandle(0), file.open_flags),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        BUFFER.with_borrow_mut(|buffer| {
            if buffer.len() < size as usize {
                *buffer = vec![0; size.max(MAX_REQUEST_BYTES) as usize];
            }
            let read = self.backing(ino).and_then(|backing| {
                let offset = offset.min(backing.size());
                let len = (backing.size() - offset).min(size.into()) as usize;
                backing.read(&mut buffer[..len], offset)?;
                Ok((len, backing.charge(len)))
            });
            match read {
                Ok((len, Duration::ZERO)) => reply.data(&buffer[..len]),
                Ok((len, delay)) => {
                    let data = buffer[..len].to_vec();
                    throttle::after(delay, move || reply.data(&data));
                }
                Err(errno) => reply.error(for_fuse(errno)),
            }
        });
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Ok(backing) = self.backing(ino) else {
            return reply.error(Errno::ENOENT);
        };
        let len = data.len();
        if let Some(written) = backing.write_unless_full(data, offset) {
            return match backing.charge(len) {
                Duration::ZERO => answer_write(reply, len, written),
                delay => throttle::after(delay, move || answer_write(reply, len, written)),
            };
        }
        // Every other disk needs this thread. If there can be no other, dropping the reply fails the write.
        let data = data.to_vec();
        let _ = std::thread::Builder::new()
            .spawn(move || answer_write(reply, len, backing.write(&data, offset)));
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        if mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return reply.error(Errno::EOPNOTSUPP);
        }
        match self
            .backing(ino)
            .and_then(|backing| backing.zero(offset, len))
        {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(for_fuse(errno)),
        }
    }

    /// A running sandbox does not outlive a power cut, so its unsealed writes have nothing to be synced for.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        for ((name, &ino), next) in self.0.read().names.iter().zip(1..).skip(offset as usize) {
            if reply.add(ino, next, FileType::RegularFile, name) {
                break;
            }
        }
        reply.ok();
    }
}
