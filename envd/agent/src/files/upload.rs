//! `POST /files`.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Waker};

use aenv_wire::filesystem::Uploaded;
use flate2::read::MultiGzDecoder;
use hyper::body::Incoming;
use xattr::FileExt;

use super::entry::{self, METADATA_PREFIX};
use super::filename::Escaping;
use super::make_parents;
use crate::blocking::{self, CHUNK};
use crate::error::{Context, Failure, Result};
use crate::http::{self, Head, Response};
use crate::users::User;

/// A multipart body that goes on this long without yielding anything has no boundary where it should.
const MAX_PART_HEADER: usize = 4 * CHUNK;

struct Upload {
    user: User,
    path: Option<String>,
    metadata: BTreeMap<String, String>,
}

pub async fn upload(head: &Head, user: Result<User>, body: Incoming) -> Result<Response> {
    let path = http::query(head, "path").filter(|path| !path.is_empty());
    let content_type = http::header(head, "content-type")
        .unwrap_or_default()
        .to_owned();
    let encoding = http::header(head, "content-encoding")
        .unwrap_or("identity")
        .to_ascii_lowercase();
    let metadata = head.headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix("x-metadata-")?;
        Some((
            key.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into_owned(),
        ))
    });
    let metadata = metadata.collect();

    let files = blocking::consume(body, move |body| {
        let upload = Upload {
            user: user?,
            path,
            metadata,
        };
        let body: Box<dyn Read + Send> = match encoding.as_str() {
            "identity" => Box::new(body),
            "gzip" => Box::new(MultiGzDecoder::new(body)),
            other => {
                return Err(Failure::invalid(format!(
                    "cannot read Content-Encoding {other}: use gzip or none"
                )));
            }
        };
        if content_type.starts_with("multipart/") {
            upload.parts(&content_type, body)
        } else {
            upload.raw(body)
        }
    });
    Ok(http::json(&files.await?))
}

impl Upload {
    fn raw(&self, body: impl Read) -> Result<Vec<Uploaded>> {
        let (mut file, path) = self.create(self.path.as_deref())?;
        io::copy(&mut BufReader::with_capacity(CHUNK, body), &mut file).on("write", &path)?;
        Ok(vec![self.describe(&path)])
    }

    fn parts(&self, content_type: &str, mut body: impl Read + Send) -> Result<Vec<Uploaded>> {
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        let escaping = Escaping::of_boundary(&boundary);
        // multer buffers for as long as its input is ready, so it gets a chunk only once it has asked for one.
        let wants_chunk = AtomicBool::new(false);
        let chunks = futures_util::stream::poll_fn(|_| {
            if !wants_chunk.load(Ordering::Relaxed) {
                return Poll::Pending;
            }
            wants_chunk.store(false, Ordering::Relaxed);
            let mut chunk = Vec::with_capacity(CHUNK);
            let read = body.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
            Poll::Ready(read.map(|length| (length > 0).then_some(chunk)).transpose())
        });
        let mut parts = multer::Multipart::new(chunks, boundary);
        let mut files = Vec::new();
        while let Some(mut part) = drive(parts.next_field(), &wants_chunk)? {
            if part.name() != Some("file") {
                while drive(part.chunk(), &wants_chunk)?.is_some() {}
                continue;
            }
            if self.path.is_some() && !files.is_empty() {
                return Err(Failure::invalid(
                    "an upload of several files takes their paths from the parts' filenames",
                ));
            }
            let disposition = part
                .headers()
                .get("content-disposition")
                .map(|value| value.as_bytes());
            let quoted =
                disposition.and_then(|value| escaping.filename(str::from_utf8(value).ok()?));
            let named = quoted.or_else(|| part.file_name().map(str::to_owned));
            let (mut file, path) = self.create(self.path.as_deref().or(named.as_deref()))?;
            while let Some(chunk) = drive(part.chunk(), &wants_chunk)? {
                file.write_all(&chunk).on("write", &path)?;
            }
            files.push(self.describe(&path));
        }
        if files.is_empty() {
            Err(Failure::invalid("the upload has no part named file"))
        } else {
            Ok(files)
        }
    }

    /// An existing file is written in place, and keeps its owner and mode.
    fn create(&self, path: Option<&str>) -> Result<(File, PathBuf)> {
        let path = path
            .filter(|path| !path.is_empty())
            .ok_or_else(|| Failure::invalid("the upload needs a path"))?;
        let path = self.user.resolve(path);
        make_parents(&path, &self.user)?;
        let mut options = OpenOptions::new();
        options
            .write(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let file = match options.clone().truncate(true).open(&path) {
            // This also makes the file that a link points to.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let created = options.create(true).truncate(true).open(&path);
                created.and_then(|file| {
                    fchown(&file, Some(self.user.uid), Some(self.user.gid)).map(|()| file)
                })
            }
            existing => existing,
        };
        let file = file.on("write", &path)?;
        self.set_metadata(&file)
            .on("store the metadata of", &path)?;
        Ok((file, path))
    }

    fn set_metadata(&self, file: &File) -> io::Result<()> {
        for name in file.list_xattr().into_iter().flatten() {
            if name
                .as_encoded_bytes()
                .starts_with(METADATA_PREFIX.as_bytes())
            {
                file.remove_xattr(name)?;
            }
        }
        self.metadata.iter().try_for_each(|(key, value)| {
            file.set_xattr(format!("{METADATA_PREFIX}{key}"), value.as_bytes())
        })
    }

    fn describe(&self, path: &Path) -> Uploaded {
        let name = entry::name(path);
        let path = path.to_string_lossy().into_owned();
        Uploaded {
            name,
            kind: "file".into(),
            path,
            metadata: self.metadata.clone(),
        }
    }
}

/// Runs one of multer's futures on this thread, allowing it one more chunk each time that it stalls.
fn drive<T>(
    future: impl Future<Output = multer::Result<T>>,
    wants_chunk: &AtomicBool,
) -> Result<T> {
    let mut future = pin!(future);
    for _ in 0..=MAX_PART_HEADER / CHUNK {
        match future
            .as_mut()
            .poll(&mut task::Context::from_waker(Waker::noop()))
        {
            Poll::Ready(result) => return result.map_err(malformed),
            Poll::Pending => wants_chunk.store(true, Ordering::Relaxed),
        }
    }
    Err(malformed("a boundary is missing"))
}

fn malformed(why: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("malformed multipart upload: {why}"))
}
