//! A template's image, imported once for each project.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_control::{Holder, SnapshotRef};
use aenv_node_api::{BuildSecrets, ImageConfig, ImageProcess, ImageSource};
use tempfile::TempDir;
use tokio::sync::mpsc;

use super::{Work, output};
use crate::declaration::Declaration;
use crate::pins::Pins;
use crate::recipe::{Image, Recipe};
use crate::records::Space;
use crate::{Digest, Error, Result, dockerfile};

pub(super) struct Imported {
    pub holder: Holder,
    pub reference: SnapshotRef,
    pub config: ImageConfig,
}

impl Work {
    /// What the image of an inherited template runs, if that template was built without knowing.
    pub(super) async fn process_of_ancestor(&self) -> Result<Option<ImageProcess>> {
        let mut next = self.recipe.parent().map(str::to_owned);
        let mut seen = HashSet::new();
        while let Some(name) = next.take().filter(|name| !seen.contains(name)) {
            let Some(entry) = self.graph.control().names.get(&self.project, &name) else {
                break;
            };
            let Some(Declaration { recipe, .. }) = Declaration::read(&entry)? else {
                break;
            };
            if let Some(image) = recipe.image() {
                let ancestor = Recipe {
                    name: self.recipe.name.clone(),
                    ..(*recipe).clone()
                };
                let work = Work {
                    file: entry.definition.file.clone(),
                    ..Work::new(
                        &self.graph,
                        &self.project,
                        Arc::new(ancestor),
                        self.report.clone(),
                        self.cancel.clone(),
                    )
                };
                return Ok(work.import(image, true).await?.config.process);
            }
            next = recipe.parent().map(str::to_owned);
            seen.insert(name);
        }
        Ok(None)
    }

    /// With `needs_process`, an image is read again if the release that imported it kept no command.
    pub(super) async fn import(&self, image: &Image, needs_process: bool) -> Result<Imported> {
        let pins = Pins {
            graph: &self.graph,
            project: &self.project,
            file: self.file.as_deref(),
        };
        let mut digest = match image {
            Image::Registry { reference } => Some(
                self.or_cancel(pins.digest(
                    &self.recipe,
                    reference,
                    self.credentials.clone(),
                    self.refresh,
                ))
                .await??,
            ),
            _ => pins.refreshed(image).await?,
        };
        let mut key = match (image, &digest) {
            (_, None) => Digest::of(image),
            (Image::Registry { .. }, Some(digest)) => Digest::of(digest),
            (_, Some(digest)) => Digest::of(&(image, digest)),
        };
        if let (Image::Dockerfile { .. }, Some(network)) = (image, &self.recipe.build_network) {
            key = Digest::of(&(key, network));
        }
        let holder = Holder::Image {
            project: self.project.clone(),
            key: key.to_string(),
        };
        let name = holder.to_string();
        self.marks.mark(name.clone());
        let lock = self.or_cancel(self.graph.0.locks.lock(&name)).await?;

        // Only a Dockerfile runs anything, so only it can turn out otherwise a second time.
        let again = self.forced && matches!(image, Image::Dockerfile { .. });
        let mut config: Option<ImageConfig> = self
            .graph
            .records(&self.project, Space::Image)
            .get(&name)
            .await?;
        if let (Some(config), Image::Debian { .. }) = (&mut config, image) {
            config.process.get_or_insert_default();
        }
        let held = self.graph.control().snapshots.held_by(&holder);
        let is_lacking = |config: &ImageConfig| needs_process && config.process.is_none();
        // The same image gives the same files, and the steps that are cached on those stay in use.
        let same_files = held.clone().filter(|_| {
            config.as_ref().is_some_and(is_lacking) && !matches!(image, Image::Dockerfile { .. })
        });
        let cached = held
            .zip(config)
            .filter(|(_, config)| !again && !is_lacking(config));
        self.step(format!("from {image}"), cached.is_some());
        if let Some((reference, config)) = cached {
            return Ok(Imported {
                holder,
                reference,
                config,
            });
        }

        let (mut source, unpacked) = self.source(image).await?;
        if let ImageSource::Dockerfile {
            dockerfile: text,
            args,
            ..
        } = &mut source
            && let Some(bases) = &digest
        {
            *text = dockerfile::with_bases(text, args, bases);
            digest = None;
        }
        let builder = self.builder_for(&mut source).await?;
        let source = self.graph.control().projects.image_source(
            &self.project,
            self.recipe.authority(),
            source,
        )?;
        let (progress, mut lines) = mpsc::unbounded_channel();
        let graph = self.graph.clone();
        let project = self.project.clone();
        // The node finishes an import whatever becomes of its caller, so the result is kept for the next one.
        let mut importing = tokio::spawn(async move {
            let _until_done = (lock, unpacked);
            let control = graph.control();
            let (reference, imported) = control
                .snapshots
                .import_image(source, digest, progress)
                .await?;
            let reference = same_files.unwrap_or(reference);
            let config = imported.config;
            graph
                .records(&project, Space::Image)
                .put(&name, &config)
                .await?;
            control
                .snapshots
                .hold(holder.clone(), reference.clone())
                .await?;
            Ok(Imported {
                holder,
                reference,
                config,
            })
        });
        let bases = builder.as_ref().map(|it| &it.bases);
        let shown = |text: &str| {
            let masked = output::mask_lines(text, &self.secrets);
            match bases {
                Some(bases) => bases.in_users_words(masked),
                None => masked,
            }
        };
        let imported = self.or_cancel(async {
            loop {
                tokio::select! {
                    biased;
                    Some(line) = lines.recv() => self.line(shown(&line)),
                    imported = &mut importing => return imported?,
                }
            }
        });
        let imported = imported.await?.map_err(|error: Error| {
            let cause = bases.and_then(|it| it.cause_of(&error));
            cause.unwrap_or_else(|| Error {
                message: shown(&error.message),
                ..error
            })
        });
        match builder {
            Some(builder) => builder.finish(imported).await,
            None => imported,
        }
    }

    fn secrets_named(&self, names: &[String]) -> Result<BuildSecrets> {
        let read = |name: &String| Ok((name.clone(), self.secret(name)?.to_owned()));
        names
            .iter()
            .map(read)
            .collect::<Result<_>>()
            .map(BuildSecrets)
    }

    /// With the folder that it needs, if any.
    async fn source(&self, image: &Image) -> Result<(ImageSource, Option<TempDir>)> {
        let path = |blob| self.graph.0.blobs.path(&self.project, blob);
        let source = match image.clone() {
            Image::Registry { reference } => ImageSource::Registry {
                reference,
                credentials: self.credentials.clone(),
            },
            Image::Debian { suite, packages } => ImageSource::Debian { suite, packages },
            Image::OciArchive { blob } => ImageSource::OciArchive { file: path(blob)? },
            Image::DockerArchive { blob } => ImageSource::DockerArchive { file: path(blob)? },
            Image::Dockerfile {
                dockerfile,
                context,
                args,
                target,
                secrets,
            } => {
                let dockerfile = dockerfile::read(&path(dockerfile)?).await?;
                ImageSource::Dockerfile {
                    dockerfile,
                    context: path(context)?,
                    args,
                    target,
                    no_cache: self.forced,
                    secrets: self.secrets_named(&secrets)?,
                    builder: None,
                }
            }
            Image::OciLayout { blob, tag } => {
                let tar = path(blob)?;
                let folder = tempfile::tempdir_in(&self.graph.0.scratch)?;
                let directory = folder.path().to_owned();
                let unpacking = tokio::task::spawn_blocking(move || {
                    unpack_files(&tar, folder.path()).map(|()| folder)
                });
                let folder = unpacking
                    .await?
                    .map_err(|error| Error::from(error).during("unpacking the OCI layout"))?;
                return Ok((ImageSource::OciLayout { directory, tag }, Some(folder)));
            }
        };
        Ok((source, None))
    }
}

/// Plain files only: a link would let an upload name the server's own files.
fn unpack_files(tar: &Path, folder: &Path) -> std::io::Result<()> {
    for entry in tar::Archive::new(std::io::BufReader::new(std::fs::File::open(tar)?)).entries()? {
        let mut entry = entry?;
        let name: Option<PathBuf> = super::collect::contained(&entry.path()?);
        if let Some(name) = name.filter(|_| entry.header().entry_type().is_file()) {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::io::copy(&mut entry, &mut std::fs::File::create(path)?)?;
        }
    }
    Ok(())
}
