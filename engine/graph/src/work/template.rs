//! A template: an image, steps that are cached as files, and one snapshot of memory.
//!
//! A step's key is the key before it and whatever the step can see. The machine, the kernel and envd are left out.

use aenv_control::{Held, Holder, Profile, SnapshotRef, Target, WorkOptions, WorkSandbox};
use aenv_dsl::{Command, Ready};
use aenv_model::{BackendKind, NetworkPolicy, Project};
use aenv_node_api::{CaptureKind, Lock};
use aenv_wire::init::Defaults;
use serde::{Deserialize, Serialize};

use super::guest::Guest;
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
    service: Service,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Service {
    start: Option<Command>,
    ready: Vec<Ready>,
    user: Option<String>,
    workdir: Option<String>,
}

struct Builder<'a> {
    work: &'a Work,
    profile: Profile,
    /// Of the steps.
    network: NetworkPolicy,
    lineage: Lineage,
    key: Digest,
    files: SnapshotRef,
    /// Has exactly `files`. Booting is slow, so it is kept from step to step.
    sandbox: Option<WorkSandbox>,
    saw_secret: bool,
    /// The working directory before any step. As in Docker, an image need not have the one that it names.
    first_workdir: Option<String>,
}

impl Work {
    pub(super) async fn template(&self) -> Result<Held> {
        let parent = self.parents().await?.into_iter().next();
        let mut profile = self.profile(parent.as_ref())?;
        let _permits = self.build_permits().await?;
        let mut lineage = Lineage {
            blobs: self.recipe.blobs().collect(),
            ..Lineage::default()
        };
        let files = match (&self.recipe.origin, &parent) {
            (Origin::Image(image), _) => {
                let imported = self
                    .import(image)
                    .await
                    .map_err(|error| error.at(self.recipe.origin_place))?;
                let aenv_node_api::ImageConfig { env, user, workdir } = imported.config;
                let given = |text: Option<String>| text.filter(|text| !text.is_empty());
                profile.defaults = Defaults {
                    env,
                    user: given(user),
                    workdir: given(workdir),
                };
                lineage.holders.push(imported.holder);
                imported.reference
            }
            (_, Some(parent)) => self.inherit(parent, &mut lineage).await?,
            (_, None) => return Err(Error::invalid("a template needs a `from`")),
        };

        // Layers that a sandbox wrote suit only the backend that it ran on.
        let key = Digest::of(&(
            "aenv steps 1",
            self.graph.control().info.backend,
            files.id(),
        ));
        let first_workdir = profile.defaults.workdir.clone();
        let network = profile::build_network(
            &self.recipe,
            parent.as_ref().map(|parent| &parent.held.target.profile),
        );
        let mut builder = Builder {
            work: self,
            profile,
            network,
            lineage,
            key,
            files,
            sandbox: None,
            saw_secret: false,
            first_workdir,
        };
        let built = builder.build().await;
        discard(builder.sandbox).await;
        built
    }

    async fn inherit(&self, parent: &Parent, lineage: &mut Lineage) -> Result<SnapshotRef> {
        let snapshot = &parent.held.target.snapshot;
        for project in [&self.project, &Project::built_in()] {
            if let Some(Lineage { service, .. }) = self
                .graph
                .records(project, Space::Lineage)
                .get(snapshot.as_str())
                .await?
            {
                lineage.service = service;
            }
        }
        // The places are in another file.
        let service = &mut lineage.service;
        let places = service.start.iter_mut().map(|start| &mut start.place);
        places
            .chain(service.ready.iter_mut().map(|ready| &mut ready.place))
            .for_each(|place| {
                *place = self.recipe.origin_place;
            });
        Ok(self
            .graph
            .control()
            .snapshots
            .held_by(&Holder::Files(snapshot.clone()))
            .unwrap_or_else(|| parent.held.reference.clone()))
    }
}

impl Builder<'_> {
    async fn build(&mut self) -> Result<Held> {
        let work = self.work;
        let mut forced = work.forced;
        let mut lock = None;
        for (index, step) in work.recipe.steps.iter().enumerate() {
            forced |= step.force;
            let op = profile::advance(&mut self.profile.defaults, step);
            if op.needs_sandbox() {
                let title = format!("step {}/{}: {step}", index + 1, work.recipe.steps.len());
                let done = self.step(&op, &title, forced, &mut lock).await;
                done.map_err(|error| error.during(title).at(step.place))?;
            }
        }
        drop(lock);
        self.finish().await
    }

    async fn step(
        &mut self,
        op: &Op,
        title: &str,
        forced: bool,
        lock: &mut Option<Lock>,
    ) -> Result<()> {
        let work = self.work;
        let defaults = self.profile.defaults.clone();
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
        self.lineage.holders.push(holder.clone());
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
            if files.id() != self.files.id() {
                discard(self.sandbox.take()).await;
            }
            self.files = files;
            return Ok(());
        }

        let sandbox = match self.sandbox.take() {
            Some(sandbox) => sandbox,
            None => self.boot(false).await?,
        };
        let sandbox = self.sandbox.insert(sandbox);
        self.saw_secret |= matches!(op, Op::Run { secrets, .. } if !secrets.is_empty());
        if Guest::new(work, sandbox)
            .perform(op, &defaults)
            .await?
            .changed_files
        {
            self.files = work.capture(sandbox, CaptureKind::Step).await?;
        }
        control.snapshots.hold(holder, self.files.clone()).await
    }

    /// Steps see no volume, since a volume's files are in no key.
    async fn boot(&mut self, with_volumes: bool) -> Result<WorkSandbox> {
        let mut profile = Profile {
            network: self.network.clone(),
            ..self.profile.clone()
        };
        profile.defaults = Defaults::default();
        if !with_volumes {
            profile.mounts.clear();
        }
        self.saw_secret = false;
        let sandbox = self
            .work
            .launch(
                &self.files,
                profile,
                WorkOptions {
                    boot: true,
                    ..WorkOptions::default()
                },
            )
            .await?;
        let defaults = &self.profile.defaults;
        if let Some(workdir) = self
            .first_workdir
            .clone()
            .filter(|_| self.first_workdir == defaults.workdir)
        {
            Guest::new(self.work, &sandbox)
                .perform(&Op::Workdir(workdir.into()), defaults)
                .await?;
        }
        Ok(sandbox)
    }

    async fn finish(&mut self) -> Result<Held> {
        let work = self.work;
        let recipe = &self.work.recipe;
        // Containers share the page cache only of files that were there when they booted.
        let is_container = work.graph.control().info.backend == BackendKind::Container;
        let sandbox = match self.sandbox.take() {
            Some(sandbox)
                if !is_container && !self.saw_secret && self.profile.mounts.is_empty() =>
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

        let service = &mut self.lineage.service;
        let defaults = &self.profile.defaults;
        if recipe.start.is_some() || service.start.is_none() {
            service.user = defaults.user.clone();
            service.workdir = defaults.workdir.clone();
        }
        if recipe.serves() {
            service.start = recipe.start.clone().or(service.start.take());
            service.ready.clone_from(&recipe.ready);
        }
        let of_service = Defaults {
            user: service.user.clone(),
            workdir: service.workdir.clone(),
            ..defaults.clone()
        };
        Guest::new(work, sandbox)
            .bring_up(service.start.as_ref(), &service.ready, &of_service)
            .await?;

        work.step("capturing".to_owned(), false);
        let reference = work.capture(sandbox, CaptureKind::Memory).await?;
        let snapshot = reference.id().clone();
        work.graph
            .records(&work.project, Space::Lineage)
            .put(snapshot.as_str(), &self.lineage)
            .await?;
        work.graph
            .control()
            .snapshots
            .hold(Holder::Files(snapshot.clone()), self.files.clone())
            .await?;
        Ok(Held {
            target: Target {
                snapshot,
                profile: self.profile.clone(),
            },
            reference,
        })
    }
}
