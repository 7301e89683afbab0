//! The server under systemd or in a container: it says when it is ready, and takes its sandboxes through a reboot.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_control::Sandboxes;
use aenv_node_api::{SandboxId, State};
use futures::{StreamExt, stream};

const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";
/// In the home: the sandboxes that ran until the host went down.
const TO_WAKE: &str = "to-wake.json";
const WAKES_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(10);

/// `systemctl start` returns only then, so the next command finds this server and starts no other.
pub fn say_ready() {
    let Some(name) = std::env::var_os(NOTIFY_SOCKET) else {
        return;
    };
    let address = match name.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&name),
    };
    let sent = address.and_then(|it| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &it));
    if let Err(error) = sent {
        tracing::warn!("cannot tell systemd that the server is ready: {error}");
    }
}

/// systemd sends the same signal for a restart, which sandboxes outlive, as for a reboot, which they do not.
pub async fn host_is_going_down() -> bool {
    if std::env::var_os(NOTIFY_SOCKET).is_none() {
        return false;
    }
    let asked = tokio::process::Command::new("systemctl")
        .arg("is-system-running")
        .env_remove(NOTIFY_SOCKET)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let answer = tokio::time::timeout(PATIENCE, asked).await;
    matches!(answer, Ok(Ok(output)) if output.stdout.trim_ascii() == b"stopping")
}

/// Pauses every sandbox, and notes those that the next server is to wake.
pub async fn pause_all(sandboxes: &Arc<Sandboxes>, home: &Path) {
    tracing::info!("pausing every sandbox, since none would outlive this server");
    let mut ids = noted(home);
    let all = sandboxes.all();
    let running = all
        .iter()
        .filter(|sandbox| !matches!(sandbox.state(), State::Paused | State::Stopped));
    ids.extend(running.map(|sandbox| sandbox.id.clone()));
    if let Err(error) = note(home, &ids) {
        tracing::warn!("sandboxes will wake only on first use: cannot write {TO_WAKE}: {error}");
    }
    let outcome = sandboxes.shut_down().await;
    for warning in &outcome.warnings {
        tracing::warn!("{warning}");
    }
    tracing::info!("paused {}", outcome.paused);
}

/// Wakes what [`pause_all`] paused. One that fails stays paused, and is tried again on first use.
pub async fn wake_all(sandboxes: Arc<Sandboxes>, home: PathBuf) {
    let sandboxes = &sandboxes;
    let wake = |id: SandboxId| async move {
        if sandboxes.find(&id).is_some_and(|it| it.wakes_on_use)
            && let Err(error) = sandboxes.visit(&id).await
        {
            tracing::warn!("cannot wake sandbox {id}: {error}");
        }
    };
    stream::iter(noted(&home))
        .for_each_concurrent(WAKES_AT_ONCE, wake)
        .await;
    let _ = fs::remove_file(home.join(TO_WAKE));
}

fn noted(home: &Path) -> BTreeSet<SandboxId> {
    let text = fs::read(home.join(TO_WAKE)).unwrap_or_default();
    serde_json::from_slice(&text).unwrap_or_default()
}

fn note(home: &Path, ids: &BTreeSet<SandboxId>) -> std::io::Result<()> {
    let mut file = File::create(home.join(TO_WAKE))?;
    file.write_all(&serde_json::to_vec(ids)?)?;
    file.sync_all()
}
