//! Directories that belong to snapshots. Once a manifest names one, it never changes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_node_api::SnapshotId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PartId(SnapshotId);

impl PartId {
    pub fn random() -> Self {
        Self(SnapshotId::random())
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

#[derive(Clone, Debug)]
pub struct Parts {
    root: PathBuf,
}

impl Parts {
    pub fn open(root: &Path) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        Ok(Self {
            root: root.to_owned(),
        })
    }

    /// Makes an empty part. The node's start-up sweep removes one that no manifest came to name.
    pub fn create(&self) -> io::Result<(PartId, PathBuf)> {
        let id = PartId::random();
        let path = self.path(&id);
        fs::create_dir(&path)?;
        Ok((id, path))
    }

    pub fn path(&self, id: &PartId) -> PathBuf {
        self.root.join(id.0.as_str())
    }

    pub fn has(&self, id: &str) -> bool {
        self.root.join(id).exists()
    }

    pub fn remove(&self, id: &PartId) -> io::Result<()> {
        match fs::remove_dir_all(self.path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub fn list(&self) -> io::Result<Vec<PartId>> {
        let mut ids = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            ids.extend(
                entry?
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse().ok())
                    .map(PartId),
            );
        }
        Ok(ids)
    }
}
