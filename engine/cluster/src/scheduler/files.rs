//! Copies of the files in a scheduler's home that its successor needs: uploads, and what jobs collected.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use aenv_image::Bucket;
use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use sqlx::AnyPool;
use tokio::task::spawn_blocking;

const DOWNLOADS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Files {
    home: PathBuf,
    bucket: Bucket,
    database: AnyPool,
}

impl Files {
    /// Fetches those that the home lacks.
    pub async fn restore(home: PathBuf, bucket: Bucket, database: AnyPool) -> Result<Self> {
        let files = Self {
            home,
            bucket,
            database,
        };
        // Whatever is here without a copy is left from an earlier lease, and must not pass for having one.
        let rows = files.rows().await?;
        let known: HashSet<_> = rows
            .iter()
            .map(|(path, ..)| files.home.join(path))
            .collect();
        remove_others(&files.home.join("graph"), &known)?;
        let downloads = stream::iter(rows).map(|(path, key, bytes)| {
            let files = files.clone();
            spawn_blocking(move || {
                files
                    .download(&path, &key, bytes)
                    .with_context(|| format!("cannot fetch {path}"))
            })
        });
        let mut downloads = downloads.buffer_unordered(DOWNLOADS_AT_ONCE);
        while let Some(downloaded) = downloads.next().await {
            downloaded??;
        }
        drop(downloads);
        Ok(files)
    }

    pub async fn keep(&self, file: &Path) -> Result<()> {
        const SAVE: &str = "INSERT INTO cluster_files VALUES ($1, $2, $3)
            ON CONFLICT (path) DO UPDATE SET key = $2, bytes = $3
            RETURNING (SELECT key FROM cluster_files WHERE path = $1)";
        let path = file.strip_prefix(&self.home)?.to_string_lossy();
        let mut source = File::open(file)?;
        let key = format!("files/{}", hex::encode(rand::random::<[u8; 16]>()));
        let save = sqlx::query_scalar(SAVE)
            .bind(&*path)
            .bind(key.clone())
            .bind(source.metadata()?.len() as i64);
        let bucket = self.bucket.clone();
        spawn_blocking(move || bucket.put_stream(&key, |out| io::copy(&mut source, out).map(drop)))
            .await??;
        let replaced: Option<String> = save.fetch_one(&self.database).await?;
        if let Some(key) = replaced {
            self.delete(key).await?;
        }
        Ok(())
    }

    async fn rows(&self) -> Result<Vec<(String, String, i64)>> {
        Ok(sqlx::query_as("SELECT path, key, bytes FROM cluster_files")
            .fetch_all(&self.database)
            .await?)
    }

    fn download(&self, path: &str, key: &str, bytes: i64) -> io::Result<()> {
        let path = self.home.join(path);
        if fs::metadata(&path).is_ok_and(|file| file.len() == bytes as u64) {
            return Ok(());
        }
        let mut draft = tempfile::NamedTempFile::new_in(&self.home)?;
        io::copy(&mut self.bucket.get_stream(key)?, &mut draft)?;
        fs::create_dir_all(path.parent().unwrap_or(&self.home))?;
        Ok(draft.persist(path).map(drop)?)
    }

    /// Deletes the copies of files that have gone from the home.
    pub async fn sweep(&self) -> Result<()> {
        for (path, key, _) in self.rows().await? {
            if !self.home.join(&path).try_exists()? {
                let erase = sqlx::query("DELETE FROM cluster_files WHERE path = $1 AND key = $2");
                erase.bind(path).bind(&key).execute(&self.database).await?;
                self.delete(key).await?;
            }
        }
        Ok(())
    }

    async fn delete(&self, key: String) -> Result<()> {
        let bucket = self.bucket.clone();
        Ok(spawn_blocking(move || bucket.delete_stream(&key)).await??)
    }
}

fn remove_others(folder: &Path, known: &HashSet<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_others(&entry.path(), known)?;
        } else if !known.contains(&entry.path()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
