//! A template: an image, steps that are cached as files, and one snapshot of memory.
//!
//! A step's key is the key before it and whatever the step can see. The machine, the kernel and envd are left out.

use aenv_control::{Held, Holder, Profile, SnapshotRef, Target, WorkOptions, WorkSandbox};
use aenv_model::{BackendKind, NetworkPolicy, Project};
use aenv_node_api::{CaptureKind, Lock};
use aenv_wire::init::Defaults;
use serde::{Deserialize, Serialize};

use super::guest::Guest;
use super::start::Startup;
use super::{Parent, Work, discard, profile};
use crate::recipe::{Op, Origin};
use crate::records::Space;
use crate::{Digest, Error, Result};

/// How a template's snapshot was made. It keeps those steps in the cache for as long as the snapshot lives.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lineage {
    pub holders: Vec<Holder>,
    pub blobs: Vec<Digest>,
    /// For a template that is from this one and starts nothing of its own.
    #[serde(rename = "service")]
    pub(super) startup: Startup,
}

/// What a template or a service is before it boots for the last time.
pub(super) struct Files {
    pub reference: SnapshotRef,
    pub profile: Profile,
    pub lineage: Lineage,
    /// The working directory before any step. As in Docker, an image need not have the one that it names.
    first_workdir: Option<String>,
}

pub(super) struct Builder<'a> {
    work: &'a Work,
    pub files: Files,
    /// Of the steps.
    network: NetworkPolicy,
    key: Digest,
    /// Has exactly `files`. Booting is slow, so it is kept from step to step.
    sandbox: Option<WorkSandbox>,
    saw_secret: bool,
}

impl Lineage {
    pub(super) fn of_group(services: impl Iterator<Item = Self>) -> Self {
        let mut group = Self::default();
        for service in services {
            group.holders.extend(service.holders);
            group.blobs.extend(service.blobs);
        }
        group
    }
}

impl Files {
    pub async fn make_workdir(&self, guest: &Guest<'_>) -> Result<()> {
        let defaults = &self.profile.defaults;
        if let Some(workdir) = self
            .first_workdir
            .clone()
            .filter(|_| self.first_workdir == defaults.workdir)
        {
            guest
                .perform(&Op::Workdir(workdir.into()), defaults)
                .await?;
        }
        Ok(())
    }
}

impl Work {
    pub(super) async fn template(&self) -> Result<Held> {
        let parent = self.parents().await?.into_iter().next();
        let profile = self.profile(parent.as_ref())?;
        let _permits = self.build_permits().await?;
        let mut builder = self.builder(parent.as_ref(), profile).await?;
        let built = async {
            builder.run_steps().await?;
            builder.finish().await
        };
        let built = built.await;
        discard(builder.sandbox).await;
        built
    }

    /// At the files of its image or its parent.
    pub(super) async fn builder(
        &self,
        parent: Option<&Parent>,
        mut profile: Profile,
    ) -> Result<Builder<'_>> {
        let at_source = |error: Error| error.at(self.recipe.origin_place);
        let needs_process = self.recipe.needs_image_process();
        let mut lineage = Lineage {
            blobs: self.recipe.blobs().collect(),
            ..Lineage::default()
        };
        let reference = match (&self.recipe.origin, parent) {
            (Origin::Image(image), _) => {
                let imported = self.import(image, needs_process).await.map_err(at_source)?;
                let aenv_node_api::ImageConfig {
                    env,
                    user,
                    workdir,
                    process,
                } = imported.config;
                let given = |text: Option<String>| text.filter(|text| !text.is_empty());
                profile.defaults = Defaults {
                    env,
                    user: given(user),
                    workdir: given(workdir),
                };
                lineage.startup.image = process;
                lineage.holders.push(imported.holder);
                imported.reference
            }
            (_, Some(parent)) => self
                .inherit(parent, &mut lineage)
                .await
                .map_err(at_source)?,
            (_, None) => return Err(Error::invalid("a template needs a `from`")),
        };
        if needs_process && lineage.startup.image.is_none() {
            let unknown = || {
                Error::invalid(
                    "the command of the image that it comes from is not known: start from that image itself, or give `start` a command",
                )
            };
            let process = self
                .process_of_ancestor()
                .await
                .and_then(|process| process.ok_or_else(unknown));
            lineage.startup.image = Some(process.map_err(at_source)?);
        }

        // Layers that a sandbox wrote suit only the backend that it ran on.
        let key = Digest::of(&(
            "aenv steps 1",
            self.graph.control().info.backend,
            reference.id(),
        ));
        let inherited = parent.map(|parent| &parent.held.target.profile);
        Ok(Builder {
            work: self,
            files: Files {
                first_workdir: profile.defaults.workdir.clone(),
                reference,
                profile,
                lineage,
            },
            network: profile::build_network(&self.recipe, inherited),
            key,
            sandbox: None,
            saw_secret: false,
        })
    }

    async fn inherit(&self, parent: &Parent, lineage: &mut Lineage) -> Result<SnapshotRef> {
        let snapshot = &parent.held.target.snapshot;
        for project in [&self.project, &Project::built_in()] {
            if let Some(Lineage { startup, .. }) = self
                .graph
                .records(project, Space::Lineage)
                .get(snapshot.as_str())
                .await?
            {
                lineage.startup = startup;
            }
        }
        lineage.startup.move_to(self.recipe.origin_place);
        Ok(self
            .graph
            .control()
            .snapshots
            .held_by(&Holder::Files(snapshot.clone()))
            .unwrap_or_else(|| parent.held.reference.clone()))
    }
}

impl Builder<'_> {
    pub async fn run_steps(&mut self) -> Result<()> {
        let work = self.work;
        let mut forced = work.forced;
        let mut lock = None;
        for (index, step) in work.recipe.steps.iter().enumerate() {
            forced |= step.force;
            let op = profile::advance(&mut self.files.profile.defaults, step);
            if op.needs_sandbox() {
                let title = format!("step {}/{}: {step}", index + 1, work.recipe.steps.len());
                let done = self.step(&op, &title, forced, &mut lock).await;
                done.map_err(|error| error.during(title).at(step.place))?;
            }
        }
        let Files {
            lineage, profile, ..
        } = &mut self.files;
        lineage.startup =
            std::mem::take(&mut lineage.startup).under(&work.recipe, &profile.defaults);
        Ok(())
    }

    /// One that has the files so far.
    pub async fn sandbox(&mut self) -> Result<&WorkSandbox> {
        let sandbox = match self.sandbox.take() {
            Some(sandbox) => sandbox,
            None => self.boot(false).await?,
        };
        Ok(self.sandbox.insert(sandbox))
    }

    pub async fn into_files(self) -> Files {
        discard(self.sandbox).await;
        self.files
    }

    async fn step(
        &mut self,
        op: &Op,
        title: &str,
        forced: bool,
        lock: &mut Option<Lock>,
    ) -> Result<()> {
        let work = self.work;
        let defaults = self.files.profile.defaults.clone();
        let control = work.graph.control();
        self.key = match op {
            // A longer timeout makes the same files.
            Op::Run {
                command,
                user,
                secrets,
                ..
            } => Digest::of(&(self.key, command, user, secrets, &defaults)),
            _ => Digest::of(&(self.key, op, &defaults.user, &defaults.workdir)),
        };
        if matches!(op, Op::Run { .. }) && self.network != NetworkPolicy::default() {
            self.key = Digest::of(&(self.key, &self.network));
        }
        let holder = Holder::Step {
            project: work.project.clone(),
            key: self.key.to_string(),
        };
        work.marks.mark(holder.to_string());
        self.files.lineage.holders.push(holder.clone());
        // The last step's lock is let go only now. So builds with the same steps stay in order: the one that has a
        // sandbox runs them all, and the others find them cached.
        *lock = Some(
            work.or_cancel(work.graph.0.locks.lock(&holder.to_string()))
                .await?,
        );

        let cached = control.snapshots.held_by(&holder).filter(|_| !forced);
        aenv_control::metrics::looked_up("step", cached.is_some());
        work.step(title.to_owned(), cached.is_some());
        if let Some(files) = cached {
            if files.id() != self.files.reference.id() {
                discard(self.sandbox.take()).await;
            }
            self.files.reference = files;
            return Ok(());
        }

        let sandbox = self.sandbox().await?;
        let performed = Guest::new(work, sandbox).perform(op, &defaults).await?;
        if performed.changed_files {
            self.files.reference = work.capture(sandbox, CaptureKind::Step).await?;
        }
        self.saw_secret |= matches!(op, Op::Run { secrets, .. } if !secrets.is_empty());
        control
            .snapshots
            .hold(holder, self.files.reference.clone())
            .await
    }

    /// Steps see no volume, since a volume's files are in no key.
    async fn boot(&mut self, with_volumes: bool) -> Result<WorkSandbox> {
        let mut profile = Profile {
            network: self.network.clone(),
            ..self.files.profile.clone()
        };
        profile.defaults = Defaults::default();
        if !with_volumes {
            profile.mounts.clear();
        }
        self.saw_secret = false;
        let sandbox = self
            .work
            .launch(
                &self.files.reference,
                profile,
                WorkOptions {
                    boot: true,
                    ..WorkOptions::default()
                },
            )
            .await?;
        // A plan refuses a declared group. This is for a snapshot of one, and for an SDK's build.
        if let Some(parent) = self.work.recipe.parent()
            && !sandbox.status().await?.services.is_empty()
        {
            discard(Some(sandbox)).await;
            let message = format!(
                "{parent:?} has a group's services, and a template or a service is one machine: name a template"
            );
            return Err(Error::invalid(message).at(self.work.recipe.origin_place));
        }
        self.files
            .make_workdir(&Guest::new(self.work, &sandbox))
            .await?;
        Ok(sandbox)
    }

    async fn finish(&mut self) -> Result<Held> {
        let work = self.work;
        // Containers share the page cache only of files that were there when they booted.
        let is_container = work.graph.control().info.backend == BackendKind::Container;
        let sandbox = match self.sandbox.take() {
            Some(sandbox)
                if !is_container && !self.saw_secret && self.files.profile.mounts.is_empty() =>
            {
                sandbox
            }
            unfit => {
                discard(unfit).await;
                work.step("booting".to_owned(), false);
                self.boot(true).await?
            }
        };
        let sandbox = self.sandbox.insert(sandbox);

        Guest::new(work, sandbox)
            .bring_up(&self.files.lineage.startup, &self.files.profile.defaults)
            .await?;

        work.step("capturing".to_owned(), false);
        let reference = work.capture(sandbox, CaptureKind::Memory).await?;
        let snapshot = reference.id().clone();
        work.graph
            .records(&work.project, Space::Lineage)
            .put(snapshot.as_str(), &self.files.lineage)
            .await?;
        work.graph
            .control()
            .snapshots
            .hold(
                Holder::Files(snapshot.clone()),
                self.files.reference.clone(),
            )
            .await?;
        Ok(Held {
            target: Target {
                snapshot,
                profile: self.files.profile.clone(),
            },
            reference,
        })
    }
}
