//! From a reference to a snapshot, building it first if this is its first use.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Project;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::{mpsc, oneshot};

use super::Names;
use crate::{DEFAULT_TAG, Entry, Error, Held, Kind, Result};

/// Asks for an entry that has a declaration and no version to be built or, without an entry, a built-in.
pub struct BuildRequest {
    pub project: Project,
    pub name: String,
    pub entry: Option<Arc<Entry>>,
    pub built: oneshot::Sender<Result<Held>>,
}

pub type BuildRequests = mpsc::UnboundedReceiver<BuildRequest>;

type FirstUse = Shared<BoxFuture<'static, Result<Held>>>;
/// Builds in flight, by name and by what is being built under it. Callers share one.
pub(super) type FirstUses = HashMap<(String, Option<(Project, Arc<str>)>), FirstUse>;

pub(crate) struct Resolved {
    pub name: String,
    pub template_id: String,
    pub held: Held,
}

/// Splits `name`, `name:tag` or `project/name:tag` into a name and a tag.
pub fn split_reference<'a>(project: &Project, reference: &'a str) -> (&'a str, Option<&'a str>) {
    let local = reference
        .strip_prefix(project.as_str())
        .and_then(|rest| rest.strip_prefix('/'))
        .unwrap_or(reference);
    local
        .split_once(':')
        .map_or((local, None), |(name, tag)| (name, Some(tag)))
}

impl Names {
    /// Takes a name, a template id or a built-in, each perhaps with `:tag` or `:version`.
    pub async fn resolve(self: &Arc<Self>, project: &Project, reference: &str) -> Result<Held> {
        Ok(self.resolve_named(project, reference).await?.held)
    }

    pub fn is_built_in(&self, name: &str) -> bool {
        self.built_in.lock().contains_key(name)
    }

    pub(crate) async fn resolve_named(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
    ) -> Result<Resolved> {
        self.try_resolve(project, reference)
            .await?
            .ok_or_else(|| no_template(project, reference))
    }

    /// Absent if nothing has that name.
    pub(crate) async fn try_resolve(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
    ) -> Result<Option<Resolved>> {
        let (name, tag) = split_reference(project, reference);
        let tag = tag.unwrap_or(DEFAULT_TAG);
        if tag == DEFAULT_TAG && self.get(project, name).is_none() && !self.is_built_in(name) {
            self.fetch_published(project, name).await?;
        }
        let (entry, held) = self.look_up(project, name, tag).unzip();
        let template_id = self.template_id(project, name);
        let name = entry.as_ref().map_or(name, |entry| entry.name()).to_owned();
        let held = match (held.flatten(), entry) {
            (Some(held), _) => held,
            (None, Some(entry)) if entry.definition.kind == Kind::Fork => {
                return Err(Error::invalid(format!(
                    "{name:?} is a fork: start from one of its sandboxes, or from a snapshot that picks one"
                )));
            }
            (None, Some(entry)) if tag == DEFAULT_TAG && entry.definition.declaration.is_some() => {
                self.first_use(project, &name, Some(entry)).await?
            }
            (None, Some(_)) => {
                return Err(Error::not_found(format!(
                    "a finished build of \"{name}:{tag}\" does not exist"
                )));
            }
            (None, None) if tag == DEFAULT_TAG && self.is_built_in(&name) => {
                match self.built(project, &name, true) {
                    Some(held) => held,
                    None => self.first_use(project, &name, None).await?,
                }
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(Resolved {
            name,
            template_id,
            held,
        }))
    }

    /// The entry, and what the tag stands for if it is built.
    pub(crate) fn look_up(
        &self,
        project: &Project,
        name: &str,
        tag: &str,
    ) -> Option<(Arc<Entry>, Option<Held>)> {
        let projects = self.projects.read();
        let named = projects.get(project)?.get(name)?;
        let held = named.entry.target(tag).and_then(|target| {
            let reference = named
                .references
                .iter()
                .find(|reference| *reference.id() == target.snapshot)?;
            Some(Held {
                target: target.clone(),
                reference: reference.clone(),
            })
        });
        Some((named.entry.clone(), held))
    }

    /// A pool has the id of what it is a pool of, so that one warm sandbox suits both names. A built-in's is its name.
    pub(crate) fn template_id(&self, project: &Project, name: &str) -> String {
        let Some(entry) = self.get(project, name) else {
            return name.to_owned();
        };
        match &entry.definition.pool {
            None => entry.id.clone(),
            Some(pool) => self
                .get(project, &pool.from)
                .map_or_else(|| pool.from.clone(), |of| of.id.clone()),
        }
    }

    fn built(&self, project: &Project, name: &str, is_built_in: bool) -> Option<Held> {
        if is_built_in {
            let held = self.built_in.lock().get(name).cloned().flatten();
            return held.filter(|held| !self.snapshots.is_damaged(held.reference.id()));
        }
        self.look_up(project, name, DEFAULT_TAG)?.1
    }

    fn first_use(
        self: &Arc<Self>,
        project: &Project,
        name: &str,
        entry: Option<Arc<Entry>>,
    ) -> FirstUse {
        let declaration = entry
            .as_ref()
            .and_then(|entry| entry.definition.declaration.clone());
        let key = (
            name.to_owned(),
            declaration.map(|declaration| (project.clone(), declaration)),
        );
        let start = || {
            let this = self.clone();
            let project = project.clone();
            let key = key.clone();
            let build = tokio::spawn(async move {
                let built = this
                    .tasks
                    .unless_stopping(this.build_and_store(&project, &key.0, entry))
                    .await;
                this.first_uses.lock().remove(&key);
                built?
            });
            async move { build.await? }.boxed().shared()
        };
        self.first_uses
            .lock()
            .entry(key.clone())
            .or_insert_with(start)
            .clone()
    }

    async fn build_and_store(
        &self,
        project: &Project,
        name: &str,
        entry: Option<Arc<Entry>>,
    ) -> Result<Held> {
        // Another call may have finished between the caller's look and the start of this one.
        if let Some(held) = self.built(project, name, entry.is_none()) {
            return Ok(held);
        }
        let (built, until_built) = oneshot::channel();
        let _ = self.builds.send(BuildRequest {
            project: project.clone(),
            name: name.into(),
            entry: entry.clone(),
            built,
        });
        let held = until_built
            .await
            .map_err(|_| Error::internal("the build was cut short"))??;
        let Some(asked) = entry else {
            self.built_in
                .lock()
                .insert(name.to_owned(), Some(held.clone()));
            return Ok(held);
        };
        let _writing = self.writing.lock().await;
        if let Some(current) = self.named(project, name)
            && current.definition.declaration == asked.definition.declaration
            && current.declared_target().is_none()
        {
            let mut entry = Entry::clone(&current);
            entry.declare(Some(held.target.clone()));
            self.commit(project, vec![entry], Vec::new()).await?;
        }
        Ok(held)
    }
}

pub(super) fn no_template(project: &Project, reference: &str) -> Error {
    Error::not_found(format!(
        "template {reference:?} does not exist in project {project:?}"
    ))
}
