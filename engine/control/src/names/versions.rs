//! Versions and tags. A tag exists from the start of its build, and serves the last good one until that is ready.

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_model::{Machine, Project, check_catalog_name};
use aenv_node_api::{SandboxId, SnapshotId};
use chrono::{TimeDelta, Utc};

use super::resolve::no_template;
use super::{Names, check_owner, new_entry, new_template_id, split_reference};
use crate::{
    BuildStatus, DEFAULT_TAG, Definition, Entry, Error, Held, Kind, Result, Target, Version,
};

/// A build that its client never started stops blocking others after this long.
const START_WITHIN: TimeDelta = TimeDelta::minutes(10);

impl Version {
    fn new(tags: BTreeSet<String>, machine: Machine) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            status: BuildStatus::Waiting,
            tags,
            machine,
            target: None,
            error: None,
            sandbox: None,
            is_declared: false,
            created_at: Utc::now(),
            finished_at: None,
        }
    }

    pub(super) fn declared(target: Target) -> Self {
        let mut version = Self::new([DEFAULT_TAG.to_owned()].into(), target.profile.machine);
        version.succeed(target);
        Self {
            is_declared: true,
            ..version
        }
    }

    fn succeed(&mut self, target: Target) {
        self.machine = target.profile.machine;
        self.status = BuildStatus::Ready;
        self.target = Some(target);
        self.finished_at = Some(Utc::now());
    }

    fn fail(&mut self, error: String) {
        self.status = BuildStatus::Error;
        self.error = Some(error);
        self.finished_at = Some(Utc::now());
    }

    fn in_flight(&self) -> bool {
        self.status == BuildStatus::Building
            || self.status == BuildStatus::Waiting && Utc::now() - self.created_at < START_WITHIN
    }
}

impl Entry {
    fn position(&self, build: &str) -> Result<usize> {
        let position = self
            .versions
            .iter()
            .position(|candidate| candidate.id == build);
        position.ok_or_else(|| {
            Error::not_found(format!(
                "build {build:?} of {:?} does not exist",
                self.name()
            ))
        })
    }

    /// Gives tags to one build, and takes them from the others that have finished.
    fn move_tags(&mut self, position: usize, tags: &BTreeSet<String>) {
        let was_declaration = self.versions[position].is_current_declaration();
        for build in self.versions.iter_mut().filter(|build| !build.in_flight()) {
            build.tags.retain(|tag| !tags.contains(tag));
        }
        self.versions[position].tags.extend(tags.iter().cloned());
        if tags.contains(DEFAULT_TAG) && !was_declaration {
            self.definition.declaration = None;
        }
        self.drop_replaced_declarations();
    }

    /// Makes the bare name stand for what its definition was built as, or for nothing until that is built.
    pub(super) fn declare(&mut self, target: Option<Target>) {
        if target.is_some() && self.declared_target() == target.as_ref() {
            return;
        }
        for version in &mut self.versions {
            version.tags.remove(DEFAULT_TAG);
        }
        self.drop_replaced_declarations();
        self.versions.extend(target.map(Version::declared));
    }

    fn drop_replaced_declarations(&mut self) {
        self.versions
            .retain(|version| !(version.is_declared && version.tags.is_empty()));
    }

    /// At start. A power cut can leave a name whose snapshot is gone. A declared one is then built again on first use.
    pub(super) fn recover(&mut self, exists: impl Fn(&SnapshotId) -> bool) {
        if self
            .declared_target()
            .is_some_and(|target| !exists(&target.snapshot))
        {
            self.declare(None);
        }
        for version in &mut self.versions {
            if version
                .target
                .as_ref()
                .is_some_and(|target| !exists(&target.snapshot))
            {
                version.target = None;
                version.fail("its snapshot was lost".into());
            } else if matches!(version.status, BuildStatus::Waiting | BuildStatus::Building) {
                version.fail("the server stopped during the build".into());
            }
        }
    }

    fn check_unowned(&self) -> Result<()> {
        check_owner(self.name(), self.definition.file.as_deref(), None, false)
    }
}

impl Names {
    /// Adds a waiting build to `name` or `name:tag`, making the template if it is new.
    pub async fn create_build(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
        mut tags: Vec<String>,
        machine: Machine,
    ) -> Result<(Arc<Entry>, Version)> {
        let (name, tag) = split_reference(project, reference);
        tags.extend(tag.map(str::to_owned));
        let build = Version::new(tag_set(tags)?, machine);
        self.edit(project, name, Some(Kind::Template), move |entry| {
            entry.check_unowned()?;
            if entry
                .versions
                .iter()
                .any(|other| other.in_flight() && !other.tags.is_disjoint(&build.tags))
            {
                let name = entry.name();
                return Err(Error::conflict(format!(
                    "a build of {name:?} with the same tag is already in progress"
                )));
            }
            entry.versions.push(build.clone());
            Ok(build)
        })
        .await
    }

    pub async fn start_build(
        self: &Arc<Self>,
        project: &Project,
        template: &str,
        build: &str,
    ) -> Result<Version> {
        let id = build.to_owned();
        let start = move |entry: &mut Entry| {
            let position = entry.position(&id)?;
            let build = &mut entry.versions[position];
            if build.status != BuildStatus::Waiting {
                return Err(Error::conflict(format!(
                    "build {id} has already been started"
                )));
            }
            build.status = BuildStatus::Building;
            Ok(build.clone())
        };
        Ok(self.edit(project, template, None, start).await?.1)
    }

    /// Has a build that failed wait for its start again.
    pub async fn reopen_build(
        self: &Arc<Self>,
        project: &Project,
        template: &str,
        build: &str,
    ) -> Result<Version> {
        let id = build.to_owned();
        let reopen = move |entry: &mut Entry| {
            let position = entry.position(&id)?;
            let build = &mut entry.versions[position];
            if build.status != BuildStatus::Error {
                return Err(Error::conflict(format!("build {id} has not failed")));
            }
            build.status = BuildStatus::Waiting;
            build.error = None;
            build.finished_at = None;
            Ok(build.clone())
        };
        Ok(self.edit(project, template, None, reopen).await?.1)
    }

    /// The target's snapshot must be held.
    pub async fn finish_build(
        self: &Arc<Self>,
        project: &Project,
        template: &str,
        build: &str,
        outcome: Result<Target, String>,
    ) -> Result<()> {
        let id = build.to_owned();
        let finish = move |entry: &mut Entry| {
            let position = entry.position(&id)?;
            match outcome {
                Ok(target) => {
                    entry.versions[position].succeed(target);
                    let mut tags = entry.versions[position].tags.clone();
                    // A file may have adopted the name meanwhile.
                    tags.retain(|tag| tag != DEFAULT_TAG || entry.definition.file.is_none());
                    entry.move_tags(position, &tags);
                }
                Err(error) => entry.versions[position].fail(error),
            }
            Ok(())
        };
        self.edit(project, template, None, finish).await.map(drop)
    }

    /// Moves tags to the build that `reference` stands for.
    pub async fn assign_tags(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
        tags: Vec<String>,
    ) -> Result<Version> {
        if tags.is_empty() {
            return Err(Error::invalid("name at least one tag"));
        }
        let tags = tag_set(tags)?;
        let (name, tag) = split_reference(project, reference);
        let tag = tag.unwrap_or(DEFAULT_TAG).to_owned();
        let missing = no_template(project, reference);
        let assign = move |entry: &mut Entry| {
            if tags.contains(DEFAULT_TAG) {
                entry.check_unowned()?;
            }
            let usable = entry
                .versions
                .iter()
                .rposition(|it| it.is_called(&tag) && it.target.is_some());
            let unfinished = || {
                entry
                    .versions
                    .iter()
                    .rposition(|it| it.is_called(&tag) && it.in_flight())
            };
            let position = usable.or_else(unfinished).ok_or(missing)?;
            let id = entry.versions[position].id.clone();
            if entry.versions[position].in_flight() {
                entry.versions[position].tags.extend(tags);
            } else {
                entry.move_tags(position, &tags);
            }
            Ok(entry.versions[entry.position(&id)?].clone())
        };
        Ok(self.edit(project, name, None, assign).await?.1)
    }

    pub async fn remove_tags(
        self: &Arc<Self>,
        project: &Project,
        template: &str,
        tags: Vec<String>,
    ) -> Result<()> {
        let remove = move |entry: &mut Entry| {
            if tags.iter().any(|tag| tag == DEFAULT_TAG) {
                entry.check_unowned()?;
            }
            for build in &mut entry.versions {
                let is_declaration = build.is_current_declaration();
                build
                    .tags
                    .retain(|tag| !tags.contains(tag) || is_declaration && tag == DEFAULT_TAG);
            }
            entry.drop_replaced_declarations();
            Ok(())
        };
        self.edit(project, split_reference(project, template).0, None, remove)
            .await
            .map(drop)
    }

    /// Deletes a template or snapshot that no file declares. With a tag, other tags of the name stay.
    pub async fn delete_template(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
    ) -> Result<()> {
        let this = self.clone();
        let project = project.clone();
        let reference = reference.to_owned();
        self.tasks
            .finish(async move {
                let _writing = this.writing.lock().await;
                let (name, tag) = split_reference(&project, &reference);
                let entry = this
                    .get(&project, name)
                    .ok_or_else(|| no_template(&project, &reference))?;
                entry.check_unowned()?;
                if let Some(tag) = tag {
                    if entry.target(tag).is_none() && !entry.tags().contains_key(tag) {
                        return Err(no_template(&project, &reference));
                    }
                    let mut rest = Entry::clone(&entry);
                    if tag == DEFAULT_TAG {
                        rest.definition.declaration = None;
                    }
                    rest.versions
                        .retain(|it| it.id != tag && !it.tags.iter().eq([tag]));
                    for version in &mut rest.versions {
                        version.tags.remove(tag);
                    }
                    if !rest.tags().is_empty() {
                        return this.commit(&project, vec![rest], Vec::new()).await;
                    }
                }
                this.commit(&project, Vec::new(), vec![entry.name().to_owned()])
                    .await
            })
            .await
    }

    /// Whether a snapshot could be recorded under this name, asked before the work of taking it.
    pub(crate) fn check_snapshot_name(&self, project: &Project, reference: &str) -> Result<()> {
        let (name, tag) = split_reference(project, reference);
        tag_set(tag.map(str::to_owned))?;
        self.get(project, name).map_or_else(
            || check_catalog_name("snapshot", name),
            |entry| entry.check_unowned(),
        )
    }

    /// Records a sandbox's snapshot as a ready build. Without a name, its id is its name.
    pub(crate) async fn add_snapshot(
        &self,
        project: &Project,
        reference: Option<&str>,
        sandbox: &SandboxId,
        held: &Held,
    ) -> Result<(Arc<Entry>, Version)> {
        let (name, tag) = reference
            .map(|reference| split_reference(project, reference))
            .unzip();
        let tags = tag_set(tag.flatten().map(str::to_owned))?;
        let mut build = Version::new(tags.clone(), held.target.profile.machine);
        build.succeed(held.target.clone());
        build.sandbox = Some(sandbox.to_string());
        let add = |entry: &mut Entry| {
            entry.check_unowned()?;
            if name.is_none() {
                entry.id = entry.name().to_owned();
            }
            entry.versions.push(build.clone());
            entry.move_tags(entry.versions.len() - 1, &tags);
            Ok(build)
        };
        self.edit_now(
            project,
            &name.map_or_else(new_template_id, str::to_owned),
            Some(Kind::Snapshot),
            add,
        )
        .await
    }

    pub async fn drop_untagged_versions(&self) -> Result<()> {
        let wanted = |build: &Version| build.in_flight() || !build.tags.is_empty();
        let _writing = self.writing.lock().await;
        for project in self.projects() {
            let untidy = self
                .list(&project)
                .into_iter()
                .filter(|entry| !entry.versions.iter().all(wanted));
            let mut entries: Vec<_> = untidy.map(Arc::unwrap_or_clone).collect();
            entries
                .iter_mut()
                .for_each(|entry| entry.versions.retain(wanted));
            self.commit(&project, entries, Vec::new()).await?;
        }
        Ok(())
    }

    async fn edit<T: Send + 'static>(
        self: &Arc<Self>,
        project: &Project,
        name: &str,
        create: Option<Kind>,
        change: impl FnOnce(&mut Entry) -> Result<T> + Send + 'static,
    ) -> Result<(Arc<Entry>, T)> {
        let this = self.clone();
        let project = project.clone();
        let name = name.to_owned();
        self.tasks
            .finish(async move { this.edit_now(&project, &name, create, change).await })
            .await
    }

    /// Changes one entry. If it is missing, `create` says what kind to make.
    async fn edit_now<T>(
        &self,
        project: &Project,
        name: &str,
        create: Option<Kind>,
        change: impl FnOnce(&mut Entry) -> Result<T>,
    ) -> Result<(Arc<Entry>, T)> {
        let _writing = self.writing.lock().await;
        let mut entry = match (self.get(project, name), create) {
            (Some(entry), _) => Entry::clone(&entry),
            (None, None) => return Err(no_template(project, name)),
            (None, Some(kind)) => {
                check_catalog_name(&kind.to_string(), name)?;
                new_entry(Definition {
                    name: name.into(),
                    kind,
                    file: None,
                    declaration: None,
                    pool: None,
                })
            }
        };
        let output = change(&mut entry)?;
        entry.updated_at = Utc::now();
        self.commit(project, vec![entry.clone()], Vec::new())
            .await?;
        Ok((Arc::new(entry), output))
    }
}

/// No tag at all means the default one.
fn tag_set(tags: impl IntoIterator<Item = String>) -> Result<BTreeSet<String>> {
    let mut tags: BTreeSet<_> = tags.into_iter().collect();
    tags.iter()
        .try_for_each(|tag| check_catalog_name("tag", tag))?;
    if tags.is_empty() {
        tags.insert(DEFAULT_TAG.into());
    }
    Ok(tags)
}
