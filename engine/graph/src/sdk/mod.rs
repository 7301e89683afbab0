//! Templates built through E2B's SDKs. They become the same recipes as a file's, and share its step cache.

mod log;
mod recipe;
mod takeover;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::{Entry, Version};
use aenv_model::{Authority, Project};
use axum::body::Body;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::log::{Level, Log, LogEntry};
pub use self::recipe::{BuildRequest, Instruction, Registry};
use self::takeover::Building;
use crate::image_templates::is_of_image;
use crate::records::Space;
use crate::wire::Event;
use crate::work::{Reporter, Work};
use crate::{Digest, Error, Graph, Result};

const TICKET_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct State {
    /// By token. Each lets its holder upload one archive without a key.
    tickets: Mutex<HashMap<String, Ticket>>,
    /// By build id.
    running: Mutex<HashMap<String, Arc<Running>>>,
}

#[derive(Clone)]
struct Ticket {
    project: Project,
    hash: String,
    issued: Instant,
}

struct Running {
    log: Mutex<Log>,
    cancel: CancellationToken,
}

pub struct UploadTicket {
    /// The server has these files already.
    pub present: bool,
    pub token: String,
}

pub struct SdkBuilds(pub(crate) Graph);

impl SdkBuilds {
    /// `hash` is the SDK's name for a `COPY` step's files.
    pub async fn upload_ticket(&self, project: &Project, hash: &str) -> Result<UploadTicket> {
        if hash.len() > 128 || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::invalid(
                "a hash of files is at most 128 letters and digits",
            ));
        }
        let known: Option<Digest> = self.0.records(project, Space::Upload).get(hash).await?;
        let present = known.is_some()
            && self
                .0
                .missing_blobs(project, known.into_iter().collect())
                .await?
                .is_empty();
        let token = hex::encode(rand::random::<[u8; 24]>());
        let mut tickets = self.0.0.sdk.tickets.lock();
        tickets.retain(|_, ticket| ticket.issued.elapsed() < TICKET_LIFETIME);
        tickets.insert(
            token.clone(),
            Ticket {
                project: project.clone(),
                hash: hash.into(),
                issued: Instant::now(),
            },
        );
        Ok(UploadTicket { present, token })
    }

    /// False if the token is not one that was issued, or has been used or has expired.
    pub async fn upload(&self, token: &str, archive: Body) -> Result<bool> {
        let ticket = self.0.0.sdk.tickets.lock().get(token).cloned();
        let Some(ticket) = ticket.filter(|ticket| ticket.issued.elapsed() < TICKET_LIFETIME) else {
            return Ok(false);
        };
        let mut incoming = self.0.control().projects.incoming(&ticket.project);
        let digest = self
            .0
            .0
            .blobs
            .put(&ticket.project, archive, None, move |bytes| {
                incoming.add(bytes)
            })
            .await?;
        self.0
            .mirror(&self.0.0.blobs.path(&ticket.project, digest)?)
            .await?;
        self.0
            .records(&ticket.project, Space::Upload)
            .put(&ticket.hash, &digest)
            .await?;
        self.0.0.sdk.tickets.lock().remove(token);
        Ok(true)
    }

    /// Returns once the build is under way. A request that cannot be built fails it, so that its tags are free again.
    pub async fn start(
        &self,
        project: &Project,
        authority: Authority,
        entry: &Entry,
        build: &Version,
        request: BuildRequest,
    ) -> Result<()> {
        let building = Building {
            name: entry.name().to_owned(),
            authority,
            request,
            starts: 0,
        };
        self.begin(project.clone(), build.clone(), building).await
    }

    async fn begin(&self, project: Project, build: Version, mut building: Building) -> Result<()> {
        let graph = self.0.clone();
        let starting = async move {
            let control = graph.control();
            control
                .names
                .start_build(&project, &building.name, &build.id)
                .await?;
            building.starts += 1;
            if graph.sdk_builds().can_be_taken_over()
                && let Err(error) = graph
                    .records(&project, Space::Building)
                    .put(&build.id, &building)
                    .await
            {
                tracing::warn!(%error, "a build will not outlive this scheduler");
            }
            let Building {
                name,
                authority,
                request,
                ..
            } = building;
            let running = Arc::new(Running {
                log: Mutex::default(),
                cancel: control.stopping().child_token(),
            });
            graph
                .0
                .sdk
                .running
                .lock()
                .insert(build.id.clone(), running.clone());
            let work = graph
                .sdk_builds()
                .work(&project, authority, &name, &build, request, &running)
                .await;
            let refusal = work.as_ref().err().cloned();
            let finishing = tokio::spawn(
                graph
                    .sdk_builds()
                    .finish(project, name, build.id, work, running),
            );
            match refusal {
                Some(error) => finishing.await.map_err(Error::from).and(Err(error)),
                None => Ok(()),
            }
        };
        tokio::spawn(starting).await?
    }

    async fn work(
        &self,
        project: &Project,
        authority: Authority,
        name: &str,
        build: &Version,
        request: BuildRequest,
        running: &Arc<Running>,
    ) -> Result<Work> {
        let mut uploads = HashMap::new();
        for hash in request
            .steps
            .iter()
            .filter_map(|step| step.files_hash.as_ref())
        {
            if let Some(digest) = self.0.records(project, Space::Upload).get(hash).await? {
                uploads.insert(hash.clone(), digest);
            }
        }
        let forced = request.force;
        let credentials = request.credentials()?;
        let recipe = Arc::new(self.0.authorise(
            project,
            authority,
            request.into_recipe(name, build.machine, &uploads)?,
        )?);
        let log = running.clone();
        let report: Reporter = Arc::new(move |event| match event {
            Event::Step {
                text, cached: true, ..
            } => log.log.lock().add(Level::Info, format!("{text} (cached)")),
            Event::Step { text, .. } | Event::Output { line: text, .. } => {
                log.log.lock().add(Level::Info, text)
            }
            _ => {}
        });
        let work = Work::new(&self.0, project, recipe, report, running.cancel.clone());
        for digest in uploads.into_values() {
            work.marks.mark(crate::blobs::mark(project, digest));
            self.0.0.blobs.arrived(project, digest);
        }
        Ok(Work {
            forced,
            refresh: forced,
            credentials,
            ..work
        })
    }

    async fn finish(
        self,
        project: Project,
        name: String,
        id: String,
        work: Result<Work>,
        running: Arc<Running>,
    ) {
        // A task of its own, so that not even a panic leaves the build unfinished.
        let work = work.map(|work| Arc::new(work.traced(None, String::new(), false)));
        let building = work.clone();
        let built = tokio::spawn(async move { building?.build().await })
            .await
            .unwrap_or_else(|error| Err(error.into()));
        if self.can_be_taken_over() && self.0.control().stopping().is_cancelled() {
            return;
        }
        // The log is complete before the status says so.
        let log = {
            let mut log = running.log.lock();
            match &built {
                Ok(_) => log.add(Level::Info, "the template is ready".to_owned()),
                Err(error) => log.fail(error.message.clone(), recipe::stage(error.place)),
            }
            log.clone()
        };
        let saved = self.0.records(&project, Space::Log).put(&id, &log).await;
        let outcome = built
            .as_ref()
            .map(|held| held.target.clone())
            .map_err(|error| error.in_full(None));
        let finished = self
            .0
            .control()
            .names
            .finish_build(&project, &name, &id, outcome)
            .await;
        // After the name has changed, as a change outdates the failures before it.
        if let Ok(work) = &work {
            work.finish_trace(built.as_ref().err(), |_| None).await;
        }
        self.0.0.sdk.running.lock().remove(&id);
        let forgotten = self.forget_building(&project, &id).await;
        if let Err(error) = saved.and(finished).and(forgotten)
            && !running.cancel.is_cancelled()
        {
            tracing::warn!(%project, name, "the end of a build could not be recorded: {error}");
        }
    }

    /// At most `limit` entries, from `offset` on.
    pub async fn log(
        &self,
        project: &Project,
        build: &Version,
        offset: usize,
        limit: usize,
    ) -> Result<Log> {
        let running = self.0.0.sdk.running.lock().get(&build.id).cloned();
        Ok(match running {
            Some(running) => running.log.lock().page(offset, limit),
            None => self
                .0
                .records(project, Space::Log)
                .get::<Log>(&build.id)
                .await?
                .unwrap_or_default()
                .page(offset, limit),
        })
    }

    /// Also stops those of its builds that are running.
    pub async fn delete_template(&self, project: &Project, reference: &str) -> Result<()> {
        let control = self.0.control();
        let reference = &self.0.image_templates().existing(project, reference);
        let name = aenv_control::split_reference(project, reference).0;
        let before = control.names.get(project, name);
        control.names.delete_template(project, reference).await?;
        let after = control.names.get(project, name);
        if let (Some(entry), None) = (&before, &after)
            && is_of_image(entry.name())
        {
            let images = self.0.image_templates();
            images.forget_pin(project, entry.name()).await?;
        }
        if let (Some(entry), None) = (&before, &after) {
            let name = entry.name().to_owned();
            self.0.forget_attempts(project, vec![name]).await?;
        }
        let builds = before
            .iter()
            .flat_map(|entry| &entry.versions)
            .map(|build| build.id.clone());
        let gone: Vec<_> = builds
            .filter(|id| {
                after
                    .as_ref()
                    .is_none_or(|entry| entry.version(id).is_none())
            })
            .collect();
        for id in &gone {
            if let Some(running) = self.0.0.sdk.running.lock().get(id) {
                running.cancel.cancel();
            }
        }
        self.0.records(project, Space::Log).delete(&gone).await
    }

    /// Forgets the logs of builds, and the hashes of uploads, that are gone.
    pub(crate) async fn trim(&self, project: &Project) -> Result<()> {
        let logs = self.0.records(project, Space::Log);
        let uploads = self.0.records(project, Space::Upload);
        let mut ids = logs.keys("").await?;
        let entries = self.0.control().names.list(project);
        let builds: std::collections::HashSet<_> = entries
            .iter()
            .flat_map(|entry| &entry.versions)
            .map(|build| &build.id)
            .collect();
        ids.retain(|id| !builds.contains(id));
        logs.delete(&ids).await?;

        let known = uploads.list::<Digest>("").await?.into_iter();
        let gone = known.filter(|(_, digest)| !self.0.0.blobs.contains(project, *digest));
        uploads
            .delete(&gone.map(|(hash, _)| hash).collect::<Vec<_>>())
            .await
    }
}
