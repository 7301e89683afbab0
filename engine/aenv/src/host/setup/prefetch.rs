//! Fills the cache with the Debian systems that a file's templates start from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use aenv_dsl::{BUILT_IN_TEMPLATES, Source};
use aenv_image::{Images, LayerStore};
use aenv_node_api::ImageSource;
use anyhow::Result;

use crate::host::images_config;
use crate::output::{self, note};
use crate::settings::Settings;

/// `source` is a file, or the name of a built-in template.
pub async fn prefetch(settings: &Settings, source: &str) -> Result<()> {
    std::fs::create_dir_all(&settings.cache_dir)?;
    let scratch = tempfile::tempdir_in(&settings.cache_dir)?;
    let nodes: Vec<_> = if BUILT_IN_TEMPLATES.contains(&source) {
        let specs = aenv_graph::builtin_specs(&scratch.path().join("files"))?;
        specs
            .into_iter()
            .flat_map(|spec| spec.nodes)
            .filter(|node| node.name == source)
            .collect()
    } else {
        aenv_dsl::load(Path::new(source), &BTreeMap::new())
            .into_result()?
            .nodes
    };
    let mut recipes = BTreeSet::new();
    for (source, _) in nodes.iter().flat_map(|node| node.sources()) {
        match source {
            Source::Debian { suite, packages } => recipes.insert((suite.clone(), packages.clone())),
            Source::Dockerfile { .. } => {
                let packages = aenv_graph::BUILDER_PACKAGES.map(String::from).into();
                recipes.insert((aenv_graph::BUILDER_SUITE.into(), packages))
            }
            _ => continue,
        };
    }

    let images = Images::new(
        LayerStore::new(scratch.path().join("layers"))?,
        images_config(settings),
    )?;
    let (progress, mut lines) = tokio::sync::mpsc::unbounded_channel::<String>();
    let import = async move {
        for (suite, packages) in recipes {
            images
                .import(
                    &ImageSource::Debian { suite, packages },
                    None,
                    progress.clone(),
                )
                .await?;
        }
        Ok(())
    };
    let report = async {
        while let Some(line) = lines.recv().await {
            note!("{source}: {}", output::plain(&line));
        }
    };
    tokio::join!(import, report).0
}
