//! The directory of a home's layers.
//!
//! A layer is one immutable file, named by its id. It appears by a rename, so any number of processes can use the
//! store at once with no lock. The file of a layer that is elsewhere is a stub, which says where.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use aenv_overlaybd::{Layer, LocalFile, RangeRead, Stack};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::error::Context;
use crate::oci::Digest;
use crate::remote::{Cache, Reader, Remote, Stub};

const SHARED_PREFIX: &str = "image-";
const PRIVATE_PREFIX: &str = "private-";

/// Names a layer, and is safe as a file name: `image-` and 64 hex digits, or `private-` and 32.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LayerId(String);

impl LayerId {
    /// A new id for a layer that a sandbox wrote.
    pub fn random() -> Self {
        Self(format!("{PRIVATE_PREFIX}{:032x}", rand::random::<u128>()))
    }

    pub(crate) fn shared(key: [u8; 32]) -> Self {
        Self(format!("{SHARED_PREFIX}{}", hex::encode(key)))
    }

    /// Whether this is a layer of an image, which unrelated snapshots may have in common.
    pub fn is_shared(&self) -> bool {
        self.0.starts_with(SHARED_PREFIX)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for LayerId {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        let has_form = |prefix, length| {
            text.strip_prefix(prefix).is_some_and(|digits: &str| {
                digits.len() == length
                    && digits
                        .bytes()
                        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            })
        };
        if has_form(SHARED_PREFIX, 64) || has_form(PRIVATE_PREFIX, 32) {
            return Ok(Self(text));
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{text:?} is not a layer id"),
        ))
    }
}

impl std::str::FromStr for LayerId {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        text.to_owned().try_into()
    }
}

impl From<LayerId> for String {
    fn from(id: LayerId) -> String {
        id.0
    }
}

impl std::fmt::Display for LayerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Cheap to clone. Every call blocks.
#[derive(Clone)]
pub struct LayerStore {
    directory: Arc<Path>,
    staging: Arc<Path>,
    /// Set up when the first remote layer is met.
    remote: Arc<OnceLock<Remote>>,
}

impl LayerStore {
    /// Opens the store in `directory`, which is made if it is missing.
    pub fn new(directory: impl AsRef<Path>) -> io::Result<Self> {
        let directory = std::path::absolute(directory)?;
        let store = Self {
            staging: directory.join("staging").into(),
            directory: directory.into(),
            remote: Arc::default(),
        };
        for path in Cache::DIRECTORIES
            .map(|name| store.directory.join(name))
            .iter()
            .chain([&store.staging_directory()])
        {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .map_err(|error| at(path, error))?;
        }
        Ok(store)
    }

    /// What another process passes to [`LayerStore::new`] to reach the same layers.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// A layer's bytes, wherever they are. They stay readable after the layer is removed.
    pub fn open(&self, layer: &LayerId) -> io::Result<Arc<dyn RangeRead>> {
        self.open_for(layer, Reader::Server)
    }

    /// As [`LayerStore::open`], but of a remote layer it fetches ahead what sandboxes have read before.
    pub fn open_for_sandboxes(&self, layer: &LayerId) -> io::Result<Arc<dyn RangeRead>> {
        self.open_for(layer, Reader::Sandbox)
    }

    pub(crate) fn open_for(
        &self,
        layer: &LayerId,
        reader: Reader,
    ) -> io::Result<Arc<dyn RangeRead>> {
        let file = self.file(layer)?;
        match Stub::read(&file)? {
            Some(stub) => self.remote()?.open(layer, stub, reader),
            None => Ok(Arc::new(file)),
        }
    }

    /// The disk that these layers make, lowest first.
    pub fn stack(&self, layers: &[LayerId]) -> io::Result<Stack> {
        let layers = layers.iter().map(|layer| Layer::open(self.open(layer)?));
        layers.collect::<io::Result<Vec<_>>>().map(Stack::new)
    }

    pub fn is_remote(&self, layer: &LayerId) -> io::Result<bool> {
        self.stub(layer).map(|stub| stub.is_some())
    }

    pub(crate) fn stub(&self, layer: &LayerId) -> io::Result<Option<Stub>> {
        Stub::read(&self.file(layer)?)
    }

    /// Durably, since whoever finds it trusts it.
    pub(crate) fn adopt_stub(&self, stub: &Stub, layer: &LayerId) -> io::Result<()> {
        let file = NamedTempFile::new_in(self.staging_directory())?;
        fs::write(&file, stub.encode()?)?;
        file.as_file().sync_all()?;
        self.adopt_as(file.path(), layer)
    }

    pub(crate) fn remote(&self) -> io::Result<&Remote> {
        match self.remote.get() {
            Some(remote) => Ok(remote),
            None => Remote::load(&self.directory).map(|remote| self.remote.get_or_init(|| remote)),
        }
    }

    /// Drops up to `bytes` of the cache of remote layers, oldest first, but leaves `floor`.
    pub fn shrink_cache(&self, bytes: u64, floor: u64) -> io::Result<()> {
        self.cache().shrink(bytes, floor)
    }

    /// Its limit matters only to those who add to it.
    fn cache(&self) -> Cache {
        Cache::new(&self.directory, 0)
    }

    fn file(&self, layer: &LayerId) -> io::Result<LocalFile> {
        let path = self.path(layer);
        LocalFile::open(&path).map_err(|error| at(&path, error))
    }

    /// Where a layer's file is, or would be. Read it with [`LayerStore::open`], since it may be a stub.
    pub fn path(&self, layer: &LayerId) -> PathBuf {
        self.directory.join(layer.as_str())
    }

    pub fn contains(&self, layer: &LayerId) -> bool {
        self.path(layer).exists()
    }

    /// A fresh path on the store's filesystem, with nothing at it yet, for a file that will be adopted.
    pub fn staging_path(&self) -> PathBuf {
        self.staging_directory()
            .join(format!("{:032x}", rand::random::<u128>()))
    }

    /// A new file in staging that is deleted when it is dropped.
    pub(crate) fn staging_file(&self) -> aenv_model::Result<NamedTempFile> {
        NamedTempFile::new_in(self.staging_directory()).context("cannot write to the layer store")
    }

    /// Removes what a crash left in staging. Call it only while no capture or import is under way.
    pub fn clear_staging(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.staging_directory())? {
            let entry = entry?;
            let path = entry.path();
            let removed = if entry.file_type()?.is_dir() {
                fs::remove_dir_all(&path)
            } else {
                fs::remove_file(&path)
            };
            removed.map_err(|error| at(&path, error))?;
        }
        Ok(())
    }

    /// Makes a finished file on the store's filesystem a private layer. It is only a rename: see [`LayerStore::sync`].
    pub fn adopt(&self, file: &Path) -> io::Result<LayerId> {
        let layer = LayerId::random();
        self.adopt_as(file, &layer)?;
        Ok(layer)
    }

    /// [`LayerStore::adopt`], under an id chosen beforehand.
    pub fn adopt_as(&self, file: &Path, layer: &LayerId) -> io::Result<()> {
        fs::rename(file, self.path(layer)).map_err(|error| at(file, error))
    }

    /// Makes these layers, and their names, safe against a power cut.
    pub fn sync(&self, layers: &[LayerId]) -> io::Result<()> {
        let mut paths = layers
            .iter()
            .map(|layer| self.path(layer))
            .chain([self.directory.to_path_buf()]);
        paths.try_for_each(|path| {
            File::open(&path)
                .and_then(|file| file.sync_all())
                .map_err(|error| at(&path, error))
        })
    }

    /// Every layer, sorted.
    pub fn list(&self) -> io::Result<Vec<LayerId>> {
        let mut layers = Vec::new();
        for entry in fs::read_dir(&self.directory).map_err(|error| at(&self.directory, error))? {
            layers.extend(
                entry?
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse::<LayerId>().ok()),
            );
        }
        layers.sort();
        Ok(layers)
    }

    /// The bytes that a layer takes on disk.
    pub fn size(&self, layer: &LayerId) -> io::Result<u64> {
        let path = self.path(layer);
        Ok(fs::metadata(&path)
            .map_err(|error| at(&path, error))?
            .blocks()
            * 512)
    }

    /// Removing a layer that is already gone is no error.
    pub fn remove(&self, layer: &LayerId) -> io::Result<()> {
        self.cache()
            .remove_layer(layer)
            .map_err(|error| at(&self.path(layer), error))
    }

    pub(crate) fn staging_directory(&self) -> PathBuf {
        self.staging.to_path_buf()
    }

    /// The same store, with unfinished files in a folder of the tenant's own, so that they can be measured.
    pub(crate) fn for_tenant(&self, tenant: &str) -> io::Result<Self> {
        let staging = self.staging_of(tenant);
        fs::create_dir_all(&staging).map_err(|error| at(&staging, error))?;
        Ok(Self {
            staging: staging.into(),
            ..self.clone()
        })
    }

    /// What a tenant's imports take on disk that is not in a layer yet.
    pub fn staged_bytes(&self, tenant: &str) -> u64 {
        let Ok(staging) = self.staging_of(tenant).canonicalize() else {
            return 0;
        };
        // Downloads are open files with no name.
        let descriptors = fs::read_dir("/proc/self/fd")
            .into_iter()
            .flatten()
            .flatten();
        let nameless = descriptors
            .filter(|open| fs::read_link(open.path()).is_ok_and(|to| to.starts_with(&staging)))
            .filter_map(|open| fs::metadata(open.path()).ok())
            .filter(|file| file.nlink() == 0);
        bytes_under(&staging) + nameless.map(|file| file.blocks() * 512).sum::<u64>()
    }

    fn staging_of(&self, tenant: &str) -> PathBuf {
        self.staging.join(Digest::of(tenant).hex())
    }
}

/// What a file, or all that is in a folder, takes on disk. It follows no link, and skips what it cannot read.
pub fn bytes_under(path: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(path).into_iter().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}

/// Names the path in an error, and keeps its kind.
pub(crate) fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_forms_are_ids() {
        let private = LayerId::random();
        let shared = LayerId::shared([7; 32]);
        assert!(shared.is_shared() && !private.is_shared());
        for layer in [private, shared] {
            assert_eq!(
                serde_json::from_value::<LayerId>(layer.as_str().into()).unwrap(),
                layer
            );
        }
        for text in [
            "",
            "staging",
            "../x",
            "image-00",
            &format!("private-{}", "G".repeat(32)),
        ] {
            assert!(
                serde_json::from_value::<LayerId>(text.into()).is_err(),
                "{text:?}"
            );
        }
    }

    #[test]
    fn an_adopted_file_is_a_layer_until_it_is_removed() {
        let home = tempfile::tempdir().unwrap();
        let store = LayerStore::new(home.path().join("layers")).unwrap();
        let staged = store.staging_path();
        let abandoned = store.staging_path();
        fs::write(&staged, "sealed").unwrap();
        fs::write(&abandoned, "torn").unwrap();
        assert_eq!(store.list().unwrap(), []);

        let layer = store.adopt(&staged).unwrap();
        store.sync(std::slice::from_ref(&layer)).unwrap();
        store.clear_staging().unwrap();
        assert!(!abandoned.exists());
        assert_eq!(
            LayerStore::new(store.directory()).unwrap().list().unwrap(),
            std::slice::from_ref(&layer)
        );
        assert!(store.size(&layer).unwrap() > 0);

        let reader = store.open(&layer).unwrap();
        store.remove(&layer).unwrap();
        store.remove(&layer).unwrap();
        let mut bytes = [0; 4];
        reader.read_exact_at(&mut bytes, 2).unwrap();
        assert_eq!(&bytes, b"aled");
        assert_eq!(
            store.open(&layer).err().unwrap().kind(),
            io::ErrorKind::NotFound
        );
    }
}
