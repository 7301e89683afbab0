//! Creating and forking: one snapshot, and a start or a claim for each child.

mod work;

use std::sync::Arc;

use aenv_model::{BackendKind, Mount, Project};
use aenv_node_api::{CaptureKind, GetSnapshot, SandboxId, SnapshotId, Start, State};
use chrono::Utc;
use futures::future::join_all;

pub use self::work::{WorkOptions, WorkSandbox};
use crate::launcher::Hooks;
use crate::names::Resolved;
use crate::sandbox::{Lifecycle, OnTimeout, Position, Request, Role, Sandbox, child_seed};
use crate::sandboxes::LockedSandbox;
use crate::table::Row;
use crate::{Error, ErrorKind, Held, Result, Sandboxes, Target, metrics};

/// The most children of one call.
pub const MAX_FORKS: u32 = 10_000;

/// How each child's start ended.
type Children = Vec<Result<Arc<Sandbox>>>;

/// What children come from.
struct Source {
    resolved: Resolved,
    parent: Option<Arc<Sandbox>>,
}

/// A child that has its row and is yet to start.
struct Child {
    locked: LockedSandbox,
    spare: Option<Arc<Sandbox>>,
}

enum Entered {
    Children(Vec<Child>),
    /// An earlier request had the same idempotency key.
    Repeat(Arc<Row>),
}

pub struct Starts {
    sandboxes: Arc<Sandboxes>,
}

impl Starts {
    pub(crate) fn new(sandboxes: Arc<Sandboxes>) -> Arc<Self> {
        Arc::new(Self { sandboxes })
    }

    /// Starts one sandbox from a name.
    pub async fn create(
        self: &Arc<Self>,
        project: &Project,
        reference: &str,
        request: Request,
    ) -> Result<Arc<Sandbox>> {
        check_request(1, &request)?;
        let resolved = self
            .sandboxes
            .admission
            .names
            .resolve_named(project, reference)
            .await?;
        let child = self.start_from(project, resolved, 1, request).await?.pop();
        child.unwrap_or_else(|| Err(Error::invalid("the request names no child")))
    }

    /// Starts children of a name or of a sandbox. An error means that none was tried.
    pub async fn fork(
        self: &Arc<Self>,
        project: &Project,
        source: &str,
        count: u32,
        request: Request,
    ) -> Result<Children> {
        if let Ok(id) = source.parse::<SandboxId>()
            && self.sandboxes.get(project, &id).is_ok()
        {
            return self.fork_sandbox(project, &id, count, request).await;
        }
        check_request(count, &request)?;
        let resolved = self.sandboxes.admission.names.try_resolve(project, source).await?.ok_or_else(|| {
            Error::not_found(format!(
                "{source:?} does not exist in project {project:?} as a template, snapshot, pool or sandbox"
            ))
        })?;
        self.start_from(project, resolved, count, request).await
    }

    /// Starts children of a snapshot that the caller has already found.
    pub async fn fork_target(
        self: &Arc<Self>,
        project: &Project,
        source_name: &str,
        held: Held,
        count: u32,
        request: Request,
    ) -> Result<Children> {
        check_request(count, &request)?;
        let template_id = self
            .sandboxes
            .admission
            .names
            .template_id(project, source_name);
        self.start_from(
            project,
            Resolved {
                name: source_name.to_owned(),
                template_id,
                held,
            },
            count,
            request,
        )
        .await
    }

    /// The parent stays running or paused, with its id and its timeout.
    pub async fn fork_sandbox(
        self: &Arc<Self>,
        project: &Project,
        id: &SandboxId,
        count: u32,
        request: Request,
    ) -> Result<Children> {
        check_request(count, &request)?;
        let this = self.clone();
        let fork = move |locked: LockedSandbox| async move {
            let Sandboxes {
                launcher,
                admission,
                ..
            } = &*this.sandboxes;
            let parent = locked.get();
            admission.check_project_limit(
                &launcher.table.lock(),
                &parent.project,
                count as usize,
            )?;
            let held = locked
                .capture(if request.boot {
                    CaptureKind::DiskFork
                } else {
                    CaptureKind::Fork
                })
                .await?;
            drop(locked);
            let project = parent.project.clone();
            let resolved = Resolved {
                name: parent.template.clone(),
                template_id: parent.template_id.clone(),
                held,
            };
            this.start_children(
                &project,
                Source {
                    resolved,
                    parent: Some(parent),
                },
                count,
                request,
            )
            .await
        };
        self.sandboxes.operate(project, id, fork).await
    }

    async fn start_from(
        self: &Arc<Self>,
        project: &Project,
        resolved: Resolved,
        count: u32,
        request: Request,
    ) -> Result<Children> {
        let this = self.clone();
        let project = project.clone();
        let start = async move {
            this.start_children(
                &project,
                Source {
                    resolved,
                    parent: None,
                },
                count,
                request,
            )
            .await
        };
        self.sandboxes.launcher.tasks.finish(start).await
    }

    async fn start_children(
        &self,
        project: &Project,
        source: Source,
        count: u32,
        request: Request,
    ) -> Result<Children> {
        let target = self
            .requested_target(project, &source.resolved.held.target, &request)
            .await?;
        let children = loop {
            match self.enter(project, &source, &target, count, &request)? {
                Entered::Children(children) => break children,
                Entered::Repeat(row) => {
                    let first = LockedSandbox::wait_for(self.sandboxes.clone(), row)
                        .await
                        .get();
                    if first.idempotency != request.idempotency {
                        return Err(Error::conflict(
                            "this idempotency key was used for a different request",
                        ));
                    }
                    if first.state() != State::Stopped {
                        return Ok(vec![Ok(first)]);
                    }
                }
            }
        };
        Ok(self
            .hand_out(project, children, &target, request.boot)
            .await)
    }

    /// The source's target with the request applied.
    async fn requested_target(
        &self,
        project: &Project,
        source: &Target,
        request: &Request,
    ) -> Result<Target> {
        let launcher = &self.sandboxes.launcher;
        let mut target = source.clone();
        let profile = &mut target.profile;
        profile.machine = profile.machine.resized(request.cpus, request.memory_mib)?;
        if request.boot {
            profile.drop_processes();
        } else if profile.machine != source.profile.machine
            && launcher.node.info().backend == BackendKind::Firecracker
        {
            let snapshot = launcher
                .node
                .ask(GetSnapshot(source.snapshot.clone()))
                .await?;
            if let Some(captured) = snapshot.memory {
                return Err(Error::invalid(format!(
                    "this snapshot's memory needs a microVM with {} CPUs and {} MiB: build a template of the size that \
                     you want, or take the snapshot without memory",
                    captured.cpus, captured.memory_mib
                )));
            }
        }
        profile.defaults.env.extend(request.env.clone());
        if let Some(egress) = &request.egress {
            profile.network.requested = egress.rules();
        }
        for Mount { volume, path } in &request.mounts {
            let volume = launcher
                .volumes
                .get(project, volume)
                .map_or_else(|| volume.clone(), |it| it.name.clone());
            profile.mounts.retain(|mount| mount.path != *path);
            profile.mounts.push(Mount {
                volume,
                path: path.clone(),
            });
        }
        Ok(target)
    }

    /// Checks the limits, takes warm spares and enters the children in the table, all in one step.
    fn enter(
        &self,
        project: &Project,
        source: &Source,
        target: &Target,
        count: u32,
        request: &Request,
    ) -> Result<Entered> {
        let Sandboxes {
            launcher,
            admission,
            ..
        } = &*self.sandboxes;
        let indexes = request
            .indexes
            .clone()
            .unwrap_or_else(|| (0..count).collect());
        let mut rows = launcher.table.lock();
        launcher.check_profile(project, &target.profile)?;
        launcher.volumes.resolve(project, &target.profile.mounts)?;
        if let Some(row) = request
            .idempotency
            .as_ref()
            .and_then(|it| rows.with_idempotency_key(project, &it.key))
        {
            return Ok(Entered::Repeat(row));
        }
        launcher.projects.check_disk_share(project)?;
        admission.check_project_limit(&rows, project, indexes.len())?;
        let pool = match source.parent {
            Some(_) => None,
            None => admission.choose_pool(&rows, project, &source.resolved.name, indexes.len())?,
        };

        let seed = request.seed.or((count > 1).then(rand::random));
        let created_at = Utc::now();
        let mut children = Vec::new();
        for index in indexes {
            let position = seed.map(|seed| Position {
                index,
                count,
                seed: child_seed(seed, index),
            });
            let spare = if request.boot {
                None
            } else {
                admission
                    .pools
                    .claim(&rows, project, target, pool.as_deref())
            };
            let spare = spare.map(|row| row.get());
            metrics::looked_up("pool", spare.is_some());
            let template_id = &source.resolved.template_id;
            let blank = Sandbox::new(
                Role::Listed,
                project,
                template_id,
                target.profile.clone(),
                position,
                spare.as_deref(),
            );
            let row = rows.insert(Sandbox {
                pool: pool.clone(),
                created_at,
                ..as_requested(blank, source, request)
            });
            children.push(Child {
                locked: LockedSandbox::of_new(self.sandboxes.clone(), row),
                spare,
            });
        }
        Ok(Entered::Children(children))
    }

    /// Starts children side by side. Their clocks start together, so that none times out while a sibling is starting.
    async fn hand_out(
        &self,
        project: &Project,
        children: Vec<Child>,
        target: &Target,
        boot: bool,
    ) -> Children {
        let launcher = &self.sandboxes.launcher;
        let room = &self.sandboxes.admission.displace_spares(project).await;
        let launches = children
            .into_iter()
            .map(|Child { locked, spare }| async move {
                let launch = async {
                    room.clone()?;
                    self.launch(
                        &locked.get(),
                        &target.snapshot,
                        boot,
                        spare,
                        Hooks::of(&target.profile),
                    )
                    .await
                };
                match launch.await {
                    Ok(()) => Ok(locked),
                    Err(error) => {
                        // The node may have started it even so, if only its answer was lost.
                        let _ = launcher.discard(&locked.row).await;
                        Err(error.with_way_out("fork"))
                    }
                }
            });
        let launched = join_all(launches).await;
        let mut started = Vec::new();
        for locked in launched.iter().flatten() {
            locked.row.touch();
            locked.update(|sandbox| {
                sandbox.hand_out();
                sandbox.begin_run(None);
            });
            started.push(locked.get());
        }
        let saved = self.sandboxes.save_all(&started).await;
        if saved.is_err() {
            join_all(
                launched
                    .iter()
                    .flatten()
                    .map(|locked| launcher.discard(&locked.row)),
            )
            .await;
        }
        launched
            .into_iter()
            .map(|locked| locked.and_then(|locked| saved.clone().map(|()| locked.get())))
            .collect()
    }

    /// Makes the fork contract true of a spare, or else of a new sandbox. After a failure the caller discards the row.
    async fn launch(
        &self,
        wanted: &Sandbox,
        snapshot: &SnapshotId,
        boot: bool,
        spare: Option<Arc<Sandbox>>,
        hooks: Hooks<'_>,
    ) -> Result<()> {
        let Sandboxes {
            launcher,
            admission,
            ..
        } = &*self.sandboxes;
        if let Some(spare) = spare {
            match launcher.configure(wanted, &spare, hooks).await {
                Err(error) if error.kind != ErrorKind::Invalid => {
                    tracing::warn!(sandbox = %wanted.id, %error, "a warm sandbox was unusable; starting another");
                    launcher.kill(wanted.id.clone()).await?;
                }
                outcome => return outcome,
            }
        }
        let started = admission
            .admit(
                &wanted.project,
                Start {
                    boot,
                    ..launcher.start_request(wanted, snapshot)?
                },
            )
            .await;
        started.map_err(|error| {
            admission
                .names
                .explain_damage(&wanted.project, snapshot, error)
        })?;
        // Hooks run after the start has left its queue, so that a slow one holds up nobody else's.
        launcher.configure(wanted, wanted, hooks).await
    }
}

fn as_requested(blank: Sandbox, source: &Source, request: &Request) -> Sandbox {
    let parent = source.parent.as_deref();
    let mut labels = parent
        .map_or(&blank.profile.labels, |parent| &parent.labels)
        .clone();
    labels.extend(request.labels.clone());
    let mut env = parent.map(|parent| parent.env.clone()).unwrap_or_default();
    env.extend(request.env.clone());
    let mut requested_mounts = parent
        .map(|parent| parent.requested_mounts.clone())
        .unwrap_or_default();
    requested_mounts.extend(request.mounts.iter().map(|mount| mount.path.clone()));
    let lifecycle = Lifecycle {
        timeout: request
            .timeout
            .or(blank.profile.timeouts.default)
            .or(request.fallback_timeout),
        ..request
            .lifecycle
            .or(parent.map(|parent| parent.lifecycle))
            .unwrap_or_default()
    };
    Sandbox {
        source: parent.map_or_else(
            || source.resolved.name.clone(),
            |parent| parent.id.to_string(),
        ),
        template: source.resolved.name.clone(),
        owner: request.owner.clone(),
        env,
        requested_mounts,
        labels,
        lifecycle,
        ingress: request
            .ingress
            .clone()
            .or(parent.map(|parent| parent.ingress.clone()))
            .unwrap_or_default(),
        internet_access: match &request.egress {
            Some(egress) => egress.internet_access,
            None => parent.and_then(|parent| parent.internet_access),
        },
        idempotency: request.idempotency.clone(),
        ..blank
    }
}

fn check_request(count: u32, request: &Request) -> Result<()> {
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Error::invalid(format!(
            "the count must be 1 to {MAX_FORKS}, not {count}"
        )));
    }
    if let Some(index) = request
        .indexes
        .iter()
        .flatten()
        .find(|index| **index >= count)
    {
        return Err(Error::invalid(format!(
            "a fork of {count} has no child {index}"
        )));
    }
    for (name, value) in &request.env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!(
                "variable {name:?}: a name cannot be empty or hold '=', nor either a NUL"
            )));
        }
    }
    for (position, Mount { path, .. }) in request.mounts.iter().enumerate() {
        let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
        if !path
            .strip_prefix('/')
            .is_some_and(|rest| rest.trim_end_matches('/').split('/').all(plain))
        {
            return Err(Error::invalid(format!(
                "cannot mount at {path:?}: give an absolute path, such as /mnt/data"
            )));
        }
        if request.mounts[..position]
            .iter()
            .any(|earlier| earlier.path == *path)
        {
            return Err(Error::invalid(format!(
                "two volumes are mounted at {path:?}"
            )));
        }
    }
    if request.lifecycle.is_some_and(|lifecycle| {
        lifecycle.auto_resume && lifecycle.on_timeout == OnTimeout::PauseFiles
    }) {
        return Err(Error::invalid(
            "auto-resume needs a pause that keeps memory",
        ));
    }
    Ok(())
}
