//! A part's tree as a stream, exactly: owners, times, extended attributes, links, holes, whiteouts and sockets.
//!
//! The stream is a line with the version, a line of JSON for each entry in depth-first order, each followed by a file's
//! data, and a last line `null`. An entry has a depth and one name, never a path, and everything is created anew, so
//! nothing can be written outside the root or through a link.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, Read, Seek, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

const HEADER: &[u8] = b"aenv part 1\n";

#[derive(Serialize, Deserialize)]
struct Entry {
    depth: usize,
    name: Vec<u8>,
    kind: Kind,
    mode: u32,
    owner: (u32, u32),
    accessed: (i64, i64),
    modified: (i64, i64),
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Directory,
    /// `pieces` are the offsets and lengths of what is not a hole.
    File {
        size: u64,
        pieces: Vec<(u64, u64)>,
    },
    Symlink(Vec<u8>),
    /// Of the entry with this number.
    HardLink(usize),
    Special {
        device: u64,
    },
}

pub fn pack(root: &Path, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(HEADER)?;
    let mut inodes = HashMap::new();
    for (number, found) in WalkDir::new(root).into_iter().enumerate() {
        let found = found?;
        let path = found.path();
        let status = found.metadata()?;
        let first = if status.nlink() > 1 {
            *inodes.entry(status.ino()).or_insert(number)
        } else {
            number
        };
        let file = (status.is_file() && first == number)
            .then(|| File::open(path))
            .transpose()?;
        let kind = match &file {
            Some(file) => Kind::File {
                size: status.len(),
                pieces: pieces(file)?,
            },
            None if first != number => Kind::HardLink(first),
            None if status.is_dir() => Kind::Directory,
            None if status.is_symlink() => {
                Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec())
            }
            None => Kind::Special {
                device: status.rdev(),
            },
        };
        let entry = describe(&found, &status, kind)?;
        out.write_all(&[serde_json::to_vec(&entry)?, b"\n".to_vec()].concat())?;
        if let (Some(file), Kind::File { pieces, .. }) = (file, &entry.kind) {
            for &(offset, length) in pieces {
                (&file).seek(io::SeekFrom::Start(offset))?;
                copy_exactly(&file, out, length)?;
            }
        }
    }
    out.write_all(b"null\n")
}

fn describe(found: &walkdir::DirEntry, status: &Metadata, kind: Kind) -> io::Result<Entry> {
    let value = |name| {
        Ok(xattr::get(found.path(), &name)?
            .map(|value| (std::ffi::OsString::into_vec(name), value)))
    };
    Ok(Entry {
        depth: found.depth(),
        name: found.file_name().as_bytes().into(),
        kind,
        mode: status.mode(),
        owner: (status.uid(), status.gid()),
        accessed: (status.atime(), status.atime_nsec()),
        modified: (status.mtime(), status.mtime_nsec()),
        xattrs: xattr::list(found.path())?
            .filter_map(|name| value(name).transpose())
            .collect::<io::Result<_>>()?,
    })
}

fn pieces(file: &File) -> io::Result<Vec<(u64, u64)>> {
    let mut pieces = Vec::new();
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return Ok(pieces),
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        pieces.push((start, end - start));
    }
}

/// Nothing may be at `root` yet.
pub fn unpack(mut input: impl BufRead, root: &Path) -> io::Result<()> {
    let malformed = |why| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("the archive of a snapshot's files {why}"),
        )
    };
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    if line != HEADER {
        return Err(malformed("is of an unknown version: upgrade aenv"));
    }
    // A directory gets its attributes once it is full.
    let mut open = Vec::<(PathBuf, Entry)>::new();
    let mut paths = Vec::<PathBuf>::new();
    loop {
        line.clear();
        input.read_until(b'\n', &mut line)?;
        let entry: Option<Entry> = serde_json::from_slice(&line)?;
        let depth = entry
            .as_ref()
            .map_or(0, |entry| entry.depth)
            .min(open.len());
        open.drain(depth..)
            .rev()
            .try_for_each(|(path, entry)| set_attributes(&path, &entry))?;
        let Some(entry) = entry else { return Ok(()) };
        let path = match open.last() {
            None if paths.is_empty() && matches!(entry.kind, Kind::Directory) => root.to_owned(),
            Some((parent, _)) if !entry.name.contains(&b'/') => {
                parent.join(OsStr::from_bytes(&entry.name))
            }
            _ => return Err(malformed("names something outside its root")),
        };
        paths.push(path.clone());
        match &entry.kind {
            Kind::Directory => {
                fs::create_dir(&path)?;
                open.push((path, entry));
                continue;
            }
            Kind::HardLink(first) => {
                fs::hard_link(
                    paths
                        .get(*first)
                        .ok_or_else(|| malformed("links to nothing"))?,
                    &path,
                )?;
                continue;
            }
            Kind::File { size, pieces } => {
                let mut file = File::create_new(&path)?;
                for &(offset, length) in pieces {
                    file.seek(io::SeekFrom::Start(offset))?;
                    copy_exactly(&mut input, &mut file, length)?;
                }
                file.set_len(*size)?;
            }
            Kind::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(target), &path)?,
            Kind::Special { device } => rustix::fs::mknodat(
                CWD,
                &path,
                FileType::from_raw_mode(entry.mode),
                Mode::empty(),
                *device,
            )?,
        }
        set_attributes(&path, &entry)?;
    }
}

/// A change of owner clears the set-id bits and capabilities, so it comes first.
fn set_attributes(path: &Path, entry: &Entry) -> io::Result<()> {
    std::os::unix::fs::lchown(path, Some(entry.owner.0), Some(entry.owner.1))?;
    if !matches!(entry.kind, Kind::Symlink(_)) {
        fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
    }
    for (name, value) in &entry.xattrs {
        xattr::set(path, OsStr::from_bytes(name), value)?;
    }
    let time = |(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec };
    let times = Timestamps {
        last_access: time(entry.accessed),
        last_modification: time(entry.modified),
    };
    Ok(rustix::fs::utimensat(
        CWD,
        path,
        &times,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

fn copy_exactly(from: impl Read, to: &mut (impl Write + ?Sized), length: u64) -> io::Result<()> {
    let copied = io::copy(&mut from.take(length), to)?;
    if copied == length {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_cut_or_leads_outside_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("source");
        let mut stream = Vec::new();
        fs::create_dir(&source).unwrap();
        fs::write(source.join("abcd"), "data").unwrap();
        pack(&source, &mut stream).unwrap();
        let unpacked = |stream: &[u8], name: &str| unpack(stream, &folder.path().join(name));
        unpacked(&stream, "whole").unwrap();
        assert_eq!(fs::read(folder.path().join("whole/abcd")).unwrap(), b"data");

        for length in 0..stream.len() - 1 {
            assert!(
                unpacked(&stream[..length], &length.to_string()).is_err(),
                "{length}"
            );
        }
        let json = |name: &str| serde_json::to_string(name.as_bytes()).unwrap();
        for (number, name) in ["../escaped", "..", ".", ""].into_iter().enumerate() {
            let wayward = String::from_utf8_lossy(&stream).replace(&json("abcd"), &json(name));
            assert!(
                unpacked(wayward.as_bytes(), &format!("wayward{number}")).is_err(),
                "{name}"
            );
        }
        assert!(!folder.path().join("escaped").exists());
    }
}
