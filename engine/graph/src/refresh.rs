//! `--refresh` for images that are made from something that moves: Debian's packages, and a Dockerfile's base images.
//!
//! What their first build was made from is not known, so the first refresh always builds them again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_node_api::ImageSource;
use futures::{StreamExt, TryStreamExt};

use crate::pins::{Pin, Pins};
use crate::recipe::{Image, Recipe};
use crate::{Error, Result, dockerfile};

const LOOKUPS_AT_ONCE: usize = 8;

impl Pins<'_> {
    /// The pins of such images among `recipes` that differ from `pinned` now. Nothing is saved.
    pub async fn rebased(
        self,
        pinned: &BTreeMap<String, Pin>,
        recipes: &[Arc<Recipe>],
    ) -> Result<Vec<(String, Pin)>> {
        let mut current = BTreeMap::new();
        let mut bases = BTreeMap::new();
        let mut places = BTreeMap::new();
        for recipe in recipes.iter().flat_map(|recipe| recipe.with_services()) {
            let Some((image, name)) = recipe
                .image()
                .and_then(|image| Some((image, image.pin_name()?)))
            else {
                continue;
            };
            match image {
                Image::Debian { suite, packages } if !current.contains_key(&name) => {
                    let source = ImageSource::Debian {
                        suite: suite.clone(),
                        packages: packages.clone(),
                    };
                    let digest = self.graph.control().snapshots.resolve_image(source).await;
                    current.insert(name, digest.map_err(|error| error.at(recipe.origin_place))?);
                }
                Image::Dockerfile {
                    dockerfile, args, ..
                } if !bases.contains_key(&name) => {
                    // A plan uploads nothing. A Dockerfile that the server lacks is new, and is built in any case.
                    let Ok(path) = self.graph.0.blobs.path(self.project, *dockerfile) else {
                        continue;
                    };
                    let text = dockerfile::read(&path)
                        .await
                        .map_err(|error| error.at(recipe.origin_place))?;
                    let references = dockerfile::bases(&text, args);
                    places.extend(
                        references
                            .iter()
                            .map(|reference| (reference.clone(), recipe)),
                    );
                    bases.insert(name, references);
                }
                _ => {}
            }
        }

        let mut lookups = Vec::new();
        for (reference, recipe) in places {
            lookups.push(async move {
                let digest = self.resolve(recipe, &reference, None).await;
                let digest = digest.map_err(|error| {
                    error
                        .during("cannot refresh the Dockerfile")
                        .at(recipe.origin_place)
                })?;
                Ok::<_, Error>((reference, digest))
            });
        }
        let digests: HashMap<_, _> = futures::stream::iter(lookups)
            .buffer_unordered(LOOKUPS_AT_ONCE)
            .try_collect()
            .await?;
        for (name, references) in bases
            .into_iter()
            .filter(|(_, references)| !references.is_empty())
        {
            let exact: Vec<_> = references
                .iter()
                .map(|reference| format!("{reference}@{}", digests[reference]))
                .collect();
            current.insert(name, exact.join(" "));
        }
        current.retain(|name, digest| pinned.get(name).is_none_or(|pin| pin.digest != *digest));
        Ok(current
            .into_iter()
            .map(|(name, digest)| {
                (
                    name,
                    Pin {
                        digest,
                        moved: true,
                    },
                )
            })
            .collect())
    }
}
