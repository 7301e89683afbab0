//! The sandbox in which BuildKit builds a Dockerfile.
//!
//! It starts from the files that the template's last build left, or else the project's, and so with their cache. The
//! node fetches the base images for it, so it needs no way to a registry and never has a login.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_control::{Holder, Profile, SnapshotRef, WorkOptions, WorkSandbox};
use aenv_dsl::Kind;
use aenv_guest::Command;
use aenv_model::{Machine, NetworkPolicy, Project};
use aenv_node_api::{Base, Builder as BuilderRequest, CaptureKind, ImageSource};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::guest::{Guest, Running};
use super::{Work, discard, profile};
use crate::recipe::{Image, Recipe};
use crate::wire::Event;
use crate::{Digest, Error, Result, dockerfile};

/// Debian 12's Docker is too old for here-documents.
pub const BUILDER_SUITE: &str = "trixie";
pub const BUILDER_PACKAGES: [&str; 3] = ["ca-certificates", "docker-cli", "docker.io"];

/// `RUN` shares the sandbox's network, so the engine listens only on its socket. It would start containerd itself, but
/// gives it only 15 seconds, which a busy host may not meet.
const ENGINE: &str = r#"
rm -rf /run/containerd /run/docker /run/docker.pid /run/docker.sock
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/run/containerd.toml
containerd --config /run/containerd.toml >/run/containerd.log 2>&1 &
until test -S /run/containerd/containerd.sock; do kill -0 $! || exec cat /run/containerd.log; sleep 0.02; done
echo '{"builder": {"gc": {"enabled": true, "defaultKeepStorage": "10GB"}}}' >/run/engine.json
exec dockerd --config-file /run/engine.json --log-level warn --bridge none --iptables=false --ip-forward=false"#;
const WAIT_FOR_ENGINE: &str =
    "until test -S /run/docker.sock && docker version >/dev/null 2>&1; do sleep 0.05; done";
const DROP_OTHER_IMAGES: &str = r#"docker image ls --format '{{.Repository}}:{{.Tag}}' |
grep -vxF "$BASES" | xargs -r docker image rm >/dev/null; kill "$ENGINE_PID""#;
const ENGINE_TIMEOUT_SECS: u64 = 600;

pub(super) struct Builder<'a> {
    work: &'a Work,
    sandbox: WorkSandbox,
    engine: Running,
    caches: [Holder; 2],
    pub bases: Bases,
}

/// By the name that each has in the engine.
pub(super) struct Bases(BTreeMap<String, Wanted>);

struct Wanted {
    reference: String,
    /// A stage that is not built may name an image that cannot be had.
    digest: Result<String>,
}

impl Work {
    /// Starts one if `source` is a Dockerfile and the host has no builder, and points `source` at it.
    pub(super) async fn builder_for(
        &self,
        source: &mut ImageSource,
    ) -> Result<Option<Builder<'_>>> {
        let ImageSource::Dockerfile {
            dockerfile: text,
            args,
            builder: request,
            ..
        } = source
        else {
            return Ok(None);
        };
        let Some(machine) = self.graph.control().info.builder else {
            return Ok(None);
        };
        let mut bases = BTreeMap::new();
        let mut tags = BTreeMap::new();
        let mut loads = Vec::new();
        for (index, reference) in dockerfile::images(text, args).into_iter().enumerate() {
            let found = self.find_base(&reference).await;
            let tag = match &found {
                Ok((_, digest)) => format!("aenv.invalid/base:{}", Digest::of(digest)),
                Err(_) => format!("aenv.invalid/missing:{index:04}"),
            };
            let digest = found.map(|(source, digest)| {
                loads.push(Base {
                    tag: tag.clone(),
                    source,
                    digest: digest.clone(),
                });
                digest
            });
            tags.insert(reference.clone(), tag.clone());
            bases.insert(tag, Wanted { reference, digest });
        }
        *text = dockerfile::replace_images(text, args, |it| tags.get(it).map(String::as_str));

        let builder = self.start_builder(machine, Bases(bases)).await?;
        *request = Some(BuilderRequest {
            sandbox: builder.sandbox.id().clone(),
            bases: loads,
        });
        Ok(Some(builder))
    }

    async fn find_base(&self, reference: &str) -> Result<(ImageSource, String)> {
        let control = self.graph.control();
        let source = ImageSource::Registry {
            reference: reference.to_owned(),
            credentials: None,
        };
        let authority = self.recipe.authority();
        let source = control
            .projects
            .image_source(&self.project, authority, source)?;
        let digest = self
            .or_cancel(control.snapshots.resolve_image(source.clone()))
            .await??;
        Ok((source, digest))
    }

    async fn start_builder(&self, least: Machine, bases: Bases) -> Result<Builder<'_>> {
        let own = profile::settle(Profile::default(), &self.recipe);
        let network = profile::build_network(&self.recipe, None);
        let caches = [Some(self.recipe.name.as_str()), None].map(|name| self.cache(name, &network));
        let snapshots = &self.graph.control().snapshots;
        let files = match caches.iter().find_map(|cache| snapshots.held_by(cache)) {
            Some(files) => files,
            None => self.builders_image().await?,
        };
        let profile = Profile {
            machine: Machine {
                cpus: least.cpus.max(own.machine.cpus),
                memory_mib: least.memory_mib.max(own.machine.memory_mib),
                disk_mib: least.disk_mib.max(own.machine.disk_mib),
                ..least
            },
            network,
            ..Profile::default()
        };
        let options = WorkOptions {
            boot: true,
            ..WorkOptions::default()
        };
        let sandbox = self.launch(&files, profile, options).await?;

        let guest = Guest::new(self, &sandbox).quietly();
        let mut engine = guest.start(as_root(ENGINE)).await?;
        let ready = guest.run(as_root(WAIT_FOR_ENGINE), Some(ENGINE_TIMEOUT_SECS));
        let started = tokio::select! {
            ready = ready => ready.map(drop),
            ended = guest.wait(&mut engine) => ended.and(Err(Error::internal("it ended"))),
        };
        started.map_err(|error| engine.blame(error).during("starting BuildKit"))?;
        Ok(Builder {
            work: self,
            sandbox,
            engine,
            caches,
            bases,
        })
    }

    /// What was made with one network is not used with another.
    fn cache(&self, template: Option<&str>, network: &NetworkPolicy) -> Holder {
        let backend = self.graph.control().info.backend;
        let key = Digest::of(&("aenv builder 1", backend, network, template));
        let holder = Holder::Step {
            project: self.project.clone(),
            key: key.to_string(),
        };
        self.marks.mark(holder.to_string());
        holder
    }

    /// It is boxed because an import may lead here.
    fn builders_image(&self) -> BoxFuture<'_, Result<SnapshotRef>> {
        let image = Image::Debian {
            suite: BUILDER_SUITE.into(),
            packages: BUILDER_PACKAGES.map(String::from).into(),
        };
        let recipe = Recipe::new(self.recipe.name.clone(), Kind::Template, self.recipe.place);
        let report = self.report.clone();
        let lines_only = move |event| {
            if matches!(event, Event::Output { .. }) {
                report(event);
            }
        };
        let work = Work::new(
            &self.graph,
            &Project::built_in(),
            Arc::new(recipe),
            Arc::new(lines_only),
            self.cancel.clone(),
        );
        async move {
            let imported = work.import(&image, false).await;
            let imported = imported.map_err(|error| error.during("getting BuildKit"))?;
            Ok(imported.reference)
        }
        .boxed()
    }
}

fn as_root(script: &str) -> Command {
    Command::shell(script).user("0").cwd("/")
}

impl Bases {
    pub fn in_users_words(&self, text: String) -> String {
        let restore =
            |text: String, (tag, it): (&String, &Wanted)| text.replace(tag, &it.reference);
        self.0.iter().fold(text, restore)
    }

    /// Why a base that the build stopped at could not be had.
    pub fn cause_of(&self, error: &Error) -> Option<Error> {
        let mut named = self
            .0
            .iter()
            .filter(|(tag, _)| error.message.contains(*tag));
        named.find_map(|(_, base)| base.digest.clone().err())
    }
}

impl Builder<'_> {
    /// Keeps the cache, even of a build that failed, and gives its outcome.
    pub async fn finish<T>(mut self, built: Result<T>) -> Result<T> {
        let built = match built {
            Ok(image) => Ok(image),
            Err(error) => Err(self.with_limits_hit(error).await),
        };
        if let Err(error) = self.keep_cache().await {
            tracing::warn!(%error, "a Dockerfile's cache could not be kept");
        }
        discard(Some(self.sandbox)).await;
        built
    }

    async fn with_limits_hit(&mut self, mut error: Error) -> Error {
        if let Ok(measured) = self.sandbox.measure().await
            && measured.status.limits_hit.memory
        {
            let mib = measured.status.machine.memory_mib;
            error.message +=
                &format!("\nThe build ran out of its {mib} MiB: a larger `memory` gives it more");
        }
        error
    }

    async fn keep_cache(&mut self) -> Result<()> {
        let guest = Guest::new(self.work, &self.sandbox).quietly();
        let bases = Vec::from_iter(self.bases.0.keys().map(String::as_str)).join("\n");
        let stop = as_root(DROP_OTHER_IMAGES)
            .env("BASES", bases)
            .env("ENGINE_PID", self.engine.pid().to_string());
        guest.run(stop, Some(ENGINE_TIMEOUT_SECS)).await?;
        let patience = std::time::Duration::from_secs(ENGINE_TIMEOUT_SECS);
        guest.within(patience, guest.wait(&mut self.engine)).await?;
        let files = self.work.capture(&self.sandbox, CaptureKind::Disk).await?;
        let snapshots = &self.work.graph.control().snapshots;
        for cache in &self.caches {
            snapshots.hold(cache.clone(), files.clone()).await?;
        }
        Ok(())
    }
}
