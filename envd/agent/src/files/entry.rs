//! Describing a file.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_wire::filesystem::{Entry, FileType};
use chrono::{DateTime, SecondsFormat};

use crate::users::Accounts;

/// The extended attributes that hold a file's `metadata`.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// The last second of the year 9999, beyond which protobuf has no timestamps.
const LAST_TIMESTAMP: i64 = 253_402_300_799;

pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let target = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
    let effective = target.as_ref().unwrap_or(&own);
    let kind = match effective.mode() & libc::S_IFMT {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        _ => FileType::File,
    };
    let link = own
        .is_symlink()
        .then(|| fs::canonicalize(path).or_else(|_| fs::read_link(path)))
        .transpose()?;
    let modified = DateTime::from_timestamp(
        own.mtime().clamp(0, LAST_TIMESTAMP),
        own.mtime_nsec() as u32,
    );
    Ok(Entry {
        name: name(path),
        kind,
        path: path.to_string_lossy().into_owned(),
        size: own.len(),
        mode: effective.mode() & 0o777,
        permissions: permissions(&own),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_time: modified
            .unwrap_or_default()
            .to_rfc3339_opts(SecondsFormat::AutoSi, true),
        is_symlink: own.is_symlink(),
        symlink_target: link.map(|link| link.to_string_lossy().into_owned()),
        metadata: metadata(path),
    })
}

pub fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into_owned()
}

fn permissions(file: &Metadata) -> String {
    let kind = match file.mode() & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    };
    let bits = "rwxrwxrwx".char_indices().map(|(at, letter)| {
        if file.mode() & 0o400 >> at != 0 {
            letter
        } else {
            '-'
        }
    });
    std::iter::once(kind).chain(bits).collect()
}

fn metadata(path: &Path) -> BTreeMap<String, String> {
    let read = |name: std::ffi::OsString| {
        let key = name.to_str()?.strip_prefix(METADATA_PREFIX)?;
        Some((
            key.to_owned(),
            String::from_utf8_lossy(&xattr::get_deref(path, &name).ok()??).into_owned(),
        ))
    };
    xattr::list_deref(path)
        .into_iter()
        .flatten()
        .filter_map(read)
        .collect()
}
