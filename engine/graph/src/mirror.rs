//! Uploads and collected files are on the server's disk. In a cluster another server may need them next.

use std::path::Path;

use crate::{Graph, Result};

#[async_trait::async_trait]
pub trait Mirror: Send + Sync + 'static {
    /// Returns once a finished file of the home would outlive this host.
    async fn keep(&self, file: &Path) -> Result<()>;

    /// Deletes the copies of files that have gone from the home.
    async fn collect(&self) -> Result<()>;
}

impl Graph {
    /// A file that cannot be mirrored is removed, so that nobody is told that the server has it.
    pub(crate) async fn mirror(&self, file: &Path) -> Result<()> {
        let Some(mirror) = &self.0.mirror else {
            return Ok(());
        };
        mirror
            .keep(file)
            .await
            .inspect_err(|_| drop(std::fs::remove_file(file)))
    }
}
