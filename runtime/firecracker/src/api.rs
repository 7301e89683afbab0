//! Firecracker's API: HTTP on a socket in its jail, with a connection for each call.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use crate::jail::{Jail, file};
use crate::machine::{DRIVE, INTERFACE};

/// Enough for the largest guest to write out all its memory.
const DEADLINE: Duration = Duration::from_secs(480);
const START_DEADLINE: Duration = Duration::from_secs(60);
const MOST_ANSWER_BYTES: u64 = 1 << 14;

pub struct Api<'a>(pub &'a Jail);

impl Api<'_> {
    /// Loads the jail's state and memory, and runs them.
    pub async fn load(&self, tap: &str) -> Result<()> {
        let request = json!({
            "snapshot_path": file::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": file::MEMORY},
            "network_overrides": [{"iface_id": INTERFACE, "host_dev_name": tap}],
            "track_dirty_pages": true,
            "resume_vm": true,
        });
        self.call("PUT /snapshot/load", Some(request)).await.map(drop)
    }

    pub async fn pause(&self) -> Result<()> {
        self.call("PATCH /vm", Some(json!({"state": "Paused"}))).await.map(drop)
    }

    pub async fn resume(&self) -> Result<()> {
        self.call("PATCH /vm", Some(json!({"state": "Resumed"}))).await.map(drop)
    }

    /// Throttled, the drive takes a request a second. A snapshot would keep that.
    pub async fn throttle_drive(&self, is_throttled: bool) -> Result<()> {
        let limit = json!({"ops": {"size": u8::from(is_throttled), "refill_time": 1000}});
        let request = json!({"drive_id": DRIVE, "rate_limiter": limit});
        self.call(&format!("PATCH /drives/{DRIVE}"), Some(request)).await.map(drop)
    }

    pub async fn is_paused(&self) -> Result<bool> {
        Ok(self.call("GET /", None).await?["state"] == "Paused")
    }

    /// A Diff holds the pages that were written since the boot, the load or the last snapshot.
    pub async fn snapshot(&self, is_diff: bool) -> Result<()> {
        let request = json!({
            "snapshot_type": if is_diff { "Diff" } else { "Full" },
            "snapshot_path": file::NEW_STATE,
            "mem_file_path": file::NEW_MEMORY,
        });
        self.call("PUT /snapshot/create", Some(request)).await.map(drop)
    }

    async fn call(&self, route: &str, body: Option<Value>) -> Result<Value> {
        let answer = timeout(DEADLINE, async { exchange(self.connect().await?, route, body).await }).await;
        let (succeeded, answer) = match answer.with_context(|| format!("Firecracker did not answer {route}"))? {
            Ok(answer) => answer,
            // A connection breaks a moment before the process has ended.
            Err(error) => match timeout(Duration::from_secs(1), self.0.ended()).await {
                Ok(cause) => bail!(cause),
                Err(_) => return Err(error.context(format!("calling Firecracker's {route}"))),
            },
        };
        let fault = answer["fault_message"].as_str().unwrap_or_default();
        ensure!(succeeded, "Firecracker refused {route}: {}", crate::console::last_words(fault).unwrap_or_default());
        Ok(answer)
    }

    /// A Firecracker that has just been started takes a moment to listen.
    async fn connect(&self) -> io::Result<UnixStream> {
        let started = Instant::now();
        loop {
            match self.0.connect(file::API).await {
                Err(_) if !self.0.has_ended() && started.elapsed() < START_DEADLINE => {
                    sleep(started.elapsed() / 16).await;
                }
                outcome => return outcome,
            }
        }
    }
}

/// Gives whether the call succeeded, and the body of the answer.
async fn exchange(mut stream: UnixStream, route: &str, body: Option<Value>) -> Result<(bool, Value)> {
    let rest = match body.map(|body| body.to_string()) {
        Some(body) => format!("Content-Length: {}\r\n\r\n{body}", body.len()),
        None => "\r\n".into(),
    };
    stream.write_all(format!("{route} HTTP/1.1\r\n{rest}").as_bytes()).await?;

    let mut answer = BufReader::new(stream.take(MOST_ANSWER_BYTES));
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(answer.read_line(&mut head).await? > 0, "the answer was cut short");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut body = Vec::new();
    answer.take(length.unwrap_or(0)).read_to_end(&mut body).await?;
    Ok((head.starts_with("HTTP/1.1 2"), serde_json::from_slice(&body).unwrap_or_default()))
}
