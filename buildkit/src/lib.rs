//! A BuildKit client: Dockerfile and context in, image out.
//!
//! It speaks BuildKit's Control API, to a `buildkitd` or to the one inside a Docker engine. While a build runs, BuildKit
//! calls back through a session for the files, for secrets and for registry credentials.

#![forbid(unsafe_code)]

mod daemon;
mod docker;
mod failure;
mod files;
mod log;
mod session;
mod source_map;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use buildkit_proto::moby::buildkit::v1::control_client::ControlClient;
use buildkit_proto::moby::buildkit::v1::{Exporter, SolveRequest, StatusRequest};
use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use crate::daemon::Daemon;
use crate::daemon::LARGEST_MESSAGE;
pub use crate::docker::Engine;
use crate::files::Files;
use crate::log::Log;
use crate::session::Session;

const FRONTEND: &str = "dockerfile.v0";
const SOURCE_MAP_PATIENCE: Duration = Duration::from_secs(20);
/// The log's last lines may come after the build's outcome.
const LOG_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The Dockerfile or its context is at fault.
    #[error("{0}")]
    Build(String),
    /// The daemon is missing, or broke off.
    #[error("{0}")]
    Daemon(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Gives the user and the secret for a registry's host. An identity token has an empty user.
pub type Logins = Arc<dyn Fn(String) -> BoxFuture<'static, Option<(String, String)>> + Send + Sync>;

pub struct Build {
    pub dockerfile: String,
    /// A tar file, which `.dockerignore` has already been applied to.
    pub context: PathBuf,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    /// Runs every step again.
    pub no_cache: bool,
    /// What `RUN --mount=type=secret` may ask for.
    pub secrets: BTreeMap<String, String>,
    pub logins: Option<Logins>,
}

/// The kind of archive that a build wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Archive {
    Oci,
    Docker,
}

impl Build {
    /// Writes the image to `output`, and the log to `lines`. Dropping the future cancels the build.
    pub async fn run(
        self,
        daemon: &Daemon,
        output: &Path,
        lines: mpsc::UnboundedSender<String>,
    ) -> Result<Archive> {
        let channel = daemon.connect().await?;
        let mut control =
            ControlClient::new(channel.clone()).max_decoding_message_size(LARGEST_MESSAGE);
        let id = format!("{:032x}", rand::random::<u128>());
        let files = Files::open(self.context.clone(), self.dockerfile.clone()).await?;
        let session = Session {
            id: id.clone(),
            files,
            output: output.to_owned(),
            logins: self.logins.clone(),
            secrets: self.secrets.clone(),
        };
        let _session = session.open(control.clone());

        // Docker's BuildKit exports only into the engine, so the image passes through there under a name of its own.
        let tag = format!("aenv-build:{id}");
        let exporter = match daemon.docker() {
            Some(_) => Exporter {
                r#type: "moby".into(),
                attrs: [("name".into(), tag.clone())].into(),
            },
            None => Exporter {
                r#type: "oci".into(),
                attrs: HashMap::new(),
            },
        };
        let request = SolveRequest {
            r#ref: id.clone(),
            session: id.clone(),
            frontend: FRONTEND.into(),
            frontend_attrs: self.options(daemon),
            // BuildKit reads these before 0.13, and `exporters` from then on.
            exporter_deprecated: exporter.r#type.clone(),
            exporter_attrs_deprecated: exporter.attrs.clone(),
            exporters: vec![exporter],
            cache: Some(Default::default()),
            // Otherwise BuildKit stores the log, in which a step may have printed a secret.
            internal: true,
            entitlements: Vec::from_iter(daemon.is_sandboxed().then(|| "network.host".into())),
            ..SolveRequest::default()
        };

        let mut log = Log::new(lines);
        let solved = {
            let mut watcher = control.clone();
            let follow = async {
                let Ok(updates) = watcher.status(StatusRequest { r#ref: id.clone() }).await else {
                    return;
                };
                let mut updates = updates.into_inner();
                while let Ok(Some(update)) = updates.message().await {
                    log.add(update);
                }
            };
            let solve = control.solve(request);
            tokio::pin!(follow, solve);
            tokio::select! {
                solved = &mut solve => {
                    let _ = timeout(LOG_PATIENCE, follow).await;
                    solved
                }
                () = &mut follow => solve.await,
            }
        };
        let (step, last_lines) = log.finish().unzip();
        if let Err(status) = solved {
            let mut lines = source_map::from_status(&status);
            if let (None, Some(step)) = (&lines, step) {
                let asking = source_map::ask(channel, &id, self.options(daemon), &step);
                lines = timeout(SOURCE_MAP_PATIENCE, asking).await.ok().flatten();
            }
            return Err(failure::explain(
                &status,
                &self.dockerfile,
                lines,
                &last_lines.unwrap_or_default(),
            ));
        }
        match daemon.docker() {
            Some(engine) => engine
                .take_image(&tag, output)
                .await
                .map(|()| Archive::Docker),
            None => Ok(Archive::Oci),
        }
    }

    fn options(&self, daemon: &Daemon) -> HashMap<String, String> {
        let args = self
            .args
            .iter()
            .map(|(name, value)| (format!("build-arg:{name}"), value.clone()));
        let target = self.target.clone().map(|target| ("target".into(), target));
        let no_cache = self.no_cache.then(|| ("no-cache".into(), String::new()));
        let mut options: HashMap<_, _> = args.chain(target).chain(no_cache).collect();
        if daemon.is_sandboxed() {
            // The "host" is the sandbox, whose network has the policy.
            options.insert("force-network-mode".into(), "host".into());
        }
        if daemon.is_sandboxed() && asks_for_usual_syntax(&self.dockerfile) {
            // With this, BuildKit takes itself to be the frontend that was asked for, and fetches none.
            options.insert("cmdline".into(), FRONTEND.into());
        }
        options
    }
}

/// Whether it begins with `# syntax=docker/dockerfile:1` or the like.
fn asks_for_usual_syntax(dockerfile: &str) -> bool {
    let lines = dockerfile.trim_start_matches('\u{feff}').lines();
    let mut directives = lines.map_while(|line| line.strip_prefix('#')?.split_once('='));
    directives.any(|(name, value)| {
        let frontend = value.trim().trim_start_matches("docker.io/");
        name.trim().eq_ignore_ascii_case("syntax")
            && frontend.starts_with("docker/dockerfile")
            && !frontend.contains("labs")
    })
}
