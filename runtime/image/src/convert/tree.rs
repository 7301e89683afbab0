//! Applies a layer's members to the filesystem's names.
//!
//! Paths are resolved here, inode by inode from the image's root, so no member can name anything outside it. A
//! directory is read into memory when it is first visited, and written once, at the end.

use std::collections::BTreeMap;
use std::io::{self, Read};

use super::disk::BLOCK;
use super::ext4::directory::{self, Entry, FileType, INDEX_FLAG};
use super::ext4::{Filesystem, Ino, ROOT};
use super::tar_reader::{Attributes, Kind, Member};
use super::{inode, invalid};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const LONGEST_NAME: usize = 255;
const LONGEST_PATH: usize = 4096;
const MOST_SYMLINKS: usize = 40;
const MOST_LINKS: usize = 65000;

#[derive(Clone, Copy)]
struct Child {
    ino: Ino,
    file_type: FileType,
    /// This layer put it there, or something under it. Whiteouts hide only what lower layers did.
    from_this_layer: bool,
}

struct Directory {
    parent: Ino,
    children: BTreeMap<Vec<u8>, Child>,
    changed: bool,
}

pub struct Tree {
    fs: Filesystem,
    directories: BTreeMap<Ino, Directory>,
}

impl Tree {
    /// The tree of a filesystem that was just created.
    pub fn empty(mut fs: Filesystem) -> io::Result<Self> {
        fs.write_inode(ROOT, &inode::blank(libc::S_IFDIR, &implied_directory()))?;
        let root = Directory {
            parent: ROOT,
            children: BTreeMap::new(),
            changed: true,
        };
        Ok(Self {
            fs,
            directories: BTreeMap::from([(ROOT, root)]),
        })
    }

    pub fn existing(fs: Filesystem) -> io::Result<Self> {
        let mut tree = Self {
            fs,
            directories: BTreeMap::new(),
        };
        tree.load(ROOT, ROOT)?;
        Ok(tree)
    }

    pub fn apply(&mut self, member: &Member, contents: &mut impl Read) -> io::Result<()> {
        let path = components(&member.path)?;
        let Some((&name, parents)) = path.split_last() else {
            return match member.kind {
                Kind::Directory => inode::update(&mut self.fs, ROOT, &member.attributes),
                _ => Err(invalid("the root must be a directory")),
            };
        };
        // AUFS kept its own records under such names, and old images carry them.
        if parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            return Ok(());
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            return match self.find_directory(parents, false)? {
                Some(parent) if name == OPAQUE => self.hide(self.children_of(parent).collect()),
                Some(parent) => self.hide(vec![(parent, hidden.to_vec())]),
                None => Ok(()),
            };
        }

        let parent = self
            .find_directory(parents, true)?
            .ok_or_else(|| invalid("its parent is not a directory"))?;
        let (ino, file_type) = match (&member.kind, self.child(parent, name)) {
            (Kind::Directory, Some(existing)) if existing.file_type == FileType::Directory => {
                self.claim(parent, name);
                return inode::update(&mut self.fs, existing.ino, &member.attributes);
            }
            (Kind::HardLink(target), _) => self.add_link(target)?,
            (kind, _) => inode::create(&mut self.fs, kind, &member.attributes, contents)?,
        };
        self.remove(parent, name)?;
        self.insert(parent, name, ino, file_type)
    }

    /// Writes the directories that changed.
    pub fn finish(self) -> io::Result<Filesystem> {
        let mut fs = self.fs;
        for (&ino, directory) in self
            .directories
            .iter()
            .filter(|(_, directory)| directory.changed)
        {
            let children = directory.children.iter();
            let entries: Vec<_> = children
                .map(|(name, child)| Entry {
                    name,
                    ino: child.ino,
                    file_type: child.file_type,
                })
                .collect();
            let blocks = directory::encode(ino, directory.parent, &entries)?;
            let links = 2 + entries
                .iter()
                .filter(|entry| entry.file_type == FileType::Directory)
                .count();

            let mut inode = fs.read_inode(ino)?;
            fs.free_blocks(ino, &mut inode)?;
            // One link means too many to count.
            inode.links = if links > MOST_LINKS { 1 } else { links as u16 };
            inode.flags = if blocks.len() > BLOCK { INDEX_FLAG } else { 0 };
            let mut extents = Vec::new();
            fs.store(0, &blocks, &mut extents)?;
            fs.set_contents(ino, &mut inode, blocks.len() as u64, &extents)?;
        }
        Ok(fs)
    }

    /// Follows a path as a process rooted in the image would. With `create`, this layer is adding something there, so
    /// missing directories are made.
    fn find_directory(&mut self, path: &[&[u8]], create: bool) -> io::Result<Option<Ino>> {
        let mut remaining: Vec<Vec<u8>> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut current = ROOT;
        let mut symlinks = 0;
        while let Some(name) = remaining.pop() {
            match (&name[..], self.child(current, &name)) {
                (b"" | b".", _) => {}
                (b"..", _) => current = self.directories[&current].parent,
                (
                    _,
                    Some(Child {
                        ino,
                        file_type: FileType::Directory,
                        ..
                    }),
                ) => {
                    if create {
                        self.claim(current, &name);
                    }
                    self.load(ino, current)?;
                    current = ino;
                }
                (
                    _,
                    Some(Child {
                        ino,
                        file_type: FileType::Symlink,
                        ..
                    }),
                ) => {
                    symlinks += 1;
                    if symlinks > MOST_SYMLINKS {
                        return Err(invalid("its path goes through a loop of symbolic links"));
                    }
                    let target = inode::read_target(&self.fs, ino)?;
                    if target.starts_with(b"/") {
                        current = ROOT;
                    }
                    remaining.extend(target.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec));
                }
                (_, None) if create => {
                    let (ino, file_type) = inode::create(
                        &mut self.fs,
                        &Kind::Directory,
                        &implied_directory(),
                        &mut io::empty(),
                    )?;
                    self.insert(current, &name, ino, file_type)?;
                    current = ino;
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(current))
    }

    fn load(&mut self, ino: Ino, parent: Ino) -> io::Result<()> {
        if !self.directories.contains_key(&ino) {
            let blocks = self.fs.read_contents(ino)?;
            let child = |Entry {
                             name,
                             ino,
                             file_type,
                         }| {
                (
                    name.to_vec(),
                    Child {
                        ino,
                        file_type,
                        from_this_layer: false,
                    },
                )
            };
            let children = directory::decode(&blocks)?.into_iter().map(child).collect();
            self.directories.insert(
                ino,
                Directory {
                    parent,
                    children,
                    changed: false,
                },
            );
        }
        Ok(())
    }

    fn loaded(&mut self, ino: Ino) -> &mut Directory {
        self.directories
            .get_mut(&ino)
            .expect("a directory is loaded before it is entered")
    }

    fn child(&self, parent: Ino, name: &[u8]) -> Option<Child> {
        self.directories[&parent].children.get(name).copied()
    }

    fn children_of(&self, parent: Ino) -> impl Iterator<Item = (Ino, Vec<u8>)> {
        self.directories[&parent]
            .children
            .keys()
            .map(move |name| (parent, name.clone()))
    }

    fn claim(&mut self, parent: Ino, name: &[u8]) {
        if let Some(child) = self.loaded(parent).children.get_mut(name) {
            child.from_this_layer = true;
        }
    }

    fn insert(
        &mut self,
        parent: Ino,
        name: &[u8],
        ino: Ino,
        file_type: FileType,
    ) -> io::Result<()> {
        if name.len() > LONGEST_NAME {
            return Err(invalid(format!(
                "a name of {} bytes is over the limit of {LONGEST_NAME}",
                name.len()
            )));
        }
        let directory = self.loaded(parent);
        directory.children.insert(
            name.to_vec(),
            Child {
                ino,
                file_type,
                from_this_layer: true,
            },
        );
        directory.changed = true;
        if file_type == FileType::Directory {
            self.directories.insert(
                ino,
                Directory {
                    parent,
                    children: BTreeMap::new(),
                    changed: true,
                },
            );
        }
        Ok(())
    }

    /// Counts one more name for the file at `target`.
    fn add_link(&mut self, target: &[u8]) -> io::Result<(Ino, FileType)> {
        let refused = |why| {
            invalid(format!(
                "it is a hard link to {}, which {why}",
                target.escape_ascii()
            ))
        };
        let path = components(target)?;
        let (name, parents) = path.split_last().ok_or_else(|| refused("is a directory"))?;
        let child = self
            .find_directory(parents, false)?
            .and_then(|parent| self.child(parent, name));
        let Child { ino, file_type, .. } = child.ok_or_else(|| refused("does not exist"))?;
        let mut inode = self.fs.read_inode(ino)?;
        if file_type == FileType::Directory {
            return Err(refused("is a directory"));
        }
        if usize::from(inode.links) >= MOST_LINKS {
            return Err(refused("has as many links as ext4 allows"));
        }
        inode.links += 1;
        self.fs.write_inode(ino, &inode)?;
        Ok((ino, file_type))
    }

    /// Removes what lower layers put at and under these names, wherever in the layer the whiteout came.
    fn hide(&mut self, mut names: Vec<(Ino, Vec<u8>)>) -> io::Result<()> {
        while let Some((parent, name)) = names.pop() {
            match self.child(parent, &name) {
                Some(Child {
                    from_this_layer: false,
                    ..
                }) => self.remove(parent, &name)?,
                Some(Child {
                    ino,
                    file_type: FileType::Directory,
                    ..
                }) => {
                    self.load(ino, parent)?;
                    names.extend(self.children_of(ino));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes a name, if it is there, with everything under it.
    fn remove(&mut self, parent: Ino, name: &[u8]) -> io::Result<()> {
        let directory = self.loaded(parent);
        let mut to_remove = Vec::from_iter(directory.children.remove(name));
        directory.changed = true;
        while let Some(Child { ino, file_type, .. }) = to_remove.pop() {
            let mut inode = self.fs.read_inode(ino)?;
            if file_type == FileType::Directory {
                self.load(ino, parent)?;
                to_remove.extend(
                    self.directories
                        .remove(&ino)
                        .into_iter()
                        .flat_map(|gone| gone.children.into_values()),
                );
            } else if inode.links > 1 {
                inode.links -= 1;
                self.fs.write_inode(ino, &inode)?;
                continue;
            }
            self.fs.free_inode(ino)?;
        }
        Ok(())
    }
}

/// The attributes of a directory that a layer uses without listing it.
fn implied_directory() -> Attributes {
    Attributes {
        mode: 0o755,
        ..Attributes::default()
    }
}

/// The names along a member's path. As in other container tools, `..` is taken textually and stops at the root.
fn components(path: &[u8]) -> io::Result<Vec<&[u8]>> {
    if path.len() > LONGEST_PATH || path.contains(&0) {
        return Err(invalid(format!(
            "a path must be at most {LONGEST_PATH} bytes, none of them NUL"
        )));
    }
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}
