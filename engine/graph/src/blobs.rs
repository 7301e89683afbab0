//! Uploaded bytes, by digest. Each project has a folder of its own, so knowing a digest opens nothing of another's.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_model::Project;
use axum::body::Body;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::digest::Hasher;
use crate::marks::InUse;
use crate::{Digest, Error, Result};

const LARGEST_GIB: u64 = 64;
const STALL: Duration = Duration::from_secs(120);
/// How long a blob waits for the apply or build that it was sent for.
const GRACE: Duration = Duration::from_secs(3600);
const CHUNK: usize = 256 * 1024;

pub(crate) struct BlobStore {
    root: PathBuf,
    scratch: PathBuf,
    expected: Mutex<HashMap<String, Instant>>,
}

/// A blob's name in [`InUse`].
pub(crate) fn mark(project: &Project, digest: Digest) -> String {
    format!("blob/{project}/{digest}")
}

/// A file name for any text.
pub(crate) fn folder_name(text: &str) -> String {
    format!("{:.32}", Digest::of(&text))
}

pub(crate) async fn file_body(path: &Path) -> Result<Body> {
    Ok(Body::from_stream(ReaderStream::with_capacity(
        tokio::fs::File::open(path).await?,
        CHUNK,
    )))
}

pub(crate) fn ignore_absent(result: std::io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl BlobStore {
    pub fn new(root: PathBuf, scratch: PathBuf) -> Self {
        Self {
            root,
            scratch,
            expected: Mutex::default(),
        }
    }

    pub fn folder(&self, project: &Project) -> PathBuf {
        self.root.join(folder_name(project.as_str()))
    }

    pub fn contains(&self, project: &Project, digest: Digest) -> bool {
        self.path(project, digest).is_ok()
    }

    pub fn path(&self, project: &Project, digest: Digest) -> Result<PathBuf> {
        let path = self.folder(project).join(digest.to_string());
        let absent = || {
            Error::invalid(format!(
                "its files (blob {digest:.12}) are not on the server: apply again"
            ))
        };
        path.is_file().then_some(path).ok_or_else(absent)
    }

    /// Keeps a blob for a request that is still to come.
    pub fn expect(&self, project: &Project, digest: Digest) {
        self.expected
            .lock()
            .insert(mark(project, digest), Instant::now());
    }

    /// The request has come, and has marked the blob.
    pub fn arrived(&self, project: &Project, digest: Digest) {
        self.expected.lock().remove(&mark(project, digest));
    }

    /// `admit` is told the size of each piece before it is written.
    pub async fn put(
        &self,
        project: &Project,
        body: Body,
        claimed: Option<Digest>,
        mut admit: impl FnMut(usize) -> Result<()>,
    ) -> Result<Digest> {
        let (file, path) = tempfile::NamedTempFile::new_in(&self.scratch)?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let mut hasher = Hasher::default();
        let mut chunks = body.into_data_stream();
        let stalled =
            |_| Error::invalid(format!("the upload sent nothing for {} s", STALL.as_secs()));
        while let Some(chunk) = tokio::time::timeout(STALL, chunks.next())
            .await
            .map_err(stalled)?
        {
            let chunk = chunk
                .map_err(|error| Error::invalid(format!("the upload was cut short: {error}")))?;
            admit(chunk.len())?;
            hasher.update(&chunk);
            if hasher.size > LARGEST_GIB << 30 {
                return Err(Error::invalid(format!(
                    "an upload may be at most {LARGEST_GIB} GiB"
                )));
            }
            file.write_all(&chunk).await?;
        }
        let digest = hasher.finish();
        if claimed.is_some_and(|claimed| claimed != digest) {
            return Err(Error::invalid(
                "the upload does not match its digest: did a file change meanwhile? Try again",
            ));
        }
        file.flush().await?;
        file.sync_all().await?;
        self.expect(project, digest);
        let folder = self.folder(project);
        tokio::fs::create_dir_all(&folder).await?;
        path.persist(folder.join(digest.to_string()))
            .map_err(|error| error.error)?;
        Ok(digest)
    }

    pub async fn retain(
        &self,
        project: &Project,
        wanted: &HashSet<Digest>,
        in_use: &InUse,
    ) -> Result<()> {
        self.expected
            .lock()
            .retain(|_, since| since.elapsed() < GRACE);
        let mut files = match tokio::fs::read_dir(self.folder(project)).await {
            Ok(files) => files,
            Err(error) => return ignore_absent(Err(error)),
        };
        while let Some(file) = files.next_entry().await? {
            let Ok(digest) = file.file_name().to_string_lossy().parse() else {
                continue;
            };
            let name = mark(project, digest);
            // Locked until the file is gone, so that nobody is told meanwhile that it is here.
            let expected = self.expected.lock();
            if !wanted.contains(&digest) && !expected.contains_key(&name) && !in_use.contains(&name)
            {
                ignore_absent(std::fs::remove_file(file.path()))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_blob_is_checked_belongs_to_one_project_and_lasts_while_it_is_needed() {
        let home = tempfile::tempdir().unwrap();
        let store = BlobStore::new(home.path().join("blobs"), home.path().to_owned());
        let a = &Project::stored("a");
        let b = &Project::stored("b");
        let digest = store
            .put(a, Body::from("text"), None, |_| Ok(()))
            .await
            .unwrap();
        assert!(
            store
                .put(b, Body::from("other"), Some(digest), |_| Ok(()))
                .await
                .unwrap_err()
                .message
                .contains("not match")
        );
        assert!(store.contains(a, digest) && !store.contains(b, digest));

        let in_use = InUse::default();
        let nothing = HashSet::new();
        store.retain(a, &nothing, &in_use).await.unwrap();
        let marks = in_use.marks();
        marks.mark(mark(a, digest));
        store.arrived(a, digest);
        store.retain(a, &nothing, &in_use).await.unwrap();
        drop(marks);
        store
            .retain(a, &HashSet::from([digest]), &in_use)
            .await
            .unwrap();
        assert!(store.contains(a, digest));
        store.retain(a, &nothing, &in_use).await.unwrap();
        assert!(!store.contains(a, digest));
    }
}
