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

use super::memory::TouchedMemory;
use super::timing::{COMMAND, Sample, run, settle, time};
use crate::client::{Api, local};
use crate::files::{Reporting, apply_until_interrupted, prepare};
use crate::sandboxes::delete;
use crate::settings::Settings;

const TEMPLATE: &str = include_str!("subject.aenv.kdl");
const POOL: &str = "pool \"warm\" from=\"subject\" warm=2\n";
const REFILL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Subject {
    api: Api,
    file: PathBuf,
}

pub struct Started {
    id: String,
    pub client: Client,
}

async fn run_command(sandbox: &Started) -> Result<()> {
    run(&sandbox.client, COMMAND).await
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

    pub async fn start_children(&self, source: &str, count: u32) -> Result<Vec<Started>> {
        let request = Fork { source: source.into(), count: Some(count), ..Fork::default() };
        let children: Vec<Child> = self.api.post("/aenv/v1/fork", &[], &request).await?;
        let started = |child: Child| {
            let id = child.id.with_context(|| child.error.unwrap_or_default())?;
            Ok(Started { client: self.api.sandbox(&id, child.access_token.as_deref()), id })
        };
        children.into_iter().map(started).collect()
    }

    pub async fn delete_all(&self) -> Result<()> {
        delete_all(&self.api).await
    }

    async fn time_and_delete(&self, start: impl Future<Output = Result<Vec<Started>>>) -> Result<Sample> {
        let (sample, children) = time(start, run_command).await?;
        try_join_all(children.iter().map(|child| delete(&self.api, &child.id))).await.map(|_| sample)
    }

    pub async fn fork(&self, count: u32) -> Result<Sample> {
        let _memory = TouchedMemory::for_children(count)?;
        self.time_and_delete(self.start_children("subject", count)).await
    }

    pub async fn resume(&self) -> Result<Sample> {
        let paused = self.start_children("subject", 1).await?;
        self.api.call("/sandboxes/{}/pause", &[&paused[0].id], &json!({})).await?;
        settle().await?;
        let _memory = TouchedMemory::for_children(1)?;
        self.time_and_delete(async {
            let _: Access = self.api.post("/aenv/v1/sandboxes/{}/connect", &[&paused[0].id], &json!({})).await?;
            Ok(paused)
        })
        .await
    }

    pub async fn snapshot(&self, sandbox: &Started) -> Result<Sample> {
        self.time_call(sandbox, self.api.call("/sandboxes/{}/snapshots", &[&sandbox.id], &json!({}))).await
    }

    /// Gives a running sandbox, for the claim's baseline.
    pub async fn add_pool(&self) -> Result<Started> {
        self.apply(&format!("{TEMPLATE}{POOL}")).await?;
        let running = self.start_children("warm", 1).await?.remove(0);
        self.refilled().await.map(|()| running)
    }

    pub async fn claim(&self) -> Result<Sample> {
        let sample = self.time_and_delete(self.start_children("warm", 1)).await?;
        self.refilled().await.map(|()| sample)
    }

    pub async fn call_and_command(&self, running: &Started) -> Result<Sample> {
        let call =
            async { Ok(self.api.send(self.api.request(Method::GET, "/health", &[])).await?.bytes().await.map(drop)?) };
        self.time_call(running, call).await
    }

    async fn time_call(&self, sandbox: &Started, call: impl Future<Output = Result<()>>) -> Result<Sample> {
        Ok(time(async { call.await.map(|()| vec![()]) }, async |()| run_command(sandbox).await).await?.0)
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
