//! E2B's volume content calls, as HTTP.

mod changed;
mod files;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Query;
use axum::http::{Method, Request, Response, StatusCode, header};
use axum::response::IntoResponse;
use futures::StreamExt;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio_util::io::ReaderStream;

use self::files::{Metadata, Target};
use crate::volumes::blocking;

const CHUNK_BYTES: usize = 256 << 10;
const MAX_JSON_BYTES: usize = 64 << 10;
/// How long a request's body may stall.
const STALL_DEADLINE: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Parameters {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
    depth: Option<u32>,
}

/// `first_id` is what a guest's root is stored as.
pub async fn serve(
    root: File,
    staging: Arc<File>,
    first_id: u32,
    request: Request<Body>,
) -> Response<Body> {
    let parameters = match Query::<Parameters>::try_from_uri(request.uri()) {
        Ok(Query(parameters)) => parameters,
        Err(rejection) => return refusal(StatusCode::BAD_REQUEST, rejection.body_text()),
    };
    route(root, staging, first_id, &parameters, request)
        .await
        .unwrap_or_else(|error| refusal(status_of(&error), format!("{}: {error}", parameters.path)))
}

async fn route(
    root: File,
    staging: Arc<File>,
    first_id: u32,
    parameters: &Parameters,
    request: Request<Body>,
) -> io::Result<Response<Body>> {
    let &Parameters {
        uid,
        gid,
        mode,
        force,
        depth,
        ..
    } = parameters;
    if request.uri().path() == "/changed" {
        return Ok(Json(blocking(move || Ok(changed::latest(&root)?)).await?).into_response());
    }
    let metadata = Metadata { uid, gid, mode }.checked()?;
    let target = Target::new(root, first_id, &parameters.path)?;
    let (head, body) = request.into_parts();
    Ok(match (head.uri.path(), &head.method) {
        ("/file", &Method::GET) => {
            let file = tokio::fs::File::from(blocking(move || target.open_file()).await?);
            let len = file.metadata().await?.len();
            let body = Body::from_stream(ReaderStream::with_capacity(file.take(len), CHUNK_BYTES));
            let kind = (header::CONTENT_TYPE, "application/octet-stream".into());
            ([kind, (header::CONTENT_LENGTH, len.to_string())], body).into_response()
        }
        ("/file", &Method::PUT) => {
            let upload = blocking(move || target.begin_upload(staging, force)).await?;
            receive(body, upload.writer()?).await?;
            (
                StatusCode::CREATED,
                Json(blocking(move || upload.finish(metadata)).await?),
            )
                .into_response()
        }
        ("/dir", &Method::GET) => {
            Json(blocking(move || target.list(depth.unwrap_or(1))).await?).into_response()
        }
        ("/dir", &Method::POST) => (
            StatusCode::CREATED,
            Json(blocking(move || target.make_dir(metadata, force)).await?),
        )
            .into_response(),
        ("/path", &Method::GET) => Json(blocking(move || target.stat()).await?).into_response(),
        ("/path", &Method::PATCH) => {
            let bytes =
                tokio::time::timeout(STALL_DEADLINE, axum::body::to_bytes(body, MAX_JSON_BYTES))
                    .await?;
            let metadata = serde_json::from_slice::<Metadata>(&bytes.map_err(invalid)?)
                .map_err(invalid)?
                .checked()?;
            Json(blocking(move || target.update(metadata)).await?).into_response()
        }
        ("/path", &Method::DELETE) => {
            blocking(move || target.remove()).await?;
            StatusCode::NO_CONTENT.into_response()
        }
        (path @ ("/file" | "/dir" | "/path"), method) => refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{path} does not take {method}"),
        ),
        (path, _) => refusal(
            StatusCode::NOT_FOUND,
            format!("there is no {path}; use /file, /dir or /path"),
        ),
    })
}

async fn receive(body: Body, file: File) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(CHUNK_BYTES, tokio::fs::File::from(file));
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = tokio::time::timeout(STALL_DEADLINE, chunks.next()).await? {
        file.write_all(
            &chunk.map_err(|error| invalid(format!("the upload was cut short: {error}")))?,
        )
        .await?;
    }
    file.flush().await
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, cause.to_string())
}

fn status_of(error: &io::Error) -> StatusCode {
    match error.kind() {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::AlreadyExists | ErrorKind::IsADirectory | ErrorKind::DirectoryNotEmpty => {
            StatusCode::CONFLICT
        }
        ErrorKind::InvalidInput | ErrorKind::InvalidFilename | ErrorKind::NotADirectory => {
            StatusCode::BAD_REQUEST
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
        ErrorKind::TimedOut => StatusCode::REQUEST_TIMEOUT,
        _ if error.raw_os_error() == Some(libc::ELOOP) => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn refusal(status: StatusCode, message: String) -> Response<Body> {
    let code = status
        .canonical_reason()
        .unwrap_or_default()
        .to_lowercase()
        .replace(' ', "_");
    (
        status,
        Json(serde_json::json!({ "code": code, "message": message })),
    )
        .into_response()
}
