//! What must hold of a home before a server touches it, since start-up removes whatever has no record.

use std::fs;
use std::path::PathBuf;

use aenv_image::LayerId;
use aenv_model::BackendKind;
use anyhow::Result;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection};

use crate::Layout;

/// That of a running sandbox, or else of the newest snapshot.
const BACKEND_IN_USE: &str = "
    SELECT backend FROM (
        SELECT record ->> '$.phase.origin.backend' AS backend, 2 AS weight, rowid AS age FROM sandboxes
        UNION ALL SELECT record ->> '$.phase.manifest.backend', 1, rowid FROM sandboxes
        UNION ALL SELECT record ->> '$.backend', 0, rowid FROM snapshots
    ) WHERE backend IS NOT NULL ORDER BY weight DESC, age DESC LIMIT 1";

impl Layout {
    pub async fn check_journal(&self) -> Result<()> {
        aenv_sqlite::check(&self.journal(), self.has_snapshots()).await
    }

    /// For a server that keeps control's catalog in the same home.
    pub async fn check_catalog(&self) -> Result<()> {
        let has_volumes = names_in(self.volumes()).any(|name| !name.starts_with('.'));
        aenv_sqlite::check(
            &self.0.join("catalog.db"),
            has_volumes || self.has_snapshots(),
        )
        .await
    }

    fn has_snapshots(&self) -> bool {
        names_in(self.parts()).next().is_some()
            || names_in(self.layers()).any(|name| name.parse::<LayerId>().is_ok())
    }

    /// The backend that last served the home. aenv 0.1.0 kept no note, so its records have to tell.
    pub async fn backend(&self) -> Option<BackendKind> {
        let name = match fs::read_to_string(self.backend_note()) {
            Ok(name) if !name.trim().is_empty() => name,
            _ => self.backend_in_journal().await.ok()?,
        };
        serde_json::from_value(name.trim().into()).ok()
    }

    pub(crate) fn note_backend(&self, backend: BackendKind) {
        let path = self.backend_note();
        let note = format!("{backend}\n");
        if !fs::read_to_string(&path).is_ok_and(|noted| noted == note)
            && let Err(error) = fs::write(&path, note)
        {
            tracing::warn!(%error, "cannot write {}", path.display());
        }
    }

    fn backend_note(&self) -> PathBuf {
        self.0.join("backend")
    }

    async fn backend_in_journal(&self) -> Result<String> {
        let options = SqliteConnectOptions::new().filename(self.journal());
        let mut connection = SqliteConnection::connect_with(&options).await?;
        let name = sqlx::query_scalar(BACKEND_IN_USE)
            .fetch_one(&mut connection)
            .await;
        connection.close().await?;
        Ok(name?)
    }
}

fn names_in(folder: PathBuf) -> impl Iterator<Item = String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}
