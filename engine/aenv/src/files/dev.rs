//! `dev`: applies a file whenever it changes, in a project of its own.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use aenv_api::native::{self, Status};
use aenv_dsl::{BUILT_IN_TEMPLATES, Body, Kind, Loaded, Node, Project, Spec, Watched};
use aenv_graph::client::Prepared;
use aenv_graph::wire::Options;
use anyhow::{Result, bail, ensure};
use clap::Args;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::apply::{apply, describe};
use super::progress::Progress;
use super::watch::{Change, Changes};
use super::{FileArgs, locate, prepare};
use crate::client::Api;
use crate::interrupt::Interrupts;
use crate::output::{self, note};
use crate::sandboxes;
use crate::settings::Settings;

const SUFFIX: &str = ".dev";
const TIDY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Dev {
    #[command(flatten)]
    file: FileArgs,
    /// After each change, run the command in a fresh sandbox of this name
    #[arg(long, value_name = "NAME", requires = "command")]
    run: Option<String>,
    /// The command for --run
    #[arg(last = true, value_name = "CMD", requires = "run")]
    command: Vec<String>,
}

/// The project in which `dev` works, for a file that declares this one.
pub(super) async fn project(api: &Api, declared: Option<&str>) -> Result<String> {
    let own = match declared {
        Some(declared) => declared.to_owned(),
        None => api.get::<Status>("/aenv/v1/status", &[]).await?.project,
    };
    Ok(format!(
        "{}{SUFFIX}",
        own.strip_suffix(SUFFIX).unwrap_or(&own)
    ))
}

/// An apply and the command after it.
struct Round {
    /// Everything that was sent, to tell whether a change changed anything.
    request: Vec<u8>,
    cancel: CancellationToken,
    /// Gives whether it succeeded.
    task: JoinHandle<bool>,
}

#[derive(Default)]
struct Session {
    round: Option<Round>,
    /// The request of a round that has ended, and whether it succeeded.
    ended: Option<(Vec<u8>, bool)>,
    /// What was last said about the file, so that it is said once.
    complaint: String,
    /// The client in the project of `dev`, and a Spec of every pool that it was given, with nothing warm.
    emptied_pools: Option<(Api, Spec)>,
}

impl Dev {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let path = self.file.path()?;
        ensure!(path.is_file(), "{} is not a file", path.display());
        let mut interrupts = Interrupts::new()?;
        let mut session = Session::default();
        let result = tokio::select! {
            result = self.watch(&path, settings, &mut session) => result,
            _ = interrupts.next() => Ok(()),
        };
        tokio::select! {
            _ = tokio::time::timeout(TIDY_TIMEOUT, session.tidy()) => {}
            _ = interrupts.next() => {}
        }
        result.map(|()| ExitCode::SUCCESS)
    }

    async fn watch(&self, path: &Path, settings: &Settings, session: &mut Session) -> Result<()> {
        let mut changes = Changes::new();
        let mut watched = Watched::default();
        let mut change = Change::ToFile;
        loop {
            // Watching starts before reading, or a save between the two would be missed.
            changes.watch(&watched)?;
            let file = path.to_owned();
            let vars = self.file.vars.to_map();
            let loaded = tokio::task::spawn_blocking(move || aenv_dsl::load(&file, &vars)).await?;
            if loaded.watched != watched {
                watched = loaded.watched;
                continue;
            }
            if let Err(error) = self.begin_round(loaded, change, settings, session).await {
                session.complain(&error);
            }
            change = changes.next().await;
        }
    }

    async fn begin_round(
        &self,
        loaded: Loaded,
        change: Change,
        settings: &Settings,
        session: &mut Session,
    ) -> Result<()> {
        let Some(mut spec) = loaded.spec.clone() else {
            return Err(loaded.diagnostics.into());
        };
        if let Some(name) = &self.run {
            check_declared(name, &spec)?;
        }
        let api = Api::connect_hiding(settings, &Vec::from_iter(spec.secrets())).await?;
        let name = project(&api, loaded.project.as_deref()).await?;
        let api = api.in_project(Some(&name));
        let declared = spec.project.take();
        let (limits, place) = declared
            .map(|project| (project.limits, project.place))
            .unwrap_or_default();
        spec.project = Some(Project {
            name: name.clone(),
            limits,
            place,
        });

        // Nothing is pruned: a file that is half saved must not take the cache with it.
        let options = Options {
            adopt: true,
            keep_going: true,
            ..Options::default()
        };
        let prepared = prepare(spec, options)
            .await
            .map_err(|error| locate(error, &loaded))?;
        let request = serde_json::to_vec(&prepared.request)?;
        let was_broken = !std::mem::take(&mut session.complaint).is_empty();
        if session.is_current(&request, change).await {
            if was_broken {
                note!("The file is back to the version that was last applied.");
            }
            return Ok(());
        }
        session.stop_round().await;
        if session.emptied_pools.is_none() {
            note!("Working in the project {name}: reach it with `--project {name}`. Ctrl-C stops.");
        }
        session.remember_pools(&api, &prepared.request.spec);
        output::diagnostics(&loaded.diagnostics);
        let cancel = CancellationToken::new();
        let run = self
            .run
            .clone()
            .map(|source| (source, self.command.clone()));
        let task = tokio::spawn(play_round(api, prepared, loaded, run, cancel.clone()));
        session.round = Some(Round {
            request,
            cancel,
            task,
        });
        Ok(())
    }
}

impl Session {
    /// Prints nothing if it would only repeat itself.
    fn complain(&mut self, error: &anyhow::Error) {
        let complaint = error.to_string();
        if complaint == self.complaint {
            return;
        }
        self.complaint = complaint;
        output::report(error);
        note!(
            "Nothing was applied, and the last good version keeps serving. Waiting for a change."
        );
    }

    /// Saving a file again, unchanged, retries a round that failed.
    async fn is_current(&mut self, request: &[u8], change: Change) -> bool {
        if let Some(round) = self.round.take_if(|round| round.task.is_finished()) {
            self.ended = Some((round.request, round.task.await.unwrap_or(false)));
        }
        match (&self.round, &self.ended) {
            (Some(round), _) => round.request == request,
            (None, Some((ended, succeeded))) => {
                ended == request && (*succeeded || change != Change::ToFile)
            }
            (None, None) => false,
        }
    }

    async fn stop_round(&mut self) {
        if let Some(round) = &mut self.round {
            round.cancel.cancel();
            let _ = (&mut round.task).await;
            self.round = None;
        }
    }

    fn remember_pools(&mut self, api: &Api, spec: &Spec) {
        let earlier = self
            .emptied_pools
            .take()
            .filter(|(_, earlier)| earlier.project == spec.project);
        let earlier = earlier.into_iter().flat_map(|(_, earlier)| earlier.nodes);
        let mut pools: BTreeMap<String, Node> =
            earlier.map(|node| (node.name.clone(), node)).collect();
        for node in &spec.nodes {
            pools.remove(&node.name);
            if let Body::Pool(pool) = &node.body {
                let body = Body::Pool(Box::new(aenv_dsl::Pool {
                    warm: 0,
                    ..(**pool).clone()
                }));
                pools.insert(
                    node.name.clone(),
                    Node {
                        body,
                        ..node.clone()
                    },
                );
            }
        }
        let Spec {
            version,
            file,
            files,
            project,
            outputs,
            ..
        } = spec;
        let file = file.clone();
        let files = files.clone();
        let project = project.clone();
        let nodes = pools.into_values().collect();
        self.emptied_pools = Some((
            api.clone(),
            Spec {
                version: *version,
                file,
                files,
                rows: Vec::new(),
                project,
                nodes,
                outputs: outputs.clone(),
            },
        ));
    }

    /// Builds stay, as the next session's cache, but nothing is kept warm for nobody.
    async fn tidy(&mut self) {
        self.stop_round().await;
        let Some((api, mut spec)) = self.emptied_pools.take() else {
            return;
        };
        let empty = async {
            let status: Status = api.get("/aenv/v1/status", &[]).await?;
            spec.nodes
                .retain(|node| status.pools.iter().any(|pool| pool.name == node.name));
            if !spec.nodes.is_empty() {
                let prepared = prepare(
                    spec,
                    Options {
                        keep_going: true,
                        ..Options::default()
                    },
                )
                .await?;
                apply(&api, prepared, &mut Progress::new(None, true)).await?;
            }
            anyhow::Ok(())
        };
        match empty.await {
            Ok(()) => note!(
                "Stopped. The builds are kept for next time: `aenv destroy --dev` removes them."
            ),
            Err(error) => output::report(
                &error.context("cannot empty the pools: `aenv destroy --dev` removes them"),
            ),
        }
    }
}

/// Nothing is pruned, so a name that the file has dropped would go on serving its last build.
fn check_declared(name: &str, spec: &Spec) -> Result<()> {
    let declared = spec
        .nodes
        .iter()
        .filter(|node| node.kind() != Kind::Volume)
        .map(|node| node.name.as_str());
    let plain_name = name.strip_suffix(":default").unwrap_or(name);
    if declared
        .clone()
        .chain(BUILT_IN_TEMPLATES)
        .any(|known| known == plain_name)
    {
        return Ok(());
    }
    let hint = aenv_dsl::suggest(name, declared).map(|close| format!("; did you mean {close:?}?"));
    bail!(
        "--run {name}: the file declares no such name{}",
        hint.unwrap_or_default()
    )
}

async fn play_round(
    api: Api,
    prepared: Prepared,
    loaded: Loaded,
    run: Option<(String, Vec<String>)>,
    cancel: CancellationToken,
) -> bool {
    let play = async {
        let applied = cancel
            .run_until_cancelled(apply(
                &api,
                prepared,
                &mut Progress::new(Some(&loaded), false),
            ))
            .await;
        let Some(summary) = applied.transpose()? else {
            note!("Cancelled the apply.");
            return Ok(false);
        };
        note!("{}", describe(&summary));
        match run.filter(|_| summary.succeeded()) {
            Some((source, command)) => run_once(&api, source, command, &cancel).await,
            None => Ok(summary.succeeded()),
        }
    };
    let succeeded = play
        .await
        .map_err(|error| output::report(&locate(error, &loaded)))
        .unwrap_or(false);
    if !cancel.is_cancelled() {
        note!("Waiting for a change.");
    }
    succeeded
}

/// The sandbox is deleted however the command ends.
async fn run_once(
    api: &Api,
    source: String,
    command: Vec<String>,
    cancel: &CancellationToken,
) -> Result<bool> {
    let (id, sandbox) = sandboxes::start_one(
        api,
        native::Fork {
            source,
            ..Default::default()
        },
    )
    .await?;
    let run = async {
        sandboxes::relay_output(&mut sandbox.start(&aenv_guest::Command::argv(command)).await?)
            .await
    };
    let exit = cancel.run_until_cancelled(run).await;
    sandboxes::delete(api, &id).await?;
    let Some(exit) = exit.transpose()? else {
        return Ok(false);
    };
    note!("The command ended with {exit}.");
    Ok(exit.success())
}
