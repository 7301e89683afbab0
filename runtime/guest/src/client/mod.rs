//! A typed client for commands and files.
//!
//! A missing file or process is [`ErrorKind::NotFound`]; a bad user, directory, program or archive is
//! [`ErrorKind::Invalid`]; a full disk is [`ErrorKind::Exhausted`]; a paused or dead sandbox is
//! [`ErrorKind::NotRunning`].

mod command;
mod process;

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{SandboxId, Traffic};
use aenv_wire::archive::{Extract, Pack};
use aenv_wire::filesystem::{Entry, EntryResponse, ListDirRequest, ListDirResponse, PathRequest};
use aenv_wire::process::CommandLog;
use aenv_wire::route::{self, header};
use async_trait::async_trait;
use axum::body::Body;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{Method, Request, Response};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

pub use self::command::Command;
pub use self::process::{Control, Event, Exit, Output, Process};
use crate::message::{self, internal};

/// Carries requests to one sandbox's envd.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The request's URI is only a path and a query. The user travels in `Authorization: Basic`.
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>>;
}

struct NodeTransport {
    node: Arc<dyn Traffic>,
    sandbox: SandboxId,
}

#[async_trait]
impl Transport for NodeTransport {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        self.node.envd(self.sandbox.clone(), request).await
    }
}

struct ServiceTransport {
    group: Arc<dyn Transport>,
    service: String,
}

#[async_trait]
impl Transport for ServiceTransport {
    async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>> {
        let misnamed = |_| Error::invalid(format!("{:?} is no service's name", self.service));
        let service = self.service.parse().map_err(misnamed)?;
        request.headers_mut().insert(header::SERVICE, service);
        self.group.send(request).await
    }
}

/// Where a call takes a user, `None` is the sandbox's default one, and relative paths start at the user's home.
#[derive(Clone)]
pub struct Client {
    transport: Arc<dyn Transport>,
}

impl Client {
    pub fn new(transport: impl Transport) -> Self {
        Self {
            transport: Arc::new(transport),
        }
    }

    pub fn for_sandbox(node: Arc<dyn Traffic>, sandbox: SandboxId) -> Self {
        Self::new(NodeTransport { node, sandbox })
    }

    /// The same sandbox, in that service of its group.
    pub fn in_service(self, service: impl Into<String>) -> Self {
        Self::new(ServiceTransport {
            group: self.transport,
            service: service.into(),
        })
    }

    /// Dropping the process leaves the command running.
    pub async fn start(&self, command: &Command) -> Result<Process> {
        let mut request = message::streaming(route::START, &command.request())?;
        if let Some(timeout) = command.timeout {
            let ms = u64::try_from(timeout.as_millis())
                .unwrap_or(u64::MAX)
                .max(1);
            request.headers_mut().insert(header::TIMEOUT_MS, ms.into());
        }
        let response = self.send(request, command.user.as_deref()).await?;
        Process::start(self.clone(), response, command.background).await
    }

    /// Runs a command to its end. A non-zero exit code is no error.
    pub async fn run(&self, command: &Command) -> Result<Output> {
        self.start(command).await?.output().await
    }

    pub async fn logs(&self) -> Result<Vec<CommandLog>> {
        let request = Request::get(route::LOGS)
            .body(Body::empty())
            .map_err(internal)?;
        message::json(self.send(request, None).await?).await
    }

    pub async fn stat(&self, path: &str, user: Option<&str>) -> Result<Entry> {
        let EntryResponse { entry } = self
            .call(route::STAT, &PathRequest { path: path.into() }, user)
            .await?;
        Ok(entry)
    }

    /// Sorted, to `depth` levels. Links are not followed.
    pub async fn list_dir(&self, path: &str, depth: u32, user: Option<&str>) -> Result<Vec<Entry>> {
        let request = ListDirRequest {
            path: path.into(),
            depth,
        };
        let ListDirResponse { entries } = self.call(route::LIST_DIR, &request, user).await?;
        Ok(entries)
    }

    /// Makes its parents too. A directory that exists already is no error.
    pub async fn make_dir(&self, path: &str, user: Option<&str>) -> Result<()> {
        match self
            .call(route::MAKE_DIR, &PathRequest { path: path.into() }, user)
            .await
        {
            Err(error) if error.kind == ErrorKind::Conflict => Ok(()),
            other => other.map(|IgnoredAny| ()),
        }
    }

    /// With all that is in it. What does not exist is no error.
    pub async fn remove(&self, path: &str, user: Option<&str>) -> Result<()> {
        let request = PathRequest { path: path.into() };
        self.call(route::REMOVE, &request, user)
            .await
            .map(|IgnoredAny| ())
    }

    pub async fn read_file(&self, path: &str, user: Option<&str>) -> Result<Body> {
        self.transfer(
            Method::GET,
            &target(route::FILES, "path", path),
            user,
            Body::empty(),
        )
        .await
    }

    /// Makes the file's parents, and replaces what it held.
    pub async fn write_file(&self, path: &str, user: Option<&str>, content: Body) -> Result<()> {
        self.transfer(
            Method::POST,
            &target(route::FILES, "path", path),
            user,
            content,
        )
        .await
        .map(drop)
    }

    /// Unpacks a tar, plain or gzipped.
    pub async fn put_archive(&self, extract: &Extract, tar: Body) -> Result<()> {
        self.transfer(Method::PUT, &archive_target(extract)?, None, tar)
            .await
            .map(drop)
    }

    /// A plain tar. The guest wrote it: unpack it as untrusted.
    pub async fn get_archive(&self, pack: &Pack) -> Result<Body> {
        self.transfer(Method::GET, &archive_target(pack)?, None, Body::empty())
            .await
    }

    async fn transfer(
        &self,
        method: Method,
        target: &str,
        user: Option<&str>,
        body: Body,
    ) -> Result<Body> {
        let request = message::request(method, target, "application/octet-stream", body)?;
        message::check(self.send(request, user).await?).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        request: &impl Serialize,
        user: Option<&str>,
    ) -> Result<T> {
        message::json(self.send(message::unary(path, request)?, user).await?).await
    }

    async fn send(&self, mut request: Request<Body>, user: Option<&str>) -> Result<Response<Body>> {
        if let Some(user) = user {
            let value = format!("Basic {}", STANDARD.encode(format!("{user}:")));
            request
                .headers_mut()
                .insert("authorization", value.try_into().map_err(internal)?);
        }
        self.transport.send(request).await
    }
}

fn target(path: &str, key: &str, value: &str) -> String {
    format!(
        "{path}?{key}={}",
        form_urlencoded::byte_serialize(value.as_bytes()).collect::<String>()
    )
}

fn archive_target(options: &impl Serialize) -> Result<String> {
    Ok(target(
        route::ARCHIVE,
        "options",
        &serde_json::to_string(options).map_err(internal)?,
    ))
}
