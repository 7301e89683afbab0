//! E2B's builds and tags. A tag exists from the start of its build, and serves the last good one until that is ready.

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_node_api::{Machine, SandboxId};
use chrono::{TimeDelta, Utc};

use super::resolve::no_template;
use super::{check_owner, new_entry, new_template_id, split_reference};
use crate::projects::check_name;
use crate::{Build, BuildStatus, Control, DEFAULT_TAG, Definition, Entry, Error, Held, Kind, Result, Target};

/// A build that its client never started stops blocking others after this long.
const START_WITHIN: TimeDelta = TimeDelta::minutes(10);

impl Build {
    fn new(tags: BTreeSet<String>, machine: Machine) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            status: BuildStatus::Waiting,
            tags,
            machine,
            target: None,
            error: None,
            sandbox: None,
            created_at: Utc::now(),
            finished_at: None,
        }
    }

    fn succeed(&mut self, target: Target) {
        self.machine = target.profile.machine;
        (self.status, self.target, self.finished_at) = (BuildStatus::Ready, Some(target), Some(Utc::now()));
    }

    pub(super) fn fail(&mut self, error: String) {
        (self.status, self.error, self.finished_at) = (BuildStatus::Error, Some(error), Some(Utc::now()));
    }

    fn in_flight(&self) -> bool {
        self.status == BuildStatus::Building
            || self.status == BuildStatus::Waiting && Utc::now() - self.created_at < START_WITHIN
    }
}

impl Entry {
    fn position(&self, build: &str) -> Result<usize> {
        let position = self.builds.iter().position(|candidate| candidate.id == build);
        position.ok_or_else(|| Error::not_found(format!("build {build:?} of {:?} does not exist", self.name())))
    }

    /// Gives tags to one build, and takes them from the others that have finished.
    fn move_tags(&mut self, position: usize, tags: &BTreeSet<String>) {
        for build in self.builds.iter_mut().filter(|build| !build.in_flight()) {
            build.tags.retain(|tag| !tags.contains(tag));
        }
        self.builds[position].tags.extend(tags.iter().cloned());
        if tags.contains(DEFAULT_TAG) {
            (self.definition.target, self.definition.declaration) = (None, None);
        }
    }

    fn check_unowned(&self) -> Result<()> {
        check_owner(self.name(), self.definition.file.as_deref(), None, false)
    }
}

impl Control {
    /// Adds a waiting build to `name` or `name:tag`, making the template if it is new.
    pub async fn create_build(
        &self,
        project: &str,
        reference: &str,
        mut tags: Vec<String>,
        machine: Machine,
    ) -> Result<(Arc<Entry>, Build)> {
        let (name, tag) = split_reference(project, reference);
        tags.extend(tag.map(str::to_owned));
        let build = Build::new(tag_set(tags)?, machine);
        self.edit(project, name, Some(Kind::Template), move |entry| {
            entry.check_unowned()?;
            if entry.builds.iter().any(|other| other.in_flight() && !other.tags.is_disjoint(&build.tags)) {
                let name = entry.name();
                return Err(Error::conflict(format!("a build of {name:?} with the same tag is already in progress")));
            }
            entry.builds.push(build.clone());
            Ok(build)
        })
        .await
    }

    pub async fn start_build(&self, project: &str, template: &str, build: &str) -> Result<Build> {
        let id = build.to_owned();
        let start = move |entry: &mut Entry| {
            let position = entry.position(&id)?;
            let build = &mut entry.builds[position];
            if build.status != BuildStatus::Waiting {
                return Err(Error::conflict(format!("build {id} has already been started")));
            }
            build.status = BuildStatus::Building;
            Ok(build.clone())
        };
        Ok(self.edit(project, template, None, start).await?.1)
    }

    /// The target's snapshot must be leased.
    pub async fn finish_build(
        &self,
        project: &str,
        template: &str,
        build: &str,
        outcome: Result<Target, String>,
    ) -> Result<()> {
        let id = build.to_owned();
        let finish = move |entry: &mut Entry| {
            let position = entry.position(&id)?;
            match outcome {
                Ok(target) => {
                    entry.builds[position].succeed(target);
                    let mut tags = entry.builds[position].tags.clone();
                    // A file may have adopted the name meanwhile.
                    tags.retain(|tag| tag != DEFAULT_TAG || entry.definition.file.is_none());
                    entry.move_tags(position, &tags);
                }
                Err(error) => entry.builds[position].fail(error),
            }
            Ok(())
        };
        self.edit(project, template, None, finish).await.map(drop)
    }

    /// Moves tags to the build that `reference` stands for.
    pub async fn assign_tags(&self, project: &str, reference: &str, tags: Vec<String>) -> Result<Build> {
        if tags.is_empty() {
            return Err(Error::invalid("name at least one tag"));
        }
        let tags = tag_set(tags)?;
        let (name, tag) = split_reference(project, reference);
        let (tag, missing) = (tag.unwrap_or(DEFAULT_TAG).to_owned(), no_template(project, reference));
        let assign = move |entry: &mut Entry| {
            if tags.contains(DEFAULT_TAG) {
                entry.check_unowned()?;
            }
            // What a file declared becomes a build, which stays as it is when the file changes.
            let position = if let Some(target) = entry.definition.target.clone().filter(|_| tag == DEFAULT_TAG) {
                let mut build = Build::new(BTreeSet::new(), target.profile.machine);
                build.succeed(target);
                entry.builds.push(build);
                entry.builds.len() - 1
            } else {
                let matches = |build: &Build| build.id == tag || build.tags.contains(&tag);
                let usable = entry.builds.iter().rposition(|build| matches(build) && build.target.is_some());
                usable
                    .or_else(|| entry.builds.iter().rposition(|build| matches(build) && build.in_flight()))
                    .ok_or(missing)?
            };
            if entry.builds[position].in_flight() {
                entry.builds[position].tags.extend(tags);
            } else {
                entry.move_tags(position, &tags);
            }
            Ok(entry.builds[position].clone())
        };
        Ok(self.edit(project, name, None, assign).await?.1)
    }

    pub async fn remove_tags(&self, project: &str, template: &str, tags: Vec<String>) -> Result<()> {
        let remove = move |entry: &mut Entry| {
            for build in &mut entry.builds {
                build.tags.retain(|tag| !tags.contains(tag));
            }
            Ok(())
        };
        self.edit(project, split_reference(project, template).0, None, remove).await.map(drop)
    }

    /// Deletes a template or snapshot that no file declares. With a tag, other tags of the name stay.
    pub async fn delete_template(&self, project: &str, reference: &str) -> Result<()> {
        let (this, project, reference) = (self.clone(), project.to_owned(), reference.to_owned());
        self.detach(async move {
            let _writing = this.inner.names.writing.lock().await;
            let (name, tag) = split_reference(&project, &reference);
            let entry = this.entry(&project, name).ok_or_else(|| no_template(&project, &reference))?;
            entry.check_unowned()?;
            if let Some(tag) = tag {
                if entry.target(tag).is_none() && !entry.tags().contains_key(tag) {
                    return Err(no_template(&project, &reference));
                }
                let mut rest = Entry::clone(&entry);
                rest.definition.target.take_if(|_| tag == DEFAULT_TAG);
                rest.builds.retain_mut(|build| build.id != tag && !(build.tags.remove(tag) && build.tags.is_empty()));
                if rest.definition.target.is_some() || !rest.tags().is_empty() {
                    return this.commit(&project, vec![rest], Vec::new()).await;
                }
            }
            this.commit(&project, Vec::new(), vec![entry.name().to_owned()]).await
        })
        .await
    }

    /// Whether a snapshot could be recorded under this name, asked before the work of taking it.
    pub(crate) fn check_snapshot_name(&self, project: &str, reference: &str) -> Result<()> {
        let (name, tag) = split_reference(project, reference);
        tag_set(tag.map(str::to_owned))?;
        self.entry(project, name).map_or_else(|| check_name("snapshot", name), |entry| entry.check_unowned())
    }

    /// Records a sandbox's snapshot as a ready build. Without a name, its id is its name.
    pub(crate) async fn add_snapshot(
        &self,
        project: &str,
        reference: Option<&str>,
        sandbox: &SandboxId,
        held: &Held,
    ) -> Result<(Arc<Entry>, Build)> {
        let (name, tag) = reference.map(|reference| split_reference(project, reference)).unzip();
        let tags = tag_set(tag.flatten().map(str::to_owned))?;
        let mut build = Build::new(tags.clone(), held.target.profile.machine);
        build.succeed(held.target.clone());
        build.sandbox = Some(sandbox.to_string());
        let add = |entry: &mut Entry| {
            entry.check_unowned()?;
            if name.is_none() {
                entry.id = entry.name().to_owned();
            }
            entry.builds.push(build.clone());
            entry.move_tags(entry.builds.len() - 1, &tags);
            Ok(build)
        };
        self.edit_now(project, &name.map_or_else(new_template_id, str::to_owned), Some(Kind::Snapshot), add).await
    }

    pub(crate) async fn drop_untagged_builds(&self) -> Result<()> {
        let wanted = |build: &Build| build.in_flight() || !build.tags.is_empty();
        let _writing = self.inner.names.writing.lock().await;
        for project in self.projects() {
            let untidy = self.entries(&project).into_iter().filter(|entry| !entry.builds.iter().all(wanted));
            let mut entries: Vec<_> = untidy.map(Arc::unwrap_or_clone).collect();
            entries.iter_mut().for_each(|entry| entry.builds.retain(wanted));
            self.commit(&project, entries, Vec::new()).await?;
        }
        Ok(())
    }

    async fn edit<T: Send + 'static>(
        &self,
        project: &str,
        name: &str,
        create: Option<Kind>,
        change: impl FnOnce(&mut Entry) -> Result<T> + Send + 'static,
    ) -> Result<(Arc<Entry>, T)> {
        let (this, project, name) = (self.clone(), project.to_owned(), name.to_owned());
        self.detach(async move { this.edit_now(&project, &name, create, change).await }).await
    }

    /// Changes one entry. If it is missing, `create` says what kind to make.
    async fn edit_now<T>(
        &self,
        project: &str,
        name: &str,
        create: Option<Kind>,
        change: impl FnOnce(&mut Entry) -> Result<T>,
    ) -> Result<(Arc<Entry>, T)> {
        let _writing = self.inner.names.writing.lock().await;
        let mut entry = match (self.entry(project, name), create) {
            (Some(entry), _) => Entry::clone(&entry),
            (None, None) => return Err(no_template(project, name)),
            (None, Some(kind)) => {
                check_name(&kind.to_string(), name)?;
                new_entry(Definition {
                    name: name.into(),
                    kind,
                    file: None,
                    declaration: None,
                    target: None,
                    pool: None,
                })
            }
        };
        let output = change(&mut entry)?;
        entry.updated_at = Utc::now();
        self.commit(project, vec![entry.clone()], Vec::new()).await?;
        Ok((Arc::new(entry), output))
    }
}

/// No tag at all means the default one.
fn tag_set(tags: impl IntoIterator<Item = String>) -> Result<BTreeSet<String>> {
    let mut tags: BTreeSet<_> = tags.into_iter().collect();
    tags.iter().try_for_each(|tag| check_name("tag", tag))?;
    if tags.is_empty() {
        tags.insert(DEFAULT_TAG.into());
    }
    Ok(tags)
}
