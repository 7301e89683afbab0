//! Turns each kind of source into layers in the store.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use aenv_buildkit::Build;
use aenv_node_api::{ImageConfig, ImageSource, Progress, Result};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::task::AbortOnDropHandle;

use crate::converter::{Converter, layer_id};
use crate::debian::Recipe;
use crate::error::{Context, blocking, internal, invalid};
use crate::oci::{self, Blob, Contents, Digest, Files, Origin};
use crate::registry::Registries;
use crate::{ImagesConfig, LayerId, LayerStore, dockerfile};

const PARALLEL_DOWNLOADS: usize = 3;

/// An imported image. Its layers are in the store, and durable.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Bottom first. Stacked, they are an ext4 filesystem of [`FILESYSTEM_BYTES`](crate::FILESYSTEM_BYTES).
    pub layers: Vec<LayerId>,
    pub digest: String,
    pub config: ImageConfig,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Images(Arc<Importer>);

struct Importer {
    store: LayerStore,
    config: ImagesConfig,
    converter: Converter,
    registries: Registries,
    /// A lock for each layer that somebody is making.
    in_progress: Mutex<HashMap<LayerId, Weak<tokio::sync::Mutex<()>>>>,
}

impl Images {
    pub fn new(store: LayerStore, config: ImagesConfig) -> Self {
        let (converter, registries) = (Converter::new(config.helper.clone()), Registries::new(config.registry.clone()));
        Self(Arc::new(Importer { store, config, converter, registries, in_progress: Mutex::default() }))
    }

    /// The digest that a source stands for now.
    pub async fn resolve(&self, source: &ImageSource) -> Result<String> {
        Ok(self.0.resolve(source).await.context(describe(source))?.to_string())
    }

    /// Fetches and converts the layers that the store lacks. `digest` is what [`Images::resolve`] answered earlier.
    ///
    /// The caller must remove no shared layer from the store until it has recorded the result.
    pub async fn import(&self, source: &ImageSource, digest: Option<&str>, progress: Progress) -> Result<Image> {
        let pinned = digest.map(str::parse).transpose()?;
        self.0.import(source, pinned, &progress).await.context(describe(source))
    }
}

fn describe(source: &ImageSource) -> String {
    match source {
        ImageSource::Registry { reference, .. } => format!("image {}", reference.escape_debug()),
        ImageSource::OciLayout { directory, .. } => format!("oci:{}", directory.display()),
        ImageSource::OciArchive { file } => format!("oci-archive:{}", file.display()),
        ImageSource::DockerArchive { file } => format!("docker-archive:{}", file.display()),
        ImageSource::Debian { suite, .. } => format!("Debian {}", suite.escape_debug()),
        ImageSource::Dockerfile { .. } => "Dockerfile".into(),
    }
}

impl Importer {
    async fn resolve(&self, source: &ImageSource) -> Result<Digest> {
        match source {
            ImageSource::Debian { suite, packages } => Ok(self.recipe(suite, packages)?.digest()),
            ImageSource::Registry { reference, credentials } => {
                self.registries.repository(reference, credentials.as_ref())?.resolve().await
            }
            ImageSource::OciLayout { directory, tag } => {
                oci::resolve_in_layout(&Arc::new(Files::Directory(directory.clone())), tag.as_deref()).await
            }
            ImageSource::OciArchive { file } => {
                oci::resolve_in_layout(&oci::open_archive(file, &self.store).await?, None).await
            }
            ImageSource::DockerArchive { file } => {
                Ok(oci::docker_archive_contents(oci::open_archive(file, &self.store).await?).await?.digest)
            }
            ImageSource::Dockerfile { .. } => Err(invalid("it has no digest until it is built")),
        }
    }

    async fn import(&self, source: &ImageSource, pinned: Option<Digest>, progress: &Progress) -> Result<Image> {
        let from_layout = async |files: Arc<Files>, tag: Option<String>| {
            let root = match pinned.clone() {
                Some(digest) => digest,
                None => oci::resolve_in_layout(&files, tag.as_deref()).await?,
            };
            Origin::Layout(files).contents(root).await
        };
        let contents = match source {
            ImageSource::Debian { suite, packages } => {
                let recipe = self.recipe(suite, packages)?;
                return recipe.import(&self.config.cache_dir, &self.converter, &self.store, progress).await;
            }
            ImageSource::Registry { reference, credentials } => {
                let repository = Arc::new(self.registries.repository(reference, credentials.as_ref())?);
                let root = match pinned.clone() {
                    Some(digest) => digest,
                    None => repository.resolve().await?,
                };
                Origin::Registry(repository).contents(root).await?
            }
            ImageSource::OciLayout { directory, tag } => {
                from_layout(Arc::new(Files::Directory(directory.clone())), tag.clone()).await?
            }
            ImageSource::OciArchive { file } => from_layout(oci::open_archive(file, &self.store).await?, None).await?,
            ImageSource::DockerArchive { file } => {
                oci::docker_archive_contents(oci::open_archive(file, &self.store).await?).await?
            }
            ImageSource::Dockerfile { dockerfile, context, args, target, no_cache } => {
                let build = Build {
                    dockerfile: dockerfile.clone(),
                    context: context.clone(),
                    args: args.clone(),
                    target: target.clone(),
                    no_cache: *no_cache,
                    logins: dockerfile::logins(&self.config.registry, progress),
                };
                dockerfile::build(build, &self.config, &self.store, progress).await?
            }
        };
        let Contents { digest, config, layers } = contents;
        if let Some(pinned) = pinned.filter(|pinned| *pinned != digest) {
            return Err(invalid(format!("it no longer holds {pinned}: apply again with --refresh")));
        }
        Ok(Image { layers: self.convert_missing(layers, progress).await?, digest: digest.to_string(), config })
    }

    fn recipe(&self, suite: &str, packages: &[String]) -> Result<Recipe> {
        Recipe::new(suite, packages, self.config.debian_mirror.as_deref())
    }

    async fn convert_missing(&self, layers: Vec<(Digest, Blob)>, progress: &Progress) -> Result<Vec<LayerId>> {
        let (mut ids, mut chain_id) = (Vec::new(), None);
        let (mut missing, mut blobs) = (Vec::new(), Vec::new());
        // Everybody locks from the bottom up, and an id belongs to one height, so nobody waits in a circle.
        for (height, (diff_id, blob)) in layers.into_iter().enumerate() {
            let id = layer_id(chain_id.insert(diff_id.chained_on(chain_id.as_ref())));
            let lock = self.lock(&id).await;
            if !self.store.contains(&id) {
                missing.push((height, diff_id, lock));
                blobs.push(blob);
            }
            ids.push(id);
        }
        let _ = progress.send(format!("{} of {} layers are here already", ids.len() - missing.len(), ids.len()));

        let (store, reporter) = (self.store.clone(), progress.clone());
        let fetch = move |blob: Blob| AbortOnDropHandle::new(tokio::spawn(blob.fetch(store.clone(), reporter.clone())));
        let mut tarballs = stream::iter(blobs).map(fetch).buffered(PARALLEL_DOWNLOADS).boxed();
        for (height, diff_id, _lock) in missing {
            let subject = format!("layer {} of {}", height + 1, ids.len());
            let fetched = tarballs.next().await.expect("there is one for each missing layer");
            let tarball = fetched.map_err(|error| internal(error.to_string()))?.context(&subject)?;
            let _ = progress.send(format!("converting {subject}"));
            let lowers: Vec<_> = ids[..height].iter().map(|id| self.store.path(id)).collect();
            let output = self.store.staging_file()?.into_temp_path();
            if self.converter.convert(tarball, &lowers, &output).await.context(&subject)? != diff_id {
                return Err(invalid(format!("{subject} is damaged: it does not match its digest, {diff_id}")));
            }
            self.store.adopt_as(&output, &ids[height]).context(&subject)?;
        }
        let store = self.store.clone();
        blocking(move || store.sync(&ids).context("cannot sync its layers").map(|()| ids)).await
    }

    async fn lock(&self, layer: &LayerId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut in_progress = self.in_progress.lock();
            in_progress.retain(|_, lock| lock.strong_count() > 0);
            let lock: Arc<_> = in_progress.get(layer).and_then(Weak::upgrade).unwrap_or_default();
            in_progress.insert(layer.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
