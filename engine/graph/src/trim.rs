//! Lets go of cached steps, images and blobs that no template was built from and no work in flight relies on.

use std::collections::{BTreeSet, HashSet};

use crate::builtin;
use crate::declaration::Declaration;
use crate::records::{self, Space};
use crate::work::Lineage;
use crate::{Digest, Graph, Result};

impl Graph {
    pub(crate) async fn trim_all(&self) -> Result<()> {
        let mut projects: BTreeSet<_> = records::projects(self.control()).await?.into_iter().collect();
        projects.extend(self.control().projects());
        let holders = self.control().holders("step/");
        projects.extend(holders.iter().filter_map(|holder| holder.split('/').nth(1)).map(str::to_owned));
        for project in projects {
            self.trim(&project).await?;
        }
        Ok(())
    }

    pub(crate) async fn trim(&self, project: &str) -> Result<()> {
        let control = self.control();
        // Candidates are chosen first: whatever finishes later than this was in use now, or is not among them.
        let mut doomed =
            [control.holders(&format!("step/{project}/")), control.holders(&format!("image/{project}/"))].concat();
        doomed.retain(|holder| !self.0.in_use.contains(holder));

        let lineages = self.records(project, Space::Lineage);
        let (mut holders, mut blobs, mut dead) = (HashSet::new(), HashSet::<Digest>::new(), Vec::new());
        for (snapshot, lineage) in lineages.list::<Lineage>("").await? {
            if control.lease(&snapshot.parse()?).is_some() {
                holders.extend(lineage.holders);
                blobs.extend(lineage.blobs);
            } else {
                dead.push(snapshot);
            }
        }
        doomed.retain(|holder| !holders.contains(holder) && !self.0.in_use.contains(holder));
        let images: Vec<_> = doomed.iter().filter(|holder| holder.starts_with("image/")).cloned().collect();
        doomed.extend(dead.iter().map(|snapshot| Lineage::files_holder(snapshot)));
        control.release(doomed).await?;
        lineages.delete(&dead).await?;
        self.records(project, Space::Image).delete(&images).await?;

        let entries = control.entries(project);
        let declared = tokio::task::spawn_blocking(move || {
            let mut blobs = Vec::new();
            for entry in entries {
                blobs.extend(Declaration::read(&entry)?.iter().flat_map(|declared| declared.recipe.blobs()));
            }
            Ok::<_, crate::Error>(blobs)
        });
        blobs.extend(declared.await??);
        if project == builtin::PROJECT {
            blobs.extend(self.0.builtins.values().flat_map(|builtin| builtin.recipe.blobs()));
        }
        self.0.blobs.retain(project, &blobs, &self.0.in_use).await?;
        self.trim_sdk_records(project).await
    }
}
