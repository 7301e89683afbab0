//! From a reference to a snapshot, building it first if this is its first use.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use crate::{Control, DEFAULT_TAG, Entry, Error, Held, Kind, Result, stopping};

/// Builds what is declared but not yet built.
#[async_trait]
pub trait Builder: Send + Sync + 'static {
    fn is_builtin(&self, name: &str) -> bool;

    /// Builds an entry that has a declaration and no target or, without an entry, a built-in. Callers share one call.
    /// Control stores an entry's target, and remembers a built-in's for all projects until the server stops.
    async fn build(&self, project: &str, name: &str, entry: Option<Arc<Entry>>) -> Result<Held>;

    /// Releases the holds that are no longer worth keeping.
    async fn collect(&self) -> Result<()>;
}

/// Builds in flight, by name and by what is being built under it.
pub(super) type FirstUses = HashMap<(String, Option<(String, Arc<str>)>), Shared<BoxFuture<'static, Result<Held>>>>;

pub(crate) struct Resolved {
    pub name: String,
    pub template_id: String,
    pub held: Held,
}

/// Splits `name`, `name:tag` or `project/name:tag` into a name and a tag.
pub fn split_reference<'a>(project: &str, reference: &'a str) -> (&'a str, Option<&'a str>) {
    let local = reference.strip_prefix(project).and_then(|rest| rest.strip_prefix('/')).unwrap_or(reference);
    local.split_once(':').map_or((local, None), |(name, tag)| (name, Some(tag)))
}

impl Control {
    /// Takes a name, a template id or a built-in, each perhaps with `:tag` or `:build`.
    pub async fn resolve(&self, project: &str, reference: &str) -> Result<Held> {
        Ok(self.resolve_named(project, reference).await?.held)
    }

    pub(crate) async fn resolve_named(&self, project: &str, reference: &str) -> Result<Resolved> {
        let (name, tag) = split_reference(project, reference);
        let tag = tag.unwrap_or(DEFAULT_TAG);
        let is_builtin = |name: &str| self.inner.builder.get().is_some_and(|builder| builder.is_builtin(name));
        if tag == DEFAULT_TAG && self.entry(project, name).is_none() && !is_builtin(name) {
            self.fetch_published(project, name).await?;
        }
        let (entry, held) = self.look_up(project, name, tag).unzip();
        let template_id = self.template_id(project, entry.as_deref(), name);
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
                return Err(Error::not_found(format!("a finished build of \"{name}:{tag}\" does not exist")));
            }
            (None, None) if tag == DEFAULT_TAG && is_builtin(&name) => match self.built(project, &name, true) {
                Some(held) => held,
                None => self.first_use(project, &name, None).await?,
            },
            (None, None) => return Err(no_template(project, reference)),
        };
        Ok(Resolved { name, template_id, held })
    }

    /// The entry, and what the tag stands for if it is built.
    pub(crate) fn look_up(&self, project: &str, name: &str, tag: &str) -> Option<(Arc<Entry>, Option<Held>)> {
        let projects = self.inner.names.projects.read();
        let named = projects.get(project)?.get(name)?;
        let held = named.entry.target(tag).and_then(|target| {
            let lease = named.leases.iter().find(|lease| *lease.id() == target.snapshot)?;
            Some(Held { target: target.clone(), lease: lease.clone() })
        });
        Some((named.entry.clone(), held))
    }

    /// A pool has the id of what it is a pool of, so that one warm sandbox suits both names. A built-in's is its name.
    pub(crate) fn template_id(&self, project: &str, entry: Option<&Entry>, name: &str) -> String {
        match entry {
            None => name.to_owned(),
            Some(entry) => match &entry.definition.pool {
                None => entry.id.clone(),
                Some(pool) => self.entry(project, &pool.from).map_or_else(|| pool.from.clone(), |of| of.id.clone()),
            },
        }
    }

    fn built(&self, project: &str, name: &str, builtin: bool) -> Option<Held> {
        if builtin {
            let held = self.inner.names.builtins.lock().get(name).cloned();
            return held.filter(|held| !self.node().is_damaged(held.lease.id()));
        }
        self.look_up(project, name, DEFAULT_TAG)?.1
    }

    fn first_use(
        &self,
        project: &str,
        name: &str,
        entry: Option<Arc<Entry>>,
    ) -> Shared<BoxFuture<'static, Result<Held>>> {
        let declaration = entry.as_ref().and_then(|entry| entry.definition.declaration.clone());
        let key = (name.to_owned(), declaration.map(|declaration| (project.to_owned(), declaration)));
        let mut first_uses = self.inner.names.first_uses.lock();
        let start = || {
            let (this, project, key) = (self.clone(), project.to_owned(), key.clone());
            let (stop, control, name) = (self.stopping().clone(), self.clone(), name.to_owned());
            let build = async move { control.build_and_store(&project, &name, entry).await };
            let build = tokio::spawn(stop.run_until_cancelled_owned(build));
            let outcome = async move {
                let outcome = build.await;
                this.inner.names.first_uses.lock().remove(&key);
                let outcome = outcome.map_err(|error| Error::internal(format!("the build was cut short: {error}")))?;
                outcome.unwrap_or_else(|| Err(stopping()))
            };
            let outcome = outcome.boxed().shared();
            tokio::spawn(outcome.clone());
            outcome
        };
        first_uses.entry(key.clone()).or_insert_with(start).clone()
    }

    async fn build_and_store(&self, project: &str, name: &str, entry: Option<Arc<Entry>>) -> Result<Held> {
        // Another call may have finished between the caller's look and the start of this one.
        if let Some(held) = self.built(project, name, entry.is_none()) {
            return Ok(held);
        }
        let builder = self.inner.builder.get().ok_or_else(|| Error::internal("the server is still starting"))?;
        let held = builder.build(project, name, entry.clone()).await?;
        let Some(asked) = entry else {
            self.inner.names.builtins.lock().insert(name.to_owned(), held.clone());
            return Ok(held);
        };
        let _writing = self.inner.names.writing.lock().await;
        if let Some(current) = self.named(project, name)
            && current.definition.declaration == asked.definition.declaration
            && current.definition.target.is_none()
        {
            let mut entry = Entry::clone(&current);
            entry.definition.target = Some(held.target.clone());
            self.commit(project, vec![entry], Vec::new()).await?;
        }
        Ok(held)
    }
}

pub(super) fn no_template(project: &str, reference: &str) -> Error {
    Error::not_found(format!("template {reference:?} does not exist in project {project:?}"))
}
