//! What a container of a template would run.

use aenv_model::Project;
use aenv_node_api::{ImageProcess, SnapshotId};

use super::Lineage;
use crate::records::Space;
use crate::{ImageTemplates, Result};

impl ImageTemplates {
    /// Of the image that a template's snapshot was built from. A sandbox's snapshot has none.
    pub async fn process(
        &self,
        project: &Project,
        snapshot: &SnapshotId,
    ) -> Result<Option<ImageProcess>> {
        let lineages = self.0.records(project, Space::Lineage);
        let lineage: Option<Lineage> = lineages.get(snapshot.as_str()).await?;
        Ok(lineage.and_then(|lineage| lineage.startup.image))
    }
}
