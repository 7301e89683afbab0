//! Names that servers share through an object store. One that is unknown here is looked for there.

use std::sync::Arc;

use aenv_model::{Project, check_catalog_name};
use aenv_node_api::{FetchPublished, Publication, Publish, Unpublish};
use serde::{Deserialize, Serialize};

use super::resolve::no_template;
use super::{Names, new_entry, split_reference};
use crate::{Definition, Error, Kind, Profile, Result, Target};

#[derive(Serialize, Deserialize)]
struct Notes {
    kind: Kind,
    profile: Profile,
}

impl Names {
    /// Publishes what `reference` stands for now, under its name. Gives that name and the bytes that were uploaded.
    pub async fn publish(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
    ) -> Result<(String, u64)> {
        let entry = self.get(project, split_reference(project, reference).0);
        let entry = entry.ok_or_else(|| no_template(project, reference))?;
        check_catalog_name("published template", entry.name()).map_err(|_| {
            Error::invalid("an image's template cannot be published: give it a name with `aenv pull`, and publish that")
        })?;
        let held = self.resolve(project, reference).await?;
        let kind = if entry.definition.kind == Kind::Template {
            Kind::Template
        } else {
            Kind::Snapshot
        };
        let name = entry.name().to_owned();
        let request = Publish {
            snapshot: held.target.snapshot,
            publication: Publication {
                project: project.clone(),
                name: name.clone(),
            },
            notes: serde_json::to_string(&Notes {
                kind,
                profile: held.target.profile,
            })?,
        };
        Ok((name, self.node.ask(request).await?))
    }

    /// Servers that have fetched it keep it.
    pub async fn unpublish(&self, project: &Project, name: &str) -> Result<()> {
        self.node
            .ask(Unpublish(Publication {
                project: project.clone(),
                name: name.into(),
            }))
            .await
    }

    /// Makes `name` one of the project's, if it is published and the project lacks it.
    pub(super) async fn fetch_published(
        self: &Arc<Self>,
        project: &Project,
        name: &str,
    ) -> Result<()> {
        let publication = Publication {
            project: project.clone(),
            name: name.into(),
        };
        let this = self.clone();
        let fetched = self.tasks.finish(async move {
            let _fetching = this.fetches.lock(&publication).await;
            let Publication { project, name } = publication.clone();
            if this.get(&project, &name).is_some() {
                return Ok(());
            }
            let reference = this.snapshots.new_reference();
            let snapshot = reference.id().clone();
            let notes = this
                .node
                .ask(FetchPublished {
                    publication,
                    snapshot: snapshot.clone(),
                })
                .await?;
            let Some(notes) = notes else { return Ok(()) };
            let Notes { kind, profile } = serde_json::from_str(&notes)?;
            let _writing = this.writing.lock().await;
            if this.get(&project, &name).is_some() {
                return Ok(());
            }
            let mut entry = new_entry(Definition {
                name,
                kind,
                file: None,
                declaration: None,
                pool: None,
            });
            entry.declare(Some(Target { snapshot, profile }));
            this.commit(&project, vec![entry], Vec::new()).await
        });
        let explain = |error: Error| {
            format!("{name:?} is not on this server, and cannot be fetched: {error}")
        };
        fetched
            .await
            .map_err(|error| Error::new(error.kind, explain(error)))
    }
}
