//! Finding, making, moving and removing the names in a volume.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};

use aenv_wire::xdr::{Garbage, Reader, Writer};
use fuser::{Errno, FileAttr, FileType, Generation, INodeNo, Owner};

use crate::Result;
use crate::attributes::{self, Changes};
use crate::connection::Caller;
use crate::volume::{Handle, Node, Volume};

const LOOKUP: u32 = 3;
const ACCESS: u32 = 4;
const CREATE: u32 = 8;
const MKDIR: u32 = 9;
const SYMLINK: u32 = 10;
const MKNOD: u32 = 11;
const REMOVE: u32 = 12;
const RMDIR: u32 = 13;
const RENAME: u32 = 14;
const LINK: u32 = 15;
const READDIRPLUS: u32 = 17;

const KEPT_PREFIX: &str = ".aenv-deleted-";
/// About what fills the kernel's page of entries.
const LISTING_BYTES: u32 = 16 << 10;

/// A directory, and a name in it.
pub type Place<'a> = (INodeNo, &'a [u8]);

pub struct Entry {
    pub attributes: FileAttr,
    /// Tells the kernel when the host has given an inode's number to another file.
    pub generation: Generation,
}

pub struct Listed {
    pub ino: INodeNo,
    pub name: Vec<u8>,
    /// Where the listing goes on after it.
    pub next: u64,
    pub kind: FileType,
}

pub enum New<'a> {
    /// `flags` are those of the `open` that makes it.
    File {
        mode: u32,
        flags: i32,
    },
    Directory {
        mode: u32,
    },
    Symlink {
        target: &'a [u8],
    },
    Special {
        mode: u32,
    },
}

impl Volume {
    fn enter(&mut self, name: &[u8], (handle, attributes): (Handle, FileAttr)) -> Entry {
        let fresh = || Node::new(handle.clone(), attributes);
        let node = self.nodes.entry(attributes.ino).or_insert_with(fresh);
        if node.handle != handle {
            *node = Node {
                lookups: node.lookups,
                ..fresh()
            };
        }
        node.lookups += 1;
        node.attributes = attributes;
        node.is_shared_memory |= name.ends_with(b"-shm");
        let mut hasher = DefaultHasher::new();
        handle.hash(&mut hasher);
        Entry {
            attributes,
            generation: Generation(hasher.finish() >> 32),
        }
    }

    pub fn forget(&mut self, ino: INodeNo, lookups: u64) {
        let Ok(node) = self.node(ino) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && ino != INodeNo::ROOT {
            self.nodes.remove(&ino);
        }
    }

    fn find(&mut self, (parent, name): Place) -> Result<(Handle, FileAttr)> {
        let directory = self.handle(parent)?;
        self.call(LOOKUP, &directory, named(name), |reply| {
            Ok((reply.bytes()?.into(), attributes::read_present(reply)?))
        })
    }

    pub fn look_up(&mut self, place: Place) -> Result<Entry> {
        let found = self.find(place)?;
        Ok(self.enter(place.1, found))
    }

    pub fn make(&mut self, (parent, name): Place, new: &New, owner: Owner) -> Result<Entry> {
        let directory = self.node(parent)?;
        let handle = directory.handle.clone();
        // FUSE does not say which other groups a caller has, but it has checked that the caller may write here.
        let group_may_write = directory.attributes.perm & 0o030 == 0o030;
        let caller = Caller {
            uid: owner.uid,
            gid: owner.gid,
            other_group: group_may_write.then_some(directory.attributes.gid),
        };
        let mut details = Writer::default();
        let procedure = new.write(&mut details)?;
        let args = |out: &mut Writer| {
            out.bytes(&handle).bytes(name).raw(&details.0);
        };
        let (handle, attributes) = self.call_as(caller, procedure, args, |reply| {
            let handle: Handle = reply.optional(Reader::bytes)?.ok_or(Garbage)?.into();
            Ok((handle, attributes::read_present(reply)?))
        })?;
        // Another sandbox made it first, so the kernel has not checked that the caller may open it.
        if attributes.uid != caller.uid && matches!(new, New::File { .. }) {
            self.check_may_write(caller, &handle)?;
        }
        Ok(self.enter(name, (handle, attributes)))
    }

    fn check_may_write(&mut self, caller: Caller, handle: &[u8]) -> Result<()> {
        const READ_AND_MODIFY: u32 = 0x05;
        let args = |out: &mut Writer| {
            out.bytes(handle).u32(READ_AND_MODIFY);
        };
        let allowed = self.call_as(caller, ACCESS, args, |reply| {
            attributes::read_present(reply)?;
            reply.u32()
        })?;
        (allowed == READ_AND_MODIFY)
            .then_some(())
            .ok_or(Errno::EACCES)
    }

    fn add_name(&mut self, file: &[u8], directory: &[u8], name: &[u8]) -> Result<FileAttr> {
        let args = |out: &mut Writer| {
            out.bytes(directory).bytes(name);
        };
        self.call(LINK, file, args, attributes::read_present)
    }

    pub fn link(&mut self, ino: INodeNo, (parent, name): Place) -> Result<Entry> {
        let file = self.handle(ino)?;
        let directory = self.handle(parent)?;
        let attributes = self.add_name(&file, &directory, name)?;
        Ok(self.enter(name, (file, attributes)))
    }

    pub fn remove_file(&mut self, place: Place) -> Result<()> {
        self.keep_if_open(place);
        let directory = self.handle(place.0)?;
        self.call(REMOVE, &directory, named(place.1), |_| Ok(()))
    }

    pub fn remove_directory(&mut self, (parent, name): Place) -> Result<()> {
        let directory = self.handle(parent)?;
        self.call(RMDIR, &directory, named(name), |_| Ok(()))
    }

    pub fn rename(&mut self, from: Place, to: Place) -> Result<()> {
        self.keep_if_open(to);
        let source = self.handle(from.0)?;
        let target = self.handle(to.0)?;
        let args = |out: &mut Writer| {
            out.bytes(from.1).bytes(&target).bytes(to.1);
        };
        self.call(RENAME, &source, args, |_| Ok(()))
    }

    /// The server holds no file open, so one that is about to lose its name gets a hidden one until it is closed.
    fn keep_if_open(&mut self, place: Place) {
        if self.open.is_empty() {
            return;
        }
        let Ok((file, _)) = self.find(place) else {
            return;
        };
        if self.kept.contains_key(&file) || !self.open.values().any(|open| *open == file) {
            return;
        }
        let unique = RandomState::new().hash_one((&file, std::time::SystemTime::now()));
        let name = format!("{KEPT_PREFIX}{unique:016x}");
        // In a full volume the file is deleted all the same.
        if self
            .add_name(&file, &self.root.clone(), name.as_bytes())
            .is_ok()
        {
            self.kept.insert(file, name);
        }
    }

    pub fn drop_if_kept(&mut self, file: &Handle) {
        if !self.kept.contains_key(file) || self.open.values().any(|open| open == file) {
            return;
        }
        if let Some(name) = self.kept.remove(file) {
            // A fork of this sandbox may have removed it already.
            let _ = self.call(REMOVE, &self.root.clone(), named(name.as_bytes()), |_| {
                Ok(())
            });
        }
    }

    /// The entries after `offset`, which are none only at the end.
    pub fn list(&mut self, ino: INodeNo, mut offset: u64) -> Result<Vec<Listed>> {
        let directory = self.handle(ino)?;
        loop {
            let args = |out: &mut Writer| {
                out.u64(offset).u64(0).words(&[LISTING_BYTES; 2]);
            };
            let mut entries = self.call(READDIRPLUS, &directory, args, read_listing)?;
            let Some(last) = entries.last() else {
                return Ok(entries);
            };
            offset = last.next;
            entries
                .retain(|it| ino != INodeNo::ROOT || !it.name.starts_with(KEPT_PREFIX.as_bytes()));
            if !entries.is_empty() {
                return Ok(entries);
            }
        }
    }
}

impl New<'_> {
    /// Writes the arguments that follow the name, and gives the procedure.
    fn write(&self, out: &mut Writer) -> Result<u32> {
        Ok(match *self {
            Self::File { mode, flags } => {
                let is_guarded = flags & libc::O_EXCL != 0;
                let changes = Changes {
                    size: (flags & libc::O_TRUNC != 0).then_some(0),
                    ..Changes::of_mode(mode)
                };
                changes.write(out.bool(is_guarded));
                CREATE
            }
            Self::Directory { mode } => {
                Changes::of_mode(mode).write(out);
                MKDIR
            }
            Self::Symlink { target } => {
                Changes::default().write(out);
                out.bytes(target);
                SYMLINK
            }
            Self::Special { mode } => {
                let flags = libc::O_EXCL;
                let kind = match mode & libc::S_IFMT {
                    libc::S_IFREG => return Self::File { mode, flags }.write(out),
                    libc::S_IFSOCK => 6,
                    libc::S_IFIFO => 7,
                    _ => return Err(Errno::EPERM),
                };
                Changes::of_mode(mode).write(out.u32(kind));
                MKNOD
            }
        })
    }
}

fn named(name: &[u8]) -> impl FnOnce(&mut Writer) {
    move |out| {
        out.bytes(name);
    }
}

fn read_listing(reply: &mut Reader) -> std::result::Result<Vec<Listed>, Garbage> {
    reply.optional(attributes::read)?;
    let _verifier = reply.u64()?;
    let mut entries = Vec::new();
    while reply.u32()? != 0 {
        let ino = INodeNo(reply.u64()?);
        let name = reply.bytes()?.to_vec();
        let next = reply.u64()?;
        let attributes = reply.optional(attributes::read)?;
        reply.optional(Reader::bytes)?;
        // It has none for `.` and `..`, or for a file that has just gone.
        let guess = match &*name {
            b"." | b".." => FileType::Directory,
            _ => FileType::RegularFile,
        };
        let kind = attributes.map_or(guess, |it| it.kind);
        entries.push(Listed {
            ino,
            name,
            next,
            kind,
        });
    }
    Ok(entries)
}
