//! `PUT /aenv/archive`: unpacking a tar in one pass, as Docker's `COPY` would place its files.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, chown, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use aenv_wire::Empty;
use aenv_wire::archive::Extract;
use flate2::read::MultiGzDecoder;
use glob::{MatchOptions, Pattern};
use hyper::body::Incoming;
use tar::{Archive, Entry, EntryType};

use super::clear::clear;
use super::{archive_options, archive_path, make_directories, make_parents};
use crate::agent::Agent;
use crate::blocking::{self, CHUNK};
use crate::error::{Context, Failure, Result};
use crate::http::{self, Head, Response};
use crate::users::User;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const READING: &str = "read the archive";

pub async fn extract(agent: &Agent, head: &Head, body: Incoming) -> Result<Response> {
    let unpacker = Unpacker::new(agent, head);
    let replaced = replaced_path(agent, head);
    blocking::consume(body, move |mut body| {
        if let Some(path) = replaced? {
            clear(&path).on("replace", &path)?;
        }
        let mut magic = Vec::new();
        body.by_ref()
            .take(2)
            .read_to_end(&mut magic)
            .doing(READING)?;
        let body = magic.chain(body);
        let tar: Box<dyn Read> = if magic == GZIP_MAGIC {
            Box::new(MultiGzDecoder::new(body))
        } else {
            Box::new(body)
        };
        unpacker?.unpack(tar)
    })
    .await?;
    Ok(http::json(&Empty {}))
}

fn replaced_path(agent: &Agent, head: &Head) -> Result<Option<PathBuf>> {
    let Extract {
        replaces, workdir, ..
    } = archive_options(head)?;
    replaces
        .map(|path| archive_path(agent, workdir.as_deref(), &path))
        .transpose()
}

/// A path within the archive, without `.` or a leading `/`.
fn normalise(path: &Path) -> Result<PathBuf> {
    if path
        .components()
        .any(|component| component == Component::ParentDir)
    {
        return Err(Failure::invalid(format!(
            "'{}' leads out of the archive",
            path.display()
        )));
    }
    Ok(path
        .components()
        .filter(|component| matches!(component, Component::Normal(_)))
        .collect())
}

struct Source {
    path: PathBuf,
    pattern: Option<Pattern>,
    matched: bool,
}

impl Source {
    fn new(text: &str) -> Result<Self> {
        let path = normalise(text.as_ref())?;
        let matched = path.as_os_str().is_empty();
        Ok(Self {
            pattern: Pattern::new(&path.to_string_lossy()).ok(),
            path,
            matched,
        })
    }

    /// If the source names this entry or a directory above it, the entry's path from there.
    fn select<'a>(&mut self, entry: &'a Path) -> Option<&'a Path> {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let globbed = |path: &Path| {
            !path.as_os_str().is_empty()
                && self
                    .pattern
                    .as_ref()
                    .is_some_and(|it| it.matches_path_with(path, options))
        };
        let outermost = entry
            .ancestors()
            .filter(|path| *path == self.path || globbed(path))
            .last()?;
        self.matched = true;
        entry.strip_prefix(outermost).ok()
    }
}

/// What the destination is, as far as the entries so far tell.
enum Shape {
    Undecided,
    /// The one file matched so far has become it. It has this name in the archive.
    File(PathBuf),
    Directory,
}

struct Unpacker {
    destination: PathBuf,
    shape: Shape,
    sources: Vec<Source>,
    owner: User,
    keeps_owners: bool,
    mode: Option<u32>,
    /// Where each file of the archive went, for hard links to it.
    placed: BTreeMap<PathBuf, PathBuf>,
}

impl Unpacker {
    fn new(agent: &Agent, head: &Head) -> Result<Self> {
        let options: Extract = archive_options(head)?;
        let sources = options.sources.unwrap_or_else(|| vec![".".into()]);
        let names_directory = matches!(
            options.destination.rsplit('/').next(),
            Some("" | "." | "..")
        );
        Ok(Self {
            destination: archive_path(agent, options.workdir.as_deref(), &options.destination)?,
            shape: if names_directory || sources.len() > 1 {
                Shape::Directory
            } else {
                Shape::Undecided
            },
            sources: sources
                .iter()
                .map(|source| Source::new(source))
                .collect::<Result<_>>()?,
            owner: agent.user(options.owner.as_deref())?,
            keeps_owners: options.keeps_owners,
            mode: options.mode,
            placed: BTreeMap::new(),
        })
    }

    fn unpack(mut self, tar: impl Read) -> Result<()> {
        for entry in Archive::new(tar).entries().doing(READING)? {
            let mut entry = entry.doing(READING)?;
            if entry.header().entry_type().is_pax_global_extensions() {
                continue;
            }
            let name = normalise(&entry.path().doing(READING)?)?;
            let mut selections: Vec<_> = self
                .sources
                .iter_mut()
                .filter_map(|source| source.select(&name))
                .collect();
            selections.dedup();
            let mut first: Option<PathBuf> = None;
            for rest in selections {
                let Some(target) =
                    self.target(&name, rest, entry.header().entry_type().is_dir())?
                else {
                    continue;
                };
                if first.as_ref() != Some(&target) {
                    self.place(&mut entry, &target, first.as_deref())?;
                    first.get_or_insert(target);
                }
            }
            if let Some(target) = first.filter(|_| entry.header().entry_type().is_file()) {
                self.placed.insert(name, target);
            }
        }
        if let Some(source) = self.sources.iter().find(|source| !source.matched) {
            return Err(Failure::invalid(format!(
                "nothing to copy matches '{}'",
                source.path.display()
            )));
        }
        if matches!(self.shape, Shape::File(_)) {
            Ok(())
        } else {
            make_directories(&self.destination, &self.owner)
        }
    }

    /// Where an entry goes. A directory that a source names gives only its contents.
    fn target(&mut self, name: &Path, rest: &Path, is_directory: bool) -> Result<Option<PathBuf>> {
        let is_named = rest.as_os_str().is_empty();
        if is_named
            && !is_directory
            && matches!(self.shape, Shape::Undecided)
            && !self.destination.is_dir()
        {
            self.shape = Shape::File(name.to_owned());
            return Ok(Some(self.destination.clone()));
        }
        let earlier = std::mem::replace(&mut self.shape, Shape::Directory);
        if let Shape::File(first) = earlier {
            self.move_into_directory(first)?;
        }
        let rest = if is_named {
            name.file_name().filter(|_| !is_directory).map(Path::new)
        } else {
            Some(rest)
        };
        Ok(rest.map(|rest| self.destination.join(rest)))
    }

    /// A second match shows that the file which became the destination belongs inside it.
    fn move_into_directory(&mut self, name: PathBuf) -> Result<()> {
        let aside = self
            .destination
            .with_file_name(format!(".aenv-copy-{}", nix::unistd::gettid()));
        let target = self.destination.join(name.file_name().unwrap_or_default());
        fs::rename(&self.destination, &aside).on("move", &self.destination)?;
        make_directories(&self.destination, &self.owner)?;
        fs::rename(&aside, &target).on("create", &target)?;
        self.placed.insert(name, target);
        Ok(())
    }

    /// `earlier` is where this entry has already gone, if two sources select it.
    fn place(
        &self,
        entry: &mut Entry<impl Read>,
        target: &Path,
        earlier: Option<&Path>,
    ) -> Result<()> {
        let id = |of_entry: io::Result<u64>, of_owner| match self.keeps_owners {
            true => of_entry.and_then(|id| id.try_into().map_err(io::Error::other)),
            false => Ok(of_owner),
        };
        let uid = Some(id(entry.header().uid(), self.owner.uid).doing(READING)?);
        let gid = Some(id(entry.header().gid(), self.owner.gid).doing(READING)?);
        let permissions = Permissions::from_mode(
            self.mode
                .map_or_else(|| entry.header().mode(), Ok)
                .doing(READING)?,
        );
        let kind = entry.header().entry_type();
        if kind.is_dir() {
            make_directories(target, &self.owner)?;
            return chown(target, uid, gid)
                .and_then(|()| fs::set_permissions(target, permissions))
                .on("set up", target);
        }
        make_parents(target, &self.owner)?;
        match fs::remove_file(target) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(error).on("replace", target);
            }
            _ => {}
        }
        let link = entry
            .link_name()
            .doing(READING)?
            .unwrap_or_default()
            .into_owned();
        match kind {
            EntryType::Symlink => symlink(link, target).and_then(|()| lchown(target, uid, gid)),
            EntryType::Link => match self.placed.get(&normalise(&link)?) {
                Some(original) => fs::hard_link(original, target).or_else(|_| {
                    fs::copy(original, target)?;
                    chown(target, uid, gid).and_then(|()| fs::set_permissions(target, permissions))
                }),
                None => Err(io::Error::other(format!(
                    "it is a hard link to {}, which is not copied",
                    link.display()
                ))),
            },
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                File::create_new(target).and_then(|mut file| {
                    let size = entry.size();
                    let written = match earlier {
                        Some(earlier) => io::copy(&mut File::open(earlier)?, &mut file)?,
                        None => io::copy(
                            &mut BufReader::with_capacity(
                                CHUNK.min(size as usize).max(1),
                                &mut *entry,
                            ),
                            &mut file,
                        )?,
                    };
                    if written < size {
                        return Err(io::Error::other("the archive ends in the middle of it"));
                    }
                    // In this order, since a change of owner clears the setuid bit.
                    fchown(&file, uid, gid)?;
                    file.set_permissions(permissions)?;
                    // Reproducible archives have no times, and 1970 would confuse make, zip and Python's caches.
                    let seconds = entry.header().mtime().ok().filter(|seconds| *seconds > 0);
                    let modified = seconds
                        .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
                    modified.map_or(Ok(()), |time| file.set_modified(time))
                })
            }
            _ => Err(io::Error::other(
                "only files, directories and links can be copied",
            )),
        }
        .on("create", target)
    }
}
