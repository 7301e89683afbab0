//! The catalog's writes survive the server's death at once, and the host's only when synced. Starts and kills never
//! wait for that, since no running sandbox outlives its host.

use std::fs::File;
use std::io::ErrorKind;

use crate::{Control, Error, Result};

impl Control {
    /// Makes every write so far safe against a power cut. SQLite syncs whatever it has moved out of its log.
    pub(crate) async fn sync_catalog(&self) -> Result<()> {
        let log = self.home().join("catalog.db-wal");
        let synced = tokio::task::spawn_blocking(|| File::open(log)?.sync_data()).await;
        match synced.unwrap_or_else(|error| Err(error.into())) {
            // Only SQLite keeps a log here.
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::internal(format!("cannot sync the catalog: {error}")))
            }
            _ => Ok(()),
        }
    }
}
