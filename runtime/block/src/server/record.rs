//! What the next server needs in order to take over a disk.
//!
//! Records are never synced: they describe devices, and those end with the kernel.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_image::LayerId;
use serde::{Deserialize, Serialize};

use crate::{Context, DiskSpec};

const VERSION: u32 = 1;
/// These two are in the server's folder.
pub const RECORDS: &str = "devices";
pub const UPPERS: &str = "uppers";

/// What a drive's writes since its last seal take on the host. It does not need the server, which may be busy.
pub fn written_bytes(dir: &Path, name: &str) -> io::Result<u64> {
    let record: Record =
        serde_json::from_slice(&fs::read(Record::path(&dir.join(RECORDS), name))?)?;
    let uppers = record
        .uppers
        .iter()
        .map(|id| dir.join(UPPERS).join(id.as_str()));
    Ok(uppers.map(|path| aenv_image::bytes_under(&path)).sum())
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub spec: DiskSpec,
    #[serde(flatten)]
    pub place: Place,
    /// A drive's upper, by the id it will have as a layer. During a seal, its successor follows.
    pub uppers: Vec<LayerId>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// Of ublk.
    Device(u32),
    File {
        inode: u64,
        loop_device: Option<PathBuf>,
    },
}

impl Record {
    pub fn new(spec: DiskSpec, place: Place, uppers: Vec<LayerId>) -> Self {
        Self {
            version: VERSION,
            spec,
            place,
            uppers,
        }
    }

    pub fn path(dir: &Path, name: &str) -> PathBuf {
        dir.join(name)
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        // No disk's name starts with a dot.
        let draft = dir.join(format!(".{}", self.spec.name));
        fs::write(&draft, serde_json::to_vec(self)?).context(draft.display())?;
        fs::rename(draft, Self::path(dir, &self.spec.name))
    }

    pub fn load_all(dir: &Path) -> io::Result<Vec<Self>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            let is_draft = path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            match serde_json::from_slice::<serde_json::Value>(&fs::read(&path)?) {
                Ok(value) if !is_draft && value["version"] == VERSION => {
                    records.push(serde_json::from_value(value)?)
                }
                Ok(_) if !is_draft => {
                    return Err(io::Error::other(format!(
                        "a newer aenv wrote {}; use that one",
                        path.display()
                    )));
                }
                // Only a crash of the server or the host cuts a file short.
                _ => fs::remove_file(path)?,
            }
        }
        Ok(records)
    }
}
