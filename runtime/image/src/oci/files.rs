//! The files of an image that is on this machine, in a directory or in a tar archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use aenv_model::Result;
use tempfile::TempPath;

use super::documents::LARGEST_DOCUMENT;
use super::{decompressed, is_compressed};
use crate::LayerStore;
use crate::converter::Tarball;
use crate::error::{Context, invalid, not_found};

pub enum Files {
    Directory(PathBuf),
    /// `members` gives each name's offset and length in the archive.
    Archive {
        path: PathBuf,
        members: HashMap<PathBuf, (u64, u64)>,
        _temporary: Option<TempPath>,
    },
}

impl Files {
    /// Members are read in place, unless the whole archive is compressed.
    pub fn archive(path: &Path, store: &LayerStore) -> Result<Self> {
        let mut file = open_regular(path)?;
        let mut magic = Vec::new();
        (&file)
            .take(4)
            .read_to_end(&mut magic)
            .and_then(|_| file.rewind())
            .context("cannot read it")?;
        if is_compressed(&magic) {
            let mut plain = store.staging_file()?;
            io::copy(
                &mut decompressed(file).context("cannot read it")?,
                &mut plain,
            )
            .context("cannot decompress it")?;
            return Self::temporary(plain.into_temp_path());
        }
        Self::plain(path.to_owned(), None)
    }

    /// An uncompressed archive, which is deleted with this.
    pub fn temporary(path: TempPath) -> Result<Self> {
        Self::plain(path.to_path_buf(), Some(path))
    }

    fn plain(path: PathBuf, temporary: Option<TempPath>) -> Result<Self> {
        let members = index(open_regular(&path)?)
            .map_err(|_| invalid("it is not a tar archive, or it is damaged"))?;
        Ok(Self::Archive {
            path,
            members,
            _temporary: temporary,
        })
    }

    pub fn open(&self, name: &str) -> Result<Tarball> {
        match self {
            Self::Directory(directory) => {
                let file = open_regular(&directory.join(name)).context(name)?;
                Ok(Tarball {
                    length: file.metadata().context(name)?.len(),
                    file,
                })
            }
            Self::Archive { path, members, .. } => {
                let member = members.get(&normal(name.as_ref()));
                let &(offset, length) =
                    member.ok_or_else(|| not_found(format!("the archive has no {name}")))?;
                let mut file = open_regular(path)?;
                file.seek(SeekFrom::Start(offset)).context(name)?;
                Ok(Tarball { file, length })
            }
        }
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Tarball { file, length } = self.open(name)?;
        if length > LARGEST_DOCUMENT {
            return Err(invalid(format!(
                "{name} has {length} bytes, over the limit of {LARGEST_DOCUMENT}"
            )));
        }
        let mut bytes = Vec::new();
        file.take(length).read_to_end(&mut bytes).context(name)?;
        Ok(bytes)
    }
}

/// Opening anything else, such as a FIFO, could wait for ever.
pub fn open_regular(path: &Path) -> Result<File> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => File::open(path).context("cannot open it"),
        Ok(_) => Err(invalid("it is not a regular file")),
        Err(error) => Err(not_found(error.to_string())),
    }
}

fn index(file: File) -> io::Result<HashMap<PathBuf, (u64, u64)>> {
    let mut members = HashMap::new();
    let mut links = Vec::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let name = normal(&entry.path()?);
        match (entry.header().entry_type(), entry.link_name()?) {
            (tar::EntryType::Regular, _) => {
                members.insert(name, (entry.raw_file_position(), entry.size()));
            }
            (tar::EntryType::Symlink, Some(target)) => {
                links.push((normal(&name.join("..").join(target)), name))
            }
            (tar::EntryType::Link, Some(target)) => links.push((normal(&target), name)),
            _ => {}
        }
    }
    // `docker save` stores a repeated layer once, and links to it.
    for (target, name) in links {
        if let Some(&place) = members.get(&target) {
            members.insert(name, place);
        }
    }
    Ok(members)
}

fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}
