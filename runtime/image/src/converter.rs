//! Runs the helper that converts a layer.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use aenv_overlaybd::Stack;
use sha2::{Digest as _, Sha256};
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::convert::{EXIT_BAD_LAYER, EXIT_DISK_FULL, FORMAT, lower};
use crate::error::{Context, blocking, internal};
use crate::oci::Digest;
use crate::{FILESYSTEM_BYTES, LayerId};

const DEADLINE: Duration = Duration::from_secs(3600);

/// A tar archive, perhaps compressed: `length` bytes from the file's position.
pub struct Tarball {
    pub file: File,
    pub length: u64,
}

pub struct Converter {
    helper: Vec<OsString>,
    processors: Semaphore,
}

/// The id of the converted form of the layer with this OCI chain id.
pub fn layer_id(chain_id: &Digest) -> LayerId {
    LayerId::shared(Sha256::digest(format!("{FORMAT} {chain_id}")).into())
}

impl Converter {
    pub fn new(helper: Vec<OsString>) -> Self {
        Self {
            helper,
            processors: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)),
        }
    }

    /// Writes the layer that applies `tarball` over `below`, and syncs it. Returns the uncompressed tar's digest.
    pub async fn convert(&self, tarball: Tarball, below: Stack, output: &Path) -> Result<Digest> {
        let _processor = self.processors.acquire().await;
        let (program, prefix) = self
            .helper
            .split_first()
            .ok_or_else(|| internal("no helper converts layers"))?;
        let (ours, theirs) = UnixStream::pair().context("cannot make a socket")?;
        let mut command = Command::new(program);
        command
            .args(prefix)
            .arg(FORMAT)
            .arg(tarball.length.to_string())
            .arg(output);
        command.arg(if below.layers().is_empty() {
            "first"
        } else {
            "above"
        });
        command
            .env_clear()
            .stdin(tarball.file)
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let helper = command
            .spawn()
            .context(format_args!("cannot run {}", program.display()))?;
        // It holds the helper's end of the socket.
        drop(command);
        let below = below.with_size(FILESYSTEM_BYTES);
        let serving =
            blocking(move || lower::serve(&below, ours).context("cannot read the layers below"));
        let (answer, finished) = tokio::time::timeout(DEADLINE, async {
            tokio::join!(serving, helper.wait_with_output())
        })
        .await
        .map_err(|_| internal("converting it took over an hour"))?;
        let answer = answer?;
        let finished = finished.context("cannot wait for the converter")?;

        if !finished.status.success() {
            let kind = match finished.status.code().map(|code| code as u8) {
                Some(EXIT_BAD_LAYER) => ErrorKind::Invalid,
                Some(EXIT_DISK_FULL) => ErrorKind::Exhausted,
                _ => ErrorKind::Internal,
            };
            return Err(match String::from_utf8_lossy(&finished.stderr).trim() {
                "" => Error::new(
                    kind,
                    format!("the converter ended with {}", finished.status),
                ),
                message => Error::new(kind, message),
            });
        }
        // Whoever finds a shared layer by its id trusts it, so it must be whole on disk before it gets that name.
        let output = output.to_owned();
        blocking(move || {
            File::open(&output)
                .and_then(|file| file.sync_all())
                .context(output.display())
        })
        .await?;
        answer.parse()
    }
}
