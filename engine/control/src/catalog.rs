//! The catalog's database and its migrations. The SQL is also valid PostgreSQL.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::{Error, Result};

const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001_catalog.sql")];

/// Rows to a statement, well under either database's limit on parameters.
pub(crate) const BATCH: usize = 500;

pub(crate) async fn open(home: &Path) -> Result<SqlitePool> {
    let path = home.join("catalog.db");
    // It holds sandboxes' tokens, and SQLite gives its side files the same mode.
    if !path.exists() {
        std::fs::create_dir_all(home)
            .and_then(|()| OpenOptions::new().create(true).append(true).mode(0o600).open(&path))
            .map_err(|error| Error::internal(format!("cannot create {}: {error}", path.display())))?;
    }
    let options = SqliteConnectOptions::new()
        .filename(&path)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Normal);
    // SQLite has one writer, and reads come from memory: a queue for one connection beats retrying on a lock.
    let pool = SqlitePoolOptions::new()
        .max_connections(1)
        .test_before_acquire(false)
        .idle_timeout(None)
        .max_lifetime(None)
        .connect_with(options)
        .await?;
    migrate(&pool, "control", MIGRATIONS).await?;
    Ok(pool)
}

pub(crate) async fn migrate(pool: &SqlitePool, component: &'static str, migrations: &[&'static str]) -> Result<()> {
    let mut transaction = pool.begin().await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS migrations (component TEXT PRIMARY KEY, version BIGINT NOT NULL)")
        .execute(&mut *transaction)
        .await?;
    let applied: Option<i64> = sqlx::query_scalar("SELECT version FROM migrations WHERE component = $1")
        .bind(component)
        .fetch_optional(&mut *transaction)
        .await?;
    let applied = applied.unwrap_or(0);
    let Some(pending) = migrations.get(applied as usize..) else {
        return Err(Error::conflict(format!(
            "this home was written by a newer aenv (its {component} tables are at version {applied}, and this aenv \
             knows {}): upgrade aenv, or use another AENV_HOME",
            migrations.len()
        )));
    };
    for migration in pending {
        sqlx::Executor::execute(&mut *transaction, sqlx::raw_sql(*migration)).await?;
    }
    sqlx::query("INSERT INTO migrations VALUES ($1, $2) ON CONFLICT (component) DO UPDATE SET version = $2")
        .bind(component)
        .bind(migrations.len() as i64)
        .execute(&mut *transaction)
        .await?;
    Ok(transaction.commit().await?)
}

/// Runs a query for pairs of a key and a JSON record.
pub(crate) async fn load<T: DeserializeOwned>(pool: &SqlitePool, query: &'static str) -> Result<Vec<(String, T)>> {
    let rows: Vec<(String, String)> = sqlx::query_as(query).fetch_all(pool).await?;
    rows.into_iter().map(|(key, record)| Ok((key, serde_json::from_str(&record)?))).collect()
}

/// Runs a statement with a key as `$1` and a JSON record as `$2`.
pub(crate) async fn save(pool: &SqlitePool, statement: &'static str, key: &str, record: &impl Serialize) -> Result<()> {
    let record = serde_json::to_string(record)?;
    sqlx::query(statement).bind(key).bind(record).execute(pool).await?;
    Ok(())
}

/// Runs a statement with a key as `$1`.
pub(crate) async fn delete(pool: &SqlitePool, statement: &'static str, key: &str) -> Result<()> {
    sqlx::query(statement).bind(key).execute(pool).await?;
    Ok(())
}
