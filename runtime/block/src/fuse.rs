//! One FUSE filesystem with a regular file for each disk. All of them share its threads.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BackgroundSession, BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, Session, SessionACL, TimeOrNow, WriteFlags,
};
use parking_lot::RwLock;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::backing::Backing;
use crate::{Context, DiskKind};

/// Nothing changes behind the kernel's back, so it may remember names and attributes for ever.
const TTL: Duration = Duration::from_secs(1 << 30);
const MAX_REQUEST_BYTES: u32 = 1 << 20;

pub struct FuseMount {
    path: PathBuf,
    table: Arc<RwLock<Table>>,
    session: BackgroundSession,
}

#[derive(Default)]
struct Table {
    names: BTreeMap<String, INodeNo>,
    files: HashMap<INodeNo, DiskFile>,
    files_made: u64,
}

struct DiskFile {
    backing: Arc<Backing>,
    attr: FileAttr,
    open_flags: FopenFlags,
    /// One for the name, and one for each lookup that the kernel has not forgotten.
    references: u64,
}

impl FuseMount {
    pub fn new(path: PathBuf) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.context("/dev/fuse (try `modprobe fuse`)")?;
        fs::create_dir_all(&path)?;
        let options = CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        ))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        rustix::mount::mount("aenv-block", &path, "fuse", flags, options.as_c_str())
            .context(format_args!("mounting FUSE at {}", path.display()))?;

        let table = Arc::<RwLock<Table>>::default();
        let mut config = fuser::Config::default();
        config.n_threads = Some(std::thread::available_parallelism().map_or(4, |cores| cores.get().clamp(4, 32)));
        let session = Session::from_fd(DiskFiles(table.clone()), device.into(), SessionACL::All, config);
        let session = session.and_then(Session::spawn).inspect_err(|_| Self::clear(&path))?;
        Ok(Self { path, table, session })
    }

    /// Removes the mount at `path`, alive or dead. Removing its folder takes it out of other mount namespaces too.
    pub fn clear(path: &Path) {
        while rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        let _ = fs::remove_dir(path);
    }

    pub fn add(&self, name: &str, kind: DiskKind, backing: Arc<Backing>) -> PathBuf {
        // A drive's guest has a cache of its own, as has the filesystem in an image. Memory is the cache.
        let (perm, caching) = match kind {
            DiskKind::Drive { .. } => (0o600, FopenFlags::FOPEN_DIRECT_IO),
            DiskKind::Image => (0o400, FopenFlags::FOPEN_DIRECT_IO),
            DiskKind::Memory => (0o444, FopenFlags::FOPEN_KEEP_CACHE),
        };
        let mut table = self.table.write();
        table.files_made += 1;
        let ino = INodeNo(INodeNo::ROOT.0 + table.files_made);
        let attr = attributes(ino, FileType::RegularFile, perm, backing.size());
        let open_flags = caching | FopenFlags::FOPEN_NOFLUSH;
        table.files.insert(ino, DiskFile { backing, attr, open_flags, references: 1 });
        table.names.insert(name.into(), ino);
        self.path.join(name)
    }

    /// Like an unlink: whoever has the file open keeps it.
    pub fn remove(&self, name: &str) {
        let Some(ino) = self.table.write().names.remove(name) else { return };
        // This fails only when the kernel does not know the name.
        let _ = self.session.notifier().inval_entry(INodeNo::ROOT, name.as_ref());
        let _file = self.table.write().release(ino, 1);
    }
}

impl Table {
    /// Gives the file if nothing refers to it now, so that it can be dropped outside the lock.
    fn release(&mut self, ino: INodeNo, count: u64) -> Option<DiskFile> {
        let file = self.files.get_mut(&ino)?;
        file.references = file.references.saturating_sub(count);
        if file.references == 0 { self.files.remove(&ino) } else { None }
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

struct DiskFiles(Arc<RwLock<Table>>);

impl DiskFiles {
    fn with<T>(&self, ino: INodeNo, work: impl FnOnce(&Backing) -> Result<T, rustix::io::Errno>) -> Result<T, Errno> {
        let backing = self.0.read().files.get(&ino).ok_or(Errno::ENOENT)?.backing.clone();
        work(&backing).map_err(|errno| Errno::from_i32(errno.raw_os_error()))
    }
}

impl Filesystem for DiskFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Each of these only adds speed, so a refusal is no failure.
        let _ = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO);
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(256);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let table = &mut *self.0.write();
        match name.to_str().and_then(|name| table.files.get_mut(table.names.get(name)?)) {
            Some(file) => {
                file.references += 1;
                reply.entry(&TTL, &file.attr, Generation(0));
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        let _file = self.0.write().release(ino, lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.0.read().files.get(&ino) {
            Some(file) => reply.attr(&TTL, &file.attr),
            None if ino == INodeNo::ROOT => reply.attr(&TTL, &attributes(ino, FileType::Directory, 0o555, 0)),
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
                (attr.uid, attr.gid) = (uid.unwrap_or(attr.uid), gid.unwrap_or(attr.gid));
                reply.attr(&TTL, attr);
            }
            _ => reply.error(Errno::EPERM),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        match self.0.read().files.get(&ino) {
            Some(file) if file.backing.writable().is_none() && flags.acc_mode() != OpenAccMode::O_RDONLY => {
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
            let read = self.with(ino, |backing| {
                let offset = offset.min(backing.size());
                let len = (backing.size() - offset).min(size.into()) as usize;
                backing.read(&mut buffer[..len], offset).map(|()| len)
            });
            match read {
                Ok(len) => reply.data(&buffer[..len]),
                Err(errno) => reply.error(errno),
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
        match self.with(ino, |backing| backing.write(data, offset)) {
            Ok(()) => reply.written(data.len() as u32),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, len: u64, mode: i32, reply: ReplyEmpty) {
        if mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return reply.error(Errno::EOPNOTSUPP);
        }
        match self.with(ino, |backing| backing.zero(offset, len)) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    /// A running sandbox does not outlive a power cut, so its unsealed writes have nothing to be synced for.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn readdir(&self, _: &Request, _: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        for ((name, &ino), next) in self.0.read().names.iter().zip(1..).skip(offset as usize) {
            if reply.add(ino, next, FileType::RegularFile, name) {
                break;
            }
        }
        reply.ok();
    }
}
