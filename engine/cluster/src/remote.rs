//! The caller's side of the [protocol](crate::protocol).

use std::io::{self, Seek};
use std::path::Path;
use std::sync::Arc;

use aenv_model::Error;
use aenv_node_api::{Connection, ImportImage, ImportedImage, Progress, SandboxId};
use axum::body::{Body, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::CancellationToken;

use crate::internal;
use crate::peer::Peer;
use crate::protocol::{self, BlobRead, Importing, NodeAt, Order};

#[derive(Clone)]
pub struct Remote {
    pub name: String,
    pub peer: Arc<Peer>,
    pub epoch: i64,
    /// Absent unless the caller is a scheduler.
    pub scheduler: Option<Leadership>,
}

#[derive(Clone)]
pub struct Leadership {
    pub epoch: i64,
    /// Cancelled when a node knows of a later epoch.
    pub replaced: CancellationToken,
}

#[derive(Debug)]
pub enum Failure {
    /// The node answered with this.
    Refused(Error),
    /// The node did nothing.
    NotSent(Error),
    /// The node may have done anything.
    Cut(Error),
    /// The node's lease has ended, so whatever it started has stopped.
    Lost(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(error)
        | Failure::NotSent(error)
        | Failure::Cut(error)
        | Failure::Lost(error)) = failure;
        error
    }
}

impl Remote {
    /// For a caller that is not the scheduler. `peer` is at the node's address.
    pub fn of_node(node: &NodeAt, peer: Arc<Peer>) -> Self {
        Self {
            name: node.address.clone(),
            peer,
            epoch: node.epoch,
            scheduler: None,
        }
    }

    pub async fn read_blob(&self, read: &BlobRead) -> Result<Bytes, Failure> {
        let body = serde_json::to_vec(read).map_err(|error| Failure::Refused(internal(error)))?;
        let answer = self.send("blob", post(body.into())).await?.into_body();
        axum::body::to_bytes(answer, usize::MAX)
            .await
            .map_err(|error| self.cut(error))
    }

    pub async fn order<T: DeserializeOwned>(&self, order: &Order) -> Result<T, Failure> {
        let body = serde_json::to_vec(order).map_err(|error| Failure::Refused(internal(error)))?;
        self.read(self.send("call", post(body.into())).await?).await
    }

    pub async fn has_database(&self) -> Result<bool, Failure> {
        self.read(self.send("database", post(Body::empty())).await?)
            .await
    }

    /// `scratch` is a folder for a temporary file.
    pub async fn import(
        &self,
        mut request: ImportImage,
        progress: &Progress,
        scratch: &Path,
    ) -> Result<ImportedImage, Failure> {
        let unreadable = |error: io::Error| {
            Failure::Refused(internal(format!("cannot read the image: {error}")))
        };
        let mut head = serde_json::to_vec(&request).map_err(|error| unreadable(error.into()))?;
        head.push(b'\n');
        let body = match protocol::path_of(&mut request.source).cloned() {
            None => Body::from(head),
            Some(path) => {
                let scratch = scratch.to_owned();
                let opened =
                    tokio::task::spawn_blocking(move || as_one_file(&path, &scratch)).await;
                let file = opened
                    .unwrap_or_else(|error| Err(error.into()))
                    .map_err(unreadable)?;
                let rest = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
                Body::from_stream(stream::iter([Ok(Bytes::from(head))]).chain(rest))
            }
        };
        let answer = self
            .send("import", post(body))
            .await?
            .into_body()
            .into_data_stream();
        let mut lines = StreamReader::new(answer.map_err(io::Error::other)).lines();
        while let Some(line) = lines.next_line().await.map_err(|error| self.cut(error))? {
            match serde_json::from_str(&line).map_err(|error| self.cut(error))? {
                Importing::Line(line) => drop(progress.send(line)),
                Importing::Done(outcome) => return (*outcome).map_err(Failure::Refused),
            }
        }
        Err(self.cut("the import did not finish"))
    }

    /// Passes a request on to `envd` in a sandbox, or to a `volume`.
    pub async fn relay(
        &self,
        route: &str,
        id: &str,
        request: Request<Body>,
    ) -> Result<Response<Body>, Failure> {
        let rest = request
            .uri()
            .path_and_query()
            .map_or("/", |rest| rest.as_str());
        self.send(&format!("{route}/{id}{rest}"), request).await
    }

    pub async fn dial(
        &self,
        sandbox: &SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> Result<Connection, Failure> {
        let mut request = post(Body::empty());
        request
            .headers_mut()
            .insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        request
            .headers_mut()
            .insert(header::UPGRADE, HeaderValue::from_static("tcp"));
        let query = service.map(|name| format!("?{name}")).unwrap_or_default();
        let response = self
            .send(&format!("dial/{sandbox}/{port}{query}"), request)
            .await?;
        Ok(Box::pin(TokioIo::new(
            hyper::upgrade::on(response)
                .await
                .map_err(|error| self.cut(error))?,
        )))
    }

    async fn send(
        &self,
        route: &str,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Failure> {
        let uri = format!("{}{route}", protocol::PREFIX).parse();
        *request.uri_mut() = uri.map_err(|error| Failure::Refused(internal(error)))?;
        let headers = request.headers_mut();
        headers.insert(protocol::SECRET, self.peer.trust.secret.clone());
        aenv_trace::pass_on(headers);
        headers.insert(protocol::NODE_EPOCH, self.epoch.into());
        match &self.scheduler {
            Some(scheduler) => headers.insert(protocol::SCHEDULER_EPOCH, scheduler.epoch.into()),
            None => headers.remove(protocol::SCHEDULER_EPOCH),
        };
        let connection = self.peer.connect().await.map_err(|error| {
            Failure::NotSent(internal(format!(
                "cannot reach node {} at {}: {error}",
                self.name, self.peer.address
            )))
        })?;
        let response = connection
            .send(request)
            .await
            .map_err(|error| self.cut(error))?;
        if !response.headers().contains_key(protocol::REFUSAL) {
            return Ok(response);
        }
        if let Some(scheduler) = self
            .scheduler
            .as_ref()
            .filter(|_| response.headers().contains_key(protocol::REPLACED))
        {
            scheduler.replaced.cancel();
        }
        let did_nothing = response.status() == StatusCode::SERVICE_UNAVAILABLE;
        let error = self.read(response).await?;
        Err(if did_nothing {
            Failure::NotSent(error)
        } else {
            Failure::Refused(error)
        })
    }

    async fn read<T: DeserializeOwned>(&self, response: Response<Body>) -> Result<T, Failure> {
        let body = axum::body::to_bytes(response.into_body(), usize::MAX)
            .await
            .map_err(|error| self.cut(error))?;
        serde_json::from_slice(&body).map_err(|error| self.cut(error))
    }

    fn cut(&self, why: impl std::fmt::Display) -> Failure {
        Failure::Cut(internal(format!(
            "node {} did not answer: {why}",
            self.name
        )))
    }
}

fn post(body: Body) -> Request<Body> {
    let mut request = Request::new(body);
    *request.method_mut() = Method::POST;
    request
}

/// A folder goes as a tar.
fn as_one_file(path: &Path, scratch: &Path) -> io::Result<std::fs::File> {
    if !path.is_dir() {
        return std::fs::File::open(path);
    }
    let mut archive = tar::Builder::new(tempfile::tempfile_in(scratch)?);
    archive.append_dir_all(".", path)?;
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}
