//! Waits for a change to what a load read.
//!
//! Folders are watched rather than files, since an editor that saves by rename puts a new file in the old one's place.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_dsl::Watched;
use anyhow::{Result, anyhow};
use notify::{Event, RecursiveMode, Watcher};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

/// A save is several events, and a checkout many: they count as one change once they pause for this long.
const QUIET: Duration = Duration::from_millis(100);
/// A file that is written all the time must not hold every other change back.
const LONGEST_BURST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// Somewhere in a folder, perhaps to a file that is not copied.
    InFolder,
    /// To a file that the load names.
    ToFile,
}

pub struct Changes {
    sender: mpsc::UnboundedSender<Change>,
    receiver: mpsc::UnboundedReceiver<Change>,
    watcher: Option<notify::RecommendedWatcher>,
}

impl Changes {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            sender,
            receiver,
            watcher: None,
        }
    }

    /// Replaces what is watched, with no gap between the old and the new.
    pub fn watch(&mut self, watched: &Watched) -> Result<()> {
        let mut watched = watched.clone();
        let links = watched.files.iter().filter(|file| file.is_symlink());
        let targets: Vec<PathBuf> = links.filter_map(|link| link.canonicalize().ok()).collect();
        watched.files.extend(targets);

        let within_tree = |path: &Path| {
            path.ancestors()
                .any(|ancestor| watched.trees.contains(ancestor))
        };
        let trees = watched
            .trees
            .iter()
            .filter(|tree| !tree.parent().is_some_and(within_tree));
        let everything = watched
            .files
            .iter()
            .chain(&watched.trees)
            .chain(&watched.listings);
        // The two nearest folders that exist, so that a folder that is itself replaced is noticed.
        let parents = everything.flat_map(|path| {
            path.ancestors()
                .skip(1)
                .filter(|folder| folder.is_dir())
                .take(2)
        });
        let folders = parents.chain(watched.listings.iter().map(PathBuf::as_path));
        let folders: BTreeSet<&Path> = folders.filter(|folder| !within_tree(folder)).collect();

        let sender = self.sender.clone();
        let filter = watched.clone();
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            // After an error or an overflow, anything may have changed.
            let change = match event {
                Ok(event) if event.kind.is_access() => None,
                Ok(event) if !event.need_rescan() => event
                    .paths
                    .iter()
                    .filter_map(|it| classify(&filter, it))
                    .max(),
                _ => Some(Change::InFolder),
            };
            if let Some(change) = change {
                let _ = sender.send(change);
            }
        })?;
        let recursive = trees.map(|tree| (tree.as_path(), RecursiveMode::Recursive));
        for (path, mode) in recursive.chain(
            folders
                .into_iter()
                .map(|folder| (folder, RecursiveMode::NonRecursive)),
        ) {
            // Any other failure means that it is gone or unreadable, which the load reports.
            if let Err(notify::Error {
                kind: notify::ErrorKind::MaxFilesWatch,
                ..
            }) = watcher.watch(path, mode)
            {
                return Err(anyhow!(
                    "cannot watch {}: raise the sysctl fs.inotify.max_user_watches",
                    path.display()
                ));
            }
        }
        self.watcher = Some(watcher);
        Ok(())
    }

    pub async fn next(&mut self) -> Change {
        let mut change = self.receiver.recv().await.unwrap_or(Change::InFolder);
        let deadline = Instant::now() + LONGEST_BURST;
        while Instant::now() < deadline
            && let Ok(Ok(Some(another))) =
                timeout_at(deadline, timeout(QUIET, self.receiver.recv())).await
        {
            change = change.max(another);
        }
        change
    }
}

fn classify(watched: &Watched, path: &Path) -> Option<Change> {
    if watched.files.contains(path) {
        return Some(Change::ToFile);
    }
    let holds_one = |set: &BTreeSet<PathBuf>| {
        set.range(path.to_owned()..)
            .next()
            .is_some_and(|it| it.starts_with(path))
    };
    let matters = path
        .ancestors()
        .any(|ancestor| watched.trees.contains(ancestor))
        || path
            .parent()
            .is_some_and(|parent| watched.listings.contains(parent))
        || [&watched.files, &watched.trees, &watched.listings]
            .into_iter()
            .any(holds_one);
    matters.then_some(Change::InFolder)
}
