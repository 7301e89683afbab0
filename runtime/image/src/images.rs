//! Finds the image that a source names, and so the layers that it is made of.

use std::sync::Arc;

use aenv_buildkit::{Build, Daemon, Engine};
use aenv_model::Result;
use aenv_node_api::{Base, ImageConfig, ImageSource, Locks, Progress, Tenant};

use crate::converter::Converter;
use crate::debian::{Bootstrap, Recipe};
use crate::error::{Context, blocking, invalid};
use crate::native::NativeImage;
use crate::oci::{self, Contents, Digest, Files, Origin};
use crate::registry::Registries;
use crate::remote::{Bucket, Remote};
use crate::tarballs::Tarballs;
use crate::{ImagesConfig, LayerId, LayerStore, dockerfile};

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Bottom first. Stacked, they are an ext4 filesystem of at most [`FILESYSTEM_BYTES`](crate::FILESYSTEM_BYTES).
    pub layers: Vec<LayerId>,
    pub digest: String,
    pub config: ImageConfig,
}

/// An image whose layers may not be in the store yet.
pub struct Found {
    pub image: Image,
    subject: String,
    form: Form,
    store: LayerStore,
}

enum Form {
    Debian(Bootstrap),
    Tarballs(Tarballs),
    Native(NativeImage),
}

pub struct Images {
    pub(crate) store: LayerStore,
    pub(crate) converter: Converter,
    pub(crate) bucket: Option<Bucket>,
    pub(crate) locks: Locks<LayerId>,
    config: ImagesConfig,
    registries: Registries,
}

impl Images {
    /// It also tells every process that reads the store how to reach remote layers.
    pub fn new(store: LayerStore, config: ImagesConfig) -> std::io::Result<Self> {
        Remote::save_config(store.directory(), &config)?;
        Ok(Self {
            converter: Converter::new(config.helper.clone()),
            registries: Registries::new(config.registry.clone()),
            bucket: Bucket::of(&store)?,
            locks: Locks::default(),
            store,
            config,
        })
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        self.bucket.as_ref()
    }

    /// The digest that a source stands for now.
    pub async fn resolve(&self, source: &ImageSource) -> Result<String> {
        Ok(self
            .digest(source)
            .await
            .context(describe(source))?
            .to_string())
    }

    /// Reads an image's manifest, or builds it, and leaves the store's layers alone. `digest` is what
    /// [`Images::resolve`] answered earlier, and `engine` is the one in the source's builder.
    pub async fn find(
        &self,
        source: &ImageSource,
        digest: Option<&str>,
        engine: Option<&Engine>,
        progress: &Progress,
    ) -> Result<Found> {
        let pinned = digest.map(str::parse).transpose()?;
        let subject = describe(source);
        let (image, form) = self
            .examine(source, pinned, engine, progress)
            .await
            .context(&subject)?;
        let store = match source {
            ImageSource::ForTenant { tenant, .. } => self.store_for(tenant)?,
            _ => self.store.clone(),
        };
        Ok(Found {
            image,
            subject,
            form,
            store,
        })
    }

    /// Puts the layers that the store lacks into it, durably. The caller must keep them all from being removed.
    pub async fn fetch(
        &self,
        Found {
            image,
            subject,
            form,
            store,
        }: Found,
        progress: &Progress,
    ) -> Result<Image> {
        let fetched = async {
            match form {
                Form::Debian(bootstrap) => bootstrap.link_into(&store).await?,
                Form::Tarballs(tarballs) => tarballs.fetch(self, &store, progress).await?,
                Form::Native(native) => native.fetch(&store, progress).await?,
            }
            blocking(move || {
                store
                    .sync(&image.layers)
                    .context("cannot sync its layers")
                    .map(|()| image)
            })
            .await
        };
        fetched.await.context(subject)
    }

    /// [`Images::find`] and [`Images::fetch`], for a store that nobody removes layers from.
    pub async fn import(
        &self,
        source: &ImageSource,
        digest: Option<&str>,
        progress: Progress,
    ) -> Result<Image> {
        self.fetch(self.find(source, digest, None, &progress).await?, &progress)
            .await
    }

    async fn digest(&self, source: &ImageSource) -> Result<Digest> {
        match source {
            ImageSource::Debian { suite, packages } => {
                self.recipe(suite, packages)?
                    .survey(&self.config.cache_dir)
                    .await
            }
            ImageSource::Registry {
                reference,
                credentials,
            } => {
                self.registries
                    .repository(reference, credentials.as_ref())?
                    .resolve()
                    .await
            }
            ImageSource::OciLayout { directory, tag } => {
                oci::resolve_in_layout(
                    &Arc::new(Files::Directory(directory.clone())),
                    tag.as_deref(),
                )
                .await
            }
            ImageSource::OciArchive { file } => {
                oci::resolve_in_layout(&oci::open_archive(file, &self.store).await?, None).await
            }
            ImageSource::DockerArchive { file } => Ok(oci::docker_archive_contents(
                oci::open_archive(file, &self.store).await?,
            )
            .await?
            .digest),
            ImageSource::Dockerfile { .. } => Err(invalid("it has no digest until it is built")),
            ImageSource::ForTenant { tenant, source } => {
                Box::pin(self.for_tenant(tenant)?.digest(source)).await
            }
        }
    }

    async fn examine(
        &self,
        source: &ImageSource,
        pinned: Option<Digest>,
        engine: Option<&Engine>,
        progress: &Progress,
    ) -> Result<(Image, Form)> {
        let from_layout = async |files: Arc<Files>, tag: Option<String>| {
            let root = match pinned.clone() {
                Some(digest) => digest,
                None => oci::resolve_in_layout(&files, tag.as_deref()).await?,
            };
            Origin::Layout(files).contents(root).await
        };
        let contents = match source {
            ImageSource::ForTenant { tenant, source } => {
                return Box::pin(self.for_tenant(tenant)?.examine(
                    source,
                    pinned.clone(),
                    engine,
                    progress,
                ))
                .await;
            }
            ImageSource::Debian { suite, packages } => {
                let recipe = self.recipe(suite, packages)?.with_edition(pinned.clone());
                let is_for_tenant = self.config.registry.confinement.is_some();
                let scratch = is_for_tenant.then(|| self.store.staging_directory());
                let (image, bootstrap) = recipe
                    .find(
                        &self.config.cache_dir,
                        scratch.as_deref(),
                        &self.converter,
                        progress,
                    )
                    .await?;
                return Ok((image, Form::Debian(bootstrap)));
            }
            ImageSource::Registry {
                reference,
                credentials,
            } => {
                let repository = Arc::new(
                    self.registries
                        .repository(reference, credentials.as_ref())?,
                );
                let root = match pinned.clone() {
                    Some(digest) => digest,
                    None => repository.resolve().await?,
                };
                Origin::Registry(repository).contents(root).await?
            }
            ImageSource::OciLayout { directory, tag } => {
                from_layout(Arc::new(Files::Directory(directory.clone())), tag.clone()).await?
            }
            ImageSource::OciArchive { file } => {
                from_layout(oci::open_archive(file, &self.store).await?, None).await?
            }
            ImageSource::DockerArchive { file } => {
                oci::docker_archive_contents(oci::open_archive(file, &self.store).await?).await?
            }
            ImageSource::Dockerfile {
                dockerfile,
                context,
                args,
                target,
                no_cache,
                secrets,
                builder,
            } => {
                let mut build = Build {
                    dockerfile: dockerfile.clone(),
                    context: context.clone(),
                    args: args.clone(),
                    target: target.clone(),
                    no_cache: *no_cache,
                    secrets: secrets.0.clone(),
                    logins: None,
                };
                let daemon = match builder.as_ref().zip(engine) {
                    Some((builder, engine)) => {
                        for base in &builder.bases {
                            self.load_base(base, &base.source, engine, progress).await?;
                        }
                        Daemon::in_sandbox(engine.clone())
                    }
                    None => {
                        build.logins = Some(dockerfile::logins(&self.config.registry, progress));
                        dockerfile::host_daemon(&self.config)?
                    }
                };
                dockerfile::build(build, &daemon, &self.store, progress).await?
            }
        };
        let Contents {
            digest,
            config,
            layers,
            ..
        } = contents;
        if let Some(pinned) = pinned.filter(|pinned| *pinned != digest) {
            return Err(invalid(format!(
                "it no longer holds {pinned}: apply again with --refresh"
            )));
        }
        let root = self.config.registry.chain_root();
        let (layers, form) =
            match NativeImage::detect(&layers, &self.config.overlaybd_registries, root.clone())? {
                Some(native) => (native.layers(), Form::Native(native)),
                None => {
                    let tarballs = Tarballs(layers, root);
                    (tarballs.layers(), Form::Tarballs(tarballs))
                }
            };
        Ok((
            Image {
                layers,
                digest: digest.to_string(),
                config,
            },
            form,
        ))
    }

    /// Nothing is fetched if the engine has it.
    async fn load_base(
        &self,
        base: &Base,
        source: &ImageSource,
        engine: &Engine,
        progress: &Progress,
    ) -> Result<()> {
        let (reference, credentials) = match source {
            // A tenant's Dockerfile is examined by that tenant's `Images` already.
            ImageSource::ForTenant { source, .. } => {
                return Box::pin(self.load_base(base, source, engine, progress)).await;
            }
            ImageSource::Registry {
                reference,
                credentials,
            } => (reference, credentials),
            _ => return Err(invalid("a base image comes from a registry")),
        };
        if engine.has_image(&base.tag).await {
            return Ok(());
        }
        let load = async {
            let repository = self
                .registries
                .repository(reference, credentials.as_ref())?;
            let contents = Origin::Registry(Arc::new(repository))
                .contents(base.digest.parse()?)
                .await?;
            dockerfile::load(contents, &base.tag, engine, &self.store, progress).await
        };
        load.await.context(describe(source))
    }

    /// Only for finding images: it has no part in the locks on layers.
    fn for_tenant(&self, tenant: &Tenant) -> Result<Self> {
        let config = ImagesConfig {
            registry: self.config.registry.for_tenant(tenant),
            ..self.config.clone()
        };
        Ok(Self {
            store: self.store_for(tenant)?,
            converter: Converter::new(config.helper.clone()),
            bucket: self.bucket.clone(),
            locks: Locks::default(),
            registries: Registries::new(config.registry.clone()),
            config,
        })
    }

    fn store_for(&self, tenant: &Tenant) -> Result<LayerStore> {
        self.store
            .for_tenant(&tenant.name)
            .context("cannot write to the layer store")
    }

    fn recipe(&self, suite: &str, packages: &[String]) -> Result<Recipe> {
        Recipe::new(suite, packages, self.config.debian_mirror.as_deref())
    }
}

fn describe(source: &ImageSource) -> String {
    match source {
        ImageSource::Registry { reference, .. } => format!("image {}", reference.escape_debug()),
        ImageSource::OciLayout { .. } => "OCI layout".into(),
        ImageSource::OciArchive { .. } => "OCI archive".into(),
        ImageSource::DockerArchive { .. } => "Docker archive".into(),
        ImageSource::Debian { suite, .. } => format!("Debian {}", suite.escape_debug()),
        ImageSource::Dockerfile { .. } => "Dockerfile".into(),
        ImageSource::ForTenant { source, .. } => describe(source),
    }
}
