//! The small facts that this crate keeps in the catalog's database, each a JSON value under a key.

use aenv_model::Project;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::AnyPool;

use crate::Result;
use crate::digest::json;

pub(crate) const MIGRATIONS: &[&str] = &["CREATE TABLE IF NOT EXISTS graph_records (
    project TEXT NOT NULL,
    space TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (project, space, key)
)"];

#[derive(Clone, Copy)]
pub(crate) enum Space {
    /// The digest of a tag, by file and reference.
    Pin,
    /// An imported image's configuration, by its holder.
    Image,
    /// How a template's snapshot was made, by its id.
    Lineage,
    /// A built-in template, by name.
    Builtin,
    /// A result, by job, run and index.
    Child,
    /// The blob that an SDK uploaded, by the SDK's hash.
    Upload,
    /// The log of an SDK's build, by its id.
    Log,
    /// Where a file is in its repository, by its path.
    Checkout,
    /// The state of the volumes that a node read, by its name and key.
    Read,
    /// When the template of an image was last used, by its name.
    ImageUse,
    /// An SDK's build that is under way in a cluster, by its id.
    Building,
    /// The run of a job whose results its file no longer stands behind, by the job's name.
    Outdated,
    /// How a name's last build or run ended, by the name.
    Attempt,
    /// Its steps and the end of its log, by the name.
    Build,
}

impl Space {
    fn as_str(self) -> &'static str {
        match self {
            Self::Pin => "pin",
            Self::Image => "image",
            Self::Lineage => "lineage",
            Self::Builtin => "builtin",
            Self::Child => "child",
            Self::Upload => "upload",
            Self::Log => "log",
            Self::Checkout => "checkout",
            Self::Read => "read",
            Self::ImageUse => "image-use",
            Self::Building => "building",
            Self::Outdated => "outdated",
            Self::Attempt => "attempt",
            Self::Build => "build",
        }
    }
}

/// One space of one project.
#[derive(Clone, Copy)]
pub(crate) struct Records<'a> {
    pub database: &'a AnyPool,
    pub project: &'a Project,
    pub space: Space,
}

/// Every project that has a record.
pub(crate) async fn projects(database: &AnyPool) -> Result<Vec<Project>> {
    let names: Vec<String> = sqlx::query_scalar("SELECT DISTINCT project FROM graph_records")
        .fetch_all(database)
        .await?;
    Ok(names.iter().map(|name| Project::stored(name)).collect())
}

impl Records<'_> {
    pub async fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let query = sqlx::query_scalar(
            "SELECT value FROM graph_records WHERE project = $1 AND space = $2 AND key = $3",
        );
        let query = query
            .bind(self.project.as_str())
            .bind(self.space.as_str())
            .bind(key);
        let value: Option<String> = query.fetch_optional(self.database).await?;
        Ok(value.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// The records whose keys start with `prefix`.
    pub async fn list<T: DeserializeOwned>(self, prefix: &str) -> Result<Vec<(String, T)>> {
        let query = sqlx::query_as(
            "SELECT key, value FROM graph_records WHERE project = $1 AND space = $2 AND key >= $3 AND key < $4",
        );
        let query = query
            .bind(self.project.as_str())
            .bind(self.space.as_str())
            .bind(prefix)
            .bind(after(prefix));
        let rows: Vec<(String, String)> = query.fetch_all(self.database).await?;
        rows.into_iter()
            .map(|(key, value)| Ok((key, serde_json::from_str(&value)?)))
            .collect()
    }

    pub async fn keys(self, prefix: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT key FROM graph_records WHERE project = $1 AND space = $2 AND key >= $3 AND key < $4",
        );
        let query = query
            .bind(self.project.as_str())
            .bind(self.space.as_str())
            .bind(prefix)
            .bind(after(prefix));
        Ok(query.fetch_all(self.database).await?)
    }

    pub async fn put(self, key: &str, value: &impl Serialize) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO graph_records VALUES ($1, $2, $3, $4)
             ON CONFLICT (project, space, key) DO UPDATE SET value = excluded.value",
        );
        let query = query
            .bind(self.project.as_str())
            .bind(self.space.as_str())
            .bind(key)
            .bind(json(value));
        query.execute(self.database).await?;
        Ok(())
    }

    pub async fn delete(self, keys: &[String]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut transaction = self.database.begin().await?;
        for key in keys {
            let query = sqlx::query(
                "DELETE FROM graph_records WHERE project = $1 AND space = $2 AND key = $3",
            );
            query
                .bind(self.project.as_str())
                .bind(self.space.as_str())
                .bind(key)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

fn after(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}
