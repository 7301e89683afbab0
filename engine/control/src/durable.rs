//! The catalog's writes survive the server's death at once, and the host's only when synced. Starts and kills never
//! wait for that, since no running sandbox outlives its host.

use crate::{Control, Error, Result};

impl Control {
    /// Makes every write so far safe against a power cut.
    pub(crate) async fn sync_catalog(&self) -> Result<()> {
        // Only SQLite keeps a log here.
        if !self.home().join("catalog.db-wal").exists() {
            return Ok(());
        }
        let generations = sqlx::query_as(aenv_sqlite::NEXT_GENERATION).fetch_all(self.database()).await;
        let synced = aenv_sqlite::sync(&self.home().join("catalog.db"), generations.unwrap_or_default().pop()).await;
        synced.map_err(|error| Error::internal(format!("cannot sync the catalog: {error}")))
    }
}
