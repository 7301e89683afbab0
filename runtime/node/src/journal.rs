//! The node's SQLite database: one JSON record for each sandbox, each snapshot and each checksum.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aenv_backend::Manifest;
use aenv_model::Error;
use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Connection, SqliteConnection, SqlitePool};

/// They cover the records' JSON too.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/0001_journal.sql"),
    include_str!("../migrations/0002_checksums.sql"),
];

#[derive(Clone, Copy)]
pub struct Table(&'static str);

pub const SANDBOXES: Table = Table("sandboxes");
pub const SNAPSHOTS: Table = Table("snapshots");
pub const CHECKSUMS: Table = Table("checksums");

#[derive(Clone)]
pub struct Journal {
    pool: SqlitePool,
    path: PathBuf,
}

impl Journal {
    pub async fn open(path: &Path) -> Result<Self> {
        // It holds sandboxes' variables, and SQLite gives its side files the same mode.
        OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .context("cannot open the journal")?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal);
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .test_before_acquire(false)
            .idle_timeout(None)
            .max_lifetime(None)
            .connect_with(options)
            .await?;
        aenv_sqlite::migrate(&pool, "journal", MIGRATIONS.iter().map(ToString::to_string)).await?;
        Ok(Self {
            pool,
            path: path.to_owned(),
        })
    }

    pub async fn load<T: DeserializeOwned>(&self, Table(table): Table) -> Result<Vec<(String, T)>> {
        let query = AssertSqlSafe(format!("SELECT id, record FROM {table}"));
        let rows: Vec<(String, String)> = sqlx::query_as(query).fetch_all(&self.pool).await?;
        let parse = |(id, record): (String, String)| {
            let record = serde_json::from_str(&record)
                .with_context(|| format!("the journal's record of {id}"))?;
            Ok((id, record))
        };
        rows.into_iter().map(parse).collect()
    }

    /// On return it survives the server's death. [`Self::sync`] makes it survive the host's.
    pub async fn save(&self, Table(table): Table, id: &str, record: &impl Serialize) -> Result<()> {
        let query = AssertSqlSafe(format!("INSERT OR REPLACE INTO {table} VALUES ($1, $2)"));
        let saved = sqlx::query(query)
            .bind(id)
            .bind(serde_json::to_string(record)?)
            .execute(&self.pool)
            .await;
        saved
            .map(drop)
            .map_err(Error::from)
            .context("cannot write the journal")
    }

    pub async fn erase(&self, Table(table): Table, id: &str) -> Result<()> {
        let query = AssertSqlSafe(format!("DELETE FROM {table} WHERE id = $1"));
        sqlx::query(query)
            .bind(id)
            .execute(&self.pool)
            .await
            .map(drop)
            .map_err(Error::from)
            .context("cannot write the journal")
    }

    pub async fn erase_all(&self, Table(table): Table, ids: &[String]) -> Result<()> {
        let query = AssertSqlSafe(format!(
            "DELETE FROM {table} WHERE id IN (SELECT value FROM json_each($1))"
        ));
        let erased = sqlx::query(query)
            .bind(serde_json::to_string(ids)?)
            .execute(&self.pool)
            .await;
        erased
            .map(drop)
            .map_err(Error::from)
            .context("cannot write the journal")
    }

    /// Covers every write so far.
    pub async fn sync(&self) -> Result<()> {
        let generations = sqlx::query_as(aenv_sqlite::NEXT_GENERATION)
            .fetch_all(&self.pool)
            .await;
        let generation = generations.unwrap_or_default().pop();
        aenv_sqlite::sync(&self.path, generation)
            .await
            .context("cannot sync the journal")
    }

    pub async fn close(&self) {
        if let Err(error) = self.sync().await {
            tracing::warn!("{error:#}");
        }
        self.pool.close().await;
    }
}

/// Reads the snapshots of a server that may be running, for the benchmark's baselines.
pub async fn read_manifests(journal: &Path) -> Result<Vec<Manifest>> {
    let options = SqliteConnectOptions::new()
        .filename(journal)
        .read_only(true);
    let mut connection = SqliteConnection::connect_with(&options).await?;
    let records: Vec<String> = sqlx::query_scalar("SELECT record FROM snapshots")
        .fetch_all(&mut connection)
        .await?;
    records
        .iter()
        .map(|record| Ok(serde_json::from_str(record)?))
        .collect()
}
