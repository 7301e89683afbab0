//! The one collector. It lets go of what no name was built from and no work in flight relies on.
//!
//! It runs for `aenv gc`, and by itself while the disk is short or once an image's template has gone unused.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use aenv_control::{Collected, Holder};
use aenv_model::Project;
use aenv_node_api::SnapshotId;
use tokio::time::{Instant, sleep};

use crate::declaration::Declaration;
use crate::records::{self, Space};
use crate::work::Lineage;
use crate::{Digest, Graph, Result};

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A disk may stay short for good, and collecting must not take more than a small share of the time.
const REST_PER_WORK: u32 = 20;
const CHECK_IMAGES_EVERY: Duration = Duration::from_secs(60);
/// A trainer's images can fill a disk long before their retention ends.
const IMAGE_RETENTION_WHEN_SHORT: Duration = Duration::from_secs(600);

pub struct Collector(pub(crate) Graph);

impl Collector {
    /// Finishes even if its caller hangs up.
    pub async fn gc(self) -> Result<Collected> {
        let gc = async move {
            let before = self.0.control().snapshots.list().await?;
            self.0.control().names.drop_untagged_versions().await?;
            let retention = self.0.0.image_templates.retention;
            self.0.image_templates().remove_unused(retention).await?;
            let collected = self.collect(before).await?;
            if let Some(mirror) = &self.0.0.mirror {
                mirror.collect().await?;
            }
            self.0.control().snapshots.collect_bucket().await?;
            Ok(collected)
        };
        tokio::spawn(gc).await?
    }

    pub(crate) async fn watch_disk(self) {
        let mut was_short = false;
        loop {
            sleep(CHECK_EVERY).await;
            let is_short = self.0.control().snapshots.is_short_of_disk().await;
            if is_short {
                if !was_short {
                    tracing::warn!(
                        "the home has less free disk than min-free-disk: removing what nothing uses"
                    );
                }
                let began = Instant::now();
                let made_room = self.make_room().await;
                if let (Err(error), false) = (made_room, was_short) {
                    tracing::warn!(%error, "cannot make room");
                }
                sleep(began.elapsed() * REST_PER_WORK).await;
            }
            was_short = is_short;
        }
    }

    pub(crate) async fn watch_image_templates(self) {
        loop {
            sleep(CHECK_IMAGES_EVERY.min(self.0.0.image_templates.retention)).await;
            if let Err(error) = self.collect_image_templates().await {
                tracing::warn!(%error, "cannot remove the templates of unused images");
            }
        }
    }

    async fn collect_image_templates(&self) -> Result<()> {
        let mut retention = self.0.0.image_templates.retention;
        if self.0.control().snapshots.is_short_of_disk().await {
            retention = retention.min(IMAGE_RETENTION_WHEN_SHORT);
        }
        for project in self.0.image_templates().remove_unused(retention).await? {
            self.trim(&project).await?;
        }
        Ok(())
    }

    /// Unlike `gc`, it keeps versions that have no tag, which can still be started by their id.
    async fn make_room(&self) -> Result<()> {
        let snapshots = &self.0.control().snapshots;
        // On a disk that is quite full the catalog cannot be written, and the node's cache is all that can go.
        let collected = self.collect(snapshots.list().await?).await;
        snapshots.make_room().await?;
        collected.map(drop)
    }

    /// Trims every project, and deletes those of `snapshots` that nothing then holds.
    async fn collect(&self, snapshots: Vec<SnapshotId>) -> Result<Collected> {
        let control = self.0.control();
        let mut projects: BTreeSet<_> = records::projects(self.0.0.catalog.pool())
            .await?
            .into_iter()
            .collect();
        projects.extend(control.names.projects());
        projects.extend(
            control
                .snapshots
                .holders(|_| true)
                .iter()
                .filter_map(project_of_cached)
                .cloned(),
        );
        for project in projects {
            self.trim(&project).await?;
        }
        control.snapshots.delete_unheld(snapshots).await
    }

    /// Lets go of a project's cached steps, images and blobs that nothing needs.
    pub(crate) async fn trim(&self, project: &Project) -> Result<()> {
        let graph = &self.0;
        let control = graph.control();
        let is_in_use = |holder: &Holder| graph.0.in_use.contains(&holder.to_string());
        // Candidates are chosen first: whatever finishes later than this was in use now, or is not among them.
        let mut unneeded = control
            .snapshots
            .holders(|holder| project_of_cached(holder) == Some(project));
        unneeded.retain(|holder| !is_in_use(holder));

        let lineages = graph.records(project, Space::Lineage);
        let mut holders = HashSet::new();
        let mut blobs = HashSet::<Digest>::new();
        let mut dead = Vec::new();
        for (snapshot, lineage) in lineages.list::<Lineage>("").await? {
            if control.snapshots.reference(&snapshot.parse()?).is_some() {
                holders.extend(lineage.holders);
                blobs.extend(lineage.blobs);
            } else {
                dead.push(snapshot);
            }
        }
        unneeded.retain(|holder| !holders.contains(holder) && !is_in_use(holder));
        let images: Vec<_> = unneeded
            .iter()
            .filter(|holder| matches!(holder, Holder::Image { .. }))
            .map(Holder::to_string)
            .collect();
        for snapshot in &dead {
            unneeded.push(Holder::Files(snapshot.parse()?));
        }
        control.snapshots.release(unneeded).await?;
        lineages.delete(&dead).await?;
        graph.records(project, Space::Image).delete(&images).await?;

        let entries = control.names.list(project);
        let declared = tokio::task::spawn_blocking(move || {
            let mut blobs = Vec::new();
            for entry in entries {
                blobs.extend(
                    Declaration::read(&entry)?
                        .iter()
                        .flat_map(|declared| declared.recipe.blobs()),
                );
            }
            Ok::<_, crate::Error>(blobs)
        });
        blobs.extend(declared.await??);
        if *project == Project::built_in() {
            blobs.extend(
                graph
                    .0
                    .builtins
                    .values()
                    .flat_map(|builtin| builtin.recipe.blobs()),
            );
        }
        graph
            .0
            .blobs
            .retain(project, &blobs, &graph.0.in_use)
            .await?;
        graph.trim_attempts(project).await?;
        graph.sdk_builds().trim(project).await
    }
}

fn project_of_cached(holder: &Holder) -> Option<&Project> {
    match holder {
        Holder::Step { project, .. } | Holder::Image { project, .. } => Some(project),
        Holder::BuiltIn(_) | Holder::Files(_) | Holder::Child { .. } => None,
    }
}
