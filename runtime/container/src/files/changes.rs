//! Copying only what changed in an upper since its last capture, as a layer that goes on top of that capture's.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::copy::{Copier, OPAQUE, REDIRECT, copy_attributes, has_attribute, names, whiteout};

/// File times advance by clock ticks, so a file changed this recently could change again and keep its time.
const CLOCK_TICK: Duration = Duration::from_millis(12);

/// An upper as it was at a capture.
#[derive(Default)]
pub struct Baseline {
    entries: HashMap<OsString, Entry>,
}

struct Entry {
    /// Inode numbers are reused at once, so the birth time is part of a file's identity.
    identity: (u64, Option<SystemTime>),
    /// Absent if it cannot be trusted to move when the file changes.
    changed: Option<SystemTime>,
    children: Option<Baseline>,
}

/// Writes the layer at `to` and returns the next baseline. With an empty baseline that is a full copy.
///
/// Returns `None`, leaving a partial copy, if only a full copy can be right. `mapped` are the paths of files that
/// processes can write to without touching their times.
pub fn copy_changes(
    upper: &Path,
    to: &Path,
    baseline: &Baseline,
    mapped: &HashSet<OsString>,
) -> Result<Option<Baseline>> {
    let mut walk = Walk {
        copier: Copier::default(),
        full: baseline.entries.is_empty(),
        latest: SystemTime::UNIX_EPOCH,
        mapped: mapped.iter().filter_map(|path| inode_beneath(upper, Path::new(path))).collect(),
    };
    fs::create_dir(to)?;
    let next = walk.directory(upper, to, baseline)?;
    copy_attributes(upper, &fs::metadata(upper)?, to)?;
    // The guest is still stopped. Whatever it does next must get a later time than any that was seen.
    std::thread::sleep(CLOCK_TICK.saturating_sub(walk.latest.elapsed().unwrap_or_default()));
    Ok(next)
}

/// The paths, in the guest, of the files that these processes share and may write through memory.
pub fn mapped_for_writing(processes: &[i32]) -> HashSet<OsString> {
    let mut paths = HashSet::new();
    for pid in processes {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        for line in maps.split(|byte| *byte == b'\n') {
            let shared = line.split(|byte| *byte == b' ').nth(1).is_some_and(|mode| mode.ends_with(b"s"));
            if let (true, Some(start)) = (shared, line.iter().position(|byte| *byte == b'/')) {
                paths.insert(std::os::unix::ffi::OsStringExt::from_vec(line[start..].to_vec()));
            }
        }
    }
    paths
}

/// Only a number is read, so it does no harm if a link leads elsewhere.
fn inode_beneath(upper: &Path, guest_path: &Path) -> Option<u64> {
    Some(fs::symlink_metadata(upper.join(guest_path.strip_prefix("/").ok()?)).ok()?.ino())
}

struct Walk {
    copier: Copier,
    full: bool,
    latest: SystemTime,
    mapped: HashSet<u64>,
}

impl Walk {
    /// `to` is made only if something goes into it.
    fn directory(&mut self, from: &Path, to: &Path, before: &Baseline) -> Result<Option<Baseline>> {
        let mut now = Baseline::default();
        for name in names(from)? {
            let (source, target) = (from.join(&name), to.join(&name));
            let status = fs::symlink_metadata(&source)?;
            let mut entry = self.entry(&status);
            let old = before.entries.get(&name);
            let same = old.filter(|old| old.identity == entry.identity);
            let untouched = same.is_some_and(|old| old.changed.is_some() && old.changed == Some(change_time(&status)));

            if status.is_dir() {
                let kept =
                    same.and_then(|old| old.children.as_ref()).filter(|_| entry.identity.1.is_some() || untouched);
                // A redirect names a path in the layers under the upper, and earlier captures now lie in between.
                // Without birth times, a changed directory cannot be told from a replaced one.
                let ambiguous = old.is_some() && entry.identity.1.is_none();
                if kept.is_none() && !self.full && (ambiguous || has_attribute(&source, REDIRECT)?) {
                    return Ok(None);
                }
                if !untouched {
                    fs::create_dir_all(&target)?;
                }
                let Some(children) = self.directory(&source, &target, kept.unwrap_or(&Baseline::default()))? else {
                    return Ok(None);
                };
                entry.children = Some(children);
                if target.exists() {
                    copy_attributes(&source, &status, &target)?;
                    if kept.is_some() {
                        // The earlier capture's copy carries these, and this one must merge with it.
                        for attribute in [OPAQUE, REDIRECT] {
                            let _ = xattr::remove(&target, attribute);
                        }
                    } else if old.is_some() {
                        xattr::set(&target, OPAQUE, b"y")?;
                    }
                }
            } else if !untouched {
                fs::create_dir_all(to)?;
                self.copier.leaf(&source, &status, &target)?;
            }
            now.entries.insert(name, entry);
        }
        for name in before.entries.keys().filter(|name| !now.entries.contains_key(*name)) {
            fs::create_dir_all(to)?;
            whiteout(&to.join(name))?;
        }
        Ok(Some(now))
    }

    fn entry(&mut self, status: &Metadata) -> Entry {
        let changed = change_time(status);
        self.latest = self.latest.max(changed);
        let changed = Some(changed).filter(|_| !self.mapped.contains(&status.ino()));
        Entry { identity: (status.ino(), status.created().ok()), changed, children: None }
    }
}

fn change_time(status: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(status.ctime().unsigned_abs(), status.ctime_nsec() as u32)
}
