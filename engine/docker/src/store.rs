//! Records as JSON files. Fields may be added, but never renamed.

use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A crash leaves the old record or the new one.
pub(crate) fn save(path: &Path, record: &impl Serialize) -> io::Result<()> {
    let partial = path.with_extension("partial");
    std::fs::write(&partial, serde_json::to_vec(record)?)?;
    std::fs::rename(partial, path)
}

pub(crate) fn load<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let loaded = std::fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    loaded.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}
