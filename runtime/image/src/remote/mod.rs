//! Layers that live in a bucket or a registry, and are read by range through a cache on disk.
//!
//! In the store such a layer is a [`Stub`]. Every call here blocks, and the transfers run on threads of their own, so the
//! block server needs no runtime.

mod bucket;
mod cache;
mod chunks;
mod collect;
mod holds;
mod neighbours;
mod s3;
mod s3_client;
mod stub;
mod trace;
mod upload;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, mpsc};

use aenv_overlaybd::{RangeRead, ZFile};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

pub use self::bucket::Bucket;
pub use self::cache::Cache;
use self::chunks::{Chunks, Fetch};
pub use self::holds::Held;
pub use self::neighbours::Wanted;
use self::s3::S3;
pub use self::s3_client::S3Endpoint;
pub use self::stub::{CHUNK, Origin, Stub};
use self::trace::Trace;
use crate::registry::Registries;
use crate::{ImagesConfig, LayerId, ObjectStoreConfig, RegistryConfig};

const FORMAT: u32 = 1;
const CONFIG_FILE: &str = "remote.json";
/// How often bytes that fail their check are fetched before the read fails.
const ATTEMPTS: usize = 3;

/// What the server leaves in the store for the other processes that read it.
#[derive(Serialize, Deserialize)]
struct Config {
    version: u32,
    registry: RegistryConfig,
    object_store: Option<ObjectStoreConfig>,
    cache_bytes: u64,
}

pub struct Remote {
    pub cache: Cache,
    store: PathBuf,
    s3: Option<S3>,
    registries: Registries,
}

/// Who reads a layer.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    /// Its first reads are recorded, or else those on record are fetched ahead.
    Sandbox,
    Server,
}

impl Remote {
    pub fn save_config(store: &Path, images: &ImagesConfig) -> io::Result<()> {
        let ImagesConfig {
            registry,
            object_store,
            cache_bytes,
            ..
        } = images.clone();
        let text = serde_json::to_vec(&Config {
            version: FORMAT,
            registry,
            object_store,
            cache_bytes,
        })?;
        let path = store.join(CONFIG_FILE);
        // A server must be able to start on a full disk.
        if std::fs::read(&path).is_ok_and(|old| old == text) {
            return Ok(());
        }
        let draft = tempfile::NamedTempFile::new_in(store)?;
        std::fs::write(&draft, text)?;
        Ok(draft.persist(path).map(drop)?)
    }

    pub fn load(store: &Path) -> io::Result<Self> {
        let path = store.join(CONFIG_FILE);
        let config: Config =
            read_versioned(&std::fs::read(&path).map_err(|error| crate::store::at(&path, error))?)?;
        Ok(Self {
            cache: Cache::new(store, config.cache_bytes),
            store: store.to_owned(),
            s3: config
                .object_store
                .map(|bucket| S3::new(&bucket, &config.registry))
                .transpose()?,
            registries: Registries::new(config.registry),
        })
    }

    /// What the object holds, decompressed.
    pub fn open(
        &self,
        layer: &LayerId,
        stub: Stub,
        reader: Reader,
    ) -> io::Result<Arc<dyn RangeRead>> {
        let fetch = self.fetcher(Bucket::layer_key(layer), &stub)?;
        let chunks = Arc::new(Chunks::new(layer.clone(), stub, fetch, self.cache.clone()));
        if reader == Reader::Sandbox {
            Trace {
                layer: layer.clone(),
                cache: self.cache.clone(),
                s3: self.s3.clone(),
            }
            .follow(&chunks);
        }
        let zfile = with_fresh_bytes(&chunks, || ZFile::open(chunks.clone()))?;
        if !zfile.options().checksums {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "its ZFile has no checksums",
            ));
        }
        Ok(Arc::new(Decompressed { zfile, chunks }))
    }

    /// `index` is the key that led to the stub.
    fn fetcher(&self, index: String, stub: &Stub) -> io::Result<Fetch> {
        Ok(match stub.origin.clone() {
            Origin::Bucket { key, .. } => {
                let missing = || {
                    io::Error::other(
                        "it is in an object store, and the setting object-store is gone",
                    )
                };
                let s3 = self.s3.clone().ok_or_else(missing)?;
                let store = self.store.clone();
                let stub = stub.clone();
                Box::new(move |range: Range<u64>| {
                    let wanted = Wanted {
                        index: index.clone(),
                        blob: key.clone(),
                        blob_bytes: stub.place.end,
                        range: range.clone(),
                    };
                    match neighbours::ask(&store, &wanted) {
                        Ok(bytes) if stub.matches(stub.chunks_in(&range), &bytes) => Ok(bytes),
                        _ => s3.range(&key, range),
                    }
                })
            }
            Origin::Registry {
                reference,
                digest,
                credentials,
            } => {
                let repository = self.registries.repository(&reference, credentials.as_ref());
                let repository = Arc::new(repository.map_err(io::Error::other)?);
                Box::new(move |range: Range<u64>| {
                    let repository = repository.clone();
                    let digest = digest.clone();
                    let fetched =
                        spawn(async move { repository.range(&digest, range).await }).wait()?;
                    fetched.map_err(|error| io::Error::other(format!("{reference}: {error}")))
                })
            }
        })
    }
}

struct Decompressed {
    zfile: ZFile,
    chunks: Arc<Chunks>,
}

impl RangeRead for Decompressed {
    fn len(&self) -> u64 {
        self.zfile.len()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        with_fresh_bytes(&self.chunks, || self.zfile.read_exact_at(buf, offset))
    }
}

/// A ZFile's checksums are met only after the cache, so what fails them must not stay there.
fn with_fresh_bytes<T>(chunks: &Chunks, mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut attempts = 1..ATTEMPTS;
    loop {
        match read() {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                chunks.forget();
                attempts.next().ok_or(error)?
            }
            outcome => return outcome,
        };
    }
}

/// Reads JSON that has a `version`.
fn read_versioned<T: serde::de::DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    if serde_json::from_slice::<Versioned>(json)?.version > FORMAT {
        return Err(io::Error::other("a newer aenv wrote it: upgrade aenv"));
    }
    Ok(serde_json::from_slice(json)?)
}

struct Pending<T>(mpsc::Receiver<T>);

impl<T> Pending<T> {
    fn wait(self) -> io::Result<T> {
        self.0
            .recv()
            .map_err(|_| io::Error::other("the transfer could not be run"))
    }
}

fn spawn<T: Send + 'static>(transfer: impl Future<Output = T> + Send + 'static) -> Pending<T> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(4)
            .enable_all()
            .build()
    });
    let (sender, outcome) = mpsc::channel();
    if let Ok(runtime) = &*RUNTIME {
        runtime.spawn(async move { sender.send(transfer.await) });
    }
    Pending(outcome)
}
