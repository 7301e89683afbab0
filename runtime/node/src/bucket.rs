//! What this host and the records in the object store need of it, and deleting the rest.
//!
//! A host holds what it has sent or fetched for as long as it has that itself. So whatever a record names is held from
//! before the record is written.

use std::collections::HashSet;
use std::io;

use aenv_backend::{Manifest, Parts};
use aenv_image::Bucket;
use anyhow::Result;
use tokio::task::spawn_blocking;

use crate::export::{CLUSTER_PARTS, PUBLISHED_PARTS};
use crate::snapshots::Snapshots;
use crate::{agents, published};

/// Has lists of keys, each what one cluster's database needs.
pub const ROOTS: &str = "roots";

/// `parts` is the folder that its parts are in.
pub fn keys_of(manifest: &Manifest, parts: &str) -> Vec<String> {
    let holds = manifest.holds();
    let parts = holds
        .parts
        .iter()
        .map(|it| format!("{parts}/{}", it.as_str()));
    holds
        .layers
        .iter()
        .map(Bucket::layer_key)
        .chain(parts)
        .collect()
}

fn part_in(key: &str) -> Option<&str> {
    let (folder, part) = key.split_once('/')?;
    [PUBLISHED_PARTS, CLUSTER_PARTS]
        .contains(&folder)
        .then_some(part)
}

/// Blocks.
pub fn release(bucket: &Bucket, parts: &Parts) -> io::Result<()> {
    // Asked afresh for each key, since a part may arrive meanwhile. Any part may need any agent.
    bucket.release(|key| match part_in(key) {
        Some(part) => parts.has(part),
        None => !parts.list().is_ok_and(|all| all.is_empty()),
    })
}

/// Blocks. `private` is as for [`Bucket::collect`].
pub fn collect_bucket(bucket: &Bucket, private: &HashSet<String>) -> io::Result<()> {
    let recorded = |keys: &mut HashSet<String>| {
        keys.extend(published::needed_keys(bucket).map_err(io::Error::other)?);
        keys.extend(roots(bucket)?);
        if keys.iter().any(|key| part_in(key).is_some()) {
            keys.extend(bucket.keys_under(&[agents::FOLDER])?);
        }
        Ok(())
    };
    bucket.collect(recorded, private)
}

fn roots(bucket: &Bucket) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    for list in bucket.keys_under(&[ROOTS])? {
        // A new scheduler has replaced it by one that was not listed.
        let Some(json) = bucket.get(&list)? else {
            return roots(bucket);
        };
        keys.extend(serde_json::from_slice::<Vec<String>>(&json)?);
    }
    Ok(keys)
}

pub async fn release_and_collect(snapshots: &Snapshots) -> Result<()> {
    let Some(bucket) = snapshots.images.bucket().cloned() else {
        return Ok(());
    };
    let parts = snapshots.host.parts.clone();
    let work =
        move || release(&bucket, &parts).and_then(|()| collect_bucket(&bucket, &HashSet::new()));
    // The home has been collected, and its disk may be what the caller is worried about.
    if let Err(error) = spawn_blocking(work).await? {
        tracing::warn!("the object store was not collected: {error}");
    }
    Ok(())
}
