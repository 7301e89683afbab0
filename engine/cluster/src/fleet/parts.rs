//! The parts and the sandboxes' layers that nodes put in the object store, and deleting those that nothing needs.
//!
//! A node downloads the whole of a part, and uploads again what is missing, so only snapshots and pauses keep a part
//! there. It reads a layer on demand, so every node that has a layer keeps it there too.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_image::Bucket;
use aenv_model::Result;
use aenv_node::Exported;
use futures::future::try_join_all;
use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::time::timeout;

use super::Shared;
use super::member::Member;
use crate::internal;
use crate::protocol::Order;

/// Pauses and resumes wait for one batch at most.
const BATCH: usize = 32;
const LONGEST_ANSWER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Parts {
    shared: Arc<Shared>,
    /// Written to delete some.
    lock: Arc<RwLock<()>>,
}

impl Parts {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            lock: Arc::default(),
        }
    }

    /// Held from when parts in the object store are counted on until the records say so.
    pub async fn keep(&self) -> RwLockReadGuard<'_, ()> {
        self.lock.read().await
    }

    /// The caller holds [`Self::keep`] until the answer is in the records.
    pub async fn export(&self, member: &Member, order: Order) -> Result<Exported> {
        const SAVE: &str = "INSERT INTO cluster_parts SELECT unnest(string_to_array($1, ' ')) ON CONFLICT DO NOTHING";
        let exported: Exported = member.order(&order).await?;
        let keys = [&exported.parts[..], &exported.own_layers]
            .concat()
            .join(" ");
        self.shared.write(|| sqlx::query(SAVE).bind(&keys)).await?;
        Ok(exported)
    }

    /// For a snapshot that is about to be published. Nobody knows which hosts will read its layers.
    pub async fn keep_for_good(&self, exported: &Exported) -> Result<()> {
        const KEEP: &str =
            "INSERT INTO cluster_parts SELECT DISTINCT unnest(string_to_array($1, ' ')), true
            ON CONFLICT (key) DO UPDATE SET published = true";
        let keys = exported.layers.join(" ");
        self.shared.write(|| sqlx::query(KEEP).bind(&keys)).await
    }

    pub async fn collect(&self, bucket: &Bucket) -> Result<()> {
        let query = sqlx::query_scalar("SELECT key FROM cluster_parts WHERE NOT published");
        let mut keys: Vec<String> = query.fetch_all(self.shared.database()).await?;
        self.drop_needed(&mut keys);
        let mut nodes_answer = self.drop_held(&mut keys).await;
        for batch in keys.chunks(BATCH) {
            let this = self.clone();
            let bucket = bucket.clone();
            let mut batch = batch.to_vec();
            // A silent node is waited for once, and not for every batch.
            batch.retain(|key| nodes_answer || Bucket::layer_at(key).is_none());
            // In a task of its own, so that the lock outlasts the deletions whatever the caller does.
            let deleting = tokio::spawn(async move { this.delete(bucket, batch).await });
            nodes_answer &= deleting.await.map_err(internal)??;
        }
        Ok(())
    }

    /// Says whether every node answered.
    async fn delete(&self, bucket: Bucket, mut keys: Vec<String>) -> Result<bool> {
        const ERASE: &str = "DELETE FROM cluster_parts WHERE key = ANY(string_to_array($1, ' ')) AND NOT published RETURNING key";
        let _alone = self.lock.write().await;
        // In this order, because a node gets a layer only from what the records need.
        self.drop_needed(&mut keys);
        let nodes_answer = self.drop_held(&mut keys).await;
        // The rows go first, which a scheduler that has been replaced cannot do.
        let erase = sqlx::query_scalar(ERASE).bind(keys.join(" "));
        let erased: Vec<String> = erase.fetch_all(self.shared.database()).await?;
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
        let state = self.shared.state();
        let snapshots = state
            .snapshots
            .values()
            .filter_map(|stored| stored.published.get());
        let pauses = state
            .sandboxes
            .values()
            .filter_map(|placed| placed.paused.as_deref());
        let needed: HashSet<_> = snapshots
            .chain(pauses)
            .flat_map(|it| it.parts.iter().chain(&it.layers))
            .collect();
        keys.retain(|key| !needed.contains(key));
    }

    /// Drops the layers that a node has, and says whether every node answered. One that did not may have any.
    async fn drop_held(&self, keys: &mut Vec<String>) -> bool {
        let layers: Vec<_> = keys
            .iter()
            .filter(|key| Bucket::layer_at(key).is_some())
            .cloned()
            .collect();
        if layers.is_empty() {
            return true;
        }
        let mut members: Vec<_> = self
            .shared
            .state()
            .nodes
            .iter()
            .map(|entry| entry.member.clone())
            .collect();
        members.retain(|member| !member.lost.is_cancelled());
        let order = Order::LayersAmong(layers.clone());
        let answers = try_join_all(
            members
                .iter()
                .map(|member| member.try_order::<Vec<String>>(&order)),
        );
        let answers = timeout(LONGEST_ANSWER, answers)
            .await
            .ok()
            .and_then(Result::ok);
        let held: HashSet<_> = answers.as_ref().map_or(layers.iter().collect(), |held| {
            held.iter().flatten().collect()
        });
        keys.retain(|key| !held.contains(key));
        answers.is_some()
    }
}
