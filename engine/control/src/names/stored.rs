//! Reading a name's record, in today's form or in that of aenv 0.1.0.

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Entry, Result, Target, Version};

pub(super) fn read(record: &str) -> Result<Entry> {
    serde_json::from_str(record).or_else(|_| read_first_form(serde_json::from_str(record)?))
}

/// It kept a declared target in the definition, and only the other versions in `builds`.
fn read_first_form(mut record: Value) -> Result<Entry> {
    let target: Option<Target> = serde_json::from_value(
        record
            .pointer("/definition/target")
            .cloned()
            .unwrap_or_default(),
    )?;
    if let Some(fields) = record.as_object_mut() {
        let builds = fields.remove("builds").unwrap_or_default();
        fields.insert("versions".into(), builds);
    }
    let mut entry: Entry = serde_json::from_value(record)?;
    if let Some(target) = target {
        // The id and the times that its API showed.
        let hash = Sha256::digest(
            entry
                .definition
                .declaration
                .as_deref()
                .unwrap_or(target.snapshot.as_str()),
        );
        let id = uuid::Builder::from_random_bytes(std::array::from_fn(|index| hash[index]))
            .into_uuid()
            .to_string();
        let times = entry.updated_at;
        entry.versions.push(Version {
            id,
            created_at: times,
            finished_at: Some(times),
            ..Version::declared(target)
        });
    }
    Ok(entry)
}
