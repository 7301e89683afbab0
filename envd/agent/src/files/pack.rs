//! `GET /aenv/archive`.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use aenv_wire::archive::Pack;
use tar::{Builder, Header};

use super::{archive_options, archive_path, children};
use crate::agent::Agent;
use crate::blocking::{self, CHUNK};
use crate::error::{Context, Result};
use crate::http::{self, Head, Response};
use crate::users::User;

pub async fn pack(agent: &Agent, head: &Head) -> Result<Response> {
    let options: Pack = archive_options(head)?;
    let path = archive_path(agent, options.workdir.as_deref(), &options.path)?;
    let name = PathBuf::from(path.file_name().unwrap_or(".".as_ref()));
    let reader = options
        .reader
        .as_deref()
        .map(|name| agent.user(Some(name)))
        .transpose()?;
    let finder = reader.clone();
    let find = move || {
        finder
            .iter()
            .try_for_each(read_as)
            .doing("take the user's rights")?;
        fs::canonicalize(&path).on("find", &path)
    };
    let root = blocking::run(find).await?;
    let body = blocking::produce(move |body| {
        reader.iter().try_for_each(read_as)?;
        let mut archive = Builder::new(BufWriter::with_capacity(CHUNK, body));
        let mut pending = vec![(root, name)];
        while let Some((path, name)) = pending.pop() {
            match add(&mut archive, &path, &name) {
                Ok(children) => pending.extend(children.into_iter().rev().map(|child| {
                    let name = name.join(child.file_name().unwrap_or_default());
                    (child, name)
                })),
                // It was deleted since its directory was listed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied && reader.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        archive.into_inner()?.flush()
    })?;
    Ok(http::respond(200, "application/x-tar", body))
}

/// For the rest of this thread's life. The C library's calls would change every thread.
fn read_as(user: &User) -> io::Result<()> {
    // SAFETY: the pointer and the count are those of one live list of `gid_t`s, and the other calls take plain numbers.
    unsafe {
        if libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        libc::setfsgid(user.gid);
        libc::setfsuid(user.uid);
    }
    Ok(())
}

/// Adds a file, a link or a directory, and returns the directory's children. Anything else is left out.
fn add(archive: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<Vec<PathBuf>> {
    let metadata = path.symlink_metadata()?;
    let mut header = header(&metadata);
    if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
        return children(path);
    }
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
    } else if metadata.is_file() {
        add_file(archive, header, File::open(path)?, name)?;
    }
    Ok(Vec::new())
}

fn add_file(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    file: File,
    name: &Path,
) -> io::Result<()> {
    // Files in `/proc` and `/sys` misstate their size, so the header waits for the first bytes.
    let mut start = Vec::new();
    let read = (&file).take(CHUNK as u64).read_to_end(&mut start)? as u64;
    let size = if read < CHUNK as u64 {
        read
    } else {
        header.size()?.max(read)
    };
    header.set_size(size);
    let mut content = start.as_slice().chain(file).take(size);
    archive.append_data(&mut header, name, &mut content)?;
    if content.limit() > 0 {
        Err(io::Error::other("a file shrank while it was read"))
    } else {
        Ok(())
    }
}

fn header(metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header
}
