//! `bench`: gives the benchmark a server of its own, and removes it afterwards.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use aenv_api::native::DeleteSandboxes;
use aenv_bench::{Row, Server, Setup};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::Args;
use reqwest::Method;
use serde_json::Value;

use super::{act_as_root, container, helper};
use crate::client::{Api, local};
use crate::files::{Reporting, apply_until_interrupted, prepare};
use crate::interrupt::{self, Interrupts};
use crate::server::Shutdown;
use crate::settings::Settings;
use crate::{output, sandboxes};

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    options: aenv_bench::Options,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        act_as_root("bench")?;
        // In the home, so that it measures the disk that sandboxes would use.
        std::fs::create_dir_all(&settings.home).context("cannot make the home")?;
        let home = tempfile::Builder::new()
            .prefix("bench-")
            .tempdir_in(&settings.home)?
            .keep();
        let settings = settings.for_private_server(home.clone());
        let mut interrupts = Interrupts::new()?;
        let outcome = tokio::select! {
            rows = self.measure(&settings) => Ok(rows),
            signal = interrupts.next() => Err(signal),
        };
        delete_leftovers(&settings).await;
        Shutdown::default().run(&settings).await?;
        std::fs::remove_dir_all(&home)
            .with_context(|| format!("cannot remove {}", home.display()))?;
        match outcome {
            Ok(rows) if self.json => output::json(&rows?)?,
            Ok(rows) => output::table(Row::HEADER, rows?.iter().map(Row::cells)),
            Err(signal) => return Ok(interrupt::exit_code(signal)),
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn measure(&self, settings: &Settings) -> Result<Vec<Row>> {
        let server = PrivateServer(Api::connect(settings).await?);
        let home = settings.home.canonicalize()?;
        let setup = Setup {
            block_transport: settings.block_transport,
            block_helper: helper("block"),
            container_helper: helper("container"),
            container_directory: container::directory(&home),
            find_criu: &|| container::find_criu(settings),
            home,
        };
        aenv_bench::measure(&self.options, &server, &setup).await
    }
}

/// Otherwise a shutdown would pause them.
async fn delete_leftovers(settings: &Settings) {
    if let Some(api) =
        local::find(&settings.home).and_then(|server| Api::at(&server.url, settings).ok())
    {
        let _ = PrivateServer(api).delete_all().await;
    }
}

struct PrivateServer(Api);

#[async_trait::async_trait(?Send)]
impl Server for PrivateServer {
    async fn get(&self, route: &str) -> Result<Bytes> {
        self.0.bytes(self.0.request(Method::GET, route, &[])).await
    }

    async fn post(&self, route: &str, values: &[&str], body: Value) -> Result<Bytes> {
        self.0
            .bytes(self.0.request(Method::POST, route, values).json(&body))
            .await
    }

    async fn apply(&self, file: &Path) -> Result<()> {
        let spec = aenv_dsl::load(file, &BTreeMap::new()).into_result()?;
        let prepared = prepare(spec, Default::default()).await?;
        let quietly = Reporting {
            quiet: true,
            ..Reporting::default()
        };
        let code = apply_until_interrupted(&self.0, prepared, None, quietly).await?;
        ensure!(
            code == ExitCode::SUCCESS,
            "the benchmark's template was not built"
        );
        Ok(())
    }

    fn sandbox(&self, id: &str, token: Option<&str>) -> aenv_guest::Client {
        self.0.sandbox(id, token)
    }

    async fn delete(&self, id: &str) -> Result<()> {
        sandboxes::delete(&self.0, id).await
    }

    async fn delete_all(&self) -> Result<()> {
        self.0
            .call(
                "/aenv/v1/sandboxes/delete",
                &[],
                &DeleteSandboxes {
                    all: true,
                    ..Default::default()
                },
            )
            .await
    }
}
