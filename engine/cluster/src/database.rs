//! Reaching PostgreSQL, and keeping a scheduler that has lost its lease from writing to it.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::{AnyConnection, AnyPool, Connection, Executor};
use tokio::time::{sleep, timeout};

use crate::Config;

const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/0001_cluster.sql"),
    include_str!("../migrations/0002_published_layers.sql"),
    include_str!("../migrations/0003_join_token.sql"),
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a scheduler's statement waits for a database that is away.
const LONGEST_OUTAGE: Duration = Duration::from_secs(7 * 24 * 3600);

/// What a process learns when it first reaches the database.
pub struct Greeting {
    pub secret: String,
    /// This host's address, as the database sees it.
    pub seen_from: Option<IpAddr>,
    /// Whether the database was away at first.
    pub had_to_wait: bool,
}

/// Waits for the database, since it may be starting too, and brings the cluster's tables up to date.
pub async fn greet(config: &Config) -> Result<Greeting> {
    let mut last = String::new();
    let pool = loop {
        let options = aenv_control::catalog_options().acquire_timeout(CONNECT_TIMEOUT);
        let why = match options.connect(&config.database).await {
            Ok(pool) => break pool,
            Err(sqlx::Error::PoolTimedOut) => "it does not answer".to_owned(),
            Err(error) if is_outage(&error) => error.to_string(),
            Err(error) => anyhow::bail!("cannot use the database; check --database: {error}"),
        };
        if why != last {
            tracing::warn!("waiting for the database: {why}");
        }
        last = why;
        sleep(Duration::from_millis(500)).await;
    };
    aenv_control::Catalog::in_postgres(pool.clone())
        .migrate("cluster", MIGRATIONS)
        .await?;
    let query = sqlx::query_as("SELECT secret, host(inet_client_addr()) FROM cluster_scheduler");
    let (secret, seen_from): (String, Option<String>) = query.fetch_one(&pool).await?;
    pool.close().await;
    let seen_from = seen_from.and_then(|address| address.parse().ok());
    Ok(Greeting {
        secret,
        seen_from,
        had_to_wait: !last.is_empty(),
    })
}

pub async fn connect(url: &str) -> sqlx::Result<AnyConnection> {
    sqlx::any::install_default_drivers();
    AnyConnection::connect(url).await
}

pub async fn answers(config: &Config) -> bool {
    Session::new(config)
        .fetch(sqlx::query("SELECT 1"))
        .await
        .is_ok()
}

/// Whether the connection failed, and not the statement.
pub fn is_outage(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    // PostgreSQL's classes for a broken connection, and for a server that is stopping or starting.
    matches!(error, sqlx::Error::Io(_))
        || code.is_some_and(|code| code.starts_with("08") || code.starts_with("57P0"))
}

/// One connection, which is dropped when it fails or hangs. A pool would wait to learn whether it can be used again.
pub struct Session {
    url: String,
    patience: Duration,
    connection: Option<AnyConnection>,
}

pub type Query<'a> = sqlx::query::Query<'a, sqlx::Any, sqlx::any::AnyArguments>;

impl Session {
    pub fn new(config: &Config) -> Self {
        Self {
            url: config.database.clone(),
            patience: config.lease / 4,
            connection: None,
        }
    }

    pub async fn fetch(&mut self, query: Query<'_>) -> Result<Option<sqlx::any::AnyRow>> {
        let url = &self.url;
        let kept = self.connection.take();
        let attempt = async {
            let mut connection = match kept {
                Some(connection) => connection,
                None => connect(url).await?,
            };
            query
                .fetch_optional(&mut connection)
                .await
                .map(|row| (row, connection))
        };
        let (row, connection) = timeout(self.patience, attempt)
            .await
            .context("the database does not answer")??;
        self.connection = Some(connection);
        Ok(row)
    }
}

/// A pool for the scheduler of this epoch. Each connection holds a shared lock, and is made only while the epoch lasts.
pub async fn fenced(url: &str, epoch: i64, connections: u32) -> Result<AnyPool> {
    let options = aenv_control::catalog_options()
        .max_connections(connections)
        .acquire_timeout(LONGEST_OUTAGE);
    let options = options.after_connect(move |connection, _| {
        Box::pin(async move {
            connection
                .execute("SELECT 1 FROM pg_advisory_lock_shared(1634037366, 1)")
                .await?;
            sqlx::query("SELECT 1 FROM cluster_scheduler WHERE epoch = $1")
                .bind(epoch)
                .fetch_one(connection)
                .await?;
            Ok(())
        })
    });
    Ok(options.connect(url).await?)
}

/// Ends the connections of every earlier scheduler, and returns once they are gone. The epoch has already risen.
pub async fn fence_out(url: &str) -> Result<()> {
    const END: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_locks
        WHERE locktype = 'advisory' AND classid = 1634037366 AND objid = 1 AND objsubid = 2
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let mut connection = connect(url).await?;
    while sqlx::query_scalar::<_, i64>(END)
        .fetch_one(&mut connection)
        .await?
        > 0
    {
        sleep(Duration::from_millis(20)).await;
    }
    Ok(connection.close().await?)
}
