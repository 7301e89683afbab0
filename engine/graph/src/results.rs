//! What the children of jobs left: a record each, a snapshot if it may be picked, and the files that were collected.

use std::collections::HashSet;
use std::path::PathBuf;

use aenv_control::{Holder, SnapshotRef};
use aenv_dsl::Pick;
use aenv_model::Project;
use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::blobs::{folder_name, ignore_absent};
use crate::declaration::Declaration;
use crate::plan::Keys;
use crate::recipe::Origin;
use crate::records::Space;
use crate::wire::{ChildResult, JobResults};
use crate::{Digest, Error, Graph, Result};

/// The two empty blocks that end a tar.
const TAR_END: [u8; 1024] = [0; 1024];

/// One run of one job. Its key changes with its recipe, its parents and each `--rerun`.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub graph: &'a Graph,
    pub project: &'a Project,
    pub name: &'a str,
    pub key: Digest,
}

impl Run<'_> {
    fn prefix(self) -> String {
        format!("{}/{}/", self.name, self.key)
    }

    pub fn record_key(self, index: u32) -> String {
        format!("{}{index}", self.prefix())
    }

    pub fn holder(self, index: u32) -> Holder {
        Holder::Child {
            project: self.project.clone(),
            job: self.name.into(),
            run: self.key.to_string(),
            index,
        }
    }

    pub fn archive(self, index: u32) -> PathBuf {
        self.graph
            .results_folder(self.project, self.name)
            .join(self.key.to_string())
            .join(format!("{index}.tar"))
    }

    /// By index.
    pub async fn results(self) -> Result<Vec<ChildResult>> {
        let records = self
            .graph
            .records(self.project, Space::Child)
            .list(&self.prefix())
            .await?;
        let mut results: Vec<ChildResult> = records.into_iter().map(|(_, result)| result).collect();
        results.sort_by_key(|result| result.index);
        Ok(results)
    }

    /// The record comes last: a child that has one is never run again.
    pub async fn record(self, result: &ChildResult, snapshot: Option<&SnapshotRef>) -> Result<()> {
        if let Some(reference) = snapshot {
            self.graph
                .control()
                .snapshots
                .hold(self.holder(result.index), reference.clone())
                .await?;
        }
        self.graph
            .records(self.project, Space::Child)
            .put(&self.record_key(result.index), result)
            .await?;
        self.show(result);
        Ok(())
    }

    pub fn snapshot(self, index: u32) -> Option<SnapshotRef> {
        self.graph.control().snapshots.held_by(&self.holder(index))
    }
}

/// How a job's children may be picked, and so whose snapshots are worth keeping.
#[derive(Clone, Debug)]
pub(crate) enum Picks {
    /// Even by a node that has yet to be written.
    Any,
    /// Each with its `keep`.
    Only(Vec<(Pick, u32)>),
}

impl Picks {
    pub fn are_possible(&self) -> bool {
        !matches!(self, Self::Only(picks) if picks.is_empty())
    }

    pub fn are_limited(&self) -> bool {
        matches!(self, Self::Only(picks) if !picks.is_empty())
    }

    /// Removes those that none would choose, and gives their indexes.
    pub fn rule_out(&self, candidates: &mut Vec<ChildResult>) -> Vec<u32> {
        let Self::Only(picks) = self else {
            return Vec::new();
        };
        let chosen = picks
            .iter()
            .flat_map(|(pick, keep)| best(candidates.clone(), *pick, *keep));
        let chosen: HashSet<_> = chosen.map(|it| it.index).collect();
        let beaten = candidates.extract_if(.., |it| !chosen.contains(&it.index));
        beaten.map(|it| it.index).collect()
    }
}

/// The best `keep` of the children that have a score, best first. A tie goes to the lowest index.
pub(crate) fn best(mut results: Vec<ChildResult>, pick: Pick, keep: u32) -> Vec<ChildResult> {
    results.retain(|result| result.score.is_some());
    results.sort_by(|a, b| {
        let rising = a
            .score
            .partial_cmp(&b.score)
            .unwrap_or(std::cmp::Ordering::Equal);
        if pick == Pick::Lowest {
            rising
        } else {
            rising.reverse()
        }
        .then(a.index.cmp(&b.index))
    });
    results.truncate(keep as usize);
    results
}

impl Graph {
    /// Of the job's last finished run, or of its first one so far.
    pub async fn results(&self, project: &Project, name: &str) -> Result<Vec<ChildResult>> {
        self.job(project, name)?.0.results().await
    }

    /// Of every job whose name matches, by name.
    pub async fn matching_results(
        &self,
        project: &Project,
        pattern: &str,
    ) -> Result<Vec<JobResults>> {
        if !crate::is_pattern(pattern) {
            return Ok(vec![self.job_results(project, pattern).await?]);
        }
        let glob = crate::patterns::compile(pattern)?;
        let mut entries = self.control().names.list(project);
        entries.retain(|it| {
            it.definition.kind == aenv_control::Kind::Fork && glob.is_match(it.name())
        });
        entries.sort_by(|a, b| a.name().cmp(b.name()));
        let mut jobs = Vec::new();
        for entry in entries {
            if Declaration::read(&entry)?.is_some_and(|it| it.recipe.is_job()) {
                jobs.push(self.job_results(project, entry.name()).await?);
            }
        }
        match jobs.is_empty() {
            true => Err(Error::not_found(format!(
                "no job matches {pattern:?}: has it been applied?"
            ))),
            false => Ok(jobs),
        }
    }

    pub(crate) async fn job_results(&self, project: &Project, name: &str) -> Result<JobResults> {
        let (
            run,
            Declaration {
                recipe, profile, ..
            },
        ) = self.job(project, name)?;
        let children = run.results().await?;
        let parents = match recipe.origin {
            Origin::Picked { keep, .. } => keep,
            _ => 1,
        };
        let count = recipe
            .fork
            .as_ref()
            .map_or(0, |it| it.count.saturating_mul(parents));
        // Only a finished job has a profile.
        let (labels, unfinished) = match profile {
            Some(profile) => (profile.labels, 0),
            None => (
                recipe.settings.labels.clone(),
                count.saturating_sub(children.len() as u32),
            ),
        };
        Ok(JobResults {
            job: name.to_owned(),
            labels,
            unfinished,
            is_outdated: run.is_outdated().await?,
            children,
        })
    }

    /// A tar of everything that was collected, each child's under its index.
    pub async fn result_files(&self, project: &Project, name: &str) -> Result<Body> {
        let (run, _) = self.job(project, name)?;
        run.check_archives().await?;
        let with_files = run
            .results()
            .await?
            .into_iter()
            .filter(|result| !result.files.is_empty());
        let archives: Vec<_> = with_files.map(|result| run.archive(result.index)).collect();
        let entries = futures::stream::iter(archives).then(|path| async move {
            let file = tokio::fs::File::open(path).await?;
            let length = file
                .metadata()
                .await?
                .len()
                .saturating_sub(TAR_END.len() as u64);
            Ok::<_, std::io::Error>(ReaderStream::with_capacity(file.take(length), 256 * 1024))
        });
        let end = futures::stream::iter([Ok(Bytes::from_static(&TAR_END))]);
        Ok(Body::from_stream(entries.try_flatten().chain(end)))
    }

    pub(crate) fn job<'a>(
        &'a self,
        project: &'a Project,
        name: &'a str,
    ) -> Result<(Run<'a>, Declaration)> {
        let entry = self.control().names.named(project, name);
        let entry = entry.ok_or_else(|| {
            Error::not_found(format!("nothing is named {name:?}: has it been applied?"))
        })?;
        let head = crate::declaration::Head::read(&entry)?;
        match (head.map(|head| head.keys), Declaration::read(&entry)?) {
            (Some(Keys { build: key, .. }), Some(declaration)) if declaration.recipe.is_job() => {
                Ok((
                    Run {
                        graph: self,
                        project,
                        name,
                        key,
                    },
                    declaration,
                ))
            }
            _ => Err(Error::invalid(format!(
                "{name:?} has no results: only a fork with steps does"
            ))),
        }
    }

    pub(crate) fn results_folder(&self, project: &Project, name: &str) -> PathBuf {
        self.0
            .results
            .join(folder_name(&format!("{project}/{name}")))
    }

    /// Of every run but `current`.
    pub(crate) async fn drop_results(
        &self,
        project: &Project,
        name: &str,
        current: Option<Digest>,
    ) -> Result<()> {
        let spared = current.map(|key| key.to_string());
        let is_old = |run: &str| spared.as_deref().is_none_or(|spared| !run.contains(spared));

        let records = self.records(project, Space::Child);
        let mut keys = records.keys(&format!("{name}/")).await?;
        keys.retain(|key| is_old(key));
        records.delete(&keys).await?;
        if current.is_none() {
            self.records(project, Space::Outdated)
                .delete(&[name.to_owned()])
                .await?;
        }
        if !keys.is_empty() {
            self.forget_recent_runs(project, name);
        }
        let mut holders = self.control().snapshots.children(project, name);
        holders.retain(|holder| matches!(holder, Holder::Child { run, .. } if is_old(run)));
        self.control().snapshots.release(holders).await?;

        let folder = self.results_folder(project, name);
        if spared.is_none() {
            return ignore_absent(tokio::fs::remove_dir_all(folder).await);
        }
        let Ok(mut runs) = tokio::fs::read_dir(folder).await else {
            return Ok(());
        };
        while let Some(run) = runs.next_entry().await? {
            if is_old(&run.file_name().to_string_lossy()) {
                ignore_absent(tokio::fs::remove_dir_all(run.path()).await)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::ChildStatus;

    #[test]
    fn picking_skips_children_without_a_score_and_breaks_ties_by_index() {
        let scores = [None, Some(0.0), Some(7.5), Some(-0.0), Some(7.5), Some(2.0)];
        let child = |(score, index)| ChildResult {
            score,
            status: ChildStatus::Ok,
            ..ChildResult::new(index, None, 0)
        };
        let results: Vec<_> = scores.into_iter().zip(0..).map(child).collect();
        let picked = |pick, keep| {
            best(results.clone(), pick, keep)
                .iter()
                .map(|one| one.index)
                .collect::<Vec<_>>()
        };
        assert_eq!(picked(Pick::Highest, 3), [2, 4, 5]);
        assert_eq!(picked(Pick::Lowest, 9), [1, 3, 5, 2, 4]);
    }
}
