//! `cp`, with the rules of `cp -r`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_guest::{Client, Command, Extract, FileType, Pack};
use aenv_model::ErrorKind;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use clap::Args;
use futures::TryStreamExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::client::Api;
use crate::settings::Settings;

const CHUNK: usize = 256 << 10;

#[derive(Args)]
pub struct Cp {
    /// A file or a folder, ID:PATH for one in a sandbox, or - for standard input. DIR/. is what DIR holds
    source: OsString,
    /// The same, or - for standard output
    destination: OsString,
    /// Who owns what is copied into a sandbox [default: its default user]
    #[arg(short, long)]
    user: Option<String>,
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
}

/// The id and the path of `ID:PATH`.
fn in_sandbox(argument: &OsString) -> Option<(&str, &str)> {
    argument
        .to_str()?
        .split_once(':')
        .filter(|(id, _)| id.parse::<SandboxId>().is_ok())
}

/// The name that the source keeps inside an existing folder. There is none for `DIR/.`, which gives its contents.
fn kept_name(source: &Path) -> Option<&std::ffi::OsStr> {
    let gives_contents = source
        .to_string_lossy()
        .trim_end_matches('/')
        .ends_with("/.");
    source.file_name().filter(|_| !gives_contents)
}

impl Cp {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let (id, remote, is_upload) =
            match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
                (None, Some((id, path))) => (id, path, true),
                (Some((id, path)), None) => (id, path, false),
                (None, None) => bail!("one of the two paths must be in a sandbox, written ID:PATH"),
                _ => bail!(
                    "both paths are in sandboxes. A local path with a colon is written ./PATH"
                ),
            };
        let api = Api::connect(settings).await?;
        let sandbox = api.service(id, None, self.service.as_deref());
        let copy = async {
            let remote = absolute(&sandbox, remote).await?;
            match is_upload {
                true => {
                    upload(
                        &sandbox,
                        Path::new(&self.source),
                        &remote,
                        self.user.clone(),
                    )
                    .await
                }
                false => download(&sandbox, &remote, Path::new(&self.destination)).await,
            }
        };
        match copy.await {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) => Err(api.explain(id, error).await),
        }
    }
}

/// A relative path starts where `exec` runs its commands.
async fn absolute(sandbox: &Client, path: &str) -> Result<String> {
    if path.starts_with('/') {
        return Ok(path.to_owned());
    }
    let pwd = sandbox
        .run(&Command::shell("pwd"))
        .await
        .context("cannot find the working directory: give an absolute path")?;
    let folder = String::from_utf8_lossy(&pwd.stdout);
    Ok(format!(
        "{}/{}",
        folder.trim_end_matches(['\n', '/']),
        if path.is_empty() { "." } else { path }
    ))
}

async fn upload(
    sandbox: &Client,
    source: &Path,
    destination: &str,
    owner: Option<String>,
) -> Result<()> {
    let unreadable = || format!("cannot read {}", source.display());
    let stream_into_file = async |from: Box<dyn AsyncRead + Send + Unpin>| {
        let content = Body::from_stream(ReaderStream::with_capacity(from, CHUNK));
        Ok(sandbox
            .write_file(destination, owner.as_deref(), content)
            .await?)
    };
    if source == Path::new("-") {
        return stream_into_file(Box::new(tokio::io::stdin())).await;
    }
    let metadata = source.metadata().with_context(unreadable)?;
    if !metadata.is_dir() && !metadata.is_file() {
        return stream_into_file(Box::new(
            tokio::fs::File::open(source)
                .await
                .with_context(unreadable)?,
        ))
        .await;
    }
    let into_folder = match sandbox.stat(destination, Some("0")).await {
        Ok(entry) => entry.kind == FileType::Directory,
        Err(error) if error.kind == ErrorKind::NotFound => destination.ends_with('/'),
        Err(error) => return Err(error.into()),
    };
    let (folder, name) = match (kept_name(source), destination.rsplit_once('/')) {
        (Some(name), _) if into_folder => (destination, PathBuf::from(name)),
        (Some(_), Some((parent, name))) => {
            (if parent.is_empty() { "/" } else { parent }, name.into())
        }
        _ => (destination, PathBuf::new()),
    };
    let (reader, writer) = tokio::io::duplex(CHUNK);
    let writer = SyncIoBridge::new(writer);
    let from = source.to_owned();
    let packing = tokio::task::spawn_blocking(move || pack(&from, &name, writer));
    let extract = Extract {
        destination: folder.to_owned(),
        owner,
        ..Extract::default()
    };
    let sent = sandbox
        .put_archive(
            &extract,
            Body::from_stream(ReaderStream::with_capacity(reader, CHUNK)),
        )
        .await;
    // When the sandbox refuses, packing meets a closed pipe. Any other failure here is what caused the refusal.
    if (sent.is_ok() || packing.is_finished())
        && let Err(error) = packing.await?
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        return Err(anyhow::Error::new(error).context(unreadable()));
    }
    Ok(sent?)
}

/// Links inside a folder stay links, while the source itself is followed.
fn pack(source: &Path, name: &Path, to: impl Write) -> std::io::Result<()> {
    let mut tar = tar::Builder::new(std::io::BufWriter::with_capacity(CHUNK, to));
    tar.follow_symlinks(false);
    tar.sparse(false);
    let source = source.canonicalize()?;
    if source.is_dir() {
        tar.append_dir_all(name, source)
    } else {
        tar.append_path_with_name(source, name)
    }?;
    tar.into_inner()?.flush()
}

fn reader(body: Body) -> impl AsyncRead + Send + Unpin {
    StreamReader::new(body.into_data_stream().map_err(std::io::Error::other))
}

async fn download(sandbox: &Client, source: &str, destination: &Path) -> Result<()> {
    let failed = || format!("cannot copy {source} to {}", destination.display());
    let stream_file_to = async |to: &mut (dyn AsyncWrite + Unpin)| {
        tokio::io::copy(&mut reader(sandbox.read_file(source, Some("0")).await?), to)
            .await
            .with_context(failed)?;
        to.flush().await.with_context(failed)
    };
    if destination == Path::new("-") {
        return stream_file_to(&mut tokio::io::stdout()).await;
    }
    // A device or a pipe is written to, never replaced.
    if destination
        .metadata()
        .is_ok_and(|metadata| !metadata.is_dir() && !metadata.is_file())
    {
        return stream_file_to(
            &mut tokio::fs::File::create(destination)
                .await
                .with_context(failed)?,
        )
        .await;
    }
    let tar = sandbox
        .get_archive(&Pack {
            path: source.to_owned(),
            ..Pack::default()
        })
        .await?;
    let into_folder = destination.is_dir() || destination.to_string_lossy().ends_with('/');
    let destination = destination
        .canonicalize()
        .or_else(|_| std::path::absolute(destination))?;
    let target = match kept_name(Path::new(source)) {
        Some(name) if into_folder => destination.join(name),
        _ => destination,
    };
    let tar = SyncIoBridge::new(reader(tar));
    tokio::task::spawn_blocking(move || unpack(tar, &target))
        .await?
        .with_context(failed)
}

/// The sandbox wrote the tar. So it is unpacked apart, and only one name that we chose is moved into place.
fn unpack(tar: impl std::io::Read, target: &Path) -> Result<()> {
    let beside = if is_real_folder(target) {
        target
    } else {
        target.parent().unwrap_or(target)
    };
    std::fs::create_dir_all(beside)?;
    let staging = tempfile::Builder::new()
        .prefix(".aenv-cp-")
        .tempdir_in(beside)?;
    tar::Archive::new(std::io::BufReader::with_capacity(CHUNK, tar)).unpack(staging.path())?;
    let entries = staging
        .path()
        .read_dir()?
        .collect::<std::io::Result<Vec<_>>>()?;
    let [entry] = &entries[..] else {
        bail!("the sandbox sent {} things in place of one", entries.len())
    };
    merge(&entry.path(), target)
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir())
}

/// Follows no link, so one that an earlier copy left cannot lead this one elsewhere.
fn merge(from: &Path, to: &Path) -> Result<()> {
    if !is_real_folder(to) {
        return std::fs::rename(from, to)
            .with_context(|| format!("cannot replace {}", to.display()));
    }
    ensure!(
        is_real_folder(from),
        "{} is a folder, and a file cannot replace it",
        to.display()
    );
    for entry in from.read_dir()? {
        let entry = entry?;
        merge(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}
