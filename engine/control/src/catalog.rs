//! The catalog's database: SQLite on one host, PostgreSQL in a cluster, and the same SQL for both.
//!
//! Its writes survive the server's death at once, and the host's only when synced. Starts and kills never wait for
//! that, since no running sandbox outlives its host.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::query::Query;
use sqlx::{Any, AnyPool, AssertSqlSafe, Executor};

use crate::{Error, Result};

pub(crate) const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/0001_catalog.sql"),
    include_str!("../migrations/0002_grants.sql"),
    include_str!("../migrations/0003_secrets.sql"),
];

/// Rows to a statement, well under either database's limit on parameters.
pub(crate) const BATCH: usize = 500;

/// For a catalog's pool. Reads come from memory, so a queue for one connection beats retrying on a lock.
pub fn catalog_options() -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new()
        .max_connections(1)
        .idle_timeout(None)
        .max_lifetime(None)
}

/// A handle: clones share one connection.
#[derive(Clone)]
pub struct Catalog {
    pool: AnyPool,
    /// Absent for PostgreSQL.
    file: Option<PathBuf>,
}

impl Catalog {
    pub async fn in_home(home: &Path) -> Result<Self> {
        let path = home.join("catalog.db");
        // It holds sandboxes' tokens, and SQLite gives its side files the same mode.
        if !path.exists() {
            std::fs::create_dir_all(home)
                .and_then(|()| {
                    OpenOptions::new()
                        .create(true)
                        .append(true)
                        .mode(0o600)
                        .open(&path)
                })
                .map_err(|error| {
                    Error::internal(format!("cannot create {}: {error}", path.display()))
                })?;
        }
        let escaped: String = path
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .map(|byte| format!("%{byte:02x}"))
            .collect();
        let options =
            catalog_options()
                .test_before_acquire(false)
                .after_connect(|connection, _| {
                    const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL";
                    Box::pin(async { connection.execute(SETTINGS).await.map(drop) })
                });
        Ok(Self {
            pool: options.connect(&format!("sqlite:{escaped}")).await?,
            file: Some(path),
        })
    }

    pub fn in_postgres(pool: AnyPool) -> Self {
        Self { pool, file: None }
    }

    /// It has one connection, so calling control while holding a transaction would wait on itself.
    pub fn pool(&self) -> &AnyPool {
        &self.pool
    }

    /// Brings a component's tables up to date. Migration `n` is `migrations[n - 1]`.
    pub async fn migrate(&self, component: &str, migrations: &[&str]) -> Result<()> {
        // Searches by prefix need text to sort by its bytes, as it does in SQLite.
        let text = if self.file.is_none() {
            r#" TEXT COLLATE "C""#
        } else {
            " TEXT"
        };
        let scripts: Vec<_> = migrations
            .iter()
            .map(|script| script.replace(" TEXT", text))
            .collect();
        aenv_sqlite::migrate(&self.pool, component, scripts.into_iter()).await
    }

    /// Makes every write so far safe against a power cut.
    pub(crate) async fn sync(&self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let generations = sqlx::query_as(aenv_sqlite::NEXT_GENERATION)
            .fetch_all(&self.pool)
            .await;
        let synced = aenv_sqlite::sync(file, generations.unwrap_or_default().pop()).await;
        synced.map_err(|error| Error::internal(format!("cannot sync the catalog: {error}")))
    }

    /// A cluster's database may be away for long.
    pub(crate) async fn until_writable(&self) -> Result<()> {
        Ok(self.pool.acquire().await.map(drop)?)
    }

    /// Runs a query for pairs of a key and a text.
    pub(crate) async fn rows(&self, query: &'static str) -> Result<Vec<(String, String)>> {
        Ok(sqlx::query_as(query).fetch_all(&self.pool).await?)
    }

    /// Runs a query for pairs of a key and a JSON record.
    pub(crate) async fn load<T: DeserializeOwned>(
        &self,
        query: &'static str,
    ) -> Result<Vec<(String, T)>> {
        let rows = self.rows(query).await?;
        rows.into_iter()
            .map(|(key, record)| Ok((key, serde_json::from_str(&record)?)))
            .collect()
    }

    /// Runs a statement with a key as `$1` and a JSON record as `$2`.
    pub(crate) async fn save(
        &self,
        statement: &'static str,
        key: &str,
        record: &impl Serialize,
    ) -> Result<()> {
        let record = serde_json::to_string(record)?;
        sqlx::query(statement)
            .bind(key)
            .bind(record)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// Runs a statement with a key as `$1`.
    pub(crate) async fn delete(&self, statement: &'static str, key: &str) -> Result<()> {
        sqlx::query(statement).bind(key).execute(&self.pool).await?;
        Ok(())
    }
}

/// A statement whose `{}` becomes a list of rows, each of `N` parameters in brackets.
pub(crate) fn with_rows<const N: usize>(
    statement: &'static str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Query<'static, Any, AnyArguments> {
    let values: Vec<_> = rows.into_iter().flatten().collect();
    let parameters: Vec<_> = (1..=values.len())
        .map(|number| format!("${number}"))
        .collect();
    let rows: Vec<_> = parameters
        .chunks(N)
        .map(|row| format!("({})", row.join(", ")))
        .collect();
    values.into_iter().fold(
        sqlx::query(AssertSqlSafe(statement.replace("{}", &rows.join(", ")))),
        Query::bind,
    )
}
