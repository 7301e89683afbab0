//! The files that a pattern such as `data/**/train-*.parquet` stands for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use globset::Glob;

use crate::limits;
use crate::names::quote;
use crate::text::{describe_io_error, display_path};

pub(crate) const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The files below `base` that match, in order of name. `listed` gets each folder whose names decide that.
pub(crate) fn find(
    base: &Path,
    pattern: &str,
    listed: &mut BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>, String> {
    let mut walk = Walk { listed, seen: 0 };
    let mut found = BTreeSet::from([base.to_owned()]);
    for component in pattern.split('/').filter(|it| !it.is_empty()) {
        let mut next = BTreeSet::new();
        if component == "**" {
            let mut pending = Vec::from_iter(found);
            while let Some(folder) = pending.pop() {
                if next.insert(folder.clone()) {
                    // A link may lead back up.
                    let entries = walk.list(&folder, false)?.into_iter();
                    pending.extend(entries.filter(|path| path.is_dir() && !path.is_symlink()));
                }
            }
        } else {
            let matcher = Glob::new(component)
                .map_err(|error| format!("{} is not a pattern: {}", quote(pattern), error.kind()))?
                .compile_matcher();
            for folder in found {
                let entries = walk.list(&folder, component.starts_with('.'))?.into_iter();
                next.extend(
                    entries.filter(|path| matcher.is_match(path.file_name().unwrap_or_default())),
                );
            }
        }
        found = next;
    }
    Ok(found.into_iter().filter(|path| !path.is_dir()).collect())
}

struct Walk<'a> {
    listed: &'a mut BTreeSet<PathBuf>,
    seen: usize,
}

impl Walk<'_> {
    fn list(&mut self, folder: &Path, with_hidden: bool) -> Result<Vec<PathBuf>, String> {
        if folder.is_file() {
            return Ok(Vec::new());
        }
        self.listed.insert(folder.to_owned());
        let refuse = |error| {
            format!(
                "cannot list {}: {}",
                display_path(folder),
                describe_io_error(&error)
            )
        };
        let mut paths = Vec::new();
        for entry in folder.read_dir().map_err(refuse)? {
            let entry = entry.map_err(refuse)?;
            self.seen += 1;
            if self.seen > limits::ROWS {
                return Err(format!(
                    "this pattern looks at more names than the limit of {}",
                    limits::ROWS
                ));
            }
            if with_hidden || !entry.file_name().as_encoded_bytes().starts_with(b".") {
                paths.push(entry.path());
            }
        }
        Ok(paths)
    }
}
