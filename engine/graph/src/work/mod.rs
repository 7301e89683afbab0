//! Making one node real: images, steps, processes and children.

mod builder;
mod collect;
mod fork;
mod group;
mod guest;
mod health;
mod image;
mod image_process;
mod job;
mod limits;
mod output;
mod patterns;
mod profile;
mod ready;
mod restart;
mod shares;
mod snapshot;
mod start;
mod take;
mod template;

use std::sync::Arc;

use aenv_control::{BuildPermit, Held, Profile, SnapshotRef, Target, WorkOptions, WorkSandbox};
use aenv_dsl::Kind;
use aenv_model::Project;
use aenv_node_api::{CaptureKind, Credentials};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::builder::{BUILDER_PACKAGES, BUILDER_SUITE};
pub(crate) use self::fork::living_owner;
pub(crate) use self::job::DEFAULT_PARALLEL;
pub(crate) use self::profile::{restrictions, settle};
pub(crate) use self::template::Lineage;
use crate::marks::Marks;
use crate::recipe::{Origin, Recipe};
use crate::results::Picks;
use crate::wire::{ChildResult, Event, Secrets};
use crate::{Error, Graph, Result, results};

pub(crate) type Reporter = Arc<dyn Fn(Event) + Send + Sync>;

pub(crate) struct Work {
    pub graph: Graph,
    pub project: Project,
    pub recipe: Arc<Recipe>,
    pub report: Reporter,
    pub cancel: CancellationToken,
    /// Whose pins apply.
    pub file: Option<String>,
    pub secrets: Arc<Secrets>,
    pub credentials: Option<Credentials>,
    /// Its own cached steps are not to be used.
    pub forced: bool,
    /// Its image's tag is to be looked up again.
    pub refresh: bool,
    pub marks: Marks,
    /// Has a permit for each child that may work at once, of all the jobs of an apply.
    pub children: Option<Arc<Semaphore>>,
    pub picks: Picks,
    pub trace: Option<Arc<crate::board::Trace>>,
}

/// What a node starts from.
struct Parent {
    held: Held,
    /// If it was picked from a job.
    child: Option<ChildResult>,
}

impl Work {
    pub fn new(
        graph: &Graph,
        project: &Project,
        recipe: Arc<Recipe>,
        report: Reporter,
        cancel: CancellationToken,
    ) -> Self {
        Self {
            graph: graph.clone(),
            project: project.to_owned(),
            recipe,
            report,
            cancel,
            file: None,
            secrets: Arc::default(),
            credentials: None,
            forced: false,
            refresh: false,
            marks: graph.0.in_use.marks(),
            children: None,
            picks: Picks::Any,
            trace: None,
        }
    }

    /// What the name of a template, a group, a snapshot or a pool is to stand for.
    pub async fn build(&self) -> Result<Held> {
        for digest in self.recipe.blobs() {
            self.marks.mark(crate::blobs::mark(&self.project, digest));
        }
        self.graph
            .check_blobs(&self.project, self.recipe.blobs().collect())
            .await?;
        match self.recipe.kind {
            Kind::Template => self.template().await,
            Kind::Group => self.group().await,
            _ => self.snapshot().await,
        }
    }

    /// The snapshot that was built before, with today's settings.
    pub async fn resettle(&self, old: &Target) -> Result<Held> {
        let Some(reference) = self.graph.control().snapshots.reference(&old.snapshot) else {
            return self.build().await;
        };
        let settled = match self.recipe.kind {
            Kind::Group => self.group_profile(&self.services().await?)?,
            _ => self.profile(self.parents().await?.first())?,
        };
        let profile = Profile {
            defaults: old.profile.defaults.clone(),
            ..settled
        };
        Ok(Held {
            target: Target {
                snapshot: old.snapshot.clone(),
                profile,
            },
            reference,
        })
    }

    pub fn step(&self, text: String, cached: bool) {
        (self.report)(Event::Step {
            name: self.recipe.name.clone(),
            text,
            cached,
        });
    }

    fn line(&self, line: String) {
        (self.report)(Event::Output {
            name: self.recipe.name.clone(),
            line,
        });
    }

    fn secret(&self, name: &str) -> Result<&str> {
        let unset = || {
            Error::invalid(format!(
                "the secret {name} is not set: export it, and apply again"
            ))
        };
        self.secrets
            .0
            .get(name)
            .map(String::as_str)
            .ok_or_else(unset)
    }

    /// For waits that may be abandoned halfway.
    pub async fn or_cancel<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.cancel
            .run_until_cancelled(future)
            .await
            .ok_or_else(|| Error::conflict("it was cancelled"))
    }

    /// None for a template of an image, several only with `keep`. A lazy parent is built now.
    async fn parents(&self) -> Result<Vec<Parent>> {
        let parents = match &self.recipe.origin {
            Origin::Nothing | Origin::Image(_) => Ok(Vec::new()),
            Origin::Parent(name) => self
                .resolve(name)
                .await
                .map(|held| vec![Parent { held, child: None }]),
            Origin::Picked { job, pick, keep } => self.pick(job, *pick, *keep).await,
        };
        parents.map_err(|error| error.at(self.recipe.origin_place))
    }

    async fn resolve(&self, name: &str) -> Result<Held> {
        let mut lines = self.graph.0.lazy_lines.subscribe();
        let mut resolving = std::pin::pin!(self.or_cancel(async {
            let images = self.graph.image_templates();
            let source = images
                .source(&self.project, self.recipe.authority(), name)
                .await?;
            let names = &self.graph.control().names;
            names.resolve(&self.project, source.reference()).await
        }));
        loop {
            tokio::select! {
                held = &mut resolving => return held?,
                line = lines.recv() => match line {
                    Ok(line) if line.name == name && [&self.project, &Project::built_in()].contains(&&line.project) => {
                        self.line(format!("{name}: {}", line.text));
                    }
                    _ => {}
                },
            }
        }
    }

    async fn pick(&self, job: &str, pick: aenv_dsl::Pick, keep: u32) -> Result<Vec<Parent>> {
        let (run, declaration) = self.graph.job(&self.project, job)?;
        let profile = declaration
            .profile
            .ok_or_else(|| Error::conflict(format!("{job:?} has not finished")))?;
        let best = results::best(run.results().await?, pick, keep);
        if best.is_empty() {
            return Err(Error::invalid(format!(
                "no child of {job:?} has a score: `aenv results {job}` says why"
            )));
        }
        let parent = |child: ChildResult| {
            let gone = || {
                Error::conflict(format!(
                    "the snapshot of child {} of {job:?} was not kept: use --rerun {job}",
                    child.index
                ))
            };
            let reference = run.snapshot(child.index).ok_or_else(gone)?;
            self.line(format!(
                "picked child {} of {job}, which scored {}",
                child.index,
                child.score.unwrap_or(0.0)
            ));
            let target = Target {
                snapshot: reference.id().clone(),
                profile: profile.clone(),
            };
            Ok(Parent {
                held: Held { target, reference },
                child: Some(child),
            })
        };
        best.into_iter().map(parent).collect()
    }

    /// Its parent's profile under its own settings. The steps are still to change the defaults.
    fn profile(&self, parent: Option<&Parent>) -> Result<Profile> {
        let inherited = parent
            .map(|parent| parent.held.target.profile.clone())
            .unwrap_or_default();
        let profile = profile::settle(inherited, &self.recipe);
        profile.check_isolation(&self.graph.control().info)?;
        Ok(profile)
    }

    /// A place within the project's limit, and then the host's. Never taken while waiting for a parent.
    async fn build_permits(&self) -> Result<(BuildPermit, Option<OwnedSemaphorePermit>)> {
        let of_project = self
            .or_cancel(self.graph.control().projects.build_permit(&self.project))
            .await?;
        Ok((
            of_project,
            self.or_cancel(self.graph.0.builds.take(&self.project))
                .await?,
        ))
    }

    async fn launch(
        &self,
        snapshot: &SnapshotRef,
        profile: Profile,
        options: WorkOptions,
    ) -> Result<WorkSandbox> {
        let target = Target {
            snapshot: snapshot.id().clone(),
            profile: self.recipe.with_build_needs(profile),
        };
        self.or_cancel(
            self.graph
                .control()
                .starts
                .start_work(&self.project, &target, options),
        )
        .await?
    }

    /// Not cancelled: what it captures has been paid for.
    async fn capture(&self, sandbox: &WorkSandbox, kind: CaptureKind) -> Result<SnapshotRef> {
        guest::Guest::new(self, sandbox).check_host_disk().await?;
        sandbox.capture(kind).await
    }
}

/// Waits until nothing of the sandbox is left. A failure here takes nothing away from the work that it did.
async fn discard(sandbox: Option<WorkSandbox>) {
    if let Some(sandbox) = sandbox
        && let Err(error) = sandbox.kill().await
    {
        tracing::warn!("a build's sandbox could not be ended: {error}");
    }
}
