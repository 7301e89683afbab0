//! Finds the server of a home, and starts one if none runs.
//!
//! A running server holds a lock on `server.lock`, and has written `server.json` once it listens. Clients take turns
//! through `start.lock`, so that only one of them starts it.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::settings::Settings;

/// A first start may boot a guest to choose its backend, and a later one may have many sandboxes to look over.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);
const LOG_LINES: usize = 20;
/// How the line begins that tells the user of a start.
pub const STARTING: &str = "Starting a server";

/// `server.json`
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerRecord {
    pub pid: u32,
    pub url: String,
    /// The fingerprint of its certificate, if it speaks TLS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
}

pub fn administrator_key(home: &Path) -> Result<String> {
    let path = home.join("api-key");
    let key = std::fs::read_to_string(&path);
    Ok(key
        .with_context(|| {
            format!(
                "AENV_API_KEY is not set, and {} cannot be read",
                path.display()
            )
        })?
        .trim()
        .to_owned())
}

/// A zombie has ended, although it still has its id.
pub fn is_alive(pid: u32) -> bool {
    let process = format!("/proc/{pid}");
    let stat = std::fs::read_to_string(format!("{process}/stat"));
    let has_ended = |stat: String| {
        stat.rsplit_once(") ")
            .is_some_and(|(_, rest)| rest.starts_with(['Z', 'X']))
    };
    // Its first thread can be a zombie while others still hold its files.
    let threads = || std::fs::read_dir(format!("{process}/task")).map_or(0, Iterator::count);
    stat.is_ok_and(|stat| !has_ended(stat) || threads() > 1)
}

pub fn is_locked(home: &Path) -> bool {
    File::open(home.join("server.lock"))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The server that runs in `home` and has begun to listen.
pub fn find(home: &Path) -> Option<ServerRecord> {
    let record: ServerRecord =
        serde_json::from_slice(&std::fs::read(home.join("server.json")).ok()?).ok()?;
    let url = record
        .url
        .replace("//0.0.0.0:", "//127.0.0.1:")
        .replace("//[::]:", "//[::1]:");
    (is_alive(record.pid) && is_locked(home)).then_some(ServerRecord { url, ..record })
}

/// A server that is stopping still holds its lock, but no longer listens.
pub async fn find_listening(home: &Path) -> Option<ServerRecord> {
    let record = find(home)?;
    let addresses = record
        .url
        .parse::<reqwest::Url>()
        .ok()?
        .socket_addrs(|| None)
        .ok()?;
    let connection = tokio::time::timeout(
        super::CONNECT_TIMEOUT,
        tokio::net::TcpStream::connect(&addresses[..]),
    )
    .await;
    matches!(connection, Ok(Ok(_))).then_some(record)
}

pub async fn find_or_start(settings: &Settings, secrets: &[&str]) -> Result<ServerRecord> {
    let home = &settings.home;
    if let Some(record) = find_listening(home).await {
        return Ok(record);
    }
    let unusable = || {
        format!(
            "cannot use the home {}: run as root, or set AENV_HOME or AENV_URL",
            home.display()
        )
    };
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(home)
        .with_context(unusable)?;
    let start_lock = open_private(&home.join("start.lock")).with_context(unusable)?;
    let log_path = home.join("server.log");
    let deadline = Instant::now() + START_TIMEOUT;
    let mut started: Option<(Child, u64)> = None;
    loop {
        if let Some(record) = find_listening(home).await {
            if let Some((mut server, _)) = started {
                // Otherwise it would stay a zombie for as long as `dev` or a shell runs.
                std::thread::spawn(move || server.wait());
            }
            return Ok(record);
        }
        match &mut started {
            Some((server, log_start)) => match server.try_wait()? {
                // Somebody ran `aenv serve` at the same moment.
                Some(_) if is_locked(home) => started = None,
                Some(status) => bail!(
                    "the server ended as it started ({status}){}",
                    log_tail(&log_path, *log_start)
                ),
                None => {}
            },
            None => {
                let is_starter = start_lock.try_lock().is_ok();
                if is_starter && !is_locked(home) {
                    let log = open_private(&log_path).with_context(unusable)?;
                    let log_start = log.metadata()?.len();
                    started = Some((spawn(settings, secrets, log)?, log_start));
                }
            }
        }
        if Instant::now() > deadline {
            let log_start = started.map_or(0, |(_, log_start)| log_start);
            let waited = START_TIMEOUT.as_secs();
            bail!(
                "the server did not answer within {waited} s{}",
                log_tail(&log_path, log_start)
            );
        }
        tokio::time::sleep(POLL).await;
    }
}

pub fn open_private(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

fn spawn(settings: &Settings, secrets: &[&str], log: File) -> Result<Child> {
    match std::fs::remove_file(settings.home.join("server.json")) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(anyhow!(error).context("cannot remove server.json"));
        }
        _ => {}
    }
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program's own file")?);
    command
        .arg("serve")
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    for secret in secrets.iter().chain(&["E2B_API_KEY"]) {
        command.env_remove(secret);
    }
    settings.pass_to(&mut command);
    detach(&mut command);
    crate::output::note!("{STARTING} in {}", settings.home.display());
    command.spawn().context("cannot start the server")
}

/// For a process that is to outlive this one.
pub fn detach(command: &mut Command) {
    // SAFETY: the closure only makes two system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // A pipe or a lock that the caller left open must not be held for the server's whole life.
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            );
            nix::unistd::setsid().map(drop).map_err(Into::into)
        });
    }
}

/// The last lines after `start`, ready to follow a sentence.
pub fn log_tail(path: &Path, start: u64) -> String {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|mut log| {
        log.seek(SeekFrom::Start(
            start.max(log.metadata()?.len().saturating_sub(16 << 10)),
        ))?;
        log.read_to_end(&mut bytes)
    });
    if read.unwrap_or(0) == 0 {
        return format!(", and wrote nothing to {}", path.display());
    }
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    format!(
        ". The end of {}:\n  {}",
        path.display(),
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n  ")
    )
}
