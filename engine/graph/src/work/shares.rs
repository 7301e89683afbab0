//! A group's shared folders begin with what an image has at their paths, as Docker's volumes do.

use std::collections::HashSet;
use std::io::Seek;
use std::path::Path;

use aenv_guest::{Extract, FileType};
use aenv_model::{ErrorKind, Share};
use aenv_wire::init::Defaults;
use tempfile::NamedTempFile;

use super::guest::{FILES_TIMEOUT, Guest, refusal};
use crate::{Error, Result, blobs};

/// What one service has at a share's path, which the share will hide.
pub(super) struct Hidden {
    /// Where the tar's one folder goes.
    parent: String,
    tar: NamedTempFile,
}

impl Guest<'_> {
    /// In a sandbox of the service's files alone. A share that is in `filled` is left out, and one that gets files
    /// is added to it.
    pub async fn save_hidden(
        &self,
        shares: &[Share],
        filled: &mut HashSet<String>,
        disk_mib: u64,
    ) -> Result<Vec<Hidden>> {
        let mut saved = Vec::new();
        for share in shares {
            if filled.contains(&share.name) {
                continue;
            }
            let hidden = self
                .within(FILES_TIMEOUT, self.save_folder(&share.path, disk_mib))
                .await;
            let hidden =
                hidden.map_err(|error| error.during(format_args!("reading {:?}", share.path)))?;
            let Some(mut hidden) = hidden else { continue };
            hidden.tar.rewind()?;
            if tar::Archive::new(hidden.tar.as_file())
                .entries()?
                .nth(1)
                .is_some()
            {
                filled.insert(share.name.clone());
            }
            saved.push(hidden);
        }
        Ok(saved)
    }

    async fn save_folder(&self, path: &str, disk_mib: u64) -> Result<Option<Hidden>> {
        match self.client.stat(path, Some("0")).await {
            Ok(entry) if entry.kind == FileType::Directory => {}
            Err(error) if error.kind != ErrorKind::NotFound => return Err(refusal(error)),
            _ => return Ok(None),
        }
        let tar = NamedTempFile::new_in(&self.work.graph.0.scratch)?;
        let mut file = tokio::fs::File::from_std(tar.reopen()?);
        let mut room = disk_mib.saturating_mul(1 << 20);
        let full = || Error::guest("it holds more than the service's `disk`");
        let projects = &self.work.graph.control().projects;
        let mut incoming = projects.incoming(&self.work.project);
        let defaults = Defaults::default();
        let pack = self.pack(path, &defaults).await?;
        self.download(&pack, &mut file, &mut room, &mut incoming, full)
            .await?;
        let parent = Path::new(path).parent().unwrap_or(Path::new("/"));
        Ok(Some(Hidden {
            parent: parent.to_string_lossy().into_owned(),
            tar,
        }))
    }

    /// In the same service, now that it is in its group.
    pub async fn fill_shares(&self, hidden: &[Hidden]) -> Result<()> {
        for Hidden { parent, tar } in hidden {
            let extract = Extract {
                destination: parent.clone(),
                owner: Some("0".to_owned()),
                keeps_owners: true,
                ..Extract::default()
            };
            let body = blobs::file_body(tar.path()).await?;
            let filled = self
                .within(FILES_TIMEOUT, self.client.put_archive(&extract, body))
                .await;
            filled.map_err(|error| refusal(error).during("filling a shared volume"))?;
        }
        Ok(())
    }
}
