//! Importing an image whose file, if it has one, comes with the request.

use std::io;
use std::path::Path;
use std::sync::Arc;

use aenv_model::Result;
use aenv_node_api::{ImageSource, ImportImage, Node};
use axum::body::Body;
use axum::response::Response;
use futures::{TryStreamExt, stream};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use crate::internal;
use crate::protocol::{self, Importing};

pub async fn import(node: Arc<dyn Node>, imports: &Path, body: Body) -> Result<Response> {
    let received = receive(imports, body).await;
    let (request, folder) =
        received.map_err(|error| internal(format!("cannot send the image to a node: {error}")))?;
    let (progress, lines) = mpsc::unbounded_channel();
    let importing = tokio::spawn(async move {
        let _until_done = folder;
        node.import_image(request, progress).await
    });
    let events = stream::unfold(Some((lines, importing)), |state| async {
        let (mut lines, mut importing) = state?;
        let event = tokio::select! {
            biased;
            Some(line) = lines.recv() => Importing::Line(line),
            done = &mut importing => Importing::Done(Box::new(done.map_err(internal).flatten())),
        };
        let line = serde_json::to_string(&event).map(|line| line + "\n");
        Some((
            line,
            matches!(event, Importing::Line(_)).then_some((lines, importing)),
        ))
    });
    Ok(Response::new(Body::from_stream(events)))
}

async fn receive(imports: &Path, body: Body) -> io::Result<(ImportImage, TempDir)> {
    let mut body = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let mut head = String::new();
    body.read_line(&mut head).await?;
    let mut request: ImportImage = serde_json::from_str(&head)?;
    let folder = tempfile::tempdir_in(imports)?;
    let is_folder = match &request.source {
        ImageSource::ForTenant { source, .. } => matches!(**source, ImageSource::OciLayout { .. }),
        source => matches!(source, ImageSource::OciLayout { .. }),
    };
    if let Some(path) = protocol::path_of(&mut request.source) {
        *path = folder.path().join("image");
        let mut file = tokio::fs::File::create(&path).await?;
        tokio::io::copy_buf(&mut body, &mut file).await?;
        file.flush().await?;
        if is_folder {
            let mut archive = tar::Archive::new(std::fs::File::open(&path)?);
            *path = folder.path().join("layout");
            let layout = path.clone();
            tokio::task::spawn_blocking(move || archive.unpack(layout)).await??;
        }
    }
    Ok((request, folder))
}
