//! Firecracker's API: HTTP on a socket in its jail, with a connection for each call.

use std::io;
use std::time::Duration;

use aenv_backend::program_error;
use anyhow::{Context, Result};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use crate::jail::{Jail, file};
use crate::machine::{DRIVE, INTERFACE};

/// Enough for the largest guest to write out all its memory.
const DEADLINE: Duration = Duration::from_secs(480);
const START_DEADLINE: Duration = Duration::from_secs(60);
const MOST_ANSWER_BYTES: usize = 1 << 14;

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
        self.call(Method::PUT, "/snapshot/load", Some(request))
            .await
            .map(drop)
    }

    pub async fn pause(&self) -> Result<()> {
        self.call(Method::PATCH, "/vm", Some(json!({"state": "Paused"})))
            .await
            .map(drop)
    }

    pub async fn resume(&self) -> Result<()> {
        self.call(Method::PATCH, "/vm", Some(json!({"state": "Resumed"})))
            .await
            .map(drop)
    }

    /// Throttled, the drive takes a request a second. A snapshot would keep that.
    pub async fn throttle_drive(&self, is_throttled: bool) -> Result<()> {
        let limit = json!({"ops": {"size": u8::from(is_throttled), "refill_time": 1000}});
        let request = json!({"drive_id": DRIVE, "rate_limiter": limit});
        self.call(Method::PATCH, &format!("/drives/{DRIVE}"), Some(request))
            .await
            .map(drop)
    }

    pub async fn is_paused(&self) -> Result<bool> {
        Ok(self.call(Method::GET, "/", None).await?["state"] == "Paused")
    }

    /// A Diff holds the pages that were written since the boot, the load or the last snapshot.
    pub async fn snapshot(&self, is_diff: bool) -> Result<()> {
        let request = json!({
            "snapshot_type": if is_diff { "Diff" } else { "Full" },
            "snapshot_path": file::NEW_STATE,
            "mem_file_path": file::NEW_MEMORY,
        });
        self.call(Method::PUT, "/snapshot/create", Some(request))
            .await
            .map(drop)
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let route = format!("{method} {path}");
        let answer = timeout(DEADLINE, async {
            exchange(self.connect().await?, method, path, body).await
        })
        .await;
        match answer.with_context(|| format!("Firecracker did not answer {route}"))? {
            Ok((status, answer)) if status.is_success() => Ok(answer),
            Ok((_, answer)) => Err(refusal(&route, &answer)),
            // A connection breaks a moment before the process has ended.
            Err(error) => match timeout(Duration::from_secs(1), self.0.ended()).await {
                Ok(cause) => Err(program_error(cause.clone(), &cause)),
                Err(_) => Err(error.context(format!("calling Firecracker's {route}"))),
            },
        }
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

fn refusal(route: &str, answer: &Value) -> anyhow::Error {
    let fault = answer["fault_message"].as_str().unwrap_or_default();
    let shown = crate::console::likely_cause(fault).unwrap_or_default();
    program_error(format!("Firecracker refused {route}: {shown}"), fault)
}

async fn exchange(
    stream: UnixStream,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<(StatusCode, Value)> {
    let body = body.map(|body| body.to_string()).unwrap_or_default();
    let request = Request::builder().method(method).uri(path).body(body)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // The connection ends once this has dropped `sender`.
    let call = async move {
        let response = sender.send_request(request).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MOST_ANSWER_BYTES)
            .collect()
            .await;
        let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    };
    let (answer, _) = tokio::join!(call, connection);
    answer
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Like Firecracker, the peer keeps the connection open after it has answered.
    async fn pause_answered_with(response: &str) -> Result<(StatusCode, Value)> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let peer = async {
            let expected = "PATCH /vm HTTP/1.1\r\ncontent-length: 18\r\n\r\n{\"state\":\"Paused\"}";
            let mut request = vec![0; expected.len()];
            theirs.read_exact(&mut request).await.unwrap();
            assert_eq!(String::from_utf8_lossy(&request), expected);
            theirs.write_all(response.as_bytes()).await.unwrap();
        };
        let call = timeout(
            START_DEADLINE,
            exchange(ours, Method::PATCH, "/vm", Some(json!({"state": "Paused"}))),
        );
        tokio::join!(call, peer)
            .0
            .expect("the call must end with the answer")
    }

    fn refused_with(fault: &str) -> String {
        let body = json!({"fault_message": fault}).to_string();
        format!(
            "HTTP/1.1 400 \r\nConnection: keep-alive\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    }

    #[tokio::test]
    async fn an_answer_may_have_no_body_but_not_a_huge_one() {
        let answer = pause_answered_with("HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n").await;
        assert_eq!(answer.unwrap(), (StatusCode::NO_CONTENT, Value::Null));
        assert!(
            pause_answered_with(&refused_with(&"x".repeat(MOST_ANSWER_BYTES)))
                .await
                .is_err()
        );
    }

    #[tokio::test]
    async fn only_a_refusal_for_lack_of_room_is_a_full_disk() {
        let no_room = "Cannot write memory file: No space left on device (os error 28)";
        for (fault, kind) in [
            (no_room, Some(io::ErrorKind::StorageFull)),
            ("The microVM is not running", None),
        ] {
            let (status, answer) = pause_answered_with(&refused_with(fault)).await.unwrap();
            assert_eq!(status, StatusCode::BAD_REQUEST);
            let error = refusal("PATCH /vm", &answer);
            assert_eq!(
                error.to_string(),
                format!("Firecracker refused PATCH /vm: {fault}")
            );
            assert_eq!(error.downcast_ref().map(io::Error::kind), kind);
        }
    }
}
