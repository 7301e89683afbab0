//! What the content calls do to a volume's files. Everything here blocks.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::invalid;
use crate::tree::{self, open_below, open_in_root, type_of};

/// The uid and gid of `user` in the built-in templates. The modes let an image's other users write too.
const DEFAULT_OWNER: Option<u32> = Some(1000);
const NEW_FILE: Metadata = Metadata {
    uid: DEFAULT_OWNER,
    gid: DEFAULT_OWNER,
    mode: Some(0o666),
};
const NEW_DIRECTORY: Metadata = Metadata {
    mode: Some(0o777),
    ..NEW_FILE
};
const MAX_LISTED: usize = 200_000;

#[derive(Clone, Copy, Deserialize)]
pub struct Metadata {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Metadata {
    pub fn checked(self) -> io::Result<Self> {
        if self.mode.is_some_and(|mode| mode > 0o7777) {
            return Err(invalid("a mode is at most 4095, which is 7777 in octal"));
        }
        if [self.uid, self.gid].contains(&Some(u32::MAX)) {
            return Err(invalid(format!("a uid or gid is below {}", u32::MAX)));
        }
        Ok(self)
    }

    fn or(self, other: Self) -> Self {
        Self {
            uid: self.uid.or(other.uid),
            gid: self.gid.or(other.gid),
            mode: self.mode.or(other.mode),
        }
    }

    /// The owner goes first, because changing it clears the setuid bit.
    fn apply(self, fd: impl AsFd, first_id: u32) -> io::Result<()> {
        let stored = |id: u32| {
            let stored = id.checked_add(first_id).filter(|id| *id != u32::MAX);
            stored.ok_or_else(|| invalid(format!("a sandbox has no uid or gid as high as {id}")))
        };
        if self.uid.or(self.gid).is_some() {
            fs::chownat(
                &fd,
                "",
                self.uid.map(stored).transpose()?.map(Uid::from_raw),
                self.gid.map(stored).transpose()?.map(Gid::from_raw),
                AtFlags::EMPTY_PATH,
            )?;
        }
        Ok(self.mode.map_or(Ok(()), |mode| {
            fs::chmod(tree::path_of(&fd), Mode::from_raw_mode(mode))
        })?)
    }
}

#[derive(Serialize)]
pub struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: i64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: DateTime<Utc>,
    mtime: DateTime<Utc>,
    ctime: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl Entry {
    fn of(fd: impl AsFd, path: &Path, first_id: u32) -> io::Result<Self> {
        let stat = fs::fstat(&fd)?;
        let (kind, target) = match type_of(&stat) {
            FileType::RegularFile => ("file", None),
            FileType::Directory => ("directory", None),
            FileType::Symlink => (
                "symlink",
                Some(fs::readlinkat(fd, "", [])?.to_string_lossy().into()),
            ),
            _ => ("unknown", None),
        };
        // A guest can set any time, and clients read only the years 1 to 9999.
        let time = |seconds: i64, nanos| {
            DateTime::from_timestamp(
                seconds.clamp(-62_135_596_800, 253_402_300_799),
                nanos as u32,
            )
            .unwrap_or_default()
        };
        Ok(Self {
            name: path
                .file_name()
                .unwrap_or(path.as_os_str())
                .to_string_lossy()
                .into(),
            kind,
            path: path.to_string_lossy().into(),
            size: stat.st_size,
            mode: stat.st_mode & 0o7777,
            uid: stat.st_uid.saturating_sub(first_id),
            gid: stat.st_gid.saturating_sub(first_id),
            atime: time(stat.st_atime, stat.st_atime_nsec),
            mtime: time(stat.st_mtime, stat.st_mtime_nsec),
            ctime: time(stat.st_ctime, stat.st_ctime_nsec),
            target,
        })
    }
}

/// A path in a volume, which need not exist.
pub struct Target {
    root: File,
    first_id: u32,
    /// From the volume's root, with no `.` or `..` in it.
    path: PathBuf,
}

impl Target {
    pub fn new(root: File, first_id: u32, text: &str) -> io::Result<Self> {
        if text.is_empty() || text.contains('\0') || text.len() >= libc::PATH_MAX as usize {
            return Err(invalid("a path has 1 to 4095 bytes, none of them zero"));
        }
        let mut path = PathBuf::from("/");
        for component in Path::new(text).components() {
            match component {
                Component::Normal(name) => path.push(name),
                Component::ParentDir => drop(path.pop()),
                _ => {}
            }
        }
        Ok(Self {
            root,
            first_id,
            path,
        })
    }

    pub fn stat(&self) -> io::Result<Entry> {
        self.entry(self.open(OFlags::PATH | OFlags::NOFOLLOW)?)
    }

    fn entry(&self, fd: impl AsFd) -> io::Result<Entry> {
        Entry::of(fd, &self.path, self.first_id)
    }

    pub fn update(&self, metadata: Metadata) -> io::Result<Entry> {
        let fd = self.open(OFlags::PATH)?;
        metadata.apply(&fd, self.first_id)?;
        self.entry(fd)
    }

    pub fn open_file(&self) -> io::Result<File> {
        match tree::reopen_file(self.open(OFlags::PATH)?, OFlags::RDONLY) {
            Err(Errno::INVAL) => Err(invalid("it is not a regular file")),
            opened => Ok(opened?),
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        let name = self
            .path
            .file_name()
            .ok_or_else(|| invalid("the root goes only with the volume itself"))?;
        Ok(tree::remove_all(self.parent(None)?, name)?)
    }

    /// Sorted by path. Links to directories are listed but not entered.
    pub fn list(&self, depth: u32) -> io::Result<Vec<Entry>> {
        let top = open_in_root(&self.root, &self.path, OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        let mut pending = vec![(PathBuf::new(), depth)];
        while let Some((below, depth)) = pending.pop() {
            let Some(dir) = unless_gone(open_below(
                &top,
                Path::new(".").join(&below),
                OFlags::DIRECTORY,
            ))?
            else {
                continue;
            };
            for name in tree::names_in(&dir)? {
                let name = name?;
                let Some(fd) = unless_gone(open_below(&dir, &name, OFlags::PATH))? else {
                    continue;
                };
                let below = below.join(OsStr::from_bytes(name.to_bytes()));
                let entry = Entry::of(fd, &self.path.join(&below), self.first_id)?;
                if depth > 1 && entry.kind == "directory" {
                    pending.push((below, depth - 1));
                }
                entries.push(entry);
                if entries.len() > MAX_LISTED {
                    return Err(invalid(format!(
                        "it has over {MAX_LISTED} entries; list less of it at once"
                    )));
                }
            }
        }
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// With `force` it makes missing parents, and leaves a directory that exists as it is.
    pub fn make_dir(&self, metadata: Metadata, force: bool) -> io::Result<Entry> {
        let metadata = metadata.or(NEW_DIRECTORY);
        let name = self.path.file_name().unwrap_or(".".as_ref());
        match self.make_dir_in(&self.parent(force.then_some(metadata))?, name, metadata) {
            Err(error) if force && error.kind() == ErrorKind::AlreadyExists => self.entry(
                self.open(OFlags::PATH | OFlags::DIRECTORY)
                    .map_err(|_| error)?,
            ),
            made => self.entry(made?),
        }
    }

    fn make_dir_in(
        &self,
        parent: &OwnedFd,
        name: &OsStr,
        metadata: Metadata,
    ) -> io::Result<OwnedFd> {
        fs::mkdirat(parent, name, Mode::RWXU)?;
        let dir = open_below(parent, name, OFlags::DIRECTORY)?;
        metadata.apply(&dir, self.first_id).map(|()| dir)
    }

    /// Refuses at once what it already knows that the end of the upload would.
    pub fn begin_upload(self, staging: Arc<File>, force: bool) -> io::Result<Upload> {
        match self.stat() {
            Ok(entry) if entry.kind == "directory" => return Err(Errno::ISDIR.into()),
            Ok(_) if !force => {
                return Err(io::Error::new(
                    ErrorKind::AlreadyExists,
                    "it exists; use force to replace it",
                ));
            }
            Err(_) if !force => drop(self.parent(None)?),
            _ => {}
        }
        let name = tree::random_name();
        let file = fs::openat(
            &staging,
            &name,
            OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC,
            Mode::RUSR,
        )?
        .into();
        Ok(Upload {
            target: self,
            force,
            staging,
            name,
            file,
        })
    }

    /// Nothing is found below a file, as nothing is below a missing directory.
    fn open(&self, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        open_in_root(&self.root, &self.path, flags).map_err(|errno| {
            if errno == Errno::NOTDIR {
                Errno::NOENT
            } else {
                errno
            }
        })
    }

    /// Opens the directory that holds the path, first making it with `create` if that is given.
    fn parent(&self, create: Option<Metadata>) -> io::Result<OwnedFd> {
        let open = |path: &Path| open_in_root(&self.root, path, OFlags::DIRECTORY);
        let parent = self.path.parent().unwrap_or(&self.path);
        let metadata = match (open(parent), create) {
            (Err(Errno::NOENT), Some(metadata)) => metadata,
            (opened, _) => return Ok(opened?),
        };
        let mut path = PathBuf::from("/");
        for name in parent.iter().skip(1) {
            match self.make_dir_in(&open(&path)?, name, metadata) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => path.push(name),
            }
        }
        Ok(open(parent)?)
    }
}

/// A file that is filled outside the volume, so that readers see all of it or none.
pub struct Upload {
    target: Target,
    force: bool,
    staging: Arc<File>,
    name: String,
    file: File,
}

impl Upload {
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// A file that is replaced passes on whatever of its owner and mode `metadata` leaves open.
    pub fn finish(self, metadata: Metadata) -> io::Result<Entry> {
        let inherited = match self.target.stat() {
            Ok(old) if old.kind == "file" => Metadata {
                uid: Some(old.uid),
                gid: Some(old.gid),
                mode: Some(old.mode & 0o777),
            },
            _ => NEW_FILE,
        };
        metadata
            .or(inherited)
            .apply(&self.file, self.target.first_id)?;
        self.file.sync_all()?;
        let parent = self.target.parent(self.force.then(|| {
            Metadata {
                mode: None,
                ..metadata
            }
            .or(NEW_DIRECTORY)
        }))?;
        let name = self.target.path.file_name().ok_or(Errno::ISDIR)?;
        if self.force {
            fs::renameat(&self.staging, &self.name, &parent, name)?;
        } else {
            // NFS has no rename that refuses to replace.
            fs::linkat(&self.staging, &self.name, &parent, name, AtFlags::empty())?;
            fs::unlinkat(&self.staging, &self.name, AtFlags::empty())?;
        }
        fs::fsync(parent)?;
        self.target.entry(&self.file)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // Finds nothing if the upload was finished.
        let _ = fs::unlinkat(&self.staging, &self.name, AtFlags::empty());
    }
}

/// A sandbox may remove or replace something between its being listed and its being opened.
fn unless_gone(opened: rustix::io::Result<OwnedFd>) -> io::Result<Option<OwnedFd>> {
    match opened {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}
