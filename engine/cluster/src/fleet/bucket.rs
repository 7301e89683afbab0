//! Collecting the object store.
//!
//! Each node holds there what it has. The records may need more, such as what only a lost node had, so a list of all
//! that they need is written before any hold goes.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_image::Bucket;
use aenv_model::Result;
use aenv_node::{Exported, ROOTS};
use futures::{StreamExt, stream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Shared;
use super::member::Member;
use crate::internal;
use crate::protocol::{self, Transfer};

const NODES_AT_ONCE: usize = 32;
const LONGEST_RELEASE: Duration = Duration::from_secs(120);

pub async fn collect(shared: &Shared) -> Result<()> {
    let _alone = shared.collecting.lock().await;
    let gone = holders_that_are_gone(shared).await?;
    write_roots(shared).await?;
    let withdrawn = gone.clone();
    let withdraw = move |bucket: &Bucket| gone.iter().try_for_each(|it| bucket.withdraw_holds(it));
    in_bucket(shared, withdraw).await?;

    // A node that has come back meanwhile writes its holds again when it is asked to release.
    let silent = release_holds(shared, live_members(shared)).await;
    if let Some(name) = silent.first() {
        if has_come_back(shared, &withdrawn).await? {
            return Err(internal(format!(
                "node {name} does not answer, so nothing was deleted from the object store"
            )));
        }
        tracing::warn!("node {name} does not answer, so what it holds in the object store stays");
    }
    // Again, for what was recorded meanwhile and has been let go of already.
    write_roots(shared).await?;
    let private = match silent.is_empty() {
        true => earlier_releases_own(shared).await?,
        false => HashSet::new(),
    };
    in_bucket(shared, move |bucket| {
        aenv_node::collect_bucket(bucket, &private)
    })
    .await
}

fn live_members(shared: &Shared) -> Vec<Arc<Member>> {
    let state = shared.state();
    let members = state.nodes.iter().map(|entry| entry.member.clone());
    members
        .filter(|member| !member.lost.is_cancelled())
        .collect()
}

async fn holders_that_are_gone(shared: &Shared) -> Result<Vec<String>> {
    let prefix = protocol::holders_prefix(&shared.config.trust);
    let holders = in_bucket(shared, Bucket::holders).await?;
    let live = live_holders(shared).await?;
    let is_gone = |holder: &String| holder.starts_with(&prefix) && !live.contains(holder);
    Ok(holders.into_iter().filter(is_gone).collect())
}

async fn has_come_back(shared: &Shared, holders: &[String]) -> Result<bool> {
    let live = live_holders(shared).await?;
    Ok(holders.iter().any(|holder| live.contains(holder)))
}

async fn live_holders(shared: &Shared) -> Result<HashSet<String>> {
    let query = sqlx::query_scalar("SELECT $1 || home FROM cluster_nodes WHERE NOT lost");
    let query = query.bind(protocol::holders_prefix(&shared.config.trust));
    Ok(query
        .fetch_all(shared.database())
        .await?
        .into_iter()
        .collect())
}

/// Gives the names of the nodes that did not.
async fn release_holds(shared: &Shared, members: Vec<Arc<Member>>) -> Vec<String> {
    let release = async |member: Arc<Member>| {
        let answers = shared.state().nodes[member.index].answers == Some(true);
        let order = Transfer::ReleaseHolds.into();
        let released = answers
            && matches!(
                timeout(LONGEST_RELEASE, member.try_order(&order)).await,
                Ok(Ok(()))
            );
        (!released).then(|| member.name.clone())
    };
    let releases: Vec<_> = members.into_iter().map(release).collect();
    let outcomes: Vec<_> = stream::iter(releases)
        .buffer_unordered(NODES_AT_ONCE)
        .collect()
        .await;
    outcomes.into_iter().flatten().collect()
}

/// Each scheduler has a list of its own, so one that has been replaced can only add to what is kept.
async fn write_roots(shared: &Shared) -> Result<()> {
    let (snapshots, pauses): (Vec<_>, Vec<_>) = {
        let state = shared.state();
        let pauses = state.sandboxes.values().filter_map(|it| it.paused.clone());
        (
            state.snapshots.values().cloned().collect(),
            pauses.collect(),
        )
    };
    let folder = format!("{ROOTS}/{}", shared.config.trust.label());
    let own = format!("{folder}/{:020}", shared.config.leadership.epoch);
    let write = move |bucket: &Bucket| {
        let published = snapshots.iter().filter_map(|stored| stored.published.get());
        let mut keys = HashSet::new();
        for exported in published.chain(pauses.iter().map(AsRef::<Exported>::as_ref)) {
            keys.extend(exported.keys().map_err(io::Error::other)?);
        }
        match keys.is_empty() {
            true => bucket.delete(&own)?,
            false => bucket.put(&own, serde_json::to_vec(&keys)?)?,
        }
        let lists = bucket.keys_under(&[&folder])?;
        lists
            .iter()
            .filter(|it| **it < own)
            .try_for_each(|it| bucket.delete(it))
    };
    in_bucket(shared, write).await
}

/// What nodes put in the object store before there were holds, and that no host outside the cluster was shown.
async fn earlier_releases_own(shared: &Shared) -> Result<HashSet<String>> {
    let query = sqlx::query_scalar("SELECT key FROM cluster_parts WHERE NOT published");
    Ok(query
        .fetch_all(shared.database())
        .await?
        .into_iter()
        .collect())
}

async fn in_bucket<T: Send + 'static>(
    shared: &Shared,
    work: impl FnOnce(&Bucket) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let bucket = shared.config.bucket.clone();
    spawn_blocking(move || work(&bucket))
        .await?
        .map_err(internal)
}
