//! `GET /files`.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use aenv_wire::route::header;

use crate::blocking::{self, CHUNK};
use crate::error::{Code, Context, Failure, Result};
use crate::http::{self, Head, Response};
use crate::users::User;

const CONTENT_TYPE: &str = "application/octet-stream";

/// Files in `/proc` and `/sys` misstate their size, as 0 or a page, so files that claim to be small are read first.
const SMALL: u64 = 64 << 10;

enum Content {
    Whole(Vec<u8>),
    Sized(File),
    /// It has begun with these bytes, and nobody knows where it ends.
    Unsized(Vec<u8>, File),
}

pub async fn download(head: &Head, user: User) -> Result<Response> {
    let path =
        http::query(head, "path").ok_or_else(|| Failure::invalid("the query needs a path"))?;
    let path = user.resolve(&path);
    let (content, metadata) = blocking::run(move || open(&path)).await?;
    let id = file_id(&metadata);
    if http::header(head, header::FILE_ID).is_some_and(|expected| expected != id) {
        return Err(Failure::new(
            Code::FailedPrecondition,
            "the file was replaced during its download",
        ));
    }

    let size = if let Content::Whole(bytes) = &content {
        bytes.len() as u64
    } else {
        metadata.len()
    };
    let asked = http::header(head, "range").and_then(|range| parse_range(range, size));
    let range = asked.clone().unwrap_or(0..size);
    let status = if asked.is_some() { 206 } else { 200 };
    let mut response = match content {
        Content::Unsized(start, file) => {
            let body = blocking::produce(move |body| copy(start.chain(file), body).map(drop))?;
            return Ok(http::respond(200, CONTENT_TYPE, body));
        }
        _ if asked.is_some() && range.is_empty() => {
            let mut response = http::respond(416, CONTENT_TYPE, http::whole(""));
            http::set_header(&mut response, "content-range", format!("bytes */{size}"));
            return Ok(response);
        }
        Content::Whole(bytes) => {
            let bytes = bytes::Bytes::from(bytes).slice(range.start as usize..range.end as usize);
            http::respond(status, CONTENT_TYPE, http::whole(bytes))
        }
        Content::Sized(mut file) => {
            let start = range.start;
            let length = range.end - range.start;
            let body = blocking::produce(move |body| {
                file.seek(SeekFrom::Start(start))?;
                let copied = copy(file.take(length), body)?;
                if copied < length {
                    Err(io::ErrorKind::UnexpectedEof.into())
                } else {
                    Ok(())
                }
            })?;
            let mut response = http::respond(status, CONTENT_TYPE, body);
            http::set_header(&mut response, "content-length", length);
            http::set_header(&mut response, header::FILE_ID, id);
            response
        }
    };
    http::set_header(&mut response, "accept-ranges", "bytes");
    if asked.is_some() {
        http::set_header(
            &mut response,
            "content-range",
            format!("bytes {}-{}/{size}", range.start, range.end - 1),
        );
    }
    Ok(response)
}

fn copy(from: impl Read, to: &mut impl io::Write) -> io::Result<u64> {
    io::copy(&mut BufReader::with_capacity(CHUNK, from), to)
}

fn open(path: &Path) -> Result<(Content, Metadata)> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .on("open", path)?;
    let metadata = file.metadata().on("read", path)?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() {
            "a directory"
        } else {
            "not a regular file"
        };
        return Err(Failure::invalid(format!("{} is {kind}", path.display())));
    }
    if metadata.len() > SMALL {
        return Ok((Content::Sized(file), metadata));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    let read = (&file)
        .take(CHUNK as u64)
        .read_to_end(&mut bytes)
        .on("read", path)?;
    Ok((
        if read < CHUNK {
            Content::Whole(bytes)
        } else {
            Content::Unsized(bytes, file)
        },
        metadata,
    ))
}

/// Inode numbers are reused at once, so the time of creation is part of it.
fn file_id(metadata: &Metadata) -> String {
    let created = metadata
        .created()
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .unwrap_or_default();
    format!("{}-{}", metadata.ino(), created.as_nanos())
}

/// One range of bytes, empty if it lies beyond the file. Anything else is ignored, as HTTP allows.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            Some(first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size))
        }
    }
}
