use std::collections::{HashMap, HashSet};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_control::{BuildRequests, Catalog, Control};
use aenv_dsl::Spec;
use aenv_model::{Authority, Project};
use aenv_node_api::{Lock, Locks};
use axum::body::Body;
use chrono::{DateTime, Utc};
use tokio::sync::broadcast;

use crate::blobs::{BlobStore, ignore_absent};
use crate::build_permits::BuildPermits;
use crate::builtin::{self, Builtins};
use crate::checkouts::Applicant;
use crate::image_templates::{self, ImageTemplates};
use crate::lazy::{self, LazyLine};
use crate::limits::NewLimits;
use crate::marks::InUse;
use crate::pins::{Pin, Pins};
use crate::plan::{self, Observed, Plan};
use crate::recipe::Recipe;
use crate::records::{self, Records, Space};
use crate::volume_reads::VolumeReads;
use crate::wire::{Change, Checkout, Options, Request, Secrets};
use crate::{Collector, Digest, Error, Mirror, Result, sdk};

/// Builds spend much of their time waiting on the network, so even a small host runs this many.
const FEWEST_BUILDS: usize = 4;
/// Long enough for a cancelled apply to stop.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

/// The server's side of this crate. A cheap handle.
#[derive(Clone)]
pub struct Graph(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    control: Control,
    pub catalog: Catalog,
    /// Emptied at every start.
    pub scratch: PathBuf,
    pub results: PathBuf,
    pub blobs: BlobStore,
    pub checks: crate::integrity::Checks,
    pub boards: crate::board::Boards,
    pub builtins: Builtins,
    pub locks: Locks,
    pub in_use: InUse,
    /// How many builds the host runs at once.
    pub width: usize,
    pub builds: BuildPermits,
    pub lazy_lines: broadcast::Sender<LazyLine>,
    pub sdk: sdk::State,
    pub image_templates: image_templates::State,
    pub mirror: Option<Arc<dyn Mirror>>,
    pub opened_at: DateTime<Utc>,
}

/// A request, checked and planned.
pub(crate) struct Intent {
    /// Without its nodes, which are in the plan.
    pub spec: Spec,
    pub file: Option<String>,
    pub options: Options,
    pub secrets: Arc<Secrets>,
    pub plan: Plan,
    pub new_limits: Option<NewLimits>,
    /// The pins that are new to the file.
    pub moved: Vec<(String, Pin)>,
    pub checkout: Option<Checkout>,
    /// The path from which the same file was last applied, if that is another.
    pub former: Option<String>,
    /// An apply's lock on that path.
    _former_lock: Option<Lock>,
}

impl Intent {
    pub fn written_in(&self, place: aenv_model::Place) -> String {
        let file = self.spec.files.get(place.file as usize);
        file.unwrap_or(&self.spec.file).to_string_lossy().into()
    }

    pub fn changes(&self) -> Vec<Change> {
        let of_project = self.new_limits.iter().map(|new| new.change.clone());
        of_project.chain(self.plan.changes()).collect()
    }
}

impl Graph {
    /// From here on it answers control's `requests`, and collects: unused images' templates, and all that it can
    /// while the disk is short.
    pub async fn open(
        control: Control,
        catalog: Catalog,
        requests: BuildRequests,
        home: &Path,
        mirror: Option<Arc<dyn Mirror>>,
        image_retention: Duration,
    ) -> Result<Self> {
        catalog.migrate("graph", records::MIGRATIONS).await?;
        let root = home.join("graph");
        let scratch = root.join("scratch");
        ignore_absent(tokio::fs::remove_dir_all(&scratch).await)?;
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&scratch)?;
        let blobs = BlobStore::new(root.join("blobs"), scratch.clone());
        let builtins = builtin::load(&blobs, &scratch, &control.info.runtime).await?;
        let width = control.info.parallelism.max(FEWEST_BUILDS);
        let graph = Self(Arc::new(Shared {
            control,
            catalog,
            scratch,
            results: root.join("results"),
            blobs,
            checks: Default::default(),
            boards: Default::default(),
            builtins,
            locks: Locks::default(),
            in_use: InUse::default(),
            width,
            builds: BuildPermits::new(width),
            lazy_lines: broadcast::channel(1024).0,
            sdk: sdk::State::default(),
            image_templates: image_templates::State::new(image_retention),
            mirror,
            opened_at: Utc::now(),
        }));
        if graph.0.mirror.is_some() {
            graph.sdk_builds().take_over().await?;
        }
        let stopping = graph.control().stopping();
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(lazy::answer_requests(graph.clone(), requests)),
        );
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(graph.collector().watch_disk()),
        );
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(graph.collector().watch_image_templates()),
        );
        tokio::spawn(
            stopping
                .clone()
                .run_until_cancelled_owned(crate::disk_shares::watch(graph.clone())),
        );
        graph.prepare_listings(graph.control().names.projects());
        Ok(graph)
    }

    pub fn control(&self) -> &Control {
        &self.0.control
    }

    pub fn collector(&self) -> Collector {
        Collector(self.clone())
    }

    pub fn image_templates(&self) -> ImageTemplates {
        ImageTemplates(self.clone())
    }

    pub fn sdk_builds(&self) -> sdk::SdkBuilds {
        sdk::SdkBuilds(self.clone())
    }

    pub(crate) fn volume_reads<'a>(&'a self, project: &'a Project) -> VolumeReads<'a> {
        VolumeReads {
            graph: self,
            project,
        }
    }

    /// What an apply would do. It changes nothing.
    pub async fn plan(
        &self,
        project: &Project,
        authority: Authority,
        request: Request,
    ) -> Result<Vec<Change>> {
        Ok(self
            .intent(project, authority, request, false)
            .await?
            .changes())
    }

    /// Those of `digests` that have to be uploaded before an apply.
    pub async fn missing_blobs(
        &self,
        project: &Project,
        mut digests: Vec<Digest>,
    ) -> Result<Vec<Digest>> {
        self.check_blobs(project, digests.clone()).await?;
        let graph = self.clone();
        let project = project.to_owned();
        let is_missing = move |digest: &Digest| {
            let blobs = &graph.0.blobs;
            if blobs.contains(&project, *digest) {
                blobs.expect(&project, *digest);
            }
            // Asked again, as it may have been trimmed just before it was expected.
            !blobs.contains(&project, *digest)
        };
        let missing = tokio::task::spawn_blocking(move || {
            digests.retain(is_missing);
            digests
        });
        Ok(missing.await?)
    }

    pub async fn put_blob(&self, project: &Project, digest: Digest, body: Body) -> Result<()> {
        let mut incoming = self.control().projects.incoming(project);
        self.0
            .blobs
            .put(project, body, Some(digest), move |bytes| {
                incoming.add(bytes)
            })
            .await?;
        self.0.checks.trust(&self.0.blobs.path(project, digest)?);
        self.mirror(&self.0.blobs.path(project, digest)?).await
    }

    pub(crate) fn records<'a>(&'a self, project: &'a Project, space: Space) -> Records<'a> {
        Records {
            database: self.0.catalog.pool(),
            project,
            space,
        }
    }

    /// One apply or destroy of a file at a time.
    pub(crate) async fn lock_file(&self, project: &Project, file: &str) -> Result<Lock> {
        let lock = tokio::time::timeout(
            LOCK_TIMEOUT,
            self.0.locks.lock(&format!("file/{project}/{file}")),
        )
        .await;
        lock.map_err(|_| {
            Error::conflict(format!(
                "{file} is being applied by someone else: try again once that ends"
            ))
        })
    }

    pub(crate) async fn intent(
        &self,
        project: &Project,
        authority: Authority,
        request: Request,
        to_apply: bool,
    ) -> Result<Intent> {
        let Request {
            mut spec,
            contents,
            options,
            secrets,
            checkout,
        } = request;
        let graph = self.clone();
        let in_project = project.to_owned();
        let (spec, recipes) = tokio::task::spawn_blocking(move || {
            spec.validate().map_err(Error::invalid)?;
            let declared: HashSet<_> = spec.nodes.iter().map(|node| node.name.clone()).collect();
            let nodes = std::mem::take(&mut spec.nodes).into_iter();
            let images = graph.image_templates();
            let recipe = |node| {
                let recipe = Recipe::from_node(node, &contents)?;
                let recipe = images.spell_parent(&in_project, &declared, recipe)?;
                graph.authorise(&in_project, authority, recipe)
            };
            let recipes: Result<Vec<_>> = nodes.map(|node| recipe(node).map(Arc::new)).collect();
            Ok::<_, Error>((spec, recipes?))
        })
        .await??;
        let file = (!options.unowned).then(|| spec.file.to_string_lossy().into_owned());

        let pins = Pins {
            graph: self,
            project,
            file: file.as_deref(),
        };
        let (former, former_lock) = match &file {
            Some(file) => {
                let applicant = Applicant {
                    file,
                    checkout: checkout.as_ref(),
                    recipes: &recipes,
                    adopt: options.adopt,
                };
                self.former_path(project, applicant, to_apply).await?
            }
            None => (None, None),
        };
        let mut observed = self.observe(project);
        let mut pinned = pins.all().await?;
        let mut moved = pins
            .brought_along(&pinned, &recipes, &observed, former.as_deref())
            .await?;
        pinned.extend(moved.iter().cloned());
        if options.refresh {
            moved.extend(pins.moved(&pinned, &recipes).await?);
            moved.extend(pins.rebased(&pinned, &recipes).await?);
            pinned.extend(moved.iter().cloned());
            // That may have taken minutes.
            observed = self.observe(project);
        }
        if let (Some(former), Some(file)) = (&former, &file) {
            observed.rename_file(former, file);
        }
        observed.outdated = self
            .volume_reads(project)
            .outdated(&recipes, &spec.outputs)
            .await?;
        observed.moved = pinned
            .into_iter()
            .filter(|(_, pin)| pin.moved)
            .map(|(tag, pin)| (tag, pin.digest))
            .collect();

        let limits = self.control().projects.limits(project);
        let new_limits = NewLimits::of(&spec, limits, authority)?;
        tokio::task::spawn_blocking(move || {
            let plan = plan::plan(&recipes, file.as_deref(), &options, &observed)?;
            Ok(Intent {
                spec,
                file,
                options,
                secrets: Arc::new(secrets),
                plan,
                new_limits,
                moved,
                checkout,
                former,
                _former_lock: former_lock,
            })
        })
        .await?
    }

    pub(crate) fn observe(&self, project: &Project) -> Observed {
        let control = self.control();
        let mut children = HashMap::new();
        for owner in control
            .sandboxes
            .list(project)
            .iter()
            .filter_map(|it| crate::work::living_owner(it))
        {
            *children.entry(owner).or_default() += 1;
        }
        Observed {
            runtime: control.info.runtime.clone(),
            names: control
                .names
                .list(project)
                .into_iter()
                .map(|entry| (entry.name().to_owned(), entry))
                .collect(),
            volumes: control
                .volumes
                .list(project)
                .iter()
                .map(|volume| (volume.name.clone(), volume.file.clone()))
                .collect(),
            damaged: self.damaged_names(project),
            moved: HashMap::new(),
            builtins: self
                .0
                .builtins
                .iter()
                .map(|(name, builtin)| (name.clone(), builtin.keys))
                .collect(),
            children,
            outdated: HashMap::new(),
        }
    }
}
