//! Changes under a directory, from inotify or from comparing two listings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_wire::filesystem::EventType;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor};

use super::children;

const EVENTS: [(Mask, EventType); 6] = [
    (Mask::IN_CREATE, EventType::Create),
    (Mask::IN_MOVED_TO, EventType::Create),
    (Mask::IN_MODIFY, EventType::Write),
    (Mask::IN_DELETE, EventType::Remove),
    (Mask::IN_MOVED_FROM, EventType::Rename),
    (Mask::IN_ATTRIB, EventType::Chmod),
];

/// A path relative to the watched directory, and what happened to it.
pub type Change = (PathBuf, EventType);

#[derive(Clone)]
pub struct Scope {
    pub root: PathBuf,
    pub recursive: bool,
}

impl Scope {
    /// Visits everything below a directory, parents first and without following links.
    fn walk(
        &self,
        top: &Path,
        mut visit: impl FnMut(&Path, &std::fs::Metadata) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            for child in children(&self.root.join(&directory)).unwrap_or_default() {
                let Ok(metadata) = child.symlink_metadata() else {
                    continue;
                };
                let name = directory.join(child.file_name().unwrap_or_default());
                visit(&name, &metadata)?;
                if self.recursive && metadata.is_dir() {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }
}

/// The kernel's watches for one scope.
pub struct Armed {
    inotify: Inotify,
    scope: Scope,
    directories: std::cell::RefCell<BTreeMap<WatchDescriptor, PathBuf>>,
}

impl AsRawFd for Armed {
    fn as_raw_fd(&self) -> RawFd {
        self.inotify.as_fd().as_raw_fd()
    }
}

impl Armed {
    pub fn new(scope: Scope) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let armed = Self {
            inotify,
            scope,
            directories: Default::default(),
        };
        armed.add_tree("".as_ref(), |_| {})?;
        Ok(armed)
    }

    fn add(&self, directory: &Path) -> io::Result<()> {
        let mask = EVENTS
            .iter()
            .fold(Mask::IN_ONLYDIR | Mask::IN_DELETE_SELF, |mask, (bit, _)| {
                mask | *bit
            });
        match self
            .inotify
            .add_watch(&self.scope.root.join(directory), mask)
        {
            Ok(watch) => drop(
                self.directories
                    .borrow_mut()
                    .insert(watch, directory.to_owned()),
            ),
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => {}
            Err(Errno::ENOSPC) => {
                return Err(io::Error::other(
                    "there are more directories than inotify may watch",
                ));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn add_tree(&self, top: &Path, mut found: impl FnMut(&Path)) -> io::Result<()> {
        self.add(top)?;
        if !self.scope.recursive {
            return Ok(());
        }
        self.scope.walk(top, |name, metadata| {
            found(name);
            if metadata.is_dir() {
                self.add(name)
            } else {
                Ok(())
            }
        })
    }

    /// Takes one batch from the kernel. Fails with `WouldBlock` when there is none.
    pub fn read(&self) -> io::Result<Vec<Change>> {
        let mut changes = Vec::new();
        for event in self.inotify.read_events()? {
            if event.mask.contains(Mask::IN_Q_OVERFLOW) {
                return Err(io::Error::other(
                    "changes came faster than the kernel could queue them",
                ));
            }
            let Some(directory) = self.directories.borrow().get(&event.wd).cloned() else {
                continue;
            };
            let Some(name) = event.name.map(|name| directory.join(name)) else {
                if event.mask.contains(Mask::IN_IGNORED) {
                    self.directories.borrow_mut().remove(&event.wd);
                } else if event.mask.contains(Mask::IN_DELETE_SELF)
                    && directory.as_os_str().is_empty()
                {
                    changes.push((".".into(), EventType::Remove));
                }
                continue;
            };
            changes.extend(
                EVENTS
                    .iter()
                    .filter(|(bit, _)| event.mask.contains(*bit))
                    .map(|(_, kind)| (name.clone(), *kind)),
            );
            if !(self.scope.recursive && event.mask.contains(Mask::IN_ISDIR)) {
                continue;
            }
            if event.mask.contains(Mask::IN_MOVED_FROM) {
                for (watch, _) in self
                    .directories
                    .borrow_mut()
                    .extract_if(.., |_, path| path.starts_with(&name))
                {
                    let _ = self.inotify.rm_watch(watch);
                }
            } else if event.mask.contains(Mask::IN_MOVED_TO) {
                self.add_tree(&name, |_| {})?;
            } else if event.mask.contains(Mask::IN_CREATE) {
                // What was put in the directory before its watch began has made no event.
                self.add_tree(&name, |found| {
                    changes.push((found.to_owned(), EventType::Create))
                })?;
            }
        }
        Ok(changes)
    }
}

/// The state of a scope while it has no watches. Inode numbers are no part of it: they may differ in a fork.
pub struct Listing(BTreeMap<PathBuf, Stamp>);

struct Stamp {
    /// The size and time of anything but a directory.
    content: Option<(u64, i64, i64)>,
    access: (u32, u32, u32),
}

impl Listing {
    pub fn take(scope: &Scope) -> Self {
        let mut stamps = BTreeMap::new();
        let _ = scope.walk("".as_ref(), |name, file| {
            let content = (!file.is_dir()).then(|| (file.len(), file.mtime(), file.mtime_nsec()));
            stamps.insert(
                name.to_owned(),
                Stamp {
                    content,
                    access: (file.mode(), file.uid(), file.gid()),
                },
            );
            Ok(())
        });
        Self(stamps)
    }

    pub fn changes_to(&self, later: &Self) -> Vec<Change> {
        let removed = self
            .0
            .keys()
            .rev()
            .filter(|name| !later.0.contains_key(*name));
        let mut changes: Vec<_> = removed
            .map(|name| (name.clone(), EventType::Remove))
            .collect();
        for (name, new) in &later.0 {
            let kinds = match self.0.get(name) {
                None => [
                    Some(EventType::Create),
                    new.content.filter(|it| it.0 > 0).map(|_| EventType::Write),
                ],
                Some(old) => [
                    (old.content != new.content).then_some(EventType::Write),
                    (old.access != new.access).then_some(EventType::Chmod),
                ],
            };
            changes.extend(kinds.into_iter().flatten().map(|kind| (name.clone(), kind)));
        }
        changes
    }
}
