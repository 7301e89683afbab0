//! Writing directory trees through to the disk.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use walkdir::WalkDir;

/// Past this many files, one sync of the filesystem is quicker, although it also waits for everybody else's writes.
const MOST_FILES: usize = 512;

/// Syncs trees that are on one filesystem and no longer change, and their names.
pub fn sync_trees(trees: &[PathBuf]) -> io::Result<()> {
    let Some(parent) = trees.first().and_then(|tree| tree.parent()) else {
        return Ok(());
    };
    // A link, a pipe or a device is never opened: syncing its directory covers it.
    let is_plain =
        |entry: &walkdir::DirEntry| entry.file_type().is_file() || entry.file_type().is_dir();
    let entries = trees
        .iter()
        .flat_map(|tree| WalkDir::new(tree).into_iter().filter_entry(is_plain));
    match entries.take(MOST_FILES + 1).collect::<Result<Vec<_>, _>>() {
        Ok(entries) if entries.len() <= MOST_FILES => {
            let paths = entries.iter().map(walkdir::DirEntry::path);
            paths
                .chain([parent])
                .try_for_each(|path| File::open(path)?.sync_all())
        }
        // A guest can also nest directories deeper than a path may be long.
        _ => Ok(rustix::fs::syncfs(File::open(parent)?)?),
    }
}
