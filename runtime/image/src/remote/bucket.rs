//! What hosts share through an object store.
//!
//! Bytes are in `blobs/`, under random names. Each is found through an index, which is written after it and never
//! replaced: `layers/<id>` for a layer. So whatever has an index is whole, and all hosts agree on a layer's bytes.

use std::io::{self, BufRead, Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use aenv_overlaybd::{LocalFile, RangeRead, ZFile};
use sha2::{Digest as _, Sha256};

use super::chunks::{LONGEST_RUN, fetch_checked};
use super::holds::{Held, Holds};
use super::s3::S3;
use super::stub::Index;
use super::upload::{Hashing, upload};
use super::{Origin, Reader, Stub, neighbours, trace};
use crate::oci::Digest;
use crate::{LayerId, LayerStore};

const COPY_BYTES: u64 = 1 << 20;

/// A store's object store. Cheap to clone. Every call blocks.
#[derive(Clone)]
pub struct Bucket {
    pub(super) s3: S3,
    store: LayerStore,
    holds: Arc<Holds>,
}

impl Bucket {
    /// Absent if none is set.
    pub fn of(store: &LayerStore) -> io::Result<Option<Self>> {
        Ok(store.remote()?.s3.clone().map(|s3| Self {
            holds: Holds::new(s3.clone(), store.directory()),
            s3,
            store: store.clone(),
        }))
    }

    pub fn layer_key(layer: &LayerId) -> String {
        key(layer)
    }

    /// The layer that a key names, if it names one.
    pub fn layer_at(key: &str) -> Option<LayerId> {
        key.strip_prefix("layers/")?.parse().ok()
    }

    /// Keeps collectors away from a key. The calls for layers do this themselves.
    pub fn hold(&self, key: &str) -> io::Result<Held> {
        self.holds.hold(key)
    }

    /// For a cluster's node, each time that it joins.
    pub fn hold_as(&self, holder: String) {
        self.holds.write_as(holder);
    }

    /// Lets go of the layers that the store no longer has, and of the other keys that are not wanted.
    pub fn release(&self, is_wanted: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut stubs = self.store.list()?;
        stubs.retain(|layer| self.store.is_remote(layer).unwrap_or(false));
        let is_wanted = |key: &str| match Self::layer_at(key) {
            Some(layer) => self.store.contains(&layer),
            None => is_wanted(key),
        };
        self.holds
            .keep_only(is_wanted, stubs.iter().map(key).collect())
    }

    /// From now on, every process of the home asks here for a blob's bytes before it asks the bucket.
    pub fn listen_for_reads(&self) -> io::Result<UnixListener> {
        neighbours::listen(self.store.directory())
    }

    /// Unchecked, and from the bucket itself.
    pub fn read_blob(&self, blob: &str, range: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
        self.s3.range(blob, range)
    }

    /// Makes sure that the bucket has one of the store's layers. Gives the bytes that were sent.
    pub fn put_layer(&self, layer: &LayerId) -> io::Result<u64> {
        self.share(layer).map(|(_, sent)| sent)
    }

    /// Makes sure that the store has one of the bucket's layers, without fetching its data. False if the bucket lacks it.
    pub fn link_layer(&self, layer: &LayerId) -> io::Result<bool> {
        let _held = self.hold(&key(layer))?;
        let Some(Index { stub, .. }) = self.index(&key(layer))? else {
            return Ok(false);
        };
        match self.store.contains(layer) {
            true => self.check_same(layer, &stub)?,
            false => self.store.adopt_stub(&stub, layer)?,
        }
        Ok(true)
    }

    /// Moves one of the store's layers into the bucket.
    pub(crate) fn offload(&self, layer: &LayerId) -> io::Result<()> {
        if self.store.is_remote(layer)? {
            Ok(())
        } else {
            self.store.adopt_stub(&self.share(layer)?.0, layer)
        }
    }

    /// Uploads a layer that is not in the store yet, and adds its stub. If another host was first, that is of its bytes.
    pub(crate) fn put_new_layer(&self, file: &Path, layer: &LayerId) -> io::Result<()> {
        let _held = self.hold(&key(layer))?;
        let (stub, _) = self.put_indexed(&key(layer), |out| copy(&LocalFile::open(file)?, out))?;
        self.store.adopt_stub(&stub, layer)
    }

    /// Uploads what `write` gives, unless `key` has it already. Gives the bytes that were sent.
    pub fn put_stream(
        &self,
        key: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<u64> {
        Ok(self.put_indexed(key, write)?.1)
    }

    /// Downloads and checks all of what [`Bucket::put_stream`] uploaded.
    pub fn get_stream(&self, key: &str) -> io::Result<impl BufRead + use<>> {
        let Index { stub, .. } = self
            .index(key)?
            .ok_or_else(|| io::Error::other(format!("{key} is gone from the object store")))?;
        let fetch = self.store.remote()?.fetcher(key.to_owned(), &stub)?;
        let mut file = tempfile::tempfile_in(self.store.staging_directory())?;
        for first in (0..stub.chunks()).step_by(LONGEST_RUN) {
            file.write_all(&fetch_checked(
                &stub,
                first..stub.chunks().min(first + LONGEST_RUN),
                &fetch,
            )?)?;
        }
        let plain = Sequential {
            source: ZFile::open(Arc::new(LocalFile::new(file)?))?,
            position: 0,
        };
        Ok(io::BufReader::with_capacity(COPY_BYTES as usize, plain))
    }

    /// Removes what [`Bucket::put_stream`] or [`Bucket::put_layer`] uploaded, if it is there.
    pub fn delete_stream(&self, key: &str) -> io::Result<()> {
        if let Some(layer) = Self::layer_at(key) {
            self.s3.delete(&trace::key(&layer))?;
        }
        let Some(Stub {
            origin: Origin::Bucket { key: blob, .. },
            ..
        }) = self.index(key)?.map(|it| it.stub)
        else {
            return Ok(());
        };
        self.s3.delete(key).and_then(|()| self.s3.delete(&blob))
    }

    /// Fails as `PermissionDenied` if the store refuses this host's key.
    pub fn check(&self) -> io::Result<()> {
        self.s3.check()
    }

    /// A small object, as it is. Absent if there is none.
    pub fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.s3.get(key)
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.s3.put(key, bytes)
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.s3.delete(key)
    }

    fn share(&self, layer: &LayerId) -> io::Result<(Stub, u64)> {
        let _held = self.hold(&key(layer))?;
        let (stub, sent) = self.put_indexed(&key(layer), |out| copy(&self.plain(layer)?, out))?;
        if sent == 0 {
            self.check_same(layer, &stub)?;
        }
        Ok((stub, sent))
    }

    fn put_indexed(
        &self,
        key: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<(Stub, u64)> {
        if let Some(Index { stub, .. }) = self.index(key)? {
            return Ok((stub, 0));
        }
        let ours = upload(&self.s3, write)?;
        self.s3.create(key, Index::encode(&ours)?)?;
        let Index { stub: winner, .. } = self
            .index(key)?
            .ok_or_else(|| io::Error::other(format!("the object store lost {key}")))?;
        match (&ours.origin, &winner.origin) {
            (Origin::Bucket { key: ours, .. }, Origin::Bucket { key: theirs, .. })
                if ours != theirs =>
            {
                let _ = self.s3.delete(ours);
                Ok((winner, 0))
            }
            _ => Ok((winner, ours.place.end)),
        }
    }

    pub(super) fn index(&self, key: &str) -> io::Result<Option<Index>> {
        let Some(json) = self.s3.get(key)? else {
            return Ok(None);
        };
        let unreadable =
            |why: String| io::Error::other(format!("cannot read {key} in the object store: {why}"));
        let index = Index::decode(&json).map_err(|error| unreadable(error.to_string()))?;
        match index.stub.origin {
            Origin::Bucket { .. } => Ok(Some(index)),
            Origin::Registry { .. } => Err(unreadable("it names no blob".into())),
        }
    }

    /// An image layer's id names its tar, and the layers above it hold only on the exact bytes that came of that.
    fn check_same(&self, layer: &LayerId, theirs: &Stub) -> io::Result<()> {
        let ours = match self.store.stub(layer)? {
            _ if !layer.is_shared() => None,
            Some(stub) => stub.content().cloned(),
            None => {
                let mut hashing = Hashing {
                    out: io::sink(),
                    hash: Sha256::new(),
                };
                copy(&self.plain(layer)?, &mut hashing)?;
                Some(Digest::from(hashing.hash))
            }
        };
        if ours.is_some_and(|ours| Some(&ours) != theirs.content()) {
            return Err(io::Error::other(format!(
                "this host's copy of {layer} differs from the object store's: remove the templates that use it here, \
                 and run `aenv gc`"
            )));
        }
        Ok(())
    }

    fn plain(&self, layer: &LayerId) -> io::Result<Arc<dyn RangeRead>> {
        let file = self.store.open_for(layer, Reader::Server)?;
        Ok(if ZFile::detect(&file)? {
            Arc::new(ZFile::open(file)?)
        } else {
            file
        })
    }
}

fn key(layer: &LayerId) -> String {
    format!("layers/{layer}")
}

fn copy(source: &dyn RangeRead, out: &mut dyn Write) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES as usize];
    for offset in (0..source.len()).step_by(COPY_BYTES as usize) {
        let piece = &mut buffer[..COPY_BYTES.min(source.len() - offset) as usize];
        source.read_exact_at(piece, offset)?;
        out.write_all(piece)?;
    }
    Ok(())
}

struct Sequential {
    source: ZFile,
    position: u64,
}

impl Read for Sequential {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.source.len() - self.position).min(buffer.len() as u64);
        self.source
            .read_exact_at(&mut buffer[..length as usize], self.position)?;
        self.position += length;
        Ok(length as usize)
    }
}
