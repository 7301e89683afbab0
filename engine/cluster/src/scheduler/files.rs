//! Keeps in the bucket the files of a scheduler's home that its successor needs: uploads, and what jobs collected.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use aenv_image::Bucket;
use anyhow::Result;
use sqlx::AnyPool;
use tokio::task::spawn_blocking;

use super::copies::{Copies, KEY_PREFIX, LIST, Row, ignore_absent};

pub struct Files {
    home: PathBuf,
    copies: Copies,
    bucket: Bucket,
    database: AnyPool,
}

impl Files {
    /// Makes each file of the home a link to its copy. Whatever was there is left from an earlier lease.
    pub async fn restore(home: PathBuf, bucket: Bucket, database: AnyPool) -> Result<Self> {
        let files = Self {
            copies: Copies::new(&home, bucket.clone())?,
            home,
            bucket,
            database,
        };
        let rows = files.rows().await?;
        files.copies.have_only(&rows).await?;
        ignore_absent(fs::remove_dir_all(files.home.join("graph")))?;
        for (path, key, _) in rows {
            let path = files.home.join(path);
            fs::create_dir_all(path.parent().unwrap_or(&files.home))?;
            fs::hard_link(files.copies.path(&key), path)?;
        }
        Ok(files)
    }

    pub async fn keep(&self, file: &Path) -> Result<()> {
        const SAVE: &str = "INSERT INTO cluster_files VALUES ($1, $2, $3)
            ON CONFLICT (path) DO UPDATE SET key = $2, bytes = $3
            RETURNING (SELECT key FROM cluster_files WHERE path = $1)";
        let path = file.strip_prefix(&self.home)?.to_string_lossy();
        let key = format!("{KEY_PREFIX}{}", hex::encode(rand::random::<[u8; 16]>()));
        let copy = tempfile::TempPath::try_from_path(self.copies.path(&key))?;
        fs::hard_link(file, &copy)?;
        let mut source = File::open(&copy)?;
        let save = sqlx::query_scalar(SAVE)
            .bind(&*path)
            .bind(key.clone())
            .bind(source.metadata()?.len() as i64);
        let bucket = self.bucket.clone();
        spawn_blocking(move || bucket.put_stream(&key, |out| io::copy(&mut source, out).map(drop)))
            .await??;
        let replaced: Option<String> = save.fetch_one(&self.database).await?;
        copy.keep()?;
        if let Some(key) = replaced {
            self.delete(key).await?;
        }
        Ok(())
    }

    async fn rows(&self) -> Result<Vec<Row>> {
        Ok(sqlx::query_as(LIST).fetch_all(&self.database).await?)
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
        ignore_absent(fs::remove_file(self.copies.path(&key)))?;
        let bucket = self.bucket.clone();
        Ok(spawn_blocking(move || bucket.delete_stream(&key)).await??)
    }
}
