//! The download of one blob, which carries on from where the last attempt stopped.

use std::io::SeekFrom;
use std::time::{Duration, Instant};

use aenv_model::Result;
use aenv_node_api::Progress;
use reqwest::StatusCode;
use reqwest::header::{CONTENT_RANGE, RANGE};
use sha2::{Digest as _, Sha256};
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::endpoint::{Attempt, Endpoint, Failure};
use crate::error::Context;
use crate::oci::{Descriptor, Digest};

const REPORT_EVERY: Duration = Duration::from_secs(2);
const UNWRITABLE: &str = "cannot store the download";

pub struct Download<'a> {
    blob: &'a Descriptor,
    progress: &'a Progress,
    file: File,
    hash: Sha256,
    pub received: u64,
}

impl<'a> Download<'a> {
    pub fn new(blob: &'a Descriptor, file: std::fs::File, progress: &'a Progress) -> Self {
        Self {
            blob,
            progress,
            file: File::from_std(file),
            hash: Sha256::new(),
            received: 0,
        }
    }

    pub async fn attempt(&mut self, endpoint: &Endpoint) -> Attempt<()> {
        if self.received == self.blob.size {
            self.restart().await?;
        }
        let path = format!("blobs/{}", self.blob.digest);
        let offset = self.received;
        let ranged = |request: reqwest::RequestBuilder| match offset {
            0 => request,
            _ => request.header(RANGE, format!("bytes={offset}-")),
        };
        let mut response = endpoint.get(&path, ranged).await?;
        let range = response
            .headers()
            .get(CONTENT_RANGE)
            .and_then(|range| range.to_str().ok());
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.restart().await?;
        } else if !range.is_some_and(|range| range.starts_with(&format!("bytes {offset}-"))) {
            return self
                .discard("the registry sent another range than the one asked for")
                .await;
        }

        let mut reported = Instant::now();
        while let Some(chunk) = response.chunk().await? {
            self.received += chunk.len() as u64;
            if self.received > self.blob.size {
                return self
                    .discard("the registry sent more bytes than the manifest says")
                    .await;
            }
            self.hash.update(&chunk);
            self.file.write_all(&chunk).await.context(UNWRITABLE)?;
            if reported.elapsed() > REPORT_EVERY {
                reported = Instant::now();
                let name = self.blob.digest.short();
                let share = self.received * 100 / self.blob.size.max(1);
                let _ = self
                    .progress
                    .send(format!("{name}: {share}% of {}", megabytes(self.blob.size)));
            }
        }
        if self.received < self.blob.size {
            return Err(Failure::passing(
                "the registry sent fewer bytes than the manifest says",
            ));
        }
        if Digest::from(self.hash.clone()) != self.blob.digest {
            return self
                .discard("the registry sent bytes that do not match their digest")
                .await;
        }
        Ok(())
    }

    /// The whole blob, positioned at its start.
    pub async fn finish(mut self) -> Result<std::fs::File> {
        self.file.flush().await.context(UNWRITABLE)?;
        self.file
            .seek(SeekFrom::Start(0))
            .await
            .context(UNWRITABLE)?;
        Ok(self.file.into_std().await)
    }

    async fn restart(&mut self) -> Result<()> {
        self.hash = Sha256::new();
        self.received = 0;
        self.file
            .seek(SeekFrom::Start(0))
            .await
            .map(drop)
            .context(UNWRITABLE)
    }

    async fn discard(&mut self, why: &str) -> Attempt<()> {
        self.restart().await?;
        Err(Failure::passing(why))
    }
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
