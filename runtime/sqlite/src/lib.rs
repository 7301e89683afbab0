//! Migrates and syncs a home's SQLite databases, and refuses one that is not as it was left.
//!
//! A server removes whatever its databases do not name. So one that is missing, empty, older or another home's would
//! cost everything else. Each database has a random id and a count of its syncs, and a file beside it repeats both.
//! That file is written only after the sync, so no crash leaves it ahead.

#![forbid(unsafe_code)]

mod migrate;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection};

pub use crate::migrate::migrate;

/// A database's id, and how often it has been synced.
pub type Generation = (String, i64);

/// Run it before [`sync`], which takes what it returns.
pub const NEXT_GENERATION: &str = "UPDATE generation SET count = count + 1 RETURNING id, count";

/// Makes every write so far safe against a power cut. SQLite syncs whatever it has moved out of its log.
pub async fn sync(database: &Path, generation: Option<Generation>) -> io::Result<()> {
    let database = database.to_owned();
    let sync = move || {
        File::open(database.with_extension("db-wal"))?.sync_data()?;
        if let Some(generation) = generation {
            note(&database, &generation);
        }
        Ok(())
    };
    tokio::task::spawn_blocking(sync).await?
}

/// Comes before anything opens the database, and makes it for a new home. `is_needed` says that the home holds things
/// which only the database can account for.
pub async fn check(database: &Path, is_needed: bool) -> Result<()> {
    let path = database.display();
    let note_path = note_path(database);
    let noted = noted(database);
    let found = inspect(database).await.map_err(|error| {
        anyhow!("{path} cannot be read ({error:#}). Nothing was deleted: put the file back from a backup")
    })?;
    let problem = match (&found, &noted) {
        (Found::Nothing(state), _) if is_needed => {
            return Err(anyhow!(
                "{path} is {state}, and a server would delete the snapshots and sandboxes that it recorded. Nothing was \
                 deleted: put the file back, or start afresh with another AENV_HOME"
            ));
        }
        (Found::Nothing(state), Some(_)) => *state,
        (Found::Uncounted, Some(_)) => "an older copy, or another home's",
        (Found::Counted((id, _)), Some((noted_id, _))) if id != noted_id => "another home's",
        (Found::Counted((_, count)), Some((_, noted_count))) if count < noted_count => {
            "an older copy"
        }
        _ => {
            // A server must be able to start on a full disk. What else is wrong shows when the database is opened.
            if let Ok(generation) = begin_generation(database).await {
                note(database, &generation);
            }
            return Ok(());
        }
    };
    Err(anyhow!(
        "{path} is {problem}, and a server would delete whatever it does not record. Nothing was deleted: put the right \
         file back, with its -wal file if it had one. To go on with this one and lose the rest, remove {}",
        note_path.display()
    ))
}

enum Found {
    /// With the word for that.
    Nothing(&'static str),
    /// As aenv 0.1.0 left it.
    Uncounted,
    Counted(Generation),
}

async fn inspect(database: &Path) -> Result<Found> {
    // SQLite would delete the log of an empty file.
    match fs::metadata(database) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Found::Nothing("missing"));
        }
        Ok(status) if status.len() == 0 => return Ok(Found::Nothing("empty")),
        status => _ = status?,
    }
    let mut connection =
        SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(database)).await?;
    let found = read(&mut connection).await;
    let _ = connection.close().await;
    found
}

async fn read(connection: &mut SqliteConnection) -> Result<Found> {
    let verdict: String = sqlx::query_scalar("PRAGMA quick_check(1)")
        .fetch_one(&mut *connection)
        .await?;
    ensure!(verdict == "ok", "{}", verdict.replace('\n', " "));
    let tables: Vec<String> =
        sqlx::query_scalar("SELECT name FROM sqlite_schema WHERE type = 'table'")
            .fetch_all(&mut *connection)
            .await?;
    if tables.is_empty() {
        return Ok(Found::Nothing("empty"));
    }
    if !tables.iter().any(|name| name == "generation") {
        return Ok(Found::Uncounted);
    }
    let generation = sqlx::query_as("SELECT id, count FROM generation")
        .fetch_optional(connection)
        .await?;
    Ok(generation.map_or(Found::Nothing("empty"), Found::Counted))
}

async fn begin_generation(database: &Path) -> Result<Generation> {
    // It holds secrets, and SQLite gives its side files the same mode.
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(database)?;
    let mut connection =
        SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(database)).await?;
    let begun = async {
        let mut transaction = connection.begin().await?;
        let create =
            "CREATE TABLE IF NOT EXISTS generation (id TEXT NOT NULL, count INTEGER NOT NULL)";
        sqlx::query(create).execute(&mut *transaction).await?;
        let first = sqlx::query(
            "INSERT INTO generation SELECT $1, 0 WHERE NOT EXISTS (SELECT 1 FROM generation)",
        );
        first
            .bind(hex::encode(rand::random::<[u8; 16]>()))
            .execute(&mut *transaction)
            .await?;
        let generation = sqlx::query_as(NEXT_GENERATION)
            .fetch_all(&mut *transaction)
            .await?
            .pop();
        // By default a commit is synced.
        transaction.commit().await?;
        generation.context("it has no generation")
    };
    let begun = begun.await;
    let _ = connection.close().await;
    begun
}

fn note_path(database: &Path) -> PathBuf {
    database.with_extension("generation")
}

fn noted(database: &Path) -> Option<Generation> {
    let text = fs::read_to_string(note_path(database)).ok()?;
    let (id, count) = text.trim().split_once(' ')?;
    Some((id.to_owned(), count.parse().ok()?))
}

/// In place and always as long, so that it needs no new room. A note that is behind refuses nothing wrongly.
fn note(database: &Path, (id, count): &Generation) {
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .mode(0o600)
        .open(note_path(database));
    let _ = file.and_then(|file| file.write_all_at(format!("{id} {count:020}\n").as_bytes(), 0));
}
