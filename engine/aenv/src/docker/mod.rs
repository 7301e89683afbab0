//! `docker serve` and `docker stop`: the process that Docker's clients talk to.
//!
//! A front has a folder in the home for its server and project. It holds a lock on `front.lock` there, and has written
//! `front.json` once it listens.

mod remote;

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use aenv_api::native::Status;
use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::net::UnixListener;

use self::remote::Remote;
use crate::client::{Api, local};
use crate::interrupt::Interrupts;
use crate::settings::Settings;

const DEFAULT_MEMORY_MIB: u64 = 2048;
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(10);
const SOCKET: &str = "docker.sock";

#[derive(Subcommand)]
pub enum Docker {
    /// Run the front in the foreground, which `env --docker` does in the background
    Serve {
        /// The memory of a container that sets no limit [default: as it was, at first 2GiB]
        #[arg(long, value_name = "SIZE", value_parser = aenv_dsl::parse_size)]
        memory: Option<u64>,
    },
    /// Stop the home's fronts for this server. Their containers run on
    Stop,
}

/// `front.json`
#[derive(Serialize, Deserialize)]
struct Record {
    pid: u32,
    /// Of the URL, the key and the release that it runs with.
    fingerprint: String,
    memory_mib: u64,
}

impl Docker {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        match self {
            Self::Serve { memory } => serve(settings, memory).await?,
            Self::Stop => stop_all(settings).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn digest(text: &str, digits: usize) -> String {
    hex::encode(Sha256::digest(text))[..digits].to_owned()
}

/// Its name is short, since a socket's path has at most 107 bytes. The home's own server may change its address.
fn server_mark(settings: &Settings) -> String {
    digest(
        settings
            .url
            .as_deref()
            .unwrap_or_default()
            .trim_end_matches('/'),
        8,
    )
}

fn fingerprint(api: &Api) -> String {
    let version = env!("CARGO_PKG_VERSION");
    digest(&format!("{} {} {version}", api.url(), api.key()), 64)
}

/// Only its owner can enter it, and so reach the socket.
fn make_folder(settings: &Settings, status: &Status) -> Result<PathBuf> {
    let name = server_mark(settings) + &digest(&status.project, 12);
    let folder = settings.home.join("docker").join(name);
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder);
    made.and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)))
        .with_context(|| format!("cannot use {}: set AENV_HOME", folder.display()))?;
    Ok(folder)
}

fn last_record(folder: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(folder.join("front.json")).ok()?).ok()
}

fn is_locked(folder: &Path) -> bool {
    File::open(folder.join("front.lock"))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A front removes the old socket before it writes its record, so a record beside a socket that answers is its own.
fn running(folder: &Path) -> Option<Record> {
    std::os::unix::net::UnixStream::connect(folder.join(SOCKET)).ok()?;
    last_record(folder)
}

fn choose_memory(folder: &Path, asked: Option<u64>) -> Result<u64> {
    let memory_mib = asked.or(last_record(folder).map(|last| last.memory_mib));
    let memory_mib = memory_mib.unwrap_or(DEFAULT_MEMORY_MIB);
    aenv_model::Machine::default().resized(None, Some(memory_mib))?;
    Ok(memory_mib)
}

async fn until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_so()? {
        ensure!(started.elapsed() < PATIENCE, "{what}");
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

async fn serve(settings: &Settings, memory: Option<u64>) -> Result<()> {
    crate::host::start_logging();
    let api = Api::connect(settings).await?;
    let status: Status = api.get("/aenv/v1/status", &[]).await?;
    let folder = make_folder(settings, &status)?;
    let lock = local::open_private(&folder.join("front.lock"))?;
    until("another front has not ended", || {
        let is_taken = running(&folder).is_some();
        ensure!(
            !is_taken,
            "a front already runs: `aenv docker stop` stops it"
        );
        Ok(lock.try_lock().is_ok())
    })
    .await?;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let mut interrupts = Interrupts::new()?;

    let socket = folder.join(SOCKET);
    let _ = fs::remove_file(&socket);
    let memory_mib = choose_memory(&folder, memory)?;
    let record = Record {
        pid: std::process::id(),
        fingerprint: fingerprint(&api),
        memory_mib,
    };
    fs::write(folder.join("front.json"), serde_json::to_vec(&record)?)?;
    let listener = UnixListener::bind(&socket).with_context(|| {
        format!(
            "cannot listen on {}: is AENV_HOME too long?",
            socket.display()
        )
    })?;
    fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
    tracing::info!("listening at unix://{}", socket.display());

    let remote = Remote::new(api, &status, settings);
    let config = aenv_docker::Config { folder, memory_mib };
    let stop = async { _ = interrupts.next().await };
    let served = aenv_docker::serve(listener, remote, config, stop).await;
    let _ = fs::remove_file(socket);
    Ok(served?)
}

/// Gives the socket. A front that runs with another key, address or size is replaced.
pub async fn find_or_start(
    settings: &Settings,
    api: &Api,
    status: &Status,
    memory: Option<u64>,
) -> Result<PathBuf> {
    let folder = make_folder(settings, status)?;
    let turn = local::open_private(&folder.join("start.lock"))?;
    until("another front is still starting", || {
        Ok(turn.try_lock().is_ok())
    })
    .await?;
    let memory_mib = choose_memory(&folder, memory)?;
    let suits = |it: Record| it.fingerprint == fingerprint(api) && it.memory_mib == memory_mib;
    if running(&folder).is_some_and(suits) {
        return Ok(folder.join(SOCKET));
    }
    stop(&folder).await?;

    let log_path = folder.join("front.log");
    let log = local::open_private(&log_path)?;
    let log_start = log.metadata()?.len();
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["docker", "serve", &format!("--memory={memory_mib}MiB")])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    settings.pass_to(&mut command);
    command
        .env("AENV_API_KEY", api.key())
        .env("AENV_PROJECT", &status.project)
        .envs(settings.url.iter().map(|url| ("AENV_URL", url)));
    local::detach(&mut command);
    let mut front = command.spawn().context("cannot start the Docker front")?;
    until("the Docker front does not answer", || {
        match front.try_wait()? {
            Some(end) => bail!(
                "the Docker front ended as it started ({end}){}",
                local::log_tail(&log_path, log_start)
            ),
            None => Ok(running(&folder).is_some()),
        }
    })
    .await?;
    Ok(folder.join(SOCKET))
}

async fn stop(folder: &Path) -> Result<()> {
    if let Some(Record { pid, .. }) = running(folder) {
        kill(Pid::from_raw(pid.try_into()?), Signal::SIGTERM)?;
    }
    until("the Docker front has not ended", || Ok(!is_locked(folder))).await
}

/// Those of every project.
pub async fn stop_all(settings: &Settings) -> Result<()> {
    let mark = server_mark(settings);
    let folders = fs::read_dir(settings.home.join("docker"));
    for folder in folders.into_iter().flatten().flatten() {
        if folder.file_name().to_string_lossy().starts_with(&mark) {
            stop(&folder.path()).await?;
        }
    }
    Ok(())
}
