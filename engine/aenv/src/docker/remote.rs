//! The server, as the Docker front calls it.

use std::collections::VecDeque;
use std::process::Stdio;

use aenv_api::native::{Child, Fork, Image, Pull, SandboxRow, Status};
use aenv_docker::Build;
use aenv_model::{BackendKind, Error, ErrorKind, Result};
use aenv_node_api::Connection;
use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::mpsc;

use crate::client::{Api, Refusal};
use crate::settings::Settings;

/// How much of a failed build's log its error repeats.
const LAST_LINES: usize = 20;

pub struct Remote {
    api: Api,
    status: Status,
    settings: Settings,
}

impl Remote {
    pub fn new(api: Api, status: &Status, settings: &Settings) -> Self {
        Self {
            api,
            status: status.clone(),
            settings: settings.clone(),
        }
    }
}

fn error(error: anyhow::Error) -> Error {
    let kind = match error.downcast_ref::<Refusal>().map(|it| it.status) {
        Some(StatusCode::BAD_REQUEST) => ErrorKind::Invalid,
        Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => ErrorKind::Forbidden,
        Some(StatusCode::NOT_FOUND) => ErrorKind::NotFound,
        Some(StatusCode::CONFLICT) => ErrorKind::Conflict,
        Some(StatusCode::TOO_MANY_REQUESTS) => ErrorKind::Exhausted,
        _ => ErrorKind::Internal,
    };
    Error::new(kind, format!("{error:#}"))
}

#[async_trait]
impl aenv_docker::Server for Remote {
    fn runs_microvms(&self) -> bool {
        self.status.backend == BackendKind::Firecracker.to_string()
    }

    async fn images(&self) -> Result<Vec<Image>> {
        self.api.get("/aenv/v1/images", &[]).await.map_err(error)
    }

    async fn image(&self, name: &str) -> Result<Image> {
        let request = self.api.request(Method::GET, "/aenv/v1/images", &[]);
        let found = self.api.json(request.query(&[("name", name)])).await;
        found.map(|[image]: [Image; 1]| image).map_err(error)
    }

    async fn pull(&self, reference: &str) -> Result<Image> {
        let image = reference.to_owned();
        let pulled = self.api.post("/aenv/v1/images", &[], &Pull { image }).await;
        pulled.map_err(error)
    }

    /// By `aenv build`, whose log is the one that users know.
    async fn build(&self, build: Build, log: mpsc::Sender<String>) -> Result<()> {
        let failed = |why| Error::internal(format!("cannot run `aenv build`: {why}"));
        let mut command = tokio::process::Command::new("/proc/self/exe");
        self.settings.pass_to(command.as_std_mut());
        let args = build.args.iter();
        command
            .args(["build", "--name", &build.name])
            .arg(format!("--memory={}MiB", build.memory_mib))
            .args(args.map(|(name, value)| format!("--build-arg={name}={value}")))
            .args(build.target.map(|target| format!("--target={target}")))
            .args(build.no_cache.then_some("--no-cache"))
            .arg("--file")
            .args([build.dockerfile, build.context])
            .env("AENV_URL", self.api.url())
            .env("AENV_API_KEY", self.api.key())
            .env("AENV_PROJECT", &self.status.project)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn().map_err(failed)?;
        let mut last = VecDeque::new();
        if let Some(output) = child.stderr.take() {
            let mut lines = BufReader::new(output).split(b'\n');
            while let Some(line) = lines.next_segment().await.map_err(failed)? {
                let line = String::from_utf8_lossy(&line).into_owned();
                last.push_back(line.clone());
                last.drain(..last.len().saturating_sub(LAST_LINES));
                let _ = log.send(line).await;
            }
        }
        match child.wait().await.map_err(failed)?.success() {
            true => Ok(()),
            false => Err(Error::invalid(Vec::from(last).join("\n"))),
        }
    }

    async fn remove_template(&self, name: &str) -> Result<()> {
        // A bare name would take the name's other tags with it.
        let tagged = match name.contains([':', '/']) {
            true => name.to_owned(),
            false => format!("{name}:{}", aenv_control::DEFAULT_TAG),
        };
        let removed = self.api.delete("/templates/{}", &[&tagged]).await;
        removed.map_err(error)
    }

    async fn start(&self, request: Fork) -> Result<String> {
        let started = self.api.post("/aenv/v1/fork", &[], &request).await;
        let [child]: [Child; 1] = started.map_err(error)?;
        let failed = || Error::internal(child.error.unwrap_or_default());
        child.id.ok_or_else(failed)
    }

    async fn describe(&self, sandbox: &str) -> Result<SandboxRow> {
        let row = self.api.get("/aenv/v1/sandboxes/{}", &[sandbox]).await;
        row.map_err(error)
    }

    async fn pause(&self, sandbox: &str, memory: bool) -> Result<()> {
        let body = json!({"memory": memory});
        let paused = self
            .api
            .call("/sandboxes/{}/pause", &[sandbox], &body)
            .await;
        paused.map_err(error)
    }

    async fn resume(&self, sandbox: &str, memory: bool) -> Result<()> {
        let route = "/aenv/v1/sandboxes/{}/connect";
        let body = json!({"memory": memory});
        self.api.call(route, &[sandbox], &body).await.map_err(error)
    }

    async fn snapshot_files(&self, sandbox: &str, name: &str) -> Result<()> {
        let route = "/sandboxes/{}/snapshots";
        let body = json!({"name": name, "memory": false});
        self.api.call(route, &[sandbox], &body).await.map_err(error)
    }

    async fn delete(&self, sandbox: &str) -> Result<()> {
        let deleted = self.api.delete("/sandboxes/{}", &[sandbox]).await;
        deleted.map_err(error)
    }

    fn guest(&self, sandbox: &str) -> aenv_guest::Client {
        self.api.sandbox(sandbox, None)
    }

    async fn dial(&self, sandbox: &str, port: u16) -> Result<Connection> {
        let stream = self.api.tunnel(sandbox, None, port).await.map_err(error)?;
        Ok(Box::pin(stream))
    }
}
