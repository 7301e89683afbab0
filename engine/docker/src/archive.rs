//! `docker cp`: a container's files as tar streams.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_guest::{Client, Entry, Extract, FileType, Pack};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::{StreamExt, TryStreamExt, stream};
use http::{StatusCode, header};
use tokio::sync::OwnedMutexGuard;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::Front;
use crate::container::{Container, Status};
use crate::error::{Error, Result, if_found};
use crate::ports::Listeners;
use crate::request::{Query, Request, given};

const STAT_HEADER: &str = "x-docker-container-path-stat";
/// Bits of Go's `FileMode`.
const DIRECTORY: u32 = 1 << 31;
const SYMLINK: u32 = 1 << 27;

/// A way to a container's files. If it had exited, its sandbox is awake for as long as this lives.
struct Files {
    guest: Client,
    woken: Option<(Arc<Front>, Arc<Container>, OwnedMutexGuard<Listeners>)>,
}

impl Files {
    async fn of(front: &Arc<Front>, container: &Arc<Container>) -> Result<Self> {
        let this = front.clone();
        let container = container.clone();
        let open = async move {
            let lock = container.operations.clone().lock_owned().await;
            let status = container.status();
            let sandbox = match (status, container.sandbox()) {
                (Status::Removed, _) => return Err(container.gone()),
                (Status::Paused, _) => return Err(container.paused()),
                (Status::Running, Some(sandbox)) => sandbox,
                _ => this.wake(&container, &lock).await?,
            };
            Ok(Self {
                guest: this.server.guest(&sandbox),
                woken: (status == Status::Exited).then_some((this, container, lock)),
            })
        };
        front.finish(open).await
    }

    async fn stat(&self, container: &Container, path: &str) -> Result<Entry> {
        let id = &container.id;
        let missing =
            || Error::not_found(format!("Could not find the file {path} in container {id}"));
        if_found(self.guest.stat(path, None).await)?.ok_or_else(missing)
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        if let Some((front, container, lock)) = self.woken.take() {
            let operations = front.operations.clone();
            operations.spawn(async move { front.put_to_sleep(&container, &lock).await });
        }
    }
}

/// A relative one starts at the root.
fn path_of(query: &Query) -> Result<String> {
    let empty = || Error::invalid("bad parameter: path cannot be empty");
    let path = query.text("path").ok_or_else(empty)?;
    Ok(format!("/{}", path.trim_start_matches('/')))
}

/// `/dir/.` stands for what the folder holds.
fn names_contents(path: &str) -> bool {
    path.ends_with("/.")
}

fn stat_header(path: &str, entry: &Entry) -> [(&'static str, String); 1] {
    let mode = match entry.kind {
        _ if entry.is_symlink => SYMLINK | 0o777,
        FileType::Directory => DIRECTORY | entry.mode,
        _ => entry.mode,
    };
    let stat = serde_json::json!({
        "name": if names_contents(path) { "." } else { &entry.name },
        "size": entry.size,
        "mode": mode,
        "mtime": entry.modified_time,
        "linkTarget": entry.symlink_target.as_deref().unwrap_or_default(),
    });
    [(STAT_HEADER, STANDARD.encode(stat.to_string()))]
}

pub(crate) async fn stat(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    let path = path_of(query)?;
    let files = Files::of(front, &container).await?;
    let entry = files.stat(&container, &path).await?;
    Ok((stat_header(&path, &entry), ()).into_response())
}

pub(crate) async fn get(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    let path = path_of(query)?;
    let files = Files::of(front, &container).await?;
    let entry = files.stat(&container, &path).await?;
    let stat = stat_header(&path, &entry);
    let kind = [(header::CONTENT_TYPE, "application/x-tar")];
    if let Some(target) = &entry.symlink_target {
        return Ok((stat, kind, link_alone(&entry.name, target)?).into_response());
    }
    let pack = Pack {
        path: path.clone(),
        ..Pack::default()
    };
    let mut tar = files.guest.get_archive(&pack).await?;
    if names_contents(&path) {
        tar = under_dot(tar, Path::new(&path).file_name().is_some());
    }
    let chunks = tar.into_data_stream().inspect(move |_| {
        let _until_the_end = &files;
    });
    Ok((stat, kind, Body::from_stream(chunks)).into_response())
}

/// envd would follow the link, and Docker does not.
fn link_alone(name: &str, target: &str) -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Symlink);
    header.set_mode(0o777);
    header.set_size(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_link(&mut header, name, target)?;
    archive.into_inner()
}

pub(crate) fn blocking_reader(body: Body) -> impl Read + Send {
    let chunks = body.into_data_stream().map_err(io::Error::other);
    SyncIoBridge::new(StreamReader::new(chunks))
}

/// Names every entry from `./`, which Docker's command line replaces with its destination. The root has no top folder.
fn under_dot(tar: Body, has_top_folder: bool) -> Body {
    fn rename(from: impl Read, to: impl Write, skipped: usize) -> io::Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::new(to));
        for entry in tar::Archive::new(from).entries()? {
            let mut entry = entry?;
            let mut header = entry.header().clone();
            let inner: PathBuf = entry.path()?.components().skip(skipped).collect();
            // The builder would drop the `./` from a name, but leaves this alone.
            let path = Path::new(".").join(inner);
            archive.append_pax_extensions([("path", path.as_os_str().as_encoded_bytes())])?;
            match entry.link_name()?.map(|target| target.into_owned()) {
                Some(target) => archive.append_link(&mut header, "entry", target)?,
                None => archive.append_data(&mut header, "entry", &mut entry)?,
            }
        }
        archive.into_inner()?.flush()
    }
    let (writer, reader) = tokio::io::duplex(64 << 10);
    let from = blocking_reader(tar);
    let to = SyncIoBridge::new(writer);
    let renaming = tokio::task::spawn_blocking(move || rename(from, to, has_top_folder.into()));
    // A failure must not pass for the end of the archive.
    let outcome = async { renaming.await?.map(|()| bytes::Bytes::new()) };
    Body::from_stream(ReaderStream::new(reader).chain(stream::once(outcome)))
}

pub(crate) async fn put(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
    request: Request,
) -> Result<Response> {
    let path = path_of(query)?;
    let files = Files::of(front, &container).await?;
    if files.stat(&container, &path).await?.kind != FileType::Directory {
        return Err(Error::invalid("extraction point is not a directory"));
    }
    let user = container.record().config.user;
    let owner = given(&user).filter(|_| query.flag("copyUIDGID"));
    let extract = Extract {
        destination: format!("{path}/"),
        keeps_owners: owner.is_none(),
        owner: Some(owner.unwrap_or("0").to_owned()),
        ..Extract::default()
    };
    let tar = request.into_body();
    files.guest.put_archive(&extract, tar).await?;
    Ok(StatusCode::OK.into_response())
}
