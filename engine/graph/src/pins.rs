//! A tag stands for the digest that it had when a file first used it, until that file is applied with `--refresh`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::{Credentials, ImageSource};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use crate::digest::json;
use crate::recipe::{Image, Recipe};
use crate::records::Space;
use crate::{Error, Graph, Result};

const LOOKUPS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub digest: String,
    /// A node's key leaves out a first pin, which a lazy template has only once it is used.
    pub moved: bool,
}

/// One file's pins. Templates that belong to no file share theirs.
#[derive(Clone, Copy)]
pub(crate) struct Pins<'a> {
    pub graph: &'a Graph,
    pub project: &'a Project,
    pub file: Option<&'a str>,
}

impl Pins<'_> {
    fn key(self, reference: &str) -> String {
        format!("{} {reference}", json(&self.file))
    }

    pub async fn all(self) -> Result<BTreeMap<String, Pin>> {
        let prefix = self.key("");
        let pins = self
            .graph
            .records(self.project, Space::Pin)
            .list(&prefix)
            .await?;
        Ok(pins
            .into_iter()
            .map(|(key, pin)| (key[prefix.len()..].to_owned(), pin))
            .collect())
    }

    pub async fn save(self, reference: &str, pin: &Pin) -> Result<()> {
        self.graph
            .records(self.project, Space::Pin)
            .put(&self.key(reference), pin)
            .await
    }

    pub async fn forget(self) -> Result<()> {
        let records = self.graph.records(self.project, Space::Pin);
        records.delete(&records.keys(&self.key("")).await?).await
    }

    /// What the last refresh found for a Debian release or a Dockerfile. They have no pin before the first.
    pub async fn refreshed(self, image: &Image) -> Result<Option<String>> {
        let Some(name) = image.pin_name() else {
            return Ok(None);
        };
        let pin: Option<Pin> = self
            .graph
            .records(self.project, Space::Pin)
            .get(&self.key(&name))
            .await?;
        Ok(pin.map(|pin| pin.digest))
    }

    /// The digest to use, pinning it if it is the first.
    pub async fn digest(
        self,
        recipe: &Recipe,
        reference: &str,
        credentials: Option<Credentials>,
        refresh: bool,
    ) -> Result<String> {
        let key = self.key(reference);
        let _lock = self
            .graph
            .0
            .locks
            .lock(&format!("pin/{}/{key}", self.project))
            .await;
        let old: Option<Pin> = self
            .graph
            .records(self.project, Space::Pin)
            .get(&key)
            .await?;
        if let Some(pin) = old.as_ref().filter(|_| !refresh) {
            return Ok(pin.digest.clone());
        }
        let digest = self.resolve(recipe, reference, credentials).await?;
        let moved = old.is_some_and(|old| old.moved || old.digest != digest);
        self.save(
            reference,
            &Pin {
                digest: digest.clone(),
                moved,
            },
        )
        .await?;
        Ok(digest)
    }

    /// Those of the `pinned` tags that `recipes` use and that stand for another digest now. Nothing is saved.
    pub async fn moved(
        self,
        pinned: &BTreeMap<String, Pin>,
        recipes: &[Arc<Recipe>],
    ) -> Result<Vec<(String, Pin)>> {
        let mut seen = HashSet::new();
        let mut lookups = Vec::new();
        for recipe in recipes.iter().flat_map(|recipe| recipe.with_services()) {
            let Some((reference, old)) = recipe
                .registry_reference()
                .and_then(|name| pinned.get_key_value(name))
            else {
                continue;
            };
            let is_first = seen.insert(reference);
            if is_first {
                lookups.push(async move {
                    let digest = self
                        .resolve(recipe, reference, None)
                        .await
                        .map_err(|error| error.at(recipe.origin_place))?;
                    Ok::<_, Error>((digest != old.digest).then(|| {
                        (
                            reference.clone(),
                            Pin {
                                digest,
                                moved: true,
                            },
                        )
                    }))
                });
            }
        }
        let answers: Vec<_> = futures::stream::iter(lookups)
            .buffer_unordered(LOOKUPS_AT_ONCE)
            .try_collect()
            .await?;
        Ok(answers.into_iter().flatten().collect())
    }

    pub async fn resolve(
        self,
        recipe: &Recipe,
        reference: &str,
        credentials: Option<Credentials>,
    ) -> Result<String> {
        let source = ImageSource::Registry {
            reference: reference.to_owned(),
            credentials,
        };
        let source =
            self.graph
                .control()
                .projects
                .image_source(self.project, recipe.authority(), source)?;
        self.graph.control().snapshots.resolve_image(source).await
    }
}
