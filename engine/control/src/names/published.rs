//! Names that servers share through an object store. One that is unknown here is looked for there.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use aenv_node_api::{Publication, Publish};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::resolve::no_template;
use super::{new_entry, split_reference};
use crate::{Control, Definition, Error, Kind, Profile, Result, Target};

/// A turn for each name that is being fetched, so that many first uses share one download.
pub(super) type Fetches = Mutex<HashMap<Publication, Weak<tokio::sync::Mutex<()>>>>;

#[derive(Serialize, Deserialize)]
struct Notes {
    kind: Kind,
    profile: Profile,
}

impl Control {
    /// Publishes what `reference` stands for now, under its name. Gives that name and the bytes that were uploaded.
    pub async fn publish(&self, project: &str, reference: &str) -> Result<(String, u64)> {
        let entry = self.entry(project, split_reference(project, reference).0);
        let entry = entry.ok_or_else(|| no_template(project, reference))?;
        let held = self.resolve(project, reference).await?;
        let kind = if entry.definition.kind == Kind::Template { Kind::Template } else { Kind::Snapshot };
        let name = entry.name().to_owned();
        let request = Publish {
            snapshot: held.target.snapshot,
            publication: Publication { project: project.into(), name: name.clone() },
            notes: serde_json::to_string(&Notes { kind, profile: held.target.profile })?,
        };
        Ok((name, self.node().publish(request).await?))
    }

    /// Servers that have fetched it keep it.
    pub async fn unpublish(&self, project: &str, name: &str) -> Result<()> {
        Ok(self.node().unpublish(Publication { project: project.into(), name: name.into() }).await?)
    }

    /// Makes `name` one of the project's, if it is published and the project lacks it.
    pub(super) async fn fetch_published(&self, project: &str, name: &str) -> Result<()> {
        let publication = Publication { project: project.into(), name: name.into() };
        let turn = {
            let mut fetches = self.inner.names.fetches.lock();
            fetches.retain(|_, turn| turn.strong_count() > 0);
            let turn: Arc<_> = fetches.get(&publication).and_then(Weak::upgrade).unwrap_or_default();
            fetches.insert(publication.clone(), Arc::downgrade(&turn));
            turn
        };
        let this = self.clone();
        let fetched = self.detach(async move {
            let _turn = turn.lock().await;
            let Publication { project, name } = publication.clone();
            if this.entry(&project, &name).is_some() {
                return Ok(());
            }
            let lease = this.new_snapshot();
            let Some(notes) = this.node().fetch_published(publication, lease.id().clone()).await? else {
                return Ok(());
            };
            let Notes { kind, profile } = serde_json::from_str(&notes)?;
            let _writing = this.inner.names.writing.lock().await;
            if this.entry(&project, &name).is_some() {
                return Ok(());
            }
            let target = Some(Target { snapshot: lease.id().clone(), profile });
            let entry = new_entry(Definition { name, kind, file: None, declaration: None, target, pool: None });
            this.commit(&project, vec![entry], Vec::new()).await
        });
        let explain = |error: Error| format!("{name:?} is not on this server, and cannot be fetched: {error}");
        fetched.await.map_err(|error| Error::new(error.kind, explain(error)))
    }
}
