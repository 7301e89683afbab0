//! Looking at sandboxes. Nothing here counts as traffic, so it neither wakes one nor keeps one from being idle.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_model::Project;
use aenv_node_api::{SandboxId, State, Usage};
use aenv_wire::process::{CommandLog, Killer};
use aenv_wire::route::{self, header};
use axum::body::Body;
use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::{Sandboxes, gone, no_sandbox};
use crate::history::{Event, Phase};
use crate::sandbox::Sandbox;
use crate::table::{Row, Tally};
use crate::{Error, Result};

/// Of all the commands of one sandbox, or of one service.
const OUTPUT_BYTES: usize = 256 << 10;
/// The guest is not trusted to keep to that. Old copies of envd give more, and JSON spells some bytes with six.
const LONGEST_ANSWER: usize = 8 << 20;
const MOST_COMMANDS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a guest that does not answer holds up its own pause or deletion.
const LAST_LOOK: Duration = Duration::from_secs(1);
const FRESH: Duration = Duration::from_secs(10);
const MEASURING: Duration = Duration::from_secs(2);
const MEASURED_AT_ONCE: usize = 16;

/// A sandbox's latest commands, oldest first.
pub struct Commands {
    pub list: Vec<CommandLog>,
    /// Why there are none, or why they may be out of date.
    pub note: Option<String>,
}

impl Sandboxes {
    /// The first `limit` of a project's sandboxes and jobs' children, by age.
    pub fn shown(&self, project: &Project, newest_first: bool, limit: usize) -> Vec<Arc<Sandbox>> {
        self.launcher
            .table
            .lock()
            .shown(project, newest_first, limit)
    }

    pub fn tally(&self, project: &Project) -> Tally {
        self.launcher.table.lock().tally(project)
    }

    /// Those that have a sandbox.
    pub fn projects(&self) -> Vec<Project> {
        self.launcher.table.lock().projects()
    }

    /// Those that were lately deleted, in no order.
    pub fn departed(&self, project: &Project) -> Vec<Arc<Sandbox>> {
        self.launcher.remains.departed(project)
    }

    /// One of those that are shown.
    pub fn look_at(&self, project: &Project, id: &SandboxId) -> Result<Arc<Sandbox>> {
        Ok(self.shown_row(project, id)?.get())
    }

    /// One that is shown or was lately deleted, and whether it was.
    pub fn recall(&self, project: &Project, id: &SandboxId) -> Result<(Arc<Sandbox>, bool)> {
        if let Ok(sandbox) = self.look_at(project, id) {
            return Ok((sandbox, false));
        }
        let departed = self.departed(project).into_iter().rfind(|it| it.id == *id);
        Ok((departed.ok_or_else(|| no_sandbox(id))?, true))
    }

    /// Oldest first. The sandbox may have been deleted a short while ago.
    pub fn events(&self, project: &Project, id: &SandboxId) -> Result<Vec<Event>> {
        Ok(self.recall(project, id)?.0.events.clone())
    }

    /// The latest of a project's sandboxes, in the order that they ended.
    pub fn phases(&self, project: &Project) -> Vec<Phase> {
        self.launcher.table.lock().phases(project)
    }

    /// Recent samples, oldest first. It also brings the limits that the sandbox has hit up to date.
    pub async fn measure(&self, project: &Project, id: &SandboxId) -> Result<Vec<Usage>> {
        let sandbox = self.look_at(project, id)?;
        if sandbox.state() == State::Stopped {
            return Err(gone(&sandbox));
        }
        Ok(self.launcher.measure(id.clone()).await?.samples)
    }

    /// The latest sample of each that runs. Old ones are renewed, the oldest first, for as long as a caller can wait.
    pub async fn usage(
        &self,
        project: &Project,
        ids: impl IntoIterator<Item = SandboxId>,
    ) -> HashMap<SandboxId, Usage> {
        let rows: Vec<_> = ids
            .into_iter()
            .filter_map(|id| self.shown_row(project, &id).ok())
            .filter(|row| row.get().state() == State::Running)
            .collect();
        let measured_at = |row: &Row| row.usage.lock().map(|(at, _)| at);
        let mut old = rows.clone();
        old.retain(|row| measured_at(row).is_none_or(|at| at.elapsed() > FRESH));
        old.sort_by_cached_key(|row| measured_at(row));
        let renew = stream::iter(old).for_each_concurrent(MEASURED_AT_ONCE, |row| async move {
            let measured = self.launcher.measure(row.get().id.clone()).await;
            if let Some(usage) = measured.ok().and_then(|mut it| it.samples.pop()) {
                *row.usage.lock() = Some((Instant::now(), usage));
            }
        });
        let _ = timeout(MEASURING, renew).await;
        let latest = |row: &Arc<Row>| Some((row.get().id.clone(), row.usage.lock().as_ref()?.1));
        rows.iter().filter_map(latest).collect()
    }

    /// From the guest if it runs, and otherwise as they were last seen.
    pub async fn commands(&self, sandbox: &Sandbox, service: Option<&str>) -> Result<Commands> {
        let service = sandbox.place_of_service(service)?;
        // Nothing looks at a child as it ends, so what was seen of it before would mislead.
        if let Some(child) = sandbox.child.as_ref().filter(|_| !sandbox.is_live()) {
            return Ok(Commands {
                list: Vec::new(),
                note: Some(format!(
                    "the job {:?} has its result and its output",
                    child.job
                )),
            });
        }
        let mut problem = None;
        if answers(sandbox) {
            match timeout(PATIENCE, self.fetch_and_keep(sandbox, service, false)).await {
                Ok(Ok(list)) => return Ok(Commands { list, note: None }),
                Ok(Err(error)) => problem = Some(format!("it cannot be asked: {error}")),
                Err(_) => problem = Some("it does not answer".to_owned()),
            }
        }
        let kept = self.launcher.remains.output(sandbox, service);
        let ran_at = sandbox.events.iter().rfind(|it| it.state == State::Running);
        let is_whole = kept.as_ref().map(|it| it.final_at > ran_at.map(|it| it.at));
        let note = match (sandbox.state(), is_whole) {
            (State::Paused | State::Stopped, Some(false)) => {
                Some("this is only what it had run when it was last looked at")
            }
            (State::Paused, None) => Some("its output is back once it is resumed"),
            (State::Stopped, None) => Some("its output was not kept"),
            _ => None,
        };
        Ok(Commands {
            list: kept.map(|it| it.commands).unwrap_or_default(),
            note: problem.or(note.map(String::from)),
        })
    }

    /// The commands without their output, which is enough to tell that they have changed.
    pub async fn glance(
        &self,
        project: &Project,
        id: &SandboxId,
        service: Option<&str>,
    ) -> Option<Vec<CommandLog>> {
        let sandbox = self.look_at(project, id).ok().filter(|it| answers(it))?;
        let service = sandbox.place_of_service(service).ok()?;
        let fetched = timeout(LAST_LOOK, self.fetch(&sandbox, service, 0)).await;
        fetched.ok()?.ok()
    }

    /// Before its guest goes.
    pub(super) async fn keep_output(&self, sandbox: &Sandbox) {
        if answers(sandbox) {
            let services = 0..sandbox.services().len().max(1);
            let fetches = services.map(|service| self.fetch_and_keep(sandbox, service, true));
            let _ = timeout(LAST_LOOK, join_all(fetches)).await;
        }
    }

    async fn fetch_and_keep(
        &self,
        sandbox: &Sandbox,
        service: usize,
        is_final: bool,
    ) -> Result<Vec<CommandLog>> {
        let mut commands = self.fetch(sandbox, service, OUTPUT_BYTES).await?;
        let blames_memory = |it: &CommandLog| it.killed_by == Some(Killer::Memory);
        if commands.iter().any(blames_memory) && !sandbox.limits_hit().memory {
            let measured = self.launcher.measure(sandbox.id.clone()).await;
            if !measured.is_ok_and(|it| it.status.limits_hit.memory) {
                for command in commands.iter_mut().filter(|it| blames_memory(it)) {
                    command.killed_by = None;
                }
            }
        }
        if sandbox.child.is_none() {
            let remains = &self.launcher.remains;
            remains.keep_output(sandbox, service, commands.clone(), is_final);
        }
        Ok(commands)
    }

    async fn fetch(
        &self,
        sandbox: &Sandbox,
        service: usize,
        bytes: usize,
    ) -> Result<Vec<CommandLog>> {
        let mut request = http::Request::get(format!("{}?bytes={bytes}", route::LOGS));
        if let Some(name) = sandbox.services().get(service) {
            request = request.header(header::SERVICE, name);
        }
        let request = request
            .body(Body::empty())
            .map_err(|error| Error::internal(error.to_string()))?;
        let response = self.launcher.node.envd(sandbox.id.clone(), request).await?;
        let body = axum::body::to_bytes(response.into_body(), LONGEST_ANSWER)
            .await
            .map_err(|error| Error::internal(error.to_string()))?;
        let mut commands: Vec<CommandLog> = serde_json::from_slice(&body)?;
        commands.truncate(MOST_COMMANDS);
        Ok(commands)
    }

    fn shown_row(&self, project: &Project, id: &SandboxId) -> Result<Arc<Row>> {
        let is_ours = |sandbox: Arc<Sandbox>| sandbox.project == *project && sandbox.is_shown();
        let row = self.launcher.table.row(id);
        row.filter(|row| is_ours(row.get()))
            .ok_or_else(|| no_sandbox(id))
    }
}

/// Asking in any other state would wait for a capture, or bring an evicted sandbox back.
fn answers(sandbox: &Sandbox) -> bool {
    sandbox.state() == State::Running && !sandbox.holds_traffic
}

impl Sandbox {
    /// 0 is a group's main service, and a sandbox that is no group.
    fn place_of_service(&self, service: Option<&str>) -> Result<usize> {
        let Some(name) = service else { return Ok(0) };
        let services = self.services();
        let unknown = || {
            let reason = match services.is_empty() {
                true => "it is no group".to_owned(),
                false => format!("its services are {}", services.join(", ")),
            };
            Error::invalid(format!(
                "sandbox {} runs no service {name:?}: {reason}",
                self.id
            ))
        };
        services
            .iter()
            .position(|it| it == name)
            .ok_or_else(unknown)
    }
}
