//! Files as people save them, turned into UTF-8 with `\n` for every line break.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file's decoded text. Every span counts bytes of this.
#[derive(Clone, Debug)]
pub(crate) struct SourceFile {
    pub path: PathBuf,
    pub text: Arc<String>,
}

impl SourceFile {
    pub fn read(path: &Path, limit: u64) -> Result<Self, String> {
        let text = read_bytes(path, limit).and_then(|bytes| decode(&bytes));
        let text = text.map_err(|why| format!("cannot read {}: {why}", display_path(path)))?;
        Ok(Self {
            path: path.to_owned(),
            text: Arc::new(text),
        })
    }

    pub fn new(path: &Path, text: &str) -> Self {
        Self {
            path: path.to_owned(),
            text: Arc::new(normalise(text.to_owned())),
        }
    }
}

/// Relative to the working directory, where the path lies within it.
pub(crate) fn display_path(path: &Path) -> String {
    let here = std::env::current_dir()
        .ok()
        .filter(|here| here.parent().is_some());
    let short = here
        .and_then(|here| path.strip_prefix(here).ok())
        .filter(|short| !short.as_os_str().is_empty());
    short
        .unwrap_or(path)
        .to_string_lossy()
        .replace(char::is_control, "�")
}

pub(crate) fn describe_io_error(error: &std::io::Error) -> String {
    match error.kind() {
        std::io::ErrorKind::NotFound => "it does not exist".to_owned(),
        _ => error.to_string(),
    }
}

fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    // Looked at before it is opened, because opening a pipe can wait for ever.
    let metadata = path.metadata().map_err(|error| describe_io_error(&error))?;
    if !metadata.is_file() {
        return Err(if metadata.is_dir() {
            "it is a folder"
        } else {
            "it is not a regular file"
        }
        .to_owned());
    }
    let too_large = || format!("it is larger than the limit of {} MiB", limit >> 20);
    if metadata.len() > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    std::fs::File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| describe_io_error(&error))?;
    if bytes.len() as u64 > limit {
        Err(too_large())
    } else {
        Ok(bytes)
    }
}

/// UTF-8, unless a byte order mark says UTF-16.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        Err(describe_malformed(bytes))
    } else {
        Ok(normalise(text.into_owned()))
    }
}

fn describe_malformed(bytes: &[u8]) -> String {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let line = 1 + valid.matches('\n').count();
    format!(
        "line {line} is not UTF-8 (it holds the byte 0x{:02X}): save the file as UTF-8",
        bytes[valid.len()]
    )
}

fn normalise(mut text: String) -> String {
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text
    }
}
