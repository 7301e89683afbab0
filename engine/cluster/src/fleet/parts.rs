//! The parts and the sandboxes' layers that nodes put in the object store, and deleting those that nothing needs.
//!
//! A node downloads the whole of a part, and uploads again what is missing, so only snapshots and pauses keep a part
//! there. It reads a layer on demand, so every node that has a layer keeps it there too.

use std::collections::HashSet;
use std::time::Duration;

use aenv_image::Bucket;
use aenv_node::Exported;
use aenv_model::{Result};
use futures::future::try_join_all;
use tokio::time::timeout;

use super::{Fleet, Member, catalog};
use crate::internal;
use crate::protocol::Call;

/// Pauses and resumes wait for one batch at most.
const BATCH: usize = 32;
const LONGEST_ANSWER: Duration = Duration::from_secs(5);

impl Fleet {
    /// The caller holds `parts` until the answer is in the books.
    pub(super) async fn export(&self, member: &Member, call: Call) -> Result<Exported> {
        const SAVE: &str = "INSERT INTO cluster_parts SELECT unnest(string_to_array($1, ' ')) ON CONFLICT DO NOTHING";
        let exported: Exported = member.call(&call).await?;
        let keys = [&exported.parts[..], &exported.own_layers].concat().join(" ");
        self.write(|| sqlx::query(SAVE).bind(&keys)).await?;
        Ok(exported)
    }

    /// For a snapshot that is about to be published. Nobody knows which hosts will read its layers.
    pub(super) async fn keep_for_good(&self, exported: &Exported) -> Result<()> {
        const KEEP: &str = "INSERT INTO cluster_parts SELECT DISTINCT unnest(string_to_array($1, ' ')), true
            ON CONFLICT (key) DO UPDATE SET published = true";
        let keys = exported.layers.join(" ");
        self.write(|| sqlx::query(KEEP).bind(&keys)).await
    }

    pub async fn collect_parts(&self, bucket: &Bucket) -> Result<()> {
        let query = sqlx::query_scalar("SELECT key FROM cluster_parts WHERE NOT published");
        let mut keys: Vec<String> = query.fetch_all(self.database()).await.map_err(catalog)?;
        self.drop_needed(&mut keys);
        let mut nodes_answer = self.drop_held(&mut keys).await;
        for batch in keys.chunks(BATCH) {
            let (fleet, bucket, mut batch) = (self.clone(), bucket.clone(), batch.to_vec());
            // A silent node is waited for once, and not for every batch.
            batch.retain(|key| nodes_answer || Bucket::layer_at(key).is_none());
            // In a task of its own, so that the lock outlasts the deletions whatever the caller does.
            let deleting = tokio::spawn(async move { fleet.delete_parts(bucket, batch).await });
            nodes_answer &= deleting.await.map_err(internal)??;
        }
        Ok(())
    }

    /// Says whether every node answered.
    async fn delete_parts(&self, bucket: Bucket, mut keys: Vec<String>) -> Result<bool> {
        const ERASE: &str =
            "DELETE FROM cluster_parts WHERE key = ANY(string_to_array($1, ' ')) AND NOT published RETURNING key";
        let _alone = self.0.parts.write().await;
        // In this order, because a node gets a layer only from what the books need.
        self.drop_needed(&mut keys);
        let nodes_answer = self.drop_held(&mut keys).await;
        // The rows go first, which a scheduler that has been replaced cannot do.
        let erase = sqlx::query_scalar(ERASE).bind(keys.join(" "));
        let erased: Vec<String> = erase.fetch_all(self.database()).await.map_err(catalog)?;
        let deletions = erased.into_iter().map(|key| {
            let bucket = bucket.clone();
            tokio::task::spawn_blocking(move || bucket.delete_stream(&key))
        });
        for deleted in try_join_all(deletions).await.map_err(internal)? {
            deleted.map_err(internal)?;
        }
        Ok(nodes_answer)
    }

    fn drop_needed(&self, keys: &mut Vec<String>) {
        let books = self.books();
        let snapshots = books.snapshots.values().filter_map(|stored| stored.published.get());
        let pauses = books.sandboxes.values().filter_map(|placed| placed.paused.as_deref());
        let needed: HashSet<_> = snapshots.chain(pauses).flat_map(|it| it.parts.iter().chain(&it.layers)).collect();
        keys.retain(|key| !needed.contains(key));
    }

    /// Drops the layers that a node has, and says whether every node answered. One that did not may have any.
    async fn drop_held(&self, keys: &mut Vec<String>) -> bool {
        let layers: Vec<_> = keys.iter().filter(|key| Bucket::layer_at(key).is_some()).cloned().collect();
        if layers.is_empty() {
            return true;
        }
        let mut members: Vec<_> = self.books().seats.iter().map(|seat| seat.member.clone()).collect();
        members.retain(|member| !member.lost.is_cancelled());
        let call = Call::LayersAmong(layers.clone());
        let answers = try_join_all(members.iter().map(|member| member.try_call::<Vec<String>>(&call)));
        let answers = timeout(LONGEST_ANSWER, answers).await.ok().and_then(Result::ok);
        let held: HashSet<_> = answers.as_ref().map_or(layers.iter().collect(), |held| held.iter().flatten().collect());
        keys.retain(|key| !held.contains(key));
        answers.is_some()
    }
}
