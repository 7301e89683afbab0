//! Finds an image's configuration and layers in a registry, an OCI layout or a Docker archive.

mod digest;
mod documents;
mod files;

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use aenv_model::Result;
use aenv_node_api::{ImageConfig, Progress};
use serde::Deserialize;

pub use self::digest::Digest;
use self::documents::Manifest;
pub use self::documents::{Descriptor, LARGEST_DOCUMENT, architecture};
pub use self::files::Files;
use crate::LayerStore;
use crate::converter::Tarball;
use crate::error::{Context, blocking, invalid, not_found};
use crate::registry::Repository;

const DEEPEST_INDEX: usize = 4;
const MOST_LAYERS: usize = 255;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b, 0x08];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

fn is_compressed(magic: &[u8]) -> bool {
    magic.starts_with(GZIP_MAGIC) || is_zstd(magic)
}

/// A zstd stream may open with a frame to skip.
fn is_zstd(magic: &[u8]) -> bool {
    magic == ZSTD_MAGIC || matches!(magic, [0x50..=0x5f, 0x2a, 0x4d, 0x18])
}

/// Goes by the first bytes, because media types are often wrong.
pub fn decompressed<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = Cursor::new(magic.clone()).chain(input);
    Ok(if magic.starts_with(GZIP_MAGIC) {
        Box::new(flate2::read::MultiGzDecoder::new(whole))
    } else if is_zstd(&magic) {
        Box::new(zstd::Decoder::new(whole)?)
    } else {
        Box::new(whole)
    })
}

/// Where a layer's tar is.
#[derive(Clone)]
pub enum Blob {
    Remote(Arc<Repository>, Descriptor),
    Local(Arc<Files>, String),
    /// An image with no layers still needs a filesystem.
    Empty,
}

impl Blob {
    pub async fn fetch(self, store: LayerStore, progress: Progress) -> Result<Tarball> {
        match self {
            Self::Remote(repository, descriptor) => {
                let file = repository
                    .download(&descriptor, store.staging_file()?.into_file(), &progress)
                    .await?;
                Ok(Tarball {
                    file,
                    length: descriptor.size,
                })
            }
            Self::Local(files, name) => blocking(move || files.open(&name)).await,
            Self::Empty => Ok(Tarball {
                file: store.staging_file()?.into_file(),
                length: 0,
            }),
        }
    }
}

/// An image that has been found, none of whose layers has been read yet.
pub struct Contents {
    pub digest: Digest,
    pub config: ImageConfig,
    /// The document that `config` was read from.
    pub configuration: Vec<u8>,
    /// Bottom first, each with the digest of its uncompressed tar.
    pub layers: Vec<(Digest, Blob)>,
}

impl Contents {
    fn new(digest: Digest, configuration: &[u8], blobs: Vec<Blob>) -> Result<Self> {
        if blobs.len() > MOST_LAYERS {
            return Err(invalid(format!(
                "it has {} layers, over the limit of {MOST_LAYERS}",
                blobs.len()
            )));
        }
        let (config, diff_ids) = documents::read_configuration(configuration, blobs.len())?;
        let mut layers: Vec<_> = diff_ids.into_iter().zip(blobs).collect();
        if layers.is_empty() {
            layers.push((Digest::of([]), Blob::Empty));
        }
        Ok(Self {
            digest,
            config,
            configuration: configuration.to_vec(),
            layers,
        })
    }
}

/// A place that holds manifests and blobs by digest.
pub enum Origin {
    Registry(Arc<Repository>),
    Layout(Arc<Files>),
}

impl Origin {
    /// Follows `root`, an index or a manifest, to the image for this machine.
    pub async fn contents(&self, root: Digest) -> Result<Contents> {
        let mut digest = root.clone();
        for _ in 0..DEEPEST_INDEX {
            let bytes = match self {
                Self::Registry(repository) => repository.manifest(&digest).await?,
                Self::Layout(files) => read_checked(files, &digest).await?,
            };
            let Manifest {
                manifests,
                config,
                layers,
            } = documents::parse(&bytes, "its manifest")?;
            if let Some(entries) = manifests {
                digest = documents::for_this_machine(&entries)?.digest.clone();
                continue;
            }
            let config = config
                .ok_or_else(|| invalid("its manifest is of a retired kind: push it again"))?;
            let configuration = match self {
                Self::Registry(repository) => repository.document(&config.digest).await?,
                Self::Layout(files) => read_checked(files, &config.digest).await?,
            };
            let blobs = layers
                .into_iter()
                .flatten()
                .map(|layer| self.blob(layer))
                .collect::<Result<_>>()?;
            return Contents::new(root, &configuration, blobs);
        }
        Err(invalid(format!(
            "its indexes are nested over {DEEPEST_INDEX} deep"
        )))
    }

    fn blob(&self, layer: Descriptor) -> Result<Blob> {
        if let Some(media_type) = layer
            .media_type
            .as_ref()
            .filter(|it| !it.contains(".tar") || it.contains("encrypted"))
        {
            return Err(invalid(format!(
                "it has a layer of type {media_type}, which is not a plain tar archive"
            )));
        }
        Ok(match self {
            Self::Registry(repository) => Blob::Remote(repository.clone(), layer),
            Self::Layout(_) if crate::native::is_native(&layer) => {
                return Err(invalid(
                    "it is in overlaybd's form, which is read only from a registry: push it to one",
                ));
            }
            Self::Layout(files) => Blob::Local(files.clone(), blob_name(&layer.digest)),
        })
    }
}

fn blob_name(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

async fn read(files: &Arc<Files>, name: String) -> Result<Vec<u8>> {
    let files = files.clone();
    blocking(move || files.read(&name)).await
}

async fn read_checked(files: &Arc<Files>, digest: &Digest) -> Result<Vec<u8>> {
    let bytes = read(files, blob_name(digest)).await?;
    if Digest::of(&bytes) != *digest {
        return Err(invalid(format!(
            "{} is damaged: it does not match its digest",
            blob_name(digest)
        )));
    }
    Ok(bytes)
}

pub async fn open_archive(path: &Path, store: &LayerStore) -> Result<Arc<Files>> {
    let path = path.to_owned();
    let store = store.clone();
    blocking(move || Files::archive(&path, &store).map(Arc::new)).await
}

/// What a tag stands for in an OCI layout. With no tag: the only image, or else `latest`.
pub async fn resolve_in_layout(files: &Arc<Files>, tag: Option<&str>) -> Result<Digest> {
    let index = read(files, "index.json".into())
        .await
        .context("it is not an OCI layout")?;
    let entries = documents::parse::<Manifest>(&index, "index.json")?
        .manifests
        .unwrap_or_default();
    let tag_of = |entry: &Descriptor| {
        entry
            .annotation("org.opencontainers.image.ref.name")
            .map(str::to_owned)
    };
    let mut tags: Vec<_> = entries.iter().map(tag_of).collect();
    tags.sort();
    tags.dedup();
    let wanted = match (tag, &tags[..]) {
        (None, [only]) => only.clone(),
        _ => Some(tag.unwrap_or("latest").to_owned()),
    };
    let candidates: Vec<_> = entries
        .iter()
        .filter(|entry| tag_of(entry) == wanted)
        .cloned()
        .collect();
    if candidates.is_empty() {
        let tags: Vec<_> = tags.into_iter().flatten().collect();
        let wanted = wanted.unwrap_or_default();
        return Err(not_found(format!(
            "it has no image tagged {wanted:?}; its tags are [{}]",
            tags.join(", ")
        )));
    }
    Ok(documents::for_this_machine(&candidates)?.digest.clone())
}

/// The one image in an archive from `docker save`. Its digest is that of its configuration, as in `docker images`.
pub async fn docker_archive_contents(files: Arc<Files>) -> Result<Contents> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        layers: Option<Vec<String>>,
    }

    let list = read(&files, "manifest.json".into())
        .await
        .context("it is not from `docker save`")?;
    let [image] = <[Saved; 1]>::try_from(documents::parse::<Vec<Saved>>(&list, "manifest.json")?)
        .map_err(|images| {
        invalid(format!(
            "it holds {} images: save exactly one",
            images.len()
        ))
    })?;
    let configuration = read(&files, image.config).await?;
    let blobs = image
        .layers
        .into_iter()
        .flatten()
        .map(|name| Blob::Local(files.clone(), name))
        .collect();
    Contents::new(Digest::of(&configuration), &configuration, blobs)
}
