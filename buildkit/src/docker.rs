//! The three calls of Docker's own API that a build needs.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HOST, UPGRADE};
use http::request::Builder;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::daemon::{Address, Duplex};
use crate::{Error, Result};

const SAVE_DEADLINE: Duration = Duration::from_secs(3600);
const REMOVE_DEADLINE: Duration = Duration::from_secs(60);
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

/// Writes an image as `docker save` does, and removes it from the engine. Its layers stay in the build cache.
pub async fn take_image(address: &Address, tag: &str, output: &Path) -> Result<()> {
    let saved = timeout(SAVE_DEADLINE, save(address, tag, output)).await;
    let remove = async {
        call(
            address.connect().await?,
            Request::delete(format!("/images/{tag}")),
            StatusCode::OK,
        )
        .await
    };
    let _ = timeout(REMOVE_DEADLINE, remove).await;
    saved.map_err(|_| Error::Daemon("Docker took over an hour to hand over the image".into()))?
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
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    let request = request
        .header(HOST, "docker")
        .body(Empty::<Bytes>::new())
        .map_err(io::Error::other)?;
    let response = sender
        .send_request(request)
        .await
        .map_err(io::Error::other)?;
    let status = response.status();
    if status == expected {
        return Ok(response);
    }
    let body = Limited::new(response.into_body(), LONGEST_REFUSAL)
        .collect()
        .await
        .unwrap_or_default()
        .to_bytes();
    Err(io::Error::other(format!(
        "it answered {status} {}",
        String::from_utf8_lossy(&body).trim()
    )))
}
