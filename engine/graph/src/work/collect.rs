//! Files out of a child. The guest wrote its tar, so only folders and plain files with harmless names are kept.

use std::collections::HashMap;
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path, PathBuf};

use aenv_guest::Pack;
use aenv_model::Fault;
use aenv_wire::init::Defaults;
use futures::StreamExt;
use tar::{EntryType, Header};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

use super::Work;
use super::guest::{FILES_TIMEOUT, Guest, refusal};
use crate::results::Run;
use crate::{Error, Result};

const MOST_GIB_A_CHILD: u64 = 4;

/// A tar that grows by what guests send.
pub(super) struct Archive {
    file: NamedTempFile,
    room: u64,
    incoming: aenv_control::Incoming,
    /// Whose rights its files are read with. Absent, root's.
    pub reader: Option<String>,
}

/// What is kept of one child, from its own sandbox and from its grader's.
#[derive(Default)]
pub(super) struct Collected {
    archive: Option<Archive>,
    pub files: Vec<String>,
    /// The first path that could not be brought back, and why.
    pub problem: Option<String>,
}

impl Archive {
    pub fn new(work: &Work) -> Result<Self> {
        Ok(Self {
            file: NamedTempFile::new_in(&work.graph.0.scratch)?,
            room: MOST_GIB_A_CHILD << 30,
            incoming: work.graph.control().projects.incoming(&work.project),
            reader: None,
        })
    }

    /// Adds a file or a folder of the guest's, as `name`.
    pub async fn add(
        &mut self,
        guest: &Guest<'_>,
        path: &str,
        defaults: &Defaults,
        name: PathBuf,
    ) -> Result<()> {
        let download = tempfile::tempfile_in(&guest.work.graph.0.scratch)?;
        let mut download = tokio::fs::File::from_std(download);
        let full = || {
            Error::guest(format!(
                "a child may bring back at most {MOST_GIB_A_CHILD} GiB"
            ))
        };
        let pack = Pack {
            reader: self.reader.clone(),
            ..guest.pack(path, defaults).await?
        };
        let downloading = guest.download(
            &pack,
            &mut download,
            &mut self.room,
            &mut self.incoming,
            full,
        );
        guest.within(FILES_TIMEOUT, downloading).await?;
        let download = download.into_std().await;
        let mut archive = self.file.as_file().try_clone()?;
        let appended = tokio::task::spawn_blocking(move || append(&mut archive, download, &name));
        appended.await?.map_err(|error| match error.raw_os_error() {
            Some(_) => error.into(),
            None => Error::guest(error.to_string()),
        })
    }

    pub fn finish(self) -> Result<NamedTempFile> {
        tar::Builder::new(self.file.as_file()).finish()?;
        Ok(self.file)
    }
}

impl Collected {
    /// `names` has what each of the paths is to be called.
    pub async fn add(
        &mut self,
        guest: &Guest<'_>,
        paths: &[String],
        names: &[PathBuf],
        defaults: &Defaults,
        index: u32,
    ) -> Result<()> {
        for (path, name) in paths.iter().zip(names) {
            match self.add_one(guest, path, name, defaults, index).await {
                Ok(()) => {}
                Err(error) if error.fault != Fault::Guest => {
                    return Err(error.during(format_args!("collect {path:?}")));
                }
                Err(error) => drop(
                    self.problem
                        .get_or_insert(format!("collect {path:?}: {error}")),
                ),
            }
        }
        Ok(())
    }

    async fn add_one(
        &mut self,
        guest: &Guest<'_>,
        path: &str,
        name: &Path,
        defaults: &Defaults,
        index: u32,
    ) -> Result<()> {
        let sources = match guest
            .within(FILES_TIMEOUT, guest.matches(path, defaults))
            .await?
        {
            None => vec![(path.to_owned(), name.to_owned())],
            Some(found) if found.names.is_empty() => {
                return Err(Error::guest("it matches nothing"));
            }
            Some(found) => {
                // Under its folder's name, so that two patterns keep apart.
                let folder = Path::new(Path::new(&found.folder).file_name().unwrap_or_default());
                found
                    .names
                    .iter()
                    .map(|it| (found.path_of(it), folder.join(it)))
                    .collect()
            }
        };
        let archive = match &mut self.archive {
            Some(archive) => archive,
            none => none.insert(Archive::new(guest.work)?),
        };
        for (source, name) in sources {
            archive
                .add(
                    guest,
                    &source,
                    defaults,
                    Path::new(&index.to_string()).join(&name),
                )
                .await?;
            self.files.push(name.to_string_lossy().into_owned());
        }
        Ok(())
    }

    /// Where it stands now, for [`Self::go_back`].
    pub fn mark(&self) -> Result<Mark> {
        let length = self
            .archive
            .as_ref()
            .map(|it| it.file.as_file().stream_position());
        Ok(Mark {
            length: length.transpose()?.unwrap_or(0),
            files: self.files.len(),
            problem: self.problem.clone(),
        })
    }

    pub fn go_back(&mut self, mark: &Mark) -> Result<()> {
        if let Some(archive) = &self.archive {
            archive.file.as_file().set_len(mark.length)?;
            archive
                .file
                .as_file()
                .seek(io::SeekFrom::Start(mark.length))?;
        }
        self.files.truncate(mark.files);
        self.problem.clone_from(&mark.problem);
        Ok(())
    }

    pub async fn store(&mut self, run: Run<'_>, index: u32) -> Result<()> {
        let Some(archive) = self.archive.take() else {
            return Ok(());
        };
        let archive = archive.finish()?;
        let destination = run.archive(index);
        let finishing = tokio::task::spawn_blocking(move || {
            archive.as_file().sync_all()?;
            std::fs::create_dir_all(destination.parent().unwrap_or(&destination))?;
            archive.persist(destination).map_err(|error| error.error)
        });
        finishing.await??;
        run.seal_archive(index).await?;
        run.graph.mirror(&run.archive(index)).await
    }
}

pub(super) struct Mark {
    length: u64,
    files: usize,
    problem: Option<String>,
}

impl Guest<'_> {
    pub async fn pack(&self, path: &str, defaults: &Defaults) -> Result<Pack> {
        Ok(Pack {
            path: path.to_owned(),
            workdir: Some(self.workdir(defaults).await?),
            reader: None,
        })
    }

    /// As a tar. `full` is the error once there is no more `room`.
    pub async fn download(
        &self,
        pack: &Pack,
        to: &mut tokio::fs::File,
        room: &mut u64,
        incoming: &mut aenv_control::Incoming,
        full: impl Fn() -> Error,
    ) -> Result<()> {
        let mut chunks = self
            .client
            .get_archive(pack)
            .await
            .map_err(refusal)?
            .into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|error| Error::guest(format!("it was cut short: {error}")))?;
            *room = room.checked_sub(chunk.len() as u64).ok_or_else(&full)?;
            incoming.add(chunk.len())?;
            to.write_all(&chunk).await?;
        }
        Ok(to.flush().await?)
    }
}

/// What each path is called once collected: its last part, or all of it if another path ends the same way.
pub(super) fn names(paths: &[String]) -> Vec<PathBuf> {
    let whole = |path: &str| -> PathBuf {
        Path::new(path)
            .components()
            .filter(|part| matches!(part, Component::Normal(_)))
            .collect()
    };
    let last = |path: &str| PathBuf::from(whole(path).file_name().unwrap_or("files".as_ref()));
    let mut uses: HashMap<_, u32> = HashMap::new();
    paths
        .iter()
        .for_each(|path| *uses.entry(last(path)).or_default() += 1);
    paths
        .iter()
        .map(|path| {
            if uses[&last(path)] > 1 {
                whole(path)
            } else {
                last(path)
            }
        })
        .collect()
}

/// The path, if it cannot lead out of the folder that it is joined to.
pub(super) fn contained(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| matches!(part, Component::Normal(_)).then_some(part))
        .collect()
}

/// Adds a guest's entries under `root`, all or none, and leaves the tar open for more.
fn append(archive: &mut std::fs::File, mut download: std::fs::File, root: &Path) -> io::Result<()> {
    let start = archive.stream_position()?;
    download.rewind()?;
    let copied = copy_entries(
        io::BufReader::new(download),
        io::BufWriter::new(&mut *archive),
        root,
    );
    let end = if copied.is_ok() {
        archive.stream_position()? - 1024
    } else {
        start
    };
    archive.set_len(end)?;
    archive.seek(io::SeekFrom::Start(end))?;
    copied
}

fn copy_entries(from: impl Read, to: impl Write, root: &Path) -> io::Result<()> {
    let mut builder = tar::Builder::new(to);
    for entry in tar::Archive::new(from).entries()? {
        let entry = entry?;
        let kind = entry.header().entry_type();
        let Some(name) = contained(&entry.path()?).filter(|_| kind.is_file() || kind.is_dir())
        else {
            continue;
        };
        // The first part is the guest's name for the collected path itself.
        let name: PathBuf = root.components().chain(name.components().skip(1)).collect();
        let mut header = Header::new_gnu();
        let executable = kind.is_dir() || entry.header().mode()? & 0o100 != 0;
        header.set_entry_type(if kind.is_dir() {
            EntryType::Directory
        } else {
            EntryType::Regular
        });
        header.set_mode(if executable { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(entry.header().mtime()?);
        let size = if kind.is_dir() { 0 } else { entry.size() };
        header.set_size(size);
        let mut data = entry.take(size);
        builder.append_data(&mut header, name, &mut data)?;
        if data.limit() > 0 {
            return Err(io::Error::other("its archive was cut short"));
        }
    }
    builder.into_inner()?.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guest_tar(entries: &[(&str, EntryType)]) -> std::fs::File {
        let mut builder = tar::Builder::new(tempfile::tempfile().unwrap());
        for (name, kind) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_mtime(1);
            header.set_size(if kind.is_file() { 4 } else { 0 });
            header.set_cksum();
            builder
                .append(&header, if kind.is_file() { &b"text"[..] } else { &[] })
                .unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn only_plain_files_with_contained_names_come_back_and_a_broken_tar_adds_nothing() {
        use EntryType::{Directory, Regular, Symlink};
        let mut archive = tempfile::tempfile().unwrap();
        let entries = [
            ("out", Directory),
            ("out/a", Regular),
            ("out/l", Symlink),
            ("out/../../b", Regular),
            ("/c", Regular),
        ];
        append(&mut archive, guest_tar(&entries), Path::new("3/out")).unwrap();
        let broken = guest_tar(&[("x", Regular)]);
        broken.set_len(514).unwrap();
        append(&mut archive, broken, Path::new("3/x")).unwrap_err();
        append(&mut archive, guest_tar(&[("y", Regular)]), Path::new("3/y")).unwrap();

        archive.rewind().unwrap();
        let mut archive = tar::Archive::new(archive);
        let entries = archive.entries().unwrap().map(Result::unwrap);
        let found: Vec<_> = entries
            .map(|one| {
                (
                    one.path().unwrap().into_owned(),
                    one.header().mode().unwrap(),
                )
            })
            .collect();
        assert_eq!(
            found,
            ["3/out", "3/out/a", "3/y"].map(|name| (PathBuf::from(name), 0o755))
        );
    }

    #[test]
    fn paths_that_end_alike_keep_their_folders() {
        let paths = ["/a/log", "/b/log/", "../patch.diff", "/"];
        let paths = paths.map(String::from);
        assert_eq!(
            names(&paths),
            ["a/log", "b/log", "patch.diff", "files"].map(PathBuf::from)
        );
    }
}
