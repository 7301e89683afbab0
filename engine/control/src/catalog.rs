//! The catalog's database and its migrations: SQLite on one host, PostgreSQL in a cluster, and the same SQL for both.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::query::Query;
use sqlx::{Any, AnyPool, AssertSqlSafe, Executor};

use crate::{Error, Result};

pub(crate) const MIGRATIONS: &[&str] =
    &[include_str!("../migrations/0001_catalog.sql"), include_str!("../migrations/0002_grants.sql")];

/// Rows to a statement, well under either database's limit on parameters.
pub(crate) const BATCH: usize = 500;

/// For a catalog's pool. Reads come from memory, so a queue for one connection beats retrying on a lock.
pub fn catalog_options() -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new().max_connections(1).idle_timeout(None).max_lifetime(None)
}

pub(crate) async fn open(home: &Path) -> Result<AnyPool> {
    let path = home.join("catalog.db");
    // It holds sandboxes' tokens, and SQLite gives its side files the same mode.
    if !path.exists() {
        std::fs::create_dir_all(home)
            .and_then(|()| OpenOptions::new().create(true).append(true).mode(0o600).open(&path))
            .map_err(|error| Error::internal(format!("cannot create {}: {error}", path.display())))?;
    }
    let escaped: String = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    let options = catalog_options().test_before_acquire(false).after_connect(|connection, _| {
        Box::pin(async { connection.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL").await.map(drop) })
    });
    Ok(options.connect(&format!("sqlite:{escaped}")).await?)
}

/// Brings a component's tables up to date. Migration `n` is `migrations[n - 1]`.
pub async fn migrate(pool: &AnyPool, component: &'static str, migrations: &[&'static str]) -> Result<()> {
    let mut transaction = pool.begin().await?;
    let is_postgres = transaction.backend_name() == "PostgreSQL";
    if is_postgres {
        // Several processes may start at once.
        transaction.execute("SELECT 1 FROM pg_advisory_xact_lock(hashtext('aenv migrations'))").await?;
    }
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
        // Searches by prefix need text to sort by its bytes, as it does in SQLite.
        let sql = migration.replace(" TEXT", if is_postgres { r#" TEXT COLLATE "C""# } else { " TEXT" });
        transaction.execute(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
    }
    sqlx::query("INSERT INTO migrations VALUES ($1, $2) ON CONFLICT (component) DO UPDATE SET version = $2")
        .bind(component)
        .bind(migrations.len() as i64)
        .execute(&mut *transaction)
        .await?;
    Ok(transaction.commit().await?)
}

/// Runs a query for pairs of a key and a JSON record.
pub(crate) async fn load<T: DeserializeOwned>(pool: &AnyPool, query: &'static str) -> Result<Vec<(String, T)>> {
    let rows: Vec<(String, String)> = sqlx::query_as(query).fetch_all(pool).await?;
    rows.into_iter().map(|(key, record)| Ok((key, serde_json::from_str(&record)?))).collect()
}

/// Runs a statement with a key as `$1` and a JSON record as `$2`.
pub(crate) async fn save(pool: &AnyPool, statement: &'static str, key: &str, record: &impl Serialize) -> Result<()> {
    let record = serde_json::to_string(record)?;
    sqlx::query(statement).bind(key).bind(record).execute(pool).await?;
    Ok(())
}

/// Runs a statement with a key as `$1`.
pub(crate) async fn delete(pool: &AnyPool, statement: &'static str, key: &str) -> Result<()> {
    sqlx::query(statement).bind(key).execute(pool).await?;
    Ok(())
}

/// A statement whose `{}` becomes a list of rows, each of `N` parameters in brackets.
pub(crate) fn with_rows<const N: usize>(
    statement: &'static str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Query<'static, Any, AnyArguments> {
    let values: Vec<_> = rows.into_iter().flatten().collect();
    let parameters: Vec<_> = (1..=values.len()).map(|number| format!("${number}")).collect();
    let rows: Vec<_> = parameters.chunks(N).map(|row| format!("({})", row.join(", "))).collect();
    values.into_iter().fold(sqlx::query(AssertSqlSafe(statement.replace("{}", &rows.join(", ")))), Query::bind)
}
