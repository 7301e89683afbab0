//! What is measured: a server, through its API.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use aenv_api::native::{Access, Child, DeleteSandboxes, Fork, Status};
use aenv_graph::wire::Options;
use aenv_guest::Client;
use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use reqwest::Method;
use serde_json::json;

use super::{run_command, timed};
use crate::client::{Api, local};
use crate::files::{Reporting, apply_until_interrupted, prepare};
use crate::sandboxes::{delete, start_one};
use crate::settings::Settings;

const TEMPLATE: &str = include_str!("subject.aenv.kdl");
const POOL: &str = "pool \"warm\" from=\"subject\" warm=2\n";
const REFILL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Subject {
    api: Api,
    file: PathBuf,
}

fn from(source: &str, count: u32) -> Fork {
    Fork { source: source.into(), count: Some(count), ..Fork::default() }
}

async fn delete_all(api: &Api) -> Result<()> {
    api.call("/aenv/v1/sandboxes/delete", &[], &DeleteSandboxes { all: true, ..Default::default() }).await
}

impl Subject {
    pub async fn start(settings: &Settings) -> Result<Self> {
        let subject = Self { api: Api::connect(settings).await?, file: settings.home.join("bench.aenv.kdl") };
        subject.apply(TEMPLATE).await.map(|()| subject)
    }

    /// Otherwise a shutdown would pause them.
    pub async fn delete_leftovers(settings: &Settings) {
        if let Some(api) = local::find(&settings.home).and_then(|server| Api::at(&server.url, settings).ok()) {
            let _ = delete_all(&api).await;
        }
    }

    async fn apply(&self, text: &str) -> Result<()> {
        std::fs::write(&self.file, text)?;
        let prepared = prepare(aenv_dsl::load(&self.file, &BTreeMap::new()).into_result()?, Options::default()).await?;
        let quietly = Reporting { quiet: true, ..Reporting::default() };
        let code = apply_until_interrupted(&self.api, prepared, None, quietly).await?;
        ensure!(code == std::process::ExitCode::SUCCESS, "the benchmark's template was not built");
        Ok(())
    }

    pub async fn status(&self) -> Result<Status> {
        self.api.get("/aenv/v1/status", &[]).await
    }

    pub async fn fork(&self, count: u32) -> Result<Duration> {
        let use_child = async |child: Child| {
            let id = child.id.with_context(|| child.error.unwrap_or_default())?;
            run_command(&self.api.sandbox(&id, child.access_token.as_deref())).await
        };
        let (time, _) = timed(async {
            let children: Vec<Child> = self.api.post("/aenv/v1/fork", &[], &from("subject", count)).await?;
            try_join_all(children.into_iter().map(use_child)).await
        })
        .await?;
        delete_all(&self.api).await.map(|()| time)
    }

    pub async fn resume(&self) -> Result<Duration> {
        let (id, sandbox) = start_one(&self.api, from("subject", 1)).await?;
        self.api.call("/sandboxes/{}/pause", &[&id], &json!({})).await?;
        tokio::time::sleep(super::SETTLE).await;
        let (time, ()) = timed(async {
            let _: Access = self.api.post("/aenv/v1/sandboxes/{}/connect", &[&id], &json!({})).await?;
            run_command(&sandbox).await
        })
        .await?;
        delete(&self.api, &id).await.map(|()| time)
    }

    /// Gives a running sandbox, for the claim's baseline.
    pub async fn add_pool(&self) -> Result<Client> {
        self.apply(&format!("{TEMPLATE}{POOL}")).await?;
        let (_, running) = start_one(&self.api, from("warm", 1)).await?;
        self.refilled().await.map(|()| running)
    }

    pub async fn claim(&self) -> Result<Duration> {
        let (time, id) = timed(async {
            let (id, sandbox) = start_one(&self.api, from("warm", 1)).await?;
            run_command(&sandbox).await.map(|()| id)
        })
        .await?;
        delete(&self.api, &id).await?;
        self.refilled().await.map(|()| time)
    }

    pub async fn command_and_call(&self, running: &Client) -> Result<Duration> {
        let work = async {
            self.api.send(self.api.request(Method::GET, "/health", &[])).await?.bytes().await?;
            run_command(running).await
        };
        Ok(timed(work).await?.0)
    }

    async fn refilled(&self) -> Result<()> {
        let wait = async {
            while self.status().await?.pools.iter().any(|pool| pool.ready < pool.warm as usize) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Ok(())
        };
        tokio::time::timeout(REFILL_TIMEOUT, wait).await.context("the pool did not refill")?
    }
}
