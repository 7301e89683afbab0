//! What an image's name stands for: a tag that was given through this front, a name of the project's, or an image that
//! the server has pulled.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use aenv_api::native;
use bollard_stubs::models::ContainerConfig;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result, if_found};
use crate::request::Query;
use crate::{Front, store};

pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
/// How the names of the templates that fronts build and commit begin.
pub(crate) const OWN_PREFIX: &str = "docker-image-";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Image {
    /// `sha256:` and 64 digits.
    pub id: String,
    /// Its name on the server.
    pub template: String,
    /// What the server starts it by.
    pub source: String,
    pub created_at: DateTime<Utc>,
    pub config: ContainerConfig,
    pub cpus: u32,
    pub memory_mib: u64,
    /// Someone chose that size, so a container without limits keeps it.
    pub has_own_size: bool,
}

impl From<native::Image> for Image {
    fn from(image: native::Image) -> Self {
        let words = |words: Vec<String>| Some(words).filter(|words| !words.is_empty());
        let env = image
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        Self {
            id: image_id(&image.snapshot),
            has_own_size: !image.name.contains('/') && !image.name.starts_with(OWN_PREFIX),
            template: image.name,
            source: image.source,
            created_at: image.created_at,
            config: ContainerConfig {
                env: Some(env.collect()),
                user: Some(image.user.unwrap_or_default()),
                working_dir: Some(image.workdir.unwrap_or_default()),
                entrypoint: words(image.entrypoint),
                cmd: words(image.cmd),
                ..Default::default()
            },
            cpus: image.cpus,
            memory_mib: image.memory_mib,
        }
    }
}

pub(crate) fn image_id(content: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

impl Image {
    /// Whether `text` is its id, or the start of it.
    pub fn has_id(&self, text: &str) -> bool {
        let start = text.trim_start_matches("sha256:");
        start.len() >= 4 && self.id.trim_start_matches("sha256:").starts_with(start)
    }

    pub fn is_of_registry(&self) -> bool {
        self.template.contains('/')
    }

    /// A front built or committed it.
    pub fn is_own(&self) -> bool {
        self.template.starts_with(OWN_PREFIX)
    }

    /// Its name on the server, as Docker would show that.
    fn server_tag(&self) -> String {
        match &self.template {
            name if self.is_of_registry() => familiar(name).to_owned(),
            name if name.contains(':') => name.clone(),
            name => format!("{name}:latest"),
        }
    }
}

/// The images that were built, committed or tagged through this front.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tags {
    #[serde(skip)]
    path: PathBuf,
    /// By id.
    pub images: BTreeMap<String, Image>,
    /// The id for each reference in full.
    pub tags: BTreeMap<String, String>,
}

impl Tags {
    pub fn load(folder: &Path) -> io::Result<Self> {
        let path = folder.join("images.json");
        let tags = match store::load(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            loaded => loaded?,
        };
        Ok(Self { path, ..tags })
    }

    pub fn get(&self, text: &str) -> Option<&Image> {
        self.images.get(self.tags.get(&in_full(text).ok()?)?)
    }

    pub fn add(&mut self, image: Image, references: Vec<String>) -> io::Result<()> {
        let tags = references.into_iter().map(|it| (it, image.id.clone()));
        self.tags.extend(tags);
        self.images.insert(image.id.clone(), image);
        self.save()
    }

    /// An image that is not the front's own is forgotten with its last tag.
    pub fn save(&mut self) -> io::Result<()> {
        let tagged: std::collections::HashSet<_> = self.tags.values().collect();
        self.images
            .retain(|id, image| image.is_own() || tagged.contains(id));
        store::save(&self.path, self)
    }

    pub fn of(&self, id: &str) -> Vec<String> {
        let own = self.tags.iter().filter(|(_, target)| *target == id);
        own.map(|(tag, _)| familiar(tag).to_owned()).collect()
    }
}

/// An image with all that it is called.
pub(crate) struct Listed {
    pub image: Image,
    pub tags: Vec<String>,
}

impl Front {
    pub async fn image(&self, text: &str) -> Result<Image> {
        if let Some(image) = self.tags.lock().get(text) {
            return Ok(image.clone());
        }
        if let Some(image) = self.image_on_server(text).await? {
            return Ok(image);
        }
        let digits = text.trim_start_matches("sha256:");
        if digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let mut all = self.images().await?.into_iter();
            if let Some(listed) = all.find(|listed| listed.image.has_id(text)) {
                return Ok(listed.image);
            }
        }
        in_full(text)?;
        Err(no_image(text))
    }

    /// The project's own names come first.
    pub async fn image_on_server(&self, text: &str) -> Result<Option<Image>> {
        if let Some(image) = self.named_image(text).await? {
            return Ok(Some(image));
        }
        let Ok(reference) = in_full(text) else {
            return Ok(None);
        };
        let pulled = self.server.image(&format!("docker://{reference}")).await;
        Ok(if_found(pulled)?.map(Image::from))
    }

    /// `latest` stands for the default tag, unless the name has such a tag.
    pub async fn named_image(&self, text: &str) -> Result<Option<Image>> {
        if text.contains(['/', '@']) || text.starts_with("sha256:") {
            return Ok(None);
        }
        for name in [text].into_iter().chain(text.strip_suffix(":latest")) {
            if let Some(image) = if_found(self.server.image(name).await)? {
                return Ok(Some(image.into()));
            }
        }
        Ok(None)
    }

    /// Newest first.
    pub async fn images(&self) -> Result<Vec<Listed>> {
        let on_server = self.server.images().await?.into_iter().map(Image::from);
        let local = self.tags.lock();
        let mut all = BTreeMap::new();
        for image in local.images.values().cloned() {
            let tags = local.of(&image.id);
            all.insert(image.id.clone(), Listed { image, tags });
        }
        for image in on_server.filter(|image| !image.is_own()) {
            let tag = Some(image.server_tag()).filter(|tag| local.get(tag).is_none());
            let tags = Vec::new();
            let listed = all
                .entry(image.id.clone())
                .or_insert(Listed { image, tags });
            listed.tags.extend(tag);
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by_key(|listed| std::cmp::Reverse(listed.image.created_at));
        Ok(all)
    }

    /// Without listing all that the server has.
    pub async fn tags_of(&self, image: &Image) -> Result<Vec<String>> {
        let mut tags = self.tags.lock().of(&image.id);
        let tag = image.server_tag();
        let is_hidden = image.is_own() || self.tags.lock().get(&tag).is_some();
        if !is_hidden
            && self
                .image_on_server(&tag)
                .await?
                .is_some_and(|it| it.id == image.id)
        {
            tags.push(tag);
        }
        tags.sort();
        Ok(tags)
    }
}

pub(crate) fn no_image(text: &str) -> Error {
    Error::not_found(format!("No such image: {text}"))
}

pub(crate) fn in_full(text: &str) -> Result<String> {
    aenv_dsl::full_image_reference(text)
        .map_err(|why| Error::invalid(format!("invalid reference format: {why}")))
}

/// Without what Docker Hub's images leave unsaid.
pub(crate) fn familiar(reference: &str) -> &str {
    let short = reference.strip_prefix("docker.io/library/");
    short
        .or(reference.strip_prefix("docker.io/"))
        .unwrap_or(reference)
}

/// From a query's repository and its `tag`, which may be a digest.
pub(crate) fn reference_of(query: &Query, repository: &str) -> Option<String> {
    let repository = query.text(repository)?;
    Some(match query.text("tag") {
        Some(digest) if digest.contains(':') => format!("{repository}@{digest}"),
        Some(tag) => format!("{repository}:{tag}"),
        None => repository.to_owned(),
    })
}

pub(crate) fn check_platform(query: &Query) -> Result<()> {
    let Some(platform) = query.text("platform") else {
        return Ok(());
    };
    let is_ours = |part: &str| ["linux", ARCHITECTURE, std::env::consts::ARCH].contains(&part);
    match platform.split('/').take(2).all(is_ours) {
        true => Ok(()),
        false => Err(Error::unsupported(format!(
            "the platform {platform}: sandboxes are linux/{ARCHITECTURE}"
        ))),
    }
}
