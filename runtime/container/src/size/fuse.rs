//! One folder, with a file for each figure of each sandbox.
//!
//! All that it remembers can be found again in the cgroups, so a new server takes over from a killed one.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use aenv_backend::Cgroups;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen,
    Request,
};
use parking_lot::Mutex;
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use sha2::{Digest, Sha256};

use super::figures::{Figure, Host};

const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// With this many, those of sandboxes that have ended are dropped.
const MOST_FILES: usize = 1 << 16;
const MOST_TEXTS: usize = 1024;

pub struct Files {
    cgroups: Cgroups,
    host: Host,
    files: Mutex<HashMap<INodeNo, (String, Figure)>>,
    next_handle: AtomicU64,
    /// What each open file last read from its start, so that the pieces of one reading fit together.
    texts: Mutex<BTreeMap<(u64, INodeNo), Arc<str>>>,
}

impl Files {
    pub fn new(cgroups: Cgroups, host: Host) -> Self {
        Self {
            cgroups,
            host,
            files: Mutex::default(),
            next_handle: AtomicU64::default(),
            texts: Mutex::default(),
        }
    }

    fn of_running_sandboxes(&self) -> HashMap<INodeNo, (String, Figure)> {
        let files = |sandbox: String| {
            Figure::ALL.map(|figure| (inode(&sandbox, figure), (sandbox.clone(), figure)))
        };
        self.cgroups.list().into_iter().flat_map(files).collect()
    }

    fn text(&self, request: &Request, ino: INodeNo) -> Option<String> {
        let (sandbox, figure) = {
            let mut files = self.files.lock();
            if !files.contains_key(&ino) {
                *files = self.of_running_sandboxes();
            }
            files.get(&ino)?.clone()
        };
        Some(
            self.host
                .text(figure, &self.cgroups.get(&sandbox), request.pid()),
        )
    }
}

/// No two sandboxes share one, or they would share its locks and its watches.
fn inode(sandbox: &str, figure: Figure) -> INodeNo {
    let digest = Sha256::digest(figure.file_name(sandbox));
    INodeNo(
        digest[..7]
            .iter()
            .fold(1, |number, byte| number << 8 | u64::from(*byte)),
    )
}

fn attributes(ino: INodeNo, size: usize) -> FileAttr {
    let (kind, perm) = if ino == INodeNo::ROOT {
        (FileType::Directory, 0o111)
    } else {
        (FileType::RegularFile, 0o444)
    };
    let time = SystemTime::UNIX_EPOCH;
    FileAttr {
        ino,
        size: size as u64,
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

/// CRIU has this capability, also in the processes that it is restoring. No guest has.
fn is_criu(request: &Request) -> bool {
    let capabilities =
        Pid::from_raw(request.pid() as i32).map(|pid| rustix::thread::capabilities(Some(pid)));
    matches!(capabilities, Some(Ok(sets)) if sets.permitted.contains(CapabilitySet::SYS_ADMIN))
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // It only adds speed.
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let file = name
            .to_str()
            .and_then(|name| name.rsplit_once('.'))
            .and_then(|(sandbox, name)| {
                Some((
                    sandbox,
                    Figure::ALL
                        .into_iter()
                        .find(|figure| figure.name() == name)?,
                ))
            });
        let Some((sandbox, figure)) = file else {
            return reply.error(Errno::ENOENT);
        };
        let ino = inode(sandbox, figure);
        let mut files = self.files.lock();
        if files.len() >= MOST_FILES {
            *files = self.of_running_sandboxes();
        }
        files.insert(ino, (sandbox.to_owned(), figure));
        drop(files);
        reply.entry_with_ttls(
            &Duration::ZERO,
            &FOR_EVER,
            &attributes(ino, 0),
            Generation(0),
        );
    }

    /// `sendfile` and `splice`, which some `cat`s use, stop at a FUSE file's size, so guests are told the true one.
    /// CRIU refuses to restore an open file whose size has changed, so it is told none.
    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        if ino == INodeNo::ROOT {
            return reply.attr(&FOR_EVER, &attributes(ino, 0));
        }
        let size = if is_criu(request) {
            0
        } else {
            self.text(request, ino).map_or(0, |text| text.len())
        };
        reply.attr(&Duration::ZERO, &attributes(ino, size));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        let handle = FileHandle(self.next_handle.fetch_add(1, Ordering::Relaxed));
        reply.opened(
            handle,
            FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
        );
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let begun = self
            .texts
            .lock()
            .get(&(handle.0, ino))
            .filter(|_| offset > 0)
            .cloned();
        let Some(text) = begun.or_else(|| self.text(request, ino).map(Arc::from)) else {
            return reply.error(Errno::ENOENT);
        };
        let mut texts = self.texts.lock();
        if texts.len() >= MOST_TEXTS {
            texts.pop_first();
        }
        texts.insert((handle.0, ino), text.clone());
        drop(texts);
        let rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.texts.lock().remove(&(handle.0, ino));
        reply.ok();
    }
}
