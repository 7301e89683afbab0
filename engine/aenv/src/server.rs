//! `status`, `shutdown`, `gc` and `verify`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use aenv_api::native::{self, Collected};
use anyhow::{Result, ensure};
use clap::Args;
use reqwest::Method;
use serde_json::json;

use crate::client::{Api, local};
use crate::output::{self, note, out};
use crate::settings::Settings;

const EXIT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Status {
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let status: native::Status = api.get("/aenv/v1/status", &[]).await?;
        if self.json {
            let mut document = serde_json::to_value(&status)?;
            document["url"] = api.url().into();
            output::json(&document)?;
            return Ok(ExitCode::SUCCESS);
        }
        out!(
            "Server     {} (aenv {}, pid {})",
            api.url(),
            status.version,
            status.pid
        );
        out!(
            "Backend    {}: {}",
            status.backend,
            output::plain(&status.backend_reason)
        );
        out!("Project    {}", status.project);
        out!(
            "Sandboxes  {} running, {} paused",
            status.running,
            status.paused
        );
        if !status.pools.is_empty() {
            let cells = |pool: native::PoolStatus| {
                let claimed = pool.max.map_or(pool.claimed.to_string(), |max| {
                    format!("{}/{max}", pool.claimed)
                });
                [
                    pool.name,
                    format!("{}/{}", pool.ready, pool.warm),
                    claimed,
                    pool.error.unwrap_or_default(),
                ]
            };
            out!("");
            output::table(
                ["POOL", "READY", "CLAIMED", "ERROR"],
                status.pools.into_iter().map(cells),
            );
        }
        if !status.spares.is_empty() {
            out!("");
            output::table(
                ["WARMED", "READY"],
                status
                    .spares
                    .into_iter()
                    .map(|it| [it.name, it.ready.to_string()]),
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args, Default)]
pub struct Shutdown {}

impl Shutdown {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let home = &settings.home;
        let url = match &settings.url {
            Some(url) => url.clone(),
            None => {
                // One that holds the lock but does not listen is starting or stopping.
                let mut found = None;
                let has_settled = async || {
                    found = local::find_listening(home).await;
                    found.is_some() || !local::is_locked(home)
                };
                wait_until("the server neither answers nor ends", has_settled).await?;
                let Some(server) = found else {
                    note!("No server runs in {}.", home.display());
                    return Ok(ExitCode::SUCCESS);
                };
                server.url
            }
        };
        let local_pid = local::find(home).map(|server| server.pid);
        let api = Api::at(&url, settings)?;
        let stopped: native::Shutdown = api.post("/aenv/v1/shutdown", &[], &json!({})).await?;
        crate::docker::stop_all(settings).await?;
        for warning in &stopped.warnings {
            note!("warning: {}", output::plain(warning));
        }
        // Of a server on another host, all that can be seen is that it no longer answers.
        let is_gone = async || match local_pid == Some(stopped.pid) {
            true => !local::is_alive(stopped.pid),
            false => api
                .stream(Method::GET, "/health", &[])
                .timeout(Duration::from_secs(5))
                .send()
                .await
                .map_or(true, |it| it.status().is_server_error()),
        };
        wait_until(
            &format!("the server (pid {}) has not ended", stopped.pid),
            is_gone,
        )
        .await?;
        match stopped.paused {
            0 => note!("The server has stopped."),
            paused => note!(
                "The server has stopped, with {} paused.",
                output::count(paused, "sandbox")
            ),
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn wait_until(complaint: &str, mut is_done: impl AsyncFnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    while !is_done().await {
        ensure!(
            Instant::now() < deadline,
            "{complaint} after {} s: see its log",
            EXIT_TIMEOUT.as_secs()
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

#[derive(Args)]
pub struct Gc {
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Gc {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let collected: Collected = Api::connect(settings)
            .await?
            .post("/aenv/v1/gc", &[], &json!({}))
            .await?;
        if self.json {
            output::json(&collected)?;
        } else {
            out!(
                "Deleted {}, and kept {}.",
                output::count(collected.snapshots_deleted, "snapshot"),
                collected.snapshots_kept
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Verify {
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let verified: aenv_graph::Verified = api.post("/aenv/v1/verify", &[], &json!({})).await?;
        let exit_code = output::exit_code(verified.damaged.is_empty());
        if self.json {
            return output::json(&verified).map(|()| exit_code);
        }
        for damaged in &verified.damaged {
            out!(
                "{} {}",
                output::plain(&damaged.path),
                output::plain(&damaged.problem)
            );
            for (label, users) in [("names", &damaged.names), ("sandboxes", &damaged.sandboxes)] {
                if !users.is_empty() {
                    out!("  {label}: {}", output::plain(&users.join(", ")));
                }
            }
        }
        let checked = output::count(verified.checked, "stored item");
        match verified.damaged.len() {
            0 => out!("Read {checked}, and found no damage."),
            damaged => {
                out!(
                    "Read {checked}, and found {damaged} damaged. `aenv apply` builds again what a file declares."
                )
            }
        }
        Ok(exit_code)
    }
}
