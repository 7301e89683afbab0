//! Images whose layers are in overlaybd's form already. They need no conversion, and stay in their registry if they can.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use aenv_model::Result;
use aenv_node_api::Progress;
use aenv_overlaybd::{Layer, RangeRead};
use sha2::{Digest as _, Sha256};

use crate::error::{Context, blocking, invalid};
use crate::oci::{Blob, Descriptor, Digest};
use crate::registry::Repository;
use crate::remote::{Origin, Reader, Stub};
use crate::{FILESYSTEM_BYTES, LayerId, LayerStore};

const BLOB_DIGEST: &str = "containerd.io/snapshot/overlaybd/blob-digest";
const ACCELERATION: &str = "containerd.io/snapshot/overlaybd/acceleration-layer";
/// Such a layer only indexes a tar that is elsewhere.
const INDEX_ONLY: [&str; 2] = [
    "containerd.io/snapshot/overlaybd/turbo-oci/target-digest",
    "containerd.io/snapshot/overlaybd/fastoci/target-digest",
];
/// Enough for the tar header that the tools put in front of a layer.
const HEAD_BYTES: u64 = 16 << 10;
const EXT4_MAGIC_AT: u64 = 1080;

pub struct NativeImage {
    repository: Arc<Repository>,
    blobs: Vec<Descriptor>,
    /// What the layers' ids are chained on.
    root: Option<Digest>,
}

impl NativeImage {
    /// Absent for an image of tar archives.
    pub fn detect(
        layers: &[(Digest, Blob)],
        trusted: &[String],
        root: Option<Digest>,
    ) -> Result<Option<Self>> {
        let remote = layers.iter().filter_map(|(_, blob)| match blob {
            Blob::Remote(repository, blob) if blob.annotation(ACCELERATION).is_none() => {
                Some((repository, blob))
            }
            _ => None,
        });
        let (repositories, blobs): (Vec<_>, Vec<_>) = remote.unzip();
        if !blobs.iter().any(|blob| is_native(blob)) {
            return Ok(None);
        }
        if blobs.iter().any(|blob| {
            !is_native(blob) || INDEX_ONLY.iter().any(|key| blob.annotation(key).is_some())
        }) {
            return Err(invalid(
                "only part of it is in overlaybd's form: use the image that it was converted from",
            ));
        }
        let repository = repositories[0].clone();
        let registry = repositories[0].registry();
        if !trusted.iter().any(|name| name == registry) {
            return Err(invalid(format!(
                "it is in overlaybd's form, a whole filesystem that a kernel must trust: add {registry} to the server's \
                 setting overlaybd-registries, or use the image that it was converted from"
            )));
        }
        Ok(Some(Self {
            repository,
            blobs: blobs.into_iter().cloned().collect(),
            root,
        }))
    }

    pub fn layers(&self) -> Vec<LayerId> {
        let mut chain = self.root.clone();
        let id = |blob: &Descriptor| {
            let chain = chain.insert(blob.digest.chained_on(chain.as_ref()));
            LayerId::shared(Sha256::digest(format!("overlaybd {chain}")).into())
        };
        self.blobs.iter().map(id).collect()
    }

    pub async fn fetch(&self, store: &LayerStore, progress: &Progress) -> Result<()> {
        let layers = self.layers();
        for (height, (layer, blob)) in layers.iter().zip(&self.blobs).enumerate() {
            let subject = format!("layer {} of {}", height + 1, layers.len());
            if store.contains(layer) {
                continue;
            }
            if let Err(why) = self.link(blob, layer, store).await {
                let _ = progress.send(format!("{subject} cannot be read on demand: {why}"));
                self.download(blob, layer, store, progress)
                    .await
                    .context(&subject)?;
            }
        }
        let store = store.clone();
        blocking(move || check_filesystem(&store, &layers)).await
    }

    async fn link(&self, blob: &Descriptor, layer: &LayerId, store: &LayerStore) -> Result<()> {
        let head = self
            .repository
            .range(&blob.digest, 0..blob.size.clamp(1, HEAD_BYTES))
            .await?;
        let (reference, credentials) = self.repository.address();
        let origin = Origin::Registry {
            reference,
            digest: blob.digest.clone(),
            credentials,
        };
        let stub = Stub::new(origin, place(&head, blob.size)?)
            .encode()
            .and_then(|json| Stub::decode(&json));
        let store = store.clone();
        let layer = layer.clone();
        let link = move || {
            let stub = stub?;
            Layer::open(store.remote()?.open(&layer, stub.clone(), Reader::Server)?)?;
            store.adopt_stub(&stub, &layer)
        };
        blocking(|| link().map_err(|error| invalid(error.to_string()))).await
    }

    async fn download(
        &self,
        blob: &Descriptor,
        layer: &LayerId,
        store: &LayerStore,
        progress: &Progress,
    ) -> Result<()> {
        let mut file = self
            .repository
            .download(blob, store.staging_file()?.into_file(), progress)
            .await?;
        let store = store.clone();
        let layer = layer.clone();
        let size = blob.size;
        blocking(move || {
            let mut head = Vec::new();
            let mut bare = store.staging_file()?;
            (&file)
                .take(HEAD_BYTES)
                .read_to_end(&mut head)
                .context("cannot read it")?;
            let place = place(&head, size)?;
            file.seek(SeekFrom::Start(place.start))
                .context("cannot read it")?;
            let copied = io::copy(&mut file.take(place.end - place.start), bare.as_file_mut());
            copied
                .and_then(|_| bare.as_file().sync_all())
                .context("cannot store it")?;
            Layer::open_path(bare.path()).map_err(|error| invalid(error.to_string()))?;
            store
                .adopt_as(bare.path(), &layer)
                .context("cannot store it")
        })
        .await
    }
}

pub fn is_native(layer: &Descriptor) -> bool {
    layer.annotation(BLOB_DIGEST).is_some()
}

/// Where the layer is in a blob that starts with `head`: all of it, or the one file of a tar archive.
fn place(head: &[u8], size: u64) -> Result<Range<u64>> {
    if head.starts_with(b"ZFile") || head.starts_with(b"LSMT") {
        return Ok(0..size);
    }
    let mut archive = tar::Archive::new(head);
    let file = archive
        .entries()
        .ok()
        .and_then(|mut entries| entries.next()?.ok());
    let place = file
        .map(|file| file.raw_file_position()..file.raw_file_position().saturating_add(file.size()));
    place
        .filter(|place| place.end <= size)
        .ok_or_else(|| invalid("it is not an overlaybd layer"))
}

fn check_filesystem(store: &LayerStore, layers: &[LayerId]) -> Result<()> {
    let disk = store.stack(layers).context("cannot read it")?;
    let mut magic = [0; 2];
    if disk.len() > FILESYSTEM_BYTES {
        let theirs = disk.len().div_ceil(1 << 30);
        let most = FILESYSTEM_BYTES >> 30;
        return Err(invalid(format!(
            "its disk has {theirs} GiB: convert it again for one of at most {most} GiB"
        )));
    }
    disk.with_size(FILESYSTEM_BYTES)
        .read_exact_at(&mut magic, EXT4_MAGIC_AT)
        .context("cannot read it")?;
    match magic {
        [0x53, 0xef] => Ok(()),
        _ => Err(invalid(
            "it does not hold an ext4 filesystem: convert it again, with its base layer included",
        )),
    }
}
