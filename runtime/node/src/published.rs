//! Snapshots under a name in the object store, for other hosts to start.

use aenv_image::Bucket;
use aenv_model::ErrorKind;
use aenv_node_api::{FetchPublished, Publication, Publish};
use aenv_overlaybd::Checksum;
use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use crate::bucket::keys_of;
use crate::error::refuse;
use crate::export::{Export, Exports, FORMAT, PUBLISHED_PARTS, format_for};
use crate::snapshots::Snapshots;

const FOLDER: &str = "snapshots";
const LONGEST_NAME: usize = 200;
/// This field of a record covers the others, whichever version wrote them. Those of aenv 0.1.0 have none.
const CHECKSUM: &str = "checksum";

fn checksum_of(record: &serde_json::Value) -> String {
    let mut checksum = Checksum::default();
    checksum.add_label(record.to_string().as_bytes());
    checksum.to_string()
}

/// Absent for a name that no snapshot could have.
fn key(Publication { project, name }: &Publication) -> Option<String> {
    let is_name = |text: &str| (1..=LONGEST_NAME).contains(&text.len()) && !text.contains('/');
    (is_name(project.as_str()) && is_name(name)).then(|| format!("{FOLDER}/{project}/{name}"))
}

pub async fn publish(
    snapshots: &Snapshots,
    Publish {
        snapshot: id,
        publication,
        notes,
    }: Publish,
) -> Result<u64> {
    let exports = Exports::published(snapshots)?;
    let snapshot = snapshots.find(&id)?;
    snapshots
        .check_whole(format!("snapshot {id}"), &snapshot.manifest, false)
        .await?;
    let key = key(&publication)
        .ok_or_else(|| refuse(ErrorKind::Invalid, "its name is too long to publish"))?;
    let sent = exports.upload(&snapshot.manifest).await?;
    let mut record = serde_json::to_value(Export {
        manifest: snapshot.manifest.clone(),
        paused: None,
        notes,
    })?;
    record["version"] = format_for(&snapshot.manifest).into();
    record[CHECKSUM] = checksum_of(&record).into();
    let bucket = exports.bucket;
    spawn_blocking(move || bucket.put(&key, record.to_string().into())).await??;
    Ok(sent)
}

pub async fn unpublish(snapshots: &Snapshots, publication: Publication) -> Result<()> {
    let bucket = Exports::published(snapshots)?.bucket;
    let absent = refuse(
        ErrorKind::NotFound,
        format!("{:?} is not published", publication.name),
    );
    let remove = move || match key(&publication) {
        Some(key) if bucket.get(&key)?.is_some() => Ok(bucket.delete(&key)?),
        _ => Err(absent),
    };
    spawn_blocking(remove).await?
}

pub async fn fetch(snapshots: &Snapshots, request: FetchPublished) -> Result<Option<String>> {
    snapshots.check_unused(&request.snapshot)?;
    let Ok(exports) = Exports::published(snapshots) else {
        return Ok(None);
    };
    let Some(key) = key(&request.publication) else {
        return Ok(None);
    };
    let bucket = exports.bucket.clone();
    let Some(json) = spawn_blocking(move || bucket.get(&key)).await?? else {
        return Ok(None);
    };
    let Export {
        manifest, notes, ..
    } = read_record(&json)?;
    snapshots
        .add_durably(request.snapshot, exports.load(manifest).await?)
        .await?;
    Ok(Some(notes))
}

/// Blocks. It fails if any record cannot be read, since that one may need anything.
pub fn needed_keys(bucket: &Bucket) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for key in bucket.keys_under(&[FOLDER])? {
        if let Some(json) = bucket.get(&key)? {
            let record = read_record(&json).map_err(|error| anyhow!("{key}: {error:#}"))?;
            keys.extend(keys_of(&record.manifest, PUBLISHED_PARTS));
        }
    }
    Ok(keys)
}

fn read_record(json: &[u8]) -> Result<Export> {
    let unreadable = "its record in the object store is damaged: publish it again";
    let mut record: serde_json::Value = serde_json::from_slice(json).context(unreadable)?;
    ensure!(
        record["version"].as_u64() <= Some(FORMAT),
        "a newer aenv published it: upgrade aenv"
    );
    let checksum = record
        .as_object_mut()
        .and_then(|fields| fields.remove(CHECKSUM));
    ensure!(
        checksum.is_none_or(|checksum| checksum == checksum_of(&record)),
        unreadable
    );
    Export::deserialize(record).context(unreadable)
}
