//! Checks of what this crate stores in files: uploaded inputs, which are named by their digests, and what jobs
//! collected, which has its digest beside it. Each is read before this process first uses it, and again if it changes.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_control::{Entry, Kind};
use aenv_model::Project;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::digest::Hasher;
use crate::results::Run;
use crate::wire::ChildResult;
use crate::{Digest, Error, Graph, Result};

/// Forgetting only costs another reading.
const MOST_REMEMBERED: usize = 200_000;
const MISMATCH: &str = "does not match its checksum";

/// What `aenv verify` found.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Verified {
    /// How many layers, parts, inputs and results were read.
    pub checked: usize,
    pub damaged: Vec<Damaged>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Damaged {
    pub path: String,
    /// What follows the path in a sentence.
    pub problem: String,
    /// The templates, snapshots, pools and jobs that stand on it, as `project/name`.
    pub names: Vec<String>,
    pub sandboxes: Vec<String>,
}

/// A file's inode, length and time of change.
type Stamp = (u64, u64, i64, i64);

#[derive(Default)]
pub(crate) struct Checks {
    whole: Mutex<HashMap<PathBuf, Stamp>>,
    /// Archives of results.
    damaged: Mutex<HashSet<PathBuf>>,
}

fn stamp(path: &Path) -> io::Result<Stamp> {
    fs::metadata(path).map(|status| {
        (
            status.ino(),
            status.len(),
            status.mtime(),
            status.mtime_nsec(),
        )
    })
}

fn digest_of(path: &Path) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    io::copy(
        &mut io::BufReader::with_capacity(256 << 10, File::open(path)?),
        &mut hasher,
    )?;
    Ok(hasher.finish())
}

fn digest_path(archive: &Path) -> PathBuf {
    archive.with_extension("sha256")
}

/// Every call blocks.
impl Checks {
    /// For a file that this process has just written or read.
    pub fn trust(&self, path: &Path) {
        let Ok(stamp) = stamp(path) else { return };
        let mut whole = self.whole.lock();
        if whole.len() >= MOST_REMEMBERED {
            whole.clear();
        }
        whole.insert(path.to_owned(), stamp);
    }

    fn matches(&self, path: &Path, expected: Digest) -> io::Result<bool> {
        let now = stamp(path)?;
        if self.whole.lock().get(path) == Some(&now) {
            return Ok(true);
        }
        let is_whole = digest_of(path)? == expected;
        if is_whole {
            self.trust(path);
        }
        Ok(is_whole)
    }

    /// A damaged input is removed, so that the next apply sends it again. Says whether this one was.
    pub fn discard_if_damaged(&self, blob: &Path) -> bool {
        let digest = blob
            .file_name()
            .and_then(|name| name.to_str()?.parse().ok());
        let is_damaged =
            digest.is_some_and(|digest| matches!(self.matches(blob, digest), Ok(false)));
        if is_damaged {
            tracing::warn!(
                "{} {MISMATCH}, and is removed: the next apply sends it again",
                blob.display()
            );
            let _ = fs::remove_file(blob);
        }
        is_damaged
    }

    /// Gives an archive of results its digest.
    fn seal(&self, archive: &Path) -> io::Result<()> {
        fs::write(digest_path(archive), digest_of(archive)?.to_string())?;
        self.trust(archive);
        self.damaged.lock().remove(archive);
        Ok(())
    }

    /// What is wrong with an archive of results. One that aenv 0.1.0 stored gets its digest now.
    fn problem_of(&self, archive: &Path) -> io::Result<Option<&'static str>> {
        let expected = fs::read_to_string(digest_path(archive))
            .ok()
            .and_then(|text| text.parse().ok());
        let problem = match expected {
            _ if !archive.exists() => Some("is missing"),
            Some(expected) => (!self.matches(archive, expected)?).then_some(MISMATCH),
            None => {
                let _ = self.seal(archive);
                None
            }
        };
        let mut damaged = self.damaged.lock();
        if problem.is_some() {
            damaged.insert(archive.to_owned());
        } else {
            damaged.remove(archive);
        }
        Ok(problem)
    }
}

impl Run<'_> {
    /// A child that is not whole is run again.
    pub fn is_whole(self, index: u32) -> bool {
        !self
            .graph
            .control()
            .snapshots
            .holds_damaged(&self.holder(index))
            && !self
                .graph
                .0
                .checks
                .damaged
                .lock()
                .contains(&self.archive(index))
    }

    pub async fn seal_archive(self, index: u32) -> Result<()> {
        let graph = self.graph.clone();
        let archive = self.archive(index);
        Ok(spawn_blocking(move || graph.0.checks.seal(&archive)).await??)
    }

    /// Gives how many archives there are, and those that are damaged.
    async fn damaged_archives(self) -> Result<(usize, Vec<(PathBuf, &'static str)>)> {
        let with_files =
            |result: ChildResult| (!result.files.is_empty()).then(|| self.archive(result.index));
        let archives: Vec<_> = self
            .results()
            .await?
            .into_iter()
            .filter_map(with_files)
            .collect();
        let graph = self.graph.clone();
        let check = move || {
            let count = archives.len();
            let mut damaged = Vec::new();
            for archive in archives {
                damaged.extend(
                    graph
                        .0
                        .checks
                        .problem_of(&archive)?
                        .map(|problem| (archive, problem)),
                );
            }
            io::Result::Ok((count, damaged))
        };
        Ok(spawn_blocking(check).await??)
    }

    pub async fn check_archives(self) -> Result<()> {
        let Some((archive, problem)) = self.damaged_archives().await?.1.pop() else {
            return Ok(());
        };
        let name = self.name;
        let archive = archive.display();
        let advice = "`aenv apply` runs that child again";
        Err(Error::internal(format!(
            "what {name:?} collected is damaged: {archive} {problem}. {advice}"
        )))
    }
}

impl Graph {
    /// By what is known so far. A run that has been dropped has lost its digests too.
    pub(crate) fn damaged_names(&self, project: &Project) -> HashSet<String> {
        let archives = self.0.checks.damaged.lock().clone();
        let has_damaged_child = |job: &str| {
            let holders = self.control().snapshots.children(project, job);
            holders
                .iter()
                .any(|holder| self.control().snapshots.holds_damaged(holder))
                || archives.iter().any(|it| {
                    it.starts_with(self.results_folder(project, job)) && digest_path(it).exists()
                })
        };
        let is_damaged = |entry: &Entry| match entry.definition.kind {
            Kind::Fork => has_damaged_child(entry.name()),
            _ => entry
                .declared_target()
                .is_some_and(|target| self.control().snapshots.is_damaged(&target.snapshot)),
        };
        let entries = self.control().names.list(project);
        entries
            .iter()
            .filter(|entry| is_damaged(entry))
            .map(|entry| entry.name().to_owned())
            .collect()
    }

    /// Removes those of these inputs that are damaged.
    pub(crate) async fn check_blobs(&self, project: &Project, digests: Vec<Digest>) -> Result<()> {
        let graph = self.clone();
        let project = project.to_owned();
        let check = move || {
            for blob in digests
                .into_iter()
                .filter_map(|digest| graph.0.blobs.path(&project, digest).ok())
            {
                graph.0.checks.discard_if_damaged(&blob);
            }
        };
        Ok(spawn_blocking(check).await?)
    }

    /// Reads all that the home stores. What it finds, the next apply makes again.
    pub async fn verify(&self) -> Result<Verified> {
        let control = self.control();
        let of_node = control.snapshots.verify().await?;
        self.0.checks.whole.lock().clear();
        let mut verified = self.verify_blobs().await?;
        verified.checked += of_node.checked;

        let projects = control.names.projects();
        for damage in of_node.damage {
            let mut names = Vec::new();
            for project in &projects {
                let own = damage
                    .snapshots
                    .iter()
                    .flat_map(|snapshot| control.names.of_snapshot(project, snapshot));
                names.extend(own.map(|entry| format!("{project}/{}", entry.name())));
            }
            names.sort();
            names.dedup();
            let sandboxes = damage
                .sandboxes
                .iter()
                .filter(|id| control.sandboxes.find(id).is_some());
            let sandboxes = sandboxes.map(ToString::to_string).collect();
            verified.damaged.push(Damaged {
                path: damage.path,
                problem: damage.problem,
                names,
                sandboxes,
            });
        }
        for project in &projects {
            let mut forks = control.names.list(project);
            forks.retain(|entry| entry.definition.kind == Kind::Fork);
            for entry in forks {
                let Ok((run, _)) = self.job(project, entry.name()) else {
                    continue;
                };
                let (count, damaged) = run.damaged_archives().await?;
                verified.checked += count;
                for (archive, problem) in damaged {
                    let path = archive.display().to_string();
                    let names = vec![format!("{project}/{}", entry.name())];
                    verified.damaged.push(Damaged {
                        path,
                        problem: problem.into(),
                        names,
                        sandboxes: Vec::new(),
                    });
                }
            }
        }
        verified.damaged.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(verified)
    }

    async fn verify_blobs(&self) -> Result<Verified> {
        let graph = self.clone();
        let verify = move || {
            let mut verified = Verified::default();
            let entries = |folder: PathBuf| {
                fs::read_dir(folder)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|it| it.path())
            };
            for blob in entries(graph.0.scratch.with_file_name("blobs")).flat_map(entries) {
                verified.checked += 1;
                if graph.0.checks.discard_if_damaged(&blob) {
                    let problem = format!("{MISMATCH}, and was removed");
                    verified.damaged.push(Damaged {
                        path: blob.display().to_string(),
                        problem,
                        ..Damaged::default()
                    });
                }
            }
            verified
        };
        Ok(spawn_blocking(verify).await?)
    }
}
