//! The parts that nodes put in the object store. A node downloads the whole of those that it uses, and uploads again
//! what is missing, so only snapshots and pauses keep a part there.

use std::collections::HashSet;

use aenv_image::Bucket;
use aenv_node::Exported;
use aenv_node_api::Result;
use futures::future::try_join_all;

use super::{Fleet, Member, catalog};
use crate::internal;
use crate::protocol::Call;

/// Pauses and resumes wait for one batch at most.
const BATCH: usize = 32;

impl Fleet {
    /// The caller holds `parts` until the answer is in the books.
    pub(super) async fn export(&self, member: &Member, call: Call) -> Result<Exported> {
        const SAVE: &str = "INSERT INTO cluster_parts SELECT unnest(string_to_array($1, ' ')) ON CONFLICT DO NOTHING";
        let exported: Exported = member.call(&call).await?;
        sqlx::query(SAVE).bind(exported.parts.join(" ")).execute(self.database()).await.map_err(catalog)?;
        Ok(exported)
    }

    pub async fn collect_parts(&self, bucket: &Bucket) -> Result<()> {
        let query = sqlx::query_scalar("SELECT key FROM cluster_parts");
        let mut keys: Vec<String> = query.fetch_all(self.database()).await.map_err(catalog)?;
        self.drop_needed(&mut keys);
        for batch in keys.chunks(BATCH) {
            let (fleet, bucket, batch) = (self.clone(), bucket.clone(), batch.to_vec());
            // In a task of its own, so that the lock outlasts the deletions whatever the caller does.
            tokio::spawn(async move { fleet.delete_parts(bucket, batch).await }).await.map_err(internal)??;
        }
        Ok(())
    }

    async fn delete_parts(&self, bucket: Bucket, mut keys: Vec<String>) -> Result<()> {
        let _alone = self.0.parts.write().await;
        self.drop_needed(&mut keys);
        // The rows go first, which a scheduler that has been replaced cannot do.
        let erase = sqlx::query("DELETE FROM cluster_parts WHERE key = ANY(string_to_array($1, ' '))");
        erase.bind(keys.join(" ")).execute(self.database()).await.map_err(catalog)?;
        let deletions = keys.into_iter().map(|key| {
            let bucket = bucket.clone();
            tokio::task::spawn_blocking(move || bucket.delete_stream(&key))
        });
        try_join_all(deletions).await.map_err(internal)?.into_iter().try_for_each(|deleted| deleted.map_err(internal))
    }

    fn drop_needed(&self, keys: &mut Vec<String>) {
        let books = self.books();
        let snapshots = books.snapshots.values().filter_map(|stored| stored.published.get());
        let pauses = books.sandboxes.values().filter_map(|placed| placed.paused.as_deref());
        let needed: HashSet<_> = snapshots.chain(pauses).flat_map(|exported| &exported.parts).collect();
        keys.retain(|key| !needed.contains(key));
    }
}
