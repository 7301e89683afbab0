//! A scheduler's copies of the files in the bucket. A key is never written twice, so a copy is never out of date.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use aenv_image::Bucket;
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use sqlx::Connection;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Config;

pub const LIST: &str = "SELECT path, key, bytes FROM cluster_files";
pub const KEY_PREFIX: &str = "files/";
const DOWNLOADS_AT_ONCE: usize = 8;

/// A file's path in the home, its key and its length.
pub type Row = (String, String, i64);

#[derive(Clone)]
pub struct Copies {
    folder: PathBuf,
    bucket: Bucket,
}

impl Copies {
    pub fn new(home: &Path, bucket: Bucket) -> io::Result<Self> {
        let folder = home.join("copies");
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, bucket })
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key.trim_start_matches(KEY_PREFIX))
    }

    /// Keeps a standby's copies close to the leader's, so that little is left to fetch when it takes over.
    pub async fn follow(&self, config: &Config) -> std::convert::Infallible {
        let list = || async {
            let mut database = crate::database::connect(&config.database).await?;
            let rows: Vec<Row> = sqlx::query_as(LIST).fetch_all(&mut database).await?;
            database.close().await.map(|()| rows)
        };
        loop {
            // The lease's own warnings tell of a database that is away.
            if let Ok(Ok(rows)) = timeout(config.lease, list()).await
                && let Err(error) = self.have_only(&rows).await
            {
                tracing::warn!("{error:#}");
            }
            sleep(config.lease).await;
        }
    }

    pub async fn have_only(&self, rows: &[Row]) -> Result<()> {
        let wanted: HashSet<_> = rows.iter().map(|(_, key, _)| self.path(key)).collect();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if !wanted.contains(&path) {
                ignore_absent(fs::remove_file(path))?;
            }
        }
        let downloads = stream::iter(rows.to_vec()).map(|(path, key, bytes)| {
            let copies = self.clone();
            async move {
                spawn_blocking(move || copies.download(&key, bytes))
                    .await?
                    .with_context(|| format!("cannot fetch {path}"))
            }
        });
        let downloads = downloads.buffer_unordered(DOWNLOADS_AT_ONCE);
        downloads.try_collect().await
    }

    fn download(&self, key: &str, bytes: i64) -> io::Result<()> {
        let path = self.path(key);
        if fs::metadata(&path).is_ok_and(|file| file.len() == bytes as u64) {
            return Ok(());
        }
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        io::copy(&mut self.bucket.get_stream(key)?, &mut draft)?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    }
}

pub fn ignore_absent(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removal => removal,
    }
}
