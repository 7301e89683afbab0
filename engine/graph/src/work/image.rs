//! A template's image, imported once for each project.

use std::path::{Path, PathBuf};

use aenv_control::{Holder, SnapshotRef};
use aenv_node_api::{ImageConfig, ImageSource};
use tempfile::TempDir;
use tokio::sync::mpsc;

use super::Work;
use crate::pins::Pins;
use crate::recipe::Image;
use crate::records::Space;
use crate::{Digest, Error, Result, dockerfile};

pub(super) struct Imported {
    pub holder: Holder,
    pub reference: SnapshotRef,
    pub config: ImageConfig,
}

impl Work {
    pub(super) async fn import(&self, image: &Image) -> Result<Imported> {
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
        let key = match (image, &digest) {
            (_, None) => Digest::of(image),
            (Image::Registry { .. }, Some(digest)) => Digest::of(digest),
            (_, Some(digest)) => Digest::of(&(image, digest)),
        };
        let holder = Holder::Image {
            project: self.project.clone(),
            key: key.to_string(),
        };
        let name = holder.to_string();
        self.marks.mark(name.clone());
        let lock = self.or_cancel(self.graph.0.locks.lock(&name)).await?;

        // Only a Dockerfile runs anything, so only it can turn out otherwise a second time.
        let again = self.forced && matches!(image, Image::Dockerfile { .. });
        let config = self
            .graph
            .records(&self.project, Space::Image)
            .get(&name)
            .await?;
        let cached = self
            .graph
            .control()
            .snapshots
            .held_by(&holder)
            .zip(config)
            .filter(|_| !again);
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
        self.or_cancel(async {
            loop {
                tokio::select! {
                    biased;
                    Some(line) = lines.recv() => self.line(line),
                    imported = &mut importing => return imported?,
                }
            }
        })
        .await?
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
            } => {
                let dockerfile = dockerfile::read(&path(dockerfile)?).await?;
                ImageSource::Dockerfile {
                    dockerfile,
                    context: path(context)?,
                    args,
                    target,
                    no_cache: self.forced,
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
