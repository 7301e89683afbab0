//! The calls of Docker's own API that a build needs.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, TryStreamExt};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::request::Builder;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::daemon::{Address, Duplex};
use crate::{Error, Result};

const PIPE_BYTES: usize = 256 << 10;
const LONG_DEADLINE: Duration = Duration::from_secs(3600);
const SHORT_DEADLINE: Duration = Duration::from_secs(60);
const LONGEST_REFUSAL: usize = 4096;

/// Turns a connection to the engine into one to its BuildKit.
pub async fn upgrade(stream: Box<dyn Duplex>) -> io::Result<Box<dyn Duplex>> {
    let request = Request::post("/grpc")
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "h2c");
    let response = call(stream, request, StatusCode::SWITCHING_PROTOCOLS).await?;
    Ok(Box::new(TokioIo::new(
        hyper::upgrade::on(response)
            .await
            .map_err(io::Error::other)?,
    )))
}

/// A Docker engine.
#[derive(Clone)]
pub struct Engine(pub(crate) Address);

impl Engine {
    pub fn reached_by<F, S>(dial: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let boxed = |stream| Box::new(stream) as Box<dyn Duplex>;
        Self(Address::Sandbox(Arc::new(move || {
            dial().map_ok(boxed).boxed()
        })))
    }

    async fn ask(&self, request: Builder) -> io::Result<Response<Incoming>> {
        call(self.0.connect().await?, request, StatusCode::OK).await
    }

    pub async fn has_image(&self, tag: &str) -> bool {
        let asked = timeout(
            SHORT_DEADLINE,
            self.ask(Request::get(format!("/images/{tag}/json"))),
        );
        matches!(asked.await, Ok(Ok(_)))
    }

    /// `layers` are tar files, compressed or not, with the lowest first.
    pub async fn load(&self, tag: &str, configuration: Vec<u8>, layers: Vec<File>) -> Result<()> {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        let pipe = SyncIoBridge::new(ours);
        let name = tag.to_owned();
        let packing =
            tokio::task::spawn_blocking(move || pack(pipe, &name, &configuration, layers));
        let chunks = ReaderStream::with_capacity(theirs, PIPE_BYTES).map_ok(Frame::data);
        let sent = async {
            let request = Request::post("/images/load?quiet=1");
            let response = send(
                self.0.connect().await?,
                request,
                StreamBody::new(chunks),
                StatusCode::OK,
            )
            .await?;
            io::Result::Ok(start_of(response).await)
        };
        let said = timeout(LONG_DEADLINE, sent)
            .await
            .map_err(io::Error::from)
            .flatten();
        let said =
            said.map_err(|error| Error::Daemon(format!("Docker did not take it: {error}")))?;
        // The engine answers 200 before it has read the layers.
        if !self.has_image(tag).await {
            return Err(Error::Build(format!("Docker did not take it: {said}")));
        }
        Ok(packing.await.map_err(io::Error::other)??)
    }

    /// Writes an image as `docker save` does, and removes it from the engine. Its layers stay in the build cache.
    pub(crate) async fn take_image(&self, tag: &str, output: &Path) -> Result<()> {
        let saved = timeout(LONG_DEADLINE, save(&self.0, tag, output)).await;
        let _ = timeout(
            SHORT_DEADLINE,
            self.ask(Request::delete(format!("/images/{tag}"))),
        )
        .await;
        saved
            .map_err(|_| Error::Daemon("Docker took over an hour to hand over the image".into()))?
    }
}

/// As `docker save` would.
fn pack(out: impl Write, tag: &str, configuration: &[u8], layers: Vec<File>) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut add = |name: &str, size: u64, data: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(size);
        archive.append_data(&mut header, name, data)
    };
    let names: Vec<_> = (0..layers.len())
        .map(|index| format!("{index}.tar"))
        .collect();
    let manifest =
        serde_json::json!([{"Config": "config.json", "RepoTags": [tag], "Layers": names}]);
    for (name, bytes) in [
        ("manifest.json", manifest.to_string().as_bytes()),
        ("config.json", configuration),
    ] {
        add(name, bytes.len() as u64, &mut &*bytes)?;
    }
    for (name, mut layer) in names.iter().zip(layers) {
        layer.rewind()?;
        add(name, layer.metadata()?.len(), &mut layer)?;
    }
    archive.finish()
}

async fn save(address: &Address, tag: &str, output: &Path) -> Result<()> {
    let failed =
        |error: io::Error| Error::Daemon(format!("Docker did not hand over the image: {error}"));
    let stream = address.connect().await.map_err(failed)?;
    let mut response = call(
        stream,
        Request::get(format!("/images/{tag}/get")),
        StatusCode::OK,
    )
    .await
    .map_err(failed)?;
    let mut file = tokio::fs::File::create(output).await?;
    while let Some(frame) = response.frame().await {
        if let Some(data) = frame
            .map_err(|error| failed(io::Error::other(error)))?
            .data_ref()
        {
            file.write_all(data).await?;
        }
    }
    Ok(file.flush().await?)
}

async fn call(
    stream: Box<dyn Duplex>,
    request: Builder,
    expected: StatusCode,
) -> io::Result<Response<Incoming>> {
    send(stream, request, Empty::<Bytes>::new(), expected).await
}

async fn send<B>(
    stream: Box<dyn Duplex>,
    request: Builder,
    body: B,
    expected: StatusCode,
) -> io::Result<Response<Incoming>>
where
    B: Body<Data = Bytes> + Send + 'static,
    B::Error: std::error::Error + Send + Sync,
{
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    let request = request
        .header(HOST, "docker")
        .body(body)
        .map_err(io::Error::other)?;
    let response = sender
        .send_request(request)
        .await
        .map_err(io::Error::other)?;
    let status = response.status();
    if status == expected {
        return Ok(response);
    }
    let said = start_of(response).await;
    Err(io::Error::other(format!("it answered {status} {said}")))
}

async fn start_of(response: Response<Incoming>) -> String {
    let body = Limited::new(response.into_body(), LONGEST_REFUSAL).collect();
    let body = body.await.unwrap_or_default().to_bytes();
    String::from_utf8_lossy(&body).trim().to_owned()
}
